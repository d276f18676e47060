"""The runner for copies of a multi-agent environment."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.multi_agent.adapters import UNSEEN, AgentID, MultiAgentAdapter, MultiAgentStep
from maskrl.envs.multi_agent.global_state import GlobalState
from maskrl.envs.multi_agent.group import AgentGroup, AgentSlot, EnvSlot
from maskrl.envs.multi_agent.turnover import EARLIER_AGENTS, Turnover
from maskrl.envs.reader import (
    MAX_ACTION_HISTORY,
    MAX_REWARD,
    Reading,
    Slot,
    checked_reward,
    copy_action,
    seeded_reset,
)
from maskrl.envs.runner import EnvHooks
from maskrl.envs.step_values import COMMON, Costs, Duration
from maskrl.envs.watch.layers import all_layers, delayed_mask
from maskrl.errors import EmptyMaskError, EnvError, MaskRLError, note_raised_by_step

MAX_IDLE_STEPS = 10_000
"""The steps or resets in a row without a move after which an environment is taken to be stuck."""


class AgentRouter(Protocol):
    """The source of each episode's matchup, and of the group that each agent joins."""

    def matchup(self, adapter: MultiAgentAdapter) -> Any:
        """Say who plays whom in the episode that has just begun. `group_of` gets the result."""

    def group_of(self, agent: AgentID, adapter: MultiAgentAdapter, matchup: Any) -> AgentGroup:
        """Return the group that decides for an agent who joins an episode."""


class MultiAgentEpisodeResult(NamedTuple):
    """A multi-agent episode that has ended."""

    number: int
    copy: int
    seed: int | None
    length: int
    returns: dict[AgentID, float]
    """The return of every agent that was present at some time, whether or not it acted."""
    metrics: dict[str, float]
    matchup: Any
    truncated: bool
    """Whether some agent was truncated in the last step."""


