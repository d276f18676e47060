"""What `maskrl inspect` says about a dataset, as plain values and as text."""

from collections.abc import Collection
from typing import Any

import numpy as np

from maskrl.data.dataset import Dataset
from maskrl.data.table import StepTable, blocks
from maskrl.errors import MaskError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.spec import PolicySpec

_MAX_SHOWN = 12
"""The most action parts, and options of a part, that the text lists."""


def spaces_line(table: StepTable) -> str:
    """Describe a table's spaces and mask in one line."""
    observations = _space_text(table.observation_space, "observation", table.inferred)
    actions = _space_text(table.action_space, "action", table.inferred)
    mask = f"the mask is {table.names['mask']}" if "mask" in table.columns else "no mask"
    line = f"observations {observations}, actions {actions}; {mask}"
    return line if "reward" in table.columns else f"{line}; no rewards"


def summary_of(data: Dataset) -> dict[str, Any]:
    """Summarise a dataset in values that JSON can hold."""
    summary = {
        "format": data.format,
        "problems": data.problems,
        "skipped": data.skipped,
        "unused_columns": data.unused_columns,
        **_totals(data),
    }
    if None in data._tables:
        return summary | _table_summary(data._tables[None])
    policies = {
        policy: _totals(subset) | _table_summary(data._tables[policy])
        for policy, subset in data.by_policy.items()
    }
    return summary | {"policies": policies}


def summary_text(summary: dict[str, Any]) -> str:
    """Lay out the result of `summary_of` for a terminal."""
    lines = [f"format        {summary['format']}"]
    if "policies" in summary:
        for policy, policy_summary in summary["policies"].items():
            lines.append(f"\npolicy        {policy}, for {policy_summary['agents']}")
            lines += _policy_lines(policy_summary)
    else:
        lines += _policy_lines(summary)
    if summary["unused_columns"]:
        lines.append(f"not used      {', '.join(summary['unused_columns'])}")
    lines += [f"problem       {problem}" for problem in summary["problems"] or ["none"]]
    return "\n".join(lines)


def _totals(data: Dataset) -> dict[str, Any]:
    def episodes_that(ending: str) -> int:
        tables = data._tables.values()
        return sum(int(table.columns[ending][table.last_rows].sum()) for table in tables)

    returns = data.returns
    return {
        "episodes": len(data),
        "steps": data.steps,
        "terminated": episodes_that("terminated"),
        "truncated": episodes_that("truncated"),
        "returns": {
            "mean": float(returns.mean()),
            "std": float(returns.std()),
            "min": float(returns.min()),
            "max": float(returns.max()),
        },
    }


def _table_summary(table: StepTable) -> dict[str, Any]:
    spec = PolicySpec(table.observation_space, table.action_space, table.source)
    has_readable_masks = "mask" in table.columns
    try:
        spec = table.with_joint_masks(spec, trained=False)
    except MaskError:
        has_readable_masks = False
    legal_share, forced_share = _mask_shares(table, spec) if has_readable_masks else (None, None)
    return {
        "observation_space": str(table.observation_space),
        "action_space": str(table.action_space),
        "inferred": table.inferred_spaces,
        "has_rewards": "reward" in table.columns,
        "agents": [str(agent) for agent in table.agents],
        "mask": table.names["mask"] if "mask" in table.columns else None,
        "legal_share": legal_share,
        "forced_share": forced_share,
        "action_use": _by_part_and_option(_option_counts(table, spec), spec.actions),
    }


def _mask_shares(table: StepTable, spec: PolicySpec) -> tuple[float, float]:
    """Return the share of options that are legal, and of steps with only one legal action."""
    actions = spec.actions
    legal_options = 0.0
    forced_steps = 0
    for rows in blocks(table.order.rows, spec):
        counts = spec.joint.supported_options(table.flat_mask(spec, rows)).sum(1, np.float64)
        legal_options += counts.sum()
        forced_steps += (counts == actions.discrete_count).sum()
    steps = len(table.order.rows)
    return float(legal_options / steps / actions.width), float(forced_steps / steps)


def _option_counts(table: StepTable, spec: PolicySpec) -> np.ndarray:
    """Count how often each option was chosen, with the discrete parts end to end."""
    counts = np.zeros(spec.actions.width, np.int64)
    for rows in blocks(table.order.rows, spec):
        discrete, _ = table.actions(spec, rows)
        chosen = discrete + spec.actions.offsets[:-1]
        counts += np.bincount(chosen.ravel(), minlength=len(counts))
    return counts


def _by_part_and_option(counts: np.ndarray, actions: ActionSpec) -> dict[str, dict[str, int]]:
    """Key the counts by their part's name and their option, leaving out those of zero."""
    named = {}
    for part in range(actions.discrete_count):
        part_counts = counts[actions.offsets[part] : actions.offsets[part + 1]]
        options = zip(actions.option_names(part), part_counts, strict=True)
        named[actions.part_name(part)] = {x: int(count) for x, count in options if count}
    return named


def _policy_lines(summary: dict[str, Any]) -> list[str]:
    unfinished = summary["episodes"] - summary["terminated"] - summary["truncated"]
    returns = "none: there is no reward column"
    if summary["has_rewards"]:
        returns = ", ".join(f"{name} {value:.4g}" for name, value in summary["returns"].items())
    mask = summary["mask"] or "none"
    if summary["legal_share"] is not None:
        mask += (
            f": {summary['legal_share']:.1%} legal, {summary['forced_share']:.1%} of steps forced"
        )
    inferred = summary["inferred"]
    lines = [
        f"episodes      {summary['episodes']:,}: {summary['terminated']:,} terminated, "
        f"{summary['truncated']:,} truncated, {unfinished:,} unfinished",
        f"steps         {summary['steps']:,}",
        f"returns       {returns}",
        f"observation   {_space_text(summary['observation_space'], 'observation', inferred)}",
        f"action        {_space_text(summary['action_space'], 'action', inferred)}",
        f"mask          {mask}",
    ]
    for part, counts in list(summary["action_use"].items())[:_MAX_SHOWN]:
        lines.append(f"use           {part} {_option_shares(counts, summary['steps'])}")
    return lines


def _option_shares(counts: dict[str, int], steps: int) -> str:
    """List the share of steps in which each of a part's commonest options was chosen."""
    commonest = sorted(counts, key=lambda option: counts[option], reverse=True)[:_MAX_SHOWN]
    shares = [f"{option}: {counts[option] / steps:.1%}" for option in counts if option in commonest]
    if len(counts) > len(commonest):
        shares.append(f"and {len(counts) - len(commonest)} more")
    return ", ".join(shares)


def _space_text(space: Any, what: str, inferred: Collection[str]) -> str:
    return f"{space} (inferred)" if what in inferred else f"{space}"
