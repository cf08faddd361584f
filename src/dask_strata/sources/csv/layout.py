"""Where the table lies in a CSV file: its dialect, its header and its first row."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, dropwhile, groupby, islice
from statistics import mode
from typing import NamedTuple

from dask_strata.errors import InvalidValueError
from dask_strata.sources import text
from dask_strata.sources.csv import header
from dask_strata.sources.csv.options import CsvOptions
from dask_strata.sources.csv.tokeniser import Dialect, Shape
from dask_strata.sources.csv.values import kind_of
from dask_strata.sources.files import File
from dask_strata.sources.runs import check_unique

MOST_COLUMNS = 100_000
#: The comma is last, since values hold it most often.
_SEPARATORS = "\t;|,"
_SAMPLE_BYTES, _SAMPLE_LINES, _FEWEST_ROWS, _MOST_NOTES = 2**16, 200, 20, 10_000
_ONE_NUMBER = re.compile(rb"\s*([+-]?[\d.]+(,\d+)?|NA)?\s*")
_MARKUP = re.compile(rb"\s*<(!doctype html|html[\s>]|\?xml\s)", re.IGNORECASE)


class CsvLayout(NamedTuple):
    dialect: Dialect
    names: tuple[str, ...]
    #: The cells of a row. Those beyond the names are empty.
    width: int
    #: The offset of the first row of data.
    start: int


def layout_of(file: File, options: CsvOptions) -> CsvLayout:
    offset, more = _lines(file, options)
    rows: list[header.Row] = []
    while not rows:
        offset, lines = _sample(options, offset, more)
        dialect = _dialect(list(dropwhile(_is_note, lines)) or lines, options)
        if not lines:
            return CsvLayout(dialect, options.names or (), 1, offset)
        # Records of many lines need a longer sample.
        while len(records := dialect.records(lines)) <= _FEWEST_ROWS:
            added = list(islice(more, len(lines)))
            if not added or sum(map(len, lines)) > text.LONGEST_RECORD:
                break
            lines += added
        rows = _rows(file, options, dialect, offset, lines, records)
        offset += sum(map(len, lines))
    given, body, start = header.split(file, options, dialect, rows)
    width = mode(len(row.cells) for row in body) if body else len(given)
    filled = min(len(given), max([header.extent(given), *(row.extent for row in body)]))
    names = options.names or tuple(
        name or f"column{i}" for i, name in enumerate(given[:filled] if any(given) else given)
    )
    if not filled <= len(names) <= len(given):
        raise InvalidValueError(
            f"names has {len(names)} items, but {file.name} has {filled} columns."
        )
    check_unique(file, names, "Set names, or header=False, or skiprows.")
    return CsvLayout(dialect, names, max(width, len(names)), start)


def open_quote(file: File, options: CsvOptions, offset: int) -> InvalidValueError:
    return InvalidValueError(
        f"{file.name} has a quote that is never closed, or a row of over "
        f"{text.LONGEST_RECORD >> 20} MiB, in {text.line_at(file, options, offset)}. "
        "The file may be truncated. If quotes are plain text in it, set quotechar=''."
    )


def _lines(file: File, options: CsvOptions) -> tuple[int, Iterator[bytes]]:
    """The offset of the lines after a byte-order mark and `skiprows`, and those lines."""
    parts = text.stretches(file, options, 0, _SAMPLE_BYTES, partial(open_quote, file, options))
    if b"\0" in (first := next(parts, b""))[:4]:
        raise text.not_decodable(file, options, "it starts with a zero byte")
    offset = len(codecs.BOM_UTF8) if first.startswith(codecs.BOM_UTF8) else 0
    if options.header is not False and _MARKUP.match(first, offset):
        raise InvalidValueError(
            f"{file.name} is HTML or XML, and not CSV. A download may have saved an error page. "
            "If its first line is data, set header=False."
        )
    more = (line for part in chain([first[offset:]], parts) for line in part.splitlines(True))
    return offset + sum(map(len, islice(more, options.skiprows or 0))), more


def _sample(options: CsvOptions, offset: int, more: Iterator[bytes]) -> tuple[int, list[bytes]]:
    """The offset of the next lines that may hold the table's top, and those lines."""
    lines: list[bytes] = []
    size = n_plain = 0
    for line in more:
        # Of any number of comments, only the last can be the header.
        is_comment = not n_plain and line[:2] == b"# " and header.may_have_titles(options)
        if is_comment and all(each[:2] == b"# " or each.isspace() for each in lines):
            offset, size, lines = offset + size, 0, []
        lines.append(line)
        size += len(line)
        n_plain += bool(n_plain or len(lines) > _MOST_NOTES or not _is_note(line))
        if n_plain >= _SAMPLE_LINES or (n_plain > _FEWEST_ROWS + 1 and size > _SAMPLE_BYTES):
            break
    return offset, lines


