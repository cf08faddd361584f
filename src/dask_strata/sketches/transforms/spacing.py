"""Evenly spaced ranks in one column, over what is left once its heavy values are set aside."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dask_strata.columns.ragged import Flags, Floats, Ints
from dask_strata.columns.types import Keys
from dask_strata.sketches.summary import borders
from dask_strata.sketches.table import TableSummary


def tie(total: float, *, weighted: bool) -> float:
    """Weights closer than this count as equal: their last digits depend on the partitioning."""
    return float(total * 1e-9) if weighted else 0.0


class Column(NamedTuple):
    """The entries of one column of a summary."""

    keys: Keys
    below: Floats
    upto: Floats
    weighted: bool

    @property
    def on(self) -> Floats:
        """The weight known to sit on each entry."""
        return np.maximum(self.upto - self.below, 0.0)

    @property
    def tie(self) -> float:
        return tie(self.upto[-1], weighted=self.weighted)

    def at(self, ranks: Floats) -> Ints:
        """The entry that answers each rank."""
        found = np.searchsorted(borders(self.below, self.upto), ranks - self.tie)
        return np.minimum(found, len(self.keys) - 1)


def columns_of(summary: TableSummary) -> Iterator[Column]:
    entries = summary.entries.rescaled()
    return (Column(keys, below, upto, summary.weighted) for keys, below, upto in entries)


def heavy_entries(column: Column, parts: int) -> Flags:
    """The values that would each fill a part, once the heavier ones have had theirs."""
    on = column.on
    order = np.argsort(-on, kind="stable")[: parts - 1]
    weights = on[order]
    rest = column.upto[-1] - (np.cumsum(weights) - weights)
    fills = (weights + column.tie) * (parts - np.arange(len(order))) >= rest
    heavy = np.zeros(len(on), bool)
    heavy[order[np.logical_and.accumulate(fills & (weights > 0))]] = True
    return heavy


def light_ranks(column: Column, heavy: Flags, parts: int) -> Floats:
    """The ranks that cut the weight of the other values into the parts that are left."""
    passed = np.append(0.0, np.cumsum(column.on[heavy]))
    left = parts - int(heavy.sum())
    light = np.arange(1, left) * (column.upto[-1] - passed[-1]) / left
    return np.asarray(light + passed[np.searchsorted(column.below[heavy] - passed[:-1], light)])


def spaced_entries(column: Column, parts: int) -> Ints:
    """Both ends, the heavy values, and entries that divide the rest evenly."""
    if len(column.keys) <= parts + 1:
        return np.arange(len(column.keys))
    heavy = heavy_entries(column, parts)
    inner = column.at(light_ranks(column, heavy, parts))
    return np.unique(np.concatenate([[0, len(heavy) - 1], np.flatnonzero(heavy), inner]))
