import base64
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import maskrl
from tests.toys import Fixed, Pick, box, observations

MIXED = spaces.Dict(
    [("z", spaces.Discrete(3)), ("a", box(2, 2)), ("m", spaces.MultiDiscrete([2, 4]))]
)


def saved(model, folder):
    """Add noise to the weights, so that a misplaced one shows, and return the saved zip."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    model.save(folder / "model")
    return folder / "model.zip"


@pytest.mark.parametrize(
    ("observation_space", "action_space", "keywords"),
    [
        (box(4), spaces.Discrete(5), {}),
        (spaces.Discrete(7), spaces.MultiDiscrete([2, 3]), {"activation_fn": nn.ReLU}),
        (MIXED, spaces.MultiBinary(3), {"net_arch": {"pi": [9, 5, 7], "vf": [4]}}),
        (box(3), spaces.Discrete(2), {"net_arch": []}),
        (MIXED, spaces.Discrete(2), {"net_arch": []}),
        *[
            (box(3), spaces.Discrete(4), {"activation_fn": x})
            for x in (nn.LeakyReLU, nn.GELU, nn.Sigmoid)
        ],
    ],
)
def test_maskable_ppo_gives_its_own_probabilities_and_values(
    observation_space, action_space, keywords, tmp_path
):
    env = Fixed(observation_space, action_space)
    kind = "MultiInput" if observation_space is MIXED else "Mlp"
    model = MaskablePPO(f"{kind}Policy", env, policy_kwargs=keywords, device="cpu")
    policy = maskrl.load(saved(model, tmp_path))
    sizes = policy._model.spec.actions.sizes
    for obs in observations(env, 5)[0]:
        mask = np.concatenate([np.random.permutation(n) != 0 for n in sizes])
        tensor = model.policy.obs_to_tensor(obs)[0]
        sb3_output = model.policy.get_distribution(tensor, mask[None])
        parts = getattr(sb3_output, "distributions", None) or [sb3_output.distribution]
        probs = torch.cat([part.probs for part in parts], 1).detach()
        np.testing.assert_allclose(policy.probs([obs], mask=[mask]), probs, atol=1e-5)
        assert policy.value([obs])[0] == pytest.approx(
            model.policy.predict_values(tensor).item(), abs=1e-4
        )
    with pytest.raises(maskrl.MaskError, match="mask="):
        policy.act(obs)
    env.action_masks = lambda: mask
    ppo = maskrl.PPO(env, init=policy, rollout_steps=64, warmup_steps=0, progress=False)
    assert ppo.learn(1).steps == 64


@pytest.mark.parametrize("action_space", [box(2, low=-1, high=5), spaces.MultiBinary(3)])
def test_plain_ppo_gives_its_own_actions_and_densities(action_space, tmp_path):
    env = Fixed(box(3), action_space)
    model = PPO("MlpPolicy", env, device="cpu")
    policy = maskrl.load(saved(model, tmp_path).with_suffix(""))
    for obs in observations(env, 5)[0]:
        np.testing.assert_allclose(
            policy.act(obs), model.predict(obs, deterministic=True)[0], atol=1e-5
        )
        action = action_space.sample()
        _, log_prob, _ = model.policy.evaluate_actions(
            torch.tensor(obs[None]), torch.tensor(action[None]).float()
        )
        assert policy.log_prob(obs, action) == pytest.approx(log_prob.item(), abs=1e-4)


@pytest.mark.parametrize("keywords", [{}, {"use_expln": True}, {"full_std": False}])
def test_state_dependent_exploration_keeps_its_densities_also_once_saved(keywords, tmp_path):
    env = Fixed(box(3), box(2, low=-1, high=5))
    model = PPO("MlpPolicy", env, use_sde=True, policy_kwargs=keywords, device="cpu")
    maskrl.load(saved(model, tmp_path)).save(tmp_path / "ours")
    policy = maskrl.load(tmp_path / "ours")
    for obs in observations(env, 5)[0]:
        action = env.action_space.sample()
        _, log_prob, _ = model.policy.evaluate_actions(
            *map(torch.tensor, (obs[None], action[None]))
        )
        assert policy.log_prob(obs, action) == pytest.approx(log_prob.item(), abs=1e-4)
    ppo = maskrl.PPO(env, init=policy, rollout_steps=64, warmup_steps=0, progress=False)
    assert ppo.learn(1).metrics["kl"] < 0.1


def test_weights_in_the_format_before_pytorch_1_6_are_read(tmp_path):
    model = MaskablePPO("MlpPolicy", Pick("method"))
    path = saved(model, tmp_path)
    weights = io.BytesIO()
    torch.save(model.policy.state_dict(), weights, _use_new_zipfile_serialization=False)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "old.zip", "w") as target:
        target.writestr("data", source.read("data"))
        target.writestr("policy.pth", weights.getvalue())
    obs = observations(Pick("method"), 5)[0]
    new, old = (maskrl.load(x).value(obs) for x in (path, tmp_path / "old.zip"))
    np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("where", ["method", "info", "obs"])
def test_it_is_an_ordinary_policy(where, tmp_path):
    kind = "MultiInputPolicy" if where == "obs" else "MlpPolicy"
    path = saved(MaskablePPO(kind, Pick(where), device="cpu"), tmp_path)
    first = maskrl.evaluate(path, Pick(where))
    maskrl.load(path).save(tmp_path / "ours")
    assert maskrl.evaluate(tmp_path / "ours", Pick(where)) == first
    tuned = maskrl.PPO(Pick, env_config={"where": where}, init=path, progress=False, seed=0)
    assert maskrl.evaluate(tuned.policy, Pick(where)) == first
    assert maskrl.evaluate(tuned.learn(30_000).policy, Pick(where)).mean_return > first.mean_return


class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations


def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path):
    env = Fixed(box(3), spaces.Discrete(2))
    scaled = VecNormalize(DummyVecEnv([lambda: env]))
    for name, model in {
        "Doubling": MaskablePPO(
            "MlpPolicy", env, policy_kwargs={"features_extractor_class": Doubling}
        ),
        "Softsign": MaskablePPO("MlpPolicy", env, policy_kwargs={"activation_fn": nn.Softsign}),
        "RecurrentActorCriticPolicy": RecurrentPPO("MlpLstmPolicy", env),
        "VecNormalize": PPO("MlpPolicy", scaled, n_steps=8, batch_size=8).learn(8),
    }.items():
        with pytest.raises(maskrl.CheckpointError, match=f"model.zip: it uses .*{name}"):
            maskrl.load(saved(model, tmp_path))


def test_no_pickle_is_run_and_a_partial_zip_is_refused(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    path = saved(MaskablePPO("MlpPolicy", Pick("method")), tmp_path)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "bad.zip", "w") as target:
        data = json.loads(source.read("data"))
        data["observation_space"][":serialized:"] = base64.b64encode(pickle.dumps(Touch())).decode()
        target.writestr("data", json.dumps(data))
        target.writestr("policy.pth", source.read("policy.pth"))
    with pytest.raises(maskrl.CheckpointError, match=r"io\.open"):
        maskrl.load(tmp_path / "bad.zip")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(maskrl.CheckpointError, match=r"There is one in .*model\.zip"):
        maskrl.load(tmp_path)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(maskrl.CheckpointError, match="cut short"):
        maskrl.load(path)


def test_another_algorithm_is_named_and_a_custom_model_has_its_parameters_listed(tmp_path):
    env = Fixed(box(3), spaces.Discrete(2))
    with pytest.raises(maskrl.CheckpointError, match="a checkpoint of DQN"):
        maskrl.load(saved(DQN("MlpPolicy", env, buffer_size=1), tmp_path))
    custom = PPO("MlpPolicy", env, policy_kwargs={"features_extractor_class": Doubling})
    with pytest.raises(maskrl.CheckpointError, match=r"action_net.weight: \(2, 64\)"):
        maskrl.load(saved(custom, tmp_path))


def test_an_earlier_name_of_the_policy_class_is_read(tmp_path):
    path = saved(MaskablePPO("MlpPolicy", Pick("method")), tmp_path)
    pickled = b"csb3_contrib.common.policies\nMaskedActorCriticPolicy\n."
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "old.zip", "w") as target:
        data = json.loads(source.read("data"))
        data["policy_class"][":serialized:"] = base64.b64encode(pickled).decode()
        target.writestr("data", json.dumps(data))
        target.writestr("policy.pth", source.read("policy.pth"))
    scores = [maskrl.evaluate(x, Pick("method"), episodes=3) for x in (path, tmp_path / "old.zip")]
    assert scores[0] == scores[1]


def test_maskable_ppo_stays_masked_under_a_policy_class_of_any_name(tmp_path):
    class Mine(MaskableActorCriticPolicy):
        pass

    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.action_net = nn.Linear(4, 3)

        def forward(self, obs):
            return self.action_net(obs)

    model = MaskablePPO(Mine, Fixed(box(4), spaces.Discrete(3)), policy_kwargs={"net_arch": []})
    policy = maskrl.load(saved(model, tmp_path), network=Head)
    probs = policy.probs([np.zeros(4, np.float32)], [{"action_mask": [0, 1, 0]}])
    assert probs.tolist() == [[0, 1, 0]]
