"""A CSV file's rows, in order, from stretches of its lines that are tokenised side by side.

A row with too few or too many cells is an error. Only rows without any value are passed over.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dask_strata.columns.widening import TEXT
from dask_strata.errors import InvalidValueError
from dask_strata.sources import text
from dask_strata.sources.csv.layout import CsvLayout, open_quote
from dask_strata.sources.csv.options import CsvOptions
from dask_strata.sources.csv.tokeniser import Shape
from dask_strata.sources.files import File

_TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)


class Block(NamedTuple):
    #: Whole records.
    data: bytes
    #: A column for each name, and after those any that must be empty.
    cells: pa.Table
    #: Whether it is one column, with empty lines.
    has_gaps: bool


def tokenised(
    options: CsvOptions, layout: CsvLayout, data: bytes, only: Sequence[int] = ()
) -> Block:
    """The whole records at the start of `data`, less blank rows unless `only` picks columns."""
    # A quoted empty cell is a row of a single column, and a value of one that is read verbatim.
    quoted_nulls = layout.width > 1 and TEXT not in (options.dtype or {}).values()
    shape = Shape(layout.width, len(layout.names), quoted_nulls, only)
    cells, size, ragged = layout.dialect.rows(data, shape)
    if ragged:
        cells = cells.append_column("ragged", ragged)
    has_gaps, blank = layout.width == 1 and cells[0].null_count > 0, None
    keeps_blanks = only or (options.skip_blank_lines is False and layout.width == 1)
    for column in () if keeps_blanks else cells.columns:
        empty = pc.fill_null(pc.utf8_is_space(column), True)
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            return Block(data[:size], cells, has_gaps)
    return Block(data[:size], cells if blank is None else cells.filter(pc.invert(blank)), has_gaps)


def blocks(
    file: File, options: CsvOptions, layout: CsvLayout, size: int, pool: Executor, n_ahead: int
) -> Iterator[Block]:
    """The rows above the footer, about `size` bytes at a time."""
    n_footer, start = options.skipfooter or 0, layout.start
    held: deque[Block] = deque()
    for block in _whole(file, options, layout, size, pool, n_ahead):
        held.append(block)
        while sum(len(each.cells) for each in held) - len(held[0].cells) > n_footer:
            yield _checked(file, options, layout, start, held[0])
            start += len(held.popleft().data)
    if held:
        cells = held[0].cells.slice(0, max(sum(len(each.cells) for each in held) - n_footer, 0))
        yield _checked(file, options, layout, start, held[0]._replace(cells=cells))
        if options.skipfooter is None and len(cells) and len(layout.names) > 1:
            _refuse_total(file, cells)


def _whole(
    file: File, options: CsvOptions, layout: CsvLayout, size: int, pool: Executor, n_ahead: int
) -> Iterator[Block]:
    """Each stretch is taken to start with a record. If a quote is open there, it is done again."""

    def attempt(data: bytes) -> tuple[Block, int | None]:
        return tokenised(options, layout, data), layout.dialect.misquoted(data)

    stretches = text.stretches(
        file, options, layout.start, size, partial(open_quote, file, options)
    )
    tried = ((data, pool.submit(attempt, data)) for data in stretches)
    coming = deque(islice(tried, n_ahead))
    start, rest, n_open = layout.start, bytearray(), 0
    while coming:
        data, future = coming.popleft()
        coming.extend(islice(tried, 1))
        if rest:
            future.cancel()
            rest += data
            # Doubling keeps the search for the end of a long record linear.
            if coming and len(rest) < min(2 * n_open, text.LONGEST_RECORD):
                continue
        block, fault = attempt(data := bytes(rest)) if rest else future.result()
        if fault is not None:
            raise InvalidValueError(
                f"{file.name} has a quote that is never closed at the end of a cell, in "
                f"{text.line_at(file, options, start + fault)}. If quotes are plain text in it, "
                "set quotechar=''. Otherwise mend the row, or set sep or escapechar."
            )
        if block.data:
            yield block
        start, rest = start + len(block.data), bytearray(data[len(block.data) :])
        if (n_open := len(rest)) > (text.LONGEST_RECORD if coming else 0):
            raise open_quote(file, options, start)


def _checked(file: File, options: CsvOptions, layout: CsvLayout, start: int, block: Block) -> Block:
    n_names, sep = len(layout.names), layout.dialect.sep
    for column in reversed(block.cells.columns[n_names:]):
        if (at := pc.index(pc.not_equal(pc.utf8_trim_whitespace(column), ""), True).as_py()) >= 0:
            cells = [each[at].as_py() or "" for each in block.cells.columns]
            row = "".join(cells[layout.width :]) or sep.join(cells[: layout.width])
            found = re.search(rb"(?<![^\r\n])%s(?![^\r\n])" % re.escape(row.encode()), block.data)
            place = text.line_at(file, options, start + found.start()) if found else repr(row[:80])
            raise InvalidValueError(
                f"{file.name} has a row that does not have {n_names} cells with sep={sep!r}: "
                f"{place}. Mend the row, or set sep, skiprows, skipfooter, quotechar or escapechar."
            )
    return block


def _refuse_total(file: File, cells: pa.Table) -> None:
    for column in cells.columns:
        if (label := column[-1].as_py()) is not None:
            if _TOTAL.fullmatch(label) and pc.index(column, label).as_py() == len(column) - 1:
                raise InvalidValueError(
                    f"The last row of {file.name} starts with {label!r}. Set skipfooter=1 if it "
                    "sums the others, or skipfooter=0 if it is data."
                )
            return
