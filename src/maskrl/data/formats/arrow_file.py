"""Parquet and Arrow tables: plain ones, RLlib's, and those that `record` writes."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from maskrl._version import __version__
from maskrl.data.chunk import Chunk, ErrorPolicy, Schema, SourceLocation
from maskrl.data.columns import arrow_columns
from maskrl.data.formats.episode_rows import steps_of_episode_rows
from maskrl.data.formats.rllib_episodes import episode_chunks
from maskrl.errors import DataError
from maskrl.spec import spaces
from maskrl.spec.masks.source import MaskSource

FORMAT_VERSION = 2
"""The newest format that `record` writes. One with no sets or durations is format 1."""
HEADER_KEY = b"maskrl"
"""The key in a table's metadata under which `record` puts its header."""

_MAX_BATCH_VALUES = 2**21
_MAX_BATCH_ROWS = 2**16


def read_parquet(path: Path, source: str, error_policy: ErrorPolicy) -> Iterator[Chunk]:
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        if not file.metadata.num_rows:
            return
        batches = file.iter_batches(_batch_rows(file.metadata), use_threads=False)
        yield from arrow_chunks(batches, file.schema_arrow, source, "Parquet", error_policy)


def read_arrow(path: Path, source: str, error_policy: ErrorPolicy) -> Iterator[Chunk]:
    with path.open("rb") as opened:
        file = pa.ipc.open_file(opened)
        batches = (file.get_batch(i) for i in range(file.num_record_batches))
        yield from arrow_chunks(batches, file.schema, source, "Arrow", error_policy)


def read_arrow_stream(path: Path, source: str, error_policy: ErrorPolicy) -> Iterator[Chunk]:
    with path.open("rb") as opened:
        stream = pa.ipc.open_stream(opened)
        yield from arrow_chunks(stream, stream.schema, source, "Arrow", error_policy)


def arrow_chunks(
    batches: Iterable[pa.RecordBatch],
    arrow_schema: pa.Schema,
    source: str,
    format_name: str,
    error_policy: ErrorPolicy,
) -> Iterator[Chunk]:
    """Yield the chunks of one table, noting whether `record` or RLlib wrote it."""
    names = arrow_schema.names
    schema = Schema()
    policy = None
    is_rllib = False
    if HEADER_KEY in (arrow_schema.metadata or {}):
        header = json.loads(arrow_schema.metadata[HEADER_KEY])
        schema = _recorded_schema(header)
        policy = header["policy"]
        format_name = f"maskrl {format_name}"
    elif {"eps_id", "module_id"} <= set(names) or "weights_seq_no" in names:
        is_rllib = True
        format_name = f"RLlib {format_name} of columns"

    first_row = 0
    for batch in batches:
        location = SourceLocation(source, first_row)
        if names == ["item"]:
            yield from episode_chunks(batch.column(0).to_pylist(), location, error_policy)
        elif len(batch):
            columns = arrow_columns(batch)
            if schema.recorded is None and (steps := steps_of_episode_rows(columns)) is not columns:
                columns = steps
                location = SourceLocation(f"{source}, the steps from its row {first_row} on")
            yield Chunk(
                columns=columns,
                location=location,
                format=format_name,
                schema=schema,
                policy=policy,
                is_rllib=is_rllib,
            )
        first_row += len(batch)


def _batch_rows(metadata: pyarrow.parquet.FileMetaData) -> int:
    """Choose how many rows to read at once, by the width of those in the first row group."""
    group = metadata.row_group(0)
    values = sum(group.column(i).num_values for i in range(group.num_columns))
    rows = _MAX_BATCH_VALUES * max(group.num_rows, 1) // max(values, 1)
    return min(max(rows, 1), _MAX_BATCH_ROWS)


def _recorded_schema(header: dict[str, Any]) -> Schema:
    if header["format"] > FORMAT_VERSION:
        raise DataError(
            f"it has format {header['format']}, and maskrl {__version__} reads up to format "
            f"{FORMAT_VERSION}. Upgrade maskrl."
        )
    return Schema(
        observation_space=spaces.from_json(header["observation_space"]),
        action_space=spaces.from_json(header["action_space"]),
        mask_source=MaskSource.from_json(header["mask"]),
        recorded=header,
    )
