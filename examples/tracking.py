"""Log a run to MLflow, in a local store and with its telemetry off.

Needs: pip install mlflow
"""

import argparse
import os
from pathlib import Path
from typing import Any

import maskrl

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # It is read when MLflow is imported.

import mlflow


class LogToMLflow(maskrl.Callback):
    def on_run_start(self, trainer: Any) -> None:
        mlflow.start_run()
        mlflow.log_params(trainer.settings)

    def on_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        mlflow.log_metrics(metrics, step=trainer.steps)

    def on_run_end(self, trainer: Any, error: BaseException | None) -> None:
        mlflow.end_run("FINISHED" if error is None else "FAILED")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--store", type=Path, default=Path("mlflow.db"))
    arguments = parser.parse_args()
    mlflow.set_tracking_uri(f"sqlite:///{arguments.store.as_posix()}")
    maskrl.PPO("CartPole-v1", seed=0, callbacks=[LogToMLflow()]).learn(arguments.steps)


if __name__ == "__main__":
    main()
