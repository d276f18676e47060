"""Gumbel tree search (Danihelka et al. 2022, "Policy improvement by planning with Gumbel").

Many trees share two arrays. A *node* is a position, and an *edge* one of its legal actions. The
first nodes are the roots. A simulation goes down until it needs a step of the environment, and asks
for that. The steps of many simulations are then taken and valued together.

An edge that involves chance has a node for each outcome that was drawn. It is drawn again at each
visit, until it has too many outcomes (Couëtoux et al. 2011, double progressive widening).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from maskrl.kernels.jit import inner, kernel

NODE = np.dtype(
    [
        ("mover", np.int32),  # The player to move, or negative at the end of an episode.
        ("first_edge", np.int32),
        ("edge_count", np.int32),
        ("parent_edge", np.int32),
        ("sibling", np.int32),  # The next outcome of the same edge.
        ("draws", np.int32),  # How often chance has led here.
        ("arrivals", np.int32),
        ("started", np.int32),  # The simulations that have gone on from here.
        ("key", np.int64),  # Equal outcomes have equal keys.
        ("discount", np.float64),
    ],
    align=True,
)
EDGE = np.dtype(
    [
        ("node", np.int32),
        ("option", np.int32),
        ("child", np.int32),
        ("outcomes", np.int32),  # 0 unless it involves chance.
        ("started", np.int32),
        ("visits", np.int32),  # The simulations that have come back.
        ("total", np.float64),  # Of their returns, for the player who moves.
        ("prior", np.float64),
        ("logit", np.float64),
        ("gumbel", np.float64),
        ("score", np.float64),  # The logit and sigma(Q), as `_score_edges` has left it.
    ],
    align=True,
)
NONE = -1
_VISIT_OFFSET = 50.0
"""The paper's c_visit."""


class Rules(NamedTuple):
    """The constants of one search."""

    value_weight: float
    """The paper's c_scale, for Q-values that span 0 to 1."""
    least_span: float
    """Q-values that differ by less than this are not stretched that far."""
    is_timed: bool
    """Whether a node's discount is for all players, and not only for the one who moves there."""


@kernel
def add_edges(
    nodes: ndarray,
    edges: ndarray,
    first_edge: int,
    new_nodes: ndarray,
    segments: ndarray,
    options: ndarray,
    priors: ndarray,
) -> None:
    """Give each new node an edge for each of its legal options."""
    for row in range(len(new_nodes)):
        node = nodes[new_nodes[row]]
        node["first_edge"] = first_edge + segments[row, 0]
        node["edge_count"] = segments[row, 1] - segments[row, 0]
        for index in range(segments[row, 0], segments[row, 1]):
            edge = edges[first_edge + index]
            edge["node"] = new_nodes[row]
            edge["option"] = options[index]
            edge["child"] = NONE
            edge["prior"] = max(priors[index], 1e-30)
            edge["logit"] = math.log(edge["prior"])


@kernel
def select(
    nodes: ndarray,
    edges: ndarray,
    values: ndarray,
    rewards: ndarray,
    rules: Rules,
    schedules: ndarray,
    root_count: int,
    per_root: int,
    resumed: ndarray,
    wanted: ndarray,
) -> int:
    """Go down the trees. Returns how many steps are `wanted`: each an edge, its node and option.

    `resumed` are the nodes at which earlier simulations wait. `schedules` has, by the number of
    actions considered and the simulation, how many visits the root's action is to have had.
    """
    count = 0
    for node in resumed:
        edge = _choose(nodes, edges, values, node, rules)
        if edge != NONE:
            count = _descend(nodes, edges, values, rewards, rules, edge, wanted, count)
        else:
            _back_up(nodes, edges, values, rewards, rules, node)

    for root in range(root_count):
        schedule = schedules[min(nodes[root]["edge_count"], len(schedules) - 1)]
        first_count = count
        while nodes[root]["started"] < len(schedule) and count - first_count < per_root:
            started = nodes[root]["started"]
            _score_edges(nodes, edges, root, values[root, nodes[root]["mover"]], rules)
            edge = _best_scored(nodes, edges, root, schedule[started])
            if _is_pending(edges, edge):
                break
            count = _descend(nodes, edges, values, rewards, rules, edge, wanted, count)
            if nodes[root]["started"] == started:
                break
    return count


