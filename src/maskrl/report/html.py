"""Builds `maskrl report`'s page: one HTML file with no scripts, which loads nothing else."""

from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

from maskrl.report import charts
from maskrl.report.runs import RunLog
from maskrl.report.seeds import MARGIN

_MOST_ACTION_PARTS = 8
"""How many parts of each run's action get a chart of their options."""
_ALWAYS_SHOWN = ("algorithm", "environment", "seed")
"""The settings that the table lists even if all runs agree on them."""
_CSS = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c }
body { max-width: 1320px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.6em; border-bottom: 1px solid #ddd }
table { border-collapse: collapse }
th, td { padding: .2em 1.2em .2em 0; text-align: left; overflow-wrap: anywhere }
tbody th { font-weight: normal; color: #555 }
nav { position: sticky; top: 0; background: #fff; padding: .5em 0 } nav span { margin-right: 1.5em }
i { display: inline-block; width: 1.2em; height: .6em; margin-right: .4em }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(340px, 1fr)); gap: 1.2em }
figure { margin: 0 } figcaption { overflow-wrap: anywhere } small { display: block; color: #555 }
svg { width: 100%; height: auto }
"""


class _MetricChart(NamedTuple):
    """The description of one line chart, which is drawn if any run has its metric."""

    metric: str
    title: str
    hint: str = ""
    """A line on how to read it."""
    band: str = ""
    """The metric that is shaded on either side of the line."""
    limit: str = ""
    """The metric that is drawn dashed."""


_RETURN_CHARTS = [
    _MetricChart(
        "return",
        "Return in training",
        "The band is one standard deviation over episodes, or for seeds a 95% interval.",
        band="return_std",
    ),
    _MetricChart(
        "eval/return", "Return in evaluation", "The greedy policy, on the same episodes each time."
    ),
    _MetricChart("eval/wins", "Share of games won", "Against the evaluation's opponent."),
    _MetricChart(
        "eval/exploitability", "Exploitability", "What a best response gains. 0 is an equilibrium."
    ),
    _MetricChart("eval/lead", "Lead over the best so far", "In payoff, against earlier policies."),
    _MetricChart("length", "Episode length", "In steps."),
]
_MASK_CHARTS = [
    _MetricChart(
        "entropy",
        "Entropy",
        "In nats. Dashed is the most that the masks allow.",
        limit="max_entropy",
    ),
    _MetricChart(
        "forced_share", "Share of forced moves", "Decisions with one legal action teach nothing."
    ),
    _MetricChart("legal_share", "Share of actions that are legal", "Averaged over decisions."),
]
_UPDATE_CHARTS = [
    _MetricChart("policy_loss", "Policy loss", "On the training data."),
    _MetricChart(
        "validation/policy_loss",
        "Policy loss on held-out episodes",
        "It rises once a log is memorised.",
    ),
    _MetricChart("value_loss", "Value loss", "In scaled rewards."),
    _MetricChart("q", "Mean Q-value", "It should level off near the discounted return."),
    _MetricChart("td_loss", "Temporal-difference loss", "In units of the temperature."),
    _MetricChart("epsilon", "Share of random actions", "While collecting."),
    _MetricChart("kl", "KL divergence", "How far each update moves the policy."),
    _MetricChart(
        "explained_variance",
        "Explained variance",
        "1 is a perfect critic, 0 no better than a constant.",
    ),
    _MetricChart("steps_per_second", "Steps a second", "Collecting and updating."),
]


def render_report(runs: Sequence[RunLog]) -> str:
    """Return the HTML page on one run, or on several side by side."""
    metrics = list(dict.fromkeys(name for run in runs for row in run.rows for name in row))
    metrics = [name for name in metrics if not name.endswith(MARGIN)]
    custom_charts = [
        _MetricChart(metric, metric.replace("custom/", "", 1))
        for metric in metrics
        if metric.startswith(("custom/", "eval/custom/"))
    ]
    policy_charts = [
        _MetricChart(metric, metric.removeprefix("policy/"))
        for metric in metrics
        if metric.startswith("policy/") and metric.endswith("/return")
    ]

    def figures(wanted: list[_MetricChart]) -> list[str]:
        return [_metric_figure(runs, chart) for chart in wanted if chart.metric in metrics]

    body = [
        f"<h1>{escape(', '.join(run.name for run in runs))}</h1>",
        _summary_table(runs),
        _legend(runs),
        _section("Returns", figures(_RETURN_CHARTS)),
        _section("Masks", figures(_MASK_CHARTS)),
        _section("How often each action was legal, and chosen", _usage_figures(runs)),
        _section("The update", figures(_UPDATE_CHARTS)),
        _section("Custom metrics", figures(custom_charts)),
        _section("By policy", figures(policy_charts)),
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>maskrl: {escape(runs[0].name)}</title>"
        f"<style>{_CSS}</style>{''.join(body)}</html>\n"
    )


def _legend(runs: Sequence[RunLog]) -> str:
    entries = [
        f'<span><i style="background:{charts.run_colour(index)}"></i>{escape(run.name)}</span>'
        for index, run in enumerate(runs)
    ]
    return f"<nav>{''.join(entries)}</nav>"


def _summary_table(runs: Sequence[RunLog]) -> str:
    """Return a table with a column for each run: the settings that differ, then the results."""
    head = "".join(f"<th>{escape(run.name)}</th>" for run in runs)
    rows = _setting_rows(runs) | _result_rows(runs)
    body = "".join(_table_row(label, values) for label, values in rows.items())
    return f"<table><thead><tr><th></th>{head}</tr></thead><tbody>{body}</tbody></table>"


def _setting_rows(runs: Sequence[RunLog]) -> dict[str, list[Any]]:
    rows = {}
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [run.settings.get(name) for run in runs]
        is_in_every_run = all(name in run.settings for run in runs)
        differs = values.count(values[0]) < len(values)
        if name in _ALWAYS_SHOWN or (is_in_every_run and differs and name != "log"):
            rows[name] = values
    return rows


def _result_rows(runs: Sequence[RunLog]) -> dict[str, list[Any]]:
    labels = {
        "steps": "steps",
        "seconds": "seconds",
        "return": "last return",
        "eval/return": "last eval/return",
    }
    rows = {}
    for metric, label in labels.items():
        values = [_last_value_text(run, metric) for run in runs]
        if any(values):
            rows[label] = values
    return rows


def _last_value_text(run: RunLog, metric: str) -> str | None:
    _, values = run.series(metric)
    if len(values) == 0:
        return None
    last = values[-1]
    text = f"{last:,.0f}" if abs(last) >= 1000 else f"{last:.4g}"
    _, margins = run.series(metric + MARGIN)
    return f"{text} ± {margins[-1]:.2g}" if "return" in metric and len(margins) else text


def _table_row(label: str, values: list[Any]) -> str:
    texts = ["" if value is None else str(value) for value in values]
    cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
    return f"<tr><th>{escape(label)}</th>{cells}</tr>"


def _metric_figure(runs: Sequence[RunLog], chart: _MetricChart) -> str:
    svg = charts.line_chart(runs, chart.metric, band=chart.band, limit=chart.limit)
    return _figure(chart.title, chart.hint, svg)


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
    return f"<h2>{title}</h2><section>{''.join(figures)}</section>"


def _figure(title: str, hint: str, svg: str) -> str:
    caption = f"<b>{escape(title)}</b><small>{escape(hint)}</small>"
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"
