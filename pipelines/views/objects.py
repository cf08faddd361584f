"""The HTML views of datasets, sketches and estimators. Long tables are cut, as pandas' are."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from dask_strata.pipelines.sketching import summary_of
from dask_strata.pipelines.summaries import model_summary
from dask_strata.pipelines.views import panels
from dask_strata.pipelines.views.distributions import sketch_table
from dask_strata.pipelines.views.groups import group_table
from dask_strata.pipelines.views.markup import card, facts, table, tag
from dask_strata.pipelines.views.svg import gallery, svg
from dask_strata.pipelines.views.text import percent, shortened, value_text
from dask_strata.pipelines.views.training import (
    history_charts,
    model_facts,
    model_warnings,
    shard_table,
)
from dask_strata.sketches.groups.summary import GroupSummary

FEW_ROWS = 12
_HINT = ". To see all, set pandas' option display.max_rows to None."


def view(thing: Any) -> str:
    """The view of the nearest of its classes that has one."""
    draw = next(_VIEWS[c.__name__] for c in type(thing).__mro__ if c.__name__ in _VIEWS)
    parts = []
    if hasattr(thing, "get_params"):
        parts = [facts({k: value_text(v) for k, v in thing.get_params().items() if v is not None})]
    if parts and not any(name.endswith("_") for name in vars(thing)):
        return str(card(f"{type(thing).__name__} (not fitted)", *parts))
    return str(card(type(thing).__name__, *parts, *draw(thing)))


def _rows_shown(n_rows: int) -> int:
    most = pd.get_option("display.max_rows")
    return n_rows if not most or n_rows <= most else min(FEW_ROWS, int(most))


def _dataset(data: Any) -> list[Markup]:
    feed = data._feed.listed()
    schema = feed.schema
    # Counting the rows of a Dask collection would compute it.
    rows = {"rows": sum(counts)} if feed.source and (counts := feed.known_row_counts) else {}
    sizes = {**rows, "columns": len(schema), "partitions": data.npartitions}
    most = _rows_shown(len(schema))
    first = zip(schema.names[:most], schema.dtypes[:most], strict=True)
    listed = ((str(name), str(dtype)) for name, dtype in first)
    return [
        facts({**sizes, **({"storage": "sparse"} if schema.sparse else {})}),
        table(["column", "type"], listed, len(schema) - most, _HINT),
    ]


def _sketch(sketch: Any) -> list[Markup]:
    if not len(sketch.columns):
        return [facts({"columns": 0, "eps": sketch.eps})]
    summary, width = summary_of(sketch), len(sketch.columns)
    worst = percent(summary.rank_error.max(initial=0))
    figures = {"columns": width, "eps": sketch.eps, "worst rank error": worst}
    most = _rows_shown(width * summary.n_groups)
    if not isinstance(summary, GroupSummary):
        return [facts(figures), sketch_table(sketch, most, _HINT)]
    by = ", ".join(shortened(key.name) for key in summary.by)
    return [
        facts({"by": by, "groups": summary.n_groups, **figures}),
        *_over_time(summary),
        group_table(summary, most, _HINT),
    ]


def _over_time(summary: GroupSummary) -> list[Markup]:
    """Charts of the first columns, if a key is a time."""
    if (time := panels.time_level(summary)) is None:
        return []
    columns = (summary.take(np.array([at])) for at in range(min(len(summary.names), 3)))
    return [gallery(svg(panels.over_time(column, time)) for column in columns)]


def _binner(binner: Any) -> list[Markup]:
    if binner._groups.by:
        return [facts({"missing code": binner.missing_code_}), *_transformer(binner)]
    width = len(binner.n_bins_)
    most = _rows_shown(width)
    first = zip(binner.n_bins_.iloc[:most].items(), binner.bin_edges_, strict=False)
    rows = ((str(name), count, _few(edges)) for (name, count), edges in first)
    return [
        facts({"binned columns": width, "missing code": binner.missing_code_}),
        tag("div", table(["column", "bins", "edges"], rows, width - most, _HINT), class_="edges"),
    ]


def _transformer(transformer: Any) -> list[Markup]:
    names, keys = transformer._table.names, transformer._groups.keys
    groups = {"groups": len(keys[0])} if keys else {}
    return [facts({"fitted columns": len(names), **groups}), tag("p", _few(names.astype(str)))]


def _few(values: Any) -> Markup:
    """The first three and the last three."""
    values = pd.Series(values).array  # pandas' times print better than NumPy's.
    ends = [*values[:3], "…", *values[-3:]] if len(values) > 7 else values
    return Markup(" | ").join(map(value_text, ends))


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
    "Columnwise": _transformer,
    "ShardedEstimator": _learner,
}
