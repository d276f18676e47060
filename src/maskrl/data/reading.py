"""`read_dataset`."""

import re
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from gymnasium import Space

from maskrl.data.chunk import Chunk, ErrorPolicy, Schema
from maskrl.data.column_mapping import ColumnsArgument, by_role, checked_columns, strays
from maskrl.data.columns import as_list, fields_of, length_of
from maskrl.data.dataset import Dataset
from maskrl.data.finalize import assemble
from maskrl.data.masks import locate_mask, offers_mask
from maskrl.data.remote import shown
from maskrl.data.rllib_packed import is_packed, unpack
from maskrl.data.sources import Sources
from maskrl.data.summary import spaces_line
from maskrl.data.table import StepTable
from maskrl.data.table_builder import IdEncoder, Roles, TableBuilder
from maskrl.envs.env_info import EnvInfo, read_env_info
from maskrl.envs.make import make_envs
from maskrl.errors import DataError, MaskRLError, SettingsError, say
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.spaces import describe
from maskrl.validation import SHARED

_MAY_BE_DATA = re.compile(r"\.(txt|dat|gz|bz2|xz|zst|zip|pkl|npy|h5|hdf5|xlsx?)$", re.I)
_ONLY_POLICY = "default_policy"
"""What RLlib calls the policy of a single agent."""


def read_dataset(
    source: Any,
    *,
    env: Any = None,
    env_config: Mapping[str, Any] | None = None,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    mask: MaskArgument = None,
    columns: ColumnsArgument = None,
    skip_bad: bool = False,
) -> Dataset:
    """Read logged steps, recognising their format. Nothing in them is run.

    Args:
        source: A file, folder or glob, also as a URI; a DataFrame, an Arrow table, a Ray dataset
            or a dict of arrays; or a list of these.
        env: Gives the spaces and where the mask is, and so unflattens flat observations.
        env_config: As for `PPO`.
        observation_space, action_space: The same, without an environment. Spaces that neither the
            user nor the file declares are inferred.
        mask: As for `PPO`, if it is not called `action_mask`.
        columns: Names for the roles that are not under a usual one, such as `{"obs": "sensors"}`.
            A list of names is joined into a vector.
        skip_bad: Leave out bad rows and lines, and report how many, in place of an error.
    """
    for name, space in [("observation_space", observation_space), ("action_space", action_space)]:
        if not isinstance(space, Space | None):
            raise SettingsError(f"{name} is {describe(space)}. Give a Gymnasium space.")
    surveyed = None
    if env is not None:
        with closing(make_envs(env, env_config, None)) as env_set:
            surveyed = read_env_info(env_set, mask)
    reading = _Reading(Schema(observation_space, action_space), surveyed, mask, columns, skip_bad)
    sources = Sources(reading.skipped, reading.named)
    for chunk in sources.chunks(source):
        try:
            reading.add(chunk)
        except MaskRLError as error:
            is_placed = chunk.place.source in str(error)
            raise error if is_placed else error._at(chunk.place.source) from None
    data = reading.finish(shown(str(source)) if isinstance(source, str | PathLike) else "The data")
    for policy, table in data._tables.items():
        whose = f" of {policy!r}" if policy else ""
        say(f"read {len(table.lengths):,} episodes{whose}: {spaces_line(table)}.")
    if data.unused_columns:
        say(f"columns not used: {', '.join(data.unused_columns[:20])}.")
    if unread := [name for name in sources.passed_over if _MAY_BE_DATA.search(name)]:
        data.problems.append(
            f"Not read, for their suffix: {', '.join(unread[:8])}. Name each itself, or convert it."
        )
    elif sources.passed_over:
        say(f"passed over {', '.join(sources.passed_over[:8])}.")
    for problem in data.problems:
        warnings.warn(problem, stacklevel=2)
    return data