def _is_note(line: bytes) -> bool:
    return line.lstrip()[:1] in (b"", b"#")


def _dialect(lines: Sequence[bytes], options: CsvOptions) -> Dialect:
    """The separator that divides the longest run of lines, and then the most of them alike."""
    lines = [line for line in lines if line.strip()]
    sample, quote = b"".join(lines), options.quotechar
    # R's write.table puts spaces between quoted names, and NumPy's savetxt between numbers.
    first = lines[0].strip().decode() if lines else ""
    spaced = (quote and re.fullmatch(r'"[^"]*"( "[^"]*")+', first)) or (
        re.fullmatch(r"((-?\d+(\.\d+)?(e[+-]\d+)?|nan|-?inf)( |$))+", first)
        and kind_of(first, options) == "text"
    )
    seps = options.sep or [*(" " if spaced else ""), *_SEPARATORS]
    rivals = [_quoting(sample, sep, options) for sep in seps if sep.encode() in sample]
    best, chosen = (0, 0), _quoting(sample, options.sep or ",", options)
    for rival in () if options.sep else rivals:
        widths = [width for n_lines, width in rival.records(lines) for _ in range(n_lines)]
        late = widths[len(widths) // 2 :]
        if widths[0] > 1 or 2 * late.count(1) <= len(late):
            runs = [list(run) for is_cut, run in groupby(widths, lambda w: w > 1) if is_cut]
            run = max(runs, key=len)
            if (score := (len(run), max(Counter(run).values()))) > best:
                best, chosen = score, rival
    if not options.sep and chosen.sep == "," and best[0] and b"," not in lines[0]:
        # One column of decimal commas.
        return replace(chosen, sep=";") if all(map(_ONE_NUMBER.fullmatch, lines[1:])) else chosen
    return chosen


def _quoting(sample: bytes, sep: str, options: CsvOptions) -> Dialect:
    quote, escape = options.quotechar, options.escapechar
    padding = rf"[{re.escape(sep)}\r\n] +{re.escape(quote)}".encode()
    padded = bool(quote and sep != " " and re.search(padding, sample))
    plain = Dialect(sep, quote, escape if escape and quote and escape != quote else "", padded)
    if not quote or escape or f"\\{quote}".encode() not in sample:
        return plain

    def faults(dialect: Dialect) -> tuple[bool, int]:
        return dialect.misquoted(sample) is not None, -dialect.rows(sample, Shape(1)).size

    return min(plain, replace(plain, escape="\\"), key=faults)


def _rows(
    file: File,
    options: CsvOptions,
    dialect: Dialect,
    offset: int,
    lines: Sequence[bytes],
    records: Sequence[tuple[int, int]],
) -> list[header.Row]:
    """The first rows that are not blank, however many cells each has."""
    source = iter(lines)
    texts = [b"".join(islice(source, n_lines)) for n_lines, _ in records]
    starts = list(accumulate(map(len, texts), initial=offset))
    widths = [width for _, width in records]
    if (most := max(widths, default=1)) > MOST_COLUMNS:
        raise InvalidValueError(
            f"{file.name} has {most:,} cells, and the limit is {MOST_COLUMNS:,}, in "
            f"{text.line_at(file, options, starts[widths.index(most)])}. "
            "If its line ends are sound, store it as Parquet or h5ad."
        )
    filled = b"".join(
        each.rstrip(b"\r\n") + dialect.sep.encode() * (most + 1 - width) + b"\n"
        for each, width in zip(texts, widths, strict=True)
    )
    table = dialect.rows(filled, Shape(most + 1)).cells
    if len(table) < len(texts) <= _FEWEST_ROWS:
        raise open_quote(file, options, starts[-2])
    rows, after_blank = [], False
    for i, row in enumerate(zip(*table.to_pydict().values(), strict=True)):
        cells = [(cell or "").strip() for cell in row[: widths[i]]]
        if is_row := any(cells) or (len(cells) == 1 and bool(texts[i].strip())):
            rows.append(header.Row(starts[i], texts[i], cells, after_blank))
        after_blank = not is_row
    return rows
