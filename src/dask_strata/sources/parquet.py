"""Parquet: runs from the footer alone, and spans of whole row groups."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dask_strata.columns.widening import ColumnType, plain_type
from dask_strata.sources.files import File
from dask_strata.sources.runs import FileRun, check_unique, table_run

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_BYTES_OF_A_TEXT = 16


@dataclass(frozen=True)
class RowGroups:
    file: File
    groups: range
    n_rows: int
    n_bytes: int
    #: A named pandas index that only counts, which pandas stores as metadata alone.
    counted: Mapping[str, range]
    #: The footer's size and checksum, which show a rewrite on any file system.
    footer: tuple[int, int]
    threaded: bool = False

    def read_table(self, names: Sequence[str]) -> Mapping[str, pa.ChunkedArray]:
        stored = [name for name in names if name not in self.counted]
        with _stream(self.file) as stream:
            if _footer(self.file, stream, self.footer[0]) != self.footer:
                raise self.file.changed()
            parquet = _parquet(self.file, stream)
            table = parquet.read_row_groups(self.groups, columns=stored, use_threads=self.threaded)
        counted = {
            name: pa.chunked_array([np.arange(r.start, r.stop, r.step, dtype=np.int64)])
            for name, r in self.counted.items()
        }
        return dict(zip(table.column_names, table.columns, strict=True)) | counted


def _stream(file: File) -> Any:
    # Arrow reads exact byte ranges, so a remote file needs no read-ahead.
    return pa.OSFile(file.path) if file.is_local else file.fs.open(file.path, cache_type="none")


def _parquet(file: File, stream: Any) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream,
        pre_buffer=not file.is_local,
        page_checksum_verification=True,
        # In nanoseconds, Spark's 9999-12-31 would wrap round to 1816.
        coerce_int96_timestamp_unit="us",
    )


def _footer(file: File, stream: Any, size: int) -> tuple[int, int]:
    stream.seek(max(file.size - size, 0))
    return size, zlib.crc32(stream.read(size))


def read_runs(file: File, partition_size: int) -> list[FileRun]:
    with _stream(file) as stream:
        parquet = _parquet(file, stream)
        footer, schema = parquet.metadata, parquet.schema_arrow
        # The footer is followed by its length and four letters.
        stamp = _footer(file, stream, footer.serialized_size + 8)
    names = schema.names
    check_unique(file, names)
    groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
    filled = [group for group in groups if group.num_rows]
    columns, leaf, row_bytes = {}, 0, 0
    for name, stored in zip(names, schema.types, strict=True):
        kind, n_leaves, n_bytes = _described(stored)
        if not _UNNAMED_INDEX.fullmatch(name):
            columns[name] = _column_type(kind, filled, leaf)
        leaf, row_bytes = leaf + n_leaves, row_bytes + n_bytes
    counted = _counted(schema, sum(group.num_rows for group in groups))
    columns |= dict.fromkeys(counted, ColumnType(pa.int64(), nulls=False))
    file = file.holding(columns)
    spans, row = [], 0
    for chosen, n_rows, n_bytes in _ranges(groups, row_bytes, partition_size):
        own = {name: values[row : row + n_rows] for name, values in counted.items()}
        spans.append(RowGroups(file, chosen, n_rows, n_bytes, own, stamp))
        row += n_rows
    return [table_run(file, columns, spans)]


def _counted(schema: pa.Schema, n_rows: int) -> dict[str, range]:
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"kind": "range", "name": str(name), "start": start, "stop": stop, "step": step}]:
            # Tools that filter a table keep its metadata, which then no longer fits.
            if name not in schema.names and len(range(start, stop, step)) == n_rows:
                return {name: range(start, stop, step)}
    return {}


@lru_cache(maxsize=256)
def _described(stored: pa.DataType) -> tuple[pa.DataType, int, int]:
    """A column's plain type, its number of Parquet columns, and about its bytes a value."""
    kind = plain_type(stored)
    is_fixed = pa.types.is_primitive(kind) and kind != pa.null()
    return kind, _n_leaves(kind), max(kind.bit_width // 8, 1) if is_fixed else _BYTES_OF_A_TEXT


def _n_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_n_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1


def _column_type(kind: pa.DataType, groups: Sequence[Any], leaf: int) -> ColumnType:
    """What the statistics prove of a column. Where there are none, anything may be in it."""
    if not groups or kind == pa.null():
        return ColumnType(kind, nulls=bool(groups), empty=True)
    if getattr(kind, "storage_type", kind).num_fields:
        return ColumnType(kind)
    if all(_null_count(group.column(leaf).statistics) == group.num_rows for group in groups):
        return ColumnType(kind, empty=True)
    if not (pa.types.is_integer(kind) or kind == pa.bool_()):
        return ColumnType(kind)
    known = [group.column(leaf).statistics for group in groups]
    nulls = any(_null_count(statistics) != 0 for statistics in known)
    filled = [s for s, group in zip(known, groups, strict=True) if _null_count(s) != group.num_rows]
    negative = any(s is None or not s.has_min_max or s.min_raw < 0 for s in filled)
    return ColumnType(kind, nulls, negative)


def _null_count(statistics: Any) -> int | None:
    return statistics.null_count if statistics is not None and statistics.has_null_count else None


def _ranges(groups: Sequence[Any], row_bytes: int, most: int) -> list[tuple[range, int, int]]:
    """Runs of row groups of up to `most` bytes, each with its rows and bytes."""
    # Rows are counted by group, because some writers leave the file's own count at 0.
    spans, first, n_rows, n_bytes = [], 0, 0, 0
    for i, group in enumerate(groups):
        size = max(group.num_rows * row_bytes, group.total_byte_size)
        if n_rows and n_bytes + size > most:
            spans.append((range(first, i), n_rows, n_bytes))
            first, n_rows, n_bytes = i, 0, 0
        n_rows, n_bytes = n_rows + group.num_rows, n_bytes + size
    return [*spans, (range(first, len(groups)), n_rows, n_bytes)]
