"""Remember a cue through a corridor whose masks keep changing, then open the door it named.

The optimum is 1. Without memory, the best one can do is to guess among the open doors.
"""

import argparse
from typing import Any

import gymnasium as gym

import maskrl

DOORS = 4
CORRIDOR, HALL = DOORS, DOORS + 1


class Recall(gym.Env):
    observation_space = gym.spaces.Discrete(DOORS + 2)
    action_space = gym.spaces.Discrete(DOORS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(DOORS))
        self.steps_left = int(self.np_random.integers(4, 9))
        return self.cue, self._info()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        if not self.mask[action]:
            raise ValueError(f"door {action} is shut")
        if not self.steps_left:
            return HALL, float(action == self.cue), True, False, {}
        self.steps_left -= 1
        return CORRIDOR if self.steps_left else HALL, 0.0, False, False, self._info()

    def _info(self) -> dict:
        self.mask = self.np_random.random(DOORS) < 0.6
        self.mask[self.np_random.integers(DOORS) if self.steps_left else self.cue] = True
        return {"action_mask": self.mask}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80_000)
    steps = parser.parse_args().steps

    remembering = maskrl.PPO(Recall, memory="lstm", seed=0).learn(steps).policy
    forgetting = maskrl.PPO(Recall, seed=0, progress=False).learn(steps).policy

    print("with memory   ", maskrl.evaluate(remembering, Recall, episodes=300))
    print("without memory", maskrl.evaluate(forgetting, Recall, episodes=300))


if __name__ == "__main__":
    main()
