"""Dispatching with several agents: train one shared policy, load it, and act with one call.

Couriers on a ring of stations see the open orders, and each picks one or stays idle. A courier on
the road has an empty mask and gets no action. The environment has the interface of RLlib's
`MultiAgentEnv`; one that inherits from that class works unchanged.
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import maskrl

STATIONS, ORDERS, PATIENCE, SHIFT = 12, 5, 6, 60
IDLE = ORDERS


def distance(one: Any, other: Any) -> Any:
    return np.minimum((one - other) % STATIONS, (other - one) % STATIONS)


class Dispatch(gym.Env):
    """An order pays its fare, whatever its length. It lapses unless picked up in time."""

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        self.possible_agents = [f"courier_{i}" for i in range((config or {}).get("couriers", 3))]
        one = spaces.Dict(
            observations=spaces.Box(0, np.inf, (4 * ORDERS + 1,)),
            action_mask=spaces.Box(0, 1, (ORDERS + 1,), np.int8),
        )
        self.observation_spaces = dict.fromkeys(self.possible_agents, one)
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(ORDERS + 1))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.time = 0
        self.place = {x: int(self.np_random.integers(STATIONS)) for x in self.possible_agents}
        self.free_at = dict.fromkeys(self.possible_agents, 0)
        self.start, self.end, self.fare, self.deadline = np.zeros((4, ORDERS), int)
        self._replace_lapsed()
        return self._observe(), {}

    def step(self, actions: dict[str, int]) -> Any:
        rewards, masks = {}, {agent: self._mask(agent) for agent in actions}
        for agent, order in actions.items():
            if not masks[agent][order]:
                raise ValueError(f"{agent} may not take order {order}")
            if order != IDLE and self.deadline[order] > self.time:  # The first to ask gets it.
                self.free_at[agent] = self.time + self._duration(agent)[order]
                self.place[agent], self.deadline[order] = self.end[order], 0
                rewards[agent] = float(self.fare[order])
        self.time += 1
        self._replace_lapsed()
        return self._observe(), rewards, {"__all__": self.time == SHIFT}, {"__all__": False}, {}

    def _replace_lapsed(self) -> None:
        lapsed, draw = self.deadline <= self.time, self.np_random.integers
        self.start[lapsed], self.end[lapsed] = draw(STATIONS, size=(2, ORDERS))[:, lapsed]
        self.fare[lapsed] = draw(1, 10, ORDERS)[lapsed]
        self.deadline[lapsed] = self.time + draw(1, PATIENCE + 1, ORDERS)[lapsed]

    def _duration(self, agent: str) -> np.ndarray:
        return 1 + distance(self.place[agent], self.start) + distance(self.start, self.end)

    def _mask(self, agent: str) -> np.ndarray:
        in_time = self.time + distance(self.place[agent], self.start) <= self.deadline
        return (np.append(in_time, True) & (self.free_at[agent] <= self.time)).astype(np.int8)

    def _observe(self) -> dict[str, Any]:
        observations = {}
        for agent in self.possible_agents:
            duration, left = self._duration(agent), self.deadline - self.time
            features = [*self.fare, *duration, *self.fare / duration, *left, SHIFT - self.time]
            observations[agent] = {
                "observations": np.array(features, np.float32),
                "action_mask": self._mask(agent),
            }
        return observations


def greedy(observations: dict[str, Any]) -> dict[str, int]:
    """Each free courier in turn takes the best fare per minute that nobody has taken."""
    actions: dict[str, int] = {}
    for agent, obs in observations.items():
        rates = np.append(obs["observations"][2 * ORDERS : 3 * ORDERS], 1e-9) * obs["action_mask"]
        rates[[order for order in actions.values() if order != IDLE]] = 0
        actions[agent] = int(rates.argmax())
    return actions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600_000)
    parser.add_argument("--out", default="runs/dispatch")
    arguments = parser.parse_args()
    maskrl.PPO(
        Dispatch,
        policies="shared_policy",
        gamma=1.0,  # Discounting by decision would reward haste; the shift has a fixed length.
        total_steps=arguments.steps,
        seed=0,
        out=arguments.out,
        overwrite=True,
    ).learn(arguments.steps)

    team = maskrl.load(arguments.out)
    observations, _ = Dispatch().reset(seed=0)
    print("first actions", team.act(observations))
    for name, player in [("policy", team), ("greedy", greedy), ("random", "random")]:
        print(f"{name:8}", maskrl.evaluate(player, Dispatch, episodes=200))


if __name__ == "__main__":
    main()
