"""Tune PPO with Optuna, which stops poor trials early. The study is kept in a local file.

Needs: pip install optuna
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import optuna

import maskrl

ENV = "CartPole-v1"


class Prune(maskrl.Callback):
    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial

    def on_update(self, trainer: Any, metrics: dict[str, Any]) -> None:
        if "return" in metrics:
            self.trial.report(metrics["return"], trainer.steps)
        if self.trial.should_prune():
            raise optuna.TrialPruned


def objective(trial: optuna.Trial, steps: int) -> float:
    lr = trial.suggest_float("lr", 1e-5, 1e-2, log=True)
    with maskrl.PPO(ENV, lr=lr, seed=trial.number, callbacks=[Prune(trial)], progress=False) as ppo:
        return maskrl.evaluate(ppo.learn(steps).policy, ENV, episodes=20).mean_return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--store", type=Path, default=Path("optuna.db"))
    arguments = parser.parse_args()
    study = optuna.create_study(
        storage=f"sqlite:///{arguments.store.as_posix()}",
        study_name="ppo",
        direction="maximize",
        load_if_exists=True,
    )
    study.optimize(partial(objective, steps=arguments.steps), n_trials=arguments.trials)
    print(f"best return {study.best_value:.1f}, with {study.best_params}")


if __name__ == "__main__":
    main()
