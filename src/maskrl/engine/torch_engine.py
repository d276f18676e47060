"""The engine in plain PyTorch. It runs every network on any device, and defines the results."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from maskrl.engine.base import (
    ActionSample,
    Engine,
    Loss,
    LossDerivative,
    Minibatch,
    PolicyOutputs,
    Priors,
)
from maskrl.engine.legal_sets import LegalSets, row_of_each_column
from maskrl.engine.normalizer import Normalizer
from maskrl.engine.obs_batch import ObsBatch, RNNStates
from maskrl.engine.set_normalizer import SetNormalizer
from maskrl.errors import NonFiniteNetworkError
from maskrl.networks.actor_critic import ActorCritic
from maskrl.networks.distributions import ActionDistribution, MaskedCategorical, SquashedGaussian
from maskrl.networks.heads import AutoregressiveHead
from maskrl.networks.items import Items
from maskrl.networks.nan_trace import non_finite_output
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.networks.trunk import TrunkOutput
from maskrl.spec.constraints.decoding import DecodingState
from maskrl.spec.spec import PolicySpec

HEAVY = 500_000
"""With more weights than this, a trunk is best off with PyTorch's products and threads."""

_MAX_LOGITS = 2**21
"""The most logits in one forward pass, which keeps about a dozen tensors of that size."""

_MAX_PAIRS = 2**19
"""The most pairs of rows in one pass of attention, which keeps some dozens of floats for each."""

_MAX_VALUE_ROWS = 512
"""The most rows that the critic reads at once, so that memory does not grow with a rollout."""


def is_decoded(network: ActorCritic, spec: PolicySpec) -> bool:
    """Whether an action's parts have to be picked one at a time."""
    return isinstance(network.head, AutoregressiveHead) or bool(spec.constraints)


