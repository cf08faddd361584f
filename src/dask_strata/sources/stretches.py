"""One scan cuts a text file into stretches of whole lines. Its spans are ranges of those."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate, chain, repeat, starmap
from typing import Any, NamedTuple, Self, TypeVar

import pyarrow as pa

from dask_strata import _core
from dask_strata.columns.widening import ColumnType
from dask_strata.sources import copies, text
from dask_strata.sources.files import File
from dask_strata.sources.runs import Span

# A span of a compressed file has to pass over all that comes before it, so there are fewer.
_STREAM_PARTITION_FACTOR = 4
#: Each thread holds a stretch.
_MOST_THREADS, _MOST_AHEAD = 8, 48 * 2**20
_T = TypeVar("_T")


class Stretch(NamedTuple):
    """What the scan found of some whole records."""

    n_rows: int
    n_bytes: int
    #: Of those bytes. Offsets and names hold only for the text that was scanned.
    checksum: int
    #: How the format finds the values that it parsed then, in the process that did.
    kept: Any
    has_gaps: bool = False


@dataclass(frozen=True)
class TextSpan(Span):
    file: File
    options: text.TextOptions
    columns: Mapping[str, ColumnType]
    start: int
    stretches: Sequence[Stretch]
    from_copy: bool

    def _kept(self, stretch: Stretch, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        """Those of the columns that need not be parsed again."""
        raise NotImplementedError

    def _parsed(
        self, data: bytes, start: int, n_rows: int, names: Sequence[str]
    ) -> dict[str, pa.ChunkedArray]:
        raise NotImplementedError

    @property
    def n_rows(self) -> int:
        return sum(stretch.n_rows for stretch in self.stretches)

    @property
    def n_bytes(self) -> int:
        return sum(stretch.n_bytes for stretch in self.stretches)

    def cut(self, n_rows: int, partition_size: int) -> Iterator[Self]:
        """The same rows in parts of at least `n_rows`, if each can be found without the others."""
        part, left = replace(self, stretches=()), self.n_rows
        is_seekable = text.is_seekable(self.file, self.options)
        for stretch in self.stretches:
            if is_seekable and min(part.n_rows, left) >= n_rows:
                yield part
                part = replace(part, start=part.start + part.n_bytes, stretches=())
            part, left = replace(part, stretches=(*part.stretches, stretch)), left - stretch.n_rows
        yield part

    def read_table(self, names: Sequence[str]) -> Mapping[str, pa.ChunkedArray]:
        found = [self._kept(stretch, names) for stretch in self.stretches]
        if any(len(columns) < len(names) for columns in found) or not _is_untouched(self.file):
            read = text.copied_chunks if self.from_copy else text.chunks
            sizes = [stretch.n_bytes for stretch in self.stretches]
            parts = chain(read(self.file, self.options, self.start, sizes), repeat(b""))
            starts = accumulate(sizes, initial=self.start)
            calls = zip(self.stretches, found, starts, parts, strict=False)

            def fill(stretch: Stretch, columns: Any, start: int, data: bytes) -> None:
                if _core.checksum(data) != stretch.checksum:
                    raise self.file.changed()
                if lacking := [name for name in names if name not in columns]:
                    columns |= self._parsed(data, start, stretch.n_rows, lacking)

            # A stream has few spans, so each is parsed beside its decompression.
            is_alone = text.is_seekable(self.file, self.options) or len(sizes) < 2
            list(starmap(fill, calls) if is_alone else on_threads(fill, calls, max(sizes)))
        return {
            name: pa.chunked_array(
                [chunk for own in found for chunk in own[name].chunks], self.columns[name].type
            )
            for name in names
        }

    def settled(self, changes: Mapping[str, Mapping[ColumnType, ColumnType]]) -> Self:
        columns = {n: changes.get(n, {}).get(kind, kind) for n, kind in self.columns.items()}
        return self if columns == self.columns else replace(self, columns=columns)


def span_size(file: File, options: text.TextOptions, partition_size: int) -> int:
    return partition_size * (1 if text.is_seekable(file, options) else _STREAM_PARTITION_FACTOR)


def n_threads_for(stretch_size: int) -> int:
    """One task scans a file, however long, so it has threads of its own."""
    return int(min(max(pa.cpu_count(), 2), _MOST_THREADS, _MOST_AHEAD // stretch_size or 1))


def on_threads(work: Callable[..., _T], calls: Iterable[Any], stretch_size: int) -> Iterator[_T]:
    """As `itertools.starmap`, while this thread reads a few stretches ahead."""
    n_threads, coming = n_threads_for(stretch_size), deque[Future[_T]]()
    with ThreadPoolExecutor(n_threads, "strata-text") as pool:
        for arguments in calls:
            coming.append(pool.submit(work, *arguments))
            if len(coming) > n_threads:
                yield coming.popleft().result()
        yield from (future.result() for future in coming)


def spans_of(
    whole: TextSpan, most: int, size_of: Callable[[Stretch], int] = lambda own: own.n_bytes
) -> list[TextSpan]:
    """The span of a whole file, as spans of up to `most` bytes."""
    ranges: list[tuple[int, list[Stretch]]] = [(whole.start, [])]
    n_rows, size, start = 0, 0, whole.start
    for stretch in whole.stretches:
        if n_rows and size + size_of(stretch) > most:
            ranges.append((start, []))
            n_rows = size = 0
        n_rows, size = n_rows + stretch.n_rows, size + size_of(stretch)
        start += stretch.n_bytes
        ranges[-1][1].append(stretch)
    from_copy = not text.is_seekable(whole.file, whole.options) and len(ranges) > copies.MOST_PASSES
    return [replace(whole, start=at, stretches=own, from_copy=from_copy) for at, own in ranges]


def _is_untouched(file: File) -> bool:
    return file.is_local and str(os.stat(file.path).st_mtime_ns) == file.modified
