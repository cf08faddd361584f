"""One pass of exact counting: what lies between given cuts, and the values in some of the slots."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Ints, Ragged
from dask_strata.partition import Pages, Partition
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.cuts import Cuts
from dask_strata.sketches.leaf import unstored

_BLANK = (np.int64(0), np.float64(0), np.int64(types.HIGHEST), np.int64(types.LOWEST))
_COMBINE = (np.add, np.add, np.minimum, np.maximum)


@dataclass(frozen=True, eq=False)
class Request:
    """A column's n cuts make n + 1 slots. Zero has one to itself, which is never collected."""

    cuts: Cuts
    #: For each slot, whether its values are wanted.
    collect: Ragged
    zero_slots: Ints
    nonzero: bool


@dataclass(frozen=True, eq=False)
class Tally:
    #: For each slot: the rows that have weight, their weight, and their lowest and highest key.
    totals: Ragged
    #: Blocks of collected keys, with their columns. They are put together only once, at the end.
    collected: list[tuple[Ints, Ragged]]

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.totals) + sum(
            sys.getsizeof(segment) for _, segment in self.collected
        )

    @property
    def on_gpu(self) -> bool:
        return any(values.on_gpu for _, values in self.collected)


def tally(partition: Partition, request: Request, weights: Any) -> Tally:
    kernels, collect = kernels_for(partition.device), request.collect
    weights = None if weights is None else kernels.put(weights)
    totals = tuple(np.full(collect.size, blank) for blank in _BLANK)
    zeros, collected = collect.offsets[:-1] + request.zero_slots, []
    # Pages have the types that their first pass found.
    pages = ((own, request.cuts.segments.take(own.positions)) for own in partition.pages)
    for block, cuts in chain[tuple[Block | Pages, Ragged]](pages, request.cuts.blocks(partition)):
        places = collect.places(block.positions)
        slots = kernels.tally(block, weights, cuts, collect.arrays[0][places])
        for total, own in zip(totals, slots.totals.arrays, strict=True):
            total[places] = own
        if isinstance(block, Block) and block.rows is not None:
            rows, weight = unstored(kernels, block, weights)
            at = zeros[block.positions][rows > 0]
            totals[0][at] += rows[rows > 0]
            totals[1][at] += weight[rows > 0]
            totals[2][at] = totals[3][at] = types.zero_key(block.type)
        if slots.collected.size:
            collected.append((block.positions, slots.collected))
    if request.nonzero:
        for total, blank in zip(totals, _BLANK, strict=True):
            total[zeros] = blank
    return Tally(Ragged(collect.offsets, totals), collected)


def combine_tallies(tallies: Sequence[Tally]) -> Tally:
    totals = tuple(array.copy() for array in tallies[0].totals.arrays)
    for each in tallies[1:]:
        for function, total, own in zip(_COMBINE, totals, each.totals.arrays, strict=True):
            function(total, own, out=total)
    collected = [block for each in tallies for block in each.collected]
    return Tally(Ragged(tallies[0].totals.offsets, totals), collected)
