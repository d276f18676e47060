"""Checkpoints in the layouts of Ray 2.7, 2.31 and 2.37, written here without those versions."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.utils.serialization import gym_space_to_dict, space_to_dict
from torch import nn

import maskrl

PPO_MODULE = "ray.rllib.algorithms.ppo.torch.ppo_torch_rl_module.PPOTorchRLModule"
MASKING_MODULE = "ray.rllib.examples.rl_module.action_masking_rlm.TorchActionMaskRLM"
CONNECTORS = "ray.rllib.connectors.env_to_module"
BOX = spaces.Box(-9, 9, (2,))
MASKED = spaces.Dict(action_mask=spaces.Box(0, 1, (3,)), observations=BOX)
ACTIONS = spaces.Discrete(3)
MODEL = {"fcnet_activation": "relu", "post_fcnet_activation": "tanh"}
OBS = np.array([1, -2], np.float32)

_RANDOM = np.random.default_rng(0)
LAYERS = {
    "encoder.actor_encoder.net.mlp.0": (4, 2),
    "pi.net.mlp.0": (5, 4),
    "pi.net.mlp.2": (3, 5),
}
WEIGHTS = {
    f"{layer}.{kind}": _RANDOM.normal(size=size).astype(np.float32)
    for layer, shape in LAYERS.items()
    for kind, size in [("weight", shape), ("bias", shape[0])]
}


def expected(obs, mask=1):
    """Return the probabilities of WEIGHTS under MODEL's activations."""
    for layer, activation in zip(LAYERS, [lambda x: x.clip(0), np.tanh, np.exp], strict=True):
        obs = activation(WEIGHTS[f"{layer}.weight"] @ obs + WEIGHTS[f"{layer}.bias"])
    return obs * mask / (obs * mask).sum()


class Named:
    """A class that is pickled by its full name, and need not exist."""

    def __init__(self, full_name):
        self.module, _, self.name = full_name.rpartition(".")


class NamingPickler(pickle._Pickler):
    def save(self, value, save_persistent_id=True):
        if isinstance(value, Named):
            self.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        else:
            super().save(value, save_persistent_id)


def dump(file, value):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        NamingPickler(stream).dump(value)


def dump_part(folder, full_name, *args):
    constructor = {"class": Named(full_name), "ctor_args_and_kwargs": (args, {})}
    dump(folder / "class_and_ctor_args.pkl", constructor)


def write_2_7(folder, module_class, space):
    config = {
        "model": MODEL,
        "_enable_rl_module_api": True,
        "rl_module_spec": SimpleNamespace(module_class=Named(module_class)),
    }
    policy_spec = {
        "policy_class": "PPOTorchPolicy",
        "config": config,
        "observation_space": space_to_dict(space),
        "action_space": space_to_dict(ACTIONS),
    }
    dump(folder / "policy_state.pkl", {"policy_spec": policy_spec, "weights": WEIGHTS})
    return folder


def write_2_31(folder, connector=None):
    config = SimpleNamespace(
        framework_str="torch", normalize_actions=True, _env_to_module_connector=connector
    )
    dump(folder / "algorithm_state.pkl", {"config": config})
    module = folder / "learner" / "module_state" / "default_policy"
    (module / "module_state_dir").mkdir(parents=True)
    torch.save(WEIGHTS, module / "module_state_dir" / "module_state.pt")
    module_config = {
        "observation_space": gym_space_to_dict(BOX),
        "action_space": gym_space_to_dict(ACTIONS),
        "model_config_dict": MODEL,
        "catalog_class_path": "ray.rllib.algorithms.ppo.ppo_catalog.PPOCatalog",
    }
    metadata = {"module_spec_dict": {"module_class": PPO_MODULE, "module_config": module_config}}
    (module / "rl_module_metadata.json").write_text(json.dumps(metadata))
    return folder