@kernel
def settle(
    nodes: ndarray,
    edges: ndarray,
    values: ndarray,
    rewards: ndarray,
    rules: Rules,
    first_node: int,
    wanted: ndarray,
    is_random: ndarray,
    others_share: float,
    resumed: ndarray,
) -> int:
    """Hang the new nodes on the edges that were wanted, and back their values up.

    A simulation that has drawn a known outcome goes on from there: returns how many are `resumed`.
    Each node has its mover's value. The others get `others_share` of that, or with NaN what they
    still expected one node earlier.
    """
    count = 0
    for row in range(len(wanted)):
        index = first_node + row
        node = nodes[index]
        edge = edges[wanted[row, 0]]
        known = edge["child"]
        while known != NONE and nodes[known]["key"] != node["key"]:
            known = nodes[known]["sibling"]
        if known != NONE:
            nodes[known]["draws"] += 1
            resumed[count] = known
            count += 1
            continue

        node["parent_edge"] = wanted[row, 0]
        node["sibling"] = edge["child"]
        node["draws"] = 1
        edge["child"] = index
        edge["outcomes"] += is_random[row]
        for player in range(values.shape[1]):
            if node["mover"] < 0 or player == node["mover"]:
                continue
            if math.isnan(others_share):
                values[index, player] = values[edge["node"], player] - rewards[index, player]
            else:
                values[index, player] = others_share * values[index, node["mover"]]
        _back_up(nodes, edges, values, rewards, rules, index)
    return count


@kernel
def conclude(
    nodes: ndarray,
    edges: ndarray,
    values: ndarray,
    rules: Rules,
    chosen: ndarray,
    root_values: ndarray,
    options: ndarray,
    probs: ndarray,
) -> None:
    """Give each root's action, and its improved policy's value and likeliest options."""
    for root in range(len(chosen)):
        own = _edges_of(nodes, edges, root)
        _score_edges(nodes, edges, root, values[root, nodes[root]["mover"]], rules)
        most_visits = 0
        weights = np.empty(len(own))
        for index in range(len(own)):
            most_visits = max(most_visits, own[index]["started"])
            weights[index] = own[index]["score"]
        chosen[root] = edges[_best_scored(nodes, edges, root, most_visits)]["option"]

        weights = np.exp(weights - weights.max())
        total = 0.0
        visited_weight = 1e-300
        for index in range(len(own)):
            if own[index]["visits"]:
                total += weights[index] * own[index]["total"] / own[index]["visits"]
                visited_weight += weights[index]
        root_values[root] = total / visited_weight

        options[root] = chosen[root]
        probs[root] = 0
        for rank in range(min(len(own), options.shape[1])):
            index = weights.argmax()
            options[root, rank] = own[index]["option"]
            probs[root, rank] = weights[index]
            weights[index] = -1
        probs[root] /= probs[root].sum()


@inner
def _descend(
    nodes: ndarray,
    edges: ndarray,
    values: ndarray,
    rewards: ndarray,
    rules: Rules,
    first_edge: int,
    wanted: ndarray,
    count: int,
) -> int:
    """Follow one simulation from this edge. Returns the new count of wanted steps."""
    index = first_edge
    while True:
        edge = edges[index]
        may_widen = 0 < edge["outcomes"] < 2 + 2 * math.sqrt(edge["started"])
        if edge["child"] == NONE or may_widen:
            _count_start(nodes, edges, index, first_edge)
            wanted[count, 0] = index
            wanted[count, 1] = edge["node"]
            wanted[count, 2] = edge["option"]
            return count + 1
        node = _outcome_in_turn(nodes, edge["child"])
        following = _choose(nodes, edges, values, node, rules)
        if following != NONE:
            index = following
            continue
        # A new simulation that meets only steps under way is better begun again later.
        if nodes[node]["mover"] < 0 or nodes[edges[first_edge]["node"]]["parent_edge"] != NONE:
            _count_start(nodes, edges, index, first_edge)
            _back_up(nodes, edges, values, rewards, rules, node)
        return count


@inner
def _count_start(nodes: ndarray, edges: ndarray, last_edge: int, first_edge: int) -> None:
    index = last_edge
    while True:
        edges[index]["started"] += 1
        node = nodes[edges[index]["node"]]
        node["started"] += 1
        if index == first_edge:
            return
        index = node["parent_edge"]


