"""One column of a summary, and which of its weights count as equal."""

from collections.abc import Iterator
from typing import NamedTuple

from dask_strata.columns.ragged import Floats
from dask_strata.columns.types import Keys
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
    def tie(self) -> float:
        return tie(self.upto[-1], weighted=self.weighted)


def columns_of(summary: TableSummary) -> Iterator[Column]:
    entries = summary.entries.rescaled()
    return (Column(keys, below, upto, summary.weighted) for keys, below, upto in entries)
