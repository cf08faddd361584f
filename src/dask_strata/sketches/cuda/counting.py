"""Counting values into entries with exact ranks, on the GPU.

One read counts each column into the buckets of its grid, and notes the values in its tails. A
bucket that hides too much is *opened*: its values are sorted, apart from all others. They come from
the notes, so a column is read again only if a bucket outside its tails is opened. The host waits
once, to learn how much room they need.
"""

from typing import Any

import numpy as np

from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged, offsets_of
from dask_strata.columns.types import HIGHEST, LOWEST
from dask_strata.sketches.cuda import entries
from dask_strata.sketches.cuda.columns import LONGEST, N_ITEMS, NO_NOTES, SCALE, Columns
from dask_strata.sketches.cuda.runtime import threads_for
from dask_strata.sketches.kernels import Precision, Slots
from dask_strata.sketches.summary import NEGLIGIBLE, TAIL, Summary

#: As in values.cu, and the 8-byte words of a `Grid` there.
_CELLS, _VALUES_A_NOTE, _GRID_WORDS = 512, 6, 261
#: A shorter column is one bucket, since a grid would have about as many as it has values.
COUNTED_FROM = 2**11


def counted(
    columns: Columns, precision: Precision, *, shuffled: bool = False, fetched: Any = None
) -> tuple[Summary, Ints, Floats]:
    """Entries that are not yet pruned and may repeat, the columns' facts, and `fetched`.

    With `shuffled`, they do not depend on the order of the values, at the cost of two more reads.
    `fetched` are floats on the device, which come to the host in the same wait as the facts.
    """
    gpu, xp, lengths = columns.gpu, columns.gpu.xp, columns.lengths
    gap, rising, gridded = precision.gap, TAIL * precision.gap, lengths >= COUNTED_FROM
    most = min(3.25 / gap, columns.most_slots) if gap else columns.most_slots
    widths = np.where(gridded, np.maximum(np.minimum(lengths >> 2, int(most)), 2 * _CELLS), 1)
    slot_offsets, grid_offsets = offsets_of(widths), offsets_of(gridded)
    n_slots, n_grids = int(slot_offsets[-1]), int(grid_offsets[-1])
    own_slots, own_grids = gpu.put_together(slot_offsets, grid_offsets)
    slots = own_slots, None, own_grids, xp.empty(n_grids * _GRID_WORDS, np.int64)
    columns.launch("fit_grids", n_grids, 1024, 32 + 4 * _CELLS, *slots, rising, shuffled)
    room = columns.size // _VALUES_A_NOTE
    units = xp.empty(room, np.int64) if columns.weighted else None
    notes = xp.empty(room, columns.key_dtype), units, xp.empty(columns.n_chunks, np.uint32)
    table, facts = columns.count(widths, slots, notes)

    opened, sizes = xp.empty(n_slots, bool), xp.zeros(n_slots + 1, np.int64)
    threads, rule = threads_for(n_slots, len(widths)), (gap, precision.exact, rising, NEGLIGIBLE)
    columns.launch(
        "plan", len(widths), threads, 8 * threads, *slots, *table, *rule, opened, sizes[1:], facts
    )
    words = facts.ravel()
    words = words if fetched is None else xp.concatenate([words, fetched.view(np.int64)])
    starts, (known, arrived) = xp.cumsum(sizes), np.split(words.get(), [facts.size])
    known = known.reshape(facts.shape)

    offsets = offsets_of(known[N_ITEMS])
    size, longest = int(offsets[-1]), int(known[LONGEST].max(initial=0))
    keys, loads, hides = xp.empty(size, np.int64), xp.empty(size, np.int64), xp.zeros(size, bool)
    columns.read("write_ends", *slots, *table, opened, starts, keys, loads, hides)
    if longest:
        columns.read("collect", *slots, *notes, table.rows, opened, starts, facts, keys, loads)
        keys, loads = entries.sorted_segments(keys, loads, starts, longest)
    ranks = xp.empty(size, np.float64), xp.empty(size, np.float64)
    given = keys, xp.cumsum(loads), hides, gpu.put(offsets), len(widths), facts[SCALE]
    gpu.over_items("rank_items", size, *given, *ranks)
    return Summary(offsets, (keys, *ranks)), known, arrived.view(np.float64)


def totals(columns: Columns) -> Floats:
    """Each column's weight, rounded as `counted` rounds it."""
    ones = np.ones(len(columns.lengths), np.int64)
    own_slots, no_grids = columns.gpu.put_together(offsets_of(ones), offsets_of(ones - 1))
    table, facts = columns.count(ones, (own_slots, None, no_grids, None))
    units, scales = columns.gpu.xp.stack([table.units, facts[SCALE]]).get()
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(units.astype(np.float64), -scales))


def tally(columns: Columns, cuts: Ragged, collect: Flags) -> Slots:
    """The totals come to the host, and the collected values stay."""
    gpu, xp, widths = columns.gpu, columns.gpu.xp, cuts.lengths + 1
    slot_offsets = offsets_of(widths)
    slots = gpu.put(slot_offsets), columns.among("search", cuts, None, np.int32), None, None
    table, facts = columns.count(widths, slots)
    ends = [xp.full(len(collect), blank, np.int64) for blank in (HIGHEST, LOWEST)]
    columns.read("widen_ends", *slots, *table, *ends)
    known = xp.concatenate([table.rows, table.units, *ends, facts[SCALE]]).get()
    rows, units, low, high, scales = np.split(known, np.arange(1, 5) * len(collect))
    with np.errstate(over="ignore"):
        weight = np.ldexp(units.astype(np.float64), -np.repeat(scales, widths))

    starts = offsets_of(rows * collect)
    keys = xp.empty(int(starts[-1]), np.int64)
    loads = xp.empty(len(keys), np.int64) if columns.weighted else None
    if len(keys):
        wanted = table.rows, gpu.put(collect), gpu.put(starts), None
        columns.read("collect", *slots, *NO_NOTES, *wanted, keys, loads)
    collected: tuple[Any, ...] = (keys,) if loads is None else (keys, loads.view(np.float64))
    totals = Ragged(slot_offsets, (rows, weight, low, high))
    return Slots(totals, Ragged(starts[slot_offsets], collected))
