"""From accumulated columns to a checked `StepTable`, with its mask, spaces and episodes."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.data import infer_spaces, trees
from maskrl.data.action_units import in_env_units, log_stretch
from maskrl.data.chunk import ErrorPolicy, RowErrors, Schema, Warn
from maskrl.data.column_mapping import END_ROLES, EPISODE_STARTS, normalized_name
from maskrl.data.infer_spaces import LabelSpaces
from maskrl.data.labels import order_by_mask
from maskrl.data.masks import MaskColumn, find_mask_in_flat_obs, may_hide_mask
from maskrl.data.ordering import EpisodeIndex, find_episodes
from maskrl.data.table import StepTable, as_logged, blocks
from maskrl.data.table_builder import TableBuilder
from maskrl.data.trees import Tree
from maskrl.errors import DataError, MaskError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.features import FeatureLeaf
from maskrl.spec.masks.joint import AmbiguousMask
from maskrl.spec.masks.parser import MaskParser
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec
from maskrl.spec.structure import Structure

_EPISODE_MARKS = {"episode", "t", "start", *END_ROLES}
"""The roles that can tell where an episode ends."""


def finalize_table(
    builder: TableBuilder,
    is_rllib: bool,
    normalized_actions: bool | None,
    error_policy: ErrorPolicy,
    warn: Warn,
) -> StepTable:
    """Make a builder's table: recover the mask, infer spaces, check rows and find episodes."""
    columns = builder.finish()
    schema = builder.schema
    names = dict(builder.names)
    _check_any_valid(columns, error_policy)

    obs_labels, action_labels = _finish_labels(builder, columns)
    is_sampled = columns.pop("is_sampled")
    logged = columns["action"]
    columns["action"] = in_env_units(
        logged, schema.action_space, is_sampled, is_rllib, normalized_actions, warn
    )
    if "log_prob" in columns:
        stretch = log_stretch(logged, columns["action"], schema.action_space)
        columns["log_prob"] = columns["log_prob"] - stretch

    mask_column = builder.mask_column
    legal_by_logits = columns.pop("logits", None)
    if mask_column.in_log == "tail":
        columns["mask"] = _tail_masks(columns["obs"], schema, mask_column.source)
        if "next_obs" in columns:
            columns["next_mask"] = _tail_masks(columns["next_obs"], schema, mask_column.source)
    elif mask_column.in_log is None and legal_by_logits is not None and not legal_by_logits.all():
        mask_column = _recover_masks(columns, legal_by_logits, schema, mask_column.source)
        if mask_column.in_log == "column":
            names["mask"] = names["logits"]
    names.setdefault("mask", mask_column.source.argument)

    is_valid = ~columns["bad"]
    action_space = schema.action_space
    if action_space is None:
        action_space = infer_spaces.action_space_of(
            columns["action"], columns.get("mask"), is_valid, action_labels
        )
    observation_space = schema.observation_space
    if observation_space is None:
        observation_space = _infer_observation_space(
            columns, mask_column.source, is_valid, obs_labels
        )
    is_inferred = {
        "observation": schema.observation_space is None,
        "action": schema.action_space is None,
        "mask": mask_column.is_guess,
    }

    table = StepTable(
        columns=columns,
        names=names,
        places=builder.origins,
        observation_space=observation_space,
        action_space=action_space,
        source=mask_column.source,
        inferred=tuple(what for what in is_inferred if is_inferred[what]),
        agents=builder.agents.ids,
        recorded=schema.recorded,
        candidates=schema.candidates,
        sets=builder.sets,
        order=EpisodeIndex(np.arange(0), np.zeros(1, np.int64)),  # Until all bad rows are known.
    )
    _check_rows(table, error_policy, warn)
    error_policy.skipped_rows += int(columns["bad"].sum())
    _check_any_valid(columns, error_policy)
    table.order = find_episodes(columns, builder.origins, is_rllib, warn)
    if not names.keys() & _EPISODE_MARKS:
        warn(
            "Nothing marks where episodes end, so each file or record is one. Name a column with "
            'columns={"done": ...}.'
        )
    _warn_of_missing_mask(table, warn)
    if normalized_name(names.get("done", names.get("terminated", ""))) in EPISODE_STARTS:
        warn(
            "The column that ends episodes is named like one that starts them, so each is cut a "
            "step late. Leave it out of columns=, and it is read as that."
        )
    if (rounded := builder.episodes.rounded_id()) is not None:
        warn(
            f"Episode ids such as {rounded} have lost their last digits, so different episodes may "
            "be joined. Export them as text or whole numbers."
        )
    return table


