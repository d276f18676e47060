import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import maskrl
from maskrl.training.optimizer import Adam
from tests.toys import Pick, trainer


@pytest.mark.parametrize("fused", [True, False])
def test_clipping_and_adam_equal_pytorchs(fused):
    network = trainer(Pick).policy._model.network
    ours, theirs = Adam(network, fused), torch.nn.Parameter(network.weights.clone())
    optimizer = torch.optim.Adam([theirs], lr=0.01, eps=1e-5)
    generator = torch.Generator().manual_seed(0)
    for size in (10, 1e-3, 1, 1e-6):
        theirs.grad = size * torch.randn(len(theirs), generator=generator)
        network.gradients.copy_(theirs.grad)
        norm = torch.nn.utils.clip_grad_norm_([theirs], 0.5).item()
        optimizer.step()
        assert ours.step(None, 0.01, 0.5) == pytest.approx(norm, rel=1e-5)
        torch.testing.assert_close(network.weights, theirs.data)
        assert not network.gradients.any()


class FewWords(gym.Env):
    """Of 9,000 words, only 10 to 14 are ever legal."""

    observation_space, action_space = spaces.Discrete(2), spaces.MultiDiscrete([9000] * 4)

    def reset(self, *, seed=None, options=None):
        return 0, {"legal": [range(10 + position, 15) for position in range(4)]}

    def step(self, action):
        return 0, float(action[0] == 12), True, False, {}


def few_words(**settings):
    settings = {"decoder_size": 8, "hidden": (8,), "seed": 0, "rollout_steps": 4} | settings
    return trainer(FewWords, mask="list:info.legal", **settings)


@pytest.mark.parametrize("autoregressive", [True, False])
def test_large_tables_move_alike_on_both_engines_and_only_in_rows_that_were_read(autoregressive):
    runs = [few_words(autoregressive=autoregressive, fast=fast) for fast in (True, False)]
    networks = [run.policy._model.network for run in runs]
    before = [table.weight.clone() for table in networks[0].tables()]
    assert len(before) == (2 if autoregressive else 1)
    for run in runs:
        run.learn(1).learn(1)
    torch.testing.assert_close(*(network.weights for network in networks), rtol=0, atol=1e-4)
    for table, old in zip(networks[0].tables(), before, strict=True):
        moved = (table.weight != old).any(1).nonzero().ravel() % 9000
        assert set(moved.tolist()) == set(range(10, 15))


def test_a_row_that_is_not_read_keeps_still_although_it_has_momentum():
    run = few_words(autoregressive=True).learn(1)
    (_, last_layer), *_ = [run.policy._model.network.tables()]
    before = last_layer.weight.clone()
    run.foreach_env(lambda env: setattr(env, "reset", lambda **_: (0, {"legal": [[1, 2]] * 4})))
    run.learn(1)
    between = last_layer.weight.clone()
    run.learn(1)
    assert not torch.equal(between[1:3], before[1:3])
    assert torch.equal(last_layer.weight[10:15], between[10:15])


@pytest.mark.parametrize("fast", [True, False])
def test_a_failed_update_leaves_large_tables_as_they_were(fast, monkeypatch):
    run = few_words(autoregressive=True, fast=fast).learn(1)
    (learner,) = run._learners.by_name.values()
    before = run.policy._model.state_dict() | learner.optimizer.state_dict()

    def fail(*_):
        raise maskrl.NonFiniteError("after the last step")

    monkeypatch.setattr(learner, "extra_metrics", fail)
    with pytest.raises(maskrl.NonFiniteError):
        run.learn(1)
    np.testing.assert_equal(run.policy._model.state_dict() | learner.optimizer.state_dict(), before)
