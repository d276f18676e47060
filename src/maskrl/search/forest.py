"""`search`: Gumbel tree search from many positions at once, with leaves valued in batches."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.obs_batch import ObsBatch
from maskrl.kernels import tree
from maskrl.policy.model import Model
from maskrl.search.simulator import Simulator, Steps
from maskrl.spec.rows import content_of

MOST_CONSIDERED = 16
"""How many of a root's actions are tried. The improved policy is given for as many."""
_VALUE_WEIGHT = 0.1
_LEAST_SPAN = 0.02
"""The constants of `tree.Rules`. The span is a share of the usual size of values."""
_SIMULATIONS_A_LEAF = 16
_MOST_LEAVES = 32
"""A tree adds one leaf to a batch for so many of its simulations, and at most this many."""


class Findings(NamedTuple):
    """What a search has found, with a row for each root."""

    chosen: np.ndarray
    """The action to play, by its place in the action space."""
    values: np.ndarray
    """The mover's return under the improved policy."""
    options: np.ndarray
    probs: np.ndarray
    """That policy's likeliest actions, and their probabilities."""


def search(
    simulator: Simulator,
    positions: Sequence[Any],
    decisions: ObsBatch | None,
    simulations: int,
    gamma: float,
    rng: np.random.Generator | None = None,
    legal: LegalSets | None = None,
) -> Findings:
    """Search from positions whose movers share a model.

    Args:
        decisions: Those that are due there. Without any, all `legal` actions start out equal.
        rng: With one, Gumbel noise makes the action a draw from an improved policy.
    """
    forest = _Forest(simulator, positions, decisions, legal, gamma)
    if rng is not None:
        forest.add_noise(rng)
    forest.grow(simulations)
    return forest.findings()


def legal_sets_of(model: Model, decisions: ObsBatch) -> LegalSets:
    """Return what the masks and the rules allow."""
    legal = LegalSets(decisions.spec.actions, len(decisions.features))
    if decisions.spec.constraints:
        model.engine.sample(decisions, None, legal)
    else:
        legal.append(decisions.flat_mask, decisions.repair, decisions.locate)
    return legal


