import copy
import gc
import math
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common import envs as sb3_envs

import maskrl
from benchmarks.taxi import exact_return, taxi_id
from tests import random_spaces as rs
from tests.toys import Fixed, Pick, box, same_weights, trainer, weights


class Log(maskrl.Callback):
    def __init__(self):
        self.rows = []

    def on_update(self, trainer, metrics):
        self.rows.append(metrics)

    def column(self, name):
        return [row.get(name) for row in self.rows]


def test_taxi_is_learnt_with_default_settings():
    """Random legal play gets about -190. The full-length figure is `benchmarks.learning`'s."""
    assert exact_return(maskrl.PPO(taxi_id(), seed=0, progress=False).learn(300_000).policy) > 0


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Discrete", {"dim": 20, "n_invalid_actions": 10}),
        ("MultiDiscrete", {"dims": [2, 3], "n_invalid_actions": 1}),
        ("MultiBinary", {"dims": 3, "n_invalid_actions": 1}),
    ],
)
def test_sb3_contribs_tasks_are_learnt(name, config):
    env = getattr(sb3_envs, f"InvalidActionEnv{name}")
    policy = maskrl.PPO(env, env_config=config, seed=0, progress=False).learn(16_000).policy
    assert maskrl.evaluate(policy, env, env_config=config, episodes=10).mean_return > 90


@pytest.mark.parametrize("fast", [True, False])
def test_a_hybrid_action_is_learnt_under_its_mask(fast):
    class Aim(Fixed):
        def step(self, action):
            assert action["gun"] != 0
            reward = (action["gun"] == 2) - abs(action["angle"][0] - 7) / 5
            return np.zeros(1), reward, True, False, self.info

    space = spaces.Dict(gun=spaces.Discrete(3), angle=box(1, low=0, high=10))
    info = {"action_mask": {"gun": [0, 1, 1]}}
    ppo = trainer(lambda: Aim(box(1), space, info), lr=0.005, fast=fast).learn(6000)
    action = ppo.policy.act(np.zeros(1), info)
    assert action["gun"] == 2 and action["angle"][0] == pytest.approx(7, abs=0.5)


@pytest.mark.parametrize(("truncate", "value"), [(True, 5), (False, 1)])
def test_truncation_bootstraps_and_termination_does_not(truncate, value):
    class OneStep(Fixed):
        def step(self, action):
            return self.observation_space.sample(), 1.0, not truncate, truncate, {}

    ppo = trainer(lambda: OneStep(box(1), spaces.Discrete(2)), gamma=0.8, lr=0.01).learn(10_000)
    assert ppo.policy.value(np.zeros((1, 1)))[0] == pytest.approx(value, rel=0.05)


@pytest.mark.parametrize("seed", range(12))
def test_the_ratio_is_one_before_any_step_for_every_kind_of_action(seed):
    rng = np.random.default_rng(seed)
    space = spaces.Tuple([rs.nest(rng, rs.action_leaf), spaces.Discrete(3)])
    mask = rs.random_mask(rng, space, 0.5)
    env, log = Fixed(rs.nest(rng, rs.observation_leaf), space, {"action_mask": mask}), Log()
    trainer(env, epochs=1, lr=0.01, fast=seed % 3 > 0, callbacks=log).learn(80)
    assert max(log.column("kl")) < 1e-6 and set(log.column("minibatches")) == {1}
    assert all(rs.is_legal(space, mask, action) for action in env.actions)


def test_the_same_seed_gives_the_same_run_however_it_is_split():
    torch.set_num_threads(2)
    before = torch.get_rng_state(), torch.get_num_threads()
    whole = trainer(Pick).learn(768).policy
    assert same_weights(whole, trainer(Pick).learn(1).learn(300).policy)
    assert not same_weights(whole, trainer(Pick, seed=1).learn(768).policy)
    unseeded = trainer(Pick, seed=None).learn(1)
    assert same_weights(unseeded.policy, trainer(Pick, seed=unseeded.seed).learn(1).policy)
    assert torch.equal(torch.get_rng_state(), before[0]) and torch.get_num_threads() == before[1]


def test_whole_runs_agree_on_both_paths():
    fast, reference = (weights(trainer(Pick, fast=x).learn(768).policy) for x in (True, False))
    for name in fast:
        np.testing.assert_allclose(fast[name], reference[name], atol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_learns_and_its_policy_loads_on_a_cpu(tmp_path):
    trainer(Pick, device="cuda", lr=0.01, out=tmp_path).learn(3000)
    assert maskrl.evaluate(maskrl.load(tmp_path), Pick, episodes=20).mean_return == 5


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0, 0, 0, 0, 0, 0]),
        ({"total_steps": 64}, [0, 0.25, 0.5, 0.75, 1, 1]),
        ({"total_steps": 48, "schedule": "cosine"}, [0, 0.25, 0.75, 1, 1, 1]),
    ],
)
def test_schedules_follow_total_steps_across_calls(settings, shares):
    log = Log()
    ppo = trainer(
        Pick(), lr=0.01, entropy_coef=0.1, final_entropy_coef=0, callbacks=log, **settings
    )
    ppo.learn(32).learn(64)
    assert log.column("lr") == pytest.approx([0.01 - 0.009 * x for x in shares])
    assert log.column("entropy_coef") == pytest.approx([0.1 - 0.1 * x for x in shares])


