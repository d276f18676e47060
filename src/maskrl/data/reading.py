"""`read_dataset`, which ties the steps of reading together.

`sources` turns files into chunks, `column_mapping` gives their columns roles, a `TableBuilder`
for each policy parses and accumulates them, and `finalize` checks the result and finds episodes.
"""

import re
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from gymnasium import Space

from maskrl.data.chunk import Chunk, ErrorPolicy, Schema, naming_source
from maskrl.data.column_mapping import (
    ColumnsArgument,
    NamesByRole,
    Roles,
    assign_roles,
    parse_columns_argument,
    stray_columns,
)
from maskrl.data.columns import as_list, length_of
from maskrl.data.dataset import Dataset
from maskrl.data.doubts import doubts_about
from maskrl.data.durations import RECORDED, spare_columns
from maskrl.data.finalize import finalize_table
from maskrl.data.masks import locate_mask, offers_mask
from maskrl.data.options import with_options_grouped
from maskrl.data.remote import without_secrets
from maskrl.data.sources import SourceReader
from maskrl.data.summary import spaces_line
from maskrl.data.table import StepTable
from maskrl.data.table_builder import IdEncoder, TableBuilder
from maskrl.envs.env_info import EnvInfo, read_env_info
from maskrl.envs.make import make_envs
from maskrl.errors import DataError, SettingsError, say
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.spaces import children, describe, dotted, nodes, storable
from maskrl.validation import SHARED

_MAY_BE_DATA = re.compile(r"\.(txt|dat|gz|bz2|xz|zst|zip|pkl|npy|h5|hdf5|xlsx?)$", re.I)
"""The suffixes of files that a folder is not searched for, but that may hold steps."""
_RLLIB_DEFAULT_POLICY = "default_policy"
"""RLlib's name for the policy of a single agent."""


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
    normalized_actions: bool | None = None,
) -> Dataset:
    """Read a log of steps into a `Dataset` of episodes.

    The format is recognised from the content, and no code in a file is run.

    Args:
        source: A file, folder or glob, also as a URI; a DataFrame, an Arrow table, a Ray dataset
            or a dict of arrays; or a list of these.
        env: The environment that the log is from. It gives the spaces and the place of the mask,
            by which flat observations are unflattened.
        env_config: The environment's configuration, as for `PPO`.
        observation_space, action_space: The spaces, if there is no environment to give them. Those
            that the file does not declare either are inferred from its values.
        mask: Where the mask is, as for `PPO`, if it is not called `action_mask`.
        columns: The column for each role ("obs", "action", "reward" and so on) that the log has
            under an unusual name, such as `{"obs": "sensors"}`. A list of columns is joined into a
            vector.
        skip_bad: Leave out bad rows and lines, and report how many, in place of an error.
        normalized_actions: Whether Box actions were logged from -1 to 1, and are to be rescaled.
            Default: yes where RLlib's own sampler wrote the log.
    """
    for name, space in [("observation_space", observation_space), ("action_space", action_space)]:
        if not isinstance(space, Space | None):
            raise SettingsError(f"{name} is {describe(space)}. Give a Gymnasium space.")
    if not isinstance(normalized_actions, bool | None):
        raise SettingsError(f"normalized_actions is {normalized_actions!r}. Give True or False.")
    env_info = None
    if env is not None:
        with closing(make_envs(env, env_config, None)) as env_set:
            env_info = read_env_info(env_set, mask)
    names_by_role = parse_columns_argument(columns)
    error_policy = ErrorPolicy(skip_bad)

    reader = SourceReader(error_policy, names_by_role)
    chunks, names_by_role = with_options_grouped(
        reader.chunks(source), names_by_role, error_policy, reader.problems.append
    )
    builder = _DatasetBuilder(
        user_schema=Schema(observation_space, action_space),
        env_info=env_info,
        mask=mask,
        names_by_role=names_by_role,
        error_policy=error_policy,
    )
    for chunk in chunks:
        with naming_source(chunk.location.source):
            builder.add(chunk)
    is_path = isinstance(source, str | PathLike)
    source_name = without_secrets(str(source)) if is_path else "The data"
    data = builder.finish(source_name, normalized_actions)
    data.problems += reader.problems + builder.doubts

    _say_what_was_read(data)
    _note_passed_over(reader.passed_over, data.problems)
    for problem in data.problems:
        warnings.warn(problem, stacklevel=2)
    return data


