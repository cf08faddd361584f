"""Graphs that apply a fitted model, with one task and one block of results a partition."""

from collections.abc import Mapping
from operator import getitem
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed
from dask_strata.graphs.io.outputs import gathered, lazy_array
from dask_strata.graphs.layers import then, tree
from dask_strata.graphs.private_distributed import MEMORY_LIMIT
from dask_strata.learning.data.features import FeatureLayout
from dask_strata.learning.model import fitted as tasks
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.model.tally import MetricTally


def labels(model: Model, feed: Feed, layout: FeatureLayout, *, lazy: bool) -> Any:
    if lazy and not feed.gives_arrays:
        meta = tasks.no_predictions(model, 1, feed.empty_index)["prediction"]
        return feed.map_frames("predict", tasks.label_series, meta, model, layout)
    layer = feed.map("predict", tasks.labels, model, layout)
    return lazy_array(feed, layer, _no_labels(model)) if lazy else gathered(layer)


def top_k(
    model: Model, feed: Feed, layout: FeatureLayout, k: int, *, lazy: bool
) -> tuple[Any, Any]:
    pairs = feed.map("predict_top_k", tasks.top_k, model, layout, k)
    if not lazy:
        best, chances = map(np.concatenate, zip(*run.compute(pairs), strict=True))
        return best, chances
    return (
        lazy_array(feed, then(pairs, "predict_labels", getitem, 0), _no_labels(model, k)),
        lazy_array(feed, then(pairs, "predict_chances", getitem, 1), np.empty((0, k), np.float32)),
    )


def probabilities(model: Model, feed: Feed, layout: FeatureLayout, *, lazy: bool) -> Any:
    """Refuses a partition's result that cannot fit in a task, or a whole one that cannot here."""
    most = _task_memory()
    if feed.source and (counts := feed.known_row_counts):
        tasks.check_probabilities_fit(max(counts), model, most)
    if not lazy:
        # The blocks and the array that they are joined into are alive together.
        tasks.check_probabilities_fit(sum(feed.row_counts()), model, MEMORY_LIMIT // 3)
    layer = feed.map("predict_proba", tasks.probabilities, model, layout, most)
    meta = np.empty((0, len(model.encoder.classes)), np.float32)
    return lazy_array(feed, layer, meta) if lazy else gathered(layer)


def frame(
    model: Model, feed: Feed, layout: FeatureLayout, keep: Mapping[int, pd.Series], k: int
) -> Any:
    index = feed.empty_index
    kept = pd.DataFrame({like.name: like for like in keep.values()}).set_axis(index)
    meta = pd.concat([kept, tasks.no_predictions(model, k, index)], axis=1)
    return feed.map_frames("predict", tasks.prediction_frame, meta, model, layout, keep, k)


def tally(model: Model, feed: Feed, layout: FeatureLayout) -> tuple[MetricTally, int, int]:
    """The sums behind the metrics, the number of rows, and how many of them have no label."""
    leaves = feed.map("evaluate", tasks.tally, model, layout, in_order=True)
    sums, read, unlabelled = run.compute(tree(leaves, "evaluate_merge", tasks.add_tallies))[0]
    return sums, read, unlabelled


def _task_memory() -> int:
    """How large a task's result may be: half of what the smallest worker has."""
    limits = [memory for _, memory in run.worker_sizes()]
    return int(min(limits, default=MEMORY_LIMIT)) // 2


def _no_labels(model: Model, *width: int) -> Any:
    return np.empty((0, *width), model.encoder.classes[:0].to_numpy().dtype)
