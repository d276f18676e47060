import json
import math
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import maskrl
from tests.cli.commands import result_of
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, observations, same_weights, trainer, weights

FLOAT_MIN = -3.4e38


class Net(nn.Module):
    """An actor and a critic with a layer each, for the key "x"."""

    def __init__(self, space, actions):
        super().__init__()
        self.pi = nn.Linear(space["x"].shape[0], actions.n)
        self.vf = nn.Linear(space["x"].shape[0], 1)

    def forward(self, obs):
        return self.pi(obs["x"]), self.vf(obs["x"])


class Constant(nn.Module):
    """Gives these outputs for every observation."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = nn.Parameter(torch.tensor(outputs, dtype=torch.float32))

    def forward(self, obs):
        return self.outputs.expand(obs.shape[0], *self.outputs.shape)


class After(nn.Module):
    """A linear layer from 6 to 6, and then any function."""

    def __init__(self, then):
        super().__init__()
        self.layer, self.then = nn.Linear(6, 6), then

    def forward(self, x):
        return self.then(self.layer(x))


def with_network(env, network, **settings):
    return trainer(env, network=network, **{"hidden": None, "num_envs": 4} | settings)


def constant_policy(action_space, outputs, info=None):
    return with_network(lambda: Fixed(box(2), action_space, info), Constant(outputs)).policy


def module_of(policy):
    return policy._model.network.user_module.module


@pytest.mark.parametrize("network", [Net, lambda: nn.Linear(6, 6)], ids=["value", "logits"])
def test_ppo_learns_and_the_run_loads_pickles_and_resumes(network, tmp_path):
    ppo = with_network(Pick, network, lr=0.03, out=tmp_path)
    policy = ppo.learn(1000).policy
    assert maskrl.evaluate(policy, Pick, episodes=10).mean_return == 5
    ppo.close()

    assert same_weights(policy, maskrl.load(tmp_path, network=network))
    assert same_weights(policy, pickle.loads(pickle.dumps(policy)))
    resumed = maskrl.PPO.resume(tmp_path, Pick, network=network, progress=False)
    assert same_weights(policy, resumed.policy)
    assert not same_weights(policy, resumed.learn(1).policy)
    formats = [
        json.loads((tmp_path / x).read_text())["format"] for x in ("policy.json", "run.json")
    ]
    assert formats == [2, 3]
    with pytest.raises(maskrl.CheckpointError, match="Pass it as network="):
        maskrl.load(tmp_path, encoder=network)


def test_the_policy_is_the_modules_softmax_over_what_is_legal():
    env = Pick()
    net = Net(env.observation_space, env.action_space)
    policy = with_network(Pick, net, normalize_obs=False).policy
    batch, _ = observations(env, 5)
    logits, values = net({"x": torch.tensor(np.array([obs["x"] for obs in batch]))})
    odds = logits.detach().exp().numpy() * [obs["action_mask"] for obs in batch]
    np.testing.assert_allclose(policy.probs(batch), odds / odds.sum(1, keepdims=True), atol=1e-6)
    np.testing.assert_allclose(policy.value(batch), values.detach()[:, 0], atol=1e-6)
    assert f"{odds[0].max() / odds[0].sum():.1%}" in policy.explain(batch[0])

    module = policy.module()
    before = policy.probs(batch)
    distribution = module(batch)
    distribution.log_prob(distribution.sample()).sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert not np.allclose(policy.probs(batch), before)
    assert not torch.equal(module_of(policy).pi.weight, net.pi.weight)


@pytest.mark.parametrize(
    ("space", "odds", "probs"),
    [
        (spaces.MultiDiscrete([2, 3]), [1, 3, 1, 1, 2], [0.25, 0.75, 0.25, 0.25, 0.5]),
        (spaces.MultiDiscrete([2, 2]), [[1, 3], [4, 1]], [0.25, 0.75, 0.8, 0.2]),
        (spaces.MultiBinary(2), [1, 3, 4, 1], [0.25, 0.75, 0.8, 0.2]),
        (spaces.MultiBinary(2), [3, 0.25], [0.25, 0.75, 0.8, 0.2]),
    ],
)
def test_discrete_parts_take_their_logits_in_order(space, odds, probs):
    policy = constant_policy(space, np.log(odds))
    np.testing.assert_allclose(policy.probs([np.zeros(2)])[0], probs, atol=1e-6)


@pytest.mark.parametrize(
    ("outputs", "std"), [([0.5, 0, 1], 5 * math.exp(-0.5)), ([0.5, math.log(0.2), 0, 1], 1)]
)
def test_a_box_takes_means_from_minus_1_to_1_and_then_any_log_stds(outputs, std):
    space = spaces.Dict([("thrust", box(1, low=0, high=10)), ("rotate", spaces.Discrete(2))])
    policy = constant_policy(space, outputs)
    action = policy.act(np.zeros(2))
    assert action["rotate"] == 1 and action["thrust"] == pytest.approx(7.5)
    density = math.e / (1 + math.e) / (std * math.sqrt(math.tau))
    assert policy.log_prob(np.zeros(2), action) == pytest.approx(math.log(density), abs=1e-5)


def test_a_joint_mask_narrows_each_part_in_turn():
    info = {"action_mask": np.array([[1, 0, 0], [0, 1, 1]])}
    policy = constant_policy(spaces.MultiDiscrete([2, 3]), np.log([1, 3, 9, 1, 4]), info)
    assert policy.act(np.zeros(2), info).tolist() == [1, 2]
    assert policy.log_prob(np.zeros(2), [1, 2], info) == pytest.approx(math.log(0.75 * 0.8))


class MasksItself(nn.Module):
    def __init__(self, lowest):
        super().__init__()
        self.layer, self.lowest = nn.Linear(6, 6), lowest

    def forward(self, x, mask):
        return self.layer(x) + mask.log().clamp(min=self.lowest)


@pytest.mark.parametrize("lowest", [-math.inf, FLOAT_MIN])
def test_a_network_that_masks_too_learns_what_one_that_does_not_learns(lowest):
    runs = [
        with_network(Pick, lambda x=x: MasksItself(x), mask_as_input=True).learn(128)
        for x in (lowest, 0.0)
    ]
    assert same_weights(runs[0].policy, runs[1].policy)
    assert runs[0].metrics["entropy"] == pytest.approx(runs[1].metrics["entropy"])


def test_a_network_that_rules_out_all_that_is_legal_picks_among_those():
    info = {"action_mask": [1, 1, 0]}
    policy = constant_policy(spaces.Discrete(3), [-math.inf, FLOAT_MIN, 5], info)
    assert policy.probs([np.zeros(2)], [info]).tolist() == [[0.5, 0.5, 0]]


@pytest.mark.parametrize(
    ("network", "settings", "message"),
    [
        (nn.Linear(6, 5), {}, r"shape \(3, 5\).*\(batch, 6\), with a logit for each option"),
        (nn.Linear(12, 6), {}, r"trial batch.*\(3, 6\)"),
        (After(lambda x: (x, x)), {}, r"the value .* \(batch,\) or \(batch, 1\)"),
        (After(lambda x: (x, [])), {}, "returned the value"),
        (After(torch.detach), {}, "No gradient reaches"),
        (After(nn.functional.dropout), {}, "two different outputs"),
        (After(lambda x: x - x.mean(0)), {}, "depends on the others in its batch"),
        (MasksItself(0.0), {}, "mask_as_input=True"),
        (nn.Linear(6, 6), {"mask_as_input": True}, r"forward\(obs, mask\)"),
        (nn.Linear(6, 6), {"memory": "lstm"}, "memory cannot be combined"),
        (nn.Linear(6, 6), {"encoder": nn.Linear(6, 6)}, "both given"),
        (nn.Linear(6, 6), {"share_encoder": True}, "gives no value"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(network, settings, message):
    with pytest.raises(maskrl.SettingsError, match=message):
        with_network(lambda: Pick("info"), network, **settings)


@pytest.mark.parametrize(
    ("then", "message"), [(nn.Softmax(1), "probabilities"), (nn.BatchNorm1d(6), "eval mode")]
)
def test_a_likely_mistake_gets_a_warning(then, message):
    with pytest.warns(UserWarning, match=message):
        with_network(Pick, After(then))


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_random_tensor_that_would_not_be_saved_gets_a_warning(is_saved):
    class Projected(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 6)
            self.register_buffer("basis", torch.randn(6, 6), persistent=is_saved)

        def forward(self, x):
            return self.layer(x @ self.basis)

    with warnings.catch_warnings(record=True, action="always") as caught:
        with_network(Pick, Projected, seed=1)
    assert any("register_buffer" in str(x.message) for x in caught) != is_saved


@pytest.mark.parametrize("argument", ["network", "encoder"])
def test_a_factory_that_keeps_a_part_of_a_large_model_loads(argument, tmp_path):
    def first_layer():
        return nn.Sequential(nn.Linear(6, 6), Large())[0]

    class Large(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.empty(2**13, 2**12)

    policy = trainer(Pick, **{argument: first_layer}).policy
    policy.save(tmp_path)
    assert same_weights(policy, maskrl.load(tmp_path, **{argument: first_layer}))


def test_a_space_that_was_edited_cannot_make_a_factory_build_a_huge_layer(tmp_path):
    def network(space):
        return nn.Sequential(nn.Embedding(space.n, 64), nn.Linear(64, 2))

    policy = with_network(lambda: Fixed(spaces.Discrete(3), spaces.Discrete(2)), network).policy
    policy.save(tmp_path)
    document = json.loads((tmp_path / "policy.json").read_text())
    document["spec"]["observation_space"]["n"] = 10**6
    (tmp_path / "policy.json").write_text(json.dumps(document))
    with pytest.raises(maskrl.MaskRLError, match="its layers would take 64,000,000 numbers"):
        maskrl.load(tmp_path, network=network)


def test_init_takes_the_settings_that_a_network_with_a_value_has_no_use_for():
    model = {"custom_model": "mine", "fcnet_hiddens": [256], "vf_share_layers": True}
    settings = maskrl.from_rllib_config({"model": model}).settings
    start = with_network(Pick, Net).policy
    assert same_weights(start, with_network(Pick, Net, init=start, **settings).policy)

    start = with_network(Pick, nn.Linear(6, 6)).policy
    with pytest.raises(maskrl.SettingsError, match="the weights in init depend"):
        with_network(Pick, None, init=start, **settings)


@pytest.mark.parametrize("pay", [1e-3, 1e3])
def test_an_untrained_value_learns_in_fine_tuning_whatever_the_unit_of_rewards(pay):
    def env():
        return Pick(length=1, spoil=lambda env, obs, reward: (obs, pay))

    start = with_network(env, Net).policy
    tuned = with_network(env, None, init=start, warmup_steps=2000, lr=0.02).learn(1000).policy
    batch, _ = observations(env(), 5)
    np.testing.assert_allclose(tuned.value(batch), pay, rtol=0.01)


def test_fine_tuning_keeps_values_that_the_network_gives_in_the_environments_unit():
    def env():
        return Pick(length=1, spoil=lambda env, obs, reward: (obs, 1000.0))

    net = Net(Pick().observation_space, Pick().action_space)
    nn.init.constant_(net.vf.bias, 1000)
    tuned = with_network(env, None, init=with_network(env, net).policy).learn(1).policy
    batch, _ = observations(env(), 5)
    np.testing.assert_allclose(tuned.value(batch), 1000, rtol=0.01)


@pytest.mark.parametrize(
    ("name", "hint"), [("model", "Did you mean 'network'"), ("config", "from_rllib_config")]
)
def test_rllibs_names_for_arguments_get_a_hint(name, hint):
    with pytest.raises(maskrl.SettingsError, match=hint):
        maskrl.PPO(Pick, **{name: {}})


def test_dropout_is_off():
    with warnings.catch_warnings(action="error"):
        policy = with_network(Pick, After(nn.Dropout(0.5))).policy
    batch, _ = observations(Pick(), 5)
    assert np.array_equal(policy.probs(batch), policy.probs(batch))


def test_a_nan_is_traced_to_the_users_layer():
    class Root(nn.Module):
        def forward(self, x):
            return (-1 - x.abs()).sqrt()

    with pytest.raises(maskrl.NonFiniteError, match=r"output of layer network\.then \(Root\)"):
        with_network(Pick, After(Root())).learn(1)


@pytest.mark.parametrize("algorithm", [maskrl.BC, maskrl.MARWIL])
def test_a_clone_learns_resumes_and_warms_up_only_its_critic(algorithm, tmp_path):
    log, run = tmp_path / "log", tmp_path / "run"
    maskrl.record(lambda obs, info: int(obs["x"].argmax()), Pick, log, episodes=40)
    settings = {"network": Net, "progress": False}
    algorithm(log, lr=0.05, seed=0, out=run, **settings).learn(2)
    clone = algorithm.resume(run, log, **settings).learn(2).policy
    assert maskrl.evaluate(clone, Pick, episodes=10).mean_return == 5

    tuned = with_network(Pick, Net, init=run, warmup_steps=1000).learn(1).policy
    assert torch.equal(module_of(tuned).pi.weight, module_of(clone).pi.weight)
    assert not torch.equal(module_of(tuned).vf.weight, module_of(clone).vf.weight)


def test_an_interrupted_first_update_leaves_the_values_as_they_were(monkeypatch):
    ppo = with_network(Pick, None, init=with_network(Pick, Net).policy)
    before = weights(ppo.policy)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("maskrl.algorithms.ppo.ppo.PPOLearner.optimize", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ppo.learn(1)
    assert same_weights(before, ppo.policy)


@pytest.mark.parametrize("network", [Net, {"agent_1": Net}], ids=["all", "one"])
def test_a_team_has_a_network_for_all_or_by_policy(network, tmp_path):
    settings = {"policies": "{agent}", "critic": "central", "out": tmp_path}
    team = with_network(lambda: Picks((3, 5)), network, **settings).learn(1).policy
    loaded = maskrl.load(tmp_path, network=Net)
    assert all(same_weights(team[name], loaded[name]) for name in team)
    assert module_of(loaded["agent_1"]).pi.out_features == 5
    assert (loaded["agent_0"]._model.module_argument is None) == isinstance(network, dict)


def test_the_command_line_takes_it_everywhere(tmp_path):
    env, network = "tests.toys:Pick", ["--network", "tests.networks.test_user_network:Net"]
    run, log, clone = (tmp_path / name for name in ("run", "log", "clone"))
    result_of("train", env, "--steps", 1, "--rollout-steps", 8, "--out", run, *network)
    assert result_of("eval", run, "--env", env, "--episodes", 2, *network)
    result_of("record", run, "--env", env, "--episodes", 4, "--out", log, *network)
    result_of("clone", log, "--epochs", 1, "--out", clone, *network)
    assert result_of("inspect", clone)["network"] == "Net"


def test_a_worker_acts_with_the_learners_weights():
    with with_network(Pick, Net, workers=1, lr=0.03) as ppo:
        assert ppo.learn(1000).metrics["return"] > 4.5


def test_the_stored_sample_acts_as_its_module_does():
    stored = Path(__file__).parents[1] / "stored" / "format-2"
    expected = json.loads((stored / "network-expected.json").read_text())
    policy = maskrl.load(stored / "network", network=Net)
    np.testing.assert_allclose(policy.probs(expected["obs"]), expected["probs"], atol=1e-5)
    np.testing.assert_allclose(policy.value(expected["obs"]), expected["values"], atol=1e-4)