def _finish_labels(
    builder: TableBuilder, columns: dict[str, Tree]
) -> tuple[LabelSpaces, LabelSpaces]:
    """Return the spaces of the observations' and actions' labels, and renumber their columns."""
    is_valid = ~columns["bad"]
    obs_coder, action_coder = builder.labels["obs"], builder.labels["action"]
    obs_roles = columns.keys() & {"obs", "next_obs"}
    obs_labels = obs_coder.finish([columns[role] for role in obs_roles], is_valid)
    for role in obs_roles:
        columns[role] = obs_coder.recode(columns[role], obs_labels)

    action_labels = action_coder.finish([columns["action"]], is_valid)
    if action_coder.has_legal_sets:
        columns["mask"] = action_coder.masks_of(columns["mask"], action_labels[()])
    elif action_coder.is_one_label and "mask" in columns:
        positions = action_coder.recode(columns["action"], action_labels)[is_valid]
        name = builder.names.get("mask", "the mask")
        action_labels[()] = order_by_mask(
            action_labels[()], positions, columns["mask"][is_valid], name
        )
    columns["action"] = action_coder.recode(columns["action"], action_labels)
    return obs_labels, action_labels


def _check_any_valid(columns: dict[str, Tree], error_policy: ErrorPolicy) -> None:
    if columns["bad"].all():
        raise DataError(f"No row is sound. The first fault: {error_policy.first_fault}")


def _tail_masks(obs: Tree, schema: Schema, source: MaskSource) -> np.ndarray:
    """Return the masks that are at the end of flat observations."""
    if isinstance(obs, dict) and schema.observation_space is not None:
        raise MaskError(
            "With a Dict space, flat observations are split in the order of its keys. Leave "
            'mask="tail" out, or pass action_space= in place of that space.'
        )
    if schema.action_space is None or not isinstance(obs, np.ndarray) or obs.ndim < 2:
        raise MaskError(
            'mask="tail" needs flat observations, and the number of actions. Pass '
            "action_space= or env=."
        )
    width = MaskParser(ActionSpec(schema.action_space)).vector_size
    last_frames = obs[:, -1] if source.stacked else obs
    return last_frames[:, -width:]


def _recover_masks(
    columns: dict[str, Tree], legal: np.ndarray, schema: Schema, source: MaskSource
) -> MaskColumn:
    """Fill in the mask column from what the logged logits left `legal`, and say where it is.

    If flat observations hold the same values, then that is where the environment has its mask.
    """
    obs = columns["obs"]
    width = legal.shape[1]
    columns["mask"] = legal
    start = find_mask_in_flat_obs(obs, legal) if _is_flat(obs) else None
    if start is not None and start > 0 and start + width == obs.shape[1]:
        if "next_obs" in columns:
            columns["next_mask"] = columns["next_obs"][:, start:]
        return MaskColumn(MaskSource("tail"), "tail")
    if start is not None and schema.observation_space is None:
        _split_flat_obs(columns, start, width)
        return MaskColumn(MaskSource("obs", ("action_mask",)), "obs")
    if source.masked:
        return MaskColumn(source, "column")
    return MaskColumn(MaskSource("info", ("action_mask",)), "column", is_guess=True)


def _split_flat_obs(columns: dict[str, Tree], start: int, width: int) -> None:
    """Split flat observations into the mask, which begins at `start`, and "observations"."""
    mask_slice = slice(start, start + width)
    for role, mask_role in [("obs", "mask"), ("next_obs", "next_mask")]:
        if role in columns:
            flat = columns[role]
            columns[mask_role] = flat[:, mask_slice]
            # A slice, where it will do, is not copied into memory.
            rest = np.delete(flat, mask_slice, 1) if start else flat[:, width:]
            columns[role] = {"observations": rest} if rest.size else {}


