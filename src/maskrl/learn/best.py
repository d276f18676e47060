"""Periodic evaluation during training, keeping the best policy so far."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from maskrl.envs.make import EnvSet
from maskrl.errors import MaskRLError, SettingsError
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.evaluate import play
from maskrl.evaluation.result import Evaluation
from maskrl.learn.settings import Settings
from maskrl.policy.model import Arrays
from maskrl.report.metrics import Metrics
from maskrl.rollout.callbacks import Callbacks


class BestKeeper:
    """Every evaluation plays the same episodes, so that scores differ by the policy alone."""

    def __init__(
        self,
        env_set: EnvSet | None,
        settings: Settings,
        callbacks: Callbacks,
        seed: int,
        opponent: Any = None,
    ) -> None:
        if env_set and settings.best_metric != "return" and not callbacks.wants_ends:
            raise SettingsError(
                f"best_metric={settings.best_metric!r} needs a callback whose on_episode_end "
                "returns that metric. Pass one in callbacks."
            )
        if env_set is None and settings.best_metric != "return":
            raise SettingsError("best_metric is measured on eval_env. Pass one.")
        self.env_set, self.opponent = env_set, opponent
        self._settings, self._callbacks, self._seed = settings, callbacks, seed
        self.policy: Any = None
        self._score: float | None = None
        self.evaluated_at = 0

    def check(self, policy: Any) -> None:
        """Reset the environment once, so that what cannot work is refused before training."""
        if self.env_set is not None:
            self._play(policy, self.env_set, 0)

    def face(self, opponent: Any, env_set: EnvSet | None) -> None:
        """Play against this opponent from now on. Callbacks are kept out of a stand-in for
        `eval_env`, which their author has not asked for."""
        self.opponent, self._score = opponent, None
        if self.env_set is None:
            self.env_set, self._callbacks = env_set, Callbacks(None)

    def restore(self, like: Any, description: Mapping[str, Any], arrays: Arrays) -> None:
        """Take up a saved run's best. It is scored anew, as the evaluation may have changed."""
        self.policy = copy.deepcopy(like)
        self.policy._load(description, arrays)

    def evaluate(self, policy: Any, steps: int) -> tuple[Metrics, bool]:
        """(the metrics to log, whether this is a new best)."""
        self.evaluated_at = steps
        if self.env_set is None:
            return {}, False
        episodes = self._settings.eval_episodes or (20 if self.opponent is None else 100)
        if self.policy is not None and self._score is None:
            self._score = self._score_of(self._play(self.policy, self.env_set, episodes))
        result = self._play(policy, self.env_set, episodes)
        row = {"eval/return": result.mean_return, "eval/length": float(np.mean(result.lengths))}
        row |= {f"eval/{name}": rate for name, rate in result.rates.items()}
        for seat, own in result.by_seat.items() if result.outcomes else ():
            shown = {"return": own.mean_return} | own.rates
            row |= {f"eval/seat/{seat}/{name}": value for name, value in shown.items()}
        row |= {f"eval/custom/{name}": value for name, value in result.metrics.items()}
        score = self._score_of(result)
        # A tie goes to the later policy, which has learnt from more.
        if is_best := score is not None and (self._score is None or score >= self._score):
            self.policy, self._score = copy.deepcopy(policy), score
        return row, is_best

    def _play(self, policy: Any, env_set: EnvSet, episodes: int) -> Evaluation:
        max_steps = self._settings.eval_max_steps
        eval_config = EvalConfig(
            episodes, self._seed, self._callbacks, max_steps=max_steps, in_training=True
        )
        try:
            return play(policy, env_set, eval_config, self.opponent)
        except MaskRLError as error:
            error._at("eval_env")
            raise

    def _score_of(self, result: Evaluation) -> float | None:
        """More is better."""
        metric = self._settings.best_metric
        score = (result.metrics | {"return": result.mean_return}).get(metric)
        if score is None:
            warnings.warn(
                f"No evaluation episode gave best_metric={metric!r}, only "
                f"{['return', *result.metrics]}, so this policy cannot count as the best.",
                stacklevel=1,
            )
            return None
        return score if self._settings.best_mode == "max" else -score