class _Reading:
    def __init__(
        self,
        given: Schema,
        surveyed: EnvInfo | None,
        mask: MaskArgument,
        columns: ColumnsArgument,
        skip_bad: bool,
    ) -> None:
        self._given, self._surveyed, self._mask = given, surveyed, mask
        self.named, self.skipped = checked_columns(columns), ErrorPolicy(skip_bad)
        self._intakes: dict[str | None, TableBuilder] = {}
        self._formats: dict[str, None] = {}
        self._unused: dict[str, None] = {}
        self._firsts: dict[str | None, Chunk] = {}

    def add(self, chunk: Chunk) -> None:
        roles, unused = by_role(chunk.columns, self.named)
        if not length_of(roles["action"][1]):
            return
        self._formats[chunk.format] = None
        self._unused |= dict.fromkeys(unused)
        if "policy" not in roles:
            self._intake(chunk.policy, chunk, roles, unused, 0).add(chunk, roles)
            return
        labels = IdEncoder()
        numbers, names = labels.of(roles["policy"][1]), [*map(str, labels.numbers), None]
        for number in np.unique(numbers):
            rows = np.flatnonzero(numbers == number)
            intake = self._intake(names[number], chunk, roles, unused, rows[0])
            intake.add(chunk, roles, None if len(rows) == len(numbers) else rows)

    def finish(self, source: str) -> Dataset:
        skipped, problems = self.skipped, list[str]()
        is_rllib = any("RLlib" in name for name in self._formats)
        tables: dict[str | None, StepTable] = {
            name: assemble(intake, is_rllib, skipped, problems.append)
            for name, intake in self._intakes.items()
            if intake.rows
        }
        if not tables:
            why = f"The first fault: {skipped.first}" if skipped.first else "Give a log with some."
            raise DataError(f"{source[:200]} holds no sound steps. {why}")
        if skipped.first:
            counts = [(skipped.rows, "bad rows"), (skipped.lines, "unreadable lines or files")]
            left_out = " and ".join(f"{count:,} {what}" for count, what in counts if count)
            problems.append(f"Skipped {left_out}. The first: {skipped.first}")
        if names := strays(self._unused):
            problems.append(
                f"The columns {names[:8]} are not used. To learn from them, list all of a role's "
                'columns, as in columns={"obs": [...]}.'
            )
        (name, first), *others = tables.items()
        if not others and name in (None, _ONLY_POLICY) and len(first.agents) <= 1:
            tables = {None: first}
        else:
            tables = {name or SHARED: table for name, table in tables.items()}
        unused = [] if is_rllib else [x for x in self._unused if x != "seed"]
        return Dataset(tables, list(self._formats), problems, skipped.rows + skipped.lines, unused)

    def _intake(
        self, policy: str | None, chunk: Chunk, roles: Roles, unused: dict[str, Any], row: int
    ) -> TableBuilder:
        if policy not in self._intakes:
            declared = self._declared(chunk, roles, row)
            sample = roles | {"obs": (roles["obs"][0], _unpacked_sample(roles["obs"][1]))}
            located = locate_mask(self._mask, sample, unused, declared)
            self._intakes[policy] = TableBuilder(declared, located, self.skipped)
            self._firsts[policy] = replace(chunk, columns={})
        intake, first = self._intakes[policy], self._firsts[policy]
        if not intake.mask.in_log and intake.mask.source.place != "none" and offers_mask(roles):
            raise DataError(
                f"it has masks, and {first.place.source} has none. Read them apart, or pass "
                'mask="none".'
            )
        spaces = first.declared[:2], chunk.declared[:2]
        if (
            self._surveyed is None
            and self._given[:2] == (None, None)
            and None not in (*spaces[0], *spaces[1])
            and spaces[0] != spaces[1]
        ):
            raise DataError(
                f"it has the spaces {spaces[1]}, and {first.place.source} has {spaces[0]}. Read "
                "them apart, or say which hold with env=."
            )
        return intake

    def _declared(self, chunk: Chunk, roles: Roles, row: int) -> Schema:
        """The user's spaces come before the environment's, and those before the file's."""
        own, given = chunk.declared, self._given
        if self._surveyed is not None:
            agent = as_list(roles["agent"][1])[row] if "agent" in roles else None
            own = Schema(*self._surveyed.of(agent), own.recorded)
        return own._replace(**{k: v for k, v in given._asdict().items() if v is not None})


def _unpacked_sample(column: Any) -> Any:
    """Enough of a column to show its keys."""
    if isinstance(column, Mapping | tuple) or fields_of(column[:1]):
        return column
    (first,) = as_list(column[:1]) or [None]
    try:
        return [unpack(first)] if is_packed(first) else column[:64]
    except DataError:
        return column[:1]  # The intake is about to meet the same fault, and knows where it is.