class TorchEngine(Engine):
    """The reference engine: dense logits under a mask, and autograd."""

    def __init__(
        self, network: ActorCritic, normalizer: Normalizer, cost_per_logit: int = 1
    ) -> None:
        """`cost_per_logit` is how many floats the head holds to compute one."""
        self._network = network
        self._normalizer = normalizer
        self._cost_per_logit = cost_per_logit

    # Sampling

    @with_torch_defaults
    def sample(
        self, obs: ObsBatch, noise: ndarray | None, legal: LegalSets | None = None
    ) -> ActionSample:
        if legal is None:
            legal = LegalSets(obs.spec.actions, len(obs.features))
        inputs = self._normalizer.apply(obs.features, obs.locate)
        try:
            if is_decoded(self._network, obs.spec):
                decoding, empty_masks = obs.decoding()
                trunks = self._run_for_acting(obs, inputs)
                sample = self.sample_autoregressive(*trunks, inputs, decoding, legal, noise)
            else:
                empty_masks = legal.append(obs.flat_mask, obs.repair, obs.locate)
                sample = self._sample_independent(obs, inputs, legal, noise)
        except NonFiniteNetworkError as error:
            raise error._at(obs.locate(error._row)) from None
        sample.empty_masks = empty_masks
        return sample

    @torch.no_grad()
    def _sample_independent(
        self, obs: ObsBatch, inputs: ndarray, legal: LegalSets, noise: ndarray | None
    ) -> ActionSample:
        """Pick all parts at once, from the last rows of `legal`."""
        actor, critic = self._run_for_acting(obs, inputs)
        rows = np.arange(legal.rows - len(inputs), legal.rows)
        distribution = self.distribution(actor, inputs, legal, rows)
        action = distribution.sample(self._optional_tensor(noise))
        return self._as_sample(action, distribution, inputs, actor, critic)

    @torch.no_grad()
    def sample_autoregressive(
        self,
        actor: TrunkOutput,
        critic: TrunkOutput,
        inputs: ndarray,
        decoding: DecodingState,
        legal: LegalSets,
        noise: ndarray | None,
    ) -> ActionSample:
        """Pick each part from what the constraints allow by then, and append that to `legal`."""
        actions = decoding.actions
        all_noise = self._optional_tensor(noise)
        log_std = self._network.log_stds(actor)
        head = self._network.decode_parts(actor, actions, decoding.order)

        outputs = {}
        picked = None
        for part in decoding:
            output = next(head) if picked is None else head.send(picked)
            if not output.isfinite().all():
                raise non_finite_output(self._network, inputs)
            outputs[part] = output
            part_noise = None if all_noise is None else all_noise[:, part, None]
            if part < actions.discrete_count:
                mask = self.tensor(decoding.options(part))
                extras = self._network.extras[part]
                categorical = MaskedCategorical(output[:, None], mask[:, None], extras)
                picked = categorical.sample(part_noise)[:, 0]
                decoding.discrete[:, part] = picked.cpu().numpy()
            else:
                index = part - actions.discrete_count
                bounds = self.tensor(decoding.range(part))
                gaussian = SquashedGaussian(output, log_std[..., index, None], bounds[:, None])
                picked = gaussian.sample(part_noise)[:, 0]
                decoding.continuous[:, index] = picked.cpu().numpy()
        legal.append_decoded(decoding)

        distribution = ActionDistribution(
            actions,
            torch.cat([outputs[part] for part in sorted(outputs)], 1),
            self.tensor(decoding.legal),
            log_std,
            self.tensor(decoding.bounds),
        )
        action = self.tensor(decoding.discrete), self.tensor(decoding.continuous)
        return self._as_sample(action, distribution, inputs, actor, critic)

    @torch.no_grad()
    def _run_for_acting(self, obs: ObsBatch, inputs: ndarray) -> tuple[TrunkOutput, TrunkOutput]:
        """Run the trunks. Without memory, a forced move gets zeros in place of their outputs."""
        free = None if self._network.rnn_state_size else obs.unforced_rows()
        if free is None:
            return self._run_trunks(inputs, obs.rnn_states)
        trunk = self._network.actor
        hidden = self._network.log_std.new_zeros(len(inputs), trunk.width)
        slots = obs.spec.slots_by_set
        items = Items.none(hidden, trunk.item_width, slots) if slots else None
        if len(free):
            rows = self.tensor(free)
            hidden[rows], found, _ = trunk.read(self.tensor(inputs[free]), None, None)
            items = None if found is None else found.spread(rows, len(inputs))
        actor = TrunkOutput(hidden, items, None)
        return actor, actor

    def _as_sample(
        self,
        action: tuple[Tensor, Tensor],
        distribution: ActionDistribution,
        inputs: ndarray,
        actor: TrunkOutput,
        critic: TrunkOutput,
    ) -> ActionSample:
        discrete, continuous = (part.cpu().numpy() for part in action)
        if not np.isfinite(continuous).all():
            raise non_finite_output(self._network, inputs)
        rnn_states = self._network.next_rnn_states(actor, critic)
        return ActionSample(
            discrete,
            continuous,
            log_probs=distribution.log_prob(*action).cpu().numpy(),
            rnn_states=None if rnn_states is None else rnn_states.detach().cpu().numpy(),
        )

    # Scoring

    def evaluate_actions(self, batch: Minibatch) -> PolicyOutputs[Tensor]:
        """Score the actions under autograd."""
        network = self._network
        acted, free = batch.unforced()
        if free is None or network.critic is None:
            actor, critic = self._run_trunks(
                batch.inputs, batch.rnn_states, batch.lengths, with_critic=True
            )
            values = network.value(critic.hidden).squeeze(1)
            return PolicyOutputs(*self._score_actions(actor, batch), values)

        values = network.value(network.critic(self.tensor(batch.inputs))).squeeze(1)
        scores = values.new_zeros(2, len(values))  # A forced move is certain.
        if len(free):
            actor = network.actor.read(self.tensor(acted.inputs), None, None)
            scores[:, self.tensor(free)] = torch.stack(self._score_actions(actor, acted))
        return PolicyOutputs(scores[0], scores[1], values)

    def _score_actions(self, actor: TrunkOutput, batch: Minibatch) -> tuple[Tensor, Tensor]:
        """Return each action's log-probability, and the entropy."""
        action = self.tensor(batch.discrete), self.tensor(batch.continuous)
        distribution = self.distribution(actor, batch.inputs, batch.legal, batch.rows, action)
        if batch.mixture is not None:
            return distribution.mean_log_prob(self.tensor(batch.mixture)), distribution.entropy()
        return distribution.log_prob(*action), distribution.entropy()

    def distribution(
        self,
        actor: TrunkOutput,
        inputs: ndarray,
        legal: LegalSets,
        rows: ndarray,
        action: tuple[Tensor, ...] = (),
    ) -> ActionDistribution:
        """Build the masked distribution, along `action` where parts depend on each other."""
        outputs = self._network.outputs(actor, *action)
        if not outputs.isfinite().all():
            raise non_finite_output(self._network, inputs)
        mask = self.tensor(legal.dense(rows))
        bounds = self.tensor(legal.bounds_of(rows))
        log_std = self._network.log_stds(actor)
        return ActionDistribution(legal.actions, outputs, mask, log_std, bounds)

    @with_torch_defaults
    @torch.no_grad()
    def log_probs(self, batch: Minibatch) -> ndarray:
        micro_batches = batch.split(self._max_rows(batch))
        log_probs = [self.evaluate_actions(part).log_probs for part in micro_batches]
        return torch.cat(log_probs).cpu().numpy()

    @with_torch_defaults
    @torch.no_grad()
    def outputs(self, batch: Minibatch) -> PolicyOutputs[ndarray]:
        pieces = map(self.evaluate_actions, batch.split(self._max_rows(batch)))
        return PolicyOutputs(*(torch.cat(x).cpu().numpy() for x in zip(*pieces, strict=True)))

    @with_torch_defaults
    @torch.no_grad()
    def probs(self, inputs: ndarray, legal: LegalSets) -> ndarray:
        actor, _ = self._run_trunks(inputs, None)
        distribution = self.distribution(actor, inputs, legal, np.arange(legal.rows))
        return distribution.probs().cpu().numpy()

    @with_torch_defaults
    @torch.no_grad()
    def priors(self, inputs: ndarray, legal: LegalSets) -> Priors:
        rows = np.arange(legal.rows)
        actor, critic = self._run_trunks(inputs, None, with_critic=True)
        probs = self.distribution(actor, inputs, legal, rows).probs().cpu().numpy()
        values = self._network.value(critic.hidden).squeeze(1).cpu().numpy()
        if not np.isfinite(values).all():
            raise non_finite_output(self._network, inputs)
        segments, options = legal.columns(rows)
        return Priors(segments, options, probs[row_of_each_column(segments), options], values)

    @with_torch_defaults
    @torch.no_grad()
    def conditional_probs(self, batch: Minibatch) -> tuple[ndarray, ndarray]:
        actor, _ = self._run_trunks(batch.inputs, batch.rnn_states)
        action = self.tensor(batch.discrete), self.tensor(batch.continuous)
        distribution = self.distribution(actor, batch.inputs, batch.legal, batch.rows, action)
        stds = self._network.log_stds(actor).exp()
        return distribution.probs().cpu().numpy(), stds.cpu().numpy().ravel()

    def values(self, inputs: ndarray, rnn_states: RNNStates = None) -> ndarray:
        values = np.empty(len(inputs), np.float32)
        size = min(_MAX_VALUE_ROWS, self._max_rows_with_sets(inputs))
        for first in range(0, len(inputs), size):
            rows = slice(first, first + size)
            block = self._run_critic(inputs[rows], None if rnn_states is None else rnn_states[rows])
            if not np.isfinite(block).all():
                raise non_finite_output(self._network, inputs[rows])
            values[rows] = block
        return values

    @with_torch_defaults
    @torch.no_grad()
    def _run_critic(self, inputs: ndarray, rnn_states: RNNStates) -> ndarray:
        network = self._network
        if network.critic is not None and not network.rnn_state_size:
            hidden = network.critic(self.tensor(inputs))
        else:
            hidden = self._run_trunks(inputs, rnn_states, with_critic=True)[1].hidden
        return network.value(hidden).squeeze(1).cpu().numpy()

    @with_torch_defaults
    @torch.no_grad()
    def next_rnn_states(self, inputs: ndarray, rnn_states: ndarray) -> ndarray:
        after = self._network.next_rnn_states(*self._run_trunks(inputs, rnn_states))
        return rnn_states if after is None else after.cpu().numpy()

    # Gradients

    @with_torch_defaults
    @torch.enable_grad()
    def backpropagate(
        self,
        batch: Minibatch,
        targets: ndarray,
        loss: Loss,
        derivative: LossDerivative | None = None,
    ) -> dict[str, float]:
        """Accumulate over micro-batches, if the whole one's logits would fill the memory."""
        means: dict[str, float] = {}
        for part in batch.split(self._max_rows(batch)):
            share = len(part.rows) / len(batch.rows)
            part_targets = self.tensor(targets.take(part.rows, 0))
            value, metrics = loss(self.evaluate_actions(part), part_targets)
            (share * value).backward()
            for name, metric in metrics.items():
                means[name] = means.get(name, 0.0) + share * metric.item()
        return means

    # Speed

    def torch_threads(self, wanted: int | None, available: int) -> int:
        """Default to all threads for a heavy network, and else to one.

        PyTorch's threads spin while idle, so on a busy machine only a heavy network gains.
        """
        trunk = self._network.actor
        is_large = sum(parameter.numel() for parameter in trunk.parameters()) > HEAVY
        has_convolutions = any(isinstance(x, nn.Conv2d | nn.Conv3d) for x in trunk.modules())
        return wanted or (available if is_large or has_convolutions else 1)

    def tensor(self, array: ndarray) -> Tensor:
        """Put the array on the network's device."""
        return torch.from_numpy(array).to(self._network.log_std.device)

    def _optional_tensor(self, array: ndarray | None) -> Tensor | None:
        return None if array is None else self.tensor(array)

    def _max_rows(self, batch: Minibatch) -> int:
        by_logits = _MAX_LOGITS // ((batch.legal.actions.width + 1) * self._cost_per_logit)
        return max(min(by_logits, self._max_rows_with_sets(batch.inputs)), 1)

    def _max_rows_with_sets(self, inputs: ndarray) -> int:
        """Return how many of these decisions attention should take at once, at least 1."""
        if not (isinstance(self._normalizer, SetNormalizer) and len(inputs)):
            return max(len(inputs), 1)
        return max(self._rows_for_attention(self._normalizer.count_rows(inputs)), 1)

    def _rows_for_attention(self, counts: ndarray) -> int:
        """Return how many decisions attention takes at once, with all padded to the most rows.

        `counts` has the rows of each set in each decision.
        """
        return _MAX_PAIRS // int(1 + counts.max(0).sum()) ** 2

    def _run_trunks(
        self,
        inputs: ndarray,
        rnn_states: RNNStates,
        lengths: ndarray | None = None,
        with_critic: bool = False,
    ) -> tuple[TrunkOutput, TrunkOutput]:
        return self._network.read(
            self.tensor(inputs),
            self._optional_tensor(rnn_states),
            self._optional_tensor(lengths),
            with_critic,
        )
