"""`Policy`: raw observations in, elements of the action space out."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.torch_engine import RNNStates
from maskrl.errors import MaskRLError, SettingsError, SpaceError
from maskrl.policy import acting, checkpoint
from maskrl.policy.acting import ObsBatch
from maskrl.policy.explain import explain
from maskrl.policy.inputs import read_many, read_one
from maskrl.policy.model import Arrays, Model
from maskrl.spec.spec import PolicySpec
from maskrl.validation import whole_number


class Policy:
    """Acts without an environment or a trainer. Get one from `maskrl.load` or `PPO.policy`.

    The mask is read from where it was in training, unless `mask=` gives one. Acting changes
    neither weights nor statistics.

    A policy with memory acts through `episode()`. Its other methods answer as at the first step.

    Methods for many observations take a list of them, or arrays with a row each as a vector
    environment returns; likewise for their infos and masks.
    """

    def __init__(
        self, model: Model, spec: PolicySpec | None = None, seed: int | None = None
    ) -> None:
        self._model, self._spec = model, spec or model.spec
        self.set_seed(seed)

    @property
    def observation_space(self) -> Space:
        return self._spec.observation_space

    @property
    def action_space(self) -> Space:
        return self._spec.actions.space

    def set_seed(self, seed: int | None) -> None:
        """Make the actions drawn with `deterministic=False` repeatable."""
        self._rng = np.random.default_rng(None if seed is None else whole_number("seed", seed, 0))

    def act(
        self,
        obs: Any,
        info: Any = None,
        *,
        mask: Any = None,
        deterministic: bool = True,
        on_empty_mask: Any = "error",
    ) -> Any:
        """The likeliest legal action, or with `deterministic=False` a random draw."""
        self._check_memoryless()
        noise = self._noise(1, deterministic)
        if (action := self._at_once(obs, info, mask, noise)) is not None:
            return action
        return self._choose(read_one(self._spec, obs, info, mask, on_empty_mask), noise)[0][0]

    def act_batch(
        self,
        observations: Any,
        infos: Any = None,
        *,
        mask: Any = None,
        deterministic: bool = True,
        on_empty_mask: Any = "error",
    ) -> Any:
        """An action for each observation: an array of them, or a list if they are Dict or Tuple."""
        self._check_memoryless()
        obs_batch = read_many(self._spec, observations, infos, mask, on_empty_mask)
        actions, _ = self._choose(obs_batch, self._noise(len(obs_batch.flat_mask), deterministic))
        space = self.action_space
        if space.shape is None:
            return actions
        return np.array(actions, space.dtype).reshape(len(actions), *space.shape)

    def probs(self, observations: Any, infos: Any = None, *, mask: Any = None) -> np.ndarray:
        """(observations, options): each option's probability, discrete parts end to end."""
        if not self._spec.actions.discrete_count:
            raise SpaceError(
                f"probs needs a discrete part, and the action space is {self.action_space}. "
                "Use log_prob for a density."
            )
        obs_batch = read_many(self._spec, observations, infos, mask, "error")
        if self._model.walks(obs_batch.spec) and len(obs_batch.spec.order) > 1:
            raise SpaceError(
                "The parts of this action depend on each other, so an option has no probability "
                "by itself. Use log_prob on whole actions."
            )
        return acting.probs(self._model, obs_batch)

    def value(self, observations: Any, infos: Any = None, *, mask: Any = None) -> np.ndarray:
        """The critic's estimate of each discounted return, in the environment's units.

        A mask is needed only with `mask_as_input` or `candidates`, and may be empty.
        """
        obs_batch = read_many(
            self._spec, observations, infos, mask, "error", self._spec.features_need_mask
        )
        inputs = self._model.normalizer.apply(obs_batch.features, obs_batch.locate)
        return self._model.engine.values(inputs) * np.float32(self._model.value_scale)

    def log_prob(self, obs: Any, action: Any, info: Any = None, *, mask: Any = None) -> float:
        """The log-probability of `action`; `-inf` as soon as one part is illegal.

        A float Box adds the log-density of its Gaussian, before clipping, in the Box's units.
        """
        return self.episode().log_prob(obs, action, info, mask=mask)

    def explain(self, obs: Any, info: Any = None, *, mask: Any = None) -> str:
        """A table to print: what is allowed here, and how likely each option is."""
        return self.episode().explain(obs, info, mask=mask)

    def episode(self) -> "EpisodePolicy":
        """An object with the same `act`, for one episode."""
        return EpisodePolicy(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a folder of JSON and safetensors, replacing a policy saved there."""
        checkpoint.write(Path(path).expanduser(), "policy", *self._saved())

    def __repr__(self) -> str:
        source = self._spec.source
        mask = f"mask from {source.name}" if source.masked else "no mask"
        return f"Policy({self.observation_space} -> {self.action_space}, {mask})"

    def _saved(self) -> tuple[dict[str, Any], Arrays]:
        return {**self._model.describe(), "spec": self._spec.to_json()}, self._model.arrays()

    def _on(self, device: Any, fast: bool) -> "Policy":
        """A copy."""
        return Policy(self._model.on(device, fast), self._spec)

    def _load(self, description: Mapping[str, Any], arrays: Arrays) -> None:
        """Take the weights of another policy of this shape."""
        self._model.load(arrays)

    def _at_once(self, obs: Any, info: Any, mask: Any, noise: Any) -> Any:
        """None unless the policy is plain and the decision sound."""
        model, spec = self._model, self._spec
        if model.one_step is None or spec.constraints:
            return None
        features, flat_mask = spec.allocate(1)
        try:
            if mask is None:
                spec.read(obs, info, features[0], flat_mask[0])
            else:
                spec.read_with_mask(obs, mask, features[0], flat_mask[0])
        except MaskRLError:
            return None
        drawn = model.one_step.choose(features, flat_mask, None, noise)
        return None if drawn is None else spec.actions.decode(drawn.discrete, drawn.continuous)[0]

    def _noise(self, count: int, deterministic: bool) -> Any:
        return None if deterministic else self._model.noise(self._rng, count)

    def _choose(self, obs_batch: ObsBatch, noise: Any) -> tuple[list[Any], RNNStates]:
        model, actions, count = self._model, obs_batch.spec.actions, len(obs_batch.flat_mask)
        if not count:
            return [], None
        drawn, _ = acting.choose(model, obs_batch, LegalSets(actions, count), noise)
        return actions.decode(drawn.discrete, drawn.continuous), drawn.rnn_states

    def _check_memoryless(self) -> None:
        if self._model.network.rnn_state_size:
            raise SettingsError(
                "This policy has memory, which a lone call would lose. Start each episode with "
                "episode = policy.episode(), and call episode.act."
            )


class EpisodePolicy:
    """A policy within one episode, holding its memory if it has any."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._rnn_states: RNNStates = None

    def act(
        self,
        obs: Any,
        info: Any = None,
        *,
        mask: Any = None,
        deterministic: bool = True,
        on_empty_mask: Any = "error",
    ) -> Any:
        """As `Policy.act`. Call it once for each step, in order."""
        policy = self._policy
        obs_batch = read_one(policy._spec, obs, info, mask, on_empty_mask)._replace(
            rnn_states=self._rnn_states
        )
        (action,), self._rnn_states = policy._choose(obs_batch, policy._noise(1, deterministic))
        return action

    def log_prob(self, obs: Any, action: Any, info: Any = None, *, mask: Any = None) -> float:
        """As `Policy.log_prob`, for the step that `act` would take next. Changes no memory."""
        obs_batch = read_one(self._policy._spec, obs, info, mask, "error")
        return acting.log_prob(
            self._policy._model, obs_batch._replace(rnn_states=self._rnn_states), action
        )

    def explain(self, obs: Any, info: Any = None, *, mask: Any = None) -> str:
        """As `Policy.explain`, for the step that `act` would take next. Changes no memory."""
        obs_batch = read_one(self._policy._spec, obs, info, mask, "error")
        return explain(self._policy._model, obs_batch._replace(rnn_states=self._rnn_states))
