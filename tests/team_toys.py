"""Small environments with several agents. Each raises on an action that it did not ask for."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from tests.toys import box


class Play:
    """Follows a script, with RLlib's interface. An agent observes (the step, its own number).

    Each line is a dict with any of `due`, `waiting`, `pay`, `terminate`, `truncate` and `end`.
    """

    possible_agents: ClassVar = ["a", "b", "c", "d"]
    observation_space = spaces.Dict(x=box(2, low=0, high=99), action_mask=spaces.MultiBinary(3))
    action_space = spaces.Discrete(3)

    def __init__(self, script):
        self.script = script

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._observe(self.script[0]), {}

    def step(self, actions):
        assert set(actions) == set(self.script[self.t].get("due", "")), (self.t, actions)
        assert all(action != self.t % 3 for action in actions.values())
        self.t += 1
        line = self.script[self.t]
        flags = [
            dict.fromkeys(line.get(how, ""), True) | {"__all__": line.get("end") == how}
            for how in ("terminate", "truncate")
        ]
        return self._observe(line), line.get("pay", {}), *flags, {}

    def _observe(self, line):
        mask = np.int8(np.arange(3) != self.t % 3)
        return {
            agent: {"x": np.float32([self.t, "abcdz".index(agent)]), "action_mask": mask * is_due}
            for key, is_due in [("due", 1), ("waiting", 0), ("truncate", 0)]
            for agent in line.get(key, "")
        }


class Picks(ParallelEnv):
    """Each agent is shown which of its actions pays 1. `where` says how the masks are offered."""

    metadata: ClassVar = {"name": "picks"}

    def __init__(self, sizes=(4, 4), where="obs", length=5):
        self.possible_agents = [f"agent_{i}" for i in range(len(sizes))]
        self.sizes, self.where = dict(zip(self.possible_agents, sizes, strict=True)), where
        self.length, self.render_mode = length, None
        self.action_spaces = {agent: spaces.Discrete(n) for agent, n in self.sizes.items()}
        self.observation_spaces = {
            agent: spaces.Dict(x=box(n), action_mask=spaces.MultiBinary(n))
            if where == "obs"
            else box(n)
            for agent, n in self.sizes.items()
        }
        if where == "method":
            self.action_masks = lambda agent: self.masks[agent]
        if where == "dict":
            self.action_masks = lambda: self.masks

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.rng, self.t, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self._draw()

    def step(self, actions):
        assert all(self.masks[agent][actions[agent]] for agent in self.agents)
        rewards = {agent: float(actions[agent] == self.best[agent]) for agent in self.agents}
        self.t += 1
        observations, infos = self._draw()
        done, never = (dict.fromkeys(self.agents, x) for x in (self.t == self.length, False))
        self.agents = [] if self.t == self.length else self.agents
        return observations, rewards, done, never, infos

    def _draw(self):
        self.best = {agent: self.rng.integers(n) for agent, n in self.sizes.items()}
        self.masks, observations = {}, {}
        for agent, n in self.sizes.items():
            x = np.eye(n, dtype=np.float32)[self.best[agent]]
            self.masks[agent] = mask = np.int8((self.rng.random(n) < 0.6) | (x == 1))
            observations[agent] = {"x": x, "action_mask": mask} if self.where == "obs" else x
        infos = {
            x: {"action_mask": m} if self.where == "info" else {} for x, m in self.masks.items()
        }
        return observations, infos


class Duel(AECEnv):
    """A moves, then B. B wins by naming A's move, and otherwise draws. A may resign with 2."""

    def __init__(self):
        self.possible_agents = ["A", "B"]

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.shown = ["A", "B"], "A", 2
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys("AB", value) for value in (0, 0, False, False)
        )
        self.infos = {"A": {}, "B": {}}

    def observe(self, agent):
        return self.shown

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        if self.agent_selection == "A" and action != 2:
            self.shown, self.agent_selection = action, "B"
        else:
            won = int(action == self.shown)
            self.rewards, self.terminations = {"A": -won, "B": won}, dict.fromkeys("AB", True)
            self._accumulate_rewards()
