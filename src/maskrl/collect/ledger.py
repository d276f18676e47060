"""One learning policy's decisions among several agents, where rewards may come much later."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from maskrl.collect.rollout import Rollout, decide, locator
from maskrl.envs.overview import Overview
from maskrl.envs.side import AgentSeat, Side
from maskrl.policy.engine import Batch
from maskrl.policy.legal import LegalSets
from maskrl.policy.model import Model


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

    def __init__(self, model: Model, overview: Overview | None) -> None:
        self._model, self._overview = model, overview
        actions, memory = model.spec.actions, model.network.state_width
        widths = {
            "features": model.spec.width,
            "numbers": actions.number_count,
            "states": memory,
            "overviews": 0 if overview is None else overview.features.width + 1,
        }
        self._columns: dict[str, np.ndarray] = {
            name: np.empty((0, width), np.float32) for name, width in widths.items()
        }
        self._columns["choices"] = np.empty((0, actions.choice_count), np.int64)
        self._columns["log_probs"] = np.empty(0, np.float32)
        self._legal = LegalSets(actions, 0)
        self._seats: list[int] = []
        self._rewards: list[float] = []
        self._tracks: dict[AgentSeat, _Track] = {}
        self._spare_numbers: list[int] = []
        self._new_numbers, self._empty_masks = count(), 0
        self._agent_numbers = {x: i for i, x in enumerate(overview.agents if overview else ())}

    def begin(self) -> None:
        """Score the open decisions again, since the policy has moved and ratios must start at 1."""
        if rows := self._legal.rows:
            model, own = self._model, {name: x[:rows] for name, x in self._columns.items()}
            inputs = model.normalizer.apply(own["features"])
            states = own["states"] if model.network.state_width else None
            action = own["choices"], own["numbers"]
            batch = Batch(inputs, self._legal, np.arange(rows), *action, states)
            own["log_probs"][:] = model.engine.log_probs(batch)
            if states is not None:
                after = model.reference.states_after(inputs, states)
                for seat, track in self._tracks.items():
                    seat.memory = seat.memory if track.last < 0 else after[track.last]

    def decide(self, side: Side, rng: np.random.Generator) -> list[Any]:
        model, columns, due = self._model, self._columns, side.decisions()
        rows = slice(self._legal.rows, self._legal.rows + len(due.seats))
        self._reserve(rows.stop)
        drawn, memory, empty = decide(
            model, side, due, self._legal, model.noise(rng, len(due.seats))
        )
        columns["features"][rows], columns["log_probs"][rows] = due.features, drawn.log_probs
        columns["choices"][rows], columns["numbers"][rows] = drawn.choices, drawn.numbers
        if memory is not None:
            columns["states"][rows] = memory
        if self._overview is not None:
            columns["overviews"][rows] = [self._seen(x, x.table.overview) for x in side.seats]
        self._empty_masks += empty
        rewards, tracks = self._rewards, self._tracks
        for row, seat in enumerate(side.seats, rows.start):
            if (track := tracks.get(seat)) is None:
                spare = self._spare_numbers
                track = tracks[seat] = _Track(spare.pop() if spare else next(self._new_numbers))
            elif track.last >= 0:
                rewards[track.last] = seat.earned
            seat.earned, track.previous, track.last = 0.0, track.last, row
            self._seats.append(track.number)
            rewards.append(0.0)
        return model.spec.actions.decode(drawn.choices, drawn.numbers)

    def close(self, side: Side, pays_departed: bool) -> Rollout | None:
        """The decisions that are no longer open, if there are any.

        With `pays_departed`, those of agents that have left stay open until the episode is over.
        """
        due, size = side.decisions(), self._legal.rows
        self._model.normalizer.apply(due.features, locator(side, due))
        next_features = dict(zip(side.seats, due.features, strict=True))
        ended, is_open = np.zeros((2, size), bool)
        cuts: dict[int, tuple[Any, ...]] = {}
        for seat, track in list(self._tracks.items()):
            row = track.last
            if seat.has_left and (seat.is_over or not pays_departed):
                self._spare_numbers.append(self._tracks.pop(seat).number)
                if row < 0:
                    continue
                self._rewards[row], ended[row], seat.is_settled = seat.earned, True, True
                if seat.is_cut:
                    cuts[row] = self._after_last(seat, row)
            elif row >= 0 and seat in next_features:
                self._rewards[row], track.last = seat.earned, -1
                cuts[row] = next_features[seat], seat.memory, self._seen(seat, seat.table.overview)
            elif row >= 0:
                is_open[row] = True
                if track.previous >= 0:
                    cuts[track.previous] = self._at(row)
        rollout = None if is_open.all() else self._rollout(~is_open, ended, cuts)
        self._keep(np.flatnonzero(is_open))
        return rollout

    def _after_last(self, seat: AgentSeat, row: int) -> tuple[Any, ...]:
        """An agent that was cut short unobserved bootstraps from its last decision."""
        if seat.final is None:
            return self._at(row)
        self._model.normalizer.apply(seat.final[None], lambda _: f"the end of {seat.place}")
        return seat.final, seat.memory, self._seen(seat, seat.final_overview)

    def _at(self, row: int) -> tuple[Any, ...]:
        return tuple(self._columns[name][row] for name in ("features", "states", "overviews"))

    def _seen(self, seat: AgentSeat, overview: np.ndarray | None) -> np.ndarray | None:
        number = self._agent_numbers.get(seat.agent, len(self._agent_numbers))
        return None if overview is None else np.append(overview, np.float32(number))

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

        features, cut_features = with_cuts("features", 0)
        empty_masks, self._empty_masks = self._empty_masks, 0
        return Rollout(
            np.array(self._seats)[rows],
            features,
            self._legal.take(rows),
            own["choices"],
            own["numbers"],
            own["log_probs"],
            np.array(self._rewards)[rows],
            ended[rows],
            np.searchsorted(rows, np.array(list(cuts), np.int64)),
            cut_features,
            *with_cuts("states", 1),
            [],
            empty_masks,
            *with_cuts("overviews", 2),
        )

    def _keep(self, rows: np.ndarray) -> None:
        """Drop all rows but these."""
        for column in self._columns.values():
            column[: len(rows)] = column[rows]
        self._legal = self._legal.take(rows)
        self._seats, self._rewards = [self._seats[row] for row in rows], [0.0] * len(rows)
        moved = {row: position for position, row in enumerate(rows.tolist())}
        for track in self._tracks.values():
            track.last, track.previous = moved.get(track.last, -1), -1

    def _reserve(self, size: int) -> None:
        if size > len(self._columns["log_probs"]):
            for name, column in self._columns.items():
                self._columns[name] = np.resize(column, (2 * size, *column.shape[1:]))
        self._legal.reserve(len(self._columns["log_probs"]))
