"""A Ray Tune sweep over PPO's settings, on a cluster that is already running (`ray start --head`).

Needs: pip install "ray[tune]"
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray import tune

import maskrl


class Report(maskrl.Callback):
    def on_update(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        if "eval/return" in metrics:
            tune.report(dict(metrics))


def trial(settings: dict[str, Any], steps: int, out: Path) -> None:
    folder = out / tune.get_context().get_trial_id()
    env = "CartPole-v1"
    with maskrl.PPO(
        env, eval_env=env, callbacks=Report, out=folder, progress=False, **settings
    ) as ppo:
        ppo.learn(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="auto")
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument(
        "--out", type=Path, default="runs/sweep", help="on a disk that all nodes see"
    )
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    ray.init(arguments.address, ignore_reinit_error=True)
    results = tune.Tuner(
        tune.with_parameters(trial, steps=arguments.steps, out=out),
        param_space={"lr": tune.loguniform(1e-4, 1e-2), "entropy_coef": tune.uniform(0, 0.05)},
        tune_config=tune.TuneConfig(metric="eval/return", mode="max", num_samples=arguments.trials),
        run_config=tune.RunConfig(storage_path=str(out), verbose=0),
    ).fit()
    best = results.get_best_result()
    print(f"With {best.config}, the best is in {out / best.metrics['trial_id']}")


if __name__ == "__main__":
    main()
