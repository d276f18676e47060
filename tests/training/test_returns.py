from types import SimpleNamespace

import numpy as np
import pytest
import torch

from maskrl.learn.advantages import ReturnScale, generalized_advantages
from maskrl.learn.optimizer import Adam
from tests.toys import Pick, trainer


class Rows(SimpleNamespace):
    def __len__(self):
        return len(self.slots)


def test_gae_by_hand_with_two_seats_interleaved():
    # Seat 0: a step, termination, then a step cut by the rollout (final value 8).
    # Seat 1: a step, then truncation (final value 4).
    rollout = Rows(
        slots=np.array([0, 1, 0, 1, 0]),
        ended=np.array([False, False, True, True, False]),
        bootstrap_rows=np.array([3, 4]),
    )
    rewards, values = np.array([1.0, 0, 2, 1, 0]), np.array([1, 2, 4, 2, 3], np.float32)
    # Deltas at gamma 0.5: 1 + 2 - 1, 0 + 1 - 2, 2 - 4, 1 + 2 - 2, 0 + 4 - 3.
    expected = [2 + 0.25 * -2, -1 + 0.25 * 1, -2, 1, 1]
    got = generalized_advantages(rollout, rewards, values, np.array([4, 8]), gamma=0.5, lam=0.5)
    assert got.tolist() == expected


def test_the_return_scale_carries_episodes_across_rollouts():
    scale = ReturnScale()
    assert scale.value == 1
    for ended in ([False, False], [True, False]):
        rollout = Rows(slots=np.zeros(2, int), rewards=np.full(2, 2.0), ended=np.array(ended))
        scale.update(rollout, gamma=0.5)
    assert scale.value == pytest.approx(np.sqrt(np.mean(np.square([2, 3, 3.5, 2]))))


def test_observation_statistics_equal_those_of_all_the_data():
    normalizer = trainer(Pick).policy._model.normalizer
    data = np.random.default_rng(0).normal(1000, 3, (100, 6)).astype(np.float32)
    for part in np.split(data, [1, 30]):
        normalizer.update(part)
    exact = data.astype(float)
    np.testing.assert_allclose(
        normalizer.apply(data), (exact - exact.mean(0)) / exact.std(0), atol=1e-4
    )


@pytest.mark.parametrize("fast", [True, False])
def test_clipping_and_adam_equal_pytorchs(fast):
    network = trainer(Pick).policy._model.network
    ours, theirs = Adam(network, fast), torch.nn.Parameter(network.weights.clone())
    optimizer = torch.optim.Adam([theirs], lr=0.01, eps=1e-5)
    generator = torch.Generator().manual_seed(0)
    for size in (10, 1e-3, 1, 1e-6):
        theirs.grad = size * torch.randn(len(theirs), generator=generator)
        network.gradients.copy_(theirs.grad)
        norm = torch.nn.utils.clip_grad_norm_([theirs], 0.5).item()
        optimizer.step()
        assert ours.step(0.01, 0.5) == pytest.approx(norm, rel=1e-5)
        torch.testing.assert_close(network.weights, theirs.data)
        assert not network.gradients.any()
