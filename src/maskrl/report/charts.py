"""Draws a report's charts, as SVG in which text stays text."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from maskrl.report.runs import OptionUsage, RunLog
from maskrl.report.seeds import MARGIN

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""Okabe and Ito's colours, which stay apart for colour-blind readers."""
_MOST_POINTS = 200
_MOST_BARS = 40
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


def run_colour(run_index: int) -> str:
    return _COLOURS[run_index % len(_COLOURS)]


def line_chart(runs: Sequence[RunLog], metric: str, band: str = "", limit: str = "") -> str:
    """Draw a metric against steps, with a line for each run.

    The metric named `band` is shaded on either side of the line, and that named `limit` is dashed.
    A mean over seeds has its interval shaded instead.
    """
    with _new_figure() as figure:
        axes = figure.subplots()
        for run_index, run in enumerate(runs):
            colour = run_colour(run_index)
            steps, values = _downsampled(run, metric)
            marker = "." if len(steps) < 30 else ""
            axes.plot(steps, values, color=colour, linewidth=1.4, marker=marker)

            _, half_widths = _downsampled(run, metric + MARGIN)
            if not len(half_widths):
                _, half_widths = _downsampled(run, band)
            if len(half_widths) == len(steps):
                low = values - half_widths
                high = values + half_widths
                axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)

            limit_steps, limits = _downsampled(run, limit)
            axes.plot(limit_steps, limits, color=colour, linewidth=1, linestyle="--")
        axes.set_xlabel("steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if metric.endswith("_share") or limit:
            bottom, _ = axes.get_ylim()
            axes.set_ylim(bottom=min(bottom, 0))
        return _as_svg(figure)


def usage_chart(usage: OptionUsage, run_index: int) -> str:
    """Draw bars for how often each option was legal and chosen. Of many, the most chosen show."""
    most_chosen = np.argsort(-usage.chosen, kind="stable")[:_MOST_BARS]
    shown = np.sort(most_chosen)
    positions = np.arange(len(shown))
    is_crowded = len(shown) > 16
    with _new_figure() as figure:
        axes = figure.subplots()
        colour = run_colour(run_index)
        axes.bar(positions, 100 * usage.legal[shown], width=0.85, color="#d4d4d4", label="legal")
        axes.bar(positions, 100 * usage.chosen[shown], width=0.5, color=colour, label="chosen")
        axes.set_xticks(
            positions,
            [str(option) for option in usage.options[shown]],
            rotation=90 if is_crowded else 0,
            fontsize=6 if is_crowded else 9,
        )
        if len(shown) < len(usage.options):
            axes.set_xlabel(f"the {len(shown)} most chosen of {len(usage.options):,}")
        axes.set_ylabel("% of decisions")
        axes.grid(axis="x", visible=False)
        axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
        return _as_svg(figure)


@contextmanager
def _new_figure() -> Iterator[Figure]:
    """Yield an empty figure. The style holds within the block, so render the figure there."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield Figure((4.6, 2.7), layout="constrained")


def _as_svg(figure: Figure) -> str:
    """Render a figure as an `<svg>` element, without the XML header or any metadata."""
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    figure.savefig(buffer, format="svg", metadata=no_metadata)
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def _downsampled(run: RunLog, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a metric's steps and values, averaged over neighbouring updates if there are many."""
    steps, values = run.series(metric)
    if len(steps) <= _MOST_POINTS:
        return steps, values
    return _bin_means(steps), _bin_means(values)


def _bin_means(values: np.ndarray) -> np.ndarray:
    return np.array([x.mean() for x in np.array_split(values, _MOST_POINTS)])
