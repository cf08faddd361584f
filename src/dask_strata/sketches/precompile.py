"""Compiling every CPU kernel ahead of its first use, by using it on a few rows."""

from dataclasses import replace

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.columns.blocks import column_block
from dask_strata.partition import Partition
from dask_strata.sketches.cpu import held
from dask_strata.sketches.cpu.backend import CpuKernels, compile_kernels
from dask_strata.sketches.groups import exact, merging
from dask_strata.sketches.groups.keys import GroupKey
from dask_strata.sketches.groups.leaf import Grouping
from dask_strata.sketches.leaf import summarise


def compile_everything() -> None:
    compile_kernels()
    frame = pd.DataFrame({"f4": np.array([0.5, 1.5], "f4"), "i8": [1, 2]})
    names, declared, q = frame.columns, types.of_dtypes(frame.dtypes.to_numpy()), np.ones(1)
    partition, weights = Partition(frame.assign(key=["a", "b"]), np.arange(3)), np.ones(2)
    held.quantiles([partition], len(names), q, "inverted_cdf", False)
    summary = summarise(partition, names[:1], declared[:1], 0.1)
    summarise(partition, names, declared, 0.1, weights=weights).quantiles(q)
    block = column_block(frame["f4"])
    CpuKernels().tally(block, None, summary.entries, np.ones(2, bool))
    CpuKernels().unstored(replace(block, rows=np.arange(2)), weights)
    grouping = Grouping((GroupKey("key"),), names, declared, 0.1, False, 1)
    for given in None, weights:
        ranges = grouping.ranges(partition, given, 2)
        exact.selected(ranges, q, "inverted_cdf", 1)
        merging.finished(ranges)
