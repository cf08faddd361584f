"""Parquet: runs from the footer alone, and spans of whole row groups."""

import datetime as dt
import logging
import re
import zlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import lru_cache
from itertools import compress
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dask_strata.columns.ragged import Flags, offsets_of
from dask_strata.columns.widening import TEXT, ColumnType, plain_type
from dask_strata.sources.files import File
from dask_strata.sources.runs import Bounds, FileRun, check_unique, table_run

logger = logging.getLogger(__name__)

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_BYTES_OF_A_TEXT = 16
#: The types whose statistics pyarrow gives exactly, and the class that it gives them in.
_EXACT_STATISTICS = (
    (pa.types.is_integer, int),
    (pa.types.is_boolean, bool),
    (pa.types.is_floating, float),
    (pa.types.is_decimal, Decimal),
    (pa.types.is_timestamp, dt.datetime),
    (pa.types.is_date32, dt.date),
    (TEXT.equals, str),
)


@dataclass(frozen=True)
class RowGroups:
    file: File
    groups: Sequence[int]
    n_rows: int
    n_bytes: int
    #: A named pandas index that only counts, which pandas stores as metadata alone. By group.
    counted: Mapping[str, Sequence[range]]
    #: The footer's size and checksum, which show a rewrite on any file system.
    footer: tuple[int, int]
    threaded: bool = False
    #: Each group's rows, and the bounds of a filter's columns, until `keeping` has used them.
    sizes: Sequence[int] = ()
    bounds: Mapping[str, Bounds] = field(default_factory=dict)

    def keeping(self, flags: Flags) -> Self:
        """Only the flagged groups. A single flag stands for all."""
        span = replace(self, sizes=(), bounds={})
        if flags.all():
            return span
        n_rows = sum(compress(self.sizes, flags))
        return replace(
            span,
            groups=list(compress(self.groups, flags)),
            n_rows=n_rows,
            n_bytes=self.n_bytes * n_rows // self.n_rows,
            counted={name: list(compress(own, flags)) for name, own in self.counted.items()},
        )

    def read_table(self, names: Sequence[str]) -> Mapping[str, pa.ChunkedArray]:
        stored = [name for name in names if name not in self.counted]
        with _stream(self.file) as stream:
            if _footer(self.file, stream, self.footer[0]) != self.footer:
                raise self.file.changed()
            parquet = _parquet(self.file, stream)
            table = parquet.read_row_groups(self.groups, columns=stored, use_threads=self.threaded)
        counted = {
            name: pa.chunked_array([np.arange(r.start, r.stop, r.step) for r in own], pa.int64())
            for name, own in self.counted.items()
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


def read_runs(file: File, partition_size: int, tested: Collection[Hashable] = ()) -> list[FileRun]:
    """The spans carry the bounds of the `tested` columns."""
    with _stream(file) as stream:
        parquet = _parquet(file, stream)
        footer, schema = parquet.metadata, parquet.schema_arrow
        # The footer is followed by its length and four letters.
        stamp = _footer(file, stream, footer.serialized_size + 8)
    names = schema.names
    check_unique(file, names)
    groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
    filled = [group for group in groups if group.num_rows]
    columns, leaves, leaf, row_bytes = {}, {}, 0, 0
    for name, stored in zip(names, schema.types, strict=True):
        kind, n_leaves, n_bytes = _described(stored)
        if not _UNNAMED_INDEX.fullmatch(name):
            columns[name] = _column_type(kind, filled, leaf)
            if name in tested and not getattr(kind, "storage_type", kind).num_fields:
                leaves[name] = leaf
        leaf, row_bytes = leaf + n_leaves, row_bytes + n_bytes
    counted = _counted(schema, sum(group.num_rows for group in groups))
    columns |= dict.fromkeys(counted, ColumnType(pa.int64(), nulls=False))
    file = file.holding(columns)
    spans, starts = [], offsets_of([group.num_rows for group in groups]).tolist()
    for chosen, n_rows, n_bytes in _ranges(groups, row_bytes, partition_size):
        own = {n: [rows[starts[i] : starts[i + 1]] for i in chosen] for n, rows in counted.items()}
        span = RowGroups(file, chosen, n_rows, n_bytes, own, stamp)
        if leaves and n_rows:
            part = groups[chosen.start : chosen.stop]
            bounds = {name: _bounds(columns[name].type, part, at) for name, at in leaves.items()}
            span = replace(span, sizes=[group.num_rows for group in part], bounds=bounds)
        spans.append(span)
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


def _bounds(kind: pa.DataType, groups: Sequence[Any], leaf: int) -> Bounds:
    known = [group.column(leaf).statistics for group in groups]
    nulls = [_null_count(statistics) for statistics in known]
    exact = next((class_ for test, class_ in _EXACT_STATISTICS if test(kind)), ())
    try:
        ends = [
            getattr(each, end) if exact and each is not None and each.has_min_max else None
            for end in ("min", "max")
            for each in known
        ]
        values = pa.array([end if isinstance(end, exact) else None for end in ends], kind)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        # Such as text that was cut short within a letter, or a year past 9999.
        logger.info(
            "The statistics of %s are not used: %s", groups[0].column(leaf).path_in_schema, error
        )
        values = pa.nulls(2 * len(groups), kind)
    # NaN and NaT are missing, but are not counted as nulls.
    uncounted = pa.types.is_floating(kind) or pa.types.is_temporal(kind)
    return Bounds(
        pa.chunked_array([values]),
        np.array([count != group.num_rows for count, group in zip(nulls, groups, strict=True)]),
        np.array([uncounted or count != 0 for count in nulls]),
    )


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
