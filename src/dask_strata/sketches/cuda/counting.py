"""The counting leaf on the GPU.

One pass counts each column into the buckets of its grid. The values of any bucket that hides too
much are sorted instead, and so are short columns. Only the thinned entries go to the host.
"""

from typing import Any, NamedTuple

import numpy as np

from dask_strata.device import to_host
from dask_strata.sketches.cuda.columns import Columns, Table
from dask_strata.sketches.kernels import Counted, Precision
from dask_strata.sketches.summary import NEGLIGIBLE, TAIL, Summary

#: As in kernels.cu.
_CELLS = 512
#: A shorter column has one bucket, and so is sorted.
COUNTED_FROM = 2**15


class Items(NamedTuple):
    """Observed values, in the order of column and key. A key may repeat."""

    column: Any
    key: Any
    on: Any
    #: Weight that lies between the item before and this one.
    hidden: Any


def summarise(columns: Columns, precision: Precision) -> Counted:
    xp, n_columns = columns.xp, len(columns.lengths)
    grids, width = _grids(columns, precision.gap)
    slot_offsets = np.arange(n_columns + 1) * width
    table, missing, skipped = columns.count(slot_offsets, grids=grids)
    totals = table.units.reshape(n_columns, width).sum(axis=1)
    on, hidden = _ends(xp, table)
    # Only the share of the total is promised. Coming within twice the light share saves a pass.
    allowed = _allowed(columns, on.ravel(), xp.asarray(2 * slot_offsets), totals, precision, 2.0)
    units, whole = table.units.reshape(n_columns, width), totals[:, None]
    upto = xp.cumsum(units, axis=1)
    tail = TAIL * precision.gap * xp.minimum(upto - units, whole - upto) + NEGLIGIBLE * whole
    split = (hidden.reshape(n_columns, width) > xp.clip(allowed[:, None], 0, tail)).ravel()
    places = xp.flatnonzero((on > 0) & ~split[:, None])
    items = Items(
        places // (2 * width),
        xp.stack([table.low, table.high], axis=1).ravel()[places],
        on.ravel()[places],
        hidden[places // 2] * (places % 2),
    )
    if split.any():
        slots = xp.empty(len(columns.bits), np.int32)
        columns.read("locate", *grids, slots)
        items = _with_values(columns, items, columns.marked(slots, slot_offsets, split))
    entries = _entries(columns, items, totals, precision)
    return Counted(entries, columns.lengths - missing - skipped, missing)


def _grids(columns: Columns, gap: float) -> tuple[tuple[Any, ...], int]:
    """Each column's grid, and a bound on its number of buckets."""
    xp, n_columns = columns.xp, len(columns.lengths)
    shapes = (2, np.int64), (2, np.float32), (_CELLS + 1, np.int32)
    grids = tuple(xp.zeros((n_columns, size), dtype) for size, dtype in shapes)
    length = int(columns.lengths.mean())
    if length < COUNTED_FROM:
        return grids, 1
    width = max(2 * _CELLS, min(int(3.25 / gap), length // 4, columns.most_slots))
    spare = max(1, width // (3 * _CELLS))
    about = width - spare * _CELLS - 1
    columns.read("fit_grids", about, spare, *grids, shared=32 + 4 * _CELLS, chunked=False)
    return grids, width


def _ends(xp: Any, table: Table) -> tuple[Any, Any]:
    """The weight known to sit on each bucket's lowest and highest key, and that between them."""
    mixed = (table.low < table.high).astype(np.int64)
    hidden = (table.units - 2) * mixed
    return xp.stack([mixed, table.units - hidden - mixed], axis=1), hidden


def _allowed(
    columns: Columns, on: Any, offsets: Any, totals: Any, precision: Precision, slack: float
) -> Any:
    allowed = columns.xp.empty(len(totals), np.int64)
    settings = precision.gap, slack, precision.exact
    columns.launch("allowed_gaps", on, offsets, totals, *settings, allowed, shared=24)
    return allowed


def _with_values(columns: Columns, items: Items, places: Any) -> Items:
    xp, owners = columns.xp, columns.columns_at(places)
    values = owners, columns.keys_at(places), columns.units_at(places, owners), 0 * owners
    both = Items(*(xp.concatenate(pair) for pair in zip(items, values, strict=True)))
    order = xp.argsort(both.key, kind="stable")
    order = order[xp.argsort(both.column[order].astype(np.int32), kind="stable")]
    return Items(*(array[order] for array in both))


def _entries(columns: Columns, items: Items, totals: Any, precision: Precision) -> Summary:
    xp, numbers = columns.xp, columns.xp.arange(len(totals) + 1)
    # The sums over all columns may wrap around, but their differences within one are right.
    upto = xp.cumsum(items.hidden + items.on) - (xp.cumsum(totals) - totals)[items.column]
    starts = xp.ones(len(upto) + 1, bool)
    starts[1:-1] = (items.key[1:] != items.key[:-1]) | (items.column[1:] != items.column[:-1])
    bounds = xp.flatnonzero(starts)
    first = bounds[:-1]
    below, upto = (upto - items.on)[first], upto[bounds[1:] - 1]
    offsets = xp.searchsorted(items.column[first], numbers)
    allowed = _allowed(columns, upto - below, offsets, totals, precision, 1.0)
    keep = xp.empty(len(first), bool)
    columns.launch("thin", below, upto, offsets, allowed, TAIL * precision.gap, NEGLIGIBLE, keep)
    kept = xp.flatnonzero(keep)
    kept_offsets = to_host(xp.searchsorted(kept, offsets))
    ranks = (columns.weight_of(each[kept], np.diff(kept_offsets)) for each in (below, upto))
    return Summary(kept_offsets, (columns.wide_keys(items.key[first[kept]]), *ranks))