def read_unless_read(
    data: Any,
    env: Any,
    env_config: Mapping[str, Any] | None,
    mask: MaskArgument,
    columns: ColumnsArgument,
    skip_bad: bool,
    normalized_actions: bool | None,
) -> Dataset:
    """Return a `Dataset` as it is, and read anything else."""
    if not isinstance(data, Dataset):
        return read_dataset(
            data,
            env=env,
            env_config=env_config,
            mask=mask,
            columns=columns,
            skip_bad=skip_bad,
            normalized_actions=normalized_actions,
        )
    if columns is not None or skip_bad or normalized_actions is not None:
        raise SettingsError(
            "The log has been read. Pass columns, skip_bad and normalized_actions to read_dataset."
        )
    return data


def _say_what_was_read(data: Dataset) -> None:
    for policy, table in data._tables.items():
        whose = f" of {policy!r}" if policy else ""
        say(f"read {table.episode_count:,} episodes{whose}: {spaces_line(table)}.")
    if data.unused_columns:
        say(f"columns not used: {', '.join(data.unused_columns[:20])}.")


def _note_passed_over(files: list[str], problems: list[str]) -> None:
    """Mention the files that were not read, as a problem if some may hold steps."""
    unread = [name for name in files if _MAY_BE_DATA.search(name)]
    if unread:
        problems.append(
            f"Not read, for their suffix: {', '.join(unread[:8])}. Name each itself, or convert it."
        )
    elif files:
        say(f"passed over {', '.join(files[:8])}.")