def test_ray_2_7s_default_module_and_masking_example_open(tmp_path):
    policy = maskrl.load(write_2_7(tmp_path / "default", PPO_MODULE, BOX))
    np.testing.assert_allclose(policy.probs([OBS])[0], expected(OBS), atol=1e-6)

    policy = maskrl.load(write_2_7(tmp_path / "masked", MASKING_MODULE, MASKED))
    mask = np.array([1, 0, 1], np.float32)
    probs = policy.probs([{"observations": OBS, "action_mask": mask}])[0]
    np.testing.assert_allclose(probs, expected(OBS, mask), atol=1e-6)


class SameNames(nn.Module):
    def __init__(self):
        super().__init__()
        actor_encoder = nn.ModuleDict({"net": mlp(nn.Linear(2, 4), nn.ReLU())})
        self.encoder = nn.ModuleDict({"actor_encoder": actor_encoder})
        self.pi = nn.ModuleDict({"net": mlp(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))})

    def forward(self, obs):
        return self.pi.net.mlp(self.encoder.actor_encoder.net.mlp(obs["observations"]))


def mlp(*layers):
    return nn.ModuleDict({"mlp": nn.Sequential(*layers)})


def test_a_custom_module_of_ray_2_7_is_named_and_keeps_its_mask(tmp_path):
    write_2_7(tmp_path, "models.Mine", MASKED)
    with pytest.raises(maskrl.CheckpointError, match=r"the module models\.Mine"):
        maskrl.load(tmp_path)
    mask = np.array([0, 1, 1], np.float32)
    policy = maskrl.load(tmp_path, network=SameNames)
    probs = policy.probs([{"observations": OBS, "action_mask": mask}])[0]
    np.testing.assert_allclose(probs, expected(OBS, mask), atol=1e-6)


def test_ray_2_31_opens_unless_it_had_a_connector(tmp_path):
    policy = maskrl.load(write_2_31(tmp_path / "plain"))
    np.testing.assert_allclose(policy.probs([OBS])[0], expected(OBS), atol=1e-6)
    with pytest.raises(maskrl.CheckpointError, match="a custom env_to_module_connector"):
        maskrl.load(write_2_31(tmp_path / "filtered", connector=Named("train.make_filter")))


@pytest.mark.parametrize("filters_first", [True, False])
def test_the_order_of_ray_2_37s_connectors_is_told_by_their_spaces(filters_first, tmp_path):
    env_space = spaces.Dict(a=spaces.Box(-9, 9, (1,)), b=spaces.Box(-9, 9, (1,)))
    dump_part(tmp_path, "ray.rllib.algorithms.ppo.ppo.PPO", {})
    module = tmp_path / "learner_group" / "learner" / "rl_module" / "default_policy"
    config = SimpleNamespace(observation_space=BOX, action_space=ACTIONS, model_config_dict=MODEL)
    dump_part(module, PPO_MODULE, config)
    dump(module / "module_state.pt", WEIGHTS)

    pipeline = tmp_path / "env_runner" / "env_to_module_connector"
    dump_part(pipeline, f"{CONNECTORS}.EnvToModulePipeline", env_space)
    dump_part(pipeline / "FlattenObservations", f"{CONNECTORS}.FlattenObservations", env_space)
    filter_space = env_space if filters_first else BOX
    dump_part(pipeline / "MeanStdFilter", f"{CONNECTORS}.MeanStdFilter", filter_space)
    mean, std = np.array([3.0, -1.0]), np.array([2.0, 4.0])
    parts = [slice(0, 1), slice(1, 2)] if filters_first else [slice(0, 2)]
    running = [{"num_pushes": 2, "mean_array": mean[x], "std_array": std[x] ** 2} for x in parts]
    state = {"running_stats": running, "de_mean_to_zero": True, "de_std_to_one": True}
    dump(pipeline / "MeanStdFilter" / "state.pkl", {None: state})

    probs = maskrl.load(tmp_path).probs([{"a": OBS[:1], "b": OBS[1:]}])[0]
    np.testing.assert_allclose(probs, expected((OBS - mean) / std), atol=1e-5)
