"""Columns of equal-length lists of numbers: read, measured, and encoded as int16.

Each element is standardised, so its unit does not matter. A missing element counts as the mean, and
one more code says what share of the vector is missing. A column is only ever widened to float64 a
few rows at a time.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import length_hint
from statistics import mode
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dask_strata.columns import types
from dask_strata.columns.ragged import Floats, Ints
from dask_strata.device import on_gpu
from dask_strata.errors import InvalidTypeError, InvalidValueError, RowError
from dask_strata.learning.data.rows import TOP_VECTOR_CODE, VECTOR_UNIT
from dask_strata.learning.data.vocabulary import LEAST_ROWS, ValueCounts
from dask_strata.partition import Partition

MOST_ELEMENTS = 4096
_VALUES_AT_ONCE = 2**20
#: The squares of larger elements could not be added up.
_LARGEST = 1e140
#: In the moments, an element lies at most so many times the range of most others beyond them.
_FENCE = 10
_FENCE_ROWS = 256
_PRINTED = re.compile(r"\[\s*(?:[-+]?\d[\d.e+-]*[,\s]+){2}[-+]?\d")


def is_vector_dtype(dtype: Any) -> bool:
    """Whether this dtype of pandas or cuDF is one of lists of numbers."""
    if isinstance(dtype, pd.ArrowDtype):
        return _holds_vectors(dtype.pyarrow_dtype)
    return type(dtype).__name__ == "ListDtype" and _holds_vectors(dtype.to_arrow())


def _holds_vectors(kind: pa.DataType) -> bool:
    if not pa.types.is_nested(kind) or not hasattr(kind, "value_type"):
        return False
    element = types.of_arrow(kind.value_type)
    return element == types.NULL or types.widen(element, "float64") == "float64"


def may_hold_vectors(objects: pd.Series) -> bool:
    """Whether the first of these objects that is not missing, if any is, is a list or an array."""
    return all(isinstance(cell, list | np.ndarray) for cell in objects.dropna().iloc[:1])


def _cells(partition: Partition, position: int) -> Any:
    """A column in Arrow if it is a typed one of lists, else as a pandas series, or None."""
    column = partition.column(position)
    if column is None or not is_vector_dtype(column.dtype):
        return column.to_pandas() if on_gpu(column) else column
    return partition.arrow(position)


def usual_lengths(partition: Partition, n_columns: int) -> list[int | None]:
    """For each column, its vectors' commonest length, 0 if it holds other things, or None."""
    found: list[int | None] = []
    for position in range(n_columns):
        cells = _cells(partition, position)
        if isinstance(cells, pd.Series):
            if not may_hold_vectors(cells):
                found.append(0)
                continue
            lengths = np.array([length_hint(cell) for cell in cells.dropna()], np.int64)
        else:
            lengths = np.empty(0, np.int64) if cells is None else _lengths(cells)
        found.append(mode(lengths[lengths > 0].tolist()) if lengths.any() else None)
    return found


def check_length(name: Hashable, length: int) -> None:
    if length > MOST_ELEMENTS:
        raise InvalidValueError(
            f"Column {name!r} holds lists of {length:,} values, and a vector may have at most "
            f"{MOST_ELEMENTS:,}. Shorten them, or split them among several columns."
        )


def check_not_printed(name: Hashable, counts: ValueCounts) -> None:
    """Refuse vectors that have become text, each of which would pass for a rare category."""
    some = counts.values[:20]
    is_printed = all(isinstance(value, str) and _PRINTED.match(value) for value in some)
    if (
        len(some)
        and is_printed
        and counts.rows[counts.rows < LEAST_ROWS].sum() > counts.rows.sum() / 2
    ):
        raise InvalidTypeError(
            f"Column {name!r} holds lists of numbers as text, such as {some[0][:40]!r}. Keep them "
            "as lists, or leave the column out. A CSV file cannot hold lists, and Dask turns them "
            "into text unless its setting dataframe.convert-string is false."
        )


def _lengths(lists: Any) -> Ints:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def _blocks(
    partition: Partition, position: int | None, name: Hashable, length: int
) -> Iterator[tuple[Ints, Floats]]:
    """Some of the rows that have a vector, and those vectors. An empty list is a missing one."""
    if position is None or not length or (cells := _cells(partition, position)) is None:
        return
    step = _VALUES_AT_ONCE // length
    for start in range(0, len(cells), step):
        if isinstance(cells, pd.Series):
            some = cells.iloc[start : start + step]
            arrays = [
                _NO_VALUES if missing else as_floats(cell, name, row)
                for row, (cell, missing) in enumerate(zip(some, some.isna(), strict=True), start)
            ]
            lengths, values = np.array([*map(len, arrays)]), np.concatenate(arrays)
        else:
            some = cells.slice(start, step)
            lengths = _lengths(some)
            values = np.asarray(pc.list_flatten(some).cast(pa.float64(), safe=False))
        for row in np.flatnonzero((lengths != length) & (lengths > 0))[:1].tolist():
            raise RowError(
                f"Column {name!r} holds vectors of {length:,} numbers, but also one of "
                f"{lengths[row]:,}",
                start + row,
            )
        yield start + np.flatnonzero(lengths), values.reshape(-1, length)


