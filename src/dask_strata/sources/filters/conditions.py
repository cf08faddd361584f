"""A filter as users write it, checked, and as a test of rows.

A missing value meets no condition but `is None`. NaN and NaT are missing, and so is every value of
a column that a file lacks.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_strata.columns import widening
from dask_strata.columns.ragged import Flags
from dask_strata.errors import InvalidTypeError, InvalidValueError, listing
from dask_strata.partition import Schema, name_index
from dask_strata.sources.filters import literals

OPERATORS = ("==", "!=", "<", "<=", ">", ">=", "in", "not in", "is", "is not")
_FORM = "filters must be a list of (column, operator, value), or a list of such lists"


@dataclass(frozen=True, eq=False)
class Condition:
    name: Hashable
    #: `==` and `!=` stand as `in` and `not in`.
    operator: str
    values: tuple[Any, ...]

    @classmethod
    def of(cls, given: Any) -> Self:
        if not _is_condition(given):
            raise InvalidValueError(f"{_FORM}, but it holds {given!r:.200}.")
        name, operator, value = given
        operator = "==" if operator == "=" else operator
        if operator not in OPERATORS:
            raise InvalidValueError(
                f"The filter on {name!r} has the operator {operator!r}. "
                f"Use one of {listing(OPERATORS, 10)}."
            )
        takes_list = operator in ("in", "not in")
        if takes_list != pd.api.types.is_list_like(value):
            needed = "a list of values" if takes_list else "one value"
            raise InvalidValueError(f"{operator!r} in the filter on {name!r} takes {needed}.")
        values = tuple(value) if takes_list else (value,)
        if not all(map(pd.api.types.is_scalar, values)):
            raise InvalidValueError(f"The filter on {name!r} takes numbers, text, dates or times.")
        if any(pd.isna(each) != (operator in ("is", "is not")) for each in values):
            raise InvalidValueError(
                f"The filter on {name!r} cannot use {operator!r} with {value!r:.200}. A missing "
                "value is tested by 'is' or 'is not' with None, and those test nothing else."
            )
        if operator in ("is", "is not"):
            return cls(name, operator, ())
        return cls(name, {"==": "in", "!=": "not in"}.get(operator, operator), values)

    def neighbours(self, kind: pa.DataType) -> tuple[pa.Array, pa.Array]:
        """For each value, the nearest that `kind` has at or below it, and at or above it."""
        try:
            return literals.neighbours(self, kind)
        except (TypeError, ValueError, ArithmeticError) as error:
            raise InvalidTypeError(
                f"The filter on {self.name!r} does not suit that column, which is "
                f"{widening.describe(kind)}: {error}"
            ) from None

    def members(self, kind: pa.DataType) -> pa.Array:
        """Those of the values that `kind` has."""
        below, above = self.neighbours(kind)
        return below.filter(pc.equal(below, above))

    def matches(self, column: pa.ChunkedArray | pa.Array) -> Flags:
        if getattr(column.type, "ordered", False) and self.operator[0] in "<>":
            raise InvalidTypeError(
                f"Column {self.name!r} has ordered categories, but a filter compares their values. "
                "List the categories to keep with 'in'."
            )
        values = literals.comparable(column)
        present = literals.present(values)
        if self.operator in ("is", "is not") or not present.any():
            return ~present if self.operator == "is" else present
        if self.operator in ("in", "not in"):
            found = _flags(_among(values, self.members(values.type)))
            return present & (found if self.operator == "in" else ~found)
        below, above = self.neighbours(values.type)
        # x < 2.5 is x < 3, and x <= 2.5 is x <= 2. Past the type's ends, all match or none do.
        compare, [bound], beyond = {
            "<": (pc.less, above, True),
            "<=": (pc.less_equal, below, False),
            ">": (pc.greater, below, True),
            ">=": (pc.greater_equal, above, False),
        }[self.operator]
        return present & (_flags(compare(values, bound)) if bound.is_valid else beyond)


@dataclass(frozen=True, eq=False)
class Filter:
    """Keeps a row that meets all the conditions of any alternative."""

    alternatives: tuple[tuple[Condition, ...], ...]
    #: Whether a column that the data lacks altogether is a mistake. Of some files, it need not be.
    strict: bool = True

    @classmethod
    def of(cls, given: Any) -> "Filter | None":
        """From the `filters` argument. None and an empty list keep every row."""
        if given is None or isinstance(given, Filter):
            return given
        if not isinstance(given, list | tuple) or _is_condition(given):
            raise InvalidValueError(f"{_FORM}, such as [('month', '>=', 7)], not {given!r:.200}.")
        groups = [given] if any(map(_is_condition, given)) else given
        if not all(isinstance(group, list | tuple) and group for group in groups):
            raise InvalidValueError(f"{_FORM}, not {given!r:.200}.")
        return cls(tuple(tuple(map(Condition.of, group)) for group in groups)) if groups else None

    @property
    def names(self) -> pd.Index:
        return name_index(dict.fromkeys(one.name for group in self.alternatives for one in group))

    def combine(self, test: Callable[[Condition], Flags]) -> Flags:
        """What `test` says of each condition, joined by this filter's ands and ors."""
        each = (reduce(np.logical_and, map(test, group)) for group in self.alternatives)
        return np.asarray(reduce(np.logical_or, each))

    def check(self, schema: Schema, blank: Collection[Hashable] = ()) -> None:
        """Refuse unknown columns and unsuitable values. Columns that are `blank` suit any value."""
        if self.strict:
            schema.positions(self.names)
        for condition in (one for group in self.alternatives for one in group):
            [position] = schema.find([condition.name])
            if position >= 0 and condition.values and condition.name not in blank:
                kind = literals.declared(schema.dtypes[position])
                if kind != pa.null():
                    condition.neighbours(kind)


def _is_condition(item: Any) -> bool:
    is_triple = isinstance(item, list | tuple) and len(item) == 3
    return is_triple and isinstance(item[0], Hashable) and isinstance(item[1], str)


def _among(values: pa.ChunkedArray, members: pa.Array) -> pa.ChunkedArray:
    if len(members) == 1:
        return pc.equal(values, members[0])
    if pa.types.is_floating(values.type):
        # A set tells -0.0 from 0.0, and adding zero makes them one.
        values, members = (pc.add(each, pa.scalar(0, values.type)) for each in (values, members))
    return pc.is_in(values, members)


def _flags(result: pa.ChunkedArray) -> Flags:
    return np.asarray(result.fill_null(False))