@inner
def _back_up(
    nodes: ndarray, edges: ndarray, values: ndarray, rewards: ndarray, rules: Rules, leaf: int
) -> None:
    """Add to each edge above the leaf the return of the player who has moved there."""
    for player in range(values.shape[1]):
        value = values[leaf, player]
        index = leaf
        while nodes[index]["parent_edge"] != NONE:
            node = nodes[index]
            if rules.is_timed or node["mover"] == player:
                value *= node["discount"]
            value += rewards[index, player]
            edge = edges[node["parent_edge"]]
            index = edge["node"]
            if nodes[index]["mover"] == player:
                edge["total"] += value
                edge["visits"] += 1
                node["arrivals"] += 1


@inner
def _score_edges(nodes: ndarray, edges: ndarray, node: int, value: float, rules: Rules) -> None:
    """Set each edge's score. One without visits gets a mix of the node's value and the others'."""
    own = _edges_of(nodes, edges, node)
    visits = 0
    most_visits = 0
    visited_prior = 1e-300
    weighted = 0.0
    lowest = math.inf
    highest = -math.inf
    for edge in own:
        if edge["visits"]:
            q = edge["total"] / edge["visits"]
            visits += edge["visits"]
            most_visits = max(most_visits, edge["visits"])
            visited_prior += edge["prior"]
            weighted += edge["prior"] * q
            lowest = min(lowest, q)
            highest = max(highest, q)
    mixed = (value + visits * weighted / visited_prior) / (1 + visits)
    span = max(max(highest, mixed) - min(lowest, mixed), rules.least_span)
    weight = (_VISIT_OFFSET + most_visits) * rules.value_weight / span
    for edge in own:
        advantage = edge["total"] / edge["visits"] - mixed if edge["visits"] else 0.0
        edge["score"] = edge["logit"] + weight * advantage


@inner
def _choose(nodes: ndarray, edges: ndarray, values: ndarray, node: int, rules: Rules) -> int:
    """Return the edge whose visits lag furthest behind the improved policy, or `NONE`."""
    if nodes[node]["mover"] < 0:
        return NONE
    _score_edges(nodes, edges, node, values[node, nodes[node]["mover"]], rules)
    own = _edges_of(nodes, edges, node)
    highest = -math.inf
    for edge in own:
        highest = max(highest, edge["score"])
    total = 0.0
    for edge in own:
        edge["score"] = math.exp(edge["score"] - highest)
        total += edge["score"]

    best = NONE
    largest_lag = -math.inf
    for index in range(nodes[node]["first_edge"], nodes[node]["first_edge"] + len(own)):
        lag = edges[index]["score"] / total - edges[index]["started"] / (1 + nodes[node]["started"])
        if lag > largest_lag and not _is_pending(edges, index):
            best = index
            largest_lag = lag
    return best


@inner
def _best_scored(nodes: ndarray, edges: ndarray, root: int, visits: int) -> int:
    """Return the best of a root's edges that have had just so many simulations."""
    best = NONE
    highest = -math.inf
    first = nodes[root]["first_edge"]
    for index in range(first, first + nodes[root]["edge_count"]):
        score = edges[index]["score"] + edges[index]["gumbel"]
        if edges[index]["started"] == visits and (best == NONE or score > highest):
            best = index
            highest = score
    return best


@inner
def _outcome_in_turn(nodes: ndarray, first: int) -> int:
    """Return the outcome that has had the fewest visits for how often it was drawn."""
    best = first
    other = nodes[first]["sibling"]
    while other != NONE:
        if nodes[other]["arrivals"] / nodes[other]["draws"] < (
            nodes[best]["arrivals"] / nodes[best]["draws"]
        ):
            best = other
        other = nodes[other]["sibling"]
    return best


@inner
def _is_pending(edges: ndarray, index: int) -> bool:
    """Whether the edge's first step has been asked for, and not taken yet."""
    return edges[index]["child"] == NONE and edges[index]["started"] > 0


@inner
def _edges_of(nodes: ndarray, edges: ndarray, node: int) -> ndarray:
    first = nodes[node]["first_edge"]
    return edges[first : first + nodes[node]["edge_count"]]
