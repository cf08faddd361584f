"""NumPy's searches, sums and unions, within each segment of flat arrays on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Ints, Ragged, offsets_of
from dask_strata.sketches.backends import kernels_for

HOST = kernels_for("cpu")


def by_owner(owners: Ints, n_segments: int, items: Any) -> Ragged:
    """From each item's segment. Those ascend."""
    return Ragged(np.searchsorted(owners, np.arange(n_segments + 1)), (items,))


def chosen(segments: Ragged, kept: Flags) -> Ragged:
    return Ragged(offsets_of(kept)[segments.offsets], tuple(own[kept] for own in segments.arrays))


def places_in(offsets: Ints, ordered: Any, wanted: Ragged) -> Ints:
    """For each wanted key or float, how many of its segment's `ordered` ones lie below it."""
    keys = types.keys_of(wanted.arrays[0])
    block = Block(np.arange(len(wanted)), "int64", keys, wanted.offsets, 0)
    return np.asarray(HOST.search(block, Ragged(offsets, (types.keys_of(ordered),))), np.int64)


def union(parts: Sequence[Ragged]) -> Ragged:
    """Each segment's distinct keys, in order."""
    numbers = np.arange(len(parts[0]))
    whole = HOST.gather(len(numbers), [(numbers, Ragged(p.offsets, p.arrays[:1])) for p in parts])
    HOST.sort(whole)
    is_new = np.ones(whole.size, bool)
    is_new[1:] = whole.arrays[0][1:] != whole.arrays[0][:-1]
    is_new[whole.offsets[:-1][whole.lengths > 0]] = True
    return chosen(whole, is_new)
