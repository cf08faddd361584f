"""Where the table lies in a CSV file: its dialect, its header and its first row.

DuckDB detects the dialect. Its count of rows to skip is not used, because on a ragged file it
takes in rows of data.
"""

import codecs
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa

from dask_strata.errors import InvalidValueError
from dask_strata.sources.csv import text as csv_text
from dask_strata.sources.csv.options import CsvOptions
from dask_strata.sources.csv.text import Dialect
from dask_strata.sources.csv.values import ANY_DATE, ANY_NUMBER, matches, present
from dask_strata.sources.files import File
from dask_strata.sources.runs import check_unique

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_SAMPLE_BYTES = 2**18
_SAMPLE_ROWS = 200
_FEWEST_ROWS = 20
_ONE_NUMBER = re.compile(rb"\s*([+-]?[\d.]+(,\d+)?|NA)?\s*")
_YEARS = range(1900, 2101)


@dataclass(frozen=True)
class CsvLayout:
    dialect: Dialect
    names: tuple[str, ...]
    #: The offset of the first row of data.
    start: int


@dataclass(frozen=True)
class _Row:
    start: int
    stop: int
    cells: list[str]
    after_blank: bool

    @property
    def extent(self) -> int:
        return max((i + 1 for i, cell in enumerate(self.cells) if cell), default=0)


def layout_of(file: File, options: CsvOptions) -> CsvLayout:
    offset, sample = _sample(file, options)
    dialect = _dialect(sample, options)
    rows = _rows(file, options, offset, sample, dialect)
    if not rows:
        return CsvLayout(dialect, options.names or (), offset + len(sample))
    n_titles = _n_titles(rows) if options.skiprows is None and options.header is not False else 0
    first, *body = rows[n_titles:]
    has_header = options.header
    if has_header is None:
        has_header = _is_header(file, first, body, options)
        if n_titles and not has_header:
            raise InvalidValueError(
                f"{file.name} starts with {rows[0].cells!r}, which is shorter than the rows below "
                "it and no header follows. Set skiprows and header, or sep."
            )
        if has_header and options.names is None:
            _refuse_second_header(file, body, options)
    width = min(len(first.cells), max(row.extent for row in [first, *body]))
    given = first.cells if has_header else [""] * len(first.cells)
    names = options.names or tuple(
        name or f"column{i}" for i, name in enumerate(given[:width] if has_header else given)
    )
    if not width <= len(names) <= len(first.cells):
        raise InvalidValueError(
            f"names has {len(names)} items, but {file.name} has {width} columns."
        )
    check_unique(file, names, "Set names, or header=False, or skiprows.")
    return CsvLayout(dialect, names, offset + (first.stop if has_header else first.start))


def _sample(file: File, options: CsvOptions) -> tuple[int, bytes]:
    """The first records after a byte-order mark and `skiprows` lines, and their offset."""
    offset, to_skip, held, due = 0, options.skiprows or 0, bytearray(), _SAMPLE_BYTES
    lines = Dialect(",", "", "")
    text = csv_text.chunks(file, options, 0, _SAMPLE_BYTES)
    for stretch in csv_text.stretches(file, options, lines, text, 0, _SAMPLE_BYTES):
        if not offset and not held:
            if b"\0" in stretch[:4]:
                raise csv_text.not_decodable(file, options, "it starts with a zero byte")
            offset = len(codecs.BOM_UTF8) if stretch.startswith(codecs.BOM_UTF8) else 0
            stretch = stretch[offset:]
        if to_skip:
            skipped = stretch.splitlines(keepends=True)[:to_skip]
            size = sum(map(len, skipped))
            offset, to_skip, stretch = offset + size, to_skip - len(skipped), stretch[size:]
        held += stretch
        if len(held) > due:
            sample = bytes(held)
            cut = _rough_dialect(options).whole(sample)
            if len(held) > csv_text.LONGEST_RECORD or len(sample[:cut].splitlines()) > _FEWEST_ROWS:
                return offset, sample[: cut or None]
            # Doubling keeps the search for the end of an open quote linear.
            due = min(2 * len(held), csv_text.LONGEST_RECORD)
    return offset, bytes(held)


