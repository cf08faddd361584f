"""One column of a summary."""

from collections.abc import Iterator
from typing import NamedTuple

from dask_strata.columns.ragged import Floats
from dask_strata.columns.types import Keys
from dask_strata.sketches.table import TableSummary


class Column(NamedTuple):
    """The entries of one column of a summary."""

    keys: Keys
    below: Floats
    upto: Floats
    weighted: bool


def columns_of(summary: TableSummary) -> Iterator[Column]:
    entries = summary.entries.rescaled()
    return (Column(keys, below, upto, summary.weighted) for keys, below, upto in entries)
