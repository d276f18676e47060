"""Copies of an environment with several agents, as a stream of decisions for each side."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.multi_agent.adapters import UNSEEN, AgentID, MultiAgentAdapter, MultiAgentStep
from maskrl.envs.multi_agent.global_state import GlobalState
from maskrl.envs.multi_agent.group import AgentGroup, AgentSlot, EnvSlot
from maskrl.envs.reader import MAX_ACTION_HISTORY, checked_reward, kept, seeded_reset
from maskrl.envs.runner import EnvHooks
from maskrl.errors import EmptyMaskError, EnvError, MaskRLError

MOST_IDLE = 10_000
"""After this many steps in a row in which nobody acts, an environment is taken to be stuck."""


class AgentRouter(Protocol):
    """Says who plays."""

    def matchup(self, adapter: MultiAgentAdapter) -> Any:
        """Called after each reset. The result is kept for that episode."""

    def group_of(self, agent: AgentID, adapter: MultiAgentAdapter, matchup: Any) -> AgentGroup: ...


class MultiAgentEpisodeResult(NamedTuple):
    """An episode that has ended."""

    seed: int | None
    length: int
    returns: dict[AgentID, float]
    """Of all who were present at some time, whether or not they acted."""
    metrics: dict[str, float]
    matchup: Any
    truncated: bool


class MultiAgentEnvRunner:
    """Call `restart`, then in turn `AgentGroup.play` for each of `due`, and `step`."""

    def __init__(
        self,
        adapters: list[MultiAgentAdapter],
        director: AgentRouter,
        seeds: Iterator[int],
        watcher: EnvHooks,
        max_steps: int | None = None,
        global_state: GlobalState | None = None,
    ) -> None:
        self.env_slots = [
            EnvSlot(index, adapter.env, adapter=adapter) for index, adapter in enumerate(adapters)
        ]
        self.training = self._warned = False
        self.pays_departed = False
        """Whether an agent has ever been paid after it left."""
        self._director, self._seeds, self._watcher = director, seeds, watcher
        self._max_steps, self._global_state = max_steps, global_state
        self._wants_steps = watcher.wants_steps
        self._called: dict[AgentGroup, None] = {}
        self._results: list[MultiAgentEpisodeResult] = []
        for env_slot in self.env_slots if global_state is not None else ():
            assert global_state is not None
            env_slot.adapter.before_closing = partial(global_state.update, env_slot)

    @property
    def due(self) -> list[AgentGroup]:
        return [group for group in self._called if group.slots]

    def restart(self) -> None:
        """Abandon the running episodes and reset every environment."""
        self._dismiss()
        for env_slot in self.env_slots:
            self._reset(env_slot)
        self._excuse_waiting()

    def step(self) -> list[MultiAgentEpisodeResult]:
        """Send the actions that the sides have given. Returns the episodes that ended."""
        self._dismiss()
        for env_slot in self.env_slots:
            actions, env_slot.actions = env_slot.actions, {}
            if env_slot.length < MAX_ACTION_HISTORY:
                env_slot.action_history.append(kept(actions))
            env_slot.steps += 1
            env_slot.length += 1
            turn = self._step(env_slot, actions)
            if env_slot.length == self._max_steps and not turn.over:
                turn = turn._replace(over=True, truncated=True)
            self._apply(env_slot, turn, actions)
            if turn.over:
                self._reset(env_slot)
        self._excuse_waiting()
        results, self._results = self._results, []
        return results

    def _dismiss(self) -> None:
        for group in self._called:
            group.slots = []
        self._called = {}

    def _excuse_waiting(self) -> None:
        if not self.env_slots[0].adapter.takes_turns:
            for group in self._called:
                group.excuse_waiting()

    def _reset(self, env_slot: EnvSlot) -> None:
        for _ in range(MOST_IDLE):  # A game of chance can be over before anyone moves.
            env_slot.slots, env_slot.returns, env_slot.actions = {}, {}, {}
            result = seeded_reset(env_slot, next(self._seeds))
            try:
                turn = env_slot.adapter.after_reset(result)
            except MaskRLError as error:
                raise error._at(env_slot.place) from None
            env_slot.matchup = self._director.matchup(env_slot.adapter)
            self._apply(env_slot, turn, None)
            if not turn.over:
                return
        raise EnvError(
            f"{MOST_IDLE:,} episodes in a row were over at their reset. Make it leave an agent to "
            "move."
        )._at(env_slot.place)

    def _step(self, env_slot: EnvSlot, actions: dict[AgentID, Any]) -> MultiAgentStep:
        env_slot.idle = 0 if actions else env_slot.idle + 1
        if env_slot.idle > MOST_IDLE:
            raise EmptyMaskError(
                f"no agent has had a legal action for {MOST_IDLE:,} steps, but the episode has not "
                "ended. End it there, or allow an action."
            )._at(env_slot.place)
        try:
            return env_slot.adapter.step(dict(actions))
        except MaskRLError as error:
            raise error._at(env_slot.place) from None
        except Exception as error:
            waiting = [agent for agent in env_slot.due if agent not in actions]
            if waiting and (isinstance(error, KeyError) or not actions):
                raise EmptyMaskError(
                    f"the mask of agent {waiting[0]!r} allows no action, so it was taken to be "
                    f"waiting and got none, but step raised {error!r}.\nEnd its episode there, "
                    "add an action that is always legal, or set on_empty_mask=<a fallback action>."
                )._at(env_slot.place) from error
            error.add_note(f"maskrl: raised by step({actions!r}) in {env_slot.place}.")
            raise

    def _apply(
        self, env_slot: EnvSlot, turn: MultiAgentStep, actions: dict[AgentID, Any] | None
    ) -> None:
        slots, infos = env_slot.slots, turn.infos
        env_slot.due = turn.due
        was_seen = env_slot.adapter.takes_turns and not turn.due
        if self._global_state is not None and (
            not turn.over or (_cuts_someone(turn) and not was_seen)
        ):
            self._global_state.update(env_slot, turn)
        rewards = self._pay(env_slot, turn)
        if self._wants_steps and actions is not None:
            total = sum(rewards.values())
            self._watcher.step(
                Step(action=actions, reward=total, rewards=rewards, **self._about(env_slot, turn))
            )
        for agent, (terminated, obs) in turn.leaving.items():
            if agent in slots:
                self._leave(slots[agent], terminated, obs, infos.get(agent))
            elif obs is UNSEEN and agent not in env_slot.returns:
                self._check_known(env_slot, turn, agent, "an end flag")
        if turn.over:
            self._finish(env_slot, turn)
            return
        for agent, obs in turn.due.items():
            slot, info = slots.get(agent), infos.get(agent)
            if slot is None or slot.has_left:
                slot = self._join(env_slot, agent, obs, info)
            group = slot.group
            group.call(slot, obs, info)
            self._called[group] = None

    def _pay(self, env_slot: EnvSlot, turn: MultiAgentStep) -> dict[AgentID, float]:
        slots, returns, paid = env_slot.slots, env_slot.returns, {}
        for agent, reward in turn.rewards.items():
            if type(reward) is not float or not -3e38 < reward < 3e38:
                try:
                    reward = checked_reward(reward)
                except MaskRLError as error:
                    raise error._at(f"agent {agent!r} in {env_slot.place}") from None
            if (slot := slots.get(agent)) is not None:
                slot = slot.former or slot
                slot.pending_reward += reward
                if slot.has_left and reward:
                    self._note_late_pay(slot)
            elif agent not in returns:
                self._check_known(env_slot, turn, agent, "a reward")
            paid[agent] = reward
            returns[agent] = returns.get(agent, 0.0) + reward
        return paid

    def _note_late_pay(self, slot: AgentSlot) -> None:
        self.pays_departed = True
        if slot.is_settled and not self._warned:
            self._warned = True
            warnings.warn(
                f"{slot.place}: it is paid after leaving, when its last decision has already been "
                "learnt from, so this reward counts in its return alone. From now on such "
                "decisions wait for the end of their episode.",
                stacklevel=1,
            )

    def _check_known(
        self, env_slot: EnvSlot, turn: MultiAgentStep, agent: AgentID, what: str
    ) -> None:
        if agent in turn.due or env_slot.adapter.view_of(agent) is not UNSEEN:
            return
        known = [
            *env_slot.adapter.possible_agents(),
            *getattr(env_slot.env, "agents", ()),
            *env_slot.slots,
        ]
        if agent not in known and turn.leaving.get(agent, (True, UNSEEN))[1] is UNSEEN:
            raise EnvError(
                f"there is {what} for {agent!r}, which is not an agent. The agents are "
                f"{list(dict.fromkeys(known))[:20]}. Correct its id, or add it to possible_agents."
            )._at(env_slot.place)

    def _join(self, env_slot: EnvSlot, agent: AgentID, obs: Any, info: Any) -> AgentSlot:
        try:
            group = self._director.group_of(agent, env_slot.adapter, env_slot.matchup)
            slot = AgentSlot(
                env_slot.index, env_slot.env, agent=agent, env_slot=env_slot, group=group
            )
            group.admit(slot, obs, info)
        except MaskRLError as error:
            raise error._at(f"agent {agent!r} in {env_slot.place}") from None
        if (former := env_slot.slots.get(agent)) is not None:
            slot.former = former.former or former
        env_slot.slots[agent] = slot
        env_slot.returns.setdefault(agent, 0.0)
        return slot

    def _leave(self, slot: AgentSlot, terminated: bool, obs: Any, info: Any) -> None:
        if not slot.has_left:
            slot.has_left = True
            if not terminated:
                slot.group.cut_short(slot, obs, info)
                slot.final_global_state = slot.env_slot.global_state
            slot.obs = slot.info = None

    def _finish(self, env_slot: EnvSlot, turn: MultiAgentStep) -> None:
        for agent, slot in env_slot.slots.items():
            self._leave(
                slot, not turn.truncated, turn.due.get(agent, UNSEEN), turn.infos.get(agent)
            )
            slot.is_over = (slot.former or slot).is_over = True
        is_truncated = _cuts_someone(turn)
        metrics = self._watcher.episode_end(
            EpisodeEnd(
                seed=env_slot.seed,
                total_reward=sum(env_slot.returns.values()),
                returns=dict(env_slot.returns),
                length=env_slot.length,
                terminated=not is_truncated,
                truncated=is_truncated,
                **self._about(env_slot, turn),
            )
        )
        self._results.append(
            MultiAgentEpisodeResult(
                env_slot.seed,
                env_slot.length,
                env_slot.returns,
                metrics,
                env_slot.matchup,
                is_truncated,
            )
        )

    def _about(self, env_slot: EnvSlot, turn: MultiAgentStep) -> dict[str, Any]:
        last = {agent: obs for agent, (_, obs) in turn.leaving.items() if obs is not UNSEEN}
        whose = {"env": env_slot.env, "index": env_slot.index, "training": self.training}
        return whose | {
            "observation": {**turn.due, **last},
            "info": turn.infos,
            "notes": env_slot.notes,
        }


def _cuts_someone(turn: MultiAgentStep) -> bool:
    return turn.truncated or not all(terminated for terminated, _ in turn.leaving.values())
