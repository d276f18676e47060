"""Masks against penalties as the action space grows."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import maskrl

STATES, LEGAL, LENGTH = 32, 8, 20
SIZES = [8, 32, 128, 512, 2048]
PENALTIES = {"masked": None, "penalty of 0.1": 0.1, "penalty of 1": 1.0}


class Needle(gym.Env):
    """Each state has 8 legal actions, of which one pays 1. The state tells which they are.

    With a `penalty` there is no mask, and an illegal action costs that much.
    """

    def __init__(self, actions: int, penalty: float | None = None) -> None:
        rng, self.penalty = np.random.default_rng(0), penalty
        legal = np.array([rng.choice(actions, LEGAL, replace=False) for _ in range(STATES)])
        self.masks, self.paying = np.zeros((STATES, actions), np.int8), legal[:, 0]
        np.put_along_axis(self.masks, legal, 1, 1)
        self.observation_space, self.action_space = (
            gym.spaces.Discrete(STATES),
            gym.spaces.Discrete(actions),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.t = 0
        return self._draw()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        is_legal, self.t = self.masks[self.state, action], self.t + 1
        reward = float(action == self.paying[self.state]) if is_legal else -self.penalty
        state, info = self._draw()
        return state, reward, self.t == LENGTH, False, info

    def _draw(self) -> tuple[int, dict]:
        self.state = int(self.np_random.integers(STATES))
        return self.state, {"action_mask": self.masks[self.state]} if self.penalty is None else {}


def score(actions: int, penalty: float | None, seed: int, steps: int) -> float:
    """The share of states in which the greedy policy takes the paying action."""
    env, mask = partial(Needle, actions, penalty), None if penalty is None else "none"
    policy = maskrl.PPO(env, mask=mask, gamma=0.5, seed=seed, progress=False).learn(steps).policy
    masks = env().masks if penalty is None else None
    return float(np.mean(policy.act_batch(range(STATES), mask=masks) == env().paying))


def draw(scores: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 2.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for (name, own), colour in zip(scores.items(), ["#0072b2", "#d55e00", "#e69f00"], strict=True):
        axes.plot(SIZES, 100 * own.mean(1), "o-", color=colour, label=name)
        axes.fill_between(SIZES, 100 * own.min(1), 100 * own.max(1), color=colour, alpha=0.15)
    axes.set(
        xscale="log",
        xlabel="actions, of which 8 are legal",
        ylabel="% of states solved",
        ylim=(0, 105),
    )
    axes.set_xticks(SIZES, map(str, SIZES))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(path, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--picture", type=Path)
    arguments, scores = parser.parse_args(), {}
    print(f"| actions | {' | '.join(map(str, SIZES))} |\n" + "|---" * (len(SIZES) + 1) + "|")
    for name, penalty in PENALTIES.items():
        scores[name] = np.array(
            [[score(n, penalty, x, arguments.steps) for x in arguments.seeds] for n in SIZES]
        )
        print(f"| {name} | {' | '.join(f'{x:.0%}' for x in scores[name].mean(1))} |", flush=True)
    if arguments.picture:
        draw(scores, arguments.picture)


if __name__ == "__main__":
    main()
