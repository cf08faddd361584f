"""The one rule that types a CSV column: the first spelling that fits all of its values.

Where two spellings fit and disagree (1,234 or 01/02/2024), the rest of the dataset must prove one
of them, or else an option. Nothing is guessed.
"""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from dask_strata.columns.widening import TEXT, ColumnType
from dask_strata.errors import InvalidValueError
from dask_strata.sources.csv.options import CsvOptions
from dask_strata.sources.csv.values import (
    ANY_DATE,
    ANY_NUMBER,
    MARKS,
    TYPE_OF_SPELLING,
    Cells,
    matches,
    parsed,
    present,
)

#: A doubt: the spellings between which it lies, and the option that settles it.
_DOUBTS = {
    "point?": ("point", "comma", "decimal='.' or decimal=','"),
    "point or comma?": ("point", "comma", "decimal='.' or decimal=','"),
    "comma?": ("point", "comma", "decimal=',' or, if commas group thousands, decimal='.'"),
    "order?": ("dayfirst", "monthfirst", "dayfirst=True or dayfirst=False"),
    "year?": ("dayfirst", "yearfirst", "dayfirst or, if the year is first, date_format='%y-%m-%d'"),
}
#: A spelling fits without a trial where one of these does.
_IMPLIED_BY = {
    "digits": {"integer", "unsigned"},
    **{mark: {"digits", "integer"} for mark in MARKS},
    "date": {"iso"},
    "dayfirst": {"iso"},
    "monthfirst": {"iso"},
}
_FIRST_FEW = 16
_WITH_UNIT = rf"-?\p{{Sc}} ?({ANY_NUMBER})|({ANY_NUMBER}) ?[%\p{{Sc}}]"


@dataclass
class Evidence:
    """What the values of one column of one file have shown so far."""

    options: CsvOptions
    forced: pa.DataType | None
    fitting: list[str]
    n_values: int = 0
    nulls: bool = False
    negative: bool = False
    #: A value that two spellings read differently.
    doubtful: str = ""
    #: The value that made text of a column that is mostly numbers or dates.
    stray: str = ""

    @classmethod
    def of(cls, name: str, options: CsvOptions) -> "Evidence":
        forced = options.type_of(name)
        barred = {
            *{".": ["comma"], ",": ["point"], None: []}[options.decimal],
            *{True: ["monthfirst"], False: ["dayfirst", "date"], None: []}[options.dayfirst],
            *([] if options.dayfirst is None else ["yearfirst"]),
            *([] if options.date_format else ["formatted"]),
        }
        fitting = [s for s in TYPE_OF_SPELLING if s not in barred and _may_serve(s, forced)]
        return cls(options, forced, fitting)

    def see(self, cells: Cells) -> None:
        if not self.fitting:
            self.n_values += len(cells)
            return
        values = present(cells, self.options).drop_null()
        self.nulls |= len(values) < len(cells)
        if len(values):
            fitted = self.fitting
            self._narrow(values)
            if not self.fitting:
                self._find_stray(values, fitted)
            self.n_values += len(values)

    def _narrow(self, values: Cells) -> None:
        found: dict[str, Cells | None] = {}
        for spelling in self.fitting:
            if spelling == "unsigned" and "integer" in found:
                self.negative |= pc.min(found["integer"]).as_py() < 0
                found |= {} if self.negative else {spelling: None}
            elif _IMPLIED_BY.get(spelling, set()) & found.keys():
                found[spelling] = None
            else:
                with suppress(ValueError):
                    parsed(values[:_FIRST_FEW], spelling, self.options)
                    found[spelling] = parsed(values, spelling, self.options)
        numbers = [v for v in found.values() if v is not None and not pa.types.is_temporal(v.type)]
        if self.forced is None and any(map(_may_be_huge, numbers)) and _would_round(values):
            found = {spelling: v for spelling, v in found.items() if spelling not in MARKS}
        for pair in (("point", "comma"), ("dayfirst", "monthfirst"), ("dayfirst", "yearfirst")):
            one, other = map(found.get, pair)
            if one is not None and other is not None and not self.doubtful:
                self.doubtful = _first(values, pc.not_equal(one, other))
        self.fitting = list(found)

    def _find_stray(self, values: Cells, fitted: Sequence[str]) -> None:
        typed = matches(values, f"{ANY_NUMBER}|{ANY_DATE}")
        n_like = pc.sum(pc.or_(typed, matches(values, _WITH_UNIT))).as_py()
        if self.forced or 2 * (self.n_values + n_like) > self.n_values + len(values):
            self.stray = (
                _first(values, pc.invert(typed))
                or _would_round(values)
                or self._first_misfit(values, fitted)
            )

    def _first_misfit(self, values: Cells, spellings: Sequence[str]) -> str:
        """The value at which the last spelling fails, such as the 30th of February."""

        def fails(last: int) -> bool:
            for spelling in spellings:
                with suppress(ValueError):
                    parsed(values[: last + 1], spelling, self.options)
                    return False
            return True

        return str(values[bisect_left(range(len(values) - 1), True, key=fails)].as_py())

    def column_type(self, sep: str) -> ColumnType:
        if self.forced == TEXT:
            return ColumnType(TEXT, spelling="verbatim")
        if not self.n_values:
            kind = self.forced or pa.null()
            return ColumnType(kind, self.nulls, empty=self.forced is None, spelling="missing")
        spelling = next(iter(self.fitting), "text")
        kind = self.forced or TYPE_OF_SPELLING.get(spelling, TEXT)
        if spelling == "dayfirst" and "yearfirst" in self.fitting and self.doubtful:
            spelling = "year?"
        elif spelling == "dayfirst" and "monthfirst" in self.fitting:
            spelling = "order?" if self.doubtful else "any order"
        elif spelling == "point" and "comma" in self.fitting:
            # Semicolons separate fields where the comma is the decimal mark.
            doubt = (
                "comma?" if "," in self.doubtful else "point or comma?" if sep == ";" else "point?"
            )
            spelling = doubt if self.doubtful else "any mark"
        return ColumnType(kind, self.nulls, self.negative, spelling=spelling)


