"""`dask-strata describe`."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from dask_strata.graphs.io.counts import count_values
from dask_strata.pipelines.cli.common import (
    Result,
    check_columns,
    column_names,
    shares,
    table_lines,
)
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset, feed_for, open_dataset
from dask_strata.pipelines.sketching import Sketch, sketch
from dask_strata.pipelines.views.text import counted, percent

MOST_ROWS = 200


def describe(
    session: Session,
    data: Dataset,
    q: Sequence[str],
    columns: Sequence[str],
    weights: str | None,
    eps: float,
    nonzero: bool,
) -> Result:
    wanted = shares(q)
    check_columns(data, weights)
    names = column_names(data, columns) or list(data.columns)
    chosen = open_dataset(data, columns=dict.fromkeys([*names, *filter(None, [weights])]))
    lazy = sketch(chosen, weights=weights, eps=eps, nonzero=nonzero)
    with session.working():
        index = data.index
        found = sketched_columns(lazy.compute(), wanted)
        others = [name for name in names if name not in found]
        for name, count in zip(others, count_values(feed_for(data), others), strict=True):
            found[name] = {"count": count, "missing": index.n_rows - count}
    types = dict(zip(chosen.columns, map(str, chosen.dtypes), strict=True))
    nothing = {"quantiles": None, "rank_error": None}
    facts = {
        "rows": index.n_rows,
        "partitions": data.npartitions,
        "feature_sets": index.n_feature_sets,
        "q": wanted,
        "columns": {name: {"type": types[name], **nothing, **found[name]} for name in names},
    }
    return Result(facts, _lines(facts))


def sketched_columns(found: Sketch, wanted: list[float]) -> dict[Hashable, dict[str, Any]]:
    quantiles = found.quantile(wanted).astype(object).to_numpy().T
    columns = zip(
        found.columns, found.count, found.missing, quantiles, found.rank_error, strict=True
    )
    return {
        name: {"count": count, "missing": missing, "quantiles": values, "rank_error": error}
        for name, count, missing, values, error in columns
    }


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    columns = facts["columns"]
    sizes = {"row": facts["rows"], "column": len(columns), "partition": facts["partitions"]}
    sizes["feature set"] = facts["feature_sets"]
    yield ", ".join(counted(count, noun) for noun, count in sizes.items())
    rows = []
    for name, column in list(columns.items())[:MOST_ROWS]:
        figures: list[object] = [None] * (len(facts["q"]) + 1)
        if column["quantiles"] is not None:
            figures = [*column["quantiles"], percent(column["rank_error"])]
        rows.append([name, column["type"], column["missing"], *figures])
    titles = [f"{share * 100:.12g}%" for share in facts["q"]]
    yield from table_lines(["column", "type", "missing", *titles, "rank error"], rows)
    if len(columns) > MOST_ROWS:
        yield f"and {len(columns) - MOST_ROWS:,} more columns: use --columns or --json"
