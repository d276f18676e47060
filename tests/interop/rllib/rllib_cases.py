"""Has the installed RLlib write checkpoints, and say what they compute.

This needs no maskrl, so that it can also run beside an older Ray:

    python -m tests.interop.rllib.rllib_cases FOLDER
    MASKRL_RLLIB_CASES=FOLDER python -m pytest tests/interop/rllib/test_checkpoint.py
"""

import pickle
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from benchmarks.ray_loopback import ray_on_loopback

FEATURES = spaces.Box(-1, 1, (4,))
MASKED = spaces.Dict(observations=FEATURES, action_mask=spaces.Box(0, 1, (5,)))
NESTED = spaces.Dict([("z", spaces.Discrete(3)), ("a", FEATURES)])
RANGE = spaces.Box(np.float32([0, -3]), np.float32([10, -1]))
PARAMETRIC = spaces.Dict(
    cart=FEATURES, avail_actions=spaces.Box(-1, 1, (5, 2)), action_mask=MASKED["action_mask"]
)
FIVE = spaces.Discrete(5)
SHIP = spaces.Dict([("thrust", RANGE), ("rotate", spaces.Discrete(3))])


class Case(NamedTuple):
    """One algorithm for RLlib to build and save."""

    algorithm: str
    observation_space: spaces.Space
    action_space: spaces.Space
    model_config: dict
    normalize_actions: bool = True
    has_filter: bool = False


# Names that start with "old" use the old API stack.
CASES = {
    "masked": Case("PPO", MASKED, FIVE, {"fcnet_hiddens": [7, 9, 5], "fcnet_activation": "relu"}),
    "masked-parts": Case("PPO", MASKED, spaces.MultiDiscrete([2, 3]), {"vf_share_layers": True}),
    "heads": Case("PPO", FEATURES, FIVE, {"fcnet_activation": "swish", "head_fcnet_hiddens": [6]}),
    "box": Case("PPO", FEATURES, RANGE, {"log_std_clip_param": 0.5}),
    "box-free": Case("PPO", FEATURES, RANGE, {"free_log_std": True}, normalize_actions=False),
    "flattened": Case("PPO", NESTED, SHIP, {"fcnet_activation": "elu"}),
    "bc": Case("BC", FEATURES, RANGE, {}),
    "marwil": Case("MARWIL", FEATURES, spaces.MultiDiscrete([4, 2]), {}),
    "old-masked": Case(
        "PPO", MASKED, FIVE, {"fcnet_activation": "relu", "post_fcnet_hiddens": [6]}
    ),
    "old-128": Case("PPO", spaces.Box(0, 1, (128,)), FIVE, {"fcnet_activation": "relu"}),
    "old-box": Case("PPO", NESTED, RANGE, {"vf_share_layers": True}),
    "old-complex": Case("PPO", NESTED, FIVE, {"post_fcnet_hiddens": [6]}),
    "filter": Case("PPO", FEATURES, FIVE, {}, has_filter=True),
    "filter-flattened": Case("PPO", NESTED, FIVE, {}, has_filter=True),
    "old-filter": Case("PPO", NESTED, FIVE, {}, has_filter=True),
}
CUSTOM = {"old-parametric": Case("PPO", PARAMETRIC, FIVE, {})}
"""The cases that open only with `network=`."""
REFUSED = ["use_lstm", "OwnModule"]


class RandomEnv(gym.Env):
    """An environment of one step, with random observations from the spaces in its config."""

    def __init__(self, config):
        self.observation_space, self.action_space = config["spaces"]

    def reset(self, *, seed=None, options=None):
        obs = self.observation_space.sample()
        if isinstance(obs, dict) and "action_mask" in obs:
            obs["action_mask"] = np.float32(np.random.permutation(5) != 0)
        if self.observation_space == NESTED:  # The old stack sorts any other dict, and fails.
            obs = OrderedDict(obs)
        return obs, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def rllib_config(name, case):
    from ray.rllib.algorithms import bc, marwil, ppo
    from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.rllib.examples._old_api_stack.models import parametric_actions_model
    from ray.rllib.examples._old_api_stack.models.action_mask_model import TorchActionMaskModel
    from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

    config_classes = {"PPO": ppo.PPOConfig, "BC": bc.BCConfig, "MARWIL": marwil.MARWILConfig}
    config = config_classes[case.algorithm]()
    config.environment(
        RandomEnv,
        env_config={"spaces": (case.observation_space, case.action_space)},
        disable_env_checking=True,
        normalize_actions=case.normalize_actions,
    )
    config.env_runners(num_env_runners=0, rollout_fragment_length=20).debugging(log_level="ERROR")
    model = {"fcnet_hiddens": [8, 8]} | case.model_config
    is_masked = case.observation_space is MASKED
    if name.startswith("old"):
        config.api_stack(
            enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
        )
        model["custom_model"] = TorchActionMaskModel if is_masked else None
        if case.observation_space is PARAMETRIC:
            model["custom_model"] = parametric_actions_model.TorchParametricActionsModel
        config.env_runners(observation_filter="MeanStdFilter" if case.has_filter else "NoFilter")
        config.experimental(_disable_preprocessor_api=name == "old-complex")
        return config.training(model=model)

    def connectors(*_):
        flatten = [FlattenObservations()] if case.observation_space is NESTED else []
        return flatten + ([MeanStdFilter(clip_by_value=1.2)] if case.has_filter else [])

    if case.observation_space is NESTED or case.has_filter:
        config.env_runners(env_to_module_connector=connectors)
    module = ActionMaskingTorchRLModule if is_masked else None
    return config.rl_module(model_config=model, rl_module_spec=RLModuleSpec(module))


