"""One policy's logged steps, and their rows as a `PolicySpec` lays them out."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space

from maskrl.data import trees
from maskrl.data.chunk import RowOrigins
from maskrl.data.column_mapping import END_ROLES
from maskrl.data.ordering import EpisodeIndex
from maskrl.data.sets import SetColumn
from maskrl.data.trees import Tree
from maskrl.errors import MaskRLError, SpaceError, say
from maskrl.spec.doubt import Doubt
from maskrl.spec.labels import Labels
from maskrl.spec.masks.joint import UnexpectedJointMask
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.sets.layout import LEAD
from maskrl.spec.spaces import SET_TYPES, Keys, children, nodes, pick
from maskrl.spec.spec import PolicySpec

_BLOCK_BYTES = 2**23
"""The size of the features and flat masks of one block of rows."""
_SAMPLE_ROWS = 2048


@dataclass(kw_only=True)
class StepTable:
    """One policy's logged steps, as columns in the order of the files."""

    columns: dict[str, Tree]
    """A tree for each role.

    Always there: "obs", "action", "terminated", "truncated", "episode" and "agent" (codes, or -1),
    "has_next" (the row's "next_obs" is usable), "bad" (the row is left out) and "after_gap" (the
    line before it was skipped). There if the log has them: "reward", "t", "next_obs", "mask",
    "next_mask" (zeros where a row has none), and "log_prob" or "propensity" (unchecked, or NaN).
    "spare" is a dict of other columns of numbers, with NaN where a row has none.
    An observation's mask has been taken out of it, unless it is at its tail.
    """
    names: dict[str, str]
    """The name of each role's column in the log."""
    places: RowOrigins
    observation_space: Space
    action_space: Space
    source: MaskSource
    """Where a policy that learns from this will look for its mask."""
    inferred: tuple[str, ...]
    """Those of "observation", "action" and "mask" whose space or source nobody declared."""
    agents: list[Any]
    """The id of each code in the column "agent"."""
    recorded: dict[str, Any] | None
    """The header, if `record` wrote the log."""
    candidates: str | None
    """Where the observations have candidates, if the log had a row for each option."""
    sets: dict[Keys, SetColumn]
    """The values of each `Sequence` and `Graph`. The observations have only their numbers."""
    order: EpisodeIndex
    """The valid rows, by episode."""

    @property
    def episode_count(self) -> int:
        return len(self.order.starts) - 1

    @property
    def lengths(self) -> np.ndarray:
        """The steps in each episode."""
        return np.diff(self.order.starts)

    @property
    def last_rows(self) -> np.ndarray:
        """The last row of each episode."""
        return self.order.rows[self.order.starts[1:] - 1]

    @property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards."""
        return np.add.reduceat(self.rewards(self.order.rows), self.order.starts[:-1])

    @property
    def episode_agents(self) -> np.ndarray:
        """Each episode's agent, as a position in `agents`."""
        return self.columns["agent"][self.last_rows]

    @property
    def inferred_spaces(self) -> list[str]:
        """Those of "observation" and "action" whose space was read off the values."""
        return [what for what in self.inferred if what != "mask"]

    def rewards(self, rows: np.ndarray) -> np.ndarray:
        """Return these rows' rewards, which are zero if the log has none."""
        column = self.columns.get("reward")
        return np.zeros(len(rows)) if column is None else column[rows].astype(np.float64)

    def with_joint_masks(self, spec: PolicySpec, trained: bool) -> PolicySpec:
        """Return the spec with room for the joint masks that the log has."""
        if self.recorded:
            for parts in map(tuple, self.recorded["structure"]["tables"]):
                if parts not in spec.structure.tables:
                    spec = spec.with_joint_mask(parts, trained)
        first_valid_row = np.flatnonzero(~self.columns["bad"][:4096])[:1]
        try:
            self.flat_mask(spec, first_valid_row)
        except UnexpectedJointMask as joint_mask:
            return self.with_joint_masks(spec.with_joint_mask(joint_mask.parts, trained), trained)
        return spec

    def doubt_about_masks(self, spec: PolicySpec) -> Doubt | None:
        """Return a doubt if what the spec reads as joint masks could be padded rows."""
        if not spec.joint.columns:
            return None
        flat_mask = self.flat_mask(spec, self.first_rows(spec))
        return spec.joint.doubt_about(flat_mask, self.names["mask"])

    def first_rows(self, spec: PolicySpec) -> np.ndarray:
        """Return a sample of valid rows that is quick to read."""
        return next(blocks(np.flatnonzero(~self.columns["bad"])[:_SAMPLE_ROWS], spec))

    def check_fits(self, spec: PolicySpec) -> None:
        """Refuse a spec that was not made from this table, unless it reads the same columns."""
        tail = spec.mask_parser.vector_size if spec.trained_source.place == "tail" else 0
        obs_sizes = {x.keys: x.columns.stop - x.columns.start + tail for x in spec.features.leaves}
        if spec.candidates is not None:
            candidates = trees.find(self.columns["obs"], spec.candidates.keys)
            obs_sizes[spec.candidates.keys] = candidates[0].size
        action_sizes = {x.keys: x.parts.stop - x.parts.start for x in spec.actions.leaves}
        for role, spec_sizes, ours, theirs in [
            ("obs", obs_sizes, self.observation_space, spec.observation_space),
            ("action", action_sizes, self.action_space, spec.actions.space),
        ]:
            if labels_in(ours) != labels_in(theirs):
                raise SpaceError(
                    f"The policy was made for the {role} space {theirs}, and the log has {ours}. "
                    "Their labels must be the same. Learn from the earlier log and this together."
                )
            log_sizes = {keys: x[0].size for keys, x in trees.arrays_of(self.columns[role])}
            if role == "obs":
                log_sizes = {
                    k: x for k, x in log_sizes.items() if k in spec_sizes or not _is_hidden(spec, k)
                }
            sets_fit = spec.sets is None or spec.sets.fit(self.observation_space)
            if log_sizes != spec_sizes or not sets_fit:
                raise SpaceError(
                    f"The policy was made for the spaces {spec.observation_space} and "
                    f"{spec.actions.space}, but the log has {self.observation_space} and "
                    f"{self.action_space}. Read it with the env= that the policy was made for."
                )

    def next_flat_mask(self, spec: PolicySpec, rows: np.ndarray) -> np.ndarray:
        """Return the flat masks after these rows, with zeros where the log has no valid one."""
        if "mask" not in self.columns:
            return self.flat_mask(spec, rows)
        flat_mask = np.zeros((len(rows), spec.mask_parser.width), np.float32)
        if "next_mask" in self.columns:
            with suppress(MaskRLError):
                flat_mask = self.flat_mask(spec, rows, "next_mask")
            flat_mask[spec.mask_validator.invalid_rows(flat_mask)] = 0
        return flat_mask

    def flat_mask(self, spec: PolicySpec, rows: np.ndarray, role: str = "mask") -> np.ndarray:
        """Return these rows' flat masks, which allow everything if the log has no masks."""
        parser = spec.mask_parser
        flat_mask = np.ones((len(rows), parser.width), np.float32)
        masks = trees.take(self.columns.get(role), rows)
        if masks is None:
            return flat_mask
        is_flattened = self.recorded is not None or spec.source.listed
        if isinstance(masks, np.ndarray) and (
            is_flattened or masks.shape[1:] == parser.ready_shape
        ):
            flat_mask[:, : masks.shape[1]] = masks
            return flat_mask
        for position, row in enumerate(rows):
            try:
                parser.write(trees.take(masks, position), flat_mask[position], self.names["mask"])
            except UnexpectedJointMask:
                raise
            except MaskRLError as error:
                raise error._at(self.places.of(row)) from None
        return flat_mask

    def width(self, spec: PolicySpec) -> int:
        """Return a length of the rows of features that has room for every step's sets."""
        width = spec.width
        if spec.sets is None:
            return width
        for member in spec.sets.members:
            if not member.is_padded:
                width += self.sets[member.keys].most_values
            elif len(member.space.shape) > 1:
                slots = trees.find(self.columns["obs"], member.keys).shape[1]
                width += max(slots - member.space.shape[0], 0) * (LEAD + member.row.width)
        return width

    def features(
        self, spec: PolicySpec, rows: np.ndarray, flat_mask: np.ndarray, role: str = "obs"
    ) -> np.ndarray:
        """Return the features of these rows' "obs" or "next_obs", not yet normalised.

        In a log without masks, the rows of sets that do not exist are taken out of `flat_mask`.
        """
        obs = self.columns[role]
        features = np.empty((len(rows), self.width(spec)), np.float32)
        for leaf in spec.features.leaves:
            values = trees.find(obs, leaf.keys)[rows]
            if spec.trained_source.place == "tail":
                values = values[..., : leaf.shape[-1]]
            features[:, leaf.columns] = trees.by_row(values)
        features[:, spec.features.mask_columns] = flat_mask[:, : spec.mask_copy]
        if spec.candidates is not None:
            for position, row in enumerate(rows):
                spec.candidates.write(trees.take(obs, row), flat_mask[position], features[position])
        if spec.sets is None:
            return features
        mask_name = self.names["mask"] if "mask" in self.columns and role == "obs" else None
        for position, row in enumerate(rows):
            try:
                raw = self.raw_observation(row, role)
                spec.write_after_mask(raw, flat_mask[position], features[position], mask_name)
            except MaskRLError as error:
                raise error._at(self.places.of(row)) from None
        return features

    def actions(self, spec: PolicySpec, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return these rows' discrete and continuous parts, as `ActionSpec.encode` gives them."""
        actions = trees.take(self.columns["action"], rows)
        return spec.actions.encode_rows(len(rows), lambda keys: trees.find(actions, keys))

    def raw_observation(self, row: int, role: str = "obs") -> Any:
        """Return a row's observation as the environment gave it, for a rule function."""
        obs = self.with_sets(trees.take(self.columns[role], row))
        for keys, labels in labels_in(self.observation_space).items():
            obs = trees.with_node(obs, keys, labels.labels[trees.find(obs, keys)])
        mask = trees.take(self.columns.get("mask" if role == "obs" else "next_mask"), row)
        if self.source.place == "obs" and mask is not None:
            return trees.with_node(obs, self.source.keys, mask)
        return obs

    def with_sets(self, obs: Tree) -> Tree:
        """Return some observations with their sets, in place of the numbers of those."""
        for keys, column in self.sets.items():
            obs = trees.with_node(obs, keys, column.values(trees.find(obs, keys)))
        return obs

    def with_ends(self) -> "StepTable":
        """Return a view whose episodes terminate with their ids, if no column says otherwise."""
        says_ends = self.names.keys() & {*END_ROLES, "start"}
        if says_ends or not self.names.keys() & {"episode", "t"}:
            return self
        say("no column says how episodes end, so each is taken to be over after its last row.")
        terminated = np.zeros_like(self.columns["terminated"])
        terminated[self.last_rows] = True
        return replace(self, columns=self.columns | {"terminated": terminated})

    def only(self, episodes: np.ndarray) -> "StepTable":
        """Return a view with just the episodes where `episodes` is true."""
        rows = self.order.rows[np.repeat(episodes, self.lengths)]
        return replace(self, order=EpisodeIndex.from_lengths(rows, self.lengths[episodes]))


def as_logged(tree: Tree, space: Space) -> Tree:
    """Return a column with its labels, and each other array in the dtype of its space.

    An array keeps its own dtype if the space's whole numbers cannot hold it.
    """

    def convert(keys: Keys, array: np.ndarray) -> np.ndarray:
        leaf = pick(space, keys, "")
        if isinstance(leaf, SET_TYPES):
            return array
        if isinstance(leaf, Labels):
            return leaf.at(array)
        cast = array.astype(leaf.dtype, copy=False)
        return cast if cast.dtype.kind == "f" or np.array_equal(cast, array) else array

    return trees.map_arrays(tree, convert)


def _is_hidden(spec: PolicySpec, keys: Keys) -> bool:
    return any(keys[: len(hidden)] == hidden for hidden in spec.hidden_keys)


def labels_in(space: Space) -> dict[Keys, Labels]:
    """Return the leaves of a space that hold labels."""
    leaves = {keys: pick(space, keys, "") for keys in [(), *nodes(space, children)]}
    return {keys: leaf for keys, leaf in leaves.items() if isinstance(leaf, Labels)}


def blocks(rows: np.ndarray, spec: PolicySpec, width: int = 0) -> Iterator[np.ndarray]:
    """Split rows into blocks whose features and flat masks take little memory.

    `width` is that of the features, where sets make it more than the spec's.
    """
    row_bytes = 4 * (max(width, spec.width) + spec.mask_parser.width)
    size = max(_BLOCK_BYTES // row_bytes, 1)
    return (rows[first : first + size] for first in range(0, len(rows), size))
