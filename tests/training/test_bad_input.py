"""Training stops at the cause of a NaN, says where it is, and keeps what was sound."""

import json
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import maskrl
from tests.toys import Fixed, Pick, box, same_weights, trainer, weights

both_paths = pytest.mark.parametrize("fast", [True, False], ids=["fast", "reference"])


def spoiling(key, value, step=417, index=3, **config):
    """Environments of which copy 2 returns `value` under `key` at one step."""

    def spoil(env, obs, reward):
        if env.steps == step and key == "reward":
            return obs, value
        if env.steps == step:
            obs[key] = obs[key].astype(float)
            obs[key][index] = value
        return obs, reward

    return lambda index: Pick(spoil=spoil if index == 2 else None, **config)


@pytest.mark.parametrize(
    ("key", "value", "error", "words"),
    [
        ("reward", math.nan, maskrl.NonFiniteError, "the reward is NaN"),
        ("reward", -math.inf, maskrl.NonFiniteError, "the reward is -inf"),
        ("reward", None, maskrl.EnvError, "the reward is None"),
        ("x", math.nan, maskrl.NonFiniteError, r'obs\["x"\]\[3\] is NaN'),
        ("x", math.inf, maskrl.NonFiniteError, r'obs\["x"\]\[3\] is inf'),
        ("action_mask", math.nan, maskrl.MaskError, r'obs\["action_mask"\] holds nan at index 3'),
        ("action_mask", 0.5, maskrl.MaskError, "holds 0.5 at index 3"),
        ("action_mask", 2, maskrl.MaskError, "holds 2 at index 3"),
        ("action_mask", -1, maskrl.MaskError, "holds -1 at index 3"),
    ],
)
def test_a_bad_value_far_into_a_run_is_named_and_nothing_is_lost(
    key, value, error, words, tmp_path
):
    ppo = trainer(spoiling(key, value), num_envs=4, out=tmp_path)
    with pytest.raises(error, match=f"environment 2, step 417 .step 2 of .*seed.*{words}"):
        ppo.learn(10_000)
    clean = trainer(Pick, num_envs=4).learn(416 * 4).policy
    assert same_weights(ppo.policy, clean) and same_weights(maskrl.load(tmp_path), clean)
    assert ppo.learn(64).steps == 432 * 4


@pytest.mark.parametrize("step", [10, 16], ids=["truncated", "end of rollout"])
def test_an_observation_that_is_only_bootstrapped_from_is_checked(step):
    with pytest.raises(maskrl.NonFiniteError, match=f"environment 2, step {step} "):
        trainer(spoiling("x", math.nan, step, truncate=True)).learn(1)


def emptying(env, obs, reward):
    if env.t == 2:
        obs["action_mask"][:] = 0
        env.mask[:] = np.arange(6) == 0 if env.n == 6 else 1
    return obs, reward


def test_an_empty_mask_on_a_live_turn_stops_before_any_action_is_sent():
    env = Pick(spoil=emptying)
    with pytest.raises(maskrl.EmptyMaskError, match=r"(?s)environment 0, step 2 .*on_empty_mask"):
        trainer(env).learn(100)
    assert env.steps == 2


def test_a_fallback_action_is_taken_and_counted():
    ppo = trainer(Pick(spoil=emptying), on_empty_mask=0, rollout_steps=50).learn(1)
    assert ppo.metrics["empty_masks"] == 10
    assert len(maskrl.evaluate(ppo.policy, Pick(spoil=emptying), episodes=3).returns) == 3


@pytest.mark.parametrize(("setting", "seen"), [("allow_all", {0, 1, 2}), ([0, 2], {2})])
def test_only_the_empty_part_is_filled(setting, seen):
    env = Fixed(box(1), spaces.MultiDiscrete([2, 3]), {"action_mask": ([0, 1], [0, 0, 0])})
    with pytest.raises(maskrl.EmptyMaskError, match=r"no value of action\[1\]"):
        trainer(env).learn(1)
    trainer(env, on_empty_mask=setting).learn(64)
    assert {tuple(action) for action in env.actions} == {(1, x) for x in seen}


