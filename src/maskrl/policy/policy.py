"""`Policy`: raw observations in, elements of the action space out."""

import copy
import warnings
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import Space

from maskrl.engine.obs_batch import ObsBatch, RNNStates
from maskrl.errors import SettingsError, SpaceError
from maskrl.policy import checkpoint, inspection
from maskrl.policy.checkpoint import StateDict
from maskrl.policy.drift import describe_far_input
from maskrl.policy.inputs import read_many, read_one, stack_actions
from maskrl.policy.model import Model
from maskrl.policy.module import PolicyModule
from maskrl.policy.pickling import pack_model, unpack_model
from maskrl.policy.randomness import current_rng, seeded_rng

_HAS_MEMORY = (
    "This policy has memory, which a lone call would lose. Start each episode with "
    "episode = policy.episode(), and call episode.act."
)
_ALWAYS_WATCHED = 100
_WATCHED_EVERY = 53
"""Inputs are compared with training in the first calls, and then in one of so many. That costs as
much as acting does."""


class Policy:
    """A policy that picks legal actions. It needs no environment and no trainer.

    Get one from `maskrl.load` or `PPO.policy`. The mask is read from where it was in training,
    unless `mask=` gives one. Acting changes neither weights nor statistics.

    A policy with memory acts through `episode()`. Its other methods answer as at the first step.

    Methods for many observations take a list of them, or arrays with a row each as a vector
    environment returns; likewise for their infos and masks.
    """

    _calls = 0
    _has_warned = False

    def __init__(self, model: Model, seed: int | None = None) -> None:
        self._model = model
        self._module: PolicyModule | None = None
        self.set_seed(seed)

    @property
    def observation_space(self) -> Space:
        """The Gymnasium space of the observations that it takes, with any mask that is in them."""
        return self._model.spec.observation_space

    @property
    def action_space(self) -> Space:
        """The Gymnasium space of the actions that it returns."""
        return self._model.spec.actions.space

    def set_seed(self, seed: int | None) -> None:
        """Make the actions drawn with `deterministic=False` repeatable, also in copies.

        With None, every copy and every process draws its own.
        """
        self._rng = seeded_rng(seed)

    def act(
        self,
        obs: Any,
        info: Any = None,
        *,
        mask: Any = None,
        deterministic: bool | None = None,
        on_empty_mask: Any = "error",
    ) -> Any:
        """Return a legal action for one observation, ready to pass to `env.step`.

        Args:
            obs: The observation, as the environment gave it.
            info: The info that came with it. It is needed if the mask is there.
            mask: The action mask, or a set of legal actions. Default: the mask is read from where
                it was in training.
            deterministic: True for the greedy action, and False to sample. Default: greedy, unless
                the policy was trained with `equilibrium=True`.
            on_empty_mask: What to do if the mask allows nothing: `"error"`, `"allow_all"` or a
                fallback action.
        """
        model = self._model
        if model.network.rnn_state_size:
            raise SettingsError(_HAS_MEMORY)
        batch = read_one(model.spec, obs, info, mask, on_empty_mask)
        noise = None if model.is_greedy(deterministic) else model.noise(current_rng(self._rng), 1)
        sample = model.engine.sample(batch, noise)
        self._watch(batch)
        return batch.spec.actions.decode(sample.discrete, sample.continuous)[0]

    def act_batch(
        self,
        observations: Any,
        infos: Any = None,
        *,
        mask: Any = None,
        deterministic: bool | None = None,
        on_empty_mask: Any = "error",
    ) -> Any:
        """Return a legal action for each observation. The arguments are as for `act`.

        The result is an array, or a list if the action space is a Dict or a Tuple.
        """
        if self._model.network.rnn_state_size:
            raise SettingsError(_HAS_MEMORY)
        batch = read_many(self._model.spec, observations, infos, mask, on_empty_mask)
        actions = self._sample(batch, deterministic)[0] if len(batch.features) else []
        self._watch(batch)
        return stack_actions(actions, self.action_space)

    def probs(self, observations: Any, infos: Any = None, *, mask: Any = None) -> np.ndarray:
        """Return the action probabilities, with a row for each observation. Illegal ones are 0.

        If the action has several discrete parts, a row has the options of each part in turn.
        Parts that depend on each other are refused; use `log_prob` for those.
        """
        spec = self._model.spec
        if not spec.actions.discrete_count:
            raise SpaceError(
                f"probs needs a discrete part, and the action space is {self.action_space}. "
                "Use log_prob for a density."
            )
        return inspection.probs(self._model, read_many(spec, observations, infos, mask, "error"))

    def value(self, observations: Any, infos: Any = None, *, mask: Any = None) -> np.ndarray:
        """Return the critic's estimate of each discounted return, in the environment's units.

        A mask is needed only with `mask_as_input` or `candidates`, and may be empty.
        """
        model = self._model
        batch = read_many(model.spec, observations, infos, mask, "error", for_value=True)
        inputs = model.normalizer.apply(batch.features, batch.locate)
        return model.engine.values(inputs) * np.float32(model.value_scale)

    def log_prob(self, obs: Any, action: Any, info: Any = None, *, mask: Any = None) -> float:
        """Return the log-probability of `action`; `-inf` as soon as one part is illegal.

        A float Box adds the log-density of its Gaussian, before clipping, in the Box's units.
        """
        return self.episode().log_prob(obs, action, info, mask=mask)

    def explain(self, obs: Any, info: Any = None, *, mask: Any = None) -> str:
        """Return a table to print: what is allowed here, and how likely each option is."""
        return self.episode().explain(obs, info, mask=mask)

    def episode(self) -> "EpisodePolicy":
        """Return an `EpisodePolicy`, which has the same `act` and holds one episode's memory."""
        return EpisodePolicy(self)

    def module(self) -> PolicyModule:
        """Return the `torch.nn.Module` that shares this policy's weights, to train them yourself.

        Called on a batch of observations, it returns their masked distribution under autograd.
        """
        if self._module is None:
            self._module = PolicyModule(self._model)
        return self._module

    def save(self, path: str | PathLike[str]) -> None:
        """Save the policy in a folder that `maskrl.load` opens, replacing one saved there."""
        checkpoint.write_policy(Path(path).expanduser(), *self._to_checkpoint())

    def __repr__(self) -> str:
        source = self._model.spec.source
        mask = f"mask from {source.name}" if source.masked else "no mask"
        return f"Policy({self.observation_space} -> {self.action_space}, {mask})"

    # A pickle holds the model as a checkpoint. Copies need no such detour.

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = object.__new__(type(self))
        vars(other).update(copy.deepcopy(vars(self) | {"_module": None}, memo))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": pack_model(self._model), "_module": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model=unpack_model(state["_model"]))

    def _to_checkpoint(self) -> tuple[dict[str, Any], StateDict]:
        return self._model.describe(), self._model.state_dict()

    def _watch(self, batch: ObsBatch) -> None:
        """Warn, once, of an input that is far outside training."""
        self._calls = calls = self._calls + 1
        if (calls > _ALWAYS_WATCHED and calls % _WATCHED_EVERY) or self._has_warned:
            return
        if (warning := describe_far_input(self._model, batch)) is not None:
            self._has_warned = True
            warnings.warn(warning, stacklevel=3)

    def _sample(self, batch: ObsBatch, deterministic: bool | None) -> tuple[list[Any], RNNStates]:
        """Pick an action for each decision. Also returns the recurrent state after them."""
        model = self._model
        noise = (
            None
            if model.is_greedy(deterministic)
            else model.noise(current_rng(self._rng), len(batch.features))
        )
        sample = model.engine.sample(batch, noise)
        return batch.spec.actions.decode(sample.discrete, sample.continuous), sample.rnn_states


