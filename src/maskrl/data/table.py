"""One policy's logged steps, and their rows as a `PolicySpec` lays them out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space

from maskrl.data import trees
from maskrl.data.ordering import EpisodeIndex
from maskrl.data.table_builder import RowOrigins
from maskrl.data.trees import Tree
from maskrl.errors import MaskRLError, SpaceError
from maskrl.spec.masks.joint import UnexpectedJointMask
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec

_BLOCK_BYTES = 2**23


@dataclass
class StepTable:
    """`columns` are in the order of the files. An observation's mask has been taken out of it,
    unless it is at its tail."""

    columns: dict[str, Tree]
    names: dict[str, str]
    places: RowOrigins
    observation_space: Space
    action_space: Space
    source: MaskSource
    inferred: tuple[str, ...]
    agents: list[Any]
    recorded: dict[str, Any] | None
    order: EpisodeIndex

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.order.starts)

    @property
    def last_rows(self) -> np.ndarray:
        return self.order.rows[self.order.starts[1:] - 1]

    @property
    def episode_agents(self) -> np.ndarray:
        """Positions in `agents`."""
        return self.columns["agent"][self.last_rows]

    def rewards(self, rows: np.ndarray) -> np.ndarray:
        paid = self.columns.get("reward")
        return np.zeros(len(rows)) if paid is None else paid[rows].astype(np.float64)

    def with_joint_masks(self, spec: PolicySpec, trained: bool) -> PolicySpec:
        """The spec with room for the joint masks that the log has."""
        for parts in map(tuple, self.recorded["structure"]["tables"] if self.recorded else ()):
            spec = spec if parts in spec.structure.tables else spec.with_joint_mask(parts, trained)
        try:
            self.flat_mask(spec, np.flatnonzero(~self.columns["bad"][:4096])[:1])
        except UnexpectedJointMask as table:
            return self.with_joint_masks(spec.with_joint_mask(table.parts, trained), trained)
        return spec

    def check_fits(self, spec: PolicySpec) -> None:
        """Refuse a spec that was not made from this table, unless it reads the same columns."""
        tail = spec.mask_parser.flat_size * (spec.trained_source.place == "tail")
        sizes = {x.keys: x.columns.stop - x.columns.start + tail for x in spec.features.leaves}
        if spec.candidates is not None:
            sizes[spec.candidates.keys] = trees.find(self.columns["obs"], spec.candidates.keys)[
                0
            ].size
        action = {x.keys: x.parts.stop - x.parts.start for x in spec.actions.leaves}
        for role, wanted in [("obs", sizes), ("action", action)]:
            found = {keys: array[0].size for keys, array in trees.arrays_of(self.columns[role])}
            if found != wanted:
                raise SpaceError(
                    f"The policy was made for the spaces {spec.observation_space} and "
                    f"{spec.actions.space}, but the log has {self.observation_space} and "
                    f"{self.action_space}. Read it with the env= that the policy was made for."
                )

    def flat_mask(self, spec: PolicySpec, rows: np.ndarray) -> np.ndarray:
        masks, mask_parser = trees.take(self.columns.get("mask"), rows), spec.mask_parser
        flat_mask = np.ones((len(rows), mask_parser.width), np.float32)
        is_flags = self.recorded is not None or spec.source.listed
        if isinstance(masks, np.ndarray) and (
            is_flags or masks.shape[1:] == mask_parser.ready_shape
        ):
            flat_mask[:, : masks.shape[1]] = masks
            return flat_mask
        for position in range(len(rows)) if masks is not None else ():
            try:
                mask_parser.write(
                    trees.take(masks, position), flat_mask[position], self.names["mask"]
                )
            except UnexpectedJointMask:
                raise
            except MaskRLError as error:
                raise error._at(self.places.of(rows[position])) from None
        return flat_mask

    def features(
        self, spec: PolicySpec, rows: np.ndarray, flat_mask: np.ndarray, role: str = "obs"
    ) -> np.ndarray:
        features, obs = np.empty((len(rows), spec.width), np.float32), self.columns[role]
        for leaf in spec.features.leaves:
            values = trees.find(obs, leaf.keys)[rows]
            if spec.trained_source.place == "tail":
                values = values[..., : leaf.shape[-1]]
            features[:, leaf.columns] = trees.by_row(values)
        features[:, spec.features.mask_columns] = flat_mask[:, : spec.mask_copy]
        for position, row in enumerate(rows) if spec.candidates is not None else ():
            assert spec.candidates is not None
            spec.candidates.write(trees.take(obs, row), flat_mask[position], features[position])
        return features

    def actions(self, spec: PolicySpec, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `ActionSpec.encode` gives them."""
        columns = trees.take(self.columns["action"], rows)
        return spec.actions.encode_rows(len(rows), lambda keys: trees.find(columns, keys))

    def raw_observation(self, row: int) -> Any:
        """As the environment gave it, for a rule function."""
        obs, mask = (trees.take(self.columns.get(role), row) for role in ("obs", "mask"))
        is_inside = self.source.place == "obs" and mask is not None
        return trees.with_node(obs, self.source.keys, mask) if is_inside else obs

    def only(self, episodes: np.ndarray) -> "StepTable":
        """With the episodes where this is true."""
        rows = self.order.rows[np.repeat(episodes, self.lengths)]
        return replace(
            self, order=EpisodeIndex(rows, np.append(0, self.lengths[episodes].cumsum()))
        )


def blocks(rows: np.ndarray, spec: PolicySpec) -> Iterator[np.ndarray]:
    step = max(_BLOCK_BYTES // (4 * (spec.width + spec.mask_parser.width)), 1)
    return (rows[first : first + step] for first in range(0, len(rows), step))
