"""Runs that differ only in their seed, as one run with a mean and an interval."""

import warnings
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from maskrl.report.metrics import Metrics, student_quantile
from maskrl.report.runs import RunLog

MARGIN = "/margin"
"""The ending of the metric that has half the width of another's 95% interval."""


def group_seeds(runs: Sequence[RunLog]) -> list[RunLog]:
    """Merge the runs of one experiment: the same settings and kind of policy, but other seeds."""
    alike = defaultdict(list)
    for run in runs:
        settings = {name: value for name, value in run.settings.items() if name != "seed"}
        experiment = repr(sorted(settings.items())) if settings else run.name
        alike[experiment, run.policy_description].append(run)
    grouped = []
    for members in alike.values():
        has_own_seeds = len({run.settings.get("seed") for run in members}) == len(members)
        if len(members) > 1 and has_own_seeds:
            _warn_of_unnamed_environment(members)
            _warn_of_unshared_metrics(members)
            grouped.append(_merged(members))
        else:
            grouped += members
    return grouped


def _warn_of_unnamed_environment(runs: list[RunLog]) -> None:
    settings = runs[0].settings
    if "environment" not in settings or settings.get("log"):
        return
    name = settings["environment"]
    partials = "a partial of ", "functools:partial"  # The second is in older runs.
    if name is None or "<" in name or name.startswith(partials):  # "<" as in "<lambda>".
        warnings.warn(
            f"{', '.join(run.name for run in runs)} are averaged as seeds, but their environments "
            "have no name to compare. If those differ, pass --each-seed.",
            stacklevel=1,
        )


def _warn_of_unshared_metrics(runs: list[RunLog]) -> None:
    logged = [{name for row in run.rows for name in row} for run in runs]
    unshared = set.union(*logged) - set.intersection(*logged)
    if unshared:
        warnings.warn(
            f"Only some of {', '.join(run.name for run in runs)} have logged "
            f"{', '.join(sorted(unshared))}, which their mean leaves out. To see all, pass "
            "--each-seed.",
            stacklevel=1,
        )


def _merged(runs: list[RunLog]) -> RunLog:
    """Average each metric where all runs have logged it, with Student's interval."""
    quantile = student_quantile(len(runs) - 1, 0.975)
    axis = runs[0].axis
    rows: dict[float, Metrics] = defaultdict(dict)
    for metric in dict.fromkeys(name for row in runs[0].rows for name in row):
        series = [run.series(metric) for run in runs]
        if not all(len(positions) for positions, _ in series):
            continue
        shortest = min((positions for positions, _ in series), key=lambda own: own[-1])
        shared = shortest[shortest >= max(positions[0] for positions, _ in series)]
        if not len(shared):  # As when each was evaluated once, a few steps apart.
            shared = shortest[-1:]
        values = np.array([np.interp(shared, *own) for own in series])
        margins = quantile * values.std(0, ddof=1) / np.sqrt(len(runs))
        for position, mean, margin in zip(shared, values.mean(0), margins, strict=True):
            rows[position] |= {metric: mean, metric + MARGIN: margin, axis: position}

    usage = runs[0].usage
    if all([x.legal.shape for x in run.usage] == [x.legal.shape for x in usage] for run in runs):
        usage = [
            parts[0]._replace(
                legal=np.mean([x.legal for x in parts], 0),
                chosen=np.mean([x.chosen for x in parts], 0),
            )
            for parts in zip(*(run.usage for run in runs), strict=True)
        ]
    seeds = ", ".join(str(run.settings["seed"]) for run in runs)
    return RunLog(
        name=f"{runs[0].name} and {len(runs) - 1} more (mean of {len(runs)} seeds)",
        rows=[rows[position] for position in sorted(rows)],
        settings=runs[0].settings | {"seed": seeds},
        usage=usage,
    )
