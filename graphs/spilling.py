"""Telling dask-cuda which of our results hold GPU memory, so that it spills them to the host."""

from functools import cache
from operator import attrgetter

from dask_strata.extras import require
from dask_strata.sketches.exact.tally import Tally
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.table import TableSummary


@cache
def declare_results() -> None:
    holders = TableSummary, GroupSummary, Tally
    require("dask_cuda.is_device_object").is_device_object.register(holders, attrgetter("on_gpu"))
