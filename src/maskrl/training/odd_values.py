"""Warnings about the numbers that a policy learns from: outliers, and features it cannot see."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import numpy as np

from maskrl.buffers.rollout import Rollout
from maskrl.engine.normalizer import VARIANCE_FLOOR, Normalizer
from maskrl.engine.outliers import Outlier
from maskrl.errors import Locate
from maskrl.policy.drift import feature_name
from maskrl.policy.group import SINGLE_AGENT, place_of
from maskrl.policy.model import Model
from maskrl.spec.actions import ActionSpec
from maskrl.spec.features import LARGEST_EXACT
from maskrl.spec.spec import PolicySpec
from maskrl.training.first_rollout import doubts_about_rollout

_MAX_WARNINGS = 5
"""How often one policy warns of outliers. Each warning names features that none before it has."""
_MAX_NAMES = 5

_TINY = VARIANCE_FLOOR**0.5 / 100
"""A feature with a smaller standard deviation reaches the networks with one below 0.01."""
_ROUNDING_NOISE = 1e-14
"""What float64 leaves of a value that should be 0."""

FeatureName = Callable[[int], str | None]
"""From a normaliser's column to its name, or to None if someone else warns of that column."""


class OddValueWarnings:
    """The warnings of one policy's learner, each of which is given once."""

    def __init__(self, name_of: FeatureName, policy: str = SINGLE_AGENT) -> None:
        self._name_of = name_of
        self._policy_place = place_of(policy)
        self._named_columns: set[int] = set()
        self._outlier_warnings = 0
        self._has_named_reward = False
        self._has_named_action = False
        self._has_seen_rollout = False

    @classmethod
    def for_policy(cls, name: str, spec: PolicySpec) -> Self:
        return cls(partial(feature_name, spec), name)

    def features(self, outliers: Sequence[Outlier], locate: Locate) -> None:
        """Name the features whose outliers were kept out of the statistics."""
        new = [x for x in outliers if x.column not in self._named_columns]
        new = [x for x in new if self._name_of(x.column) is not None]
        if not new or self._outlier_warnings == _MAX_WARNINGS:
            return
        self._named_columns.update(x.column for x in new)
        self._outlier_warnings += 1
        first, *others = new
        also = f" So do values of {self._names([x.column for x in others])}." if others else ""
        self._warn(
            locate(first.row),
            f"{self._name_of(first.column)} is {first.value:g}, which lies far outside its usual "
            f"range of {first.low:.3g} to {first.high:.3g}.{also} The networks see such a value "
            "clipped, and the observation statistics follow only a feature that has moved for "
            'good. If it marks "missing", give a flag for that and a usual value in its place.',
        )

    def rewards(self, rollout: Rollout, pulled_in: np.ndarray) -> None:
        """Name the reward that `pull_in_rewards` has changed most, if it has changed any."""
        if pulled_in is not rollout.rewards:
            row = int(np.abs(rollout.rewards - pulled_in).argmax())
            self.reward(rollout.rewards[row], pulled_in[row], rollout.locate(row))

    def reward(self, reward: float, counted_as: float, place: str = "") -> None:
        if not self._has_named_reward:
            self._has_named_reward = True
            self._warn(
                place,
                f"a reward of {reward:g} outweighs all others so far, and would leave nothing to "
                f"learn from them. It counts as {counted_as:.3g}. Rewards of that size count in "
                "full if they keep coming. Look for a fault, or bring the rewards closer together.",
            )

    def action(self, actions: ActionSpec, outlier: Outlier, locate: Locate) -> None:
        """Name a logged number of an action that lies far from the others."""
        if not self._has_named_action:
            self._has_named_action = True
            name = actions.part_name(actions.discrete_count + outlier.column)
            value = actions.in_own_units(np.array(outlier.value), outlier.column)
            self._warn(
                locate(outlier.row),
                f"{name} is {value:.6g}, which lies far from its other values, and may keep the "
                "clone from learning them. Correct the row, or leave it out.",
            )

    def unseen_options(self, actions: ActionSpec, options: Sequence[int]) -> None:
        """Name the options, of all parts end to end, that a log never allowed."""
        names = []
        for option in options[:_MAX_NAMES]:
            part = int(np.searchsorted(actions.offsets, option, "right")) - 1
            value = actions.option_names(part)[option - actions.offsets[part]]
            names.append(f"{actions.part_name(part)} = {value}")
        more = len(options) - len(names)
        self._warn(
            "",
            f"the episodes that are learnt from never allow {', '.join(names)}"
            f"{f' and {more:,} more' if more else ''}. The clone takes such an option only when "
            "nothing else is legal. To learn its worth, log it, or fine-tune with PPO.",
        )

    def first_rollout(self, model: Model, rollout: Rollout, gamma: float) -> None:
        """Say what a run's first decisions suggest about its declarations."""
        if not self._has_seen_rollout:
            self._has_seen_rollout = True
            for doubt in doubts_about_rollout(model, rollout, gamma):
                self._warn("", str(doubt))

    def unseen_features(self, normalizer: Normalizer) -> None:
        """Name the features whose differences cannot reach the networks, by their statistics."""
        mean, std = normalizer.statistics()
        size = np.abs(mean)
        step = np.spacing(size.astype(np.float32))
        is_few_steps = std < 4 * step

        is_on_offset = (size > LARGEST_EXACT) & (std < size / 20)
        is_rounded = is_on_offset | (is_few_steps & (std > 0) & (size > 1e4))
        rounded = self._own_columns(is_rounded)
        if rounded:
            self._warn(
                "",
                f"the values of {self._names(rounded)} lie near {mean[rounded[0]]:.3g}, where the "
                f"networks' float32 rounds to steps of {step[rounded[0]]:g}, and smaller "
                "differences are lost. Subtract the offset: give a time as the time from now.",
            )

        tiny = self._own_columns((std > _ROUNDING_NOISE) & (std < _TINY) & ~is_few_steps)
        if tiny:
            self._warn(
                "",
                f"the values of {self._names(tiny)} vary by only about {std[tiny[0]]:.0e}, which "
                "the networks take for no change. If they matter, give them in a smaller unit.",
            )

    def _own_columns(self, flags: np.ndarray) -> list[int]:
        return [x for x in np.flatnonzero(flags).tolist() if self._name_of(x) is not None]

    def _names(self, columns: Sequence[int]) -> str:
        names = ", ".join(str(self._name_of(column)) for column in columns[:_MAX_NAMES])
        more = len(columns) - _MAX_NAMES
        return f"{names} and {more} more" if more > 0 else names

    def _warn(self, place: str, message: str) -> None:
        warnings.warn(": ".join(filter(None, [self._policy_place, place, message])), stacklevel=1)
