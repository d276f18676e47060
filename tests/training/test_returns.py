from types import SimpleNamespace

import numpy as np
import pytest

from maskrl.buffers.rollout import Rollout, Values
from maskrl.training.returns import (
    RewardNormalizer,
    RewardOutliers,
    generalized_advantages,
    pull_in_rewards,
)


class Rows(SimpleNamespace):
    durations = None
    discounts = Rollout.discounts

    def __len__(self):
        return len(self.slots)


def test_gae_by_hand_with_two_slots_interleaved():
    # Slot 0: a step, termination, then a step cut by the rollout (final value 8).
    # Slot 1: a step, then truncation (final value 4).
    rollout = Rows(
        slots=np.array([0, 1, 0, 1, 0]),
        dones=np.array([False, False, True, True, False]),
        bootstrap_rows=np.array([3, 4]),
    )
    rewards, values = np.array([1.0, 0, 2, 1, 0]), np.array([1, 2, 4, 2, 3], np.float32)
    # Deltas at gamma 0.5: 1 + 2 - 1, 0 + 1 - 2, 2 - 4, 1 + 2 - 2, 0 + 4 - 3.
    expected = [2 + 0.25 * -2, -1 + 0.25 * 1, -2, 1, 1]
    got = generalized_advantages(
        rollout, rewards, Values(values, np.array([4, 8])), gamma=0.5, gae_lambda=0.5
    )
    assert got.tolist() == expected


def test_the_return_scale_carries_episodes_across_rollouts():
    normalizer = RewardNormalizer()
    assert normalizer.scale == 1
    for dones in ([False, False], [True, False]):
        rollout = Rows(slots=np.zeros(2, int), rewards=np.full(2, 2.0), dones=np.array(dones))
        normalizer.update(rollout, gamma=0.5)
    assert normalizer.scale == pytest.approx(np.sqrt(np.mean(np.square([2, 3, 3.5, 2]))))


def episodes(rewards, length):
    """One slot's rollout of whole episodes."""
    rows = np.arange(len(rewards))
    return Rows(
        slots=np.zeros(len(rows), np.int64),
        rewards=np.array(rewards, float),
        dones=rows % length == length - 1,
        bootstrap_rows=np.zeros(0, np.int64),
    )


OUTLIERS = RewardOutliers(weight=1000, share=0.05, rows=1)


def test_an_outlier_is_cut_to_the_weight_of_all_other_rewards():
    # Without it, the discounted sums are 2, 3 and 0, 4. With 21 from before, their squares make 50.
    # It is in two sums, so it weighs 1 + 0.5^2 times its square.
    rollout = episodes([2, 2, -1e6, 4], length=2)
    pulled_in = pull_in_rewards(rollout, 0.5, 21, OUTLIERS)
    assert pulled_in.tolist() == pytest.approx([2, 2, -np.sqrt(50 / 1.25), 4])
    assert rollout.rewards[2] == -1e6


@pytest.mark.parametrize("cost", [0, -0.01])
@pytest.mark.parametrize("goals", [1, 8])
def test_a_rare_goal_beside_small_step_costs_is_no_outlier(cost, goals):
    rollout = episodes(np.full(2048, cost), length=256)
    rollout.rewards[np.flatnonzero(rollout.dones)[:goals]] = 100
    assert pull_in_rewards(rollout, 0.99, 0, OUTLIERS) is rollout.rewards


def test_a_catastrophe_that_keeps_coming_counts_in_full():
    normalizer = RewardNormalizer()
    counted = []
    for _ in range(12):
        rollout = episodes([-1e4, *[1] * 999], length=1)
        rollout.rewards = pull_in_rewards(rollout, 0.99, normalizer.squares, OUTLIERS)
        normalizer.update(rollout, 0.99)
        counted.append(rollout.rewards[0])
    # The others' squares sum to 999 (2^n - 1) by the n-th time, and pass 1e8 / 1000 at the 7th.
    assert counted[:6] == pytest.approx([-np.sqrt(999 * (2**n - 1)) for n in range(1, 7)])
    assert counted[6:] == [-1e4] * 6


@pytest.mark.parametrize(("first", "forgotten"), [(-1e6, -1e6), (-100, None)])
def test_a_lone_first_reward_is_judged_by_the_next_ones(first, forgotten):
    normalizer = RewardNormalizer()
    verdicts = []
    for rewards in ([0, first], [0, 0], [0, 1]):
        rollout = episodes(rewards, length=1)
        verdicts.append(normalizer.forget_lone_outlier(rollout, 0.99))
        normalizer.update(rollout, 0.99)
    assert verdicts == [None, None, forgotten]
    assert normalizer.squares == pytest.approx(1 if forgotten else 1 + first**2)