def test_target_kl_ends_an_update_early():
    counts = [
        trainer(Pick, lr=0.05, target_kl=x).learn(1).metrics["minibatches"] for x in (None, 1e-3)
    ]
    assert counts[0] == 64 and 1 <= counts[1] < 5


def test_a_callback_can_stop_training():
    class Stop(maskrl.Callback):
        def on_update(self, trainer, metrics):
            return metrics["updates"] == 2

    assert trainer(Pick(), callbacks=[Stop]).learn(10_000).steps == 32


@pytest.mark.parametrize(
    ("metric", "mode"), [("return", "max"), ("misses", "min"), ("misses", "max")]
)
def test_the_best_policy_is_kept_by_return_or_by_a_metric(metric, mode, tmp_path):
    def misses(episode):
        return {"misses": episode.env.t - episode.total_reward}

    class Snapshots(Log):
        def on_update(self, trainer, metrics):
            if "eval/return" in metrics:
                self.rows.append({**metrics, "policy": copy.deepcopy(trainer.policy)})

    log = Snapshots()
    settings = {"eval_env": Pick, "eval_every": 512, "best_metric": metric, "best_mode": mode}
    ppo = trainer(Pick, lr=2e-5, epochs=4, out=tmp_path, callbacks=[misses, log], **settings).learn(
        2300
    )
    assert log.column("steps") == [512, 1024, 1536, 2048, 2304]
    scores = log.column("eval/return" if metric == "return" else "eval/custom/misses")
    assert len(set(scores)) > 1
    top = {"max": max, "min": min}[mode](scores)
    best = [row["policy"] for row, x in zip(log.rows, scores, strict=True) if x == top][-1]
    resumed = maskrl.PPO.resume(tmp_path, Pick, eval_env=Pick, callbacks=misses)
    for policy in (ppo.best_policy, maskrl.load(tmp_path / "best"), resumed.best_policy):
        assert same_weights(policy, best)
    assert same_weights(ppo.policy, trainer(Pick, lr=2e-5, epochs=4).learn(2300).policy)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"entropy_coeff": 0.1}, "Did you mean 'entropy_coef'"),
        ({"learning_rate": 0.1}, "Did you mean 'lr'"),
        ({"calbacks": []}, "Did you mean 'callbacks'"),
        ({"gamma": 1.5}, "gamma is 1.5.*at most 1"),
        ({"lr": math.nan}, "lr is nan"),
        ({"epochs": 0}, "at least 1"),
        ({"epochs": True}, "whole number"),
        ({"hidden": 64}, "list of layer sizes"),
        ({"activation": "sine"}, "one of 'tanh'"),
        ({"normalize_obs": "no"}, "True or False"),
        ({"on_empty_mask": "allow"}, '"allow_all"'),
        ({"on_empty_mask": 6}, r"from Discrete\(6\)"),
        ({"device": "abacus"}, "cannot be used here"),
        ({"seed": -1}, "seed is -1"),
        ({"callbacks": lambda a, b: {}}, r"must take \(episode\)"),
        ({"best_metric": "late"}, "eval_env"),
        ({"callbacks": [3]}, "maskrl.Callback"),
        ({"eval_env": Pick, "best_metric": "late"}, "needs a callback"),
        ({"eval_env": lambda: Pick("info")}, "eval_env: .*observation space"),
        ({"mask": lambda env: env.mask}, r"takes \(obs, info\)"),
        ({"eval_env": lambda: Pick(n=4)}, r"eval_env: .*\(6,\).*\(4,\)"),
    ],
)
def test_a_bad_setting_is_refused_at_construction(settings, words):
    with pytest.raises(maskrl.MaskRLError, match=words):
        trainer(Pick, **settings)


def test_the_training_instance_cannot_be_the_eval_env():
    with pytest.raises(maskrl.SettingsError, match="another instance"):
        trainer(env := Pick(), eval_env=env)


def test_memory_stays_flat_over_a_run_ten_times_as_long(tmp_path):
    ppo = trainer("CartPole-v1", out=tmp_path, num_envs=4).learn(640)
    tracemalloc.start()
    try:
        used = []
        for steps in (1280, 12_800):
            ppo.learn(steps)
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 50_000


def test_a_new_small_mlp_gets_more_passes_and_keeps_them_on_resuming(tmp_path):
    def steps_of(ppo):
        return ppo.learn(1).metrics["minibatches"] / 8  # 2,048 decisions in minibatches of 256.

    new = partial(maskrl.PPO, "CartPole-v1", progress=False)
    assert steps_of(new(out=tmp_path)) == steps_of(new(fast=False)) == 8
    assert steps_of(maskrl.PPO.resume(tmp_path, progress=False)) == 8
    assert steps_of(new(epochs=3)) == 3
    assert steps_of(new(memory="lstm", memory_steps=1)) == steps_of(new(hidden=(768, 768))) == 4
    assert steps_of(new(activation="gelu")) == steps_of(new(init=tmp_path, warmup_steps=0)) == 4
