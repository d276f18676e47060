"""What `maskrl inspect` says about a dataset."""

from typing import Any

import numpy as np

from maskrl.data.dataset import Dataset
from maskrl.data.table import StepTable, blocks
from maskrl.errors import MaskError
from maskrl.spec.spec import PolicySpec

_MOST_SHOWN = 12


def spaces_line(table: StepTable) -> str:
    observations, actions = (
        f"{getattr(table, f'{what}_space')}{' (inferred)' * (what in table.inferred)}"
        for what in ("observation", "action")
    )
    mask = f"the mask is {table.names['mask']}" if "mask" in table.columns else "no mask"
    rewards = "; no rewards" * ("reward" not in table.columns)
    return f"observations {observations}, actions {actions}; {mask}{rewards}"


def summary_of(data: Dataset) -> dict[str, Any]:
    head = {
        "format": data.format,
        "problems": data.problems,
        "skipped": data.skipped,
        "unused_columns": data.unused_columns,
    }
    if None in data._tables:
        return head | _totals(data) | _of_table(data._tables[None])
    own = {name: _totals(x) | _of_table(x._tables[name]) for name, x in data.by_policy.items()}
    return head | _totals(data) | {"policies": own}


def summary_text(summary: dict[str, Any]) -> str:
    lines = [f"format        {summary['format']}"]
    for name, own in summary.get("policies", {None: summary}).items():
        lines += [] if name is None else [f"\npolicy        {name}, for {own['agents']}"]
        lines += _lines(own)
    lines += [f"not used      {', '.join(summary['unused_columns'])}"] * bool(
        summary["unused_columns"]
    )
    return "\n".join(lines + [f"problem       {x}" for x in summary["problems"] or ["none"]])


def _totals(data: Dataset) -> dict[str, Any]:
    ends = {
        how: sum(int(x.columns[how][x.last_rows].sum()) for x in data._tables.values())
        for how in ("terminated", "truncated")
    }
    returns = data.returns
    spread = {name: float(getattr(returns, name)()) for name in ("mean", "std", "min", "max")}
    return {"episodes": len(data), "steps": data.steps, **ends, "returns": spread}


def _of_table(table: StepTable) -> dict[str, Any]:
    spec = PolicySpec(table.observation_space, table.action_space, table.source)
    actions, has_flags = spec.actions, "mask" in table.columns
    try:
        spec = table.with_joint_masks(spec, trained=False)
    except MaskError:
        has_flags = False
    used, legal, forced = np.zeros(actions.width, np.int64), 0.0, 0
    for rows in blocks(table.order.rows, spec):
        chosen = table.actions(spec, rows)[0] + actions.offsets[:-1]
        used += np.bincount(chosen.ravel(), minlength=actions.width)
        if has_flags:
            counts = table.flat_mask(spec, rows)[:, : actions.width].sum(1, np.float64)
            legal, forced = legal + counts.sum(), forced + (counts == actions.discrete_count).sum()
    steps, by_part = len(table.order.rows), np.split(used, actions.offsets[1:-1])
    return {
        "observation_space": str(table.observation_space),
        "action_space": str(table.action_space),
        "inferred": [what for what in table.inferred if what != "mask"],
        "has_rewards": "reward" in table.columns,
        "agents": [str(agent) for agent in table.agents],
        "mask": table.names["mask"] if "mask" in table.columns else None,
        "legal_share": float(legal / steps / actions.width) if has_flags else None,
        "forced_share": float(forced / steps) if has_flags else None,
        "action_use": {
            actions.part_name(part): {
                str(actions.starts[part] + option): int(count)
                for option, count in enumerate(by_part[part])
                if count
            }
            for part in range(actions.discrete_count)
        },
    }


def _lines(own: dict[str, Any]) -> list[str]:
    unfinished = own["episodes"] - own["terminated"] - own["truncated"]
    lines = [
        f"episodes      {own['episodes']:,}: {own['terminated']:,} terminated, "
        f"{own['truncated']:,} truncated, {unfinished:,} unfinished",
        f"steps         {own['steps']:,}",
        "returns       " + ", ".join(f"{name} {x:.4g}" for name, x in own["returns"].items()),
    ]
    lines[-1] = lines[-1] if own["has_rewards"] else "returns       none: there is no reward column"
    for what in ("observation", "action"):
        lines.append(f"{what:14}{own[f'{what}_space']}{' (inferred)' * (what in own['inferred'])}")
    lines.append(f"mask          {own['mask'] or 'none'}")
    if own["legal_share"] is not None:
        lines[-1] += f": {own['legal_share']:.1%} legal, {own['forced_share']:.1%} of steps forced"
    for part, counts in list(own["action_use"].items())[:_MOST_SHOWN]:
        common = sorted(counts, key=counts.get, reverse=True)[:_MOST_SHOWN]
        shares = ", ".join(f"{x}: {counts[x] / own['steps']:.1%}" for x in sorted(common, key=int))
        more = f", and {len(counts) - len(common)} more" * (len(counts) > len(common))
        lines.append(f"use           {part} {shares}{more}")
    return lines