_NO_VALUES = np.empty(0)


def as_floats(cell: Any, name: Hashable, row: int) -> Floats:
    try:
        array = np.asarray(cell)
        if array.dtype == object:
            array = np.array([np.nan if x is None or x is pd.NA else x for x in array], float)
        if array.ndim == 1 and array.dtype.kind in "biuf":
            return array.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        pass
    raise RowError(
        f"Column {name!r} must hold flat lists of numbers, but holds {str(cell)[:40]!r} as "
        f"{type(cell).__name__}",
        row,
    )


@dataclass(frozen=True, eq=False)
class Moments:
    """For each element: how many finite values it has, their mean, and their squared deviations."""

    count: Floats
    mean: Floats
    squares: Floats

    @classmethod
    def of(cls, partition: Partition, position: int | None, name: Hashable, length: int) -> Self:
        found = cls(*np.zeros((3, length)))
        for rows, values in _blocks(partition, position, name, length):
            if len(rows):
                found += cls._of_block(values)
        return found

    @classmethod
    def _of_block(cls, values: Floats) -> Self:
        known = np.isfinite(values)
        count = known.sum(0)
        values = np.where(known, values.clip(-_LARGEST, _LARGEST), np.nan)
        # One wild value would otherwise flatten its element in all other rows. NaN sorts last.
        sample = np.sort(values[:: len(values) // _FENCE_ROWS + 1], axis=0)
        last, elements = np.isfinite(sample).sum(0) - 1, np.arange(values.shape[1])
        outer = (last + 31) // 32
        low, high = sample[outer, elements], sample[last - outer, elements]
        fence = np.where(high > low, _FENCE * (high - low), np.inf)
        low, high = np.nan_to_num(low), np.nan_to_num(high)
        values = np.where(known, values.clip(low - fence, high + fence) - low, 0)
        mean = values.sum(0) / np.maximum(count, 1)
        values = np.where(known, values - mean, 0)
        return cls(count.astype(float), low + mean, np.einsum("re,re->e", values, values))

    def __add__(self, other: Self) -> Self:
        count, apart = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + apart * apart * share * self.count
        return type(self)(count, self.mean + share * apart, squares)


@dataclass(frozen=True, eq=False)
class VectorScale:
    """An element's code is its distance from its centre times its gain, rounded and clipped."""

    centres: Floats
    #: 0 for an element that never varied. One from so few rows as to give them away has neither.
    gains: Floats

    @classmethod
    def of(cls, moments: Moments) -> Self:
        spread = np.sqrt(moments.squares / np.maximum(moments.count, 1))
        is_common = moments.count >= LEAST_ROWS
        varies = is_common & (spread > 1e-14 * np.abs(moments.mean))
        gains = np.divide(VECTOR_UNIT, spread, out=np.zeros_like(spread), where=varies)
        return cls(np.where(is_common, moments.mean, 0), gains)

    @property
    def n_codes(self) -> int:
        return len(self.centres) + 1

    def codes(self, values: Floats) -> NDArray[np.int16]:
        """Rows x `n_codes`, from rows x elements."""
        with np.errstate(all="ignore"):
            scaled = ((values - self.centres) * self.gains).clip(-TOP_VECTOR_CODE, TOP_VECTOR_CODE)
        codes = np.empty((len(values), self.n_codes), np.int16)
        codes[:, :-1] = np.rint(np.where(np.isnan(scaled), 0, scaled))
        codes[:, -1] = np.rint(np.isnan(values).sum(1) * self.gap_gain)
        return codes

    @property
    def gap_gain(self) -> float:
        """What each missing element adds to the last code."""
        return _MISSING_VECTOR / max(len(self.centres), 1)


#: The last code of a vector that is wholly missing. It has to be heard among the elements.
_MISSING_VECTOR = 4 * VECTOR_UNIT


def encode(
    partition: Partition,
    positions: Sequence[int | None],
    names: pd.Index,
    scales: Sequence[VectorScale],
) -> NDArray[np.int16]:
    """The codes of all the vectors, side by side."""
    encoded = np.zeros((partition.n_rows, sum(scale.n_codes for scale in scales)), np.int16)
    start = 0
    for position, name, scale in zip(positions, names, scales, strict=True):
        own = encoded[:, start : start + scale.n_codes]
        own[:] = scale.codes(np.full((1, len(scale.centres)), np.nan))
        for rows, values in _blocks(partition, position, name, len(scale.centres)):
            own[rows] = scale.codes(values)
        start += scale.n_codes
    return encoded