class MultiAgentEnvRunner:
    """Copies of a multi-agent environment, stepped together, with their agents sorted into groups.

    Call `restart`. Then, in turn, call `AgentGroup.play` on each group in `due`, and `step`. If the
    seeds run out, a copy rests once its episode has ended.
    """

    def __init__(
        self,
        adapters: list[MultiAgentAdapter],
        router: AgentRouter,
        seeds: Iterator[int],
        hooks: EnvHooks,
        max_steps: int | None = None,
        global_state: GlobalState | None = None,
    ) -> None:
        self.env_slots = [
            EnvSlot(index, adapter.env, adapter=adapter) for index, adapter in enumerate(adapters)
        ]
        self.training = False
        """What the hooks are told as `training`. The runner's owner sets it."""
        self.rewards_after_leaving = False
        """Whether an agent has ever been rewarded after it left."""
        self.episode_numbers = count()
        """What the episodes are numbered by as they begin. The runner's owner may set it."""
        self.duration: Duration | None = None
        self.costs: Costs | None = None
        """What to read from each step besides its rewards. The runner's owner may set them."""
        self._running = self.env_slots
        self._router = router
        self._seeds = seeds
        self._hooks = hooks
        self._wants_steps = hooks.wants_steps
        self._max_steps = max_steps
        self._global_state = global_state
        self._due_groups: dict[AgentGroup, None] = {}
        """The groups that have got a due agent since the last step, as an ordered set."""
        self._results: list[MultiAgentEpisodeResult] = []
        self._turnover = Turnover(len(adapters))
        self._has_warned_of_late = False
        self._has_warned_of_unknown = False
        if global_state is not None:
            for env_slot in self.env_slots:
                env_slot.adapter.before_closing = partial(global_state.update, env_slot)

    @property
    def due(self) -> list[AgentGroup]:
        """The groups that must play before the next step."""
        return [group for group in self._due_groups if group.slots]

    def restart(self) -> None:
        """Abandon the running episodes and reset every environment."""
        self._clear_due()
        self._running = self.env_slots
        for env_slot in self.env_slots:
            self._reset(env_slot)
        self._drop_waiting()

    def step(self) -> list[MultiAgentEpisodeResult]:
        """Send the actions that the groups have handed in. Returns the episodes that ended."""
        self._clear_due()
        for env_slot in self._running:
            actions = env_slot.actions
            env_slot.actions = {}
            if env_slot.length < MAX_ACTION_HISTORY and EARLIER_AGENTS not in env_slot.returns:
                env_slot.action_history.append(copy_action(actions))
            env_slot.steps += 1
            env_slot.length += 1
            outcome = self._step_env(env_slot, actions)
            if env_slot.length == self._max_steps and not outcome.over:
                outcome = outcome._replace(over=True, truncated=True)
            self._apply(env_slot, outcome, actions)
            if outcome.over:
                self._reset(env_slot)
            elif outcome.leaving:
                self._turnover.limit(env_slot)
        self._drop_waiting()
        results = self._results
        self._results = []
        return results

    def restart_copies(self, indices: set[int]) -> None:
        """Abandon the episodes of these copies. Their agents count as truncated."""
        for group in self._due_groups:
            rows = _due_readings(group)
            _set_due(group, {slot: x for slot, x in rows.items() if slot.index not in indices})
        for index in sorted(indices):
            env_slot = self.env_slots[index]
            self._leave_all(env_slot, MultiAgentStep({}, {}, {}, {}, over=True, truncated=True))
            self._reset(env_slot)
        self._drop_waiting()

    def read_again(self) -> dict[Slot, list[Reading]]:
        """Return the decisions of the agents that are due or waiting, as they read now."""
        readings: dict[Slot, list[Reading]] = {}
        for env_slot in self.env_slots:
            for agent in env_slot.due:
                slot = env_slot.slots[agent]
                slot.obs, slot.info = env_slot.adapter.observe_again(agent, slot.obs, slot.info)
                readings |= slot.group.read_again([slot])
        return readings

    def replace_decisions(self, readings: Mapping[Any, Reading]) -> None:
        """Give these agents' slots other decisions. One may begin to wait by that, or stop."""
        for group in self._due_groups:
            changed = {slot: x for slot, x in readings.items() if slot.group is group}
            _set_due(group, _due_readings(group) | changed)
        self._drop_waiting()

    def _clear_due(self) -> None:
        for group in self._due_groups:
            group.slots = []
        self._due_groups = {}

    def _drop_waiting(self) -> None:
        if not self.env_slots[0].adapter.takes_turns:
            for group in self._due_groups:
                group.drop_waiting()

    def _reset(self, env_slot: EnvSlot) -> None:
        """Reset until an episode is under way. A game of chance can be over before anyone moves."""
        for _ in range(MAX_IDLE_STEPS):
            seed = next(self._seeds, None)
            if seed is None:
                self._running = [other for other in self._running if other is not env_slot]
                return
            env_slot.episode = next(self.episode_numbers)
            env_slot.clock = 0.0
            env_slot.slots = {}
            env_slot.returns = {}
            env_slot.actions = {}
            self._turnover.begin_episode(env_slot)
            result = seeded_reset(env_slot, seed)
            try:
                outcome = env_slot.adapter.after_reset(result)
            except MaskRLError as error:
                raise error._at(env_slot.place) from None
            env_slot.matchup = self._router.matchup(env_slot.adapter)
            self._apply(env_slot, outcome, actions=None)
            if not outcome.over:
                return
        raise EnvError(
            f"{MAX_IDLE_STEPS:,} episodes in a row were over at their reset. Make it leave an "
            "agent to move."
        )._at(env_slot.place)

    def _step_env(self, env_slot: EnvSlot, actions: dict[AgentID, Any]) -> MultiAgentStep:
        """Step one copy, and say where if that fails."""
        env_slot.idle_steps = 0 if actions else env_slot.idle_steps + 1
        if env_slot.idle_steps > MAX_IDLE_STEPS:
            raise EmptyMaskError(
                f"no agent has had a legal action for {MAX_IDLE_STEPS:,} steps, but the episode "
                "has not ended. End it there, or allow an action."
            )._at(env_slot.place)
        try:
            return env_slot.adapter.step(dict(actions))
        except MaskRLError as error:
            raise error._at(env_slot.place) from None
        except Exception as error:
            waiting = [agent for agent in env_slot.due if agent not in actions]
            if waiting and (isinstance(error, KeyError) or not actions):
                source = env_slot.slots[waiting[0]].group.spec.source
                delayed = delayed_mask(all_layers(env_slot.env), waiting[0], source)
                if delayed is not None:
                    raise EmptyMaskError(str(delayed))._at(env_slot.place) from error
                raise EmptyMaskError(
                    f"the mask of agent {waiting[0]!r} allows no action, so it was taken to be "
                    f"waiting and got none, but step raised {error!r}.\nEnd its episode there, "
                    "add an action that is always legal, or set on_empty_mask=<a fallback action>."
                )._at(env_slot.place) from error
            note_raised_by_step(error, f"step({actions!r})", env_slot.place, preposition="in")
            raise

    def _apply(
        self, env_slot: EnvSlot, outcome: MultiAgentStep, actions: dict[AgentID, Any] | None
    ) -> None:
        """Bring the slots up to date with a step, or with a reset if `actions` is None."""
        slots = env_slot.slots
        infos = outcome.infos
        env_slot.due = outcome.due
        if self._global_state is not None and (
            not outcome.over or _needs_final_global_state(env_slot, outcome)
        ):
            self._global_state.update(env_slot, outcome)
        rewards = self._credit_rewards(env_slot, outcome)
        if actions is not None and (self.duration is not None or self.costs is not None):
            self._credit_time_and_costs(env_slot, outcome, actions)
        if self._wants_steps and actions is not None:
            self._report_step(env_slot, outcome, actions, rewards)
        for agent, (terminated, obs) in outcome.leaving.items():
            if agent in slots:
                self._leave(slots[agent], terminated, obs, infos.get(agent))
                slots[agent] = slots.pop(agent)  # Those who have left are in order of leaving.
            elif obs is UNSEEN and not _may_have_been_agent(env_slot, agent):
                self._check_is_agent(env_slot, outcome, agent, "an end flag")
        if outcome.over:
            self._end_episode(env_slot, outcome)
            return
        for agent, obs in outcome.due.items():
            slot = slots.get(agent)
            info = infos.get(agent)
            if slot is None or slot.has_left:
                slot = self._join(env_slot, agent, obs, info)
            group = slot.group
            group.add_due(slot, obs, info)
            self._due_groups[group] = None

    def _credit_rewards(self, env_slot: EnvSlot, outcome: MultiAgentStep) -> dict[AgentID, float]:
        """Add each reward to its agent's return and latest decision. Returns them, checked."""
        slots = env_slot.slots
        returns = env_slot.returns
        rewards = {}
        for agent, reward in outcome.rewards.items():
            if type(reward) is not float or not -MAX_REWARD < reward < MAX_REWARD:
                try:
                    reward = checked_reward(reward)
                except MaskRLError as error:
                    raise error._at(env_slot.place.for_agent(agent)) from None
            slot = slots.get(agent)
            if slot is not None:
                slot = slot.former or slot
                waited = env_slot.clock - slot.decided_at
                slot.pending_reward += reward * slot.group.gamma**waited if waited else reward
                if slot.has_left and reward:
                    self._note_late_reward(slot)
            elif not _may_have_been_agent(env_slot, agent):
                self._check_is_agent(env_slot, outcome, agent, "a reward")
            elif reward and agent not in returns and agent not in outcome.due:
                self._note_unknown_reward(env_slot, agent)
            rewards[agent] = reward
            returns[agent] = returns.get(agent, 0.0) + reward
        return rewards

    def _credit_time_and_costs(
        self, env_slot: EnvSlot, outcome: MultiAgentStep, actions: dict[AgentID, Any]
    ) -> None:
        """Move the clock on, and add each cost to its agent's latest decision."""
        slots = env_slot.slots
        observations = _all_observations(outcome)
        infos = outcome.infos
        try:
            if self.duration is not None:
                duration, by_mover = self.duration.read_shared(actions, observations, infos)
                env_slot.clock += duration
                for agent, reported in by_mover.items():
                    slots[agent].decided_at += duration - reported
            if self.costs is not None:
                agents = actions if env_slot.adapter.takes_turns else {**observations, **infos}
                by_agent = self.costs.read_by_agent(agents, observations, infos)
                common = by_agent.pop(COMMON)
                present = [x for x in slots.values() if not x.has_left] if common.any() else []
                charged = [(slots[x], costs) for x, costs in by_agent.items() if x in slots]
                for slot, costs in [*charged, *((slot, common) for slot in present)]:
                    slot = slot.former or slot
                    slot.pending_costs = slot.pending_costs + costs
        except MaskRLError as error:
            raise error._at(env_slot.place) from None

    def _note_late_reward(self, slot: AgentSlot) -> None:
        self.rewards_after_leaving = True
        if slot.is_settled and not self._has_warned_of_late:
            self._has_warned_of_late = True
            warnings.warn(
                f"{slot.place}: it is paid after leaving, when its last decision has already been "
                "learnt from, so this reward counts in its return alone. From now on such "
                "decisions wait for the end of their episode.",
                stacklevel=1,
            )

    def _note_unknown_reward(self, env_slot: EnvSlot, agent: AgentID) -> None:
        if not self._has_warned_of_unknown:
            self._has_warned_of_unknown = True
            warnings.warn(
                f"{env_slot.place.for_agent(agent)}: it is paid, but has not acted yet or left "
                "thousands of agents ago, so this reward counts in the return alone. Pay an agent "
                "soon after it leaves, or list it in possible_agents.",
                stacklevel=1,
            )

    def _check_is_agent(
        self, env_slot: EnvSlot, outcome: MultiAgentStep, agent: AgentID, what: str
    ) -> None:
        """Refuse a reward or an end flag for an id that nothing else shows to be an agent's."""
        if agent in outcome.due or env_slot.adapter.latest_obs(agent) is not UNSEEN:
            return
        known = [
            *env_slot.adapter.possible_agents(),
            *getattr(env_slot.env, "agents", ()),
            *env_slot.slots,
        ]
        _, final_obs = outcome.leaving.get(agent, (True, UNSEEN))
        if agent not in known and final_obs is UNSEEN:
            raise EnvError(
                f"there is {what} for {agent!r}, which is not an agent. The agents are "
                f"{list(dict.fromkeys(known))[:20]}. Correct its id, or add it to possible_agents."
            )._at(env_slot.place)

    def _join(self, env_slot: EnvSlot, agent: AgentID, obs: Any, info: Any) -> AgentSlot:
        """Return a new slot for an agent that enters the episode, or comes back to it."""
        try:
            group = self._router.group_of(agent, env_slot.adapter, env_slot.matchup)
            slot = AgentSlot(
                env_slot.index, env_slot.env, agent=agent, env_slot=env_slot, group=group
            )
            group.admit(slot, obs, info)
        except MaskRLError as error:
            raise error._at(env_slot.place.for_agent(agent)) from None
        former = env_slot.slots.get(agent)
        if former is not None:
            slot.former = former.former or former
        env_slot.slots[agent] = slot
        env_slot.returns.setdefault(agent, 0.0)
        return slot

    def _leave(self, slot: AgentSlot, terminated: bool, obs: Any, info: Any) -> None:
        """End an agent's trajectory, keeping what it bootstraps from if it was truncated."""
        if slot.has_left:
            return
        slot.has_left = True
        slot.left_at = slot.env_slot.clock
        if not terminated:
            slot.group.truncate(slot, obs, info)
            slot.final_global_state = slot.env_slot.global_state
        slot.obs = None
        slot.info = None

    def _leave_all(self, env_slot: EnvSlot, outcome: MultiAgentStep) -> None:
        """Make every agent leave an episode that is over."""
        terminated = not outcome.truncated
        for agent, slot in env_slot.slots.items():
            self._leave(slot, terminated, outcome.due.get(agent, UNSEEN), outcome.infos.get(agent))
            slot.stop_rewards()

    def _end_episode(self, env_slot: EnvSlot, outcome: MultiAgentStep) -> None:
        """Make every agent leave, tell the hooks, and keep the result for `step` to return."""
        self._leave_all(env_slot, outcome)
        is_truncated = outcome.truncates_any()
        episode = EpisodeEnd(
            env=env_slot.env,
            index=env_slot.index,
            training=self.training,
            seed=env_slot.seed,
            total_reward=sum(env_slot.returns.values()),
            length=env_slot.length,
            terminated=not is_truncated,
            truncated=is_truncated,
            observation=_all_observations(outcome),
            info=outcome.infos,
            notes=env_slot.notes,
            returns=dict(env_slot.returns),
            _number=env_slot.episode,
        )
        metrics = self._hooks.episode_end(episode)
        result = MultiAgentEpisodeResult(
            number=env_slot.episode,
            copy=env_slot.index,
            seed=env_slot.seed,
            length=env_slot.length,
            returns=env_slot.returns,
            metrics=metrics,
            matchup=env_slot.matchup,
            truncated=is_truncated,
        )
        self._results.append(result)

    def _report_step(
        self,
        env_slot: EnvSlot,
        outcome: MultiAgentStep,
        actions: dict[AgentID, Any],
        rewards: dict[AgentID, float],
    ) -> None:
        step = Step(
            env=env_slot.env,
            index=env_slot.index,
            training=self.training,
            action=actions,
            reward=sum(rewards.values()),
            observation=_all_observations(outcome),
            info=outcome.infos,
            notes=env_slot.notes,
            rewards=rewards,
        )
        self._hooks.step(step)


