"""From the columns that were taken in to a checked `Table`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from maskrl.data import inference, trees
from maskrl.data.chunk import Faults, Skipped
from maskrl.data.intake import Intake
from maskrl.data.masks import Located, may_hide_mask, proven_start
from maskrl.data.ordering import Order, episodes_of
from maskrl.data.table import Table, blocks
from maskrl.errors import DataError, MaskError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.mask_forms import MaskForms
from maskrl.spec.mask_source import MaskSource
from maskrl.spec.spec import Spec

Report = Callable[[str], None]


def assemble(intake: Intake, is_rllib: bool, skipped: Skipped, report: Report) -> Table:
    columns, declared = intake.finish(), intake.declared
    good = ~columns["bad"]
    if not good.any():
        raise DataError(f"No row is sound. The first fault: {skipped.first}")
    mask = _recovered(columns, intake)
    source, names = mask.source, {"mask": mask.source.argument} | intake.names
    action_space = declared.action_space
    if action_space is None:
        action_space = inference.action_space_of(columns["action"], columns.get("mask"), good)
    observation_space = declared.observation_space
    if observation_space is None:
        observation_space = _observation_space(columns, source, good)
    guessed = {
        "observation": declared.observation_space is None,
        "action": declared.action_space is None,
        "mask": mask.is_guess,
    }
    table = Table(
        columns,
        names,
        intake.places,
        observation_space,
        action_space,
        source,
        tuple(name for name, is_guess in guessed.items() if is_guess),
        list(intake.agents.numbers),
        declared.recorded,
        Order(np.arange(0), np.zeros(1, np.int64)),
    )
    _check_rows(table, skipped, report)
    skipped.rows += int(columns["bad"].sum())
    if columns["bad"].all():
        raise DataError(f"No row is sound. The first fault: {skipped.first}")
    table.order = episodes_of(columns, intake.places, is_rllib, report)
    _note_gaps(table, report)
    return table


def _recovered(columns: dict[str, Any], intake: Intake) -> Located:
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
        width = MaskForms(ActionSpec(declared.action_space)).flat_size
        columns["mask"] = (obs[:, -1] if mask.source.stacked else obs)[:, -width:]
    if mask.in_log or legal is None or legal.all():
        return mask
    columns["mask"], width = legal, legal.shape[1]
    start = proven_start(obs, legal) if is_flat else None
    if start is not None and start + width == obs.shape[1] > width:
        return Located(MaskSource("tail"), "tail")
    if start is None or declared.observation_space is not None:
        intake.names["mask"] = intake.names["logits"]
        own = mask.source if mask.source.masked else MaskSource("info", ("action_mask",))
        return Located(own, "column", is_guess=not mask.source.masked)
    columns["mask"] = obs[:, start : start + width]
    for role in columns.keys() & {"obs", "next_obs"}:
        flat = columns[role]
        rest = np.delete(flat, np.s_[start : start + width], 1) if start else flat[:, width:]
        columns[role] = {"observations": rest} if rest.size else {}
    return Located(MaskSource("obs", ("action_mask",)), "obs")


def _observation_space(columns: dict[str, Any], source: MaskSource, good: np.ndarray) -> Any:
    space = inference.observation_space_of(columns["obs"], good, columns.get("next_obs"))
    if source.place != "obs":
        return space

    def as_tree(node: Any) -> Any:
        return {k: as_tree(v) for k, v in node.items()} if isinstance(node, spaces.Dict) else node

    mask_space = inference.mask_space_of(columns["mask"])
    return inference.as_space(trees.with_node(as_tree(space), source.keys, mask_space))


def _check_rows(table: Table, skipped: Skipped, report: Report) -> None:
    """Values against their spaces, and each action against its own mask."""
    spec = Spec(table.observation_space, table.action_space, table.source)
    try:
        spec, has_flags = table.with_joint_masks(spec, trained=False), "mask" in table.columns
    except MaskError as error:
        if not any(setting in str(error) for setting in ("binary_mask", "joint_mask", "rules.")):
            raise
        has_flags = False  # A trainer's settings say how to read it, and the trainer checks it.
    bad, has_choice, outside = table.columns["bad"], not spec.actions.choice_count, 0
    for rows in blocks(np.flatnonzero(~bad), spec):
        faults = Faults(skipped, lambda row, rows=rows: table.places.of(rows[row]))  # type: ignore[misc]
        _check_categories(table, spec, rows, faults)
        choices, numbers = table.actions(spec, rows)
        flags = table.flags(spec, rows) if has_flags else None
        check_actions(table, spec, rows, choices, flags, faults)
        bad[rows[list(faults.rows)]] = True
        has_choice |= flags is None or bool(
            (flags[:, : spec.actions.width].sum(1) > spec.actions.choice_count).any()
        )
        outside += int((np.abs(numbers[:, spec.actions.ranged]) > 1.001).any(1).sum())
    if not has_choice and not spec.actions.number_count:
        report("Every row has one legal action, so there is nothing to learn.")
    if outside:
        report(
            f"{outside:,} actions lie outside the bounds of {table.action_space}. They are learnt "
            "as logged, and clipped when acting. Check that they were not rescaled."
        )


def check_actions(
    table: Table,
    spec: Spec,
    rows: np.ndarray,
    choices: np.ndarray,
    flags: np.ndarray | None,
    faults: Faults,
) -> None:
    name, actions = table.names["action"], spec.actions

    def shown(row: int) -> Any:
        return trees.rebuilt(table.columns["action"], lambda _, array: array[rows[row]].tolist())

    outside = (choices < 0).any(1)
    faults.add(np.flatnonzero(outside), name, lambda x: f"{shown(x)} is not in {actions.space}")
    if flags is None:
        return
    odd = (flags != 0) & (flags != 1)
    faults.add(
        np.flatnonzero(odd.any(1)),
        table.names["mask"],
        lambda row: f"it holds {flags[row][odd[row]][0]:g}, where 1 means legal and 0 illegal",
    )
    illegal = np.take_along_axis(flags, actions.offsets[:-1] + choices.clip(0), 1) == 0
    if len(actions.space_order) > 1 and actions.choice_count:
        # Under a rule, a parameter that does not apply may have an empty mask.
        illegal &= np.add.reduceat(flags[:, : actions.width], actions.offsets[:-1], 1) > 0
    illegal = illegal.any(1)
    for parts, own in spec.joint.columns.items():
        cell = np.ravel_multi_index(choices.clip(0).T[list(parts)], actions.sizes[list(parts)])
        illegal |= flags[np.arange(len(rows)), own.start + cell] == 0
    faults.add(
        np.flatnonzero(illegal & ~outside),
        name,
        lambda row: f"the action {shown(row)} is illegal under its own mask, {table.names['mask']}",
    )


def _check_categories(table: Table, spec: Spec, rows: np.ndarray, faults: Faults) -> None:
    for leaf in (leaf for leaf in spec.features.leaves if leaf.kind == "category"):
        values = trees.by_row(trees.find(table.columns["obs"], leaf.keys)[rows])
        least, most = spec.features.least[leaf.columns], spec.features.most[leaf.columns]
        faults.add(
            np.flatnonzero(((values < least) | (values > most) | (values % 1 != 0)).any(1)),
            trees.dotted(table.names["obs"], leaf.keys),
            lambda row, x=values, space=leaf.space: f"{x[row].tolist()} is not in {space}",  # type: ignore[misc]
        )


def _note_gaps(table: Table, report: Report) -> None:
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
        choices = columns["action"][rows].ravel() - space.start
        if (
            table.recorded is None
            and space.n > 1
            and may_hide_mask(obs[rows], choices, int(space.n))
        ):
            report(
                "The observations are flat, and an action mask may be among their columns; nothing "
                'in the log proves where. Pass env= or observation_space=, or mask="tail" and '
                "action_space=."
            )
