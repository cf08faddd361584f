"""Quicker ways for plainly written CSV. Each gives what the general way would, or declines."""

import codecs
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv


def is_plainly_quoted(data: bytes, size: int, sep: str, quote: str) -> bool:
    """Whether the quotes in the first `size` bytes all enclose whole cells, or are doubled."""
    if not quote or data.find(quote.encode(), 0, size) < 0:
        return True
    if len((sep + quote).encode()) != 2:
        return False
    text, is_edge = np.frombuffer(data, np.uint8, size), np.zeros(256, bool)
    is_edge[list(f"{sep}{quote}\r\n".encode())] = True
    quotes = np.flatnonzero(text == ord(quote))
    before, after = (
        text.take(quotes[::2] - 1, mode="clip"),
        text.take(quotes[1::2] + 1, mode="clip"),
    )
    return len(quotes) % 2 == 0 and bool(is_edge[before].all() and is_edge[after].all())


def is_plain(data: bytes, sep: str, quote: str) -> bool:
    """Whether Arrow and DuckDB read the same cells from records whose quotes are doubled."""
    # They differ over spaces as separators, byte-order marks and stray quotes.
    if sep not in (",", ";", "\t", "|") or quote not in ('"', "'", ""):
        return False
    if codecs.BOM_UTF8 in data or b"\0" in data:
        return False
    return is_plainly_quoted(data, len(data), sep, quote)


def cells(
    data: bytes,
    sep: str,
    quote: str,
    names: Sequence[str],
    wanted: Sequence[str],
    quoted_nulls: bool,
) -> pa.Table:
    """The `wanted` columns of plain UTF-8 records, as text. Ragged rows raise ArrowInvalid."""
    # At the very end of its text, Arrow takes an empty cell after a quoted one for quoted too.
    data += b"\n" if data.endswith(sep.encode()) else b""
    return pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=sep, quote_char=quote or False, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            include_columns=wanted,
            column_types=dict.fromkeys(wanted, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=quoted_nulls,
        ),
    )


def is_numeric(values: Any) -> bool:
    """Whether every cell that is not null has digits, signs or marks, and nothing else."""
    for chunk in values.chunks:
        text = np.frombuffer(chunk.buffers()[2] or b" ", np.uint8)
        if not ord("+") <= text.min() <= text.max() <= ord("9"):
            return False
    return bool(pc.min(pc.binary_length(values)).as_py())