def _may_have_been_agent(env_slot: EnvSlot, agent: AgentID) -> bool:
    """Whether this episode has had the agent, or has forgotten some that it had."""
    return agent in env_slot.returns or EARLIER_AGENTS in env_slot.returns


def _due_readings(group: AgentGroup) -> dict[AgentSlot, Reading]:
    due = group.decisions()
    readings = map(Reading, due.features.copy(), due.masks.copy())
    return dict(zip(group.slots, readings, strict=True))


def _set_due(group: AgentGroup, readings: dict[AgentSlot, Reading]) -> None:
    group.slots = list(readings)
    for row, reading in enumerate(readings.values()):
        group.write_row(row, reading)


def _all_observations(outcome: MultiAgentStep) -> dict[AgentID, Any]:
    """Return the observations of the agents that are due, and the final ones of those leaving."""
    observations = dict(outcome.due)
    for agent, (_, obs) in outcome.leaving.items():
        if obs is not UNSEEN:
            observations[agent] = obs
    return observations


def _needs_final_global_state(env_slot: EnvSlot, outcome: MultiAgentStep) -> bool:
    """Whether an episode that is over needs its global state read once more, to bootstrap from."""
    was_read_before_closing = env_slot.adapter.takes_turns and not outcome.due
    return outcome.truncates_any() and not was_read_before_closing
