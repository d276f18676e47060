"""Collecting rollouts from environments with several agents, and who plays in each episode."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from maskrl.buffers.multi_agent import MultiAgentRolloutBuffer
from maskrl.envs.make import EnvSet
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.multi_agent.adapters import AgentID, MultiAgentAdapter
from maskrl.envs.multi_agent.global_state import GlobalState
from maskrl.envs.multi_agent.group import AgentGroup, AgentSlot
from maskrl.envs.multi_agent.runner import MultiAgentEnvRunner, MultiAgentEpisodeResult
from maskrl.envs.multi_agent.turnover import EARLIER_AGENTS
from maskrl.envs.reader import Reading, Slot
from maskrl.envs.runner import EnvHooks
from maskrl.envs.step_values import Costs, Duration
from maskrl.policy.group import spec_of
from maskrl.policy.model import Model
from maskrl.rollout.callbacks import Callbacks
from maskrl.rollout.collector import (
    CollectorConfig,
    CollectResult,
    EpisodeSummary,
    OnProgress,
    Opponent,
    PolicySource,
)
from maskrl.rollout.exploration import act_epsilon_greedily
from maskrl.rollout.local import LocalCollector, Readings
from maskrl.rollout.players import ActFn, act_fn_for, keep_rnn_states, obs_batch_of
from maskrl.rollout.searching import SEARCH_COLUMNS
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec

MIN_ROLLOUT_STEPS = 32
"""The fewest steps of each copy in a rollout of the default size, so advantages can look ahead."""

_MAX_OVERSIZE = 16
"""A rollout ends once all decisions are this many times its size, though few are to learn from."""


class Matchup(NamedTuple):
    """Who plays an episode of self-play: the current policies for `learning`, else the opponent."""

    opponent: Opponent
    learning: frozenset[AgentID]


class _PlayedGroup(AgentGroup):
    """An agent group, with the player that acts for it if that is no policy that learns."""

    def __init__(
        self, name: str, make_spec: Callable[[FirstReset], PolicySpec], act: ActFn | None = None
    ) -> None:
        super().__init__(name, make_spec)
        self.act = act


class MultiAgentCollector(LocalCollector):
    """The collector for several agents. It is its runner's `AgentRouter`.

    All agents that follow one policy, in all copies of the environment, share a forward pass.
    """

    def __init__(
        self,
        env_set: EnvSet,
        policies: PolicySource,
        config: CollectorConfig,
        callbacks: Callbacks,
        seed: np.random.SeedSequence,
    ) -> None:
        if config.global_state is not None:
            self.global_state = GlobalState(config.global_state, config.unjoined)
        self._groups: dict[str, _PlayedGroup] = {}
        self._opponent_groups = WeakKeyDictionary[Opponent, dict[str, _PlayedGroup]]()
        self._buffers: dict[AgentGroup, MultiAgentRolloutBuffer] = {}
        self._opponent: Opponent | None = None
        self._has_mapped_agents = False
        # The seed's second child is left for drawing opponents.
        super().__init__(env_set, policies, config, callbacks, seed.spawn(1)[0])

    @property
    def env_slots(self) -> Sequence[Slot]:
        return self._runner.env_slots

    def collect(self, opponent: Opponent | None, on_progress: OnProgress) -> CollectResult:
        """Collect a rollout. `opponent` plays in new episodes, and those under way keep theirs."""
        self._opponent = opponent
        runner = self._runner
        learning_policies = max(len(self._policies.group.trainable()), 1)
        size = self._config.rollout_size * learning_policies // self._config.collectors
        episodes: list[MultiAgentEpisodeResult] = []
        env_steps = decisions = stored = 0

        with self._stepping():
            for buffer in self._buffers.values():
                buffer.begin()
            while not self._is_full(size, env_steps, decisions, stored):
                for agent_group in runner.due:
                    decisions += len(agent_group.slots)
                    act = self._act_fn_of(agent_group)
                    if act is None:
                        stored += len(agent_group.slots)
                        agent_group.play(self._sample_and_store(agent_group))
                    else:
                        agent_group.play(act(agent_group, agent_group.decisions(), self._rng))
                episodes += runner.step()
                self._restart_used()
                env_steps += 1
                on_progress(decisions)

            rollouts = {}
            for agent_group, buffer in self._buffers.items():
                rollout = buffer.finish(agent_group, runner.rewards_after_leaving)
                if rollout is not None:
                    rollouts[agent_group.name] = rollout
        return CollectResult(rollouts, [self._summary(episode) for episode in episodes], decisions)

    def matchup(self, adapter: MultiAgentAdapter) -> Matchup | None:
        """Draw who plays the episode that has just been reset. None for the current policies."""
        if not self._has_mapped_agents:
            self._policies.map_agents(adapter)
            self._has_mapped_agents = True
        if self._opponent is None or self._rng.random() >= self._config.opponent_share:
            return None
        seats = self._policies.group.seats(adapter.possible_agents())
        return Matchup(self._opponent, frozenset(seats[self._rng.integers(len(seats))]))

    def group_of(
        self, agent: AgentID, adapter: MultiAgentAdapter, matchup: Matchup | None
    ) -> AgentGroup:
        name = self._policies.group.mapping.name_of(agent)
        is_opposing = matchup is not None and agent not in matchup.learning
        if matchup is not None and is_opposing:
            opponent = matchup.opponent
            is_scripted = opponent.script is not None and name in self._policies.group.trainable()
            if is_scripted or name in opponent.policies:
                return self._opponent_group(opponent, name)
        if name not in self._groups:
            self._groups[name] = _PlayedGroup(name, partial(self._policies.spec_for, name))
        return self._groups[name]

    def _is_full(self, size: int, env_steps: int, decisions: int, stored: int) -> bool:
        """Whether a rollout has its steps, or by default `size` decisions to learn from."""
        if not decisions:
            return False
        if self._config.rollout_steps is not None:
            return env_steps >= self._config.rollout_steps
        is_large_enough = stored >= size or decisions >= _MAX_OVERSIZE * size
        return env_steps >= MIN_ROLLOUT_STEPS and is_large_enough

    def _sample_and_store(self, agent_group: AgentGroup) -> list[Any]:
        """Pick the actions of a group whose policy learns."""
        if agent_group not in self._buffers:
            self._buffers[agent_group] = self._new_buffer(agent_group)
        buffer = self._buffers[agent_group]
        model = buffer.model
        due = agent_group.decisions()
        obs = obs_batch_of(agent_group, due, model.network.rnn_state_size)
        legal = buffer.reserve(len(due.slots))
        if self.search_actor is not None:
            sample = self.search_actor.act(agent_group.name, agent_group.slots, obs, legal)
        elif self._config.epsilon_greedy:
            sample = act_epsilon_greedily(model, obs, self._rng, legal)
        else:
            sample = model.engine.sample(obs, model.noise(self._rng, len(due.slots)), legal)
        keep_rnn_states(agent_group, due, sample.rnn_states)
        buffer.add(agent_group.slots, obs, sample)
        return model.spec.actions.decode(sample.discrete, sample.continuous)

    def _new_buffer(self, agent_group: AgentGroup) -> MultiAgentRolloutBuffer:
        """Make a group's buffer. The runner then keeps the time, if its policy discounts by it."""
        model = self._model_of(agent_group)
        if (duration := model.spec.structure.duration) is not None:
            self._runner.duration = Duration(duration)
            agent_group.gamma = self._policies.gamma_of(agent_group.name)
        config = self._config
        agent_group.keeps_final_masks = config.epsilon_greedy
        return MultiAgentRolloutBuffer(
            model,
            self.global_state,
            len(config.limited),
            keeps_masks=config.keeps_masks,
            search_columns=0 if config.search is None else SEARCH_COLUMNS,
        )

    def _model_of(self, agent_group: AgentGroup) -> Model:
        return self._policies.group.trainable()[agent_group.name]

    def _act_fn_of(self, agent_group: AgentGroup) -> ActFn | None:
        assert isinstance(agent_group, _PlayedGroup)
        policies = self._policies.group
        if agent_group.act is None and agent_group.name in policies.frozen:
            member = policies.members[agent_group.name]
            agent_group.act = act_fn_for(member, deterministic=False, name=agent_group.name)
        return agent_group.act

    def _opponent_group(self, opponent: Opponent, name: str) -> AgentGroup:
        groups = self._opponent_groups.setdefault(opponent, {})
        if name not in groups:
            members = self._policies.group.members
            player = opponent.policies[name] if opponent.script is None else opponent.script
            act = act_fn_for(player, deterministic=False)
            groups[name] = _PlayedGroup(name, lambda first_reset: spec_of(members[name]), act)
        return groups[name]

    def _summary(self, episode: MultiAgentEpisodeResult) -> EpisodeSummary:
        policy_returns = []
        for agent, value in episode.returns.items():
            if agent == EARLIER_AGENTS:
                continue
            if episode.matchup is None or agent in episode.matchup.learning:
                name = self._policies.group.mapping.find(agent)
                if name is not None:
                    policy_returns.append((name, value))
        returns = list(episode.returns.values())
        return EpisodeSummary(
            sum(returns), episode.length, episode.metrics, returns, policy_returns
        )

    def _start(self, hooks: EnvHooks) -> None:
        self._runner = MultiAgentEnvRunner(
            self._env_set.adapters(), self, self._seeds, hooks, None, self.global_state
        )
        self._runner.training = True
        self._runner.costs = Costs(self._config.limited) if self._config.limited else None
        self._runner.restart()
        self._admit_absent_agents()

    def _admit_absent_agents(self) -> None:
        """Refuse now the declared agents that will not fit when they appear.

        A policy whose agents are all absent is made from what an agent with the same spaces has
        shown, if there is one.
        """
        adapter = self._runner.env_slots[0].adapter
        for agent in adapter.possible_agents():
            agent_group = self.group_of(agent, adapter, None)
            spaces = adapter.spaces(agent)
            for other in list(self._groups.values()):
                shown = other.first_reset
                if agent_group.first_reset is not None or shown is None:
                    continue
                if (shown.observation_space, shown.action_space) == spaces:
                    agent_group.bind(agent, shown)
            if agent_group.first_reset is not None:
                agent_group.check(agent, adapter)

    def _restart(self) -> None:
        self._buffers.clear()
        self._runner.restart()

    def _restart_copies(self, indices: set[int]) -> set[int]:
        self._runner.restart_copies(indices)
        return indices

    def _read_again(self) -> Readings:
        return self._runner.read_again()

    def _mask_source_of(self, slot: AgentSlot) -> MaskSource:
        return slot.group.spec.source

    def _replace_decisions(self, readings: dict[Slot, Reading]) -> None:
        self._runner.replace_decisions(readings)
