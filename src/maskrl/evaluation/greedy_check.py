"""Noticing that a policy does clearly worse greedily than by sampling, as it does in training."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.make import EnvSet
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.player import has_controller
from maskrl.evaluation.result import Evaluation
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team, group_of
from maskrl.report.metrics import student_quantile
from maskrl.rollout.callbacks import Callback, Callbacks

_MIN_EPISODES = 6
"""The sampled episodes that it takes to say anything, or to give up."""
_MAX_EPISODES = 40
_MAX_COST = 0.75
"""The most episodes and steps to spend, as a share of those of the greedy evaluation."""
_CLEAR_GAP = 0.1
"""The least gap between the mean returns that is worth a warning, as a share of the larger."""
_CONFIDENCE = 0.999
"""The one-sided level of the paired t-test."""


def warn_if_greedy_is_worse(
    player: Any,
    env_set: EnvSet,
    eval_config: EvalConfig,
    greedy: Evaluation,
    play: Callable[[Any, EnvSet, EvalConfig], Evaluation],
) -> bool:
    """Play the first episodes of an evaluation again by sampling, and warn if that is far better.

    Nothing is played against an opponent, or where the caller chose how the policy acts. Neither
    callbacks nor controllers are called, since they may count what they see.

    Args:
        player, env_set, eval_config: What `play` was called with.
        greedy: What it returned.
        play: The function that evaluates.

    Returns:
        Whether it warned.
    """
    is_greedy_by_default = eval_config.deterministic is None and not greedy.outcomes
    episodes = min(int(_MAX_COST * len(greedy.returns)), _MAX_EPISODES)
    can_pair = episodes >= _MIN_EPISODES and not env_set.is_vector
    is_policy = isinstance(player, Policy | Team) and not has_controller(player)
    if not (is_greedy_by_default and can_pair and is_policy):
        return False
    if not any(policy._model.is_greedy(None) for policy in group_of(player).policies().values()):
        return False

    trial = _Trial(greedy.returns[:episodes], steps=_MAX_COST * sum(greedy.lengths))
    sampling = replace(
        eval_config,
        episodes=episodes,
        deterministic=False,
        callbacks=Callbacks(trial),
        most_copies=_MIN_EPISODES,
    )
    # The trial may end by raising. Nor must a fault that only sampling meets cost the result.
    with suppress(Exception):
        play(player, env_set, sampling)
    if not trial.is_conclusive():
        return False

    count = len(trial.sampled)
    warnings.warn(
        "The greedy policy is clearly worse than the sampled one, which training reports: its mean "
        f"return is {fmean(greedy.returns[:count]):.4g} against {fmean(trial.sampled):.4g} on the "
        f"same {count} episodes. Act and evaluate with deterministic=False (--sample), or train on "
        "until the two agree.",
        stacklevel=3,
    )
    return True


def is_ahead(sampled_return: float, greedy_return: float, gap: float = _CLEAR_GAP / 2) -> bool:
    """Return whether the first is higher by this share. The default is worth a closer look."""
    return sampled_return - greedy_return > gap * max(abs(sampled_return), abs(greedy_return))


class _TrialIsOver(Exception):
    """No more sampled episodes are needed, or there are no steps left for them."""


class _Trial(Callback):
    """Sampled episodes beside the greedy ones with the same seeds, for as long as they lead."""

    def __init__(self, greedy: list[float], steps: float) -> None:
        self.sampled: list[float] = []
        self._greedy = greedy
        self._waiting: dict[int, float] = {}
        """By number, the returns of episodes that have ended before an earlier one."""
        self._steps_left = steps

    def on_step(self, step: Step) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise _TrialIsOver

    def on_episode_end(self, episode: EpisodeEnd) -> None:
        self._waiting[episode._number] = episode.total_reward
        while len(self.sampled) in self._waiting:
            self.sampled.append(self._waiting.pop(len(self.sampled)))
            if len(self.sampled) >= _MIN_EPISODES and not is_ahead(*self._means()):
                raise _TrialIsOver

    def is_conclusive(self) -> bool:
        """Return whether sampling is better by a clear gap, and by more than luck."""
        count = len(self.sampled)
        if count < _MIN_EPISODES or not is_ahead(*self._means(), gap=_CLEAR_GAP):
            return False
        gains = [left - right for left, right in zip(self.sampled, self._greedy, strict=False)]
        standard_error = stdev(gains) / math.sqrt(count)
        return fmean(gains) > student_quantile(count - 1, _CONFIDENCE) * standard_error

    def _means(self) -> tuple[float, float]:
        """Return the mean sampled return so far, and the greedy one over the same episodes."""
        return fmean(self.sampled), fmean(self._greedy[: len(self.sampled)])
