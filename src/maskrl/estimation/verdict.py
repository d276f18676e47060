"""From the estimators' results to one value, its interval, and the reasons not to trust it."""

import math

import numpy as np

from maskrl.estimation.fitted import QFit
from maskrl.estimation.importance import ImportanceEstimates, importance_estimates
from maskrl.estimation.log import Log
from maskrl.estimation.logging_policy import LoggingPolicy
from maskrl.estimation.result import Estimate
from maskrl.report.metrics import student_quantile

_MOST_UNSEEN = 0.01
"""The share of decisions that may do what the log never did."""
_MOST_UNSEEN_BY_CHANCE = 0.05
"""The same for a table, which also counts what is missing only because a state is rare."""
_MOST_OUTLASTING = 0.05
_MOST_EXCESS = 0.1
_MOST_SPREAD = 0.3
"""Of the returns' standard deviation, or of half the gap to the log's own return."""
_LEAST_EPISODES = 20
_LEAST_EFFECTIVE = 100
"""From this many effective episodes on, importance sampling is believed."""
_NETWORK_BIAS = 0.2
"""How much of the gap to the log's own return a network may miss. It errs towards that return, by
about this share in `benchmarks/estimates.py`, and no variance shows it."""


def verdict(
    log: Log,
    fit: QFit,
    weighted: ImportanceEstimates | None,
    behaviour: LoggingPolicy,
    notes: list[str],
) -> Estimate:
    """Doubly robust is the headline where its weights are worth enough episodes, and else FQE."""
    returns = log.returns
    own = importance_estimates(log, np.zeros(len(log)), fit)
    logged = own.per_decision
    quantile = student_quantile(len(returns) - 1, 0.975)
    fitted_error = quantile * math.hypot(np.linalg.norm(fit.influences), fit.spread)
    if fit.unseen_share is None or fit.unseen_episodes is None:
        unseen_share = behaviour.unseen_share
        fitted_error += _NETWORK_BIAS * abs(fit.value - logged.value)
        unseen_error = min(unseen_share * log.lengths.mean(), 1) * float(returns.std())
    else:
        unseen_share = fit.unseen_share
        unseen_error = fit.unseen_episodes * float(np.ptp(returns))

    methods = {"fqe": fit.value}
    headline, error = "fqe", fitted_error
    problems = _lack_of_cover(log, fit, unseen_share)
    has_cover = not problems
    if weighted is not None:
        methods |= {"wpdis": weighted.per_decision.value, "dr": weighted.doubly_robust.value}
    if weighted is not None and _is_believable(weighted):
        errors = {
            "fqe": fitted_error,
            "wpdis": quantile * float(np.linalg.norm(weighted.per_decision.influences)),
            "dr": quantile * float(np.linalg.norm(weighted.doubly_robust.influences)),
        }
        headline, error = "dr", errors["dr"]
        problems += _disagreement(methods, errors, float(returns.std()))
    if own.lost_share > _MOST_OUTLASTING:
        problems.append(
            f"About {own.lost_share:.0%} of episodes go on for longer than it shows any. To value "
            f"only their first steps, give max_steps, up to {log.lengths.max()}."
        )
    if behaviour.excess > _MOST_EXCESS:
        problems.append(
            f"The policy agrees with the logged actions {behaviour.excess:.0%} more often than "
            "their probabilities allow. Those are too small, or it has learnt this log by heart."
        )
    if len(returns) < _LEAST_EPISODES:
        problems.append(f"It has only {len(returns)} whole episodes. Log dozens at least.")

    value = methods[headline]
    error += unseen_error
    if not log.is_whole.all():
        cut_off = (~log.is_whole).sum()
        notes = [
            *notes,
            f"{cut_off:,} episodes are cut off. Those that go on stand for their rest.",
        ]
    interval = (value - error, value + error) if has_cover else (-math.inf, math.inf)
    return Estimate(
        value=value,
        interval=interval,
        logged=logged.value,
        methods=methods,
        problems=problems,
        unseen_share=unseen_share,
        effective_episodes=None if weighted is None else weighted.effective_episodes,
        _headline=headline,
        _episodes=len(log.lengths),
        _logged_error=quantile * float(np.linalg.norm(logged.influences)),
        _notes=tuple(notes),
    )


def _is_believable(weighted: ImportanceEstimates) -> bool:
    return weighted.effective_episodes >= _LEAST_EFFECTIVE and weighted.lost_share < 0.01


def _lack_of_cover(log: Log, fit: QFit, unseen_share: float) -> list[str]:
    problems = []
    remedy = "Log some episodes in which a share of the actions is random, or is this policy's."
    most = _MOST_UNSEEN if fit.unseen_share is None else _MOST_UNSEEN_BY_CHANCE
    if unseen_share > most or fit.shunned_episodes > _MOST_UNSEEN:
        how_often = f"{unseen_share:.1%} of its decisions"
        if fit.unseen_episodes is not None:
            how_often += f", and so in {fit.unseen_episodes:.0%} of its episodes"
        problems.append(
            f"In {how_often}, the policy does what the log never did in such a state. {remedy}"
        )
    if log.time_limit is None and abs(fit.outlasting) > _MOST_OUTLASTING:
        problems.append(
            "The policy's episodes would often go on for far longer than any in the log. If they "
            "are cut at some length, give it as max_steps."
        )
    returns = log.returns
    beyond = max(returns.min() - fit.value, fit.value - returns.max())
    if fit.unseen_share is None and beyond > np.ptp(returns) / 2:
        problems.append(
            f"The policy seems to get about {fit.value:.3g}, far from any of its episodes. "
            f"So it would be in states that the log has rarely seen. {remedy}"
        )
    elif fit.spread > _MOST_SPREAD * max(returns.std(), abs(fit.value - returns.mean()) / 2):
        problems.append(
            "Networks that were fitted to different parts of it give very different values, so the "
            f"policy would go where it has little to show. {remedy}"
        )
    return problems


def _disagreement(methods: dict[str, float], errors: dict[str, float], spread: float) -> list[str]:
    """Name the methods if two lie further apart than chance explains, and far enough to matter."""
    lowest = min(methods, key=lambda name: methods[name] + errors[name])
    highest = max(methods, key=lambda name: methods[name] - errors[name])
    gap = methods[highest] - methods[lowest] - errors[highest] - errors[lowest]
    if gap <= 0.05 * spread + 1e-6 * abs(methods["dr"]):
        return []
    return [
        f"The methods disagree: {lowest} gives {methods[lowest]:.4g} and {highest} "
        f"{methods[highest]:.4g}. The observations may lack something that the rewards or the "
        "logged decisions depended on, or the logged probabilities may be wrong."
    ]
