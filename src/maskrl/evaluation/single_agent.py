"""The evaluation loop for an environment with one agent."""

from collections import Counter
from functools import partial
from itertools import count
from typing import Any, cast

import numpy as np

from maskrl.envs.make import EnvSet, split_evenly
from maskrl.envs.make_runner import make_runner
from maskrl.envs.runner import EpisodeResult
from maskrl.envs.serial import SerialEnvRunner
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.player import EvalPlayer, has_controller
from maskrl.evaluation.replays import VARY_THE_EPISODES, Trace, Tracer, find_originals
from maskrl.evaluation.result import Evaluation
from maskrl.evaluation.schedule import Played, Seeds, play_episodes
from maskrl.report.metrics import mean_by_name


class _Match:
    """A single agent's `Match`: the episodes from `first` up to `end`, on some copies."""

    def __init__(
        self, player: Any, env_set: EnvSet, config: EvalConfig, first: int, end: int | None
    ) -> None:
        self._config = config
        self._tracer = Tracer()
        self.player = EvalPlayer(player, config.like, config, config.deterministic is not False)
        self._seeds = Seeds(config.reset_seeds(), first, end)
        self._runner = make_runner(env_set, self._seeds, config.callbacks, config.max_steps)
        self._runner.episode_numbers = count(first)
        self._runner.start(self.player.spec_for)
        self.env_slots = list(self._runner.slots)
        self._steps = 0

    @property
    def is_watched(self) -> bool:
        return self._runner.is_being_watched

    def step(self) -> list[Played]:
        actions = self._config.pick_actions(self.player, self._runner, self._tracer)
        _, ended = self._runner.step(actions)
        self._steps += 1
        self._config.check_not_endless(self._steps, self.env_slots)
        return [
            Played(x.number, x, self._tracer.finish(x.slot, x.length, x.total_reward))
            for x in ended
        ]

    def go_on(self, end: int | None) -> None:
        self._seeds.end = end
        cast(SerialEnvRunner, self._runner).wake()


def play_single_agent(player: Any, env_set: EnvSet, eval_config: EvalConfig) -> Evaluation:
    """Play the episodes, and return their results."""
    with eval_config.global_randomness().in_force():
        if env_set.is_vector:
            played = _play_on_vector(player, env_set, eval_config)
        else:
            start = partial(_Match, player)
            played = play_episodes(start, env_set, eval_config, has_controller(player))
    results = [episode.result for episode in played]
    traces = [episode.trace for episode in played]
    originals = (
        _originals_in_rounds(results, traces) if env_set.is_vector else find_originals(traces)
    )

    episode_metrics = [result.metrics for result in results]
    evaluation = Evaluation(
        returns=[result.total_reward for result in results],
        lengths=[result.length for result in results],
        seeds=[result.seed for result in results],
        metrics=mean_by_name(episode_metrics),
        episode_metrics=episode_metrics,
        _originals=originals,
    )
    return evaluation._noting_replays(VARY_THE_EPISODES)


def _play_on_vector(player: Any, env_set: EnvSet, config: EvalConfig) -> list[Played]:
    """Let each copy play a fixed share. Taking the first to finish would favour short episodes."""
    match = _Match(player, env_set, config, 0, None)
    match.player.draw_from(np.random.default_rng(np.random.SeedSequence(config.seed).spawn(2)[1]))
    episodes_left = split_evenly(config.episodes, env_set.size)
    played: list[Played] = []
    while len(played) < config.episodes:
        match.env_slots = [slot for slot in match.env_slots if episodes_left[slot.index]]
        for episode in match.step():
            if episodes_left[episode.result.slot]:
                episodes_left[episode.result.slot] -= 1
                played.append(episode)
    return played


def _originals_in_rounds(results: list[EpisodeResult], traces: list[Trace]) -> list[int]:
    """Do as `find_originals`, taking an episode of each copy in turn, however long those took."""
    played = Counter[int]()
    turns = []
    for result in results:
        turns.append((played[result.slot], result.slot))
        played[result.slot] += 1
    order = sorted(range(len(results)), key=turns.__getitem__)
    originals = dict(zip(order, find_originals([traces[x] for x in order]), strict=True))
    return [order[originals[position]] for position in range(len(results))]
