"""The stored form of a settled summary by group."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_strata import storage
from dask_strata.columns.ragged import Ragged
from dask_strata.sketches.groups.keys import GroupKey, KeyColumns
from dask_strata.sketches.groups.periods import Period
from dask_strata.sketches.groups.summary import GroupSummary, RowCounts
from dask_strata.sketches.table import TableSummary


def pack(summary: GroupSummary) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """What the manifest says of each key, and the parts besides those of any sketch."""
    by, parts = pack_keys(summary.by, summary.keys)
    return by, parts | {
        "rows": summary.row_counts.rows,
        "value_offsets": summary.values.offsets,
        "values": summary.values.arrays[0],
    }


def pack_keys(
    keys: Sequence[GroupKey], columns: KeyColumns
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    parts = {"groups": pa.table({str(i): column for i, column in enumerate(columns)})}
    by = []
    for i, key in enumerate(keys):
        period = key.period and asdict(key.period)
        ordered = key.categories and bool(key.categories.ordered)
        [name] = storage.names_to_json([key.name])
        by.append({"name": name, "period": period, "ordered": ordered, "timed": key.timed})
        if key.categories is not None:
            parts[f"categories_{i}"] = pa.table({"0": pa.array(key.categories.categories)})
    return by, parts


def unpack_keys(by: list[Mapping[str, Any]], parts: Any) -> tuple[tuple[GroupKey, ...], KeyColumns]:
    keys = []
    for i, key in enumerate(by):
        [name], categories = storage.names_from_json([key["name"]]), None
        if key["ordered"] is not None:
            levels = pd.Index(parts[f"categories_{i}"][0].to_pandas()).rename(None)
            categories = pd.CategoricalDtype(levels, key["ordered"])
        period = key["period"] and Period(**key["period"])
        keys.append(GroupKey(name, period, categories, key.get("timed", bool(period))))
    return tuple(keys), [column.combine_chunks() for column in parts["groups"].columns]


def unpack(table: TableSummary, by: list[Mapping[str, Any]], parts: Any) -> GroupSummary:
    return GroupSummary(
        *unpack_keys(by, parts), table.names,
        table.types, Ragged(parts["value_offsets"], (np.asarray(parts["values"]),)),
        table.entries if table.entries.size else None,
        RowCounts(parts["rows"], table.count, table.missing), table.n_rows, table.eps,
        table.nonzero, table.leaves, table.weighted, table.rounding,
    )  # fmt: skip
