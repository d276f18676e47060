"""Periodic evaluation during training, keeping the best policy so far."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from maskrl.collect.callbacks import Callbacks
from maskrl.collect.evaluation import Evaluation, play
from maskrl.collect.players import player_for, policy_spec
from maskrl.envs.opening import Opened
from maskrl.envs.seeding import GlobalRandomness, episode_seeds
from maskrl.envs.streams import stream_of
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
        if opened is None and settings.best_metric != "return":
            raise SettingsError("best_metric is measured on eval_env. Pass one.")
        self.opened = opened
        self._settings, self._callbacks, self._seed = settings, callbacks, seed
        self.policy: Policy | None = None
        self._score: float | None = None
        self.evaluated_at = 0

    def check(self, policy: Policy) -> None:
        """Reset the environment once, so that what cannot work is refused before training."""
        if self.opened is not None:
            with _in_eval_env(), GlobalRandomness(0).in_force():
                seeds = episode_seeds(np.random.SeedSequence(self._seed))
                stream = stream_of(
                    self.opened, seeds, self._callbacks, self._settings.eval_max_steps
                )
                stream.start(partial(policy_spec, policy, None))

    def restore(self, like: Policy, arrays: Arrays) -> None:
        """Take up a saved run's best. It is scored anew, as the evaluation may have changed."""
        self.policy = copy.deepcopy(like)
        self.policy._model.load(arrays)

    def evaluate(self, policy: Policy, steps: int) -> tuple[Row, bool]:
        """(the metrics to log, whether this is a new best)."""
        self.evaluated_at = steps
        if self.opened is None:
            return {}, False
        if self.policy is not None and self._score is None:
            self._score = self._score_of(self._play(self.policy, self.opened))
        result = self._play(policy, self.opened)
        row = {"eval/return": result.mean_return, "eval/length": float(np.mean(result.lengths))}
        row |= {f"eval/custom/{name}": value for name, value in result.metrics.items()}
        score = self._score_of(result)
        # A tie goes to the later policy, which has learnt from more.
        if is_best := score is not None and (self._score is None or score >= self._score):
            self.policy, self._score = copy.deepcopy(policy), score
        return row, is_best

    def _play(self, policy: Policy, opened: Opened) -> Evaluation:
        with _in_eval_env():
            return play(
                player_for(policy, deterministic=True),
                opened,
                partial(policy_spec, policy, None),
                self._callbacks,
                self._settings.eval_episodes,
                self._seed,
                self._settings.eval_max_steps,
            )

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


@contextmanager
def _in_eval_env() -> Iterator[None]:
    try:
        yield
    except MaskRLError as error:
        error.at("eval_env")
        raise
