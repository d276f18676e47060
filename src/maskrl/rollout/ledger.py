"""One learning policy's decisions among several agents, where rewards may come much later."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.torch_engine import Minibatch
from maskrl.envs.multi_agent.global_state import GlobalState
from maskrl.envs.multi_agent.group import AgentGroup, AgentSlot
from maskrl.policy.model import Model
from maskrl.rollout.rollout import Rollout, decide, locator


@dataclass(slots=True)
class _Track:
    """A seat's trajectory: its number, and its last two rows, or -1 where there is none."""

    number: int
    last: int = -1
    previous: int = -1


class Ledger:
    """A decision is open, and takes every reward, until its agent decides again or leaves.

    One that is open when the rollout ends moves to the next, and its predecessor bootstraps from
    it. So each decision is learnt from once, with all that it earned.
    """

    def __init__(self, model: Model, global_state: GlobalState | None) -> None:
        self._model, self._global_state = model, global_state
        actions, rnn_state = model.spec.actions, model.network.rnn_state_size
        widths = {
            "features": model.spec.width,
            "continuous": actions.continuous_count,
            "rnn_states": rnn_state,
            "global_states": 0 if global_state is None else global_state.features.width + 1,
        }
        self._columns: dict[str, np.ndarray] = {
            name: np.empty((0, width), np.float32) for name, width in widths.items()
        }
        self._columns["discrete"] = np.empty((0, actions.discrete_count), np.int64)
        self._columns["log_probs"] = np.empty(0, np.float32)
        self._legal = LegalSets(actions, 0)
        self._slots: list[int] = []
        self._rewards: list[float] = []
        self._tracks: dict[AgentSlot, _Track] = {}
        self._spare_numbers: list[int] = []
        self._new_numbers, self._empty_masks = count(), 0
        self._agent_numbers = {
            x: i for i, x in enumerate(global_state.agents if global_state else ())
        }

    def begin(self) -> None:
        """Score the open decisions again, since the policy has moved and ratios must start at 1."""
        if rows := self._legal.rows:
            model, own = self._model, {name: x[:rows] for name, x in self._columns.items()}
            inputs = model.normalizer.apply(own["features"])
            rnn_states = own["rnn_states"] if model.network.rnn_state_size else None
            action = own["discrete"], own["continuous"]
            batch = Minibatch(inputs, self._legal, np.arange(rows), *action, rnn_states)
            own["log_probs"][:] = model.engine.log_probs(batch)
            if rnn_states is not None:
                after = model.reference.next_rnn_states(inputs, rnn_states)
                for slot, track in self._tracks.items():
                    slot.rnn_state = slot.rnn_state if track.last < 0 else after[track.last]

    def decide(self, group: AgentGroup, rng: np.random.Generator) -> list[Any]:
        model, columns, due = self._model, self._columns, group.decisions()
        rows = slice(self._legal.rows, self._legal.rows + len(due.slots))
        self._reserve(rows.stop)
        drawn, rnn_state, empty = decide(
            model, group, due, self._legal, model.noise(rng, len(due.slots))
        )
        columns["features"][rows], columns["log_probs"][rows] = due.features, drawn.log_probs
        columns["discrete"][rows], columns["continuous"][rows] = drawn.discrete, drawn.continuous
        if rnn_state is not None:
            columns["rnn_states"][rows] = rnn_state
        if self._global_state is not None:
            columns["global_states"][rows] = [
                self._seen(x, x.env_slot.global_state) for x in group.slots
            ]
        self._empty_masks += empty
        rewards, tracks = self._rewards, self._tracks
        for row, slot in enumerate(group.slots, rows.start):
            if (track := tracks.get(slot)) is None:
                spare = self._spare_numbers
                track = tracks[slot] = _Track(spare.pop() if spare else next(self._new_numbers))
            elif track.last >= 0:
                rewards[track.last] = slot.pending_reward
            slot.pending_reward, track.previous, track.last = 0.0, track.last, row
            self._slots.append(track.number)
            rewards.append(0.0)
        return model.spec.actions.decode(drawn.discrete, drawn.continuous)

    def close(self, group: AgentGroup, pays_departed: bool) -> Rollout | None:
        """The decisions that are no longer open, if there are any.

        With `pays_departed`, those of agents that have left stay open until the episode is over.
        """
        due, size = group.decisions(), self._legal.rows
        self._model.normalizer.apply(due.features, locator(group, due))
        next_features = dict(zip(group.slots, due.features, strict=True))
        ended, is_open = np.zeros((2, size), bool)
        cuts: dict[int, tuple[Any, ...]] = {}
        for slot, track in list(self._tracks.items()):
            row = track.last
            if slot.has_left and (slot.is_over or not pays_departed):
                self._spare_numbers.append(self._tracks.pop(slot).number)
                if row < 0:
                    continue
                self._rewards[row], ended[row], slot.is_settled = slot.pending_reward, True, True
                if slot.is_truncated:
                    cuts[row] = self._after_last(slot, row)
            elif row >= 0 and slot in next_features:
                self._rewards[row], track.last = slot.pending_reward, -1
                cuts[row] = (
                    next_features[slot],
                    slot.rnn_state,
                    self._seen(slot, slot.env_slot.global_state),
                )
            elif row >= 0:
                is_open[row] = True
                if track.previous >= 0:
                    cuts[track.previous] = self._at(row)
        rollout = None if is_open.all() else self._rollout(~is_open, ended, cuts)
        self._keep(np.flatnonzero(is_open))
        return rollout

    def _after_last(self, slot: AgentSlot, row: int) -> tuple[Any, ...]:
        """An agent that was cut short unobserved bootstraps from its last decision."""
        if slot.final is None:
            return self._at(row)
        self._model.normalizer.apply(slot.final[None], lambda _: f"the end of {slot.place}")
        return slot.final, slot.rnn_state, self._seen(slot, slot.final_global_state)

    def _at(self, row: int) -> tuple[Any, ...]:
        return tuple(
            self._columns[name][row] for name in ("features", "rnn_states", "global_states")
        )

    def _seen(self, slot: AgentSlot, global_state: np.ndarray | None) -> np.ndarray | None:
        number = self._agent_numbers.get(slot.agent, len(self._agent_numbers))
        return None if global_state is None else np.append(global_state, np.float32(number))

    def _rollout(
        self, is_closed: np.ndarray, ended: np.ndarray, cuts: dict[int, tuple[Any, ...]]
    ) -> Rollout:
        rows = np.flatnonzero(is_closed)
        own = {name: column[rows] for name, column in self._columns.items()}

        def with_cuts(name: str, position: int) -> tuple[Any, Any]:
            if not (width := own[name].shape[1]):
                return None, None
            after = np.array([cut[position] for cut in cuts.values()], np.float32)
            return own[name], after.reshape(len(cuts), width)

        features, bootstrap_features = with_cuts("features", 0)
        empty_masks, self._empty_masks = self._empty_masks, 0
        return Rollout(
            np.array(self._slots)[rows],
            features,
            self._legal.take(rows),
            own["discrete"],
            own["continuous"],
            own["log_probs"],
            np.array(self._rewards)[rows],
            ended[rows],
            np.searchsorted(rows, np.array(list(cuts), np.int64)),
            bootstrap_features,
            *with_cuts("rnn_states", 1),
            [],
            empty_masks,
            *with_cuts("global_states", 2),
        )

    def _keep(self, rows: np.ndarray) -> None:
        """Drop all rows but these."""
        for column in self._columns.values():
            column[: len(rows)] = column[rows]
        self._legal = self._legal.take(rows)
        self._slots, self._rewards = [self._slots[row] for row in rows], [0.0] * len(rows)
        moved = {row: position for position, row in enumerate(rows.tolist())}
        for track in self._tracks.values():
            track.last, track.previous = moved.get(track.last, -1), -1

    def _reserve(self, size: int) -> None:
        if size > len(self._columns["log_probs"]):
            for name, column in self._columns.items():
                self._columns[name] = np.resize(column, (2 * size, *column.shape[1:]))
        self._legal.reserve(len(self._columns["log_probs"]))
