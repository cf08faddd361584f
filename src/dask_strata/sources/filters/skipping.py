"""The files and row groups that cannot match a filter, told without reading their values.

What is skipped is proven to have no matching row. Whatever is in doubt is read.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from dask_strata.columns import widening
from dask_strata.columns.ragged import Flags
from dask_strata.errors import InvalidTypeError
from dask_strata.partition import Schema, Selection
from dask_strata.sources.delta.rows import DeltaRows
from dask_strata.sources.files import File
from dask_strata.sources.filters import literals
from dask_strata.sources.filters.conditions import Condition, Filter
from dask_strata.sources.parquet import RowGroups
from dask_strata.sources.pieces import PlacedSpan
from dask_strata.sources.runs import Bounds, NoRows, hive_columns

_MAYBE = np.ones(1, bool)


def files_to_open(files: Sequence[File], filter: Filter) -> list[File]:
    """The files whose hive folders allow a match."""
    names, verdicts = filter.names.tolist(), {}
    for file in files:
        if file.hive not in verdicts:
            constants = hive_columns(file, 1, names)
            verdicts[file.hive] = _may_match(filter, constants, {}).all()
    return [file for file in files if verdicts[file.hive]]


def spans_to_read(spans: Sequence[PlacedSpan], filter: Filter, schema: Schema) -> list[PlacedSpan]:
    """What remains of `spans`: one without rows if nothing does."""
    tested = Selection.of(schema, filter.names[schema.find(filter.names) >= 0])
    kinds = dict(
        zip(tested.schema.names, map(widening.arrow_type, tested.schema.dtypes), strict=True)
    )
    kept = []
    for placed in spans:
        span, held = placed.span, placed.columns.wanted(tested)
        held |= placed.matrix.wanted(tested) if placed.matrix else {}
        constants = {name: pa.nulls(1) for name in filter.names if name not in held}
        constants |= _as(hive_columns(span.file, 1, list(held)), kinds)
        bounds = span.bounds if isinstance(span, RowGroups | DeltaRows) else {}
        flags = _may_match(filter, constants, _widened(bounds, kinds))
        if span.n_rows and flags.any():
            span = span.keeping(flags) if isinstance(span, RowGroups | DeltaRows) else span
            kept += [replace(placed, span=span)] if span.n_rows else []
    return kept or [replace(spans[0], span=NoRows(spans[0].span.file), matrix=None)]


def _as(columns: Mapping[Any, Any], kinds: Mapping[Hashable, pa.DataType]) -> dict[Any, Any]:
    """The columns in the dataset's types, in which rows are compared. Reading reports a misfit."""
    try:
        return {name: widening.widened(values, kinds[name]) for name, values in columns.items()}
    except pa.ArrowException:
        return {}


def _widened(bounds: Mapping[str, Bounds], kinds: Mapping[Hashable, Any]) -> dict[Any, Bounds]:
    ends = _as({name: each.ends for name, each in bounds.items()}, kinds)
    return {name: replace(bounds[name], ends=values) for name, values in ends.items()}


def _may_match(filter: Filter, constants: Mapping[Any, Any], bounds: Mapping[Any, Bounds]) -> Flags:
    """One flag for each part that `bounds` describe, or one for all."""

    def test(condition: Condition) -> Flags:
        try:
            if condition.name in constants:
                return condition.matches(constants[condition.name])
            return (
                _within(condition, bounds[condition.name]) if condition.name in bounds else _MAYBE
            )
        except InvalidTypeError:
            # A folder's type need not be the dataset's, against which the filter is checked.
            return _MAYBE

    return filter.combine(test)


def _within(condition: Condition, bounds: Bounds) -> Flags:
    if condition.operator in ("is", "is not"):
        return bounds.may_be_missing if condition.operator == "is" else bounds.may_be_present
    ends, n_parts = literals.comparable(bounds.ends), len(bounds.may_be_present)
    known = literals.present(ends).reshape(2, n_parts).all(axis=0)
    if not known.any():
        return bounds.may_be_present
    low, high = ends[:n_parts].filter(known), ends[n_parts:].filter(known)
    possible = np.array(~known)
    if condition.operator[0] in "<>":
        possible[known] = condition.matches(low if condition.operator[0] == "<" else high)
    elif condition.operator == "in":
        members = _sorted_members(condition, ends.type)
        possible[known] = members.searchsorted(low.to_numpy()) < members.searchsorted(
            high.to_numpy(), "right"
        )
    else:
        possible[known] = (low.to_numpy() != high.to_numpy()) | condition.matches(low)
    return possible & bounds.may_be_present


@lru_cache(maxsize=16)
def _sorted_members(condition: Condition, kind: pa.DataType) -> Any:
    return np.sort(condition.members(kind).to_numpy(zero_copy_only=False))
