"""A report's charts, as SVG in which text stays text."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from maskrl.report.runs import Logged, Usage

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_POINTS, _MOST_BARS = 200, 40
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def curves(runs: Sequence[Logged], metric: str, band: str = "", limit: str = "") -> str:
    """A line for each run, with `band` either side of it and `limit` dashed."""
    with _chart() as (axes, svg):
        for index, run in enumerate(runs):
            (steps, values), own = _thinned(*run.series(metric)), colour(index)
            axes.plot(
                steps, values, color=own, linewidth=1.4, marker="." if len(steps) < 30 else ""
            )
            if len(spread := _thinned(*run.series(band))[1]) == len(steps):
                axes.fill_between(
                    steps, values - spread, values + spread, color=own, alpha=0.15, linewidth=0
                )
            axes.plot(*_thinned(*run.series(limit)), color=own, linewidth=1, linestyle="--")
        axes.set_xlabel("steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if metric.endswith("_share") or limit:
            axes.set_ylim(bottom=min(axes.get_ylim()[0], 0))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def bars(usage: Usage, index: int) -> str:
    shown = np.sort(np.argsort(-usage.chosen, kind="stable")[:_MOST_BARS])
    with _chart() as (axes, svg):
        places = np.arange(len(shown))
        axes.bar(places, 100 * usage.legal[shown], 0.85, color="#d4d4d4", label="legal")
        axes.bar(places, 100 * usage.chosen[shown], 0.5, color=colour(index), label="chosen")
        is_crowded = len(shown) > 16
        axes.set_xticks(
            places,
            map(str, usage.values[shown]),
            rotation=90 * is_crowded,
            fontsize=9 - 3 * is_crowded,
        )
        axes.set_xlabel(
            f"the {len(shown)} most chosen of {len(usage.values):,}"
            * (len(shown) < len(usage.values))
        )
        axes.set_ylabel("% of decisions")
        axes.grid(axis="x", visible=False)
        axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


@contextmanager
def _chart() -> Iterator[tuple[Any, io.StringIO]]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure, svg = Figure((4.6, 2.7), layout="constrained"), io.StringIO()
        yield figure.subplots(), svg
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )


def _thinned(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Means over neighbouring updates, so that a long run is no blur."""
    if len(steps) <= _POINTS:
        return steps, values
    x, y = (np.array([own.mean() for own in np.array_split(z, _POINTS)]) for z in (steps, values))
    return x, y