def _is_flat(obs: Tree) -> bool:
    return isinstance(obs, np.ndarray) and obs.ndim == 2


def _infer_observation_space(
    columns: dict[str, Tree], source: MaskSource, is_valid: np.ndarray, labels: LabelSpaces
) -> Space:
    """Infer the space of the observations, with the mask put back if it was inside them."""
    space = infer_spaces.observation_space_of(
        columns["obs"], is_valid, columns.get("next_obs"), labels
    )
    if source.place != "obs":
        return space

    def as_tree(node: Any) -> Any:
        return {k: as_tree(v) for k, v in node.items()} if isinstance(node, spaces.Dict) else node

    mask_space = infer_spaces.mask_space_of(columns["mask"])
    return infer_spaces.as_space(trees.with_node(as_tree(space), source.keys, mask_space))


def _check_rows(table: StepTable, error_policy: ErrorPolicy, warn: Warn) -> None:
    """Mark the rows whose values are outside their spaces, or whose action is masked."""
    spec = PolicySpec(table.observation_space, table.action_space, table.source)
    has_masks = "mask" in table.columns
    try:
        spec = table.with_joint_masks(spec, trained=False)
        has_masks = has_masks and not _fits_only_as_padded_rows(table, spec)
    except AmbiguousMask:
        has_masks = False  # A trainer's settings say how to read it, and the trainer checks it.
    actions = spec.actions
    is_bad = table.columns["bad"]
    has_decision = not (has_masks and actions.discrete_count)
    out_of_bounds = 0
    for rows in blocks(np.flatnonzero(~is_bad), spec):
        checker = _BlockChecker(table, spec, rows, error_policy)
        checker.check_categories()
        discrete, continuous = table.actions(spec, rows)
        flat_mask = table.flat_mask(spec, rows) if has_masks else None
        checker.check_actions(discrete, flat_mask)
        is_bad[checker.bad_rows] = True
        if flat_mask is not None:
            legal_counts = flat_mask[:, : actions.width].sum(1)
            has_decision |= bool((legal_counts > actions.discrete_count).any())
        # Bounded continuous parts are encoded in [-1, 1].
        out_of_bounds += int((np.abs(continuous[:, actions.ranged]) > 1.001).any(1).sum())
    if not has_decision and not actions.continuous_count:
        warn("Every row has one legal action, so there is nothing to learn.")
    if out_of_bounds:
        warn(
            f"{out_of_bounds:,} actions lie outside the bounds of {table.action_space}. They are "
            "learnt as logged, and clipped when acting. Check that they were not rescaled."
        )


def _fits_only_as_padded_rows(table: StepTable, spec: PolicySpec) -> bool:
    """Return whether masks with both readings allow more actions as rows than as tables."""
    if table.doubt_about_masks(spec) is None:
        return False
    structure = Structure(joint_mask=False)
    as_rows = PolicySpec(
        table.observation_space, table.action_space, table.source, structure=structure
    )
    sample = table.first_rows(spec)
    discrete = table.actions(spec, sample)[0].clip(0)
    illegal = [_is_illegal(x, discrete, table.flat_mask(x, sample)).sum() for x in (as_rows, spec)]
    return bool(illegal[0] < illegal[1])


