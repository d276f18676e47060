"""Fitted Q evaluation with a table, for logs whose states recur. It is exact for their model."""

import numpy as np

from maskrl.buffers.rollout import pack_masks
from maskrl.estimation.choices import Choices
from maskrl.estimation.fitted import QFit
from maskrl.estimation.log import TERMINAL, UNKNOWN, Log
from maskrl.spec.rows import content_of

_MOST_SINGLES = 0.05
"""The share of steps whose state may occur only once. That is about the chance of a new one."""
_MOST_VALUES = 2**27
_WELL_KNOWN = 50
"""An action that the log did not take in so many visits to a state is not missing by chance."""


class StateActionTable:
    """A log's distinct states, and the distinct pairs of a state and an action that it has.

    Attributes:
        states: The number of each of the log's states.
        pairs: The number of each step's pair.
    """

    def __init__(self, log: Log, states: np.ndarray) -> None:
        self.log = log
        self.states = states
        self.state_count = int(states.max()) + 1
        keys = np.column_stack([states[: len(log)], log.discrete])
        self._keys, self.pairs, self.times_taken = np.unique(
            keys, axis=0, return_inverse=True, return_counts=True
        )
        self.pairs = self.pairs.ravel()
        self.state_of_pair = self._keys[:, 0]

    @classmethod
    def if_states_recur(cls, log: Log) -> "StateActionTable | None":
        if log.spec.actions.continuous_count:
            return None
        numbers: dict[int, int] = {}
        states = np.empty(log.state_count, np.int64)
        for block in log.state_blocks():
            masks = pack_masks(block.obs.flat_mask)
            for index, features, mask in zip(block.indices, block.obs.features, masks, strict=True):
                key = hash((content_of(features), mask.tobytes()))
                states[index] = numbers.setdefault(key, len(numbers))
        singles = (np.bincount(states[: len(log)]) == 1).sum()
        fits = len(numbers) * log.horizon <= _MOST_VALUES
        return cls(log, states) if fits and singles <= _MOST_SINGLES * len(log) else None

    def logging_policy(self) -> np.ndarray:
        """Return the share of its state's steps that each pair has."""
        visits = np.bincount(self.state_of_pair, self.times_taken)
        return self.times_taken / visits[self.state_of_pair]

    def policy_of(self, choices: Choices) -> np.ndarray:
        """Return the probability of each pair in its state. The rest was never logged."""
        repeated = np.repeat(self.states, choices.weights.shape[1])
        chosen = np.column_stack([repeated, choices.discrete.reshape(len(repeated), -1)])
        _, numbers = np.unique(np.concatenate([self._keys, chosen]), axis=0, return_inverse=True)
        of_pairs, of_choices = np.split(numbers.ravel(), [len(self._keys)])
        weights = np.bincount(of_choices, choices.weights.ravel(), numbers.max() + 1)
        return weights[of_pairs] / np.bincount(self.states)[self.state_of_pair]


def fit_table(table: StateActionTable, choices: Choices) -> QFit:
    """Value the policy by dynamic programming, in the process that the log's frequencies describe.

    Where it would do what the log never did, it is taken to do as the log did.
    """
    log = table.log
    pairs = table.pairs
    pair_count = len(table.times_taken)
    state_of_pair = table.state_of_pair
    end = table.state_count  # One more state, in which nothing more happens.

    def by_state(values: np.ndarray) -> np.ndarray:
        return np.bincount(state_of_pair, values, end + 1)

    policy = table.policy_of(choices)
    unseen = (1 - by_state(policy)).clip(0)
    unseen[end] = 0
    policy_in_cover = policy + unseen[state_of_pair] * table.logging_policy()
    rewards = np.bincount(pairs, log.rewards) / table.times_taken

    # An edge is a pair and a state that has followed it.
    is_known = log.following != UNKNOWN
    reached = np.where(log.following == TERMINAL, end, table.states[log.following.clip(0)])
    codes, edges, edge_counts = np.unique(
        (pairs * (end + 1) + reached)[is_known], return_inverse=True, return_counts=True
    )
    sources, destinations = np.divmod(codes, end + 1)
    # A step that is cut off went on, as the others did that went on.
    goes_on = destinations != end
    gone_on = np.bincount(sources, edge_counts * goes_on, pair_count).clip(1)
    cut_off = np.bincount(pairs, log.is_cut_off, pair_count)
    edge_counts = edge_counts * (1 + goes_on * (cut_off / gone_on)[sources])
    times_followed = np.bincount(sources, edge_counts, pair_count).clip(1)
    chances = edge_counts / times_followed[sources]

    def expected_after(values: np.ndarray) -> np.ndarray:
        return np.bincount(sources, chances * values[destinations], pair_count)

    # Backward: `values[t]` is each state's value at step t.
    values = np.zeros((log.horizon + 1, end + 1))
    steps_at = _steps_by_time(log)
    q = np.zeros(len(log))
    for time in reversed(range(log.horizon)):
        pair_values = rewards + expected_after(values[time + 1])
        values[time] = by_state(policy_in_cover * pair_values)
        q[steps_at[time]] = pair_values[pairs[steps_at[time]]]
    v = values[log.times.clip(max=log.horizon), table.states[: len(log)]]

    # Forward: where the policy is at each step, and so how much each logged step counts.
    occupancy = np.bincount(table.states[log.starts], minlength=end + 1) / len(log.starts)
    first_occupancy = occupancy
    visits = np.zeros(pair_count)
    edge_effects = np.zeros(len(sources))
    unseen_decisions = 0.0
    for time in range(log.horizon):
        unseen_decisions += occupancy @ unseen
        taken = occupancy[state_of_pair] * policy_in_cover
        visits += taken
        surprises = values[time + 1, destinations] - expected_after(values[time + 1])[sources]
        edge_effects += (taken / times_followed)[sources] * surprises
        occupancy = np.bincount(destinations, taken[sources] * chances, end + 1).astype(float)

    def share_that_leaves(staying: np.ndarray) -> float:
        """Return the share of episodes that ever take an action other than by these chances."""
        inside = first_occupancy
        left = 0.0
        for _ in range(log.horizon):
            taken = inside[state_of_pair] * staying
            left += inside[:end].sum() - taken.sum()
            inside = np.bincount(destinations, taken[sources] * chances, end + 1).astype(float)
        return max(float(left), 0.0)

    is_well_known = by_state(table.times_taken)[state_of_pair] >= _WELL_KNOWN

    weights = (visits / table.times_taken)[pairs]
    effects = weights * (log.rewards - rewards[pairs])
    effects[is_known] += edge_effects[edges]
    first_values = v[log.starts]
    value = float(first_values.mean())
    return QFit(
        value=value,
        influences=log.sum_by_episode(effects) + (first_values - value) / len(first_values),
        q=q,
        v=v,
        outlasting=float(occupancy[:end].sum()),
        unseen_share=float(unseen_decisions / visits.sum()),
        unseen_episodes=share_that_leaves(policy),
        shunned_episodes=share_that_leaves(np.where(is_well_known, policy, policy_in_cover)),
    )


def _steps_by_time(log: Log) -> list[np.ndarray]:
    counts = np.bincount(log.times, minlength=log.horizon)
    return np.split(np.argsort(log.times, kind="stable"), counts.cumsum())