class Root(nn.Module):
    """Its gradient is NaN, and once `armed` its output too."""

    armed = False

    def forward(self, x):
        return torch.sqrt(x * 0 - float(self.armed))


@both_paths
def test_a_nan_gradient_names_the_layer_and_leaves_the_weights(fast):
    encoder = nn.Sequential(nn.Linear(6, 4), Root(), nn.Linear(4, 4))
    ppo = trainer(Pick, encoder=encoder, share_encoder=True, fast=fast)
    before = weights(ppo.policy)
    with pytest.raises(maskrl.NonFiniteError, match=r"update 1.*gradient of actor\.encoder\.0\."):
        ppo.learn(1)
    assert same_weights(ppo.policy, before)


@both_paths
def test_a_nan_output_names_the_layer(fast, monkeypatch):
    ppo = trainer(Pick, encoder=nn.Sequential(nn.Linear(6, 4), Root()), fast=fast)
    monkeypatch.setattr(Root, "armed", True)
    with pytest.raises(maskrl.NonFiniteError, match=r"step 0.*layer actor\.encoder\.1 \(Root\)"):
        ppo.learn(1)


@both_paths
@pytest.mark.parametrize("epochs", [1, 4])
def test_divergence_leaves_the_weights_and_checkpoint_sound(fast, epochs, tmp_path):
    settings = {"activation": "relu", "fast": fast, "epochs": epochs}
    sound = trainer(Pick(), out=tmp_path, **settings).learn(1).policy
    ppo = maskrl.PPO.resume(tmp_path, Pick(), lr=1e30, progress=False)
    with pytest.raises(maskrl.NonFiniteError, match="lower lr"):
        ppo.learn(1000)
    assert same_weights(ppo.policy, sound) and same_weights(maskrl.load(tmp_path), sound)


@both_paths
@pytest.mark.parametrize("reward", [0.0, 1.0, 1e30])
@pytest.mark.parametrize("sizes", [(1, 1), (5, 1), (33, 32)])
def test_degenerate_batches_log_only_finite_numbers(fast, reward, sizes, tmp_path):
    class Endless(Fixed):
        def step(self, action):
            assert action == 57
            return np.zeros(1), reward, False, False, self.info

    env = Endless(box(1), spaces.Discrete(100), {"action_mask": np.arange(100) == 57})
    trainer(env, rollout_steps=sizes[0], minibatch_size=sizes[1], fast=fast, out=tmp_path).learn(40)
    for line in (tmp_path / "metrics.jsonl").read_text().splitlines():
        row = json.loads(line, parse_constant=pytest.fail)
        assert "return" not in row and row["forced_share"] == 1 and row["legal_share"] == 0.01


def test_a_custom_metric_without_a_value_is_left_out():
    ppo = trainer(Pick, callbacks=lambda episode: {"a": None, "b": math.nan, "c": np.True_})
    with pytest.warns(UserWarning, match="'b' was nan"):
        metrics = ppo.learn(1).metrics
    assert {k: v for k, v in metrics.items() if k.startswith("custom/")} == {"custom/c": 1}


def test_an_environments_own_exception_keeps_its_type_and_gains_a_place():
    def divide(env, obs, reward):
        return obs, 1 / (7 - env.steps)

    with pytest.raises(ZeroDivisionError) as caught:
        trainer(Pick(spoil=divide)).learn(100)
    assert "environment 0, step 6" in caught.value.__notes__[0]


def test_an_error_in_a_mask_function_gets_its_place():
    def mask(obs, info):
        calls.append(obs)
        return [1, 1 // (len(calls) < 9)]

    calls = []
    with pytest.raises(ZeroDivisionError) as caught:
        maskrl.PPO("CartPole-v1", mask=mask, num_envs=1, progress=False).learn(1)
    assert "raised by the mask function in environment 0, step" in caught.value.__notes__[0]


def test_an_argument_of_another_trainer_is_not_suggested_in_its_own_place():
    with pytest.raises(maskrl.SettingsError, match="workers does not apply here"):
        maskrl.MARWIL({}, workers=2)
