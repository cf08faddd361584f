"""The summary of one partition, on the device that its task has."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.columns.blocks import Block, block_at, unordered_blocks
from dask_strata.columns.ragged import Flags, Floats, Ints, offsets_of
from dask_strata.columns.types import Types
from dask_strata.device import array_module, to_host
from dask_strata.errors import InvalidTypeError, InvalidValueError
from dask_strata.partition import Partition
from dask_strata.sketches.alignment import placed
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.kernels import Kernels
from dask_strata.sketches.merging import check_totals, precision, rounding_of
from dask_strata.sketches.moments import Moments
from dask_strata.sketches.summary import Summary
from dask_strata.sketches.table import TableSummary


def read_weights(partition: Partition, position: int, name: Hashable) -> Any:
    """A column as float64 weights, on the host or the GPU. Any that is not usable is an error."""
    block = block_at(partition, position)
    if types.widen(block.type, "float64") != "float64":
        dtype = partition.column(position).dtype
        raise InvalidTypeError(f"The weights in column {name!r} must be numbers, not {dtype}.")
    xp = array_module(block.values)
    weights = block.values if block.type == types.NULL else block.converted("float64").values
    weights = weights.astype(xp.float64, copy=False)
    if block.nulls is not None:
        weights = xp.where(block.nulls, xp.nan, weights)
    lowest, highest = to_host(xp.stack([weights.min(), weights.max()])) if len(weights) else (0, 0)
    if not 0 <= lowest <= highest < np.inf:
        bad = float(weights[~((weights >= 0) & (weights < np.inf))][0])
        raise InvalidValueError(
            f"The weights in column {name!r} must be finite and not negative, but one is "
            f"{'missing' if np.isnan(bad) else bad}."
        )
    return weights


def summarise(
    partition: Partition,
    names: pd.Index,
    declared: Types,
    eps: float,
    *,
    weights: Any = None,
    nonzero: bool = False,
    wanted: Flags | None = None,
    moments: bool = True,
) -> TableSummary:
    """Summarise the first columns of the partition's schema, which have these names and types.

    Columns that are not `wanted` come out as missing. A column that turns out to hold another type
    than the declared one keeps its own. The entries stay on the partition's device.
    """
    kernels, rule = kernels_for(partition.device), precision(eps, 1)
    weights = None if weights is None else kernels.put(weights)
    found, parts, measured = declared.copy(), [], []
    count = np.zeros(len(names), np.int64)
    missing = np.full(len(names), partition.n_rows, np.int64)
    wanted = np.ones(len(names), bool) if wanted is None else wanted
    for block in unordered_blocks(partition, wanted):
        counted = kernels.summarise(block, weights, nonzero, rule, moments)
        entries, at = counted.entries, block.positions
        count[at], missing[at] = counted.count, counted.missing
        if counted.moments is not None:
            measured.append((at, counted.moments))
        if isinstance(block, Block) and block.rows is not None and not nonzero:
            count[at] = block.n_rows - counted.missing
            rows, weight = unstored(kernels, block, weights)
            entries = kernels.merge(entries, _zeros(block, rows, weight))
            measured.append((at, np.column_stack([weight * (rows > 0), np.zeros((len(at), 3))])))
        # Readers give a column without values whatever type they like.
        found[at[(missing[at] < partition.n_rows) | (block.type == types.OTHER)]] = block.type
        parts.append((at, entries))
    summary = TableSummary(
        names, found, placed(len(names), parts), count, missing,
        partition.n_rows, eps, nonzero, leaves=1, weighted=weights is not None,
        rounding=0.0 if weights is None else rounding_of(partition.n_rows, eps),
        moments=Moments.pooled(measured) if moments else None,
    )  # fmt: skip
    if weights is not None:
        check_totals(names, summary.total)
    return summary


def unstored(kernels: Kernels, block: Block, weights: Any) -> tuple[Ints, Floats]:
    """For each column of a sparse block, its unstored rows that have weight, and their weight."""
    if weights is not None:
        return kernels.unstored(block, weights)
    rows = block.n_rows - np.diff(block.offsets)
    return rows, rows.astype(np.float64)


def _zeros(block: Block, rows: Ints, weight: Floats) -> Summary:
    """One entry for the unstored zeros of each column that has any."""
    on = weight[rows > 0]
    keys = np.full(len(on), types.zero_key(block.type), np.int64)
    return Summary(offsets_of(rows > 0), (keys, np.zeros(len(on)), on))
