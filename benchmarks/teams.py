"""Agent-steps a second beside RLlib, on the same masked `MultiAgentEnv` and network.

Each library runs in one process of its own, on one thread, and they take turns as in `speed`.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks import speed
from benchmarks.contestants import CLIP, ENTROPY, GRADIENT_NORM, LR, Contestant
from benchmarks.ray_loopback import ray_on_loopback

FEATURES, ACTIONS, HIDDEN, LENGTH = 32, 16, 64, 50
STEPS, MINIBATCH, EPOCHS = 50, 256, 4
DECISIONS_AT_ONCE = 100


def fleet_class() -> type:
    """Made on demand, so that Ray is first imported with its loopback settings in force."""
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class Fleet(MultiAgentEnv):
        """Looks everything up in tables, so that the libraries' own costs are what is timed."""

        def __init__(self, config: dict[str, Any]) -> None:
            super().__init__()
            self.agents = self.possible_agents = [f"agent_{i}" for i in range(config["agents"])]
            one = spaces.Dict(
                observations=spaces.Box(-9, 9, (FEATURES,)),
                action_mask=spaces.Box(0, 1, (ACTIONS,)),
            )
            self.observation_spaces = dict.fromkeys(self.agents, one)
            self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(ACTIONS))
            rng = np.random.default_rng(0)
            masks = np.float32((rng.random((997, ACTIONS)) < 0.5) | (np.arange(ACTIONS) == 0))
            features = np.float32(rng.standard_normal((997, FEATURES)))
            self._table = [
                {"observations": x, "action_mask": mask}
                for x, mask in zip(features, masks, strict=True)
            ]
            self._row = 0

        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            self._time = 0
            return self._observe(), {}

        def step(self, actions: dict[str, int]) -> Any:
            self._time += 1
            rewards = {agent: float(action % 2) for agent, action in actions.items()}
            ends = {"__all__": self._time == LENGTH}, {"__all__": False}
            return self._observe(), rewards, *ends, {}

        def _observe(self) -> dict[str, Any]:
            self._row += len(self.agents)
            return {x: self._table[(self._row + i) % 997] for i, x in enumerate(self.agents)}

    return Fleet


@contextmanager
def maskrl(agents: int) -> Iterator[Contestant]:
    from maskrl import PPO

    with PPO(
        fleet_class(),
        env_config={"agents": agents},
        mask="obs.action_mask",
        num_envs=DECISIONS_AT_ONCE // agents,
        rollout_steps=STEPS,
        minibatch_size=MINIBATCH,
        epochs=EPOCHS,
        hidden=(HIDDEN, HIDDEN),
        lr=LR,
        clip=CLIP,
        entropy_coef=ENTROPY,
        max_grad_norm=GRADIENT_NORM,
        kl_coef=0.0,
        threads=1,
        seed=0,
        progress=False,
    ) as ppo:
        yield Contestant(lambda: ppo.learn(1).steps)


@contextmanager
def rllib(agents: int) -> Iterator[Contestant]:
    with ray_on_loopback():
        from ray.rllib.algorithms.ppo import PPOConfig
        from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
        from ray.rllib.core.rl_module.rl_module import RLModuleSpec
        from ray.rllib.examples.rl_modules.classes.action_masking_rlm import (
            ActionMaskingTorchRLModule,
        )

        network = {
            "fcnet_hiddens": [HIDDEN] * 2,
            "fcnet_activation": "tanh",
            "vf_share_layers": False,
        }
        module = RLModuleSpec(ActionMaskingTorchRLModule, model_config=network)
        copies = DECISIONS_AT_ONCE // agents
        algorithm = (
            PPOConfig()
            .environment(fleet_class(), env_config={"agents": agents}, disable_env_checking=True)
            .env_runners(num_env_runners=0, num_envs_per_env_runner=copies)
            .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
            .rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"shared": module}))
            .training(
                train_batch_size_per_learner=STEPS * copies,  # Steps of the environment.
                minibatch_size=MINIBATCH,
                num_epochs=EPOCHS,
                lr=LR,
                clip_param=CLIP,
                entropy_coeff=ENTROPY,
                grad_clip=GRADIENT_NORM,
                use_kl_loss=False,
            )
            # Its check compares the minibatch, in agent-steps, with steps of the environment.
            .experimental(_validate_config=False)
            .debugging(seed=0, log_level="ERROR")
            .build_algo()
        )

        def iterate() -> int:
            return agents * int(algorithm.train()["num_env_steps_sampled_lifetime"])

        try:
            yield Contestant(iterate)
        finally:
            algorithm.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    turns, sizes = parser.parse_args().turns, (10, 100)
    makers = {
        f"{name} {agents}": partial(make, agents)
        for agents in sizes
        for name, make in [("maskrl", maskrl), ("RLlib", rllib)]
    }
    rates = speed.race(makers, speed.time_training, turns, 1.5)
    print("| agents | maskrl | RLlib | times RLlib |\n|---|---|---|---|")
    for agents in sizes:
        own = {name: rates[f"{name} {agents}"] for name in ("maskrl", "RLlib")}
        print(speed.row(str(agents), own, list(own)))


if __name__ == "__main__":
    main()
