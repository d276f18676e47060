"""Self-play on games that have been solved: Nim, and PettingZoo's tic-tac-toe."""

import argparse
import itertools
import time
from functools import cache, reduce
from operator import xor
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

import maskrl

HEAPS = (3, 4, 5)
TIC_TAC_TOE = "classic/tictactoe-v3"
LINES = [*np.arange(9).reshape(3, 3), *np.arange(9).reshape(3, 3).T, (0, 4, 8), (2, 4, 6)]


class Nim(AECEnv):
    """Whoever takes the last object wins. Action a takes a % 5 + 1 from heap a // 5."""

    def __init__(self) -> None:
        self.possible_agents = ["first", "second"]
        self._observations = spaces.Dict(
            heaps=spaces.MultiDiscrete(np.add(HEAPS, 1)), action_mask=spaces.MultiBinary(15)
        )
        self._actions = spaces.Discrete(15)

    def observation_space(self, agent: str) -> spaces.Space:
        return self._observations

    def action_space(self, agent: str) -> spaces.Space:
        return self._actions

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.heaps = np.array(POSITIONS[np.random.default_rng(seed).integers(len(POSITIONS))])
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, value) for value in (0.0, 0.0, False, False)
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        return nim_observation(self.heaps)

    def step(self, action: int | None) -> None:
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.heaps = after_move(self.heaps, action)
        self.agent_selection = other = "second" if mover == "first" else "first"
        if not self.heaps.any():
            self.rewards, self.terminations = {mover: 1.0, other: -1.0}, {mover: True, other: True}
            self._accumulate_rewards()


POSITIONS = list(itertools.product(*(range(size + 1) for size in HEAPS)))[1:]


def nim_observation(heaps: Any) -> dict[str, np.ndarray]:
    mask = np.arange(5) < np.array(heaps)[:, None]
    return {"heaps": np.array(heaps), "action_mask": mask.ravel().astype(np.int8)}


def after_move(heaps: Any, action: Any) -> np.ndarray:
    left = np.array(heaps) - (np.arange(3) == action // 5) * (action % 5 + 1)
    if left.min() < 0:
        raise ValueError(f"illegal action {action} at {heaps}")
    return left


def nim_mistakes(policy: maskrl.Policy) -> tuple[int, int]:
    """(won positions that the policy throws away, won positions). A winner leaves a sum of 0."""
    won = [heaps for heaps in POSITIONS if reduce(xor, heaps)]
    moves = policy.act_batch([nim_observation(heaps) for heaps in won])
    left = map(after_move, won, moves)
    return sum(bool(reduce(xor, heaps)) for heaps in left), len(won)


@cache
def move_values(board: tuple[int, ...]) -> dict[int, int]:
    """Each free square's value to the mover, whose marks are 1 and the other's -1."""
    values = {}
    for square in (x for x in range(9) if not board[x]):
        after = [1 if x == square else mark for x, mark in enumerate(board)]
        if any(all(after[x] == 1 for x in line) for line in LINES):
            values[square] = 1
        else:
            values[square] = -max(move_values(tuple(-x for x in after)).values(), default=0)
    return values


def perfect_player(obs: dict[str, np.ndarray]) -> int:
    planes = obs["observation"].astype(int)
    values = move_values(tuple((planes[..., 0] - planes[..., 1]).ravel().tolist()))
    return int(np.random.choice([x for x in values if values[x] == max(values.values())]))


def trained(env: Any, steps: int, seed: int, **settings: Any) -> tuple[maskrl.Team, float]:
    started = time.perf_counter()
    fixed = {"self_play": True, "total_steps": steps, "eval_every": steps, "progress": False}
    with maskrl.PPO(env, seed=seed, **fixed, **settings) as ppo:
        return ppo.learn(steps).policy, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    for seed in parser.parse_args().seeds:
        team, seconds = trained(Nim, 600_000, seed, entropy_coef=0.4, pool_share=0.2)
        mistakes, positions = nim_mistakes(team["shared"])
        print(f"Nim, seed {seed}, {seconds:.0f} s: {mistakes} of {positions} won positions lost")
        team, seconds = trained(TIC_TAC_TOE, 400_000, seed, entropy_coef=0.2)
        result = maskrl.evaluate(team, TIC_TAC_TOE, opponent=perfect_player, episodes=1000)
        print(f"Tic-tac-toe, seed {seed}, {seconds:.0f} s: {result}", flush=True)


if __name__ == "__main__":
    main()
