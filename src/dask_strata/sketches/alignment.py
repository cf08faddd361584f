"""Giving summaries the same columns, of the same types, so that their keys can be compared."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pandas as pd

from dask_strata.columns import types, values
from dask_strata.columns.ragged import Ints
from dask_strata.columns.types import Types
from dask_strata.errors import InvalidTypeError
from dask_strata.partition import name_index
from dask_strata.sketches.summary import ENTRY_DTYPES, Summary
from dask_strata.sketches.table import TableSummary


def align(summaries: Sequence[TableSummary]) -> list[TableSummary]:
    """The summaries with the same columns, of the same types. Rows without a column miss it."""
    names = summaries[0].names
    if not all(each.names is names or each.names.equals(names) for each in summaries):
        names = name_index(dict.fromkeys(name for each in summaries for name in each.names))
        summaries = [_spread(each, names) for each in summaries]
    common = reduce(partial(_common_types, names), map(_types_of_values, summaries))
    for each in summaries:
        common = np.where(common == types.NULL, each.types, common)
    for each in summaries:
        for column, _ in _unfit(each, common):
            common[column] = types.second_choice(common[column])
    return [retyped(each, common) for each in summaries]


def _types_of_values(summary: TableSummary) -> Types:
    """A column without values, such as one of NaN alone, takes whatever type the others have."""
    return np.where(summary.has_values | (summary.types == types.OTHER), summary.types, types.NULL)


def _spread(summary: TableSummary, names: pd.Index) -> TableSummary:
    positions: Ints = names.get_indexer(summary.names)
    types_ = np.full(len(names), types.NULL, object)
    count, missing = np.zeros(len(names), np.int64), np.full(len(names), summary.n_rows, np.int64)
    types_[positions], count[positions] = summary.types, summary.count
    missing[positions] = summary.missing
    entries = Summary.gather(len(names), [(positions, summary.entries)], ENTRY_DTYPES)
    return replace(
        summary, names=names, types=types_, entries=entries, count=count, missing=missing
    )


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


def _unfit(summary: TableSummary, wide: Types) -> Iterator[tuple[int, object]]:
    """The columns that have a value which their `wide` type cannot hold, each with one such."""
    if np.array_equal(summary.types, wide):
        return
    entries, keys = summary.entries, summary.entries.arrays[0]
    for source, target, columns in types.by_type(summary.types, wide):
        if source != target != types.OTHER and len(places := entries.places(columns)):
            places = places[types.changed_by(keys[places], source, target)]
            owners, first = np.unique(entries.offsets.searchsorted(places, "right") - 1, True)
            yield from zip(owners, values.decode(keys[places[first]], source), strict=True)


def retyped(summary: TableSummary, wide: Types) -> TableSummary:
    """The summary with wider types. A value that would change is an error."""
    if np.array_equal(summary.types, wide):
        return summary
    for column, value in _unfit(summary, wide):
        raise InvalidTypeError(
            f"Column {summary.names[column]!r} is {summary.types[column]} in some rows, and would "
            f"have to become {wide[column]}, which cannot hold {value}."
        )
    entries = summary.entries
    keys = entries.arrays[0].copy()
    for source, target, columns in types.by_type(summary.types, wide):
        places = entries.places(columns)
        if source == target or target == types.OTHER or not len(places):
            continue
        keys[places] = types.rekey(keys[places], source, target)
    return replace(
        summary, types=wide, entries=Summary(entries.offsets, (keys, *entries.arrays[1:]))
    )
