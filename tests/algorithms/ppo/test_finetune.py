import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

import maskrl
from maskrl.policy.checkpoint import strip_prefix
from tests.team_toys import Picks
from tests.toys import (
    Fixed,
    Pick,
    box,
    learner_state,
    observations,
    roughened,
    same_weights,
    trainer,
    weights,
)

QUIET = {"seed": 0, "progress": False}
SHORT = {"num_envs": 4, "rollout_steps": 64, "warmup_steps": 512, "init_kl_steps": 1536, **QUIET}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    log, out = tmp_path_factory.mktemp("log"), tmp_path_factory.mktemp("run")
    maskrl.record("random", Pick(offset=1000), log, episodes=100)
    maskrl.MARWIL(log, gamma=0.5, out=out, **QUIET).learn(3)
    return out


def far_pick():
    return Pick(offset=1000)


def test_the_actor_waits_for_the_critic_and_the_statistics_stay(clone):
    batch, first = observations(far_pick(), 20)[0], maskrl.load(clone)
    ppo = maskrl.PPO(far_pick, init=first, **SHORT)
    assert same_weights(ppo.policy, first)
    np.testing.assert_array_equal(ppo.learn(512).policy.probs(batch), first.probs(batch))
    assert np.abs(ppo.policy.value(batch) - first.value(batch)).max() > 0.05
    assert ppo.learn(512).metrics["init_kl"] != 0
    assert "init_kl" not in ppo.learn(512).metrics
    assert np.abs(ppo.policy.probs(batch) - first.probs(batch)).max() > 0.05
    assert (weights(ppo.policy)["normalizer.mean"] == weights(first)["normalizer.mean"]).all()
    assert same_weights(first, maskrl.load(clone))


def test_a_shared_trunk_waits_too():
    first, batch = roughened(trainer(Pick, share_encoder=True).policy), observations(Pick(), 9)[0]
    tuned = maskrl.PPO(Pick, init=first, **SHORT).learn(512).policy
    np.testing.assert_array_equal(tuned.probs(batch), first.probs(batch))


def test_the_kl_term_holds_the_policy_near(clone):
    def distance(coef):
        settings = SHORT | {"init_kl_coef": coef, "init_kl_steps": 10**9}
        return maskrl.PPO(far_pick, init=clone, **settings).learn(6000).metrics["init_kl"]

    assert distance(10) < distance(0.001) / 4


def test_a_resumed_run_keeps_its_reference_policy(clone, tmp_path):
    maskrl.PPO(far_pick, init=clone, out=tmp_path, **SHORT).learn(768)
    resumed = maskrl.PPO.resume(tmp_path, far_pick, progress=False)
    reference = strip_prefix("learner.anchor", learner_state(resumed))
    assert reference.pop("is_warm") and same_weights(reference, maskrl.load(clone))
    assert resumed.learn(1).metrics["init_kl"] != 0
    resumed.learn(1000)
    last = weights(maskrl.PPO.resume(tmp_path, far_pick, progress=False).learn(1).policy)
    assert (last["normalizer.mean"] == weights(maskrl.load(clone))["normalizer.mean"]).all()


def test_inferred_bounds_widen_with_the_same_actions_and_spread():
    rng = np.random.default_rng(0)
    log = {
        "obs": rng.normal(size=(500, 2)),
        "action": rng.normal(6, 0.5, (500, 1)),
        "done": [1] * 500,
    }
    first = maskrl.BC(log, **QUIET).learn(3).policy
    env = Fixed(box(2), box(1, low=0, high=10))
    tuned = maskrl.PPO(env, init=first, lr=0, warmup_steps=0, **QUIET).learn(1).policy
    assert tuned.action_space == env.action_space != first.action_space
    assert tuned.act([0.3, 0.1]) == pytest.approx(first.act([0.3, 0.1]), abs=1e-4)
    assert tuned.log_prob([0, 0], [6.7]) == pytest.approx(first.log_prob([0, 0], [6.7]), abs=1e-3)


