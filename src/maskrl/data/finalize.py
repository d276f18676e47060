"""From the columns that were taken in to a checked `StepTable`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from maskrl.data import infer_spaces, trees
from maskrl.data.chunk import ErrorPolicy, RowErrors
from maskrl.data.masks import MaskColumn, may_hide_mask, proven_start
from maskrl.data.ordering import EpisodeIndex, episodes_of
from maskrl.data.table import StepTable, blocks
from maskrl.data.table_builder import TableBuilder
from maskrl.errors import DataError, MaskError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.masks.joint import AmbiguousMask
from maskrl.spec.masks.parser import MaskParser
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec

Report = Callable[[str], None]


def assemble(
    intake: TableBuilder, is_rllib: bool, skipped: ErrorPolicy, report: Report
) -> StepTable:
    columns, declared = intake.finish(), intake.declared
    good = ~columns["bad"]
    if not good.any():
        raise DataError(f"No row is sound. The first fault: {skipped.first}")
    mask = _recovered(columns, intake)
    source, names = mask.source, {"mask": mask.source.argument} | intake.names
    action_space = declared.action_space
    if action_space is None:
        action_space = infer_spaces.action_space_of(columns["action"], columns.get("mask"), good)
    observation_space = declared.observation_space
    if observation_space is None:
        observation_space = _observation_space(columns, source, good)
    guessed = {
        "observation": declared.observation_space is None,
        "action": declared.action_space is None,
        "mask": mask.is_guess,
    }
    table = StepTable(
        columns,
        names,
        intake.places,
        observation_space,
        action_space,
        source,
        tuple(name for name, is_guess in guessed.items() if is_guess),
        list(intake.agents.numbers),
        declared.recorded,
        EpisodeIndex(np.arange(0), np.zeros(1, np.int64)),
    )
    _check_rows(table, skipped, report)
    skipped.rows += int(columns["bad"].sum())
    if columns["bad"].all():
        raise DataError(f"No row is sound. The first fault: {skipped.first}")
    table.order = episodes_of(columns, intake.places, is_rllib, report)
    _note_gaps(table, report)
    return table


def _recovered(columns: dict[str, Any], intake: TableBuilder) -> MaskColumn:
    """Fills in the mask column from the tail, or from what the logged logits ruled out."""
    mask, declared, obs = intake.mask, intake.declared, columns["obs"]
    legal = columns.pop("logits", None)
    is_flat = isinstance(obs, np.ndarray) and obs.ndim == 2
    if mask.in_log == "tail":
        if isinstance(obs, dict) and declared.observation_space is not None:
            raise MaskError(
                "With a Dict space, flat observations are split in the order of its keys. Leave "
                'mask="tail" '
                "out, or pass action_space= in place of that space."
            )
        if declared.action_space is None or not isinstance(obs, np.ndarray) or obs.ndim < 2:
            raise MaskError(
                'mask="tail" needs flat observations, and the number of actions. Pass '
                "action_space= or env=."
            )
        width = MaskParser(ActionSpec(declared.action_space)).flat_size
        columns["mask"] = (obs[:, -1] if mask.source.stacked else obs)[:, -width:]
    if mask.in_log or legal is None or legal.all():
        return mask
    columns["mask"], width = legal, legal.shape[1]
    start = proven_start(obs, legal) if is_flat else None
    if start is not None and start + width == obs.shape[1] > width:
        return MaskColumn(MaskSource("tail"), "tail")
    if start is None or declared.observation_space is not None:
        intake.names["mask"] = intake.names["logits"]
        own = mask.source if mask.source.masked else MaskSource("info", ("action_mask",))
        return MaskColumn(own, "column", is_guess=not mask.source.masked)
    columns["mask"] = obs[:, start : start + width]
    for role in columns.keys() & {"obs", "next_obs"}:
        flat = columns[role]
        rest = np.delete(flat, np.s_[start : start + width], 1) if start else flat[:, width:]
        columns[role] = {"observations": rest} if rest.size else {}
    return MaskColumn(MaskSource("obs", ("action_mask",)), "obs")


def _observation_space(columns: dict[str, Any], source: MaskSource, good: np.ndarray) -> Any:
    space = infer_spaces.observation_space_of(columns["obs"], good, columns.get("next_obs"))
    if source.place != "obs":
        return space

    def as_tree(node: Any) -> Any:
        return {k: as_tree(v) for k, v in node.items()} if isinstance(node, spaces.Dict) else node

    mask_space = infer_spaces.mask_space_of(columns["mask"])
    return infer_spaces.as_space(trees.with_node(as_tree(space), source.keys, mask_space))


def _check_rows(table: StepTable, skipped: ErrorPolicy, report: Report) -> None:
    """Values against their spaces, and each action against its own mask."""
    spec = PolicySpec(table.observation_space, table.action_space, table.source)
    try:
        spec, has_flags = table.with_joint_masks(spec, trained=False), "mask" in table.columns
    except AmbiguousMask:
        has_flags = False  # A trainer's settings say how to read it, and the trainer checks it.
    bad, has_choice, outside = table.columns["bad"], not spec.actions.discrete_count, 0
    for rows in blocks(np.flatnonzero(~bad), spec):
        faults = RowErrors(skipped, lambda row, rows=rows: table.places.of(rows[row]))  # type: ignore[misc]
        _check_categories(table, spec, rows, faults)
        discrete, continuous = table.actions(spec, rows)
        flat_mask = table.flat_mask(spec, rows) if has_flags else None
        check_actions(table, spec, rows, discrete, flat_mask, faults)
        bad[rows[list(faults.rows)]] = True
        has_choice |= flat_mask is None or bool(
            (flat_mask[:, : spec.actions.width].sum(1) > spec.actions.discrete_count).any()
        )
        outside += int((np.abs(continuous[:, spec.actions.ranged]) > 1.001).any(1).sum())
    if not has_choice and not spec.actions.continuous_count:
        report("Every row has one legal action, so there is nothing to learn.")
    if outside:
        report(
            f"{outside:,} actions lie outside the bounds of {table.action_space}. They are learnt "
            "as logged, and clipped when acting. Check that they were not rescaled."
        )


def check_actions(
    table: StepTable,
    spec: PolicySpec,
    rows: np.ndarray,
    discrete: np.ndarray,
    flat_mask: np.ndarray | None,
    faults: RowErrors,
) -> None:
    name, actions = table.names["action"], spec.actions

    def shown(row: int) -> Any:
        return trees.rebuilt(table.columns["action"], lambda _, array: array[rows[row]].tolist())

    outside = (discrete < 0).any(1)
    faults.add(np.flatnonzero(outside), name, lambda x: f"{shown(x)} is not in {actions.space}")
    if flat_mask is None:
        return
    odd = (flat_mask != 0) & (flat_mask != 1)
    faults.add(
        np.flatnonzero(odd.any(1)),
        table.names["mask"],
        lambda row: f"it holds {flat_mask[row][odd[row]][0]:g}, where 1 means legal and 0 illegal",
    )
    illegal = np.take_along_axis(flat_mask, actions.offsets[:-1] + discrete.clip(0), 1) == 0
    if len(actions.space_order) > 1 and actions.discrete_count:
        # Under a rule, a parameter that does not apply may have an empty mask.
        illegal &= np.add.reduceat(flat_mask[:, : actions.width], actions.offsets[:-1], 1) > 0
    illegal = illegal.any(1)
    for parts, own in spec.joint.columns.items():
        cell = np.ravel_multi_index(discrete.clip(0).T[list(parts)], actions.sizes[list(parts)])
        illegal |= flat_mask[np.arange(len(rows)), own.start + cell] == 0
    faults.add(
        np.flatnonzero(illegal & ~outside),
        name,
        lambda row: f"the action {shown(row)} is illegal under its own mask, {table.names['mask']}",
    )


def _check_categories(
    table: StepTable, spec: PolicySpec, rows: np.ndarray, faults: RowErrors
) -> None:
    for leaf in (leaf for leaf in spec.features.leaves if leaf.kind == "category"):
        values = trees.by_row(trees.find(table.columns["obs"], leaf.keys)[rows])
        least, most = spec.features.least[leaf.columns], spec.features.most[leaf.columns]
        faults.add(
            np.flatnonzero(((values < least) | (values > most) | (values % 1 != 0)).any(1)),
            trees.dotted(table.names["obs"], leaf.keys),
            lambda row, x=values, space=leaf.space: f"{x[row].tolist()} is not in {space}",  # type: ignore[misc]
        )


def _note_gaps(table: StepTable, report: Report) -> None:
    columns, space = table.columns, table.action_space
    if not table.names.keys() & {"episode", "t", "terminated", "truncated", "done"}:
        report(
            "Nothing marks where episodes end, so each file or record is one. Name a column with "
            'columns={"done": ...}.'
        )
    if "mask" in columns or table.source.place == "none":
        return
    obs = columns["obs"]
    if table.source.masked:
        report(
            f"The environment has a mask in {table.source.name}, but the log has none, so every "
            'action counts as legal in learning. If it has one, pass columns={"mask": ...}.'
        )
    elif isinstance(obs, np.ndarray) and obs.ndim == 2 and isinstance(space, spaces.Discrete):
        rows = table.order.rows[:4096]
        discrete = columns["action"][rows].ravel() - space.start
        if (
            table.recorded is None
            and space.n > 1
            and may_hide_mask(obs[rows], discrete, int(space.n))
        ):
            report(
                "The observations are flat, and an action mask may be among their columns; nothing "
                'in the log proves where. Pass env= or observation_space=, or mask="tail" and '
                "action_space=."
            )
