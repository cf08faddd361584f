"""Moving a block's values into the segments of their groups, on the GPU."""

from dataclasses import replace
from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Ints, Ragged, offsets_of
from dask_strata.device import to_host
from dask_strata.sketches.cuda import entries
from dask_strata.sketches.cuda.columns import Columns
from dask_strata.sketches.kernels import Dealt

#: So many are counted in shared memory.
FEW_GROUPS = 2048


def deal(block: Block, weights: Any, nonzero: bool, groups: Any, rows: Ints) -> Dealt:
    columns = Columns(block, weights, nonzero=nonzero)
    gpu, xp, sparse = columns.gpu, columns.gpu.xp, block.rows is not None
    near = len(rows) if len(rows) <= FEW_GROUPS else 0
    homes = gpu.put(groups, np.uint32), len(rows), near, gpu.put(block.rows, np.int64)
    sizes = xp.zeros((4, len(block.positions), len(rows)), np.int64)
    columns.read("size_groups", *homes, sizes, shared=16 * near)
    present, missing, _, weightless = sizes.get()
    offsets = offsets_of(present.ravel())
    keys = xp.empty(int(offsets[-1]), np.int64)
    own_weights = xp.empty(len(keys), np.float64) if columns.weighted else None
    columns.read("deal", *homes, xp.array(offsets), keys, own_weights, shared=16 * near)
    values = Ragged(offsets, (keys,) if own_weights is None else (keys, own_weights))
    if sparse and not nonzero:
        unstored = (rows - present - missing).ravel()
        zeros = (
            _zeros(block, unstored) if weights is None else _weighed(block, weights, groups, rows)
        )
        segments = np.arange(len(values))
        values = entries.gathered(len(values), [(segments, values), (segments, zeros)])
        return Dealt(values, rows - missing, missing)
    if not sparse and weights is None and len(keys) == columns.size:
        return Dealt(values, None, None)
    return Dealt(values, present + weightless, missing)


def _zeros(block: Block, unstored: Ints) -> Ragged:
    on = unstored[unstored > 0].astype(np.float64)
    return Ragged(offsets_of(unstored > 0), (np.full(len(on), types.zero_key(block.type)), on))


def _weighed(block: Block, weights: Any, groups: Any, rows: Ints) -> Ragged:
    """The weighted zeros, from the host: a difference in fixed point may lose all its digits."""
    from dask_strata.sketches.cpu.backend import CpuKernels

    size = int(block.offsets[-1])
    blank = replace(block, values=np.zeros(size, np.int32), nulls=np.ones(size, bool))
    return CpuKernels().deal(blank, to_host(weights), False, groups, rows).values
