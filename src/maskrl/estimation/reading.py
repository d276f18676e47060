"""Reading a log for a policy as the log was read that it has learnt from."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskrl.data import trees
from maskrl.data.column_mapping import ColumnsArgument
from maskrl.data.dataset import Dataset
from maskrl.data.reading import read_unless_read
from maskrl.data.table import StepTable, labels_in
from maskrl.errors import DataError, say
from maskrl.policy import checkpoint
from maskrl.policy.policy import Policy
from maskrl.spec.masks.source import MaskArgument


class ReadingArguments(NamedTuple):
    """What `estimate` passes on to `read_dataset`."""

    env: Any
    env_config: Mapping[str, Any] | None
    mask: MaskArgument
    columns: ColumnsArgument
    skip_bad: bool
    normalized_actions: bool | None


def read_for(player: Any, given_as: Any, data: Any, arguments: ReadingArguments) -> Dataset:
    """Read a log. A clone's folder knows its columns."""
    if isinstance(data, Dataset) or not isinstance(player, Policy):
        return read_unless_read(data, *arguments)
    learnt_from = _columns_of_run(given_as)
    given = dict(arguments.columns or {})
    before, now = (x.get("obs") for x in (learnt_from, given))
    if isinstance(before, list) and now and before != list(now) and sorted(before) == sorted(now):
        warnings.warn(
            f"The policy has learnt from the columns {before}, and gets them as {list(now)}. It "
            "tells them by their places, so give them in the same order.",
            stacklevel=3,
        )
    if learnt_from.keys() - given.keys():
        try:
            dataset = read_unless_read(data, *arguments._replace(columns=learnt_from | given))
        except DataError as error:
            if "columns= names" not in str(error):
                raise
        else:
            say(f"the columns are those that the policy has learnt from: {learnt_from | given}.")
            return dataset
    return read_unless_read(data, *arguments)


def with_labels_of(policy: Policy, table: StepTable) -> StepTable:
    """Number a log's labels as the policy does, if it merely lacks some of the policy's."""
    columns = dict(table.columns)
    for name, roles in [("observation_space", ["obs", "next_obs"]), ("action_space", ["action"])]:
        known, logged = (labels_in(getattr(x, name)) for x in (policy, table))
        if known == logged or known.keys() != logged.keys():
            continue
        if not all(set(x.labels) <= set(known[keys].labels) for keys, x in logged.items()):
            continue
        for keys, labels in logged.items():
            positions = np.array([known[keys].position_of(x, name) for x in labels.labels])
            for role in columns.keys() & roles:
                numbers = positions[trees.find(columns[role], keys).astype(np.int64)]
                columns[role] = trees.with_node(columns[role], keys, numbers)
            if roles == ["action"] and not keys and "mask" in columns:
                masks = np.zeros((len(columns["bad"]), len(known[keys].labels)), np.int8)
                masks[:, positions] = columns["mask"]
                columns["mask"] = masks
        table = replace(table, columns=dict(columns), **{name: getattr(policy, name)})
    return table


def _columns_of_run(given_as: Any) -> dict[str, Any]:
    is_folder = isinstance(given_as, str | PathLike)
    if not (is_folder and (Path(given_as).expanduser() / "run.json").is_file()):
        return {}
    run = checkpoint.read_document(Path(given_as).expanduser(), "run")
    return dict((run.get("reading") or {}).get("columns") or {})