def _rough_dialect(options: CsvOptions) -> Dialect:
    """Good enough to tell records apart, before the separator is known."""
    quote = options.quotechar
    return Dialect(options.sep or _SEPARATORS, quote, quote and (options.escapechar or quote))


def _dialect(sample: bytes, options: CsvOptions) -> Dialect:
    quote, dialect = options.quotechar, _rough_dialect(options)
    may_escape = quote and options.escapechar is None and b"\\" + quote.encode() in sample
    records = (text for _, text in dialect.records(sample) if not dialect.is_blank(text))
    lines = list(islice(records, None if may_escape else _SAMPLE_ROWS))
    if options.sep and not may_escape:
        return dialect
    # DuckDB's time grows with the columns that it tries, so it is spared lines of too many.
    rivals = [replace(dialect, sep=sep) for sep in options.sep or _SEPARATORS]
    narrow = [line for line in lines if not any(_too_wide(line, rival) for rival in rivals)]
    if lines and not narrow:
        return next(rival for rival in rivals if _too_wide(lines[0], rival))
    found = _sniffed(b"\n".join(narrow), quote, options.sep)
    escape = "\\" if may_escape and found.get("Escape") == "\\" else dialect.escape
    sep = options.sep or _not_a_decimal_comma(found.get("Delimiter", ","), lines)
    return replace(dialect, sep=sep, escape=escape)


def _too_wide(record: bytes, dialect: Dialect) -> bool:
    return len(record) >= csv_text.MOST_COLUMNS and dialect.width(record) > csv_text.MOST_COLUMNS


def _sniffed(text: bytes, quote: str, sep: str | None) -> dict[str, Any]:
    """DuckDB's verdict, if it finds several columns. One odd row makes a strict sniff see one."""
    settings = {"quote": quote, "all_varchar": True} | ({"delim": sep} if sep else {})
    for lenient in ({}, {"ignore_errors": True}, {"null_padding": True, "parallel": False}):
        try:
            [found] = csv_text.query_text("sniff_csv", text, **settings, **lenient).to_pylist()
            if len(found["Columns"]) > 1:
                return dict(found)
        except ValueError as error:
            logger.debug("DuckDB found no dialect with %s: %.200s", lenient, error)
    return {}


def _not_a_decimal_comma(sep: str, lines: Sequence[bytes]) -> str:
    """DuckDB takes whichever character gives most columns, so commas inside values fool it."""
    if sep != "," or len(lines) < 2:
        return sep
    bare = [re.sub(rb'"[^"]*"', b"", line) for line in lines]
    with_comma = next((i for i, line in enumerate(bare) if b"," in line), 0)
    for other in _SEPARATORS[1:]:
        has_it = [other.encode() in line for line in bare]
        # A real comma shows first in a header that has no other separator.
        if 2 * sum(has_it) > len(bare) and (has_it[with_comma] or _names_first(bare, other)):
            return other
    is_one_column = b"," not in bare[0] and all(map(_ONE_NUMBER.fullmatch, bare[1:]))
    return ";" if is_one_column else sep


def _names_first(lines: Sequence[bytes], sep: str) -> bool:
    """Whether the first line with `sep` has no comma, as a header under a title would not."""
    return b"," not in next(line for line in lines if sep.encode() in line)


def _rows(
    file: File, options: CsvOptions, offset: int, sample: bytes, dialect: Dialect
) -> list[_Row]:
    """The first rows that are not blank, however many cells each has."""
    records = list(islice(dialect.records(sample), 10 * _SAMPLE_ROWS))
    blank = [dialect.is_blank(text) for _, text in records]
    kept = [i for i in range(len(records)) if not blank[i]][:_SAMPLE_ROWS]
    if not kept:
        return []
    texts = [records[i][1] for i in kept]
    last = offset + records[kept[-1]][0]
    if not re.fullmatch(dialect.record, texts[-1]):
        raise csv_text.open_quote(file, options, last, texts[-1])
    widths = [dialect.width(text) for text in texts]
    if (width := max(widths)) > csv_text.MOST_COLUMNS:
        line = csv_text.line_at(file, options, offset + records[kept[widths.index(width)]][0])
        raise InvalidValueError(
            f"Line {line:,} of {file.name} has {width:,} cells, and the limit is "
            f"{csv_text.MOST_COLUMNS:,}. If its line ends are sound, store it as Parquet or h5ad."
        )
    # No cell is a lone line end, so only the padding of short rows is null.
    settings = {"null_padding": True, "nullstr": "\r", "new_line": "\\n"}
    try:
        table = csv_text.parse(b"\n".join(texts) + b"\n", dialect, width, **settings)
    except ValueError as error:
        raise csv_text.malformed(file, dialect, error) from error
    cells = zip(*(column.to_pylist() for column in table.columns), strict=True)
    if len(table) != len(kept):
        raise csv_text.open_quote(file, options, last, texts[-1])
    return [
        _Row(
            records[i][0],
            records[i][0] + len(text),
            [c.strip() for c in row if c is not None],
            i > 0 and blank[i - 1],
        )
        for i, text, row in zip(kept, texts, cells, strict=True)
    ]


