import json

import pytest
import yaml
from click.testing import CliRunner

import maskrl
from maskrl.cli.main import main
from tests.toys import Pick

OLD = {
    "train_batch_size": 1600,
    "sgd_minibatch_size": 800,
    "num_sgd_iter": 3,
    "clip_param": 0.1,
    "grad_clip": 40,
    "vf_clip_param": 10,
    "lambda": 0.99,
    "batch_mode": "complete_episodes",
    "num_workers": 16,
    "num_gpus": 1,
    "framework": "torch",
    "model": {"custom_model": "mine", "fcnet_hiddens": [32, 32]},
}
SETTINGS = {
    "workers": 16,
    "num_envs": 16,
    "rollout_steps": 100,
    "minibatch_size": 800,
    "epochs": 3,
    "clip": 0.1,
    "max_grad_norm": 40,
    "gae_lambda": 0.99,
    "hidden": [32, 32],
}


def test_every_key_is_accounted_for_and_the_settings_train():
    converted = maskrl.from_rllib_config(OLD)
    assert (converted.algorithm, converted.settings) == ("PPO", SETTINGS)
    assert converted.different.keys() == {
        "vf_clip_param",
        "batch_mode",
        "num_gpus",
        "custom_model",
    }
    assert converted.left_out == ["framework"] and len(converted.carried) == 8
    ppo = maskrl.PPO(Pick, progress=False, **converted.settings | {"workers": 0})
    metrics = ppo.learn(1).metrics
    assert (metrics["steps"], metrics["minibatches"]) == (1600, 6)


def test_rllibs_own_objects_give_the_same():
    from ray.rllib.algorithms.marwil import MARWILConfig
    from ray.rllib.algorithms.ppo import PPOConfig

    config = (
        PPOConfig()
        .env_runners(num_env_runners=16)
        .rl_module(model_config={"fcnet_hiddens": [32, 32]})
    )
    config.training(train_batch_size_per_learner=1600, minibatch_size=800, num_epochs=3)
    config.training(clip_param=0.1, grad_clip=40, lambda_=0.99, lr=[[0, 1e-3], [5000, 1e-5]])
    settings = maskrl.from_rllib_config(config).settings
    assert (
        settings.items() >= (SETTINGS | {"lr": 1e-3, "final_lr": 1e-5, "total_steps": 5000}).items()
    )
    assert maskrl.PPO(Pick, progress=False, **settings | {"workers": 0}).learn(1).steps == 1600
    offline = maskrl.from_rllib_config(MARWILConfig().training(beta=0.5, vf_coeff=3))
    assert offline.settings.items() >= {"beta": 0.5, "value_coef": 1.5}.items()
    log = {"obs": [[0.0], [1.0]], "action": [0, 1], "reward": [0, 1], "done": [1, 1]}
    assert maskrl.MARWIL(log, progress=False, **offline.settings).learn(1).steps == 2


def test_a_tune_experiment_converts_to_a_file_that_train_reads(tmp_path):
    source = tmp_path / "job.yaml"
    out = tmp_path / "ours.json"
    source.write_text(
        yaml.dump({"my-job": {"run": "PPO", "env": "x", "stop": {"a": 1}, "config": OLD}})
    )
    result = CliRunner().invoke(main, ["convert", str(source), "--out", str(out)])
    assert "clip_param: clip=0.1" in result.stdout and "stop" in result.stdout
    assert json.loads(out.read_text()) == SETTINGS


@pytest.mark.parametrize(
    ("config", "message"),
    [({"run": "DQN"}, "for DQN"), ({"lr": {"grid_search": [1]}}, "lr is a dict"), (3, "is 3")],
)
def test_what_cannot_be_converted_is_refused(config, message):
    with pytest.raises(maskrl.SettingsError, match=message):
        maskrl.from_rllib_config(config)


def test_one_key_does_not_change_the_meaning_of_another():
    config = {
        "lr": "3e-4",
        "entropy_coeff": [[0, 0.01], [1000, 0]],
        "env_config": {"config": {"seed": 5}},
    }
    settings = maskrl.from_rllib_config(config).settings
    assert settings["lr"] == settings["final_lr"] == 3e-4 and "seed" not in settings
