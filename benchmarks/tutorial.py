"""The figures behind docs/tutorial.md.

python -m benchmarks.tutorial tune     the grid search for the heuristic's two constants
python -m benchmarks.tutorial curve    the learning curve, as docs/tutorial.png
"""

import argparse
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

import maskrl
from examples import servers

BASES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
SLOPES = (0.0, 0.02, 0.04, 0.06, 0.08, 0.1)
TUNING_SEED = 1
"""The comparison plays the episodes of seed 0, so the heuristic is tuned on others."""
POINTS = 25


def tune(episodes: int) -> None:
    """Print the heuristic's mean return for each pair of constants, the best last."""
    scores = {}
    for constants in product(BASES, SLOPES):
        servers.BASE, servers.SLOPE = constants
        result = maskrl.evaluate(
            servers.heuristic, servers.Servers, episodes=episodes, seed=TUNING_SEED
        )
        scores[constants] = result.mean_return
    for (base, slope), score in sorted(scores.items(), key=lambda item: item[1]):
        print(f"BASE {base}, SLOPE {slope}: {score:.1f}")


def curve(steps: int, episodes: int, out: Path) -> None:
    """Train as the tutorial does, and draw the greedy policy's return on its test episodes."""
    steps_so_far = []
    returns = []
    with maskrl.PPO(servers.Servers, seed=0, total_steps=steps, progress=False) as ppo:
        while ppo.steps < steps:
            ppo.learn(min(max(steps // POINTS, 1), steps - ppo.steps))
            result = maskrl.evaluate(
                ppo.policy, servers.Servers, episodes=episodes, deterministic=True
            )
            steps_so_far.append(ppo.steps)
            returns.append(result.mean_return)
    level = maskrl.evaluate(servers.heuristic, servers.Servers, episodes=episodes).mean_return

    figure = Figure(figsize=(6.4, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps_so_far, returns, marker=".", label="PPO, greedy")
    axes.axhline(level, color="tab:orange", linestyle="--", label="tuned heuristic")
    axes.set(xlabel="training steps", ylabel=f"mean return of {episodes} episodes")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(out, dpi=110)
    print(f"policy {returns[-1]:.2f}, heuristic {level:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["tune", "curve"])
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("docs/tutorial.png"))
    arguments = parser.parse_args()
    if arguments.task == "tune":
        tune(arguments.episodes)
    else:
        curve(arguments.steps, arguments.episodes, arguments.out)


if __name__ == "__main__":
    main()
