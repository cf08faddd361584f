"""Results by group, as `describe` and `quantile` print them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import Any

import pandas as pd

from dask_strata.pipelines.cli.common import MOST_ROWS, check_columns, table_lines
from dask_strata.pipelines.cli.names import split_keys
from dask_strata.pipelines.dataset import Dataset
from dask_strata.pipelines.grouping import group_keys
from dask_strata.pipelines.views.text import key_text


def keys_given(data: Dataset, by: Sequence[str]) -> list[Any] | None:
    """The `by` that the flags stand for, if any."""
    if keys := split_keys(data.columns, by):
        check_columns(data, *(str(key.name) for key in group_keys(keys)))
    return keys or None


def key_rows(groups: pd.Index) -> Iterator[tuple[Any, ...]]:
    return zip(*(groups.get_level_values(i) for i in range(groups.nlevels)), strict=True)


def group_facts(groups: pd.Index, figures: dict[str, dict[Any, Any]]) -> dict[str, Any]:
    """For JSON: each group's key and, under each title of `figures`, its item of each column."""
    records = [
        {
            "key": dict(zip(groups.names, key, strict=True)),
            **{
                title: {name: items[number] for name, items in columns.items()}
                for title, columns in figures.items()
            },
        }
        for number, key in enumerate(key_rows(groups))
    ]
    return {"by": list(groups.names), "groups": records}


def group_lines(
    groups: pd.Index,
    columns: pd.Index,
    titles: Sequence[str],
    cells: Callable[[int, int], Sequence[object]],
) -> Iterator[str]:
    """A line for each of the first groups and columns, with the `cells` of their positions."""
    keys = [list(map(key_text, key)) for key in key_rows(groups[:MOST_ROWS])]
    places = islice(product(range(len(keys)), range(len(columns))), MOST_ROWS)
    rows = ([*keys[group], str(columns[at]), *cells(group, at)] for group, at in places)
    header = [*map(key_text, groups.names), "column", *titles]
    yield from table_lines(header, rows, n_names=groups.nlevels + 1)
    if (more := len(groups) * len(columns) - MOST_ROWS) > 0:
        yield f"and {more:,} more lines: use --output or --json"
