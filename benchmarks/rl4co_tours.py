"""rl4co's attention model on 20 cities, for a given time on one thread.

rl4co has dependencies of its own, so run this file with the Python of another virtual environment,
after `pip install rl4co`. It trains on rl4co's own batched environment, and is scored on the same
instances as `benchmarks.sets`, which writes them with `--write-tours PATH`.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from rl4co.envs import TSPEnv
from rl4co.models import AttentionModel
from rl4co.utils.trainer import RL4COTrainer
from tensordict import TensorDict


class StopAfter(lightning.Callback):
    """Ends training after so many seconds from its first batch."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.started: float | None = None
        self.tours = 0

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, _: Any
    ) -> None:
        self.started = self.started or time.perf_counter()
        self.tours += len(batch)
        trainer.should_stop = time.perf_counter() - self.started > self.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tours", type=Path, help="points of shape (instances, 20, 2), as .npy")
    parser.add_argument("--minutes", type=float, default=5.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--baseline", default="rollout")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    lightning.seed_everything(arguments.seed)

    env = TSPEnv(generator_params={"num_loc": 20})
    model = AttentionModel(
        env,
        baseline=arguments.baseline,
        batch_size=arguments.batch_size,
        train_data_size=100_000,
        val_data_size=512,
        optimizer_kwargs={"lr": arguments.lr},
    )
    stop = StopAfter(60 * arguments.minutes)
    RL4COTrainer(
        accelerator="cpu",
        devices=1,
        precision=32,
        max_epochs=1000,
        callbacks=[stop],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(model)

    lengths = []
    with torch.inference_mode():
        for points in torch.from_numpy(np.load(arguments.tours)).split(1000):
            instances = env.reset(TensorDict({"locs": points}, [len(points)]))
            lengths.append(-model.policy.eval()(instances, env, decode_type="greedy")["reward"])
    print(f"{stop.tours:,} tours: {torch.cat(lengths).mean():.3f} on 20 cities")


if __name__ == "__main__":
    main()
