"""A policy as a PyTorch module, for users who write their own algorithm."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.normalizer import CLIP
from maskrl.engine.obs_batch import IllegalAction, ObsBatch
from maskrl.engine.torch_engine import TorchEngine, is_decoded
from maskrl.errors import DeadEndError, MaskRLError, SettingsError, SpaceError
from maskrl.networks.actor_critic import ActorCritic
from maskrl.networks.sharing import alias, snapshot_heads
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.networks.trunk import TrunkOutput
from maskrl.policy.inputs import as_rows, read_many, stack_actions
from maskrl.policy.inspection import has_dependent_parts
from maskrl.policy.likelihood import log_units
from maskrl.policy.model import Model
from maskrl.spec.spaces import describe


class PolicyModule(nn.Module):
    """A `torch.nn.Module` over a policy's own weights. Get it from `Policy.module()`.

    What an optimiser does to its parameters, it does to the policy. It leaves the observation
    statistics as they are, but they are part of its `state_dict`.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        self.network = alias(model.network)
        self.training = False

    @with_torch_defaults
    def forward(
        self,
        observations: Any,
        infos: Any = None,
        *,
        mask: Any = None,
        state: Tensor | None = None,
        on_empty_mask: Any = "error",
    ) -> "MaskedDistribution":
        """Return the policy's distribution over legal actions, for a batch of observations.

        Args:
            observations, infos, mask, on_empty_mask: As for `Policy.act_batch`.
            state: With memory, the `state` of the previous step's distribution. Left out, each
                observation is the first of its episode.
        """
        model = self._model
        obs = read_many(
            model.spec, _from_torch(observations), infos, _from_torch(mask), on_empty_mask
        )
        if not len(obs.features):
            raise SpaceError("observations is empty. Give at least one.")
        if obs.spec.constraints:  # Rules are asked later, when an array may have been reused.
            obs.observations = copy.deepcopy(obs.observations)
        if state is not None:
            self._check_state(state, len(obs.features))
        inputs = model.normalizer.apply(obs.features, obs.locate)
        if model.normalizer.is_unfitted and _is_any_clipped(obs.features, inputs):
            warnings.warn(
                f"This policy has no observation statistics yet, so features beyond {CLIP:g} are "
                "clipped. Build it with normalize_obs=False, or let PPO learn one rollout first.",
                stacklevel=1,
            )
        return MaskedDistribution(model, self.network, obs, inputs, state)

    def train(self, mode: bool = True) -> Self:
        """Set `training`. The layers stay in eval mode, with no dropout or batch statistics."""
        self.training = mode
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy or a pickle the module of a copy of the policy."""
        return PolicyModule, (self._model,)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Refuse `to`, `double`, `share_memory` and the like, which would move the weights."""
        before = self._model.network.weights
        after = fn(before.new_zeros(1))
        if any(getattr(after, x) != getattr(before, x) for x in ("device", "dtype")):
            raise SettingsError(
                f"This module shares the policy's weights, so it stays {before.dtype} on "
                f"{before.device}. For another device, pass device= to the trainer or to load."
            )
        if after.is_shared() and not before.is_shared():
            raise SettingsError(
                "This module shares the policy's weights, so they cannot move to shared memory. "
                "Send its state_dict() to the other processes."
            )
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, array in self._model.get_statistics().items():
            destination[prefix + name] = torch.from_numpy(array)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if local_metadata.pop("assign_to_params_buffers", False):
            raise SettingsError("This module shares the policy's weights. Leave assign=True out.")
        others = dict(state_dict)
        statistics = self._model.get_statistics()
        for name, current in statistics.items():
            given = others.pop(prefix + name, None)
            if given is None:
                missing_keys.append(prefix + name)
            elif given.shape != current.shape:
                error_msgs.append(f"{prefix}{name} is {tuple(given.shape)}, not {current.shape}.")
            else:
                current[...] = given.cpu().numpy()
        self._model.set_statistics(statistics)
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _check_state(self, state: Any, count: int) -> None:
        size = self.network.rnn_state_size
        if not size:
            raise SettingsError("This policy has no memory. Leave state= out.")
        if not isinstance(state, Tensor) or state.shape != (count, size):
            got = f"of shape {tuple(state.shape)}" if isinstance(state, Tensor) else describe(state)
            raise SpaceError(
                f"state is {got}, and needs the shape {(count, size)}. Pass the state of the "
                "previous step's distribution, with zeros in the rows where an episode begins."
            )


class _Scored(NamedTuple):
    """The scores of one action for each observation."""

    log_probs: Tensor
    entropies: Tensor


