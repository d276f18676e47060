import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import maskrl
from tests.toys import Fixed, Pick, box, observations, same_weights, trainer


class Gram(nn.Module):
    def forward(self, x):
        return x @ x.T


class Net(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Tanh()
        )

    def forward(self, obs):
        assert list(obs) == ["x"]
        return self.body(obs["x"])


@pytest.mark.parametrize("share", [False, True])
def test_a_custom_encoder_learns_and_loads(share, tmp_path):
    module = Net()
    before = module.body[0].weight.clone()
    ppo = trainer(Pick, encoder=module, share_encoder=share, hidden=None, lr=0.01, out=tmp_path)
    ppo.learn(3000)
    assert torch.equal(module.body[0].weight, before)
    assert sum(isinstance(x, Net) for x in ppo.policy._model.network.modules()) == 2 - share
    loaded = maskrl.load(tmp_path, encoder=Net)
    assert maskrl.evaluate(loaded, Pick, episodes=20).mean_return == 5
    batch, _ = observations(Pick(), 5)
    np.testing.assert_array_equal(loaded.probs(batch), ppo.policy.probs(batch))


def test_loading_asks_for_the_encoder_and_refuses_another(tmp_path):
    trainer(Pick, encoder=Net).policy.save(tmp_path)
    with pytest.raises(maskrl.CheckpointError, match=r"custom encoder \(Net\).*encoder="):
        maskrl.load(tmp_path)
    with pytest.raises(maskrl.CheckpointError, match=r"\(16,\) in the checkpoint and \(8,\)"):
        maskrl.load(tmp_path, encoder=Net(8))


def test_dropout_and_batch_norm_do_not_move_the_ratio():
    assert trainer(Pick, encoder=Net, lr=0).learn(600).metrics["kl"] < 1e-9


def test_a_factory_gives_the_same_run_from_the_same_seed():
    assert same_weights(*(trainer(Pick, encoder=Net).learn(256).policy for _ in range(2)))


def test_the_encoder_gets_tensors_shaped_like_the_observation():
    seen = []

    class Probe(nn.Module):
        def __init__(self, space):
            super().__init__()
            assert list(space) == ["image", "pair", "tokens"]

        def forward(self, obs):
            seen.append(obs)
            return obs["pair"][1].flatten(1)

    space = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(3, start=5), box(2, 2)]),
        tokens=spaces.Box(0, 99, (3,), np.int64),
        action_mask=spaces.Box(1, 1, (4,), np.int8),
    )
    policy = trainer(Fixed(space, spaces.Discrete(4)), encoder=Probe).learn(32).policy
    policy.act(obs := space.sample())
    np.testing.assert_allclose(seen[-1]["image"][0], obs["image"] / 255, atol=1e-6)
    assert seen[-1]["pair"][0].dtype == torch.int64
    assert seen[-1]["pair"][0].tolist() == [obs["pair"][0]]
    assert seen[-1]["pair"][1].shape == (1, 2, 2)
    assert seen[-1]["tokens"].tolist() == [obs["tokens"].tolist()]


def test_a_plain_module_may_take_the_only_feature_key_bare(tmp_path):
    def make():
        return nn.Sequential(nn.LazyLinear(8), nn.ReLU(inplace=True))

    policy = trainer(Pick, encoder=make, out=tmp_path).learn(256).policy
    assert same_weights(maskrl.load(tmp_path, encoder=make), policy)


@pytest.mark.parametrize("fast", [True, False])
def test_frozen_layers_stay_as_they_are_while_the_others_move(fast):
    module = nn.Sequential(nn.Linear(6, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 8))
    policy = trainer(Pick, encoder=module, hidden=None, fast=fast).learn(256).policy
    for trunk in (policy._model.network.actor, policy._model.network.critic):
        frozen, _, free = trunk.encoder.module
        assert torch.equal(frozen.weight, module[0].weight)
        assert torch.equal(frozen.bias, module[0].bias)
        assert not torch.equal(free.weight, module[2].weight)


@pytest.mark.parametrize(
    ("encoder", "words"),
    [
        (nn.Linear(7, 3), r"float32 of shape \(3, 6\)"),
        (nn.Flatten(0), r"shape \(batch, d\)"),
        (nn.Sequential(nn.Linear(6, 4), Gram()), "the same d for every batch"),
        (lambda: 3, "torch.nn.Module"),
        (lambda a, b, c: Net(), "takes nothing"),
    ],
)
def test_an_unfit_encoder_is_refused_at_construction(encoder, words):
    with pytest.raises(maskrl.SettingsError, match=words):
        trainer(lambda: Pick("info"), encoder=encoder)


@pytest.mark.parametrize("shape", [(12, 10, 3), (3, 12, 10), (10, 10), (40, 44, 1), (2, 9, 9, 3)])
def test_images_in_any_layout_are_learnt_from(shape):
    class Lamp(Fixed):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.lit = int(self.np_random.integers(2))
            return np.full(shape, 255 * self.lit, np.uint8), {}

        def step(self, action):
            return np.zeros(shape, np.uint8), float(action == self.lit), True, False, {}

    def make():
        return Lamp(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))

    policy = trainer(make, num_envs=8, lr=3e-4).learn(768).policy
    assert any(isinstance(x, nn.Conv2d) for x in policy._model.network.modules())
    assert maskrl.evaluate(policy, make, episodes=10).mean_return == 1
