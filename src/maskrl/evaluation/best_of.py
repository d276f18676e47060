"""`best_of`: play one episode many times, and keep the best attempt."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.make import make_envs
from maskrl.errors import SettingsError
from maskrl.evaluation.evaluate import DeterminismCheck, check_repeatable, make_eval_config, play
from maskrl.interop.load import load_player
from maskrl.rollout.callbacks import Callback, CallbacksArgument
from maskrl.validation import whole_number


@dataclass(frozen=True)
class BestEpisode:
    """The result of `best_of`: the best attempt at one episode, and the scores of all."""

    actions: list[Any]
    """What to send after `env.reset(seed=seed)`; with several agents, a dict for each step."""
    seed: int
    total_reward: float
    metrics: dict[str, float]
    scores: list[float]
    """The score of every attempt. The first is the greedy one, unless all were sampled."""


def best_of(
    policy: Any,
    env: Any,
    n: int = 16,
    *,
    seed: int = 0,
    metric: str = "return",
    mode: Literal["max", "min"] = "max",
    env_config: Mapping[str, Any] | None = None,
    callbacks: CallbacksArgument = None,
    **keywords: Any,
) -> BestEpisode:
    """Play the episode of `env.reset(seed=seed)` `n` times: greedily once, and then by sampling.

    Args:
        policy: Any kind of player, as for `evaluate`.
        metric, mode: What is best: the return or a metric from `callbacks`, and which way.
        **keywords: `mask`, `rule`, `max_steps` and others as for `evaluate`. No opponent.
            With `deterministic=False` the first attempt is sampled too.
    """
    if mode not in ("max", "min"):
        raise SettingsError(f'mode is {mode!r}. Give "max" or "min".')
    policy = load_player(policy)
    attempt_count = whole_number("n", n, 1)
    eval_config = make_eval_config(policy, attempt_count, seed, callbacks, **keywords)
    eval_config = replace(eval_config, reset_seed=seed, on_decisions=DeterminismCheck())
    action_log = _ActionLog()
    eval_config.callbacks.add(action_log)
    if eval_config.deterministic and attempt_count > 1:
        warnings.warn(
            "deterministic=True holds for the first attempt only, since greedy attempts would all "
            "be the same. Leave it out, or pass n=1.",
            stacklevel=2,
        )
    first_config = replace(eval_config, episodes=1)
    sampling_config = replace(eval_config, episodes=attempt_count - 1, deterministic=False)

    attempts: list[dict[str, float]] = []
    with closing(make_envs(env, env_config, None)) as env_set:
        check_repeatable(env_set)
        for config in (first_config, sampling_config):
            result = play(policy, env_set, config)
            for metrics, total_reward in zip(result.episode_metrics, result.returns, strict=True):
                attempts.append(metrics | {"return": total_reward})

    if any(metric not in attempt for attempt in attempts):
        raise SettingsError(
            f"metric={metric!r} needs a callback that returns it for every episode."
        )
    scores = [attempt[metric] for attempt in attempts]
    best = scores.index(max(scores) if mode == "max" else min(scores))
    best_metrics = attempts[best]
    best_return = best_metrics.pop("return")
    return BestEpisode(
        actions=action_log.episodes[best],
        seed=seed,
        total_reward=best_return,
        metrics=best_metrics,
        scores=scores,
    )


class _ActionLog(Callback):
    """A callback that keeps a copy of the actions of every episode."""

    def __init__(self) -> None:
        self.episodes: list[list[Any]] = []
        self._actions: list[Any] = []

    def on_step(self, step: Step) -> None:
        self._actions.append(copy.deepcopy(step.action))

    def on_episode_end(self, episode: EpisodeEnd) -> None:
        self.episodes.append(self._actions)
        self._actions = []