def test_an_action_and_a_state_that_the_log_never_shows_are_added():
    log = {"obs": np.arange(300) % 3, "action": np.arange(300) % 3 % 2, "done": [1] * 300}
    first = maskrl.BC(log, **QUIET).learn(3).policy
    tuned = maskrl.PPO(Fixed(spaces.Discrete(5), spaces.Discrete(3)), init=first, **QUIET).policy
    probs = tuned.probs([0, 1, 2, 4])
    np.testing.assert_allclose(probs[:3, :2], first.probs([0, 1, 2]), atol=0.01)
    assert (probs[:, 2] > 0).all()


def test_a_log_without_masks_is_fine_tuned_under_the_environments():
    log = {"obs": np.eye(6)[np.arange(600) % 6], "action": np.arange(600) % 6, "done": [1] * 600}
    first = maskrl.BC(log, **QUIET).learn(3).policy
    for where in ("obs", "info", "method"):
        ppo = maskrl.PPO(Pick, env_config={"where": where}, init=first, **SHORT).learn(1000)
        assert ppo.metrics["return"] > 4 and ppo.metrics["legal_share"] < 1


def test_keys_are_matched_by_name():
    parts, keys = (
        [("a", spaces.Discrete(2)), ("b", spaces.Discrete(3))],
        [("x", box(1)), ("y", box(2))],
    )
    first = roughened(trainer(Fixed(spaces.Dict(keys), spaces.Dict(parts))).policy)
    env = Fixed(spaces.Dict(keys[::-1]), spaces.Dict(parts[::-1]))
    tuned, obs, action = maskrl.PPO(env, init=first).policy, env.reset()[0], {"a": 1, "b": 2}
    assert tuned.log_prob(obs, action) == pytest.approx(first.log_prob(obs, action), abs=1e-6)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"env_config": {"n": 7}}, maskrl.SpaceError, "made for"),
        ({"hidden": (8,)}, maskrl.SettingsError, r"hidden is \(8,\).*\(64, 64\)"),
        ({"memory": "lstm"}, maskrl.SettingsError, "memory is 'lstm'"),
        ({"encoder": nn.Identity}, maskrl.CheckpointError, "no custom encoder"),
        ({"init": "no/such"}, maskrl.CheckpointError, "does not exist"),
        ({"init": 3}, maskrl.SettingsError, "init is 3"),
    ],
)
def test_a_mismatch_is_refused(keywords, error, message, clone):
    with pytest.raises(error, match=message):
        maskrl.PPO(Pick, **{"init": clone, **keywords})


@pytest.mark.parametrize("critic", ["own", "central"])
def test_a_team_is_fine_tuned_by_name(critic, tmp_path):
    def env():
        return Picks((3, 5))

    maskrl.record("random", env, tmp_path, episodes=100)
    team = maskrl.MARWIL(tmp_path, **QUIET).learn(1).policy
    ppo = maskrl.PPO(env, init=team, critic=critic, **SHORT)
    assert all(same_weights(ppo.policy[name], team[name]) for name in team)
    assert maskrl.evaluate(ppo.learn(6000).policy, env).mean_return > 9
    with pytest.raises(maskrl.SettingsError, match="which no agent follows"):
        maskrl.PPO(env, init=team, policies={"agent_0": "x", "agent_1": "y"})
    one = maskrl.PPO(env, init={"x": team["agent_0"]}, policies={"agent_0": "x", "agent_1": "y"})
    assert same_weights(one.policy["x"], team["agent_0"])


@pytest.mark.parametrize(
    ("space", "column"),
    [
        (spaces.MultiDiscrete([3, 3]), [[0, 1], [2, 2]]),
        (spaces.Discrete(4, start=1), [1, 3]),
        (box(1), [0.5, -0.5]),
        (spaces.Box(0, 20, (1,), np.int64), [0, 6]),
        (spaces.Tuple([spaces.Discrete(9), spaces.Discrete(2)]), [[3, 0], [8, 1]]),
    ],
)
def test_inferred_observations_give_way_in_every_copy_and_on_resuming(space, column, tmp_path):
    def env():
        return Fixed(space, spaces.Discrete(2))

    first = maskrl.BC({"obs": column, "action": [0, 1], "done": [1, 1]}, **QUIET).learn(1).policy
    maskrl.PPO(env, init=first, out=tmp_path, **SHORT).learn(1)
    assert maskrl.PPO.resume(tmp_path, env, progress=False).learn(1).steps == 512