class MaskedDistribution:
    """A policy's distribution over legal actions, for a batch of observations.

    Each tensor has an entry for each observation, and carries gradients to the module. As with
    `torch.distributions`, a later change of the weights does not change it.
    """

    def __init__(
        self,
        model: Model,
        network: ActorCritic,
        obs: ObsBatch,
        inputs: np.ndarray,
        state: Tensor | None,
    ) -> None:
        self._model = model
        self._network = snapshot_heads(network)
        self._obs = obs
        self._inputs = inputs
        self._value_scale = model.value_scale
        self._engine = TorchEngine(self._network, model.normalizer)  # The one with autograd.
        self._actor, self._critic = network.read(self._engine.tensor(inputs), state, None, True)
        self._latest: tuple[np.ndarray, np.ndarray] | None = None
        """The actions that were last sampled or scored, as `ActionSpec` encodes them."""

    @property
    def state(self) -> Tensor | None:
        """The memory after this step, to pass as `state=` with the next. None without memory."""
        return self._network.next_rnn_states(self._actor, self._critic)

    def sample(self, *, clip: bool = True) -> Any:
        """Draw a legal action for each observation, in the form that `Policy.act_batch` gives.

        `torch.manual_seed` makes the draws repeatable. With `clip=False`, a float Box is not
        clipped to its bounds: those are the draws whose `log_prob` gives an unbiased gradient.
        """
        actions = self._obs.spec.actions
        self._latest = self._pick(self._noise())
        return stack_actions(actions.decode(*self._latest, clip=clip), actions.space)

    def log_prob(self, actions: Any) -> Tensor:
        """Return the log-probability of each observation's action, as `Policy.log_prob` does."""
        self._latest = self._encode(actions)
        return self._score(*self._latest).log_probs

    def entropy(self) -> Tensor:
        """Return the entropy over what is legal.

        Where parts depend on each other, it is the sum of their entropies along the actions that
        were last sampled or scored. For sampled actions, its mean is the whole action's entropy.
        """
        if not has_dependent_parts(self._model, self._obs):
            return self._score(*self._pick(noise=None)).entropies
        return self._score(*(self._latest or self._pick(self._noise()))).entropies

    @with_torch_defaults
    def value(self) -> Tensor:
        """Return the critic's estimate of each discounted return, in the environment's units."""
        return self._network.value(self._critic.hidden).squeeze(1) * self._value_scale

    def _noise(self) -> np.ndarray:
        actions = self._obs.spec.actions
        count = len(self._inputs)
        uniforms = torch.rand(count, actions.discrete_count, dtype=torch.float32, device="cpu")
        normals = torch.randn(count, actions.continuous_count, dtype=torch.float32, device="cpu")
        return torch.cat([uniforms, normals], 1).numpy()

    @with_torch_defaults
    @torch.no_grad()
    def _pick(self, noise: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Pick an action for each observation: by `noise`, or without any the likeliest."""
        obs = self._obs
        engine = self._engine
        legal = LegalSets(obs.spec.actions, len(self._inputs))
        if is_decoded(self._network, obs.spec):
            decoding, _ = obs.decoding()
            trunks = self._actor, self._critic
            sample = engine.sample_autoregressive(*trunks, self._inputs, decoding, legal, noise)
            return sample.discrete, sample.continuous
        legal.append(obs.flat_mask, obs.repair, obs.locate)
        distribution = engine.distribution(self._actor, self._inputs, legal, np.arange(legal.rows))
        discrete, continuous = distribution.sample(None if noise is None else engine.tensor(noise))
        return discrete.cpu().numpy(), continuous.cpu().numpy()

    def _encode(self, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        actions = self._obs.spec.actions
        rows = as_rows(_from_torch(batch), "actions", actions.space)
        if len(rows) != len(self._inputs):
            raise SpaceError(
                f"actions has {len(rows)} rows for {len(self._inputs)} observations. Give one each."
            )
        encoded = []
        for row, action in enumerate(rows):
            try:
                encoded.append(actions.encode(action))
            except MaskRLError as error:
                raise error._at(self._obs.locate(row)) from None
        discrete, continuous = zip(*encoded, strict=True)
        return np.stack(discrete), np.stack(continuous)

    def _score(self, discrete: np.ndarray, continuous: np.ndarray) -> _Scored:
        """Score the actions. One that is illegal gets -inf, an entropy of 0, and no gradient."""
        rows = np.flatnonzero((discrete >= 0).all(1)).tolist()
        try:
            return self._score_rows(rows, discrete, continuous)
        except (IllegalAction, DeadEndError):
            legal_rows = [row for row in rows if self._is_legal(row, discrete, continuous)]
            return self._score_rows(legal_rows, discrete, continuous)

    def _is_legal(self, row: int, discrete: np.ndarray, continuous: np.ndarray) -> bool:
        try:
            self._obs.take([row]).follow(discrete[[row]], continuous[[row]])
        except (IllegalAction, DeadEndError):
            return False
        return True

    @with_torch_defaults
    def _score_rows(self, rows: list[int], discrete: np.ndarray, continuous: np.ndarray) -> _Scored:
        tensor = self._engine.tensor
        log_probs = self._actor.hidden.new_full((len(discrete),), -math.inf)
        entropies = torch.zeros_like(log_probs)
        if not rows:
            return _Scored(log_probs, entropies)

        followed = self._obs.take(rows).follow(discrete[rows], continuous[rows])
        action = tensor(followed.discrete), tensor(followed.continuous)
        hidden, items, _ = self._actor
        actor = TrunkOutput(
            hidden[rows], None if items is None else items.take(rows), rnn_states=None
        )
        distribution = self._engine.distribution(
            actor, self._inputs[rows], followed.legal, np.arange(len(rows)), action
        )
        # The network works in units where a Box's bounds are -1 and 1.
        log_scale = tensor(log_units(followed).astype(np.float32))
        log_probs[rows] = distribution.log_prob(*action) - log_scale
        entropies[rows] = distribution.entropy() + log_scale
        return _Scored(log_probs, entropies)


def _is_any_clipped(features: np.ndarray, inputs: np.ndarray) -> bool:
    return bool(((np.abs(inputs) == CLIP) & (np.abs(features) > CLIP)).any())


def _from_torch(value: Any) -> Any:
    """Turn the tensors in a batch into arrays."""
    if isinstance(value, Tensor):
        return value.detach().cpu().numpy()
    if isinstance(value, dict):
        return {key: _from_torch(child) for key, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_from_torch, value))
    return value
