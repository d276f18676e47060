"""`best_of`: play one episode many times, and keep the best attempt."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.errors import SettingsError
from maskrl.evaluation.evaluate import (
    DeterminismCheck,
    check_repeatable,
    make_eval_config,
    opening_envs,
    play,
)
from maskrl.interop.load import load_player
from maskrl.rollout.callbacks import Callback, CallbacksArgument
from maskrl.validation import whole_number


@dataclass(frozen=True)
class BestEpisode:
    """The result of `best_of`: the best attempt at one episode, and the scores of all."""

    actions: list[Any]
    """What to send after `env.reset(seed=seed)`; with several agents, a dict for each step."""
    seed: int
    """The seed of the episode."""
    total_reward: float
    """The best attempt's return."""
    metrics: dict[str, float]
    """The best attempt's custom metrics, from the callbacks."""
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
    num_envs: int | None = None,
    **keywords: Any,
) -> BestEpisode:
    """Play the episode of `env.reset(seed=seed)` `n` times: greedily once, and then by sampling.

    Args:
        policy: Any kind of player, as for `evaluate`.
        env: The environment, in any form that `PPO` takes but a vector environment.
        n: How many attempts to play.
        seed: What `reset` is given for every attempt.
        metric: What to score an attempt by: "return", or a metric from `callbacks`.
        mode: Whether the highest score is the best, or the lowest.
        env_config: The arguments for the environment's constructor.
        callbacks: As for `PPO`.
        num_envs: How many attempts to play at once, as for `evaluate`.
        **keywords: `mask`, `rule`, `max_steps` and others as for `evaluate`. No opponent.
            With `deterministic=False` the first attempt is sampled too.

    Returns:
        The best attempt's actions, and the scores of all.
    """
    if mode not in ("max", "min"):
        raise SettingsError(f'mode is {mode!r}. Give "max" or "min".')
    policy = load_player(policy)
    attempt_count = whole_number("n", n, 1)
    eval_config = make_eval_config(policy, attempt_count, seed, callbacks, **keywords)
    seed = eval_config.seed  # As an int, which is all that Gymnasium's `reset` takes.
    eval_config = replace(eval_config, reset_seed=seed, on_decisions=DeterminismCheck())
    if eval_config.deterministic and attempt_count > 1:
        warnings.warn(
            "deterministic=True holds for the first attempt only, since greedy attempts would all "
            "be the same. Leave it out, or pass n=1.",
            stacklevel=2,
        )

    attempts: list[dict[str, float]] = []
    actions: list[list[Any]] = []
    with opening_envs(env, env_config, num_envs, eval_config) as (env_set, eval_config):
        check_repeatable(env_set)
        action_log = _ActionLog()
        eval_config.callbacks.add(action_log)
        first_config = replace(eval_config, episodes=1, stream="first attempt")
        sampling_config = replace(eval_config, episodes=attempt_count - 1, deterministic=False)
        for config in (first_config, sampling_config):
            result = play(policy, env_set, config)
            actions += [action_log.episodes[number] for number in range(config.episodes)]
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
        actions=actions[best],
        seed=seed,
        total_reward=best_return,
        metrics=best_metrics,
        scores=scores,
    )


class _ActionLog(Callback):
    """A callback that keeps a copy of the actions of every episode."""

    def __init__(self) -> None:
        self.episodes: dict[int, list[Any]] = {}
        """By the episode's number."""
        self._running: dict[int, list[Any]] = {}
        """By copy."""

    def on_step(self, step: Step) -> None:
        self._running.setdefault(step.index, []).append(copy.deepcopy(step.action))

    def on_episode_end(self, episode: EpisodeEnd) -> None:
        self.episodes[episode._number] = self._running.pop(episode.index, [])
