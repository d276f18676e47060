"""Telling replays, which are no new evidence, from episodes that recur by chance.

Short episodes often come out alike, and are independent draws all the same. What marks replays is
that nothing varies: no player draws its actions, and the episodes are all one, or go round a fixed
cycle. Against an opponent, that is asked of each seat and each opening by itself.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from maskrl.envs.reader import DecisionBatch, ObsReader
from maskrl.evaluation.player import EvalPlayer
from maskrl.spec.masks.lists import as_bytes
from maskrl.spec.rows import content_of
from maskrl.spec.spaces import plain

VARY_THE_EPISODES = "Let the seed of reset vary them, or take the mean as exact and play fewer."
"""The remedy for replays where there is no opponent."""

_MIN_CYCLE_REPEATS = 3
"""How many episodes must follow a longer cycle before that is not put down to chance."""
_ALWAYS_TRACED = 16
"""How many of an episode's decisions are all hashed. From then on, one in so many is."""


@dataclass(slots=True)
class Trace:
    """Hashes of how one episode went."""

    opening: int = 0
    """Of its random opening moves."""
    course: int = 0
    """Of what the players saw and did after those, and of how it ended."""
    has_draws: bool = False
    """Whether a player drew an action after the opening. `course` is then not kept up."""
    decisions: int = 0


class Tracer:
    """The traces of the running episodes, by copy of the environment."""

    def __init__(self) -> None:
        self._running: dict[int, Trace] = defaultdict(Trace)

    def add_opening(self, reader: ObsReader, actions: list[Any], is_opening: list[bool]) -> None:
        """Take note of the random moves among those of the slots that are due."""
        for slot, action in compress(zip(reader.slots, actions, strict=True), is_opening):
            trace = self._running[slot.index]
            # A sum, since the order in which the players are asked depends on the seat. It is
            # of hashes of text, as those of tuples are nearly linear in a small number.
            trace.opening += hash(repr((slot.env_slot.length, slot.agent, plain(action))))

    def add_decisions(
        self,
        eval_player: EvalPlayer,
        reader: ObsReader,
        due: DecisionBatch,
        actions: list[Any],
        is_opening: list[bool] | None,
    ) -> None:
        """Take note of a player's own decisions."""
        for row, position in enumerate(due.slots.tolist()):
            if is_opening and is_opening[row]:
                continue
            trace = self._running[reader.slots[position].index]
            trace.has_draws |= eval_player.draws
            trace.decisions += 1
            is_skipped = trace.decisions > _ALWAYS_TRACED and trace.decisions % _ALWAYS_TRACED
            if is_skipped or trace.has_draws:
                continue
            # A greedy policy's action follows from what it sees, and a controller's may not.
            action = repr(plain(actions[row])) if eval_player.is_script else None
            seen = content_of(due.features[row]), as_bytes(due.masks[row])
            trace.course = hash((trace.course, seen, action))

    def finish(self, index: int, length: int, returns: Any) -> Trace:
        """Return the trace of a copy's episode that has ended with these returns."""
        trace = self._running.pop(index, Trace()) if length else Trace()
        trace.course = hash((trace.course, length, repr(returns)))  # -1.0 and -2.0 hash alike.
        return trace


def find_originals(traces: Sequence[Trace], seats: Sequence[Hashable] = ()) -> list[int]:
    """Return for each episode the position of the one that it replays, or else its own."""
    positions_by_start = defaultdict(list)
    for position, trace in enumerate(traces):
        seat = seats[position] if seats else None
        positions_by_start[seat, trace.opening].append(position)

    originals = list(range(len(traces)))
    for positions in positions_by_start.values():
        period = _period([traces[position] for position in positions])
        for turn, position in enumerate(positions):
            originals[position] = positions[turn % period]
    return originals


def _period(traces: list[Trace]) -> int:
    """Return after how many episodes the rest are replays. That is all of them if none is."""
    if any(trace.has_draws for trace in traces):
        return len(traces)
    courses = [trace.course for trace in traces]
    distinct = len(set(courses))
    repeats = courses[distinct:]
    is_cycle = repeats == courses[:-distinct] and len(repeats) >= min(distinct, _MIN_CYCLE_REPEATS)
    return distinct if is_cycle else len(traces)
