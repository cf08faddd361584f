"""The runs of Parquet files, from their footers alone.

The core outlines all the footers in one call. Arrow reads only the first one of each schema, and
those whose statistics a filter needs, and those that the core refuses, whose pages it reads too.
"""

import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dask_strata import _core
from dask_strata.columns import levels, structs, types
from dask_strata.columns.widening import TEXT, ColumnType, plain_type
from dask_strata.object_stores import is_store
from dask_strata.sources import pages, parquet
from dask_strata.sources import parquet_statistics as statistics
from dask_strata.sources.files import File
from dask_strata.sources.parquet import RowGroups
from dask_strata.sources.runs import FileRun, check_unique, table_run

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_BYTES_OF_A_TEXT = 16
_COUNTING = ColumnType(pa.int64(), nulls=False)
#: The bytes fetched from a store in search of a footer, or of a dictionary.
_TAIL = 2**16
#: Beside the flags of `parquet_statistics`, the core has these for what it cannot read.
_UNCOUNTABLE, _NO_TEXT = 8, 16
_NOTHING: Mapping[str, Any] = {}


@dataclass(frozen=True, eq=False)
class _Fields:
    """What a file's schema says, which many files share."""

    #: Each column's name, plain type and first Parquet column, or None if it is nested.
    columns: Sequence[tuple[str, pa.DataType, int | None]]
    names: Sequence[str]
    row_bytes: int
    #: The named pandas index that only counts, if there is one.
    range_indexes: Mapping[str, range]
    #: What it says of the order of each column of ordered categories.
    ordered: Mapping[str, levels.Levels]
    writer: str | None


def read_runs(
    files: Sequence[File], partition_size: int, tested: Collection[Hashable] = ()
) -> Iterator[FileRun]:
    """One run a file. The spans carry the bounds of the `tested` columns."""
    origin, schemas = pages.origins(), list[_Fields]()
    given = [origin(f) if f.is_local and f.size else _fetched_footer(f) for f in files]
    outlines = _core.outline(given, bool(tested), partial(pages.blame, files))
    for file, (stamp, schema, sizes, n_bytes, flags, data) in zip(files, outlines, strict=True):
        footer = None
        if data is not None:
            with file.reading():
                reader = parquet.reader_of(pa.BufferReader(data))
                footer = reader.metadata
                if schema is None:
                    sizes, n_bytes, flags = _outline(footer)
                if schema is None or schema == len(schemas):
                    serialized = reader.schema_arrow.serialize().to_pybytes()
                    # In a Delta table, a stored pandas index is a column like any other.
                    fields = _fields(serialized, footer.created_by, file.format == "delta")
                    check_unique(file, fields.names)
        if schema == len(schemas):
            schemas.append(fields)
        elif schema is not None:
            fields = schemas[schema]
        columns, layout = _columns(fields, flags, any(sizes))
        range_indexes, leaves = _NOTHING, _NOTHING
        if fields.range_indexes or tested:
            # Tools that filter a table keep its metadata, which then no longer fits.
            range_indexes = {
                n: rows for n, rows in fields.range_indexes.items() if len(rows) == sum(sizes)
            }
            leaves = {n: at for n, _, at in fields.columns if n in tested and at is not None}
            columns = {**columns, **dict.fromkeys(range_indexes, _COUNTING)}
            for name in (n for n in leaves if columns[n].levels == () and any(sizes)):
                order = _stored_levels(file, footer, int(np.flatnonzero(sizes)[0]), leaves[name])
                columns[name] = columns[name]._replace(levels=order)
        file, spans = file.holding(columns), []
        starts = [0, *accumulate(sizes)] if range_indexes else ()
        for groups, n_rows, size in _ranges(sizes, n_bytes, fields.row_bytes, partition_size):
            own, bounds = _NOTHING, _NOTHING
            if range_indexes:
                cuts = [slice(starts[i], starts[i + 1]) for i in groups]
                own = {name: [whole[cut] for cut in cuts] for name, whole in range_indexes.items()}
            if leaves and n_rows:
                with file.reading():
                    known = statistics.Statistics.of(footer, groups)
                    bounds = {n: known.bounds(columns[n].type, at) for n, at in leaves.items()}
            rows = sizes[groups.start : groups.stop]
            described = (own, stamp, rows, layout, len(columns), bounds)
            spans.append(RowGroups(file, groups, n_rows, size, *described))
        yield table_run(file, columns, spans, fields.ordered)


def _outline(footer: pq.FileMetaData) -> tuple[Sequence[int], Sequence[int], bytes]:
    """The row groups' rows and bytes, and flags that leave everything possible but counting."""
    groups = [*map(footer.row_group, range(footer.num_row_groups))]
    sizes = [group.num_rows for group in groups]
    if min(sizes, default=0) < 0 or footer.num_rows not in (0, sum(sizes)):
        raise ValueError("the file and its row groups differ in their number of rows")
    return sizes, [group.total_byte_size for group in groups], b"\xff" * footer.num_columns


