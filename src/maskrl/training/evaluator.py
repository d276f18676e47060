"""Periodic evaluation during training, keeping the best policy so far."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from maskrl.envs.make import EnvSet
from maskrl.errors import MaskRLError, SettingsError
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.evaluate import play
from maskrl.evaluation.exploitability import GameTree
from maskrl.evaluation.greedy_check import is_ahead, warn_if_greedy_is_worse
from maskrl.evaluation.result import Evaluation
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.report.metrics import Metrics
from maskrl.rollout.callbacks import Callbacks
from maskrl.training.settings import Settings

_DEFAULT_EPISODES = 20
_DEFAULT_EPISODES_AGAINST_OPPONENT = 100
_EARLIER_OPPONENTS = 3
"""How many earlier policies a new one and the best so far both meet."""


class PeriodicEvaluator:
    """A run's evaluations, and the policy that has done best in them.

    Every evaluation plays the same episodes, so that scores differ by the policy alone.
    """

    def __init__(
        self,
        env_set: EnvSet | None,
        settings: Settings,
        callbacks: Callbacks,
        seed: int,
        steps: int,
    ) -> None:
        """Without an `env_set`, evaluations yield nothing. `steps` is how far the run has come."""
        if settings.best_metric != "return" and env_set is None:
            raise SettingsError("best_metric is measured on eval_env. Pass one.")
        if settings.best_metric != "return" and not callbacks.wants_episode_ends:
            raise SettingsError(
                f"best_metric={settings.best_metric!r} needs a callback whose on_episode_end "
                "returns that metric. Pass one in callbacks."
            )
        self.env_set = env_set
        self.opponent: Any = None
        self.earlier: Callable[[], list[Team]] | None = None
        """In self-play: gives the earlier policies, against which the best one is found."""
        self.best_policy: Policy | Team | None = None
        self._best_score: float | None = None
        """None where `best_policy` has to be scored anew, since the evaluation may have changed."""
        self._settings = settings
        self._callbacks = callbacks
        self._seed = seed
        self._evaluated_at = steps
        self._is_requested = False
        self._latest: Evaluation | None = None
        self._has_warned_of_greedy = False

    def check(self, policy: Policy | Team) -> None:
        """Reset the environment once, so that what cannot work is refused before training."""
        if self.env_set is not None:
            self._play(policy, self.env_set, episodes=0)

    def set_opponent(self, opponent: Any, spare_env: EnvSet | None = None) -> None:
        """Play against this opponent from now on; in `spare_env` if there is no `eval_env`."""
        self.opponent = opponent
        self._best_score = None
        if self.env_set is None:
            self.env_set = spare_env
            self._callbacks = Callbacks(None)  # Their author has not asked for these episodes.

    def request(self) -> None:
        """Make an evaluation due after the next update."""
        self._is_requested = True

    def is_due(self, steps: int) -> bool:
        every = self._settings.eval_every
        return self._is_requested or steps // every > self._evaluated_at // every

    def evaluate(
        self, policy: Policy | Team, steps: int, may_be_best: bool = True
    ) -> tuple[Metrics, bool]:
        """Score the policy. Returns the metrics to log, and whether it is the new best."""
        self._evaluated_at = steps
        self._is_requested = False
        if self.env_set is None:
            return {}, False
        has_opponent = self.opponent is not None
        default = _DEFAULT_EPISODES_AGAINST_OPPONENT if has_opponent else _DEFAULT_EPISODES
        episodes = self._settings.eval_episodes or default
        if self.earlier is not None and isinstance(policy, Team):
            return self._evaluate_in_self_play(policy, self.env_set, episodes, may_be_best)
        if self.best_policy is not None and self._best_score is None:
            self._best_score = self._score(self._play(self.best_policy, self.env_set, episodes))

        result = self._play(policy, self.env_set, episodes)
        self._latest = result
        score = self._score(result) if may_be_best else None
        # A tie goes to the later policy, which has learnt from more.
        is_best = score is not None and (self._best_score is None or score >= self._best_score)
        if is_best:
            self.best_policy = copy.deepcopy(policy)
            self._best_score = score
        return _metrics_of(result) | self._exploitability_of(policy), is_best

    def _evaluate_in_self_play(
        self, team: Team, env_set: EnvSet, episodes: int, may_be_best: bool
    ) -> tuple[Metrics, bool]:
        """Do as `evaluate`, judging by exploitability or else by the lead over the best so far.

        Wins against random play stop telling early. They are logged, and decide nothing.
        """
        self._latest = self._play(team, env_set, episodes)
        metrics = _metrics_of(self._latest) | self._exploitability_of(team)
        best = self.best_policy
        lead = 0.0
        if best is not None and self._game_tree is not None and "eval/exploitability" in metrics:
            lead = self._game_tree.exploitability(best) - metrics["eval/exploitability"]
        elif best is not None:
            lead = metrics["eval/lead"] = self._lead_over(best, team, env_set, episodes)
        is_best = may_be_best and lead >= 0
        if is_best:
            self.best_policy = copy.deepcopy(team)
        return metrics, is_best

    def _lead_over(self, best: Any, team: Team, env_set: EnvSet, episodes: int) -> float:
        """Return how much more the team gets than the best so far, against it and earlier ones."""
        assert self.earlier is not None
        earlier = self.earlier()
        stride = max(len(earlier) // _EARLIER_OPPONENTS, 1)
        opponents = [best, *earlier[::-stride][:_EARLIER_OPPONENTS]]
        seats = len(team._group.seats(env_set.adapters()[0].possible_agents())) or 1
        games = math.ceil(episodes / (len(opponents) * seats)) * seats
        config = replace(self._config(games), callbacks=Callbacks(None))

        def payoff(player: Any, opponent: Any) -> float:
            with warnings.catch_warnings(action="ignore"):  # The games against random gave them.
                return play(player, env_set, config, opponent).mean_return

        leads = [payoff(team, opponent) - payoff(best, opponent) for opponent in opponents]
        return float(np.mean(leads))

    def _exploitability_of(self, policy: Policy | Team) -> Metrics:
        tree = self._game_tree
        if tree is None or not tree.can_judge(policy):
            return {}
        return {"eval/exploitability": tree.exploitability(policy)}

    @cached_property
    def _game_tree(self) -> GameTree | None:
        assert self.env_set is not None
        return GameTree.if_small(self.env_set.envs[0])

    def check_greedy(self, policy: Policy | Team, training_return: float | None) -> None:
        """Warn, once in a run, if the policy just evaluated does clearly better by sampling.

        A higher `training_return` only prompts the trial, since `eval_env` may be a harder task.
        Without one, the trial is made unless the environment is the user's own instance.
        """
        if self.env_set is None or self._latest is None or self._has_warned_of_greedy:
            return
        if training_return is None:
            is_worth_a_trial = not self.env_set.borrowed
        else:
            is_worth_a_trial = is_ahead(training_return, self._latest.mean_return)
        if is_worth_a_trial:
            config = self._config(len(self._latest.returns))
            self._has_warned_of_greedy = warn_if_greedy_is_worse(
                policy, self.env_set, config, self._latest, play
            )

    def _config(self, episodes: int) -> EvalConfig:
        return EvalConfig(
            episodes=episodes,
            seed=self._seed,
            callbacks=self._callbacks,
            max_steps=self._settings.eval_max_steps,
            in_training=True,
        )

    def _play(self, policy: Policy | Team, env_set: EnvSet, episodes: int) -> Evaluation:
        try:
            return play(policy, env_set, self._config(episodes), self.opponent)
        except MaskRLError as error:
            error._at("eval_env")
            raise

    def _score(self, result: Evaluation) -> float | None:
        """Return `best_metric`, with its sign turned so that more is better."""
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


def _metrics_of(result: Evaluation) -> Metrics:
    metrics = {"eval/return": result.mean_return, "eval/length": float(np.mean(result.lengths))}
    metrics |= {f"eval/{name}": rate for name, rate in result.rates.items()}
    if result.outcomes:
        for seat, of_seat in result.by_seat.items():
            metrics[f"eval/seat/{seat}/return"] = of_seat.mean_return
            metrics |= {f"eval/seat/{seat}/{name}": rate for name, rate in of_seat.rates.items()}
    return metrics | {f"eval/custom/{name}": value for name, value in result.metrics.items()}
