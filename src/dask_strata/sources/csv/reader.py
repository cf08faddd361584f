"""CSV and TSV: one scan finds the records' bounds and the columns' types; spans are byte ranges.

A row with too few or too many cells is an error. Only rows without any value are passed over.
"""

import logging
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dask_strata.columns.widening import TEXT, ColumnType
from dask_strata.errors import InvalidValueError
from dask_strata.sources import copies
from dask_strata.sources.csv import plain
from dask_strata.sources.csv import text as csv_text
from dask_strata.sources.csv import values as csv_values
from dask_strata.sources.csv.inference import Evidence
from dask_strata.sources.csv.layout import CsvLayout, layout_of
from dask_strata.sources.csv.options import CsvOptions
from dask_strata.sources.csv.text import Dialect
from dask_strata.sources.files import File
from dask_strata.sources.runs import FileRun, table_run

logger = logging.getLogger(__name__)

# A span of a compressed file has to pass over all that comes before it, so there are fewer.
_STREAM_PARTITION_FACTOR = 4
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)


class Stretch(NamedTuple):
    """What the scan found of some whole records."""

    n_rows: int
    n_bytes: int
    #: Of those bytes. Offsets and names hold only for the text that was scanned.
    checksum: int
    #: Whether Arrow parsed them, into rows of data alone.
    is_plain: bool


class _Parsed(NamedTuple):
    data: bytes
    #: Of the rows that are not blank.
    cells: pa.Table
    #: The rows that Arrow gave, or None if it did not parse them.
    n_plain: int | None


