"""One learning policy's decisions among several agents, where rewards may come much later."""

from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from maskrl.buffers.rollout import Rollout, pack_masks, packed_if_sound, stack_masks
from maskrl.engine.base import ActionSample, Minibatch
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.obs_batch import ObsBatch
from maskrl.envs.multi_agent.global_state import GlobalState
from maskrl.envs.multi_agent.group import AgentGroup, AgentSlot
from maskrl.policy.model import Model
from maskrl.spec import rows as feature_rows
from maskrl.spec.masks.lists import as_flat


@dataclass(slots=True)
class _AgentRows:
    """Where an agent's decisions are in the buffer."""

    number: int
    """Its entry in `Rollout.slots`."""
    last_row: int = -1
    previous_row: int = -1
    """Its last two decisions, or -1 where there is none."""


class _Bootstrap(NamedTuple):
    """What the critic reads to value the rest of a trajectory that stops short."""

    features: np.ndarray
    rnn_state: np.ndarray | None
    global_state: np.ndarray | None
    packed_mask: np.ndarray | None


class MultiAgentRolloutBuffer:
    """The storage for one policy's rollouts when its agents act in turns, join and leave.

    A decision is open, and takes every reward, until its agent decides again or leaves. One that is
    open when the rollout ends moves to the next, and its predecessor bootstraps from it. So each
    decision is learnt from once, with all that it earned.
    """

    def __init__(
        self,
        model: Model,
        global_state: GlobalState | None,
        limits: int = 0,
        keeps_masks: bool = False,
        search_columns: int = 0,
    ) -> None:
        self.model = model
        self._keeps_masks = keeps_masks
        self._has_global_state = global_state is not None
        self._is_timed = model.spec.structure.duration is not None
        self._has_limits = limits > 0
        actions = model.spec.actions
        global_width = 0 if global_state is None else global_state.features.width + 1
        self._columns: dict[str, np.ndarray] = {
            "features": np.empty((0, model.spec.width), np.float32),
            "discrete": np.empty((0, actions.discrete_count), np.int64),
            "continuous": np.empty((0, actions.continuous_count), np.float32),
            "log_probs": np.empty(0, np.float32),
            "rnn_states": np.empty((0, model.network.rnn_state_size), np.float32),
            "global_states": np.empty((0, global_width), np.float32),
            "durations": np.empty(0),
            "costs": np.empty((0, limits)),
            "search": np.empty((0, search_columns), np.float32),
            "masks": pack_masks(model.spec.allocate(0)[1] if keeps_masks else np.empty((0, 0))),
        }
        self._legal = LegalSets(actions, 0)
        self._slots: list[int] = []
        self._rewards: list[float] = []
        self._empty_masks = 0

        self._trajectories: dict[AgentSlot, _AgentRows] = {}
        self._new_numbers = count()
        self._free_numbers: list[int] = []
        agents = [] if global_state is None else global_state.agents
        self._agent_numbers = {agent: number for number, agent in enumerate(agents)}

    def begin(self) -> None:
        """Score the open decisions again, since the policy has moved and ratios must start at 1."""
        size = self._legal.rows
        if not size or self._keeps_masks:  # What learns from a buffer has no ratios.
            return
        model = self.model
        columns = {name: column[:size] for name, column in self._columns.items()}
        inputs = model.normalizer.apply(columns["features"])
        rnn_states = columns["rnn_states"] if model.network.rnn_state_size else None
        batch = Minibatch(
            inputs,
            self._legal,
            np.arange(size),
            columns["discrete"],
            columns["continuous"],
            rnn_states,
        )
        columns["log_probs"][:] = model.engine.log_probs(batch)
        if rnn_states is not None:
            after = model.engine.next_rnn_states(inputs, rnn_states)
            for slot, trajectory in self._trajectories.items():
                if trajectory.last_row >= 0:
                    slot.rnn_state = after[trajectory.last_row]

    def reserve(self, decisions: int) -> LegalSets:
        """Make room for more decisions. Returns the store to append their legal sets to."""
        size = self._legal.rows + decisions
        if size > len(self._columns["log_probs"]):
            for name, column in self._columns.items():
                self._columns[name] = np.resize(column, (2 * size, *column.shape[1:]))
        self._legal.reserve(len(self._columns["log_probs"]))
        return self._legal

    def add(self, slots: list[AgentSlot], obs: ObsBatch, sample: ActionSample) -> None:
        """Open a decision for each slot, and close the one that it had open."""
        first = len(self._slots)
        rows = slice(first, first + len(slots))
        columns = self._columns
        columns["features"] = feature_rows.put(columns["features"], rows, obs.features)
        columns["discrete"][rows] = sample.discrete
        columns["continuous"][rows] = sample.continuous
        columns["log_probs"][rows] = sample.log_probs
        if self._keeps_masks:
            columns["masks"][rows] = pack_masks(obs.flat_mask)
        if sample.search is not None:
            columns["search"][rows] = sample.search
        if obs.rnn_states is not None:
            columns["rnn_states"][rows] = obs.rnn_states
        if self._has_global_state:
            columns["global_states"][rows] = [
                self._with_agent_number(slot.env_slot.global_state, slot) for slot in slots
            ]
        self._empty_masks += sample.empty_masks

        for row, slot in enumerate(slots, first):
            trajectory = self._trajectories.get(slot)
            if trajectory is None:
                number = self._free_numbers.pop() if self._free_numbers else next(self._new_numbers)
                trajectory = self._trajectories[slot] = _AgentRows(number)
            elif trajectory.last_row >= 0:
                self._close(trajectory.last_row, slot)
            slot.begin_decision()
            trajectory.previous_row = trajectory.last_row
            trajectory.last_row = row
            self._slots.append(trajectory.number)
            self._rewards.append(0.0)

    def finish(self, group: AgentGroup, rewards_after_leaving: bool) -> Rollout | None:
        """Hand over the decisions that are no longer open, if there are any.

        With `rewards_after_leaving`, those of agents that have left stay open until their episode
        is over.
        """
        due = group.decisions()
        self.model.normalizer.apply(due.features, lambda row: group.slots[row].place)
        due_masks: Any = [None] * len(due.slots)
        if self._keeps_masks:
            due_masks = packed_if_sound(group.spec, as_flat(due.masks, group.spec.actions))
        due_rows = {slot: row for row, slot in enumerate(group.slots)}
        dones = np.zeros(self._legal.rows, bool)
        is_open = np.zeros(self._legal.rows, bool)
        bootstraps: dict[int, _Bootstrap] = {}

        for slot, trajectory in list(self._trajectories.items()):
            row = trajectory.last_row
            has_ended = slot.has_left and (slot.is_over or not rewards_after_leaving)
            if has_ended:
                del self._trajectories[slot]
                self._free_numbers.append(trajectory.number)
            if row < 0:
                continue
            if has_ended:
                self._close(row, slot)
                dones[row] = True
                slot.is_settled = True
                if slot.is_truncated:
                    bootstraps[row] = self._after_truncation(slot, row)
            elif slot in due_rows:
                self._close(row, slot)
                trajectory.last_row = -1
                global_state = self._with_agent_number(slot.env_slot.global_state, slot)
                features, mask = due.features[due_rows[slot]], due_masks[due_rows[slot]]
                bootstraps[row] = _Bootstrap(features, slot.rnn_state, global_state, mask)
            else:
                is_open[row] = True
                if trajectory.previous_row >= 0:
                    bootstraps[trajectory.previous_row] = self._stored(row)

        rollout = None
        if not is_open.all():
            rollout = self._rollout(np.flatnonzero(~is_open), dones, bootstraps)
        self._keep_only(np.flatnonzero(is_open))
        return rollout

    def _close(self, row: int, slot: AgentSlot) -> None:
        """Give a decision all that has come of it."""
        self._rewards[row] = slot.pending_reward
        if self._is_timed:
            self._columns["durations"][row] = max(slot.pending_time, 0)
        if self._has_limits:
            self._columns["costs"][row] = slot.pending_costs

    def _after_truncation(self, slot: AgentSlot, row: int) -> _Bootstrap:
        """An agent that was truncated with no final observation bootstraps from its last one."""
        if slot.final_features is None:
            return self._stored(row)
        self.model.normalizer.apply(
            slot.final_features[None], lambda _: slot.place.add_prefix("the end of ")
        )
        global_state = self._with_agent_number(slot.final_global_state, slot)
        mask = None if slot.final_mask is None else pack_masks(slot.final_mask)
        return _Bootstrap(slot.final_features, slot.rnn_state, global_state, mask)

    def _stored(self, row: int) -> _Bootstrap:
        names = "features", "rnn_states", "global_states", "masks"
        return _Bootstrap(*(self._columns[name][row] for name in names))

    def _with_agent_number(self, state: np.ndarray | None, slot: AgentSlot) -> np.ndarray | None:
        """Agents that the environment has not declared share the last number."""
        if state is None:
            return None
        number = self._agent_numbers.get(slot.agent, len(self._agent_numbers))
        return np.append(state, np.float32(number))

    def _rollout(
        self, rows: np.ndarray, dones: np.ndarray, bootstraps: dict[int, _Bootstrap]
    ) -> Rollout:
        columns = {name: column[rows] for name, column in self._columns.items()}

        def stack(field: str, like: np.ndarray) -> np.ndarray:
            values = [getattr(bootstrap, field) for bootstrap in bootstraps.values()]
            return feature_rows.stack(values, like.shape[1])

        rollout = Rollout(
            slots=np.array(self._slots)[rows],
            features=columns["features"],
            legal=self._legal.take(rows),
            discrete=columns["discrete"],
            continuous=columns["continuous"],
            log_probs=columns["log_probs"],
            rewards=np.array(self._rewards)[rows],
            dones=dones[rows],
            bootstrap_rows=np.searchsorted(rows, np.array(list(bootstraps), np.int64)),
            bootstrap_features=stack("features", columns["features"]),
            durations=columns["durations"] if self._is_timed else None,
            costs=columns["costs"] if self._has_limits else None,
            empty_masks=self._empty_masks,
            search=columns["search"] if columns["search"].shape[1] else None,
        )
        if self.model.network.rnn_state_size:
            rollout.rnn_states = columns["rnn_states"]
            rollout.bootstrap_rnn_states = stack("rnn_state", columns["rnn_states"])
        if self._has_global_state:
            rollout.global_states = columns["global_states"]
            rollout.bootstrap_global_states = stack("global_state", columns["global_states"])
        if self._keeps_masks:
            rollout.masks = columns["masks"]
            masks = [bootstrap.packed_mask for bootstrap in bootstraps.values()]
            rollout.bootstrap_masks = stack_masks(masks, like=rollout.masks)
        self._empty_masks = 0
        return rollout

    def _keep_only(self, rows: np.ndarray) -> None:
        for column in self._columns.values():
            column[: len(rows)] = column[rows]
        self._legal = self._legal.take(rows)
        self._slots = [self._slots[row] for row in rows]
        self._rewards = [0.0] * len(rows)
        new_row_of = {row: new_row for new_row, row in enumerate(rows.tolist())}
        for trajectory in self._trajectories.values():
            trajectory.last_row = new_row_of.get(trajectory.last_row, -1)
            trajectory.previous_row = -1