def _may_serve(spelling: str, forced: pa.DataType | None) -> bool:
    if forced is None:
        return True
    if forced == TEXT:
        return False
    kind = TYPE_OF_SPELLING[spelling]
    if pa.types.is_timestamp(forced):
        return bool(kind == forced)
    return spelling in MARKS or (spelling == "digits" and pa.types.is_integer(forced))


def _first(values: Cells, where: Cells) -> str:
    at = pc.index(where, True).as_py()
    return "" if at < 0 else str(values[at].as_py())


def _may_be_huge(numbers: Cells) -> bool:
    if pa.types.is_string(numbers.type):
        return True
    return any(abs(bound) >= 2**53 for bound in pc.min_max(numbers).as_py().values())


def _would_round(values: Cells) -> str:
    """An integer among `values` that a float cannot hold, if there is one."""
    long = values.filter(pc.greater(pc.binary_length(values), 15))
    whole = long.filter(matches(long, r"[+-]?\d{16,20}"))
    return next((v for part in whole.chunks for v in part.to_pylist() if int(v) != float(v)), "")


def settled(
    seen: Mapping[ColumnType, str], everywhere: Collection[str], name: str, example: str
) -> dict[ColumnType, ColumnType]:
    """How to read each file's column, now that all the files are known.

    `everywhere` holds the spellings that any column of the dataset proves.
    """
    here = {kind.spelling for kind in seen}
    is_text = any(kind.type == TEXT and not kind.empty for kind in seen)
    changes = {}
    for kind, file in seen.items():
        spelling = kind.spelling
        if (spelling == "missing" and is_text) or (spelling == "integer" and "digits" in here):
            changes[kind] = ColumnType(TEXT, spelling="text")
        elif spelling in _DOUBTS:
            *rivals, option = _DOUBTS[spelling]
            proven = [s for s in rivals if s in here]
            if not proven:
                proven = [s for s in rivals if s in everywhere]
                # Another column's decimal commas are a reason to ask, not to multiply by 1,000.
                if spelling.startswith("point") and "comma" in proven:
                    proven = []
                elif spelling == "point?":
                    proven = ["point"]
            if len(proven) != 1:
                raise InvalidValueError(
                    f"Column {name!r} of {file} is ambiguous: values such as {example!r} can be "
                    f"read in two ways. Set {option}."
                )
            changes[kind] = kind._replace(spelling=proven[0])
    return changes
