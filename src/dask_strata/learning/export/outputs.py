"""The classes' scores as a graph's outputs. A regressor's follow `TargetBins` line by line."""

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Floats
from dask_strata.learning.data.target import TargetBins
from dask_strata.learning.export.graph import Graph, Value
from dask_strata.learning.export.inputs import as_texts


def classify(graph: Graph, scores: Value, classes: pd.Index) -> None:
    labels = classes.infer_objects().to_numpy()
    if labels.dtype.kind not in "biuf":
        labels = np.array(as_texts(classes, "The label"), object)
    elif labels.dtype.kind in "iu" and labels.dtype != np.uint64:
        labels = labels.astype(np.int64)
    best = graph.Gather(labels, graph.ArgMax(scores, axis=1, keepdims=0))
    graph.output("label", best, labels.dtype, "The likeliest class.")
    meaning = "Of the classes, in the order of the metadata's classes."
    graph.output("probabilities", graph.Softmax(scores, axis=1), np.float32, meaning, len(labels))


def regress(graph: Graph, scores: Value, bins: TargetBins, q: Floats) -> None:
    chances = graph.Softmax(graph.Div(scores, np.float32(bins.temperature)), axis=1)
    chances = graph.cast(chances, float)
    graph.output("prediction", _mean(graph, chances, bins), float, "The mean.")
    graph.output(
        "quantiles", _quantiles(graph, chances, bins, q), float, f"At {q.tolist()}.", len(q)
    )


def _mean(graph: Graph, chances: Value, bins: TargetBins) -> Value:
    centre = bins.means[np.searchsorted(bins.shares.cumsum(), 0.5)]
    apart = graph.ReduceSum(graph.Mul(chances, bins.means - centre), [1], keepdims=0)
    return graph.Clip(graph.Add(apart, centre), bins.knots[0, 0], bins.knots[-1, -1])


def _quantiles(graph: Graph, chances: Value, bins: TargetBins, q: Floats) -> Value:
    n_bins, n_pieces = len(bins.knots), bins.knots.shape[1] - 1
    reached = graph.CumSum(chances, 1)
    wanted = graph.Mul(graph.Gather(reached, [n_bins - 1], axis=1), bins.levels_of(q))
    short = graph.Less(graph.Unsqueeze(reached, [1]), graph.Unsqueeze(wanted, [2]))
    found = graph.ReduceSum(graph.cast(short, np.int64), [2], keepdims=0)
    own = graph.Max(graph.GatherElements(chances, found, axis=1), float(np.finfo(np.float32).tiny))
    left = graph.Div(graph.Sub(graph.GatherElements(reached, found, axis=1), wanted), own)
    place = graph.Mul(graph.Clip(graph.Sub(1.0, left), 0.0, 1.0), float(n_pieces))
    piece = graph.Min(graph.cast(place, np.int64), n_pieces - 1)
    at = graph.Add(graph.Mul(found, n_pieces), piece)
    low, high = (graph.Gather(side.ravel(), at) for side in (bins.knots[:, :-1], bins.knots[:, 1:]))
    rise = graph.Mul(graph.Sub(place, graph.cast(piece, float)), graph.Sub(high, low))
    ends = np.where(q == 0, bins.knots[0, 0], bins.knots[-1, -1])
    return graph.Where((q == 0) | (q == 1), ends, graph.Min(graph.Add(low, rise), high))