def _n_titles(rows: Sequence[_Row]) -> int:
    """How many rows stand above the table: notes, which are much shorter, or set off by a gap."""
    usual = Counter(len(row.cells) for row in rows[len(rows) // 2 :]).most_common(1)[0][0]
    full = min(usual, max(row.extent for row in rows))
    n_titles = 0
    for i, row in enumerate(rows[:_FEWEST_ROWS]):
        if row.extent >= full and not row.cells[0].startswith("# "):
            return i if row.after_blank else n_titles
        if n_titles == i and (row.extent <= 1 or 2 * row.extent <= full or row.cells[0][:1] == "#"):
            n_titles += 1
    return 0


def _is_header(file: File, first: _Row, body: Sequence[_Row], options: CsvOptions) -> bool:
    """A row is data if it has a number or a date, and each cell is of its column's kind."""
    kinds = _kinds([row.cells for row in [first, *body]], len(first.cells), options)
    like_data, n_unlike = [], 0
    for cell, (kind, *below) in zip(first.cells, kinds, strict=True):
        [(usual, _)] = Counter(filter(None, below)).most_common(1) or [(kind, 0)]
        if kind and kind != usual:
            n_unlike += 1
        elif kind in ("number", "date"):
            like_data.append(cell)
    if not like_data:
        return bool(n_unlike) or options.names is None
    if n_unlike and (n_unlike >= len(like_data) or _are_counted(like_data)):
        return True
    if not n_unlike and not _are_counted(like_data):
        return False
    raise InvalidValueError(
        f"The first row of {file.name}, {first.cells[:5]!r}, may be names or values. "
        "Set header=True or header=False."
    )


def _refuse_second_header(file: File, body: Sequence[_Row], options: CsvOptions) -> None:
    """A row of units, or names below a row of groups, would make text of every column."""
    if len(body) < 3:
        return
    kinds = _kinds([row.cells for row in body], len(body[0].cells), options)
    tops = [top for top, *below in kinds if set(below) - {""} in ({"number"}, {"date"})]
    if tops.count("text") > 1 and set(tops) <= {"text", ""}:
        raise InvalidValueError(
            f"{file.name} seems to have a second row of names or units, {body[0].cells[:5]!r}. "
            "Set skiprows, and names if need be, or header=True if that row is data."
        )


def _are_counted(cells: Sequence[str]) -> bool:
    """Whether cells count up from 0 or from a year, as the names of columns do."""
    starts = (start for start in (0, *_YEARS) if cells[0] == str(start))
    return len(cells) > 1 and any(cells == [str(s + i) for i in range(len(cells))] for s in starts)


def _kinds(rows: Sequence[list[str]], width: int, options: CsvOptions) -> list[list[str]]:
    """Column by column, whether each cell is a "number", a "date", "text" or missing ("")."""
    rows = rows[:_FEWEST_ROWS]
    cells = [row[i] if i < len(row) else "" for i in range(width) for row in rows]
    values = present(pa.chunked_array([cells], pa.string()), options)
    found = zip(*(matches(values, p).to_pylist() for p in (ANY_NUMBER, ANY_DATE)), strict=True)
    kinds = ["" if n is None else "number" if n else "date" if d else "text" for n, d in found]
    return [kinds[i : i + len(rows)] for i in range(0, len(kinds), len(rows))]
