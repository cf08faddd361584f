"""Graphs that apply a fitted model, with one task and one block of results a partition."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import add, getitem
from typing import Any

import numpy as np
import pandas as pd
from dask.tokenize import tokenize

from dask_strata.columns.ragged import Floats, Ints
from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed
from dask_strata.graphs.io.outputs import gathered, lazy_array
from dask_strata.graphs.layers import Layer, constant, literal, stack, then, tree
from dask_strata.graphs.memory import MEMORY_LIMIT
from dask_strata.learning.data.features import FeatureLayout
from dask_strata.learning.model import evaluation, importance, regression
from dask_strata.learning.model import fitted as tasks
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.model.residuals import Residuals

#: By position in a feed, an empty series like each column that a frame of results copies.
Keep = Mapping[int, pd.Series]


def labels(model: Model, feed: Feed, layout: FeatureLayout, *, lazy: bool) -> Any:
    if lazy and not feed.gives_arrays:
        meta = tasks.no_predictions(model, 1, feed.empty_index)["prediction"]
        return feed.map_frames("predict", tasks.label_series, meta, model, layout)
    return _array(feed, _no_labels(model), lazy, "predict", tasks.labels, model, layout)


def means(model: Model, feed: Feed, layout: FeatureLayout, *, lazy: bool) -> Any:
    if lazy and not feed.gives_arrays:
        meta = pd.Series(index=feed.empty_index, dtype=float, name="prediction")
        return feed.map_frames("predict", regression.mean_series, meta, model, layout)
    return _array(feed, np.empty(0), lazy, "predict", regression.means, model, layout)


def quantiles(model: Model, feed: Feed, layout: FeatureLayout, q: Floats, *, lazy: bool) -> Any:
    meta = np.empty((0, len(q)))
    return _array(feed, meta, lazy, "predict_quantiles", regression.quantiles, model, layout, q)


def embeddings(model: Model, feed: Feed, layout: FeatureLayout, *, lazy: bool) -> Any:
    meta = np.empty((0, model.embedding_width), np.float32)
    return _array(feed, meta, lazy, "predict_embeddings", tasks.embeddings, model, layout)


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
    meta = np.empty((0, len(model.encoder.classes)), np.float32)
    return _array(feed, meta, lazy, "predict_proba", tasks.probabilities, model, layout, most)


def label_frame(
    model: Model, feed: Feed, layout: FeatureLayout, keep: Keep, k: int, embed: bool
) -> Any:
    meta = tasks.no_predictions(model, k, feed.empty_index)
    return _frame(model, feed, layout, partial(tasks.prediction_frame, k=k), meta, keep, embed)


def estimate_frame(
    model: Model, feed: Feed, layout: FeatureLayout, keep: Keep, q: Floats, embed: bool
) -> Any:
    meta = regression.as_frame(np.empty((0, 1 + len(q))), q, feed.empty_index)
    return _frame(model, feed, layout, partial(regression.estimate_frame, q=q), meta, keep, embed)


def class_metrics(
    model: Model, feed: Feed, layout: FeatureLayout
) -> tuple[evaluation.Evaluation, int, int]:
    """The sums behind the metrics, the number of rows, and how many of them have no label."""
    return _summed(feed.map("evaluate", evaluation.evaluate, model, layout, in_order=True))


def residuals(model: Model, feed: Feed, layout: FeatureLayout) -> tuple[Residuals, int, int]:
    """Like `class_metrics`, for a regressor."""
    return _summed(feed.map("evaluate", regression.residuals, model, layout, in_order=True))


def score_falls(
    model: Model,
    feed: Feed,
    layout: FeatureLayout,
    features: Ints,
    repeats: int,
    most_rows: int,
    seed: int,
) -> tuple[Floats, tuple[float, int, int]]:
    """`importance.falls` of the features at these positions, and the sample's `counts`."""
    args = (model.encoder, layout, most_rows, seed)
    leaves = feed.map("evaluate_sample", importance.Sample.of, *args, in_order=True)
    sample = tree(leaves, "evaluate_merge", importance.Sample.merge, most_rows, in_turn=True)
    token = tokenize(sample.name, model, features, repeats, n_tasks := run.capacity()[0])
    shared, codes = constant("evaluate_model", token, model), importance.codes_of(model.encoder)
    # Dealt in turn, since neighbouring features cost about the same.
    shares = [np.arange(i, len(features), n_tasks) for i in range(min(n_tasks, len(features) or 1))]
    rest = (repeats, seed, run.device_setting())
    calls = (
        (_falls, sample.ref(), shared.ref(), literal([codes[i] for i in features[own]]), *rest)
        for own in shares
    )
    found, counts = zip(
        *run.compute(stack("evaluate_permuted", token, calls, [sample, shared])), strict=True
    )
    return np.concatenate(found)[np.argsort(np.concatenate(shares))], counts[0]


def _falls(
    sample: importance.Sample, model: Model, codes: Any, repeats: int, seed: int, setting: str
) -> tuple[Floats, tuple[float, int, int]]:
    scorer = model.scorer(run.task_device(setting, data_on_gpu=False))
    return importance.falls(sample, model, scorer, codes, repeats, seed), sample.counts()


def _summed(leaves: Layer) -> tuple[Any, int, int]:
    sums, read, unlabelled = run.compute(tree(leaves, "evaluate_merge", _add_up))[0]
    return sums, read, unlabelled


def _add_up(parts: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    return tuple(reduce(add, each) for each in zip(*parts, strict=True))


def _array(
    feed: Feed, meta: Any, lazy: bool, stage: str, function: Callable[..., Any], *args: Any
) -> Any:
    layer = feed.map(stage, function, *args)
    return lazy_array(feed, layer, meta) if lazy else gathered(layer)


def _frame(
    model: Model,
    feed: Feed,
    layout: FeatureLayout,
    predict: Callable[..., pd.DataFrame],
    predicted: pd.DataFrame,
    keep: Keep,
    embed: bool,
) -> Any:
    index = feed.empty_index
    metas = [pd.DataFrame({like.name: like for like in keep.values()}).set_axis(index), predicted]
    if embed:
        metas.append(tasks.embedding_frame(np.empty((0, model.embedding_width), np.float32), index))
    meta = pd.concat(metas, axis=1)
    return feed.map_frames("predict", tasks.result_frame, meta, model, layout, predict, keep, embed)


def _task_memory() -> int:
    """How large a task's result may be: half of what the smallest worker has."""
    limits = [memory for _, memory in run.worker_sizes()]
    return int(min(limits, default=MEMORY_LIMIT)) // 2


def _no_labels(model: Model, *width: int) -> Any:
    return np.empty((0, *width), model.encoder.classes[:0].to_numpy().dtype)
