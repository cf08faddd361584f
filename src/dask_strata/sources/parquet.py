"""Spans of Parquet files: whole row groups, or slices of one. Arrow reads their rows."""

import zlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate, compress
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dask_strata.columns import structs
from dask_strata.columns.ragged import Flags
from dask_strata.partition import Schema
from dask_strata.sources import cudf_parquet, streams
from dask_strata.sources.copies import MOST_PASSES
from dask_strata.sources.files import File
from dask_strata.sources.pages import Layout, Paged, dictionaries_of
from dask_strata.sources.runs import LONG_SPAN, Bounds, Span

#: A file of up to this size is fetched in one read, which is quicker than a read for each column.
_SMALL_FILE = 2**17
#: The bytes fetched at a time for each column of a slice.
_LOCAL_READ, _REMOTE_READ = 2**13, 2**22
#: Each slice that is counted on its pages reads the dictionary again, and may share a page.
_MOST_PAGED_SLICES = 16
#: Arrow holds a page of each column anyway, so shorter slices of a row group save nothing,
#: unless their columns, as of vectors, take more than a page each.
_SHORTEST_SLICE, _PAGE_BYTES = 2**14, 2**20


@dataclass(slots=True)
class RowGroups(Span):
    """Never changed. It is not frozen, since that would make one five times as slow to build."""

    file: File
    groups: Sequence[int]
    n_rows: int
    n_bytes: int
    #: A named pandas index that only counts, which pandas stores as metadata alone. By group.
    range_indexes: Mapping[str, Sequence[range]]
    #: The footer's size and checksum, which show a rewrite on any file system.
    footer: tuple[int, int]
    #: Each group's rows.
    sizes: Sequence[int]
    layout: Layout
    n_columns: int
    #: The bounds of a filter's columns, until `keeping` has used them.
    bounds: Mapping[str, Bounds] = field(default_factory=dict)
    threaded: bool = False
    #: The columns that are better given as dictionary arrays.
    encoded: Collection[Hashable] = ()

    @property
    def is_columnar(self) -> bool:
        return self.file.is_local

    def tuned(self, encoded: Collection[Hashable], *, threaded: bool) -> Self:
        return replace(self, threaded=threaded, encoded=encoded) if encoded or threaded else self

    def keeping(self, flags: Flags) -> Self:
        if flags.all():
            return replace(self, bounds={})
        return self._only(list(compress(range(len(self.groups)), flags)))

    def _only(self, places: Sequence[int]) -> Self:
        sizes = [self.sizes[i] for i in places]
        return replace(
            self,
            groups=[self.groups[i] for i in places],
            n_rows=sum(sizes),
            n_bytes=self.n_bytes * sum(sizes) // self.n_rows,
            range_indexes={
                name: [own[i] for i in places] for name, own in self.range_indexes.items()
            },
            sizes=sizes,
            bounds={},
        )

    def cut(self, n_rows: int, partition_size: int) -> Iterable[Span]:
        # So few slices can be read in any order without a temporary copy.
        sliced = max(n_rows, max(self.sizes) // MOST_PASSES)
        if self.n_bytes > 2 * partition_size:
            # A task holds the stream's pages beside its slice, so long slices take a quarter.
            fitting = self.n_rows * partition_size // self.n_bytes
            a_page_each = self.n_rows * self.n_columns * _PAGE_BYTES // self.n_bytes or 1
            shortest = min(_SHORTEST_SLICE, a_page_each)
            sliced = min(sliced, max(fitting // 4, min(fitting, 2 * LONG_SPAN), shortest))
        return [self] if self.n_rows < 2 * min(n_rows, sliced) else self._parts(n_rows, sliced)

    def _parts(self, n_rows: int, sliced_rows: int) -> Iterator[Span]:
        """The same rows as whole groups of about `n_rows`, and slices of about `sliced_rows`."""
        places: list[int] = []
        held = 0
        for place, size in enumerate(self.sizes):
            n_slices = size // sliced_rows
            if places and size and (held >= n_rows or n_slices > 1):
                yield self._only(places)
                places, held = [], 0
            if n_slices > 1:
                group, step = self._only([place]), -(-size // n_slices)
                yield from (
                    RowSlice(group, step, at, min(step, size - at)) for at in range(0, size, step)
                )
            elif size:
                places.append(place)
                held += size
        if places:
            yield self._only(places)

    def paged(self) -> Paged:
        return Paged(self.file, self.layout, self.footer, self.groups, 0, self.n_rows)

    def read_table(self, names: Sequence[str]) -> Mapping[str, pa.ChunkedArray]:
        columns = {name: _numbers(own) for name, own in self.range_indexes.items()}
        if self.encoded and self.file.is_local and self.file.size > _SMALL_FILE:
            coded = (name for name in names if name in self.encoded)
            columns |= dictionaries_of(self.paged(), coded)
        names = [name for name in names if name not in columns]
        return self._decoded(names) | columns if names else columns

    def _decoded(self, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        if self.file.size <= _SMALL_FILE:
            with stream_of(self.file) as stream:
                data = _read(stream, 0, self.file.size)
            self._checked(memoryview(data)[-self.footer[0] :])
            reader = reader_of(pa.BufferReader(data))
            table = reader.read_row_groups(self.groups, _leaves(reader, names), self.threaded)
        else:
            with stream_of(self.file) as stream:
                footer = self.parsed_footer(stream)
                encoded = _dictionary_leaves(footer, self.groups, self.encoded)
                reader = reader_of(stream, footer, not self.file.is_local, read_dictionary=encoded)
                table = reader.read_row_groups(self.groups, _leaves(reader, names), self.threaded)
        return structs.picked(table, names)

    def read_on_gpu(self, schema: Schema) -> Any:
        return cudf_parquet.read(self, schema)

    def parsed_footer(self, stream: Any) -> pq.FileMetaData:
        size = self.footer[0]
        return _parsed(self._checked(_read(stream, self.file.size - size, size)))

    def _checked(self, footer: Any) -> Any:
        if (len(footer), zlib.crc32(footer)) != self.footer:
            raise self.file.changed()
        return footer


@dataclass(frozen=True)
class RowSlice(Span):
    """Some rows of one row group, which is decoded `step` rows at a time."""

    group: RowGroups
    step: int
    start: int
    n_rows: int

    @property
    def file(self) -> File:
        return self.group.file

    @property
    def n_bytes(self) -> int:
        return self.group.n_bytes * self.n_rows // self.group.n_rows

    @property
    def n_slices(self) -> int:
        return -(-self.group.n_rows // self.step)

    @property
    def stream_length(self) -> int:
        return 0 if self.start else self.n_slices

    @property
    def is_columnar(self) -> bool:
        return self.file.is_local

    def paged(self) -> Paged | None:
        if self.n_slices > _MOST_PAGED_SLICES or not self.file.is_local:
            return None
        return self.group.paged()._replace(start=self.start, n_rows=self.n_rows)

    def read_table(self, names: Sequence[str]) -> Mapping[str, pa.ChunkedArray]:
        group, rows = self.group, slice(self.start, self.start + self.n_rows)
        columns = {name: _numbers([own[rows]]) for name, [own] in group.range_indexes.items()}
        if not (stored := tuple(name for name in names if name not in columns)):
            return columns
        with stream_of(self.file) as stream:
            decode = partial(self._slices, group.parsed_footer(stream), stored)
        settings = (group.footer, *group.groups, self.step, stored)
        table = streams.read_part(
            self.file, settings, decode, self.start // self.step, self.n_slices
        )
        return columns | structs.picked(table, stored)

    def _slices(self, footer: pq.FileMetaData, names: Sequence[str]) -> streams.Parts:
        with stream_of(self.file) as stream:
            size = _LOCAL_READ if self.file.is_local else _REMOTE_READ
            reader = reader_of(stream, footer, buffer_size=size)
            # Few tasks can share a row group, so Arrow's threads share its columns.
            batches = reader.iter_batches(self.step, self.group.groups, _leaves(reader, names))
            for left in range(self.group.n_rows, 0, -self.step):
                yield _table_of(batches, min(left, self.step))


def _table_of(batches: Iterator[pa.RecordBatch], n_rows: int) -> pa.Table:
    """Arrow gives several batches for one where its text passes 2 GB."""
    taken = []
    for batch in batches:
        taken.append(batch)
        if (n_rows := n_rows - len(batch)) <= 0:
            return pa.Table.from_batches(taken)
    raise ValueError("A row group has fewer rows than the footer says")


def _numbers(ranges: Sequence[range]) -> pa.ChunkedArray:
    return pa.chunked_array([np.arange(r.start, r.stop, r.step) for r in ranges], pa.int64())


def stream_of(file: File) -> Any:
    if file.is_local:
        return pa.OSFile(file.path)
    # Arrow reads exact byte ranges, so a remote file needs no read-ahead.
    return pa.PythonFile(file.open(cache_type="none"), "r")


def _read(stream: Any, start: int, size: int) -> bytes:
    data: bytes = stream.read_at(size, max(start, 0))
    return data


def reader_of(
    stream: Any, footer: pq.FileMetaData | None = None, pre_buffer: bool = False, **options: Any
) -> pq.ParquetReader:
    """What `ParquetFile` wraps. The wrapper costs as much as decoding a small file."""
    reader = pq.ParquetReader()
    reader.open(
        stream,
        metadata=footer,
        pre_buffer=pre_buffer,
        page_checksum_verification=True,
        # In nanoseconds, Spark's 9999-12-31 would wrap round to 1816.
        coerce_int96_timestamp_unit="us",
        arrow_extensions_enabled=True,
        **options,
    )
    return reader


def _leaves(reader: pq.ParquetReader, names: Sequence[str]) -> list[int]:
    """The file's columns that lie under these names. A struct's other fields are not among them."""
    wanted = set(names)
    return [
        leaf
        for leaf, path in enumerate(reader.column_paths)
        if path[0] in wanted
        or (path[1:] and not wanted.isdisjoint(accumulate(path, "{}.{}".format)))
    ]


def _dictionary_leaves(
    footer: pq.FileMetaData, groups: Sequence[int], names: Collection[Hashable]
) -> list[int]:
    """The named columns that Arrow can read as dictionaries: flat, and not delta-encoded."""
    leaves = range(footer.num_columns if names else 0)
    return [
        leaf
        for leaf in leaves
        if (column := footer.schema.column(leaf)).path in names
        and column.path == column.name
        and not any(
            "DELTA" in e for g in groups for e in footer.row_group(g).column(leaf).encodings
        )
    ]


@lru_cache(maxsize=4)
def _parsed(footer: bytes) -> pq.FileMetaData:
    """Kept for a file's other spans, since the footer grows with their number."""
    return reader_of(pa.BufferReader(footer)).metadata
