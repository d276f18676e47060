"""The evaluation loop for an environment with one agent."""

from collections import Counter
from typing import Any

from maskrl.envs.make import EnvSet, split_evenly
from maskrl.envs.ownership import make_runner
from maskrl.envs.runner import EpisodeResult
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.player import EvalPlayer
from maskrl.evaluation.replays import VARY_THE_EPISODES, Trace, Tracer, find_originals
from maskrl.evaluation.result import Evaluation
from maskrl.report.metrics import mean_by_name


def play_single_agent(player: Any, env_set: EnvSet, eval_config: EvalConfig) -> Evaluation:
    """Play the episodes on all copies of the environment, and return their results."""
    greedy = eval_config.deterministic is not False
    eval_player = EvalPlayer(player, eval_config.like, eval_config, greedy)
    rng, reset_seeds, global_randomness = eval_config.randomness()
    # Each copy plays a fixed share. Taking the first to finish would favour short episodes.
    episodes_left = split_evenly(eval_config.episodes, env_set.size)
    results: list[EpisodeResult] = []
    tracer = Tracer()
    traces: list[Trace] = []

    with global_randomness.in_force():
        runner = make_runner(env_set, reset_seeds, eval_config.callbacks, eval_config.max_steps)
        runner.start(eval_player.spec_for)
        while len(results) < eval_config.episodes:
            _, ended = runner.step(eval_config.pick_actions(eval_player, runner, rng, tracer))
            for result in ended:
                trace = tracer.finish(result.slot, result.length, result.total_reward)
                if episodes_left[result.slot]:
                    episodes_left[result.slot] -= 1
                    results.append(result)
                    traces.append(trace)
            for slot in runner.slots:
                if episodes_left[slot.index]:
                    eval_config.check_not_endless(slot)

    episode_metrics = [result.metrics for result in results]
    evaluation = Evaluation(
        returns=[result.total_reward for result in results],
        lengths=[result.length for result in results],
        seeds=[result.seed for result in results],
        metrics=mean_by_name(episode_metrics),
        episode_metrics=episode_metrics,
        _originals=_originals_in_rounds(results, traces),
    )
    return evaluation._noting_replays(VARY_THE_EPISODES)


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
