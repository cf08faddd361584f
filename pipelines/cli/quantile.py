"""`dask-strata quantile`."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from dask_strata import checks
from dask_strata.pipelines.cli.common import (
    Result,
    check_columns,
    column_names,
    shares,
    table_lines,
    written,
)
from dask_strata.pipelines.cli.groups import group_facts, group_lines, keys_given
from dask_strata.pipelines.cli.saved import Saved, refuse_rolling
from dask_strata.pipelines.cli.tables import TableFile
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.describing import share_title
from dask_strata.pipelines.exact import exact_quantile
from dask_strata.pipelines.ordered import ordered_names
from dask_strata.pipelines.views.text import percent, value_text
from dask_strata.sketches.exact.methods import METHODS
from dask_strata.sketches.results import flat_frame


def quantile(
    session: Session,
    data: Dataset | Saved,
    q: Sequence[str],
    columns: Sequence[str],
    by: Sequence[str],
    rolling: str | None,
    weights: str | None,
    method: str,
    nonzero: bool,
    table: TableFile | None,
) -> Result:
    wanted = shares(q)
    checks.choice("--method", method, METHODS)
    if isinstance(data, Saved):
        asked = data.asked(columns, by, rolling)
        found = asked.answers.quantile(wanted, method=method)
        errors = asked.answers.rank_error_at(wanted, method=method)
        if not table:
            return _shown(found, errors, wanted, method).headed(asked.heading)
        result, worst = written(table, flat_frame(found)), errors.to_numpy().max(initial=0)
        lines = [*result.lines, f"The rank error is at most {percent(worst)}."]
        return Result({**result.facts, "rank_error": worst}, lines)
    refuse_rolling(rolling)
    names, keys = column_names(data, columns) or None, keys_given(data, by)
    check_columns(data, weights)
    key_names = [getattr(key, "key", key) for key in keys or ()]
    ordered_names(feed_for(data), names, weights, besides=key_names)
    with session.working():
        found = exact_quantile(
            data, wanted, columns=names, by=keys, weights=weights, method=method, nonzero=nonzero
        )
    return written(table, flat_frame(found)) if table else _shown(found, None, wanted, method)


def _shown(
    found: pd.DataFrame, errors: pd.DataFrame | None, wanted: list[float], method: str
) -> Result:
    """Exact answers have no `errors`. A line shows the largest of its own."""
    asked, n = {"q": wanted, "method": method}, len(wanted)
    frames = {"quantiles": found} | ({} if errors is None else {"rank_errors": errors})
    titles = [*map(share_title, wanted), *["rank error"] * (errors is not None)]

    def cells(group: int, column: int) -> list[str]:
        own = slice(group * n, (group + 1) * n), column
        error = [] if errors is None else [percent(errors.iloc[own].max())]
        return [*map(value_text, found.iloc[own].array), *error]

    if found.index.nlevels == 1:
        lists = {
            title: {name: list(column.array) for name, column in frame.items()}
            for title, frame in frames.items()
        }
        rows = ([name, *cells(0, at)] for at, name in enumerate(found.columns))
        return Result(asked | lists, table_lines(["column", *titles], rows))
    groups = found.index[::n].droplevel(-1)

    def facts() -> dict[str, Any]:
        lists = {
            title: {
                name: own.astype(object).to_numpy().reshape(-1, n) for name, own in frame.items()
            }
            for title, frame in frames.items()
        }
        return asked | group_facts(groups, lists)

    return Result(facts, group_lines(groups, found.columns, titles, cells))
