"""The HTML views of datasets, sketches and estimators. Their size does not grow with the data."""

from collections.abc import Callable
from typing import Any

import pandas as pd
from markupsafe import Markup

from dask_strata.pipelines.summaries import model_summary
from dask_strata.pipelines.views.distributions import sketch_table
from dask_strata.pipelines.views.markup import card, facts, table, tag
from dask_strata.pipelines.views.text import percent, shown
from dask_strata.pipelines.views.training import (
    history_charts,
    model_facts,
    model_warnings,
    shard_table,
)

MOST_ROWS = 12


def view(thing: Any) -> str:
    """The view of the nearest of its classes that has one."""
    draw = next(_VIEWS[c.__name__] for c in type(thing).__mro__ if c.__name__ in _VIEWS)
    parts = []
    if hasattr(thing, "get_params"):
        parts = [facts({k: v for k, v in thing.get_params().items() if v is not None})]
    if parts and not any(name.endswith("_") for name in vars(thing)):
        return str(card(f"{type(thing).__name__} (not fitted)", *parts))
    return str(card(type(thing).__name__, *parts, *draw(thing)))


def _dataset(data: Any) -> list[Markup]:
    feed = data._feed
    schema = feed.schema
    # Counting the rows of a Dask collection would compute it.
    rows = {"rows": sum(counts)} if feed.source and (counts := feed.known_row_counts) else {}
    sizes = {**rows, "columns": len(schema), "partitions": data.npartitions}
    first = zip(schema.names[:MOST_ROWS], schema.dtypes[:MOST_ROWS], strict=True)
    listed = ((str(name), str(dtype)) for name, dtype in first)
    return [
        facts({**sizes, **({"storage": "sparse"} if schema.sparse else {})}),
        table(["column", "type"], listed, len(schema) - MOST_ROWS),
    ]


def _sketch(sketch: Any) -> list[Markup]:
    if not len(sketch.columns):
        return [facts({"columns": 0, "eps": sketch.eps})]
    worst = percent(sketch.rank_error.max())
    return [
        facts({"columns": len(sketch.columns), "eps": sketch.eps, "worst rank error": worst}),
        sketch_table(sketch, MOST_ROWS),
    ]


def _binner(binner: Any) -> list[Markup]:
    width = len(binner.n_bins_)
    first = zip(binner.n_bins_.iloc[:MOST_ROWS].items(), binner.bin_edges_, strict=False)
    rows = ((str(name), count, _few(edges)) for (name, count), edges in first)
    return [
        facts({"binned columns": width, "missing code": binner.missing_code_}),
        tag("div", table(["column", "bins", "edges"], rows, width - MOST_ROWS), class_="edges"),
    ]


def _transformer(transformer: Any) -> list[Markup]:
    names = transformer._cuts.names
    return [facts({"fitted columns": len(names)}), tag("p", _few(names.astype(str)))]


def _few(values: Any) -> Markup:
    """The first three and the last three."""
    values = pd.Series(values).array  # pandas' times print better than NumPy's.
    ends = [*values[:3], "…", *values[-3:]] if len(values) > 7 else values
    return Markup(" | ").join(map(shown, ends))


def _learner(model: Any) -> list[Markup]:
    return [
        facts(model_facts(model_summary(model))),
        *model_warnings(model.history_),
        *([tag("p", "Classes: ", _few(model.classes_))] if hasattr(model, "classes_") else []),
        history_charts(model.history_["curve"]),
        shard_table(model.history_["shards"]),
    ]


# By name, so that showing a dataset imports no estimator.
_VIEWS: dict[str, Callable[[Any], list[Markup]]] = {
    "Dataset": _dataset,
    "Sketch": _sketch,
    "QuantileBinner": _binner,
    "QuantileTransformer": _transformer,
    "ShardedEstimator": _learner,
}
