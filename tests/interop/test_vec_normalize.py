import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import maskrl
from maskrl.cli.main import main
from tests.interop.test_sb3 import saved
from tests.toys import Fixed, box, observations

FAR = box(3, low=5000, high=5002)
KEYED = spaces.Dict([("z", spaces.Discrete(3)), ("far", FAR), ("raw", box(2))])


def trained(space, folder, **keywords):
    """Save a model that was set up under VecNormalize. Returns it, its wrapper and its zip."""
    env = Fixed(space, spaces.Discrete(4))
    wrapper = VecNormalize(DummyVecEnv([lambda: env]), **keywords)
    model = PPO("MultiInputPolicy" if space is KEYED else "MlpPolicy", wrapper, device="cpu")
    model.learn(0)
    if wrapper.norm_obs:
        running = wrapper.obs_rms["far"] if space is KEYED else wrapper.obs_rms
        running.mean, running.var = np.full(3, 5001.0), np.array([0.1, 0.3, 2])
    return model, wrapper, saved(model, folder)


def check(policy, model, wrapper):
    for obs in observations(wrapper.venv.envs[0], 8)[0]:
        tensor, _ = model.policy.obs_to_tensor(wrapper.normalize_obs(obs))
        probs = model.policy.get_distribution(tensor).distribution.probs.detach()
        np.testing.assert_allclose(policy.probs([obs]), probs, atol=1e-5)


@pytest.mark.parametrize(
    ("space", "keywords"),
    [
        (FAR, {"clip_obs": 0.8, "epsilon": 0.05}),
        (KEYED, {"norm_obs_keys": ["far"]}),
        (box(3), {"norm_obs": False}),
    ],
)
def test_the_policy_acts_as_under_its_wrapper_also_once_saved(space, keywords, tmp_path):
    model, wrapper, path = trained(space, tmp_path, **keywords)
    wrapper.save(tmp_path / "My_VecNormalize.pkl")
    check(maskrl.load(path), model, wrapper)
    maskrl.load(path).save(tmp_path / "ours")
    check(maskrl.load(tmp_path / "ours"), model, wrapper)
    document = json.loads((tmp_path / "ours/policy.json").read_text())
    assert document["format"] == (2 if wrapper.norm_obs else 1)


def test_it_exports_and_fine_tunes_with_its_statistics_held_still(tmp_path):
    model, wrapper, path = trained(FAR, tmp_path, clip_obs=0.8)
    wrapper.save(tmp_path / "stats.pkl")
    command = ["export", str(path), str(tmp_path / "a.onnx"), "--vec-normalize"]
    assert CliRunner().invoke(main, [*command, str(tmp_path / "stats.pkl")]).exit_code == 0

    policy = maskrl.load(path, vec_normalize=tmp_path / "stats.pkl")
    env = wrapper.venv.envs[0]
    ppo = maskrl.PPO(env, init=policy, rollout_steps=32, out=tmp_path / "run", progress=False)
    check(ppo.policy, model, wrapper)
    ppo.learn(1)
    resumed = maskrl.PPO.resume(tmp_path / "run", env, progress=False).policy
    assert (resumed._model.normalizer.constants() == policy._model.normalizer.constants()).all()


def test_among_several_pickles_the_one_named_like_the_zip_is_taken(tmp_path):
    model, wrapper, path = trained(FAR, tmp_path)
    with pytest.raises(maskrl.CheckpointError, match="vec_normalize=FILE"):
        maskrl.load(path)
    wrapper.save(tmp_path / "rl_model_vecnormalize_100_steps.pkl")
    other = VecNormalize(DummyVecEnv([lambda: Fixed(box(5), spaces.Discrete(4))]))
    other.save(tmp_path / "rl_model_vecnormalize_1000_steps.pkl")
    with pytest.raises(maskrl.CheckpointError, match="several pickles"):
        maskrl.load(path)
    check(maskrl.load(shutil.copy(path, tmp_path / "rl_model_100_steps.zip")), model, wrapper)
    with pytest.raises(maskrl.CheckpointError, match=r"statistics of shape \(5,\)"):
        maskrl.load(shutil.copy(path, tmp_path / "rl_model_1000_steps.zip"))


def test_every_zip_of_an_rl_zoo_run_takes_the_runs_pickle(tmp_path):
    model, wrapper, path = trained(FAR, tmp_path)
    (tmp_path / "Walker-v0").mkdir()
    (tmp_path / "Walker-v0" / "args.yml").touch()
    wrapper.save(tmp_path / "Walker-v0" / "vecnormalize.pkl")
    check(maskrl.load(path.rename(tmp_path / "best_model.zip")), model, wrapper)


def test_a_pickle_beside_a_zip_that_was_trained_without_it_is_not_used(tmp_path):
    _, wrapper, _ = trained(FAR, tmp_path)
    wrapper.save(tmp_path / "vec_normalize.pkl")
    plain = PPO("MlpPolicy", Fixed(FAR, spaces.Discrete(4)), device="cpu").learn(0)
    assert not maskrl.load(saved(plain, tmp_path))._model.architecture.fixed_obs_filter


def test_the_stored_sample_acts_as_its_tool_did():
    stored = Path(__file__).parents[1] / "stored" / "format-2"
    expected = json.loads((stored / "filtered-expected.json").read_text())
    probs = maskrl.load(stored / "filtered").probs(expected["obs"])
    np.testing.assert_allclose(probs, expected["probs"], atol=1e-5)
