"""The spellings of numbers, dates and missing values in CSV, and how each is read."""

from collections.abc import Collection
from contextlib import suppress
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from dask_strata.columns.widening import TEXT, ColumnType
from dask_strata.sources.csv import plain
from dask_strata.sources.csv.options import DATE, CsvOptions
from dask_strata.sources.csv.text import query

Cells: TypeAlias = pa.ChunkedArray

#: In the order of preference. "digits" keeps the zeros of postcodes and the digits of long ids.
TYPE_OF_SPELLING = {
    "formatted": DATE,
    "integer": pa.int64(),
    "unsigned": pa.uint64(),
    "digits": TEXT,
    "point": pa.float64(),
    "comma": pa.float64(),
    "iso": DATE,
    "iso_ns": pa.timestamp("ns"),
    "iso_zoned": pa.timestamp("us", "UTC"),
    "iso_zoned_ns": pa.timestamp("ns", "UTC"),
    "date": DATE,
    "dayfirst": DATE,
    "monthfirst": DATE,
    "yearfirst": DATE,
}
_MISSING = [
    "NA", "N/A", "n/a", "na", "NaN", "nan", "NAN", "-nan", "NaT", "NULL", "null", "None", "<NA>",
    r"\N", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!",
]  # fmt: skip
_SPACES = " \t\N{NO-BREAK SPACE}"
_MINUS = "\N{MINUS SIGN}"
_GROUP = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_DIGITS = rf"[+{_MINUS}-]?\d+"
_INTEGER = rf"[+{_MINUS}-]?(0|[1-9]\d*)"
MARKS = {"point": (".", ","), "comma": (",", ".")}
_NUMBER = {
    spelling: rf"[+{_MINUS}-]?((\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?|(?i:inf|infinity)"
    rf"|[1-9](\d{{0,2}}([{other}{_GROUP}]\d{{3}})+|\d?(,\d\d)+,\d{{3}})([{mark}]\d*)?)"
    for spelling, (mark, other) in MARKS.items()
}
ANY_NUMBER = "|".join(_NUMBER.values())
ANY_DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d\d|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d\.\d\d\.\d\d"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d\d(\d\d)?|[A-Za-z]{3,9} \d\d?,? \d{4})([ T]\d\d?:.*)?"
)
_TIMES = ["", " %H:%M:%S", " %H:%M", " %H:%M:%S.%f", "T%H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_PLAIN_DATES = [f"%Y{s}%m{s}%d" for s in "-/."] + [
    form.replace("%b", month)
    for month in ("%b", "%B")
    for form in ("%d %b %y", "%d-%b-%y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y")
]
_DATES = {
    # Dates with dots have their day first wherever they are written.
    "date": ["%d.%m.%y", "%d.%m.%Y", *_PLAIN_DATES],
    "dayfirst": [f"%d{s}%m{s}{y}" for s in "/-." for y in ("%y", "%Y")] + _PLAIN_DATES,
    "monthfirst": [f"%m{s}%d{s}{y}" for s in "/-." for y in ("%y", "%Y")] + _PLAIN_DATES,
    "yearfirst": ["%y-%m-%d"],
}


def present(cells: Cells, options: CsvOptions, *, is_text: bool = False) -> Cells:
    """The cells without their padding, and null where they are missing."""
    if not options.na_values and plain.is_numeric(cells):
        return cells
    values = pc.utf8_trim(cells, _SPACES)
    return nulled(values, ["", *options.na_values, *([] if is_text else _MISSING)])


def nulled(cells: Cells, tokens: Collection[str | float]) -> Cells:
    missing = pc.is_in(cells, pa.array(tokens, cells.type))
    return pc.if_else(missing, None, cells) if pc.any(missing).as_py() else cells


def matches(values: Cells, pattern: str) -> Cells:
    return pc.match_substring_regex(values, f"^({pattern})$")


def parsed(values: Cells, spelling: str, options: CsvOptions) -> Cells:
    """`present` values, read in one spelling. Raises ValueError if any does not fit."""
    kind = TYPE_OF_SPELLING[spelling]
    if spelling == "integer" and plain.is_numeric(values):
        with suppress(pa.ArrowInvalid):
            numbers = values.cast(kind)
            # Of such cells, Arrow reads only leading zeros that the pattern refuses.
            padded = pc.or_(pc.starts_with(values, "0"), pc.starts_with(values, "-0"))
            _require(values.filter(padded), _INTEGER)
            return numbers
    if spelling in ("integer", "unsigned", "digits"):
        _require(values, _DIGITS if spelling == "digits" else _INTEGER)
        return values if spelling == "digits" else as_number(values, kind)
    if spelling in MARKS:
        if spelling == "point":
            with suppress(pa.ArrowInvalid):
                return values.cast(kind)
        _require(values, _NUMBER[spelling])
        mark, other = MARKS[spelling]
        ungrouped = pc.replace_substring_regex(values, f"[{other}{_GROUP}]", "")
        return as_number(pc.replace_substring(ungrouped, mark, "."), kind)
    if spelling.startswith("iso"):
        return values.cast(kind)
    if spelling == "formatted":
        return _dates(values, [options.date_format or ""])
    _require(values, ANY_DATE)
    return _dates(values, [date + time for time in _TIMES for date in _DATES[spelling]])


def as_number(values: Cells, kind: pa.DataType) -> Cells:
    with suppress(pa.ArrowInvalid):
        return values.cast(kind)
    return pc.utf8_ltrim(pc.replace_substring(values, _MINUS, "-"), "+").cast(kind)


def _require(values: Cells, pattern: str) -> None:
    if not pc.all(matches(values, pattern), min_count=0).as_py():
        raise ValueError("A value is spelled in another way.")


def _dates(values: Cells, formats: list[str]) -> Cells:
    distinct = pc.unique(values).drop_null()
    # %Y takes the 13 of 13/02/03 for a year, which is never what was meant.
    sql = (
        "SELECT CASE WHEN year(d) >= 100 THEN d::TIMESTAMP END "
        "FROM (SELECT try_strptime(v, $formats) AS d FROM cells)"
    )
    dates = query(sql, {"formats": formats}, pa.table({"v": distinct})).column(0)
    if dates.null_count:
        raise ValueError("A value is no date.")
    return dates.take(pc.index_in(values, distinct))


def read(cells: Cells, kind: ColumnType, options: CsvOptions) -> Cells:
    """The values of a column whose spelling is settled."""
    if kind.spelling == "verbatim":
        return nulled(cells, options.na_values).cast(TEXT)
    values = present(cells, options, is_text=kind.spelling == "text")
    if kind.type == TEXT:
        return values.cast(TEXT)
    if values.null_count == len(values):
        return pa.chunked_array([pa.nulls(len(values), kind.type)])
    if kind.spelling in ("integer", "unsigned", "digits"):
        return as_number(values, kind.type)
    spelling = {"any mark": "point", "any order": "dayfirst"}.get(kind.spelling, kind.spelling)
    values = parsed(values, spelling, options)
    if spelling in MARKS and (numbers := options.missing_numbers):
        # As in pandas, -999 also stands for -999.00.
        values = nulled(values, numbers)
    return values.cast(kind.type)
