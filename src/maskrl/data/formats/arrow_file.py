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
from maskrl.data.formats.rllib_episodes import episode_chunks
from maskrl.data.formats.text import open_bytes
from maskrl.errors import DataError
from maskrl.spec import spaces
from maskrl.spec.masks.source import MaskSource

FORMAT = 1
HEADER = b"maskrl"
_CHUNK_VALUES = 2**21


def read_parquet(path: Path, skipped: ErrorPolicy) -> Iterator[Chunk]:
    with open_bytes(path) as opened:
        # Arrow has its own fast way to read a file that is not gzipped.
        source = opened if path.suffix == ".gz" else path
        with pyarrow.parquet.ParquetFile(source, pre_buffer=False, buffer_size=2**20) as file:
            if not file.metadata.num_rows:
                return
            group = file.metadata.row_group(0)
            values = sum(group.column(i).num_values for i in range(group.num_columns))
            size = max(_CHUNK_VALUES * max(group.num_rows, 1) // max(values, 1), 1)
            batches = file.iter_batches(min(size, 2**16), use_threads=False)
            yield from arrow_chunks(batches, file.schema_arrow, str(path), "Parquet", skipped)


def read_arrow(path: Path, skipped: ErrorPolicy) -> Iterator[Chunk]:
    with open_bytes(path) as opened:
        file = pa.ipc.open_file(opened)
        batches = (file.get_batch(i) for i in range(file.num_record_batches))
        yield from arrow_chunks(batches, file.schema, str(path), "Arrow", skipped)


def arrow_chunks(
    batches: Iterable[pa.RecordBatch],
    schema: pa.Schema,
    source: str,
    kind: str,
    skipped: ErrorPolicy,
) -> Iterator[Chunk]:
    declared, policy, first_row = Schema(), None, 0
    if HEADER in (schema.metadata or {}):
        header = json.loads(schema.metadata[HEADER])
        declared, policy, kind = _declared(header), header["policy"], f"maskrl {kind}"
    elif {"eps_id", "module_id"} <= set(schema.names) or "weights_seq_no" in schema.names:
        kind = f"RLlib {kind} of columns"
    for batch in batches:
        place = SourceLocation(source, first_row)
        if schema.names == ["item"]:
            yield from episode_chunks(batch.column(0).to_pylist(), place, skipped)
        elif len(batch):
            yield Chunk(arrow_columns(batch), place, kind, declared, policy)
        first_row += len(batch)


def _declared(header: dict[str, Any]) -> Schema:
    if header["format"] > FORMAT:
        raise DataError(
            f"it has format {header['format']}, and maskrl {__version__} reads up to format "
            f"{FORMAT}. Upgrade maskrl."
        )
    own = (spaces.from_json(header[f"{what}_space"]) for what in ("observation", "action"))
    return Schema(next(own), next(own), MaskSource.from_json(header["mask"]), header)
