"""`maskrl report`'s page: one HTML file with no scripts, which loads nothing else."""

from collections.abc import Sequence
from html import escape
from typing import Any

from maskrl.report import charts
from maskrl.report.runs import Logged

_MOST_PARTS = 8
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
# By section: the metric, its title, and a line on how to read it.
_CHARTS = {
    "Returns": [
        ("return", "Return in training", "The band is one standard deviation over episodes."),
        (
            "eval/return",
            "Return in evaluation",
            "The greedy policy, on the same episodes each time.",
        ),
        ("eval/wins", "Share of games won", "Against the evaluation's opponent."),
        ("length", "Episode length", "In steps."),
    ],
    "Masks": [
        ("entropy", "Entropy", "In nats. Dashed is the most that the masks allow."),
        ("forced_share", "Share of forced moves", "Decisions with one legal action teach nothing."),
        ("legal_share", "Share of actions that are legal", "Averaged over decisions."),
    ],
    "The update": [
        ("policy_loss", "Policy loss", "On the training data."),
        (
            "validation/policy_loss",
            "Policy loss on held-out episodes",
            "It rises once a log is memorised.",
        ),
        ("value_loss", "Value loss", "In scaled rewards."),
        ("kl", "KL divergence", "How far each update moves the policy."),
        (
            "explained_variance",
            "Explained variance",
            "1 is a perfect critic, 0 no better than a constant.",
        ),
        ("steps_per_second", "Steps a second", "Collecting and updating."),
    ],
}


def page(runs: Sequence[Logged]) -> str:
    names = list(dict.fromkeys(name for run in runs for row in run.rows for name in row))
    own = {
        "Custom metrics": [
            (x, x.replace("custom/", "", 1), "")
            for x in names
            if x.startswith(("custom/", "eval/custom/"))
        ],
        "By policy": [
            (x, x.removeprefix("policy/"), "")
            for x in names
            if x.startswith("policy/") and x.endswith("/return")
        ],
    }
    key = "".join(
        f'<span><i style="background:{charts.colour(i)}"></i>{escape(run.name)}</span>'
        for i, run in enumerate(runs)
    )
    parts = [
        f"<h1>{escape(', '.join(run.name for run in runs))}</h1>",
        _table(runs),
        f"<nav>{key}</nav>",
    ]
    for title, wanted in (_CHARTS | own).items():
        figures = [
            _figure(
                caption,
                hint,
                charts.curves(
                    runs, x, "return_std" * (x == "return"), "max_entropy" * (x == "entropy")
                ),
            )
            for x, caption, hint in wanted
            if x in names
        ]
        parts.append(_section(title, figures))
    usage = [
        _figure(
            x.name,
            f"{run.name}, over the whole run"
            + f"; the first {_MOST_PARTS} of {len(run.usage)} parts"
            * (len(run.usage) > _MOST_PARTS),
            charts.bars(x, index),
        )
        for index, run in enumerate(runs)
        for x in run.usage[:_MOST_PARTS]
    ]
    parts.insert(5, _section("How often each action was legal, and chosen", usage))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<title>maskrl: "
        f"{escape(runs[0].name)}</title><style>{_CSS}</style>{''.join(parts)}</html>\n"
    )


def _table(runs: Sequence[Logged]) -> str:
    """Results, and the settings in which the runs differ."""
    rows: dict[str, list[Any]] = {}
    for name in dict.fromkeys(name for run in runs for name in run.about):
        values = [run.about.get(name) for run in runs]
        is_shared = all(name in run.about for run in runs)
        if name in ("algorithm", "environment", "seed") or (
            is_shared and values.count(values[0]) < len(runs)
        ):
            rows[name] = values
    for name in ("steps", "seconds", "return", "eval/return"):
        found = [run.series(name)[1] for run in runs]
        if any(map(len, found)):
            label = name if name in ("steps", "seconds") else f"last {name}"
            rows[label] = [
                (f"{x[-1]:,.0f}" if abs(x[-1]) >= 1000 else f"{x[-1]:.4g}") if len(x) else None
                for x in found
            ]
    head = "".join(f"<th>{escape(run.name)}</th>" for run in runs)
    body = "".join(
        f"<tr><th>{escape(name)}</th>"
        + "".join(f"<td>{escape('' if x is None else str(x))}</td>" for x in values)
        + "</tr>"
        for name, values in rows.items()
    )
    return f"<table><thead><tr><th></th>{head}</tr></thead><tbody>{body}</tbody></table>"


def _section(title: str, figures: list[str]) -> str:
    return f"<h2>{title}</h2><section>{''.join(figures)}</section>" if figures else ""


def _figure(caption: str, hint: str, svg: str) -> str:
    words = f"<b>{escape(caption)}</b><small>{escape(hint)}</small>"
    return f"<figure><figcaption>{words}</figcaption>{svg}</figure>"