def add_noise(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.3 * torch.randn_like(parameter)


def fitted_filter(trainer, is_old_stack):
    """Let the algorithm's MeanStdFilter see some observations, and return it."""
    if is_old_stack:
        trainer.env_runner.sample()
        return trainer.env_runner.filters["default_policy"]
    trainer.env_runner.sample(num_timesteps=20)
    connectors = trainer.env_runner._env_to_module.connectors
    (connector,) = [x for x in connectors if type(x).__name__ == "MeanStdFilter"]
    return connector._filters[None]


def rllib_outputs(config, module, observation_space, action_space, obs_filter=None):
    """Return rows of (observation, drawn action, its log-probability, greedy action, value)."""
    import tree
    from ray.rllib.models import ModelCatalog
    from ray.rllib.utils.numpy import flatten_inputs_to_1d_tensor
    from ray.rllib.utils.spaces import space_utils

    struct = space_utils.get_base_struct_from_space(action_space)
    to_env = space_utils.unsquash_action if config.normalize_actions else space_utils.clip_action
    rows = []
    env = RandomEnv({"spaces": (observation_space, action_space)})
    for _ in range(8):
        obs = seen = env.reset()[0]
        if hasattr(module, "dist_class"):
            if not (config._disable_preprocessor_api or config.model["custom_model"]):
                preprocessor = ModelCatalog.get_preprocessor_for_space(observation_space)
                seen = np.float32(preprocessor.transform(obs))
        elif observation_space is NESTED:
            seen = flatten_inputs_to_1d_tensor(obs, dict(NESTED), batch_axis=False)
        if obs_filter is not None:
            seen = obs_filter(seen, update=False)

        def batch(seen=seen):
            return {"obs": tree.map_structure(lambda x: torch.tensor(x)[None], seen)}

        if hasattr(module, "dist_class"):
            distribution = module.dist_class(module.model(batch())[0], module.model)
            value = module.model.value_function()
            greedy = distribution.deterministic_sample()
        else:
            logits = module.forward_exploration(batch())["action_dist_inputs"]
            distribution = module.get_exploration_action_dist_cls().from_logits(logits)
            value = module.compute_values(batch()) if hasattr(module, "vf") else torch.zeros(1)
            greedy = distribution.to_deterministic().sample()
        drawn = distribution.sample()
        if isinstance(action_space, spaces.MultiDiscrete):
            greedy = greedy.reshape(1, -1)  # Ray 2.44 has the parts first.
        plain, best = tree.map_structure(lambda x: x[0].detach().numpy(), (drawn, greedy))
        rows.append(
            (obs, plain, distribution.logp(drawn).item(), to_env(best, struct), value.item())
        )
    return rows


def write_case(name, case, folder):
    algorithm, observation_space, action_space, *_ = case
    config = rllib_config(name, case)
    if algorithm != "PPO":
        import pyarrow as pa
        import pyarrow.parquet

        log = folder.with_suffix(".parquet")
        pyarrow.parquet.write_table(pa.table({"obs": [0]}), log)
        config.environment(observation_space=observation_space, action_space=action_space)
        config.offline_data(input_=[str(log)], dataset_num_iters_per_learner=1)
    trainer = config.build_algo()
    if name.startswith("old"):
        module = trainer.get_policy()
        add_noise(module.model)
    else:
        module = trainer.learner_group._learner.module["default_policy"]
        add_noise(module)
    obs_filter = fitted_filter(trainer, name.startswith("old")) if case.has_filter else None
    trainer.save(str(folder))
    folder.with_suffix(".truth").write_bytes(
        pickle.dumps(rllib_outputs(config, module, observation_space, action_space, obs_filter))
    )
    trainer.stop()


def write_team(folder, names):
    from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
    from ray.rllib.env.multi_agent_env import make_multi_agent

    config = rllib_config("team", Case("PPO", MASKED, FIVE, {}))
    config.environment(make_multi_agent(RandomEnv), env_config={"num_agents": 2})
    config.multi_agent(policies=set(names), policy_mapping_fn=lambda agent, *_, **__: names[-agent])
    specs = dict.fromkeys(names, config._rl_module_spec)
    trainer = config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs)).build_algo()
    modules = trainer.learner_group._learner.module
    for name in names:
        add_noise(modules[name])
    trainer.save(str(folder))
    truth = {name: rllib_outputs(config, modules[name], MASKED, FIVE) for name in names}
    folder.with_suffix(".truth").write_bytes(pickle.dumps(truth))
    trainer.stop()


def write_refused(name, folder):
    from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec

    class OwnModule(DefaultPPOTorchRLModule):
        pass

    config = rllib_config(name, Case("PPO", FEATURES, FIVE, {"use_lstm": name == "use_lstm"}))
    if name == "OwnModule":
        config.rl_module(rl_module_spec=RLModuleSpec(OwnModule))
    trainer = config.build_algo()
    trainer.save(str(folder))
    trainer.stop()


def write_all(root):
    def write():
        for name, case in (CASES | CUSTOM).items():
            write_case(name, case, root / name)
        write_team(root / "one", ["shared_policy"])
        write_team(root / "two", ["left", "right"])
        for name in REFUSED:
            write_refused(name, root / name)

    torch.manual_seed(0)
    # Each connector of RLlib looks up the source of its whole stack. A new thread's is short.
    with ray_on_loopback(cpus=2), ThreadPoolExecutor(1) as thread:
        thread.submit(write).result()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    write_all(Path(sys.argv[1]).resolve())