class _BlockChecker:
    """The checks on one block of a table's rows. A position counts within the block."""

    def __init__(
        self, table: StepTable, spec: PolicySpec, rows: np.ndarray, error_policy: ErrorPolicy
    ) -> None:
        self._table = table
        self._spec = spec
        self._rows = rows
        self._errors = RowErrors(error_policy, lambda position: table.places.of(rows[position]))

    @property
    def bad_rows(self) -> np.ndarray:
        """The rows of the table that have failed a check."""
        return self._rows[list(self._errors.rows)]

    def check_categories(self) -> None:
        """Report categorical observations that are not in their space."""
        for leaf in self._spec.features.leaves:
            if leaf.kind == "category":
                self._check_category(leaf)

    def check_actions(self, discrete: np.ndarray, flat_mask: np.ndarray | None) -> None:
        """Report actions that are not in their space, malformed masks, and illegal actions."""
        names = self._table.names
        is_outside = (discrete < 0).any(1)
        self._errors.add(
            np.flatnonzero(is_outside),
            names["action"],
            lambda position: f"{self._action_at(position)} is not in {self._spec.actions.space}",
        )
        if flat_mask is None:
            return
        self._check_mask_values(flat_mask)
        is_illegal = _is_illegal(self._spec, discrete.clip(0), flat_mask)
        self._errors.add(
            np.flatnonzero(is_illegal & ~is_outside),
            names["action"],
            lambda position: (
                f"the action {self._action_at(position)} is illegal under its own mask, "
                f"{names['mask']}"
            ),
        )

    def _check_category(self, leaf: FeatureLeaf) -> None:
        values = trees.by_row(trees.find(self._table.columns["obs"], leaf.keys)[self._rows])
        low = self._spec.features.least[leaf.columns]
        high = self._spec.features.most[leaf.columns]
        is_outside = (values < low) | (values > high) | (values % 1 != 0)
        self._errors.add(
            np.flatnonzero(is_outside.any(1)),
            trees.dotted(self._table.names["obs"], leaf.keys),
            lambda position: f"{values[position].tolist()} is not in {leaf.space}",
        )

    def _check_mask_values(self, flat_mask: np.ndarray) -> None:
        is_invalid = (flat_mask != 0) & (flat_mask != 1)

        def fault(position: int) -> str:
            value = flat_mask[position][is_invalid[position]][0]
            return f"it holds {value:g}, where 1 means legal and 0 illegal"

        self._errors.add(np.flatnonzero(is_invalid.any(1)), self._table.names["mask"], fault)

    def _action_at(self, position: int) -> Any:
        """Return an action in plain Python values, for a message."""
        row = self._rows[position]
        action = as_logged(
            trees.take(self._table.columns["action"], [row]), self._table.action_space
        )
        return trees.map_arrays(action, lambda keys, x: x.tolist()[0])


def _is_illegal(spec: PolicySpec, discrete: np.ndarray, flat_mask: np.ndarray) -> np.ndarray:
    """Return whether each row's mask forbids a part of its action, or a combination of parts."""
    actions = spec.actions
    part_starts = actions.offsets[:-1]
    is_part_illegal = np.take_along_axis(flat_mask, part_starts + discrete, 1) == 0
    if len(actions.space_order) > 1 and actions.discrete_count:
        # Under a rule, a parameter that does not apply may have an empty mask.
        is_part_illegal &= np.add.reduceat(flat_mask[:, : actions.width], part_starts, 1) > 0
    is_illegal = is_part_illegal.any(1)
    for parts, joint_columns in spec.joint.columns.items():
        cell = np.ravel_multi_index(discrete.T[list(parts)], actions.sizes[list(parts)])
        is_illegal |= flat_mask[np.arange(len(flat_mask)), joint_columns.start + cell] == 0
    return is_illegal


def _warn_of_missing_mask(table: StepTable, warn: Warn) -> None:
    """Warn if the log has no masks, but the environment has them or may have had."""
    if "mask" in table.columns or table.source.place == "none":
        return
    if table.source.masked:
        warn(
            f"The environment has a mask in {table.source.name}, but the log has none, so every "
            'action counts as legal in learning. If it has one, pass columns={"mask": ...}.'
        )
    elif _may_have_flattened_mask(table):
        warn(
            "The observations are flat, and an action mask may be among their columns; nothing "
            'in the log proves where. Pass env= or observation_space=, or mask="tail" and '
            "action_space=."
        )


def _may_have_flattened_mask(table: StepTable) -> bool:
    obs = table.columns["obs"]
    space = table.action_space
    if table.recorded is not None or not _is_flat(obs):
        return False
    if not isinstance(space, spaces.Discrete) or space.n <= 1:
        return False
    sample = table.order.rows[:4096]
    options = table.columns["action"][sample].ravel() - space.start
    return may_hide_mask(obs[sample], options, int(space.n))