class _Forest:
    """A tree for each root, in the arrays that `kernels.tree` works on."""

    def __init__(
        self,
        simulator: Simulator,
        roots: Sequence[Any],
        decisions: ObsBatch | None,
        legal: LegalSets | None,
        gamma: float,
    ) -> None:
        self._simulator = simulator
        self._gamma = gamma
        self._positions = list(roots)
        self._root_count = len(roots)
        self._nodes = np.zeros(0, tree.NODE)
        self._edges = np.zeros(0, tree.EDGE)
        self._edge_count = 0
        self._values = np.zeros((0, len(simulator.agents)))
        self._rewards = np.zeros_like(self._values)

        model = simulator.model_at(roots[0])
        is_timed = model.spec.structure.duration is not None
        self._rules = tree.Rules(_VALUE_WEIGHT, _LEAST_SPAN * float(model.value_scale), is_timed)
        self._reserve_nodes(len(roots))
        self._nodes["parent_edge"][: len(roots)] = tree.NONE
        movers = np.array([simulator.mover_of(root) for root in roots])
        self._nodes["mover"][: len(roots)] = movers
        indices = np.arange(len(roots))
        if decisions is not None:
            self._evaluate(model, decisions, indices, movers)
        else:
            assert legal is not None
            segments, options = legal.columns(indices)
            self._add_edges(indices, segments, options, np.ones(len(options), np.float32))

    def add_noise(self, rng: np.random.Generator) -> None:
        self._edges["gumbel"][: self._edge_count] = rng.gumbel(size=self._edge_count)

    def grow(self, simulations: int) -> None:
        schedules = _halving_schedules(simulations)
        per_root = min(max(simulations // _SIMULATIONS_A_LEAF, 1), _MOST_LEAVES)
        if self._root_count > 2:  # Many roots fill a batch with fewer leaves each.
            per_root = max(per_root * 2 // self._root_count, 1)
        self._reserve_nodes(self._root_count * (simulations + 1))
        positions = self._positions
        resumed = np.empty(0, np.int64)
        while True:
            wanted = np.empty((len(resumed) + self._root_count * per_root, 3), np.int64)
            count = tree.select(
                *self._arrays(), schedules, self._root_count, per_root, resumed, wanted
            )
            if not count:
                return
            _, parents, options = wanted[:count].T.tolist()
            steps = self._simulator.advance([positions[x] for x in parents], options)
            # A short search would miss most of the replies that win, and so never learn to block.
            from_roots = [row for row, x in enumerate(parents) if x < self._root_count]
            self._simulator.end_won_positions(steps, from_roots)
            first = self._add_nodes(steps)
            resumed = np.empty(count, np.int64)
            share = self._simulator.others_share
            resumed_count = tree.settle(
                *self._arrays(), first, wanted[:count], steps.is_random, share, resumed
            )
            resumed = resumed[:resumed_count]

    def findings(self) -> Findings:
        count = self._root_count
        shape = count, MOST_CONSIDERED
        found = Findings(
            np.empty(count, np.int64), np.empty(count), np.empty(shape, np.int64), np.empty(shape)
        )
        tree.conclude(self._nodes, self._edges, self._values, self._rules, *found)
        return found

    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, tree.Rules]:
        return self._nodes, self._edges, self._values, self._rewards, self._rules

    def _add_nodes(self, steps: Steps) -> int:
        """Store and value what these steps have reached. Returns the number of the first."""
        first = len(self._positions)
        self._positions += steps.positions
        self._reserve_nodes(len(self._positions))
        new = slice(first, len(self._positions))
        nodes = self._nodes[new]
        nodes["mover"] = steps.movers
        nodes["discount"] = self._gamma**steps.durations
        self._rewards[new] = steps.rewards

        has_chance = steps.is_random.any()
        seen = {}
        for model, rows in self._rows_by_model(steps):
            decisions = self._simulator.read(
                model.spec, [steps.positions[x] for x in rows.tolist()]
            )
            self._evaluate(model, decisions, first + rows, steps.movers[rows])
            if has_chance:
                for row, features, mask in zip(
                    rows, decisions.features, decisions.masks, strict=True
                ):
                    seen[row] = content_of(features), mask.tobytes()
        for row in np.flatnonzero(steps.is_random):
            outcome = seen.get(row), steps.movers[row], nodes["discount"][row]
            nodes["key"][row] = hash((*outcome, steps.rewards[row].tobytes()))
        return first

    def _rows_by_model(self, steps: Steps) -> list[tuple[Model, np.ndarray]]:
        """Group the positions that are not the end of an episode."""
        (live,) = (steps.movers >= 0).nonzero()
        model = self._simulator.only_model
        if model is not None:
            return [(model, live)] if len(live) else []
        by_mover = [np.flatnonzero(steps.movers == x) for x in np.unique(steps.movers[live])]
        return [(self._simulator.model_at(steps.positions[rows[0]]), rows) for rows in by_mover]

    def _evaluate(
        self, model: Model, decisions: ObsBatch, indices: np.ndarray, movers: np.ndarray
    ) -> None:
        inputs = model.normalizer.apply(decisions.features, decisions.locate)
        priors = model.engine.priors(inputs, legal_sets_of(model, decisions))
        least, most = self._simulator.value_range
        values = priors.values * model.value_scale
        self._values[indices, movers] = np.minimum(np.maximum(values, least), most)
        self._add_edges(indices, priors.segments, priors.options, priors.probs)

    def _add_edges(
        self, indices: np.ndarray, segments: np.ndarray, options: np.ndarray, probs: np.ndarray
    ) -> None:
        first = self._edge_count
        self._edge_count += len(options)
        if self._edge_count > len(self._edges):
            per_node = self._edge_count / len(self._positions)
            self._edges = _longer(
                self._edges, max(int(per_node * len(self._nodes)), self._edge_count)
            )
        tree.add_edges(self._nodes, self._edges, first, indices, segments, options, probs)

    def _reserve_nodes(self, count: int) -> None:
        if count > len(self._nodes):
            self._nodes = _longer(self._nodes, count)
            self._values = _longer(self._values, count)
            self._rewards = _longer(self._rewards, count)


def _longer(array: np.ndarray, least: int) -> np.ndarray:
    longer = np.zeros((max(least, 2 * len(array)), *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


@lru_cache(8)
def _halving_schedules(simulations: int) -> np.ndarray:
    """Plan sequential halving (Karnin et al. 2013) for each number of actions to consider.

    Each phase has an equal share of the simulations, and then the worse half of the actions is out.
    An entry is how many visits the action of that simulation has had before it.
    """
    schedules = np.zeros((MOST_CONSIDERED + 1, simulations), np.int64)
    schedules[1] = np.arange(simulations)
    for considered in range(2, MOST_CONSIDERED + 1):
        per_phase = simulations // math.ceil(math.log2(considered))
        schedule: list[int] = []
        left = considered
        visits = 0
        while len(schedule) < simulations:
            for _ in range(max(per_phase // left, 1)):
                schedule += [visits] * left
                visits += 1
            left = max(math.ceil(left / 2), 2)
        schedules[considered] = schedule[:simulations]
    return schedules
