"""`Policy`: raw observations in, elements of the action space out."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import MaskRLError, SpaceError, nowhere
from maskrl.policy import store
from maskrl.policy.engine import Batch
from maskrl.policy.legal import LegalSets
from maskrl.policy.model import Model
from maskrl.spec.arguments import whole_number
from maskrl.spec.mask_forms import mask_rows
from maskrl.spec.spaces import describe, info_row, unstack
from maskrl.spec.spec import Spec


class Policy:
    """Acts without an environment or a trainer. Get one from `maskrl.load` or `PPO.policy`.

    The mask is read from where it was in training, unless `mask=` gives one. Acting changes
    neither weights nor statistics.

    Methods for many observations take a list of them, or arrays with a row each as a vector
    environment returns; likewise for their infos and masks.
    """

    def __init__(self, model: Model, spec: Spec | None = None, seed: int | None = None) -> None:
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
        inputs, legal = self._one(obs, info, mask, on_empty_mask)
        return self._choose(inputs, legal, deterministic)[0]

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
        inputs, legal = self._many(observations, infos, mask, on_empty_mask)
        actions, space = self._choose(inputs, legal, deterministic), self.action_space
        if space.shape is None:
            return actions
        return np.array(actions, space.dtype).reshape(len(actions), *space.shape)

    def probs(self, observations: Any, infos: Any = None, *, mask: Any = None) -> np.ndarray:
        """(observations, options): each option's probability, discrete parts end to end."""
        if not self._spec.actions.choice_count:
            raise SpaceError(
                f"probs needs a discrete part, and the action space is {self.action_space}. "
                "Use log_prob for a density."
            )
        return self._model.engine.probs(*self._many(observations, infos, mask, "error"))

    def value(self, observations: Any, infos: Any = None, *, mask: Any = None) -> np.ndarray:
        """The critic's estimate of each discounted return, in the environment's units.

        A mask is needed only with `mask_as_input`, and may be empty.
        """
        features, _ = self._read(observations, infos, mask, self._spec.mask_as_input)
        inputs = self._model.normalizer.apply(features, _in_batch)
        return self._model.engine.values(inputs) * np.float32(self._model.value_scale)

    def log_prob(self, obs: Any, action: Any, info: Any = None, *, mask: Any = None) -> float:
        """The log-probability of `action`; `-inf` as soon as one part is illegal.

        A float Box adds the log-density of its Gaussian, before clipping, in the Box's units.
        """
        inputs, legal = self._one(obs, info, mask, "error")
        actions = self._spec.actions
        choices, numbers = actions.encode(action)
        if (choices < 0).any():
            return -math.inf
        batch = Batch(inputs, legal, np.arange(1), choices[None], numbers[None])
        return float(self._model.engine.log_probs(batch)[0] - np.log(actions.scale).sum())

    def episode(self) -> "EpisodePolicy":
        """An object with the same `act`, for one episode."""
        return EpisodePolicy(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a folder of JSON and safetensors, replacing a policy saved there."""
        description = {**self._model.describe(), "spec": self._spec.to_json()}
        store.write(Path(path).expanduser(), "policy", description, self._model.arrays())

    def __repr__(self) -> str:
        source = self._spec.source
        mask = f"mask from {source.name}" if source.masked else "no mask"
        return f"Policy({self.observation_space} -> {self.action_space}, {mask})"

    def _choose(self, inputs: np.ndarray, legal: LegalSets, deterministic: bool) -> list[Any]:
        model = self._model
        noise = None if deterministic else model.noise(self._rng, len(inputs))
        choices, numbers, _ = model.engine.choose(inputs, legal, noise)
        return self._spec.actions.decode(choices, numbers)

    def _one(self, obs: Any, info: Any, mask: Any, on_empty: Any) -> tuple[np.ndarray, LegalSets]:
        spec, model = self._spec, self._model
        features, flags = spec.rows(1)
        if mask is None:
            spec.read(obs, info, features[0], flags[0])
        else:
            spec.read_with_mask(obs, mask, features[0], flags[0])
        legal = LegalSets(spec.actions, 1)
        legal.admit(flags, lambda row: spec.mend(row, on_empty, mask is not None), nowhere)
        return model.normalizer.apply(features), legal

    def _many(
        self, observations: Any, infos: Any, masks: Any, on_empty: Any
    ) -> tuple[np.ndarray, LegalSets]:
        features, flags = self._read(observations, infos, masks, with_mask=True)
        legal = LegalSets(self._spec.actions, len(flags))
        legal.admit(flags, lambda row: self._spec.mend(row, on_empty, masks is not None), _in_batch)
        return self._model.normalizer.apply(features, _in_batch), legal

    def _read(
        self, observations: Any, infos: Any, masks: Any, with_mask: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        spec = self._spec
        in_columns = isinstance(spec.observation_space, spaces.Tuple)
        observations = _rows(observations, "observations", in_columns)
        count = len(observations)
        if isinstance(infos, Mapping):
            infos = _info_rows(infos, count)
        infos = [None] * count if infos is None else _rows(infos, "infos", False, count)
        masks = (
            [None] * count if masks is None else mask_rows(masks, count, self.action_space, "mask=")
        )
        features, flags = spec.rows(count)
        for row, (obs, info, mask) in enumerate(zip(observations, infos, masks, strict=True)):
            try:
                if not with_mask:
                    spec.features.write(obs, features[row])
                elif mask is None:
                    spec.read(obs, info, features[row], flags[row])
                else:
                    spec.read_with_mask(obs, mask, features[row], flags[row])
            except MaskRLError as error:
                if row == 0:
                    error.args = (f"{error}\n{_WRAP_IT}",)
                raise error.at(_in_batch(row)) from None
        return features, flags


class EpisodePolicy:
    """A policy within one episode. Code written against it also suits a policy with state."""

    def __init__(self, policy: Policy) -> None:
        self.act = policy.act


_WRAP_IT = "This method takes many observations at once; put a single one in a list."


def _in_batch(row: int) -> str:
    return f"row {row} of the batch"


def _rows(batch: Any, name: str, tuple_is_columns: bool, count: int | None = None) -> Sequence[Any]:
    try:
        rows = list(batch) if isinstance(batch, tuple) and not tuple_is_columns else unstack(batch)
    except (TypeError, ValueError):
        raise SpaceError(f"{name} is {describe(batch)}, which has no rows. {_WRAP_IT}") from None
    if count not in (None, len(rows)):
        raise SpaceError(f"{name} has {len(rows)} rows for {count} observations. Give one each.")
    return rows


def _info_rows(infos: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    try:
        return [info_row(infos, row) for row in range(count)]
    except IndexError:
        raise SpaceError(f"infos has fewer rows than the {count} observations.") from None
