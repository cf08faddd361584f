"""Giving summaries the same columns, of the same types, so that their keys can be compared."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol, Self, TypeVar

import numpy as np
import pandas as pd

from dask_strata.columns import types, values
from dask_strata.columns.ragged import Ints, Ragged
from dask_strata.columns.types import Keys, Types
from dask_strata.device import array_module, to_host
from dask_strata.errors import InvalidTypeError
from dask_strata.partition import name_index
from dask_strata.sketches.backends import kernels_holding
from dask_strata.sketches.moments import placed_moments
from dask_strata.sketches.summary import ENTRY_DTYPES, Summary
from dask_strata.sketches.table import TableSummary


class Typed(Protocol):
    """Keys of named columns, each in its column's type."""

    @property
    def names(self) -> pd.Index: ...

    @property
    def types(self) -> Types: ...

    @property
    def by_column(self) -> list[Ragged]:
        """All its keys, in some arrays with a segment for each column."""

    def with_keys(self, types: Types, keys: list[Keys]) -> Self:
        """With other keys in the place of those of `by_column`."""


T = TypeVar("T", bound=Typed)


def align(summaries: Sequence[TableSummary]) -> list[TableSummary]:
    """The summaries with the same columns, of the same types. Rows without a column miss it."""
    names, common, places = united_columns(summaries)
    return [
        _placed(retyped(each, common[own]), names, common, own)
        for each, own in zip(summaries, places, strict=True)
    ]


def united_columns(summaries: Sequence[Typed]) -> tuple[pd.Index, Types, list[Ints]]:
    """The names of all their columns, types that hold them, and the places of each one's own."""
    first = summaries[0]
    names, places = first.names, [np.arange(len(first.names))] * len(summaries)
    if not all(each.names is names or each.names.equals(names) for each in summaries):
        names = name_index(dict.fromkeys(name for each in summaries for name in each.names))
        places = [names.get_indexer(each.names) for each in summaries]
    elif all(np.array_equal(each.types, first.types) for each in summaries):
        return names, first.types, places
    common, declared = (np.full(len(names), types.NULL, object) for _ in range(2))
    for each, own in zip(summaries, places, strict=True):
        common[own] = _common_types(each.names, common[own], _types_of_values(each))
        declared[own] = np.where(declared[own] == types.NULL, each.types, declared[own])
    common = np.where(common == types.NULL, declared, common)
    for each, own in zip(summaries, places, strict=True):
        for column, _ in _unfit(each, common[own]):
            common[own[column]] = types.second_choice(common[own[column]])
    return names, common, places


def _types_of_values(summary: Typed) -> Types:
    """A column without values, such as one of NaN alone, takes whatever type the others have."""
    filled = sum(segments.lengths for segments in summary.by_column) > 0
    return np.where(filled | (summary.types == types.OTHER), summary.types, types.NULL)


def _placed(summary: TableSummary, names: pd.Index, types_: Types, positions: Ints) -> TableSummary:
    if summary.names is names or summary.names.equals(names):
        return summary
    count, missing = np.zeros(len(names), np.int64), np.full(len(names), summary.n_rows, np.int64)
    count[positions], missing[positions] = summary.count, summary.missing
    entries = placed(len(names), [(positions, summary.entries)])
    return replace(
        summary, names=names, types=types_, entries=entries, count=count, missing=missing,
        moments=placed_moments([(positions, summary.moments)]),
    )  # fmt: skip


def placed(n_columns: int, parts: Sequence[tuple[Ints, Summary]]) -> Summary:
    """The entries of different columns, each part's at its positions."""
    if len(parts) == 1 and np.array_equal(parts[0][0], np.arange(n_columns)):
        return parts[0][1]
    if not parts:
        return Summary.empty(n_columns, ENTRY_DTYPES)
    return kernels_holding(*(part for _, part in parts)).gather(n_columns, parts)


def _common_types(names: pd.Index, a: Types, b: Types) -> Types:
    if np.array_equal(a, b):
        return a
    common = a.copy()
    for one, other, positions in types.by_type(a, b):
        wide = types.widen(one, other)
        if wide is None:
            raise InvalidTypeError(
                f"Column {names[positions[0]]!r} is {one} in some rows and {other} in others. "
                "Convert it to one type."
            )
        common[positions] = wide
    return common


def _unfit(summary: Typed, wide: Types) -> Iterator[tuple[int, object]]:
    """The columns that have a value which their `wide` type cannot hold, each with one such."""
    for segments, source, target, places in _changes(summary, summary.by_column, wide):
        keys = to_host(segments.arrays[0][places])
        changed = types.changed_by(keys, source, target)
        owners, first = np.unique(segments.offsets.searchsorted(places[changed], "right") - 1, True)
        yield from zip(owners, values.decode(keys[changed][first], source), strict=True)


def _changes(
    summary: Typed, by_column: list[Ragged], wide: Types
) -> Iterator[tuple[Ragged, str, str, Ints]]:
    """The places of the keys whose type changes."""
    for source, target, columns in types.by_type(summary.types, wide):
        for segments in by_column if source != target != types.OTHER else ():
            if len(places := segments.places(columns)):
                yield segments, source, target, places


def retyped(summary: T, wide: Types) -> T:
    """The summary with wider types. A value that would change is an error."""
    if np.array_equal(summary.types, wide):
        return summary
    for column, value in _unfit(summary, wide):
        raise InvalidTypeError(
            f"Column {summary.names[column]!r} is {summary.types[column]} in some rows, and would "
            f"have to become {wide[column]}, which cannot hold {value}."
        )
    by_column = summary.by_column
    copies = [segments.with_first(to_host(segments.arrays[0]).copy()) for segments in by_column]
    for segments, source, target, places in _changes(summary, copies, wide):
        segments.arrays[0][places] = types.rekey(segments.arrays[0][places], source, target)
    pairs = zip(by_column, copies, strict=True)
    keys = [array_module(old.arrays[0]).asarray(new.arrays[0]) for old, new in pairs]
    return summary.with_keys(wide, keys)
