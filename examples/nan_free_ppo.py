"""PPO on a flat observation whose tail is a mask that is sometimes all zero.

The environment admits jobs to a cluster. Its 142 features come in nine groups of very different
scale, and the network reads each group with a layer of its own. The network never sees the mask,
so masking cannot make a NaN. With --break-it, the environment divides 0 by 0 once, to show what
the error says when a NaN comes from elsewhere.
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import maskrl

GROUPS = (1, 1, 10, 20, 10, 10, 30, 30, 30)
JOBS, MACHINES, TURNS = 30, 10, 100


class Admission(gym.Env):
    """Each turn, start one of 30 waiting jobs on the emptiest machine and earn its price.

    Only a job that fits is legal. When none does the mask is all zero, and the action is ignored.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (sum(GROUPS) + JOBS,), np.float32)
    action_space = gym.spaces.Discrete(JOBS)

    def __init__(self, break_at: int | None = None) -> None:
        self.break_at, self.steps = break_at, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.turn = self.idle_turns = 0
        self.load, self.started = np.zeros(MACHINES), np.zeros(MACHINES)
        self.earnings = np.zeros(20)
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, machine = 0.0, self.load.argmin()
        if not self.fits.any():
            self.idle_turns += 1
        elif not self.fits[action]:
            raise ValueError(f"job {action} does not fit")
        else:
            reward = self.price[action]
            self.load[machine] += self.size[action]
            self.started[machine] += 1
        self.load *= 0.93
        self.earnings = np.append(self.earnings[1:], reward)
        self.turn, self.steps = self.turn + 1, self.steps + 1
        return self._observe(), reward, self.turn == TURNS, False, {}

    def _observe(self) -> np.ndarray:
        self.size = self.np_random.uniform(450, 1000, JOBS)
        self.price = self.np_random.exponential(1.0, JOBS)
        room = 1000 - self.load
        self.fits = self.size <= room.max()
        per_job = self.load / np.maximum(self.started, 1)
        if self.steps == self.break_at:
            per_job[3] = np.nan
        groups = [self.turn], [room.max()], self.load, self.earnings, self.started, per_job
        jobs = self.size, self.price, self.price / self.size
        return np.concatenate([*groups, *jobs, self.fits], dtype=np.float32)


class GroupNet(nn.Module):
    """Gets the 142 features, standardised, and nothing else."""

    def __init__(self) -> None:
        super().__init__()
        self.groups = nn.ModuleList(nn.Linear(size, 2 * size) for size in GROUPS)
        self.mix = nn.Sequential(nn.Linear(2 * sum(GROUPS), 128), nn.Tanh())

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        pieces = zip(self.groups, features.split(GROUPS, dim=1), strict=True)
        return self.mix(torch.cat([layer(piece) for layer, piece in pieces], dim=1).tanh())


def idle_turns(episode: maskrl.EpisodeEnd) -> dict[str, float]:
    return {"idle_turns": episode.env.idle_turns}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--out", default="runs/admission", help="replaced on each run")
    parser.add_argument("--break-it", action="store_true")
    arguments = parser.parse_args()

    with maskrl.PPO(
        Admission,
        env_config={"break_at": 417 if arguments.break_it else None},
        mask="tail",
        on_empty_mask="allow_all",
        encoder=GroupNet,
        callbacks=[idle_turns],
        device="cuda" if torch.cuda.is_available() else "cpu",
        seed=0,
        out=arguments.out,
        overwrite=True,
        # On the right, the keys of an RLlib config with the same values.
        num_envs=16,
        rollout_steps=100,  # train_batch_size = 16 * 100
        minibatch_size=800,  # sgd_minibatch_size
        epochs=3,  # num_sgd_iter
        clip=0.1,  # clip_param
        max_grad_norm=40,  # grad_clip
        value_clip=10,  # vf_clip_param, which caps the squared error there and the change here
        gae_lambda=0.99,  # lambda
    ) as ppo:
        try:
            ppo.learn(steps=arguments.steps)
        except maskrl.NonFiniteError as error:
            raise SystemExit(f"NonFiniteError: {error}") from None

    policy = maskrl.load(arguments.out, encoder=GroupNet)
    print("policy       ", maskrl.evaluate(policy, Admission, callbacks=[idle_turns]))
    random = maskrl.evaluate("random", Admission, mask="tail", on_empty_mask="allow_all")
    print("random legal ", random)


if __name__ == "__main__":
    main()
