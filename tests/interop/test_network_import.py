"""Custom models of Stable-Baselines3. RLlib's are in rllib/test_checkpoint.py."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import maskrl
from tests.interop.test_sb3 import saved
from tests.toys import Fixed, Pick, box, observations, trainer


class Extractor(BaseFeaturesExtractor):
    """Reads all keys of a Dict, a mask among them, through batch normalisation."""

    def __init__(self, space):
        super().__init__(space, 5)
        self.net = nn.Sequential(nn.Linear(spaces.flatdim(space), 5), nn.BatchNorm1d(5), nn.ELU())

    def forward(self, obs):
        pieces = [obs[key] for key in sorted(obs)] if isinstance(obs, dict) else [obs]
        return self.net(torch.cat([x.flatten(1) for x in pieces], 1))


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, obs):
        actor, critic = self.model.mlp_extractor(self.model.extract_features(obs))
        return self.model.action_net(actor), self.model.value_net(critic)


class MaskInDict(Wrapper):
    def forward(self, obs, mask):
        return super().forward(obs | {"action_mask": mask})


class MaskAtTail(Wrapper):
    def forward(self, obs, mask):
        return super().forward(torch.cat([obs, mask], 1))


class Plain(nn.Module):
    """The same layers under the same names, written without the library."""

    def __init__(self, actions=6, has_critic=True):
        super().__init__()
        self.features_extractor = Extractor(box(6))
        self.action_net = nn.Linear(5, actions)
        self.value_net = nn.Linear(5, 1) if has_critic else None

    def forward(self, obs):
        features = self.features_extractor(obs)
        logits = self.action_net(features)
        return logits if self.value_net is None else (logits, self.value_net(features))


def new_model(env, algorithm=MaskablePPO, **keywords):
    kind = "MultiInput" if isinstance(env.observation_space, spaces.Dict) else "Mlp"
    keywords = {"features_extractor_class": Extractor, "net_arch": []} | keywords
    model = algorithm(f"{kind}Policy", env, policy_kwargs=keywords, device="cpu")
    model.policy.pi_features_extractor.net[1].running_mean += 0.5
    model.policy.set_training_mode(False)
    return model


def check_probs(policy, model, env, normalize=lambda obs: obs):
    for seed in range(5):
        obs, info = env.reset(seed=seed)
        tensor, _ = model.policy.obs_to_tensor(normalize(obs))
        expected = model.policy.get_distribution(tensor, env.mask[None]).distribution.probs
        np.testing.assert_allclose(policy.probs([obs], [info]), expected.detach(), atol=1e-5)
        value = model.policy.predict_values(tensor).item()
        assert policy.value([obs], [info])[0] == pytest.approx(value, abs=1e-5)


@pytest.fixture(scope="module")
def custom(tmp_path_factory):
    """A model with a custom extractor, and its zip."""
    model = new_model(Pick("info"))
    return model, saved(model, tmp_path_factory.mktemp("custom"))


def test_a_custom_extractor_opens_in_a_wrapper_or_written_anew(custom, tmp_path):
    model, path = custom
    for network in (Wrapper(new_model(Pick("info")).policy), Plain):
        policy = maskrl.load(path, network=network)
        check_probs(policy, model, Pick("info"))
        policy.save(tmp_path)
        check_probs(maskrl.load(tmp_path, network=network), model, Pick("info"))


@pytest.mark.parametrize(
    ("where", "wrapper", "mask"), [("obs", MaskInDict, None), ("tail", MaskAtTail, "tail")]
)
def test_a_model_that_reads_its_mask_behind_vec_normalize(where, wrapper, mask, tmp_path):
    def make_env():
        env = Pick(where, offset=3.0)
        if where == "obs":
            env.observation_space["action_mask"] = box(6, low=0)
        return env

    vector = VecNormalize(DummyVecEnv([make_env]), clip_obs=1.5)
    for _ in range(20):
        vector.reset()
    model = new_model(vector)
    vector.save(tmp_path / "vecnormalize.pkl")
    path = saved(model, tmp_path)
    code = {"network": wrapper(new_model(make_env()).policy), "mask": mask}
    check_probs(maskrl.load(path, **code), model, make_env(), vector.normalize_obs)

    ppo = trainer(make_env, init=path, hidden=None, warmup_steps=0, num_envs=2, **code)
    check_probs(ppo.policy, model, make_env(), vector.normalize_obs)
    assert 0 < ppo.learn(1).metrics["kl"] < 0.1


def test_a_box_action_has_its_own_units_and_the_saved_log_std(tmp_path):
    env = Fixed(spaces.Box(0, 255, (1, 8, 8), np.uint8), box(2, low=-3, high=9))
    model = new_model(env, PPO)
    policy = maskrl.load(saved(model, tmp_path), network=Wrapper(new_model(env, PPO).policy))
    for obs in observations(env, 3)[0]:
        np.testing.assert_allclose(policy.act(obs), model.predict(obs, deterministic=True)[0], 1e-4)
        distribution = model.policy.get_distribution(model.policy.obs_to_tensor(obs)[0])
        drawn = distribution.sample().detach()
        expected = distribution.log_prob(drawn).item()
        assert policy.log_prob(obs, drawn[0].numpy()) == pytest.approx(expected, abs=1e-4)


def test_a_network_without_the_critic_says_what_is_left_out(custom, capsys):
    _, path = custom
    policy = maskrl.load(path, network=Plain(has_critic=False))
    assert "value_net.weight" in capsys.readouterr().err
    batch = observations(Pick("info"), 3)
    assert np.array_equal(policy.probs(*batch), maskrl.load(path, network=Plain).probs(*batch))
    assert not policy.value(*batch).any()


def test_every_parameter_that_does_not_fit_is_named(custom):
    network = Plain(actions=4)
    network.mine = nn.Linear(2, 3, bias=False)
    del network.features_extractor.net[1]
    with pytest.raises(maskrl.CheckpointError) as caught:
        maskrl.load(custom[1], network=network)
    missing, misshapen, extra = (
        str(caught.value).index(text)
        for text in (
            "not in the checkpoint:\n  mine.weight: (3, 2)",
            "action_net.weight: (6, 5) in the checkpoint, (4, 5) in the network",
            "not in the network:\n  features_extractor.net.1.weight: (5,)",
        )
    )
    assert missing < misshapen < extra


def test_extractors_that_differ_do_not_fill_a_shared_one(tmp_path):
    path = saved(new_model(Pick("info"), share_features_extractor=False), tmp_path)
    with pytest.raises(maskrl.CheckpointError, match="One parameter in the network, and two"):
        maskrl.load(path, network=Wrapper(new_model(Pick("info")).policy))
    with pytest.raises(maskrl.CheckpointError, match=r"not in the network:\n  vf_features"):
        maskrl.load(path, network=Plain)


def test_each_refusal_names_its_remedy(custom):
    model, path = custom
    with pytest.raises(maskrl.CheckpointError, match=r"(?s)network=.*action_net.weight: \(6, 5\)"):
        maskrl.load(path)
    with pytest.raises(maskrl.SettingsError, match=r"Stable-Baselines3 policy.*a wrapper"):
        maskrl.load(path, network=model.policy)


def test_a_mask_under_another_name_is_not_passed_over_in_silence(tmp_path):
    env = Fixed(spaces.Dict(x=box(2), job_mask=box(3, low=0, high=1)), spaces.Discrete(3))
    model = PPO("MultiInputPolicy", env, device="cpu")
    with pytest.warns(UserWarning, match='pass mask="obs.job_mask"'):
        maskrl.load(saved(model, tmp_path), network=Wrapper(model.policy))
