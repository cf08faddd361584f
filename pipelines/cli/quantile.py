"""`dask-strata quantile`."""

from collections.abc import Sequence

import pandas as pd

from dask_strata import checks
from dask_strata.pipelines.cli.common import (
    Result,
    check_columns,
    column_names,
    shares,
    table_lines,
)
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset
from dask_strata.pipelines.exact import exact_quantile
from dask_strata.pipelines.ordered import ordered_columns
from dask_strata.sketches.exact.methods import METHODS


def quantile(
    session: Session,
    data: Dataset,
    q: Sequence[str],
    columns: Sequence[str],
    weights: str | None,
    method: str,
    nonzero: bool,
) -> Result:
    wanted, names = shares(q), column_names(data, columns) or None
    check_columns(data, weights)
    checks.choice("--method", method, METHODS)
    if names:
        ordered_columns(data, names, weights)
    with session.working():
        found = exact_quantile(
            data, wanted, columns=names, weights=weights, method=method, nonzero=nonzero
        )
    values = {name: list(column.array) for name, column in found.items()}
    # An exact answer is shown with all of its digits.
    rows = ([name, *(None if pd.isna(v) else str(v) for v in row)] for name, row in values.items())
    lines = table_lines(["column", *(f"{share * 100:.12g}%" for share in wanted)], rows)
    return Result({"q": wanted, "method": method, "quantiles": values}, lines)
