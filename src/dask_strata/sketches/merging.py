"""Merging summaries, within a budget of error that grows with the logarithm of their number.

Merging adds gaps, so their share of the weight stays. Pruning widens them only up to the share that
the schedule allows, which rises with every merge and never reaches `eps`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Floats
from dask_strata.errors import InvalidValueError
from dask_strata.sketches.alignment import align
from dask_strata.sketches.backends import kernels_holding
from dask_strata.sketches.kernels import Precision
from dask_strata.sketches.moments import placed_moments
from dask_strata.sketches.summary import ULP, Summary
from dask_strata.sketches.table import TableSummary

MIN_EPS, MAX_EPS = 1e-6, 1.0
#: The schedule stops rising here, at 0.91 `eps`. The rest is kept for rounding.
_MOST_LEVELS = 56


def precision(eps: float, leaves: int) -> Precision:
    levels = min(math.log2(max(leaves, 1)), _MOST_LEVELS)
    exact = int(1 / eps + 1e-9)
    return Precision(2 * eps * (1 / 4 + 3 / 4 * levels / 64), exact, 24 * exact)


def combine(summaries: Sequence[TableSummary]) -> TableSummary:
    """One summary of all their rows. Columns unite by name, and their types widen."""
    if len(summaries) == 1:
        return summaries[0]
    settings, aligned = settings_of(summaries), align(summaries)
    if settings["weighted"]:
        check_totals(aligned[0].names, *(each.total for each in aligned))
    rule = precision(settings["eps"], settings["leaves"])
    columns = np.arange(len(aligned[0].names))
    return replace(
        aligned[0],
        entries=merged([each.entries for each in aligned], rule),
        count=np.sum([each.count for each in aligned], axis=0),
        missing=np.sum([each.missing for each in aligned], axis=0),
        moments=placed_moments([(columns, each.moments) for each in aligned]),
        **settings,
    )


def settings_of(summaries: Sequence[Any]) -> dict[str, Any]:
    """What holds for all segments of the union of some summaries."""
    if len({each.nonzero for each in summaries if each.leaves or each.nonzero}) > 1:
        raise InvalidValueError("A sketch made with nonzero=True merges only with its like.")
    weighted = any(each.weighted for each in summaries)
    return {
        "n_rows": sum(each.n_rows for each in summaries),
        "eps": max(each.eps for each in summaries),
        "nonzero": any(each.nonzero for each in summaries),
        "leaves": sum(each.leaves for each in summaries),
        "weighted": weighted,
        "rounding": max(each.rounding for each in summaries) + weighted * 2 * len(summaries) * ULP,
    }


def merged(summaries: Sequence[Summary], rule: Precision) -> Summary:
    """Summaries of the same segments as one, pruned. A single one is overwritten."""
    return kernels_holding(*summaries).combine(summaries, rule)


def check_totals(names: pd.Index, *totals: Floats) -> None:
    """Refuse segments whose weights overflow when they are added."""
    with np.errstate(over="ignore"):
        overflows = ~np.isfinite(sum(totals))
    if overflows.any():
        name = names[int(overflows.argmax()) * len(names) // len(overflows)]
        raise InvalidValueError(f"The weights of column {name!r} overflow. Scale them down.")


def rounding_of(n_rows: int, eps: float) -> float:
    """Each row's weight is rounded into a sum on either side of a rank, and into the total."""
    rounding = 4 * (n_rows + 1) * ULP
    if rounding > eps / 16:
        raise InvalidValueError(
            f"A weighted partition of {n_rows:,} rows is too long for eps={eps:g}. "
            "Use smaller partitions, or a larger eps."
        )
    return rounding


def carried(levels: Sequence[Any], summary: Any, unite: Callable[[list[Any]], Any]) -> list[Any]:
    """`levels` with one more summary. Like a binary counter, levels of equal span merge."""
    levels = list(levels)
    while levels and levels[-1].leaves.bit_length() <= summary.leaves.bit_length():
        summary = unite([levels.pop(), summary])
    return [*levels, summary]