@dataclass(frozen=True)
class Records:
    file: File
    options: CsvOptions
    layout: CsvLayout
    columns: Mapping[str, ColumnType]
    start: int
    stretches: Sequence[Stretch]
    from_copy: bool

    @property
    def n_rows(self) -> int:
        return sum(stretch.n_rows for stretch in self.stretches)

    @property
    def n_bytes(self) -> int:
        return sum(stretch.n_bytes for stretch in self.stretches)

    def cut(self, n_rows: int) -> Iterator["Records"]:
        """The same rows in parts of at least `n_rows`, if each can be found without the others."""
        part, left = replace(self, stretches=()), self.n_rows
        is_seekable = csv_text.is_seekable(self.file, self.options)
        for stretch in self.stretches:
            if is_seekable and min(part.n_rows, left) >= n_rows:
                yield part
                part = replace(part, start=part.start + part.n_bytes, stretches=())
            part, left = replace(part, stretches=(*part.stretches, stretch)), left - stretch.n_rows
        yield part

    def read_table(self, names: Sequence[str]) -> Mapping[str, pa.ChunkedArray]:
        chunks: dict[str, list[pa.Array]] = {name: [] for name in names}
        file, options, layout = self.file, self.options, self.layout
        read = csv_text.copied_chunks if self.from_copy else csv_text.chunks
        sizes = [stretch.n_bytes for stretch in self.stretches]
        parts = csv_text.in_sizes(read(file, options, self.start), sizes)
        for stretch, data in zip(self.stretches, parts, strict=True):
            if zlib.crc32(data) != stretch.checksum:
                raise file.changed()
            if stretch.is_plain:
                cells = _plain_cells(data, options, layout, names)
            else:
                # The last stretch leaves out the file's footer.
                cells = _parsed(file, options, layout, data).cells.slice(0, stretch.n_rows)
            for name in names:
                chunks[name] += self._values(name, cells[name]).chunks
        return {name: pa.chunked_array(chunks[name], self.columns[name].type) for name in names}

    def _values(self, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        kind = self.columns[name]
        try:
            return csv_values.read(cells, kind, self.options)
        except ValueError as error:
            raise InvalidValueError(
                f"Column {name!r} of {self.file.name} does not fit its dtype {kind.type}: {error}"
            ) from error

    def settled(self, changes: Mapping[str, Mapping[ColumnType, ColumnType]]) -> "Records":
        columns = {n: changes.get(n, {}).get(kind, kind) for n, kind in self.columns.items()}
        return self if columns == self.columns else replace(self, columns=columns)


def read_runs(file: File, partition_size: int, options: CsvOptions) -> list[FileRun]:
    layout = layout_of(file, options)
    file = file.holding(layout.names)
    evidence = {name: Evidence.of(name, options) for name in layout.names}
    is_seekable = csv_text.is_seekable(file, options)
    most = partition_size * (1 if is_seekable else _STREAM_PARTITION_FACTOR)
    step = min(most, csv_text.STRETCH)
    text = csv_text.chunks(file, options, layout.start, step)
    parts = csv_text.stretches(file, options, layout.dialect, text, layout.start, step)
    parsed = _ahead(_parsed(file, options, layout, data) for data in parts if layout.names)
    ranges: list[tuple[int, list[Stretch]]] = [(layout.start, [])]
    has_gaps, n_rows, size = False, 0, 0
    for data, cells, n_plain in _without_footer(file, options, parsed):
        has_gaps = has_gaps or (len(layout.names) == 1 and _has_gap(data, layout))
        for column, values in zip(evidence.values(), cells.columns, strict=True):
            column.see(values)
        if n_rows and size + len(data) > most:
            ranges.append((ranges[-1][0] + size, []))
            n_rows = size = 0
        n_rows, size = n_rows + len(cells), size + len(data)
        stretch = Stretch(len(cells), len(data), zlib.crc32(data), n_plain == len(cells))
        ranges[-1][1].append(stretch)
    for name, column in evidence.items():
        if column.forced and column.stray:
            raise InvalidValueError(
                f"Column {name!r} of {file.name} holds {column.stray!r}, which its dtype "
                f"{column.forced} cannot. If it marks a missing value, set na_values."
            )
    columns = {name: column.column_type(layout.dialect.sep) for name, column in evidence.items()}
    from_copy = not is_seekable and len(ranges) > copies.MOST_PASSES
    spans = [Records(file, options, layout, columns, *numbers, from_copy) for numbers in ranges]
    return [
        replace(
            table_run(file, columns, spans),
            doubtful={n: c.doubtful for n, c in evidence.items() if columns[n].spelling[-1] == "?"},
            strays={n: c.stray for n, c in evidence.items() if c.stray},
            has_gaps=has_gaps,
        )
    ]


def _ahead(items: Iterator[_Parsed]) -> Iterator[_Parsed]:
    """Parse each stretch while the one before is typed. One task scans a file, however long."""
    with ThreadPoolExecutor(1, "strata-csv") as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def _parsed(file: File, options: CsvOptions, layout: CsvLayout, data: bytes) -> _Parsed:
    dialect = layout.dialect
    if dialect.escape == dialect.quote and plain.is_plain(data, dialect.sep, dialect.quote):
        # DuckDB has the last word on rows of another width.
        with suppress(pa.ArrowInvalid):
            cells = _plain_cells(data, options, layout, layout.names)
            return _Parsed(data, _without_blanks(cells), len(cells))
    width, quoted_nulls = len(layout.names), _has_quoted_nulls(options, layout)
    cells = _strict_cells(file, data, dialect, width, quoted_nulls)
    return _Parsed(data, _without_blanks(cells).rename_columns(layout.names), None)


def _strict_cells(file: File, data: bytes, dialect: Dialect, width: int, nulls: bool) -> pa.Table:
    parse = partial(csv_text.parse, dialect=dialect, width=width, allow_quoted_nulls=nulls)
    # DuckDB refuses lines of spaces. Mixed line ends it refuses too, or else drops quoted rows.
    if not _has_mixed_ends(data):
        try:
            return parse(data.lstrip(b"\r\n"))
        except ValueError as refusal:
            logger.debug("Parsing %s again with tidied lines: %.200s", file.name, refusal)
    tidy = b"".join(row + b"\n" for _, row in dialect.records(data) if not dialect.is_blank(row))
    try:
        return parse(tidy, new_line="\\n")
    except ValueError as error:
        raise csv_text.malformed(file, dialect, error) from error


def _has_mixed_ends(data: bytes) -> bool:
    if b"\r" not in data or b"\n" not in data:
        return False
    return not data.count(b"\r") == data.count(b"\n") == data.count(b"\r\n")


def _plain_cells(
    data: bytes, options: CsvOptions, layout: CsvLayout, names: Sequence[str]
) -> pa.Table:
    sep, quote = layout.dialect.sep, layout.dialect.quote
    return plain.cells(data, sep, quote, layout.names, names, _has_quoted_nulls(options, layout))


def _has_quoted_nulls(options: CsvOptions, layout: CsvLayout) -> bool:
    """A quoted empty cell is a row of a one-column file, and a value of a column read verbatim."""
    return len(layout.names) > 1 and TEXT not in (options.dtype or {}).values()


def _has_gap(data: bytes, layout: CsvLayout) -> bool:
    """Whether an empty line stands between two rows."""
    inner = data.strip()
    if b"\n\n" not in inner and b"\n\r\n" not in inner:
        return False
    return any(not row for _, row in layout.dialect.records(inner))


def _without_blanks(cells: pa.Table) -> pa.Table:
    blank = None
    for column in cells.columns:
        empty = pc.fill_null(pc.utf8_is_space(column), True)
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            return cells
    return cells.filter(pc.invert(blank))


def _without_footer(
    file: File, options: CsvOptions, stretches: Iterator[_Parsed]
) -> Iterator[_Parsed]:
    n_footer = options.skipfooter or 0
    held: list[_Parsed] = []
    for stretch in stretches:
        held.append(stretch)
        while sum(len(each.cells) for each in held[1:]) > n_footer:
            yield held.pop(0)
    if held:
        last = pa.concat_tables(each.cells for each in held)
        if options.skipfooter is None and len(last) and last.num_columns > 1:
            _refuse_total(file, last)
        # The other stretches hold no more than the footer.
        yield held[0]._replace(cells=last.slice(0, max(len(last) - n_footer, 0)))


def _refuse_total(file: File, cells: pa.Table) -> None:
    for column in cells.columns:
        if (label := column[-1].as_py()) is not None:
            if _TOTAL.fullmatch(label) and pc.index(column, label).as_py() == len(column) - 1:
                raise InvalidValueError(
                    f"The last row of {file.name} starts with {label!r}. Set skipfooter=1 if it "
                    "sums the others, or skipfooter=0 if it is data."
                )
            return
