"""The launches of the kernels in entries.cu. Offsets are on the host, and items on the GPU."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from dask_strata.columns.ragged import Floats, Ints, Ragged, offsets_of
from dask_strata.columns.types import Keys
from dask_strata.sketches.cuda import runtime
from dask_strata.sketches.cuda.runtime import ENTRIES, TILE
from dask_strata.sketches.kernels import Precision, Segments
from dask_strata.sketches.summary import ENTRY_DTYPES, NEGLIGIBLE, TAIL, Summary

#: Each stretch that a thread thins may cost an entry, so there is one for so many that must stay.
_ENTRIES_A_STRETCH = 16


def sorted_segments(keys: Any, loads: Any, offsets: Any, longest: int) -> tuple[Any, Any]:
    """Keys and their int64 `loads`, or None, in order within each segment. Both are overwritten.

    `offsets` are on the device. A segment that is longer than `longest` must be in order already.
    """
    gpu, size, segments = runtime.current(), len(keys), (offsets, len(offsets) - 1)
    gpu.over_items("sort_tiles", size, keys, loads, *segments, shared=28 * TILE)
    both, width = (keys, loads), TILE
    spare = gpu.xp.empty(size, np.int64), None if loads is None else gpu.xp.empty(size, np.int64)
    # A segment may begin at the end of its first tile.
    while width < min(longest + TILE - 1, size):
        gpu.over_items("merge_tiles", size, *both, *segments, width, *spare)
        both, spare, width = spare, both, 2 * width
    return both


def merged(summaries: Sequence[Summary]) -> Summary:
    """All their entries, of which some may repeat."""
    gpu, n = runtime.current(), len(summaries[0])
    offsets = np.array([each.offsets for each in summaries])
    segments, united = offsets_of((offsets[:, 1:] - offsets[:, :-1]).ravel()), offsets.sum(axis=0)
    given = [gpu.xp.concatenate([gpu.put(each.arrays[i]) for each in summaries]) for i in range(3)]
    found, (own_segments, own_united) = _room(int(united[-1])), gpu.put_together(segments, united)
    gpu.over_items(
        "merge", len(found[0]), *given, own_segments, len(summaries), n, own_united, *found
    )
    return Summary(united, found)


def pruned(spent: Summary, precision: Precision) -> Summary:
    """The entries that `precision` needs, each once. The host waits to learn how many they are."""
    gpu, n, size = runtime.current(), len(spent), spent.size
    xp, given = gpu.xp, [gpu.put(array) for array in spent.arrays]
    keep, found = xp.empty(size, bool), xp.empty((n, 2), np.float64)
    gap, threads = precision.gap, runtime.threads_for(size, n)
    stretches = max(1, int(1 / (_ENTRIES_A_STRETCH * gap))) if gap else 1
    rule = *precision, TAIL * gap, NEGLIGIBLE, stretches
    args = *given, gpu.put(spent.offsets), *rule, keep, found
    gpu.launch(ENTRIES, "thin", n, threads, 8 * threads, args)
    kept, (lengths, total) = xp.cumsum(keep, dtype=np.int64), found.get().T
    offsets = offsets_of(lengths.astype(np.int64))
    arrays = _room(int(offsets[-1]))
    gpu.over_items("compact", size, *given, kept, size, *arrays)
    return Summary(offsets, arrays).weighing(total)


def query(summary: Summary, ranks: Ragged) -> tuple[Keys, Floats]:
    gpu, size = runtime.current(), ranks.size
    found = gpu.xp.empty((2, size), np.int64)
    offsets, rank_offsets = gpu.put_together(summary.offsets, ranks.offsets)
    wanted = gpu.put(ranks.arrays[0], np.float64), rank_offsets, len(summary)
    given = *map(gpu.put, summary.arrays), offsets
    gpu.over_items("query", size, *given, *wanted, found[0], found[1].view(np.float64))
    keys, missed = found.get()
    return keys, missed.view(np.float64)


def slid(
    summary: Summary, starts: Ints, ranks: Floats, points: Keys
) -> tuple[Keys, Floats, Floats]:
    gpu, (keys, below, upto) = runtime.current(), summary.arrays
    runs = np.append(np.flatnonzero(starts == np.arange(len(starts))), len(starts))
    sizes, numbers = np.diff(summary.offsets[runs]), gpu.put(np.arange(summary.size))
    # A tree has more leaves than entries, and a power of two of them.
    trees = offsets_of(np.int64(2) << np.frexp(sizes)[1])
    offsets, ends, *layout = gpu.put_together(
        summary.offsets, summary.offsets[runs], starts, runs, trees
    )
    keys, order = sorted_segments(gpu.put(keys).copy(), numbers.copy(), ends, sizes.max(initial=0))
    places = gpu.xp.empty(summary.size, np.int64)
    places[order] = numbers
    found = [gpu.xp.empty(ranks.shape, dtype) for dtype in (np.int64, np.float64)]
    found.append(gpu.xp.empty(points.shape, np.float64))
    given = keys, gpu.put(below), gpu.put(upto), offsets, places, *layout
    asked = gpu.put(ranks, np.float64), ranks.shape[1], gpu.put(points), points.shape[1]
    args = *given, gpu.xp.zeros(2 * int(trees[-1]), np.float64), *asked, *found
    gpu.launch(
        ENTRIES, "slide", len(sizes), runtime.threads_for(summary.size, len(starts)), 0, args
    )
    return found[0].get(), found[1].get(), found[2].get()


def gathered(n_segments: int, parts: Sequence[tuple[Ints, Segments]]) -> Segments:
    gpu, first = runtime.current(), parts[0][1]
    lengths, moves = np.zeros(n_segments, np.int64), []
    for positions, part in parts:
        segments = np.flatnonzero((positions >= 0) & (part.lengths > 0))
        at, own = positions[segments], part.lengths[segments]
        moves.append((part, segments, at, own, lengths[at]))
        lengths[at] += own
    offsets, width = offsets_of(lengths), max(len(part.arrays) for _, part in parts)
    arrays = _room(int(offsets[-1]), width)
    if any(len(part.arrays) < width for _, part in parts):
        arrays[1].fill(1)
    for part, segments, at, own, before in moves:
        ends, *places = gpu.put_together(
            offsets_of(own), part.offsets[segments], offsets[at] + before
        )
        for items, out in zip(part.arrays if len(segments) else (), arrays, strict=False):
            given = gpu.put(items).view(np.int64), ends, len(segments), *places
            gpu.over_items("copy_segments", int(own.sum()), *given, out.view(np.int64))
    if not isinstance(first, Summary):
        return type(first)(offsets, arrays)
    total = np.zeros(n_segments)
    for part, segments, at, _, _ in moves:
        total[at] += cast(Summary, part).total[segments]
    return type(first)(offsets, arrays).weighing(total)


def _room(size: int, width: int = 3) -> tuple[Any, ...]:
    return tuple(runtime.current().xp.empty(size, dtype) for dtype in ENTRY_DTYPES[:width])