class _DatasetBuilder:
    """A `Dataset` under construction, which hands each row to its policy's `TableBuilder`."""

    def __init__(
        self,
        user_schema: Schema,
        env_info: EnvInfo | None,
        mask: MaskArgument,
        names_by_role: NamesByRole,
        error_policy: ErrorPolicy,
    ) -> None:
        self._user_schema = user_schema
        self._env_info = env_info
        self._mask = mask
        self._names_by_role = names_by_role
        self._error_policy = error_policy
        self._builders: dict[str | None, TableBuilder] = {}
        self._first_chunks: dict[str | None, Chunk] = {}
        """Each policy's first chunk, without its columns."""
        self._has_rllib_chunks = False
        self.doubts: list[str] = []
        # These two are sets that keep their order.
        self._formats: dict[str, None] = {}
        self._unused_columns: dict[str, None] = {}

    def add(self, chunk: Chunk) -> None:
        roles, unused = assign_roles(chunk.columns, self._names_by_role)
        if not length_of(roles["action"].values):
            return
        self._formats[chunk.format] = None
        self._has_rllib_chunks |= chunk.is_rllib
        spare = spare_columns(
            unused, roles["info"].values if "info" in roles else {}, chunk.is_rllib
        )
        if chunk.schema.recorded:
            unused.pop(RECORDED, None)
        self._unused_columns |= dict.fromkeys(unused)
        for policy, rows in _rows_by_policy(chunk, roles):
            if policy not in self._builders:
                schema = self._schema_for(chunk, roles, row=0 if rows is None else rows[0])
                mask_column = locate_mask(self._mask, roles, unused, schema)
                has_mask = self._mask is not None or mask_column.in_log is not None
                self.doubts += doubts_about(roles, unused, has_mask)
                self._builders[policy] = TableBuilder(schema, mask_column, self._error_policy)
                self._first_chunks[policy] = replace(chunk, columns={})
            self._check_mask_as_before(policy, roles)
            self._check_spaces_as_before(policy, chunk)
            self._builders[policy].add(chunk, roles, spare, rows)

    def finish(self, source_name: str, normalized_actions: bool | None) -> Dataset:
        error_policy = self._error_policy
        problems: list[str] = []
        tables = {
            policy: finalize_table(
                builder, self._has_rllib_chunks, normalized_actions, error_policy, problems.append
            )
            for policy, builder in self._builders.items()
            if builder.rows
        }
        if not tables:
            fault = error_policy.first_fault
            advice = f"The first fault: {fault}" if fault else "Give a log with some."
            raise DataError(f"{source_name[:200]} holds no sound steps. {advice}")
        if error_policy.first_fault:
            problems.append(_skipped_warning(error_policy))
        strays = stray_columns(self._unused_columns)
        if strays:
            problems.append(
                f"The columns {strays[:8]} are not used. To learn from them, list all of a role's "
                'columns, as in columns={"obs": [...]}.'
            )
        # What RLlib and `record` add by themselves is not worth a mention.
        unused = [] if self._has_rllib_chunks else [x for x in self._unused_columns if x != "seed"]
        return Dataset(
            tables=_with_final_names(tables),
            formats=list(self._formats),
            problems=problems,
            skipped=error_policy.skipped_rows + error_policy.skipped_records,
            unused_columns=unused,
        )

    def _schema_for(self, chunk: Chunk, roles: Roles, row: int) -> Schema:
        """Return the schema for the policy of this row.

        The user's spaces come before the environment's, and those before the file's.
        """
        schema = chunk.schema
        if self._env_info is not None:
            agent = as_list(roles["agent"].values)[row] if "agent" in roles else None
            observation_space, action_space, mask_source = self._env_info.of(agent)
            schema = schema._replace(
                observation_space=observation_space,
                action_space=action_space,
                mask_source=mask_source,
            )
        if self._user_schema.observation_space is not None:
            schema = schema._replace(observation_space=self._user_schema.observation_space)
        if self._user_schema.action_space is not None:
            schema = schema._replace(action_space=self._user_schema.action_space)
        if schema.recorded and (space := schema.observation_space) is not None:
            # A recording lacks the ignored keys that it cannot hold, such as text.
            places = schema.recorded["structure"].get("ignore", ())
            ignored = [keys for keys in nodes(space, children) if dotted(("obs", *keys)) in places]
            schema = schema._replace(observation_space=storable(space, ignored))
        return schema

    def _check_mask_as_before(self, policy: str | None, roles: Roles) -> None:
        """Refuse masks that would be dropped because the policy's first chunk had none."""
        if self._builders[policy].mask_column.is_lacking and offers_mask(roles):
            first_source = self._first_chunks[policy].location.source
            raise DataError(
                f'it has masks, and {first_source} has none. Read them apart, or pass mask="none".'
            )

    def _check_spaces_as_before(self, policy: str | None, chunk: Chunk) -> None:
        """Refuse files that declare different spaces, unless the user has said which hold."""
        first = self._first_chunks[policy]
        is_timed = ["duration" in (x.schema.recorded or ()) for x in (first, chunk)]
        if is_timed == [False, True]:
            raise DataError(
                f"it has durations, and {first.location.source} has none. Read them apart."
            )
        if self._env_info is not None or self._user_schema.spaces != (None, None):
            return
        earlier, current = first.schema.spaces, chunk.schema.spaces
        if None not in (*earlier, *current) and earlier != current:
            raise DataError(
                f"it has the spaces {current}, and {first.location.source} has {earlier}. Read "
                "them apart, or say which hold with env=."
            )


def _rows_by_policy(chunk: Chunk, roles: Roles) -> list[tuple[str | None, np.ndarray | None]]:
    """Return each policy in a chunk with its rows, which are None if it has them all."""
    if "policy" not in roles:
        return [(chunk.policy, None)]
    encoder = IdEncoder()
    codes = encoder.encode(roles["policy"].values)
    policies = [*map(str, encoder.ids), None]  # A missing id has the code -1.
    present = np.unique(codes)
    if len(present) == 1:
        return [(policies[present[0]], None)]
    return [(policies[code], np.flatnonzero(codes == code)) for code in present]


def _with_final_names(tables: dict[str | None, StepTable]) -> dict[str | None, StepTable]:
    """Key a single agent's table by None, and with several agents give every policy a name."""
    if len(tables) == 1:
        ((policy, table),) = tables.items()
        if policy in (None, _RLLIB_DEFAULT_POLICY) and len(table.agents) <= 1:
            return {None: table}
    return {policy or SHARED: table for policy, table in tables.items()}


def _skipped_warning(error_policy: ErrorPolicy) -> str:
    counts = []
    if error_policy.skipped_rows:
        counts.append(f"{error_policy.skipped_rows:,} bad rows")
    if error_policy.skipped_records:
        counts.append(f"{error_policy.skipped_records:,} unreadable lines or files")
    return f"Skipped {' and '.join(counts)}. The first: {error_policy.first_fault}"