class EpisodePolicy:
    """A policy within one episode, which holds its recurrent state if it has memory.

    Get a new one from `Policy.episode` at the start of each episode.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._rnn_states: RNNStates = None

    def act(
        self,
        obs: Any,
        info: Any = None,
        *,
        mask: Any = None,
        deterministic: bool | None = None,
        on_empty_mask: Any = "error",
    ) -> Any:
        """Return an action as `Policy.act` does. Call it once for each step, in order."""
        batch = self._read(obs, info, mask, on_empty_mask)
        actions, self._rnn_states = self._policy._sample(batch, deterministic)
        self._policy._watch(batch)
        return actions[0]

    def log_prob(self, obs: Any, action: Any, info: Any = None, *, mask: Any = None) -> float:
        """Return `Policy.log_prob` for the step that `act` would take next. Changes no memory."""
        return inspection.log_prob(self._policy._model, self._read(obs, info, mask), action)

    def explain(self, obs: Any, info: Any = None, *, mask: Any = None) -> str:
        """Return `Policy.explain` for the step that `act` would take next. Changes no memory."""
        return inspection.explain(self._policy._model, self._read(obs, info, mask))

    def _read(self, obs: Any, info: Any, mask: Any, on_empty_mask: Any = "error") -> ObsBatch:
        batch = read_one(self._policy._model.spec, obs, info, mask, on_empty_mask)
        batch.rnn_states = self._rnn_states
        return batch
