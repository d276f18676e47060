"""Builds `maskrl report`'s page: one HTML file with no scripts, which loads nothing else."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

from maskrl.report import catalogue, charts
from maskrl.report.catalogue import MetricChart
from maskrl.report.runs import RunLog
from maskrl.report.seeds import MARGIN

_NumberedRuns = Mapping[int, RunLog]
"""Some of a page's runs, by their positions among all, which decide their colours."""

_MOST_ACTION_PARTS = 8
"""How many parts of each run's action get a chart of their options."""
_MOST_NAMES_IN_HEADING = 3
_ALWAYS_SHOWN = ("algorithm", "environment", "seed")
"""The settings that the table lists even if all runs agree on them."""
_COUNTS = ("steps", "epochs", "best_epoch", "seconds")
_SCORES = ("return", "eval/return", "eval/wins", "eval/exploitability")
"""The metrics whose last values the table lists. Over seeds, scores have an interval too."""
_CSS = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c }
body { max-width: 1320px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.6em; line-height: 1.25 }
h2 { margin-top: 1.6em; border-bottom: 1px solid #ddd }
h1, nav, figcaption { overflow-wrap: anywhere }
.table { overflow-x: auto }
table { border-collapse: collapse }
th, td { padding: .2em 1.2em .2em 0; text-align: left; vertical-align: top }
thead th { vertical-align: bottom } .number { white-space: nowrap }
th:first-child { position: sticky; left: 0; background: #fff }
tbody th { font-weight: normal; color: #555 }
nav { position: sticky; top: 0; background: #fff; padding: .5em 0 }
nav { display: flex; flex-wrap: wrap; gap: 0 1.5em; max-height: 20vh; overflow-y: auto }
nav svg { width: 2em; height: .7em; margin-right: .4em }
section { display: grid; gap: 1.2em }
section { grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)) }
figure { margin: 0; display: flex; flex-direction: column; justify-content: space-between }
figure svg { width: 100%; height: auto }
small { display: block; color: #555 }
"""


def render_report(runs: Sequence[RunLog]) -> str:
    """Return the HTML page on one run, or on several side by side."""
    numbered = dict(enumerate(runs))
    metrics = list(dict.fromkeys(name for run in runs for row in run.rows for name in row))
    has_seeds = any(name.endswith(MARGIN) for name in metrics)
    metrics = [name for name in metrics if not name.endswith(MARGIN)]
    seeds_note = "For a mean over seeds, ± and the bands are its 95% interval, by Student's t."

    # One name, such as policy_loss, means something else in each algorithm.
    by_algorithm = _grouped(numbered, lambda run: run.settings.get("algorithm"))
    updates = [
        _section(
            f"The update of {algorithm}" if algorithm else "The update",
            _metric_figures(own, catalogue.UPDATE_CHARTS),
        )
        for algorithm, own in by_algorithm.items()
    ]
    body = [
        f"<h1>{escape(_heading(runs))}</h1>",
        _summary_table(runs),
        f"<p><small>{seeds_note}</small></p>" if has_seeds else "",
        _legend(runs),
        _section("Returns", _metric_figures(numbered, catalogue.RETURN_CHARTS)),
        _section("Limits on costs", _metric_figures(numbered, catalogue.limit_charts(metrics))),
        _section("Masks", _metric_figures(numbered, catalogue.MASK_CHARTS)),
        _section("How often each action was legal, and chosen", _usage_figures(runs)),
        *updates,
        _section("Custom metrics", _metric_figures(numbered, catalogue.custom_charts(metrics))),
        _section("By policy", _metric_figures(numbered, catalogue.policy_charts(metrics))),
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>maskrl: {escape(runs[0].name)}</title>"
        f"<style>{_CSS}</style>{''.join(body)}</html>\n"
    )


def _heading(runs: Sequence[RunLog]) -> str:
    if len(runs) > _MOST_NAMES_IN_HEADING:
        return "Runs side by side"
    return ", ".join(run.name for run in runs)


def _legend(runs: Sequence[RunLog]) -> str:
    entries = [
        f"<span>{charts.legend_line(index)}{escape(run.name)}</span>"
        for index, run in enumerate(runs)
    ]
    return f"<nav>{''.join(entries)}</nav>"


def _grouped(runs: _NumberedRuns, key: Callable[[RunLog], Any]) -> dict[Any, dict[int, RunLog]]:
    groups: dict[Any, dict[int, RunLog]] = defaultdict(dict)
    for index, run in runs.items():
        groups[key(run)][index] = run
    return groups


def _tells_of(run: RunLog, metric: str) -> bool:
    """Return whether a run has a metric, other than the returns that cancel in a zero-sum game."""
    _, values = run.series(metric)
    is_training_return = metric.endswith("return") and metric.startswith(("return", "policy/"))
    is_game = len(run.series("eval/wins")[1]) > 0
    return bool(values.any()) if is_training_return and is_game else len(values) > 0


def _summary_table(runs: Sequence[RunLog]) -> str:
    """Return a table with a column for each run: the settings that differ, then the results."""
    head = "".join(f"<th>{escape(run.name)}</th>" for run in runs)
    rows = [_table_row(label, values) for label, values in _setting_rows(runs).items()]
    rows += [_table_row(label, values, True) for label, values in _result_rows(runs).items()]
    table = f"<table><thead><tr><th></th>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
    return f'<div class="table">{table}</div>'


def _setting_rows(runs: Sequence[RunLog]) -> dict[str, list[Any]]:
    rows = {}
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        # Another algorithm does not differ by lacking a setting.
        algorithms = {run.settings.get("algorithm") for run in runs if name in run.settings}
        compared = [x.settings.get(name) for x in runs if x.settings.get("algorithm") in algorithms]
        differs = compared.count(compared[0]) < len(compared)
        is_always_shown = name in _ALWAYS_SHOWN and compared[0] is not None
        if is_always_shown or (differs and name != "log"):
            rows[name] = [run.settings.get(name) for run in runs]
    return rows


def _result_rows(runs: Sequence[RunLog]) -> dict[str, list[Any]]:
    rows = {}
    for metric in (*_COUNTS, *_SCORES):
        values = [_last_value_text(run, metric) for run in runs]
        if any(values):
            rows[metric if metric in _COUNTS else f"last {metric}"] = values
    return rows


def _last_value_text(run: RunLog, metric: str) -> str | None:
    if not _tells_of(run, metric):
        return None
    last = run.series(metric)[1][-1]
    _, margins = run.series(metric + MARGIN)
    if metric in _SCORES and len(margins):
        return f"{_number_text(last, 4)} ± {_number_text(margins[-1], 2)}"
    return _number_text(last, 4)


def _number_text(value: float, digits: int) -> str:
    """Round to so many significant digits, but write a large number out."""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def _table_row(label: str, values: list[Any], is_number: bool = False) -> str:
    texts = ["" if value is None else str(value) for value in values]
    opening = '<td class="number">' if is_number else "<td>"
    cells = "".join(f"{opening}{escape(text)}</td>" for text in texts)
    return f"<tr><th>{escape(label)}</th>{cells}</tr>"


def _metric_figures(runs: _NumberedRuns, wanted: Sequence[MetricChart]) -> list[str]:
    """Draw each chart that has data. Runs from logs get their own, since they go by epochs."""
    figures = []
    for chart in wanted:
        having = {index: run for index, run in runs.items() if _tells_of(run, chart.metric)}
        by_axis = _grouped(having, lambda run: run.axis)
        for axis, own in by_axis.items():
            title = chart.title
            if axis == "epochs" and len(by_axis) > 1:
                title += ", for runs from logs"
            hint = chart.hint
            if any(_tells_of(run, chart.limit) for run in own.values()):
                hint += " Dashed is the most that the masks allow."
            figures.append(_figure(title, hint, charts.line_chart(own, chart, axis)))
    return figures


def _usage_figures(runs: Sequence[RunLog]) -> list[str]:
    figures = []
    for run_index, run in enumerate(runs):
        hint = f"{run.name}, over the whole run"
        if len(run.usage) > _MOST_ACTION_PARTS:
            hint += f"; the first {_MOST_ACTION_PARTS} of {len(run.usage)} parts"
        for usage in run.usage[:_MOST_ACTION_PARTS]:
            figures.append(_figure(usage.name, hint, charts.usage_chart(usage, run_index)))
    return figures


def _section(title: str, figures: list[str]) -> str:
    if not figures:
        return ""
    return f"<h2>{escape(title)}</h2><section>{''.join(figures)}</section>"


def _figure(title: str, hint: str, svg: str) -> str:
    caption = f"<b>{escape(title)}</b><small>{escape(hint)}</small>"
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"
