"""CSV and TSV: one scan finds the records' bounds and the columns' types; spans are byte ranges.

A row with too few or too many cells is an error. Only rows without any value are passed over.
"""

import logging
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from dask_strata.columns.widening import TEXT, ColumnType
from dask_strata.errors import InvalidValueError
from dask_strata.sources import copies
from dask_strata.sources.csv import text as csv_text
from dask_strata.sources.csv import values as csv_values
from dask_strata.sources.csv.inference import Evidence
from dask_strata.sources.csv.layout import CsvLayout, layout_of
from dask_strata.sources.csv.options import CsvOptions
from dask_strata.sources.files import File
from dask_strata.sources.runs import FileRun, table_run

logger = logging.getLogger(__name__)

# A span of a compressed file has to pass over all that comes before it, so there are fewer.
_STREAM_PARTITION_FACTOR = 4
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Records:
    file: File
    options: CsvOptions
    layout: CsvLayout
    columns: Mapping[str, ColumnType]
    start: int
    n_rows: int
    n_bytes: int
    #: Of those bytes. Offsets and names hold only for the text that was scanned.
    checksum: int
    from_copy: bool

    def read_table(self, names: Sequence[str]) -> Mapping[str, pa.ChunkedArray]:
        chunks: dict[str, list[pa.Array]] = {name: [] for name in names}
        file, options, left, checksum = self.file, self.options, self.n_rows, 0
        read = csv_text.copied_chunks if self.from_copy else csv_text.chunks
        text = read(file, options, self.start)
        for data, cells in _cells(
            file, options, self.layout, text, self.start, n_bytes=self.n_bytes
        ):
            checksum = zlib.crc32(data, checksum)
            # The last span leaves out the file's footer.
            cells = cells.slice(0, left)
            left -= len(cells)
            for name in names:
                chunks[name] += self._values(name, cells[name]).chunks
        if checksum != self.checksum:
            raise file.changed()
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
    step, ranges = min(most, csv_text.STRETCH), [(layout.start, 0, 0, 0)]
    text = csv_text.chunks(file, options, layout.start, step)
    has_gaps = False
    stretches = _cells(file, options, layout, text, layout.start, step)
    for data, cells in _without_footer(file, options, stretches):
        has_gaps = has_gaps or (len(layout.names) == 1 and _has_gap(data, layout))
        for column, values in zip(evidence.values(), cells.columns, strict=True):
            column.see(values)
        start, n_rows, size, checksum = ranges[-1]
        if n_rows and size + len(data) > most:
            ranges.append((start + size, len(cells), len(data), zlib.crc32(data)))
        else:
            ranges[-1] = (start, n_rows + len(cells), size + len(data), zlib.crc32(data, checksum))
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


def _cells(
    file: File,
    options: CsvOptions,
    layout: CsvLayout,
    text: Iterator[bytes],
    start: int,
    size: int = csv_text.STRETCH,
    n_bytes: int | None = None,
) -> Iterator[tuple[bytes, pa.Table]]:
    """Each stretch of `text`, and the cells of its rows that are not blank."""
    width = len(layout.names)
    # A quoted empty cell is a row of a one-column file, and a value of a column read verbatim.
    settings = {"allow_quoted_nulls": width > 1 and TEXT not in (options.dtype or {}).values()}
    stretches = csv_text.stretches(file, options, layout.dialect, text, start, size, n_bytes)
    for data in stretches if width else ():
        try:
            cells = csv_text.parse(data.lstrip(b"\r\n"), layout.dialect, width, **settings)
        except ValueError as refusal:
            # DuckDB refuses mixed line ends and lines of spaces.
            logger.debug("Parsing %s again with tidied lines: %.200s", file.name, refusal)
            records = (row for _, row in layout.dialect.records(data))
            tidy = b"".join(row + b"\n" for row in records if not layout.dialect.is_blank(row))
            try:
                cells = csv_text.parse(tidy, layout.dialect, width, new_line="\\n", **settings)
            except ValueError as error:
                raise csv_text.malformed(file, layout.dialect, error) from error
        yield data, _without_blanks(cells).rename_columns(layout.names)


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
    file: File, options: CsvOptions, stretches: Iterator[tuple[bytes, pa.Table]]
) -> Iterator[tuple[bytes, pa.Table]]:
    n_footer = options.skipfooter or 0
    held: list[tuple[bytes, pa.Table]] = []
    for stretch in stretches:
        held.append(stretch)
        while sum(len(cells) for _, cells in held[1:]) > n_footer:
            yield held.pop(0)
    if held:
        last = pa.concat_tables(cells for _, cells in held)
        if options.skipfooter is None and len(last) and last.num_columns > 1:
            _refuse_total(file, last)
        yield b"".join(data for data, _ in held), last.slice(0, max(len(last) - n_footer, 0))


def _refuse_total(file: File, cells: pa.Table) -> None:
    for column in cells.columns:
        if (label := column[-1].as_py()) is not None:
            if _TOTAL.fullmatch(label) and pc.index(column, label).as_py() == len(column) - 1:
                raise InvalidValueError(
                    f"The last row of {file.name} starts with {label!r}. Set skipfooter=1 if it "
                    "sums the others, or skipfooter=0 if it is data."
                )
            return
