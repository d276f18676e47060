"""Draws a report's charts, as SVG in which text stays text."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from maskrl.report.catalogue import MetricChart
from maskrl.report.runs import OptionUsage, RunLog
from maskrl.report.seeds import MARGIN

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""Okabe and Ito's colours, which stay apart for colour-blind readers."""
_DASHES = ((), (1, 1), (4, 1, 1, 1))
"""For each round of the colours, the lengths of a line's dashes and gaps."""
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


def legend_line(run_index: int) -> str:
    """Draw a piece of a run's line."""
    dashes = " ".join(str(3 * length) for length in _dashes(run_index)) or "none"
    return (
        f'<svg viewBox="0 0 30 10"><path d="M0 5H30" stroke="{_colour(run_index)}" '
        f'stroke-width="5" stroke-dasharray="{dashes}"/></svg>'
    )


def line_chart(runs: Mapping[int, RunLog], chart: MetricChart, axis: str) -> str:
    """Draw a metric against steps or epochs, with a line for each run, by its position."""
    with _new_figure() as figure:
        axes = figure.subplots()
        for run_index, run in runs.items():
            _draw_run(axes, run, run_index, chart)
        axes.set_xlabel(axis)
        axes.set_xlim(0, 1.03 * max(1, *(run.series(run.axis)[0][-1] for run in runs.values())))
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        _set_value_range(axes, chart)
        return _as_svg(figure)


def _draw_run(axes: Axes, run: RunLog, run_index: int, chart: MetricChart) -> None:
    """Draw a run's line, band and limit. A mean over seeds has its interval as its band."""
    colour = _colour(run_index)
    positions, values = _downsampled(run, chart.metric)
    marker = "o" if len(positions) == 1 else "." if len(positions) < 30 else ""
    (line,) = axes.plot(positions, values, color=colour, linewidth=1.4, marker=marker)
    if dashes := _dashes(run_index):
        line.set_dashes(dashes)

    _, half_widths = _downsampled(run, chart.metric + MARGIN)
    if not len(half_widths):
        _, half_widths = _downsampled(run, chart.band)
    if len(half_widths) == len(positions):
        low = values - half_widths
        high = values + half_widths
        if len(positions) == 1:  # A band would have no width.
            axes.vlines(positions, low, high, color=colour, alpha=0.3, linewidth=4)
        else:
            axes.fill_between(positions, low, high, color=colour, alpha=0.15, linewidth=0)

    axes.plot(*_downsampled(run, chart.limit), color=colour, linewidth=1, linestyle="--")


def _set_value_range(axes: Axes, chart: MetricChart) -> None:
    """Keep the vertical axis within the metric's bounds, and start it at 0 if they do."""
    least, most = chart.bounds
    bottom, top = axes.get_ylim()
    if least == 0 or chart.limit:
        bottom = min(bottom, 0)
    if least is not None and top > least:
        bottom = max(bottom, least)
    if most is not None:
        top = min(top, most)
    room = 0.03 * (top - bottom)  # So that a line along a bound is not hidden by the frame.
    axes.set_ylim(bottom - room, top + room)


def _colour(run_index: int) -> str:
    return _COLOURS[run_index % len(_COLOURS)]


def _dashes(run_index: int) -> tuple[int, ...]:
    return _DASHES[run_index // len(_COLOURS) % len(_DASHES)]


def usage_chart(usage: OptionUsage, run_index: int) -> str:
    """Draw bars for how often each option was legal and chosen. Of many, the most chosen show."""
    most_chosen = np.argsort(-usage.chosen, kind="stable")[:_MOST_BARS]
    shown = np.sort(most_chosen)
    positions = np.arange(len(shown))
    is_crowded = len(shown) > 16
    with _new_figure() as figure:
        axes = figure.subplots()
        colour = _colour(run_index)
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
    """Return a metric's series, averaged over neighbouring updates if there are many."""
    positions, values = run.series(metric)
    if len(positions) <= _MOST_POINTS:
        return positions, values
    return _bin_means(positions), _bin_means(values)


def _bin_means(values: np.ndarray) -> np.ndarray:
    return np.array([x.mean() for x in np.array_split(values, _MOST_POINTS)])
