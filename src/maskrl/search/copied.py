"""The simulator of any Gymnasium, PettingZoo or RLlib environment, which steps copies of it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from maskrl.engine.obs_batch import ObsBatch
from maskrl.envs.gym_compat import malformed_reset, reset, with_info, with_truncation
from maskrl.envs.make import holder_of, layers, name_of, unwrapped
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.multi_agent.adapters import (
    MultiAgentAdapter,
    MultiAgentStep,
    adapter_class_for,
)
from maskrl.envs.reader import checked_reward
from maskrl.envs.seeding import GlobalRandomness
from maskrl.envs.step_values import Duration
from maskrl.errors import EnvError, EpisodePlace, MaskRLError
from maskrl.search.copying import Generators, copier_of
from maskrl.search.simulator import ModelSource, Simulator, Steps, in_search
from maskrl.spec.rows import put
from maskrl.spec.spec import PolicySpec
from maskrl.validation import accepts

_OVER = -1
"""The `mover` of a position in which the episode has ended."""


@dataclass(slots=True)
class Position:
    """An environment that is not stepped any further, with the decision that is due in it."""

    env: Any
    mover: int
    obs: Any
    info: Any
    copy: Callable[[], Any] | None = None
    """Gives a copy to step, once one has been needed."""


def shared_containers(env: Any, other: Any) -> dict[str, Any]:
    """Return the lists, dicts, sets and arrays that both hold, as after a shallow `clone`."""
    ours, theirs = (getattr(unwrapped(x), "__dict__", {}) for x in (env, other))
    kinds = list, dict, set, np.ndarray
    return {name: x for name, x in ours.items() if isinstance(x, kinds) and x is theirs.get(name)}


class CopyingSimulator(Simulator):
    """A simulator that steps copies of an environment.

    They draw from generators of their own, so that none sees what the original will draw.
    """

    def __init__(self, env: Any, model_source: ModelSource, rng: np.random.Generator) -> None:
        super().__init__(model_source)
        self.name = name_of(env).removeprefix("an instance of ")
        self.generators = Generators(int(rng.integers(2**31)))
        self._global_randomness = GlobalRandomness(int(rng.integers(2**31)))
        self._takes_agent: dict[str, bool] = {}
        try:
            # A copy of a copy, since an own `clone` would look at the live environment each time.
            first = copier_of(env, self.generators)()
            for name, value in shared_containers(first, env).items():
                setattr(unwrapped(first), name, copy.copy(value))  # Trials must not change these.
            self._copy_of_first = copier_of(first, self.generators)
        except Exception as error:
            raise self.cannot_copy(f"that raised {type(error).__name__}: {error}") from error
        spare = self._copy_of_first()
        self._adapter_class = adapter_class_for(spare)
        self.agents = [None]
        if self._adapter_class is not None:
            self.agents = self._adapter_class(spare).possible_agents()

    @property
    def has_agents(self) -> bool:
        return self._adapter_class is not None

    def cannot_copy(self, reason: str) -> EnvError:
        """Return the error for an environment that cannot be copied faithfully."""
        return EnvError(
            f"Search needs copies of {self.name}, but {reason.rstrip('.')}. It should draw from "
            "self.np_random. Its clone(), if it needs one, must share nothing that a step changes."
        )

    def start(self, seed: int) -> Position:
        env = self._copy_of_first()
        with self.simulating():
            self.generators.seed(seed)
            result = reset(env, seed)
        if self._adapter_class is None:
            obs_and_info = with_info(result, env.observation_space)
            if obs_and_info is None:
                raise malformed_reset(result)
            return Position(env, 0, *obs_and_info)
        adapter = self._adapter_class(env)
        return self._position_after(adapter, adapter.after_reset(result))

    def position_of(self, env: Any, obs: Any, info: Any, agent: Any) -> Position:
        if agent not in self.agents:
            raise EnvError(f"{agent!r} is to move, but the possible_agents are {self.agents}.")
        return Position(env, self.agents.index(agent), obs, info)

    def mover_of(self, position: Position) -> int:
        return position.mover

    def read(self, spec: PolicySpec, positions: Sequence[Position]) -> ObsBatch:
        features, flat_mask = spec.allocate(len(positions))
        for row, position in enumerate(positions):
            from_env = None
            if spec.source.place == "env":
                from_env = self._attribute_of(position, str(spec.source.keys[0]))
            try:
                written = spec.read(
                    position.obs, position.info, features[row], flat_mask[row], from_env
                )
            except MaskRLError as error:
                raise error._at(in_search(row)) from None
            if len(written) > features.shape[1]:
                features = put(features, row, written)
        observations = [position.obs for position in positions]
        return ObsBatch(spec, features, flat_mask, observations, spec.repair_mask, in_search)

    @contextmanager
    def simulating(self) -> Iterator[None]:
        """Give `random` and `np.random` the search's own state, for stepping copies."""
        with self._global_randomness.in_force():
            yield

    def copy_env(self, position: Position) -> Any:
        """Return a new copy of a position's environment, which may be stepped."""
        if position.copy is None:
            position.copy = copier_of(position.env, self.generators)
        return position.copy()

    def step_in_place(
        self, position: Position, env: Any, option: int
    ) -> tuple[Position, list[float], float]:
        """Step an environment that is in this position. Also returns the rewards and the time."""
        spec = self.model_at(position).spec
        action = spec.actions.decode_option(option)
        clock = None if spec.structure.duration is None else Duration(spec.structure.duration)
        if self._adapter_class is None:
            result = env.step(action)
            if len(result) == 4:
                result = with_truncation(result)
            obs, reward, terminated, truncated, info = result
            reached = Position(env, _OVER if terminated or truncated else 0, obs, info)
            return reached, [checked_reward(reward)], clock.read(obs, info) if clock else 1.0

        agent = self.agents[position.mover]
        adapter = self._adapter_class(env)
        if not adapter.takes_turns:
            adapter.after_reset(({agent: position.obs}, {agent: position.info}))
        outcome = adapter.step({agent: action})
        rewards = [checked_reward(outcome.rewards.get(x, 0.0)) for x in self.agents]
        self.note_rewards(np.array([rewards]))
        duration = 1.0
        if clock is not None and not outcome.over:
            duration, _ = clock.read_shared([agent], outcome.due, outcome.infos)
        return self._position_after(adapter, outcome), rewards, duration

    def advance(self, positions: Sequence[Position], options: list[int]) -> Steps:
        results = []
        is_random = []
        with self.simulating():
            for position, option in zip(positions, options, strict=True):
                env = self.copy_env(position)
                before = self.generators.progress()
                results.append(self.step_in_place(position, env, option))
                is_random.append(self.generators.progress() != before)
        reached, rewards, durations = zip(*results, strict=True)
        movers = np.array([position.mover for position in reached])
        return Steps(
            list(reached), movers, np.array(rewards), np.array(is_random), np.array(durations)
        )

    def _position_after(self, adapter: MultiAgentAdapter, outcome: MultiAgentStep) -> Position:
        if outcome.over:
            return Position(adapter.env, _OVER, None, None)
        if len(outcome.due) != 1:
            raise EnvError(
                f"In {self.name}, {len(outcome.due)} agents are due at once, and search is for "
                "those who take turns. Play the policy as it is, or use best_of."
            )
        ((agent, obs),) = outcome.due.items()
        return self.position_of(adapter.env, obs, outcome.infos.get(agent), agent)

    def _first_reset(self, position: Position) -> FirstReset:
        env = position.env
        agent = self.agents[position.mover]
        if self._adapter_class is None:
            spaces = env.observation_space, env.action_space
        else:
            spaces = self._adapter_class(env).spaces(agent)
        return FirstReset(
            *spaces,
            obs=position.obs,
            info=position.info,
            find_layers=lambda: layers(env),
            has_attribute=lambda name: holder_of(env, name) is not None,
            read_attribute=partial(self._attribute_of, position),
            place=EpisodePlace.of(0, 0, 0, None),
            watch=lambda *_: None,
            agent=agent,
        )

    def _attribute_of(self, position: Position, name: str) -> Any:
        """Return the mover's share of an attribute, or of a method's result."""
        value = getattr(holder_of(position.env, name), name)
        agent = self.agents[position.mover]
        if callable(value):
            if name not in self._takes_agent:
                self._takes_agent[name] = self.has_agents and accepts(value, 1)
            value = value(agent) if self._takes_agent[name] else value()
        return value[agent] if isinstance(value, Mapping) and agent in value else value
