"""`dask-strata describe`."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.graphs.drift import common_values
from dask_strata.pipelines.answers import Answers
from dask_strata.pipelines.cli.common import (
    MOST_ROWS,
    Result,
    check_columns,
    column_names,
    shares,
    table_lines,
    written,
)
from dask_strata.pipelines.cli.groups import group_facts, group_lines, keys_given
from dask_strata.pipelines.cli.saved import Asked, Saved, refuse_rolling
from dask_strata.pipelines.cli.tables import TableFile
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset, feed_for, open_dataset
from dask_strata.pipelines.describing import fit_floats, share_title
from dask_strata.pipelines.one_pass import sketch
from dask_strata.pipelines.sketching import Sketch, summary_of
from dask_strata.pipelines.views.text import counted, percent, shortened, value_text

#: The common values of a column in JSON, and in the terminal.
MOST_COMMON, MOST_SHOWN = 20, 5
_MOMENTS = "sum", "mean", "std"
_NOTHING = dict.fromkeys(["quantiles", "rank_error", *_MOMENTS, "common", "count_error"])


def describe(
    session: Session,
    data: Dataset | Saved,
    q: Sequence[str],
    columns: Sequence[str],
    by: Sequence[str],
    rolling: str | None,
    weights: str | None,
    eps: float | None,
    nonzero: bool,
    table: TableFile | None,
) -> Result:
    wanted = shares(q)
    if isinstance(data, Saved):
        result = _of_saved(asked := data.asked(columns, by, rolling), wanted, table)
        return result if table else result.headed(asked.heading)
    refuse_rolling(rolling)
    eps = 1e-3 if eps is None else eps
    check_columns(data, weights)
    names = column_names(data, columns)
    if keys := keys_given(data, by):
        with session.working():  # Some time buckets read their column at the call.
            grouped = sketch(
                data, columns=names or None, by=keys, weights=weights, eps=eps, nonzero=nonzero
            ).compute()
        return _by_group(grouped, grouped.dtypes, wanted, table)
    names = names or list(data.columns)
    chosen = open_dataset(data, columns=dict.fromkeys([*names, *filter(None, [weights])]))
    lazy = sketch(chosen, weights=weights, eps=eps, nonzero=nonzero)
    with session.working():
        index = data.index
        found = sketched_columns(lazy.compute(), wanted)
        others = [name for name in names if name not in found]
        for name, common in zip(others, common_values(feed_for(data), others), strict=True):
            found[name] = {
                "count": common.total,
                "missing": index.n_rows - common.total,
                "common": [{"value": v, "count": n} for v, n in common.top(MOST_COMMON)],
                "count_error": common.error,
            }
    types = dict(zip(chosen.columns, map(str, chosen.dtypes), strict=True))
    facts = {
        "rows": index.n_rows,
        "partitions": data.npartitions,
        "feature_sets": index.n_feature_sets,
        "q": wanted,
        "columns": {name: {"type": types[name], **_NOTHING, **found[name]} for name in names},
    }
    return written(table, _table(facts)) if table else Result(facts, _lines(facts))


def _of_saved(asked: Asked, wanted: list[float], table: TableFile | None) -> Result:
    summary, types = summary_of(asked.sketch), asked.sketch.dtypes
    if summary.by:
        return _by_group(asked.answers, types, wanted, table)
    found = sketched_columns(asked.sketch, wanted).items()
    columns = {name: {"type": types[name], **_NOTHING, **own} for name, own in found}
    facts = {"rows": summary.n_rows, "q": wanted, "columns": columns}
    return written(table, _table(facts)) if table else Result(facts, _lines(facts))


def _figures(found: Answers) -> dict[str, Any]:
    """All but the quantiles, each shaped like `count`."""
    return {name: getattr(found, name) for name in ("count", "missing", "rank_error", *_MOMENTS)}


def sketched_columns(found: Sketch, wanted: list[float]) -> dict[Hashable, dict[str, Any]]:
    figures = {"quantiles": found.quantile(wanted).astype(object).to_numpy().T, **_figures(found)}
    columns = zip(found.columns, *figures.values(), strict=True)
    return {name: dict(zip(figures, own, strict=True)) for name, *own in columns}


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    columns = facts["columns"]
    sizes = {"row": facts["rows"], "column": len(columns), "partition": facts.get("partitions")}
    sizes["feature set"] = facts.get("feature_sets")
    yield ", ".join(counted(count, noun) for noun, count in sizes.items() if count is not None)
    rows = []
    for name, column in list(columns.items())[:MOST_ROWS]:
        figures: list[object] = [None] * (len(facts["q"]) + 3)
        if column["quantiles"] is not None:
            figures = [*map(value_text, column["quantiles"]), percent(column["rank_error"])]
            figures += map(value_text, (column["mean"], column["std"]))
        rows.append([name, column["type"], column["missing"], *figures])
    yield from table_lines(["column", "type", "missing", *_titles(facts["q"])], rows)
    if repeated := [item for item in list(columns.items())[:MOST_ROWS] if _repeats(item[1])]:
        yield "Most common values:"
    for name, column in repeated:
        listed = (
            f"'{shortened(own['value'], 30)}' {percent(own['count'] / column['count'])}"
            for own in column["common"][:MOST_SHOWN]
        )
        error = percent(column["count_error"] / column["count"])
        note = f" (each may be {error} more)" if column["count_error"] else ""
        yield f"  {shortened(name)}: {', '.join(listed)}{note}"
    if len(columns) > MOST_ROWS:
        yield f"and {len(columns) - MOST_ROWS:,} more columns: use --columns, --output or --json"


def _titles(wanted: list[float]) -> list[str]:
    return [*map(share_title, wanted), "rank error", "mean", "std"]


def _repeats(column: dict[str, Any]) -> bool:
    return bool(column["common"] and column["common"][0]["count"] > 1)


def _table(facts: dict[str, Any]) -> pd.DataFrame:
    """A row for each column."""
    columns, blank = facts["columns"], [None] * len(facts["q"])
    table = {"column": list(map(str, columns))}
    table |= {key: [own[key] for own in columns.values()] for key in ("type", "count", "missing")}
    rows = [blank if own["quantiles"] is None else own["quantiles"] for own in columns.values()]
    for at, share in enumerate(facts["q"]):
        table[share_title(share)] = _in_one_type([own[at] for own in rows])
    for key in ("rank_error", *_MOMENTS):
        table[key] = _in_one_type([own[key] for own in columns.values()])
    return pd.DataFrame(table)


def _in_one_type(cells: list[Any]) -> Any:
    return _by_row(pd.DataFrame([[np.nan if cell is None else cell for cell in cells]]))


def _by_group(
    found: Answers, types: pd.Series, wanted: list[float], table: TableFile | None
) -> Result:
    if table:
        return written(table, _group_table(found, types, wanted))
    return _groups(found, types, wanted)


def _group_table(found: Answers, types: pd.Series, wanted: list[float]) -> pd.DataFrame:
    """A row for each group and column."""
    others = _figures(found)
    figures = {name: others.pop(name) for name in ("count", "missing")}
    figures |= {share_title(share): found.quantile(share) for share in wanted} | others
    groups, named = figures["count"].index, {"column": types.index.astype(str), "type": types}
    table = {title: np.tile(each, len(groups)) for title, each in named.items()}
    table |= {title: _by_row(frame) for title, frame in figures.items()}
    return pd.concat([groups.repeat(len(types)).to_frame(index=False), pd.DataFrame(table)], axis=1)


def _by_row(frame: pd.DataFrame) -> Any:
    """All the cells, row after row, in a type that changes none."""
    if frame.dtypes.nunique() != 1:
        frame = frame.astype(float if fit_floats(frame).all() else object)
    if not frame.size:
        return pd.Series([], dtype=float)
    cells = pd.concat([column for _, column in frame.items()], ignore_index=True)
    order = np.arange(frame.size).reshape(frame.shape[::-1]).T.ravel()
    return cells.take(order).reset_index(drop=True)


def _groups(found: Answers, types: pd.Series, wanted: list[float]) -> Result:
    quantiles, figures, n = found.quantile(wanted), _figures(found), len(wanted)
    groups = figures["count"].index

    def facts() -> dict[str, Any]:
        columns = {}
        for at, (name, type_) in enumerate(types.items()):
            values = quantiles.iloc[:, at].astype(object).to_numpy().reshape(-1, n)
            others = (each.iloc[:, at] for each in figures.values())
            columns[name] = [
                {"type": type_, "quantiles": own, **dict(zip(figures, rest, strict=True))}
                for own, *rest in zip(values, *others, strict=True)
            ]
        return {"q": wanted, **group_facts(groups, {"columns": columns})}

    def cells(group: int, at: int) -> list[object]:
        own = {name: frame.iat[group, at] for name, frame in figures.items()}
        values = map(value_text, quantiles.iloc[group * n : (group + 1) * n, at].array)
        moments = map(value_text, (own["mean"], own["std"]))
        return [own["count"], own["missing"], *values, percent(own["rank_error"]), *moments]

    titles = ["count", "missing", *_titles(wanted)]
    sizes = f"{counted(len(groups), 'group')}, {counted(len(types), 'column')}"
    return Result(facts, [sizes, *group_lines(groups, types.index, titles, cells)])
