"""Each library's masked PPO, set up alike: separate tanh actor and critic, no early stopping."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from benchmarks.ray_loopback import ray_on_loopback
from benchmarks.workloads import Lookup, Workload

LR, CLIP, ENTROPY, GRADIENT_NORM = 3e-4, 0.2, 0.01, 0.5


def threads() -> int:
    """As `race` has set it for this process."""
    return int(os.environ.get("OMP_NUM_THREADS", 1))


@dataclass(frozen=True)
class Contestant:
    iterate: Callable[[], int]
    """One rollout and its update. Returns the steps taken so far."""
    act: Callable[[], Any] | None = None
    """One greedy action for a raw observation."""


@contextmanager
def maskrl(size: Workload, workers: int = 0) -> Iterator[Contestant]:
    """With its defaults for guards and for normalisation, which the peers leave off."""
    from maskrl import PPO

    config = {"workload": size}
    with PPO(
        Lookup,
        env_config=config,
        mask="obs.action_mask",
        num_envs=size.envs,
        rollout_steps=size.rollout_steps,
        minibatch_size=size.minibatch,
        epochs=size.epochs,
        hidden=(size.hidden, size.hidden),
        activation="tanh",
        lr=LR,
        clip=CLIP,
        entropy_coef=ENTROPY,
        max_grad_norm=GRADIENT_NORM,
        kl_coef=0.0,
        threads=threads(),
        workers=workers,
        seed=0,
        progress=False,
    ) as ppo:
        obs, _ = Lookup(config).reset(seed=0)
        policy = ppo.policy
        yield Contestant(lambda: ppo.learn(size.rollout).steps, lambda: policy.act(obs))


@contextmanager
def sb3_contrib(size: Workload, workers: int = 0) -> Iterator[Contestant]:
    """SubprocVecEnv has a process for each copy, so with workers there are that many copies."""
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    config = {"workload": size, "flat": True}
    copies = workers or size.envs
    model = MaskablePPO(
        "MlpPolicy",
        (SubprocVecEnv if workers else DummyVecEnv)([lambda: Lookup(config)] * copies),
        n_steps=size.rollout // copies,
        batch_size=size.minibatch,
        n_epochs=size.epochs,
        policy_kwargs={"net_arch": [size.hidden, size.hidden]},
        learning_rate=LR,
        clip_range=CLIP,
        ent_coef=ENTROPY,
        max_grad_norm=GRADIENT_NORM,
        device="cpu",
        seed=0,
    )
    env = Lookup(config)
    obs, mask = env.reset(seed=0)[0], env.action_masks()
    yield Contestant(
        lambda: model.learn(size.rollout, reset_num_timesteps=False).num_timesteps,
        lambda: model.predict(obs, action_masks=mask, deterministic=True),
    )
    model.get_env().close()


@contextmanager
def rllib(size: Workload, workers: int = 0) -> Iterator[Contestant]:
    """The new API stack with RLlib's own action-masking module."""
    with ray_on_loopback(cpus=workers + 1):
        from ray.rllib.algorithms.ppo import PPOConfig
        from ray.rllib.core.rl_module.rl_module import RLModuleSpec
        from ray.rllib.examples.rl_modules.classes.action_masking_rlm import (
            ActionMaskingTorchRLModule,
        )

        network = {
            "fcnet_hiddens": [size.hidden, size.hidden],
            "fcnet_activation": "tanh",
            "vf_share_layers": False,
        }
        algorithm = (
            PPOConfig()
            .environment(Lookup, env_config={"workload": size}, disable_env_checking=True)
            .env_runners(
                num_env_runners=workers, num_envs_per_env_runner=size.envs // (workers or 1)
            )
            .rl_module(
                rl_module_spec=RLModuleSpec(ActionMaskingTorchRLModule, model_config=network)
            )
            .training(
                train_batch_size_per_learner=size.rollout,
                minibatch_size=size.minibatch,
                num_epochs=size.epochs,
                lr=LR,
                clip_param=CLIP,
                entropy_coeff=ENTROPY,
                grad_clip=GRADIENT_NORM,
                use_kl_loss=False,
            )
            .debugging(seed=0, log_level="ERROR")
            .build_algo()
        )
        try:
            yield Contestant(lambda: int(algorithm.train()["num_env_steps_sampled_lifetime"]))
        finally:
            algorithm.stop()


CONTESTANTS = {"maskrl": maskrl, "sb3-contrib": sb3_contrib, "RLlib": rllib}
