"""CSV and TSV: one scan finds the records' bounds and the columns' types; spans are byte ranges.

Where there is room, the scan keeps the values that it has parsed, and the first read takes them.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from dask_strata import _core
from dask_strata.errors import InvalidValueError
from dask_strata.sources.csv import scan, values
from dask_strata.sources.csv.inference import Evidence
from dask_strata.sources.csv.layout import CsvLayout, layout_of
from dask_strata.sources.csv.options import CsvOptions
from dask_strata.sources.files import File
from dask_strata.sources.runs import FileRun, table_run
from dask_strata.sources.stretches import Stretch, TextSpan, n_threads_for, span_size, spans_of

#: The bytes tokenised at once. Each column costs some calls, so wide tables take more.
_SHORTEST, _A_COLUMN, _LONGEST = 4 * 2**20, 2**19, 16 * 2**20


class Kept:
    """By column, what `Evidence.see` gave. It is empty in another process."""

    def __init__(self) -> None:
        self.columns: dict[str, tuple[str, pa.Array]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, ()


@dataclass(frozen=True)
class Records(TextSpan):
    options: CsvOptions
    layout: CsvLayout

    def _parsed(
        self, data: bytes, start: int, n_rows: int, names: Sequence[str]
    ) -> dict[str, pa.ChunkedArray]:
        every = {name: i for i, name in enumerate(self.layout.names)}
        places = {name: every[name] for name in names}
        cells = scan.tokenised(self.options, self.layout, data, list(places.values())).cells
        if len(cells) != n_rows:
            # It takes every column to tell a blank row. The last stretch also has the footer.
            cells = scan.tokenised(self.options, self.layout, data).cells[:n_rows]
        return {name: self._values(name, _array(cells[str(i)])) for name, i in places.items()}

    def _kept(self, stretch: Stretch, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        """Those whose spelling has held to the end. They are given only once."""
        columns, stretch.kept.columns = stretch.kept.columns, {}
        return {
            name: self._values(name, columns[name][1])
            for name in names
            if name in columns and columns[name][0] in ("", values.reading(self.columns[name]))
        }

    def _values(self, name: str, cells: pa.Array) -> pa.ChunkedArray:
        kind = self.columns[name]
        try:
            return pa.chunked_array([values.read(cells, kind, self.options)], kind.type)
        except ValueError as error:
            raise InvalidValueError(
                f"Column {name!r} of {self.file.name} does not fit its dtype {kind.type}: {error}"
            ) from error


def read_runs(file: File, partition_size: int, options: CsvOptions, room: int) -> list[FileRun]:
    """Values are kept for as long as all of Arrow's memory in this process is within `room`."""
    layout = layout_of(file, options)
    file = file.holding(layout.names)
    evidence = {name: Evidence.of(name, options) for name in layout.names}
    most = span_size(file, options, partition_size)
    stretches = list(_scanned(file, options, layout, evidence, most, room)) if layout.names else []
    for name, column in evidence.items():
        if column.forced and column.stray:
            raise InvalidValueError(
                f"Column {name!r} of {file.name} holds {column.stray!r}, which its dtype "
                f"{column.forced} cannot. If it marks a missing value, set na_values."
            )
    # A single column shows no separator.
    dialect = layout.dialect.sep if layout.width > 1 else options.sep or ""
    columns = {name: column.column_type(dialect) for name, column in evidence.items()}
    spans = spans_of(Records(file, options, columns, layout.start, stretches, False, layout), most)
    return [
        replace(
            table_run(file, columns, spans),
            doubtful={n: c.doubtful for n, c in evidence.items() if columns[n].spelling[-1] == "?"},
            strays={n: c.stray for n, c in evidence.items() if c.stray},
            has_gaps=options.skip_blank_lines is None
            and any(stretch.has_gaps for stretch in stretches),
        )
    ]


def _scanned(
    file: File,
    options: CsvOptions,
    layout: CsvLayout,
    evidence: Mapping[str, Evidence],
    most: int,
    room: int,
) -> Iterator[Stretch]:
    size = min(most, _LONGEST, max(_SHORTEST, _A_COLUMN * layout.width))
    n_threads = n_threads_for(size)
    names = layout.names

    def see(cells: pa.Table, first: int, kept: Kept) -> None:
        for i in range(first, len(names), n_threads):
            seen = evidence[names[i]].see(_array(cells[i]))
            if pa.total_allocated_bytes() < room:
                kept.columns[names[i]] = seen

    shares: list[Future[None]] = []
    with ThreadPoolExecutor(n_threads, "strata-csv") as pool:
        for data, cells, has_gaps in scan.blocks(file, options, layout, size, pool, n_threads):
            stretch = Stretch(len(cells), len(data), _core.checksum(data), Kept(), has_gaps)
            # A column is typed in the order of its rows.
            for share in shares:
                share.result()
            shares = [pool.submit(see, cells, i, stretch.kept) for i in range(n_threads)]
            yield stretch
        for share in shares:
            share.result()


def _array(cells: pa.ChunkedArray) -> pa.Array:
    return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
