"""Seconds from the library's import to its first update, and to a loaded policy's first action."""

import os
import statistics
import subprocess
import sys
import tempfile

OURS = """
import maskrl
maskrl.PPO("CartPole-v1", out="run", overwrite=True, progress=False).learn(2048)
"""
THEIRS = """
import gymnasium as gym
from sb3_contrib import MaskablePPO
env = gym.make("CartPole-v1").unwrapped
env.action_masks = lambda: [True, True]
MaskablePPO("MlpPolicy", env).learn(2048).save("model")
"""
CASES = {
    "first update, kernels not yet compiled": (OURS, None),
    "first update": (OURS, THEIRS),
    "first action": (
        "import maskrl; maskrl.load('run').act([0, 0, 0, 0])",
        "import sb3_contrib; sb3_contrib.MaskablePPO.load('model').predict([0, 0, 0, 0])",
    ),
}


def seconds(code: str, folder: str, is_cold: bool) -> float:
    timed = (
        f"import time; started = time.perf_counter()\n{code}\nprint(time.perf_counter() - started)"
    )
    with tempfile.TemporaryDirectory() as empty:
        variables = os.environ | ({"NUMBA_CACHE_DIR": empty} if is_cold else {})
        shown = subprocess.run(
            [sys.executable, "-c", timed],
            cwd=folder,
            env=variables,
            capture_output=True,
            check=True,
        )
    return float(shown.stdout.split()[-1])


def main() -> None:
    print("| seconds to the | maskrl | sb3-contrib |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, codes in CASES.items():
            is_cold = codes[1] is None
            times = [[seconds(x, folder, is_cold) for _ in range(3)] if x else [] for x in codes]
            print(
                f"| {name} | "
                f"{' | '.join(f'{statistics.median(x):.1f}' if x else '' for x in times)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
