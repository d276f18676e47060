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
            observations=spaces.Box(0, np.inf, (4 * ORDERS,)),
            action_mask=spaces.Box(0, 1, (ORDERS + 1,), np.int8),
        )
        self.observation_spaces = dict.fromkeys(self.possible_agents, one)
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(ORDERS + 1))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.time = 0
        self.place = self.np_random.integers(STATIONS, size=len(self.possible_agents))
        self.free_at = np.zeros_like(self.place)
        self.start, self.end, self.fare, self.deadline = np.zeros((4, ORDERS), int)
        self._replace_lapsed()
        return self._observe(), {}

    def step(self, actions: dict[str, int]) -> Any:
        rewards = {}
        for agent, order in actions.items():
            i = self.possible_agents.index(agent)
            if not self.masks[i, order]:
                raise ValueError(f"{agent} may not take order {order}")
            if order != IDLE and self.deadline[order] > self.time:  # The first to ask gets it.
                self.free_at[i] = self.time + self.duration[i, order]
                self.place[i], self.deadline[order] = self.end[order], 0
                rewards[agent] = float(self.fare[order])
        self.time += 1
        self._replace_lapsed()
        return self._observe(), rewards, {"__all__": self.time == SHIFT}, {"__all__": False}, {}

    def _replace_lapsed(self) -> None:
        for order in np.flatnonzero(self.deadline <= self.time):
            start, end, fare, wait = self.np_random.integers([STATIONS, STATIONS, 9, PATIENCE])
            self.start[order], self.end[order] = start, end
            self.fare[order], self.deadline[order] = 1 + fare, self.time + 1 + wait

    def _observe(self) -> dict[str, Any]:
        approach = distance(self.place[:, None], self.start)
        self.duration = 1 + approach + distance(self.start, self.end)
        self.masks = np.ones((len(self.place), ORDERS + 1), np.int8)
        self.masks[:, :ORDERS] = self.time + approach <= self.deadline
        self.masks[self.free_at > self.time] = 0
        features = np.empty((len(self.place), 4, ORDERS), np.float32)
        features[:, 0], features[:, 1] = self.fare / self.duration, self.duration
        features[:, 2], features[:, 3] = self.deadline - self.time, SHIFT - self.time
        return {
            agent: {"observations": features[i].ravel(), "action_mask": self.masks[i]}
            for i, agent in enumerate(self.possible_agents)
        }


def greedy(observations: dict[str, Any]) -> dict[str, int]:
    """Each free courier in turn takes the best fare per minute that nobody has taken."""
    actions: dict[str, int] = {}
    for agent, obs in observations.items():
        rates = np.append(obs["observations"][:ORDERS], 1e-9) * obs["action_mask"]
        rates[[order for order in actions.values() if order != IDLE]] = 0
        actions[agent] = int(rates.argmax())
    return actions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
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
