"""Periodic evaluation during training, keeping the best policy so far."""

import copy
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from maskrl.collect.callbacks import Callbacks
from maskrl.collect.evaluation import play
from maskrl.collect.players import player_for, policy_spec
from maskrl.envs.opening import Opened
from maskrl.errors import MaskRLError, SettingsError
from maskrl.learn.settings import PPOSettings
from maskrl.policy.model import Arrays
from maskrl.policy.policy import Policy
from maskrl.report.metrics import Row


class BestKeeper:
    """Every evaluation plays the same episodes, so that scores differ by the policy alone."""

    def __init__(
        self, opened: Opened | None, settings: PPOSettings, callbacks: Callbacks, seed: int
    ) -> None:
        if opened and settings.best_metric != "return" and not callbacks.wants_ends:
            raise SettingsError(
                f"best_metric={settings.best_metric!r} needs a callback whose on_episode_end "
                "returns that metric. Pass one in callbacks."
            )
        self.opened = opened
        self._settings, self._callbacks, self._seed = settings, callbacks, seed
        self.policy: Policy | None = None
        self.score: float | None = None
        self.evaluated_at = self._found_at = 0

    def describe(self) -> dict[str, Any] | None:
        if self.score is None:
            return None
        metric, mode = self._settings.best_metric, self._settings.best_mode
        return {"metric": metric, "mode": mode, "score": self.score, "steps": self._found_at}

    def restore(self, description: Mapping[str, Any], like: Policy, arrays: Arrays) -> None:
        """Take up a saved run's best, unless "best" has come to mean something else."""
        settings = self._settings
        if (description["metric"], description["mode"]) == (
            settings.best_metric,
            settings.best_mode,
        ):
            self.policy = copy.deepcopy(like)
            self.policy._model.load(arrays)
            self.score, self._found_at = description["score"], description["steps"]

    def evaluate(self, policy: Policy, steps: int) -> tuple[Row, bool]:
        """(the metrics to log, whether this is a new best)."""
        settings, self.evaluated_at = self._settings, steps
        if self.opened is None:
            return {}, False
        try:
            result = play(
                player_for(policy, deterministic=True),
                self.opened,
                partial(policy_spec, policy, None),
                self._callbacks,
                settings.eval_episodes,
                self._seed,
                settings.eval_max_steps,
            )
        except MaskRLError as error:
            raise error.at("eval_env") from error.__cause__
        row = {
            "eval/return": result.mean_return,
            "eval/length": sum(result.lengths) / len(result.lengths),
        }
        row |= {f"eval/custom/{name}": value for name, value in result.metrics.items()}

        score = (result.metrics | {"return": result.mean_return}).get(settings.best_metric)
        if score is None:
            warnings.warn(
                f"No evaluation episode gave best_metric={settings.best_metric!r}, only "
                f"{['return', *result.metrics]}, so this policy cannot count as the best.",
                stacklevel=1,
            )
            return row, False
        sign = 1 if settings.best_mode == "max" else -1
        # A tie goes to the later policy, which has learnt from more.
        if is_best := self.score is None or sign * score >= sign * self.score:
            self.policy, self.score, self._found_at = copy.deepcopy(policy), score, steps
        return row, is_best
