"""Results with one row for each row of a feed, as a Dask array or gathered in memory."""

from typing import Any

import numpy as np
import pandas as pd
import scipy  # It loads `scipy.sparse` on first use.

from dask_strata.device import array_module, on_gpu
from dask_strata.extras import require
from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed
from dask_strata.graphs.layers import Layer
from dask_strata.partition import is_sparse


def lazy_array(feed: Feed, layer: Layer, meta: Any) -> Any:
    """A Dask array over `layer`, whose blocks are like `meta`, an array of no rows."""
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Alias

    rows = tuple(feed.row_counts()) if feed.source or feed.numbers_rows else (np.nan,) * layer.size
    stage, _, token = layer.name.rpartition("-")
    name, rest = f"{stage}_block-{token}", (0,) * (meta.ndim - 1)
    blocks = {(name, i, *rest): Alias((name, i, *rest), key) for i, key in enumerate(layer.keys)}
    graph = HighLevelGraph(
        {**layer.graph.layers, name: blocks}, {**layer.graph.dependencies, name: {layer.name}}
    )
    return da.Array(graph, name, (rows, *((n,) for n in meta.shape[1:])), meta=meta)


def gathered(layer: Layer) -> Any:
    """The frames, series, arrays or sparse matrices of `layer`, as one."""
    parts = run.compute(layer)
    first = parts[0]
    if len(parts) == 1:
        return first
    if is_sparse(first):
        sparse = require("cupyx.scipy.sparse") if on_gpu(first) else scipy.sparse
        return sparse.vstack(parts, format=first.format)
    if hasattr(first, "index"):
        return (require("cudf") if on_gpu(first) else pd).concat(parts)
    return array_module(first).concatenate(parts)
