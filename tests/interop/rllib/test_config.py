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


def test_every_key_is_accounted_for_and_the_settings_train(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 16)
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
    [
        ({"run": "DQN"}, "for DQN"),
        ({"n_step": 3}, "DQN or SAC"),
        ({"lr": [1, 2]}, "pairs of step"),
        (3, "is 3"),
    ],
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


def reported(converted):
    return {*converted.carried, *converted.different, *converted.left_out}


def test_only_what_was_set_in_rllibs_objects_is_reported():
    from ray.rllib.algorithms.marwil import MARWILConfig
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    converted = maskrl.from_rllib_config(MARWILConfig().training(beta=0.5, lr=0.01, gamma=0.9))
    assert converted.settings == {"beta": 0.5, "lr": 0.01, "gamma": 0.9}
    assert reported(converted) == {"beta", "lr", "gamma"}
    config = PPOConfig().rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[8]))
    assert reported(maskrl.from_rllib_config(config)) == {"fcnet_hiddens"}


def test_a_search_space_is_reported_and_the_rest_converted():
    from ray import tune

    searched = {
        "lr": tune.loguniform(1e-5, 1e-3),
        "num_workers": tune.grid_search([1, 2]),
        "entropy_coeff": [[0, tune.uniform(0, 1)], [10, 0]],
        "env_config": {"size": tune.choice([1, 2])},
        "model_config": tune.grid_search([{}, {}]),
    }
    model = {"fcnet_hiddens": [tune.choice([8, 16])], "fcnet_activation": "relu"}
    converted = maskrl.from_rllib_config(searched | {"gamma": 0.9, "model": model})
    assert converted.settings == {"gamma": 0.9, "activation": "relu"}
    assert converted.different.keys() == {*searched, "fcnet_hiddens"}


@pytest.mark.parametrize(
    ("config", "settings", "note"),
    [
        ({"minibatch_size": 64, "num_learners": 4}, {"minibatch_size": 256}, "4 times"),
        ({"fcnet_hiddens": [8], "post_fcnet_hiddens": [4]}, {"hidden": [8, 4]}, "follow"),
        ({"head_fcnet_hiddens": [4]}, {"hidden": [256, 256, 4]}, "RLlib's default"),
        ({"num_workers": 10_000}, {"workers": 10_000}, "cores"),
        ({"multiagent": {"count_steps_by": "agent_steps"}}, {}, "number of agents"),
        ({"run": "BC", "actions_in_input_normalized": True}, {"normalized_actions": True}, "True"),
        (
            {"lr": [[0, 0.1], [100, 0]], "entropy_coeff": [[0, 1], [900, 0]]},
            {
                "lr": 0.1,
                "final_lr": 0,
                "entropy_coef": 1,
                "final_entropy_coef": 0,
                "total_steps": 900,
            },
            "at step 900 and not 100",
        ),
    ],
)
def test_a_key_keeps_its_meaning(config, settings, note):
    converted = maskrl.from_rllib_config(config)
    assert converted.settings == settings and note in str(converted)
    assert not converted.left_out


def test_a_config_given_to_a_trainer_points_to_the_converter():
    with pytest.raises(maskrl.SettingsError, match="from_rllib_config"):
        maskrl.PPO(Pick, config={"lr": 1})


def test_a_model_that_rllib_ignored_or_saved_as_text_is_reported_and_not_carried():
    params = {
        "enable_rl_module_and_learner": True,
        "model": {"fcnet_hiddens": [256, 256], "fcnet_activation": "tanh"},
        "_model_config": "DefaultModelConfig(fcnet_hiddens=[8], fcnet_activation='relu')",
    }
    converted = maskrl.from_rllib_config(params)
    assert not converted.settings and converted.different.keys() == {"model", "_model_config"}
    earlier = params | {"_model_config": {}, "_model_config_dict": {"fcnet_hiddens": [8]}}
    assert maskrl.from_rllib_config(earlier).settings == {"hidden": [8]}


def test_without_gae_lambda_is_one_and_a_flag_named_eval_is_no_search():
    config = {"use_gae": False, "lambda": 0.9, "env_config": {"eval": True}}
    converted = maskrl.from_rllib_config(config)
    assert converted.settings == {"gae_lambda": 1.0, "env_config": {"eval": True}}
    assert "lambda" in converted.different
