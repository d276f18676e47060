"""The terms of an evaluation, and playing it with one agent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from maskrl.envs.make import EnvSet
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.ownership import make_runner
from maskrl.envs.reader import DecisionBatch, ObsReader, Slot
from maskrl.envs.runner import EpisodeResult
from maskrl.envs.seeding import GlobalRandomness, episode_seeds
from maskrl.errors import EnvError
from maskrl.evaluation.result import Evaluation
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import ScriptedPolicy
from maskrl.report.metrics import mean_by_name
from maskrl.rollout.callbacks import Callbacks
from maskrl.rollout.players import ActFn, act_fn_for, adapt_to_env, spec_for_env, spec_for_script
from maskrl.spec.masks.parser import BinaryMask
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.spec import ActionStructure, PolicySpec

ENDLESS = 100_000
"""An episode this long is taken never to end, unless `max_steps` is given."""


@dataclass(frozen=True)
class EvalConfig:
    """With no episodes, the environment is only reset and read."""

    episodes: int
    seed: int
    callbacks: Callbacks
    deterministic: bool = True
    max_steps: int | None = None
    like: Any = None
    """The policy or team whose masks and rules hold for players that have none of their own."""
    mask: MaskArgument = None
    binary_mask: BinaryMask = "pairs"
    structure: ActionStructure = field(default_factory=ActionStructure)
    on_empty_mask: Any = None
    on_decisions: Callable[["EvalPlayer", ObsReader, DecisionBatch, list[Any]], None] | None = None
    reset_seed: int | None = None
    """For every episode, in place of one each."""
    global_seed: int | None = None
    """For `random` and `np.random`, in place of one derived from `seed`."""
    in_training: bool = False
    """A random player then stands in for a policy whose agents training has not met yet."""

    def randomness(self) -> tuple[np.random.Generator, Iterator[int], GlobalRandomness]:
        """(for the players, the episodes' seeds, for environments that use global generators)."""
        for_episodes, for_players = np.random.SeedSequence(self.seed).spawn(2)
        seeds = episode_seeds(for_episodes)
        own = next(seeds)
        if self.reset_seed is not None:
            seeds = repeat(self.reset_seed)
        return np.random.default_rng(for_players), seeds, GlobalRandomness(self.global_seed or own)

    def actions(
        self, eval_player: "EvalPlayer", slots: ObsReader, rng: np.random.Generator
    ) -> list[Any]:
        due = slots.decisions()
        actions = eval_player.play(slots, due, rng)
        if self.on_decisions is not None:
            self.on_decisions(eval_player, slots, due, actions)
        return actions

    def check_ends(self, slot: Slot) -> None:
        if self.max_steps is None and slot.length >= ENDLESS:
            raise EnvError(
                "the episode has not ended. Give the environment a time limit, or set max_steps "
                "(eval_max_steps in training)."
            )._at(slot.place)


class EvalPlayer:
    """A player, fitted to the environment once that has shown itself."""

    play: ActFn
    first_reset: FirstReset

    def __init__(
        self, who: Any, like: Any, eval_config: EvalConfig, greedy: bool, name: str = ""
    ) -> None:
        self._who, self._like, self._eval_config, self.name = who, like, eval_config, name
        self._seat = partial(
            act_fn_for, deterministic=greedy and eval_config.deterministic, name=name
        )
        self.play = self._seat(who)

    def spec_for(self, first_reset: FirstReset) -> PolicySpec:
        who, eval_config, self.first_reset = self._who, self._eval_config, first_reset
        model = next((x for x in (who, self._like) if isinstance(x, Policy | ScriptedPolicy)), None)
        if model is None:
            spec = spec_for_script(
                eval_config.mask, eval_config.binary_mask, eval_config.structure, first_reset
            )
        elif isinstance(model, ScriptedPolicy):
            spec = spec_for_env(model, eval_config.mask, first_reset)
        else:
            own = adapt_to_env(model, eval_config.mask, first_reset)
            spec, self.play = own._spec, self._seat(own) if model is who else self.play
        return (
            spec
            if eval_config.on_empty_mask is None
            else spec.with_on_empty_mask(eval_config.on_empty_mask)
        )


def split_evenly(episodes: int, copies: int) -> list[int]:
    """Each copy owes a fixed share. Taking the first to finish would favour short episodes."""
    return [(episodes + copies - 1 - index) // copies for index in range(copies)]


def play_single_agent(who: Any, env_set: EnvSet, eval_config: EvalConfig) -> Evaluation:
    eval_player, episodes = (
        EvalPlayer(who, eval_config.like, eval_config, greedy=True),
        eval_config.episodes,
    )
    rng, seeds, globally = eval_config.randomness()
    owed = split_evenly(episodes, env_set.size)
    finished: list[EpisodeResult] = []
    with globally.in_force():
        runner = make_runner(env_set, seeds, eval_config.callbacks, eval_config.max_steps)
        runner.start(eval_player.spec_for)
        while len(finished) < episodes:
            _, endings = runner.step(eval_config.actions(eval_player, runner, rng))
            for ending in endings:
                if owed[ending.slot]:
                    owed[ending.slot] -= 1
                    finished.append(ending)
            for slot in runner.slots:
                if owed[slot.index]:
                    eval_config.check_ends(slot)
    return Evaluation(
        [ending.total_reward for ending in finished],
        [ending.length for ending in finished],
        [ending.seed for ending in finished],
        mean_by_name(ending.metrics for ending in finished),
        episode_metrics=[ending.metrics for ending in finished],
    )