def _fetched_footer(file: File) -> bytes:
    """The footer, its length and four letters. The core says what is wrong if they are not that."""
    with file.reading():
        if is_store(file.fs):
            # Opening a stream would cost a request of its own.
            return _footer_in(file, lambda n, at: file.fs.cat_file(file.path, start=at, end=at + n))
        with parquet.stream_of(file) as stream:
            return _footer_in(file, stream.read_at)


def _footer_in(file: File, read: Callable[[int, int], bytes]) -> bytes:
    size = min(_TAIL, file.size)
    tail = read(size, file.size - size)
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(b"PAR1") or size > file.size:
        return tail
    return tail[-size:] if size <= len(tail) else read(size, file.size - size)


@lru_cache(maxsize=64)
def _fields(serialized: bytes, writer: str | None, with_index: bool) -> _Fields:
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    columns, leaf, row_bytes = [], 0, 0
    for name, stored in zip(schema.names, schema.types, strict=True):
        kind, n_leaves, n_bytes = _described(stored)
        if with_index or not _UNNAMED_INDEX.fullmatch(name):
            is_nested = getattr(kind, "storage_type", kind).num_fields
            columns.append((name, kind, None if is_nested else leaf))
        leaf, row_bytes = leaf + n_leaves, row_bytes + n_bytes
    # Of categories that are not text, or that went into hive folders, only pandas' note is left.
    notes = (schema.pandas_metadata or {}).get("columns", ())
    ordered: dict[str, levels.Levels] = {
        str(note.get("name")): () for note in notes if (note.get("metadata") or {}).get("ordered")
    }
    ordered |= {one.name: order for one in schema if (order := levels.declared(one)) is not None}
    return _Fields(columns, schema.names, row_bytes, _range_indexes(schema), ordered, writer)


@lru_cache(maxsize=64)
def _columns(
    fields: _Fields, flags: bytes, has_rows: bool
) -> tuple[Mapping[str, ColumnType], pages.Layout]:
    columns, countable = {}, {}
    for name, kind, leaf in fields.columns:
        own = None if leaf is None else flags[leaf]
        found = statistics.column_type(kind, own, fields.writer, has_rows)
        columns[name] = found._replace(levels=fields.ordered.get(name))
        if leaf is not None and not flags[leaf] & _UNCOUNTABLE and pages.is_stored_raw(kind):
            countable[name] = leaf, types.of_arrow(kind)
        elif leaf is not None and not flags[leaf] & _NO_TEXT and kind == TEXT:
            countable |= {} if name in fields.ordered else {name: (leaf, pages.CODED_TEXT)}
    return structs.with_fields(columns), pages.layout_of(countable)


def _stored_levels(file: File, footer: pq.FileMetaData, group: int, leaf: int) -> levels.Levels:
    """Arrow's own writer keeps the order in the dictionary page. Others need not."""
    has_page = footer.row_group(group).column(leaf).has_dictionary_page
    if not (has_page and footer.created_by.startswith("parquet-cpp")):
        return ()
    with file.reading(), parquet.stream_of(file) as stream:
        reader = parquet.reader_of(stream, footer, buffer_size=_TAIL)
        return levels.of_array(next(reader.iter_batches(1, [group], [leaf], False))[0]) or ()


def _range_indexes(schema: pa.Schema) -> dict[str, range]:
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"kind": "range", "name": str(name), "start": start, "stop": stop, "step": step}]:
            if name not in schema.names:
                return {name: range(start, stop, step)}
    return {}


@lru_cache(maxsize=256)
def _described(stored: pa.DataType) -> tuple[pa.DataType, int, int]:
    """A column's plain type, its number of Parquet columns, and about its bytes a value."""
    kind = plain_type(stored)
    is_fixed = pa.types.is_primitive(kind) and kind != pa.null()
    return kind, _n_leaves(kind), max(kind.bit_width // 8, 1) if is_fixed else _BYTES_OF_A_TEXT


def _n_leaves(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_n_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1


def _ranges(
    sizes: Sequence[int], stored_bytes: Sequence[int], row_bytes: int, most: int
) -> list[tuple[range, int, int]]:
    """Runs of row groups of up to `most` bytes, each with its rows and bytes."""
    # Rows are counted by group, because some writers leave the file's own count at 0.
    spans, first, n_rows, n_bytes = [], 0, 0, 0
    for i, own_rows in enumerate(sizes):
        size = max(own_rows * row_bytes, stored_bytes[i])
        if n_rows and n_bytes + size > most:
            spans.append((range(first, i), n_rows, n_bytes))
            first, n_rows, n_bytes = i, 0, 0
        n_rows, n_bytes = n_rows + own_rows, n_bytes + size
    return [*spans, (range(first, len(sizes)), n_rows, n_bytes)]
