from types import SimpleNamespace

import numpy as np
import pytest

from maskrl.buffers.rollout import Values
from maskrl.training.returns import RewardNormalizer, generalized_advantages


class Rows(SimpleNamespace):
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
