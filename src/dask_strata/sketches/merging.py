"""Merging summaries, within a budget of error that grows with the logarithm of their number.

Merging adds gaps, so their share of the weight stays. Pruning widens them only up to the share that
the schedule allows, which rises with every merge and never reaches `eps`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pandas as pd

from dask_strata.columns import types, values
from dask_strata.columns.ragged import Ints, Ragged
from dask_strata.columns.types import Types
from dask_strata.errors import InvalidTypeError, InvalidValueError
from dask_strata.partition import name_index
from dask_strata.sketches.cpu.backend import merge, prune
from dask_strata.sketches.kernels import Precision
from dask_strata.sketches.summary import ENTRY_DTYPES, ULP, Summary

MIN_EPS, MAX_EPS = 1e-6, 1.0
#: The schedule stops rising here, at 0.91 `eps`. The rest is kept for rounding.
_MOST_LEVELS = 56


def precision(eps: float, leaves: int) -> Precision:
    levels = min(math.log2(max(leaves, 1)), _MOST_LEVELS)
    exact = int(1 / eps + 1e-9)
    return Precision(2 * eps * (1 / 4 + 3 / 4 * levels / 64), exact, 24 * exact)


def combine(summaries: Sequence[Summary]) -> Summary:
    """One summary of all their rows. Columns unite by name, and their types widen."""
    if len(summaries) == 1:
        return summaries[0]
    if len({each.nonzero for each in summaries if each.leaves or each.nonzero}) > 1:
        raise InvalidValueError("A sketch made with nonzero=True merges only with its like.")
    aligned = align(summaries)
    with np.errstate(over="ignore"):
        check_totals(aligned[0].names, sum(each.total for each in aligned))
    runs = [each.entries for each in aligned]
    while len(runs) > 1:
        runs = [reduce(merge, runs[i : i + 2]) for i in range(0, len(runs), 2)]
    eps, leaves = max(each.eps for each in aligned), sum(each.leaves for each in aligned)
    weighted = any(each.weighted for each in aligned)
    return replace(
        aligned[0],
        entries=prune(runs[0], precision(eps, leaves)),
        count=np.sum([each.count for each in aligned], axis=0),
        missing=np.sum([each.missing for each in aligned], axis=0),
        n_rows=sum(each.n_rows for each in aligned),
        eps=eps,
        nonzero=any(each.nonzero for each in aligned),
        leaves=leaves,
        weighted=weighted,
        rounding=max(each.rounding for each in aligned) + weighted * 2 * len(aligned) * ULP,
    )


def check_totals(names: pd.Index, totals: object) -> None:
    for name in names[~np.isfinite(np.asarray(totals))]:
        raise InvalidValueError(f"The weights of column {name!r} overflow. Scale them down.")


def align(summaries: Sequence[Summary]) -> list[Summary]:
    """The summaries with the same columns, of the same types. Rows without a column miss it."""
    names = summaries[0].names
    if not all(each.names is names or each.names.equals(names) for each in summaries):
        names = name_index(dict.fromkeys(name for each in summaries for name in each.names))
        summaries = [_spread(each, names) for each in summaries]
    common = reduce(partial(_common_types, names), map(_types_of_values, summaries))
    for each in summaries:
        common = np.where(common == types.NULL, each.types, common)
    return [retyped(each, common) for each in summaries]


def _types_of_values(summary: Summary) -> Types:
    """A column without values, such as one of NaN alone, takes whatever type the others have."""
    return np.where(summary.has_values | (summary.types == types.OTHER), summary.types, types.NULL)


def _spread(summary: Summary, names: pd.Index) -> Summary:
    positions: Ints = names.get_indexer(summary.names)
    types_ = np.full(len(names), types.NULL, object)
    count, missing = np.zeros(len(names), np.int64), np.full(len(names), summary.n_rows, np.int64)
    types_[positions], count[positions] = summary.types, summary.count
    missing[positions] = summary.missing
    entries = Ragged.gather(len(names), [(positions, summary.entries)], ENTRY_DTYPES)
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


def retyped(summary: Summary, wide: Types) -> Summary:
    """The summary with wider types. A value that would change is an error."""
    if np.array_equal(summary.types, wide):
        return summary
    entries = summary.entries
    keys = entries.arrays[0].copy()
    for source, target, columns in types.by_type(summary.types, wide):
        places = entries.places(columns)
        if source == target or target == types.OTHER or not len(places):
            continue
        for place in places[types.changed_by(keys[places], source, target)][:1]:
            name = summary.names[np.searchsorted(entries.offsets, place, "right") - 1]
            raise InvalidTypeError(
                f"Column {name!r} is {source} in some rows, and would have to become {target}, "
                f"which cannot hold {values.decode(keys[place : place + 1], source)[0]}."
            )
        keys[places] = types.rekey(keys[places], source, target)
    return replace(
        summary, types=wide, entries=Ragged(entries.offsets, (keys, *entries.arrays[1:]))
    )


def carried(levels: Sequence[Summary], summary: Summary) -> list[Summary]:
    """`levels` with one more summary. Like a binary counter, levels of equal span merge."""
    levels = list(levels)
    while levels and levels[-1].leaves.bit_length() <= summary.leaves.bit_length():
        summary = combine([levels.pop(), summary])
    return [*levels, summary]
