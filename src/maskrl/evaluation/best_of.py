"""`best_of`: play one episode many times, and keep the best attempt."""

import copy
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.make import make_envs
from maskrl.errors import SettingsError
from maskrl.evaluation.determinism import DeterminismCheck
from maskrl.evaluation.evaluate import check_repeatable, make_eval_config, play
from maskrl.interop.load import load_player
from maskrl.rollout.callbacks import Callback, CallbacksArgument
from maskrl.validation import whole_number


@dataclass(frozen=True)
class BestEpisode:
    actions: list[Any]
    """What to send after `env.reset(seed=seed)`; with several agents, a dict for each step."""
    seed: int
    total_reward: float
    metrics: dict[str, float]
    scores: list[float]
    """Of every attempt. The first is the greedy one."""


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
    """
    if mode not in ("max", "min"):
        raise SettingsError(f'mode is {mode!r}. Give "max" or "min".')
    policy, trails = load_player(policy), _Trails()
    eval_config = make_eval_config(policy, whole_number("n", n, 1), seed, callbacks, **keywords)
    eval_config = replace(eval_config, reset_seed=seed, on_decisions=DeterminismCheck())
    eval_config.callbacks.add(trails)
    attempts: list[dict[str, float]] = []
    with closing(make_envs(env, env_config, None)) as env_set:
        check_repeatable(env_set)
        for count, is_greedy in [(1, True), (eval_config.episodes - 1, False)]:
            result = play(
                policy, env_set, replace(eval_config, episodes=count, deterministic=is_greedy)
            )
            pairs = zip(result.episode_metrics, result.returns, strict=True)
            attempts += [metrics | {"return": total} for metrics, total in pairs]
    if any(metric not in attempt for attempt in attempts):
        raise SettingsError(
            f"metric={metric!r} needs a callback that returns it for every episode."
        )
    scores = [attempt[metric] for attempt in attempts]
    best = scores.index(max(scores) if mode == "max" else min(scores))
    total = attempts[best].pop("return")
    return BestEpisode(trails.episodes[best], seed, total, attempts[best], scores)


class _Trails(Callback):
    def __init__(self) -> None:
        self.episodes: list[list[Any]] = []
        self._actions: list[Any] = []

    def on_step(self, step: Step) -> None:
        self._actions.append(copy.deepcopy(step.action))

    def on_episode_end(self, episode: EpisodeEnd) -> None:
        self.episodes.append(self._actions)
        self._actions = []
