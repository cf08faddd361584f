"""Sums, means and standard deviations, from a row of moments for each segment."""

from dataclasses import replace
from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.ragged import Flags, Floats
from dask_strata.columns.types import Keys
from dask_strata.sketches.host import HostKernels
from dask_strata.sketches.moments import SQUARES, SUM, SUM_REST, WEIGHT
from dask_strata.sketches.results import Labels

_INSTANTS = ("timestamp", "date", "time")
_UNITS = ("ns", "us", "ms", "s")


def sums(labels: Labels, rows: Floats, *, weighted: bool) -> Any:
    """A sum that its type cannot hold is a float, or a duration in a coarser unit."""
    found = _Answers(labels, rows)
    for type_, columns in types.by_type(labels.types):
        family, unit, _ = types.parts(type_)
        if family in _INSTANTS:
            continue
        choices = ["float64"]
        if family == "duration":
            choices = [f"duration[{each}]" for each in _UNITS[_UNITS.index(unit) :]]
        elif family in ("bool", "int", "uint", "decimal") and not weighted:
            choices.insert(0, type_ if family == "decimal" or type_ == "uint64" else "int64")
        for choice in choices:
            lacking = found.put(columns, type_, choice)
            columns = columns[lacking]
    return found.shaped()


def means(labels: Labels, rows: Floats) -> Any:
    found = _Answers(labels, HostKernels().scale(rows, np.ones(len(rows)), rows[:, WEIGHT]))
    for type_, columns in types.by_type(labels.types):
        family = types.family(type_)
        own = type_ if family in (*_INSTANTS, "duration") else "float64"
        found.put(columns, type_, "timestamp[s]" if family == "date" else own)
    return found.shaped()


def deviations(labels: Labels, rows: Floats) -> Any:
    spread, freedom = np.zeros_like(rows), rows[:, WEIGHT] - 1
    spread[:, SUM] = np.sqrt(rows[:, SQUARES]) / np.sqrt(np.where(freedom > 0, freedom, np.nan))
    found = _Answers(labels, spread)
    for type_, columns in types.by_type(labels.types):
        family, unit, _ = types.parts(type_)
        own = f"duration[{unit if unit in _UNITS else 's'}]"
        found.put(columns, type_, own if family in (*_INSTANTS, "duration") else "float64")
    return found.shaped()


class _Answers:
    """The sums of some rows of moments, as keys of the types that are chosen for their columns."""

    def __init__(self, labels: Labels, rows: Floats) -> None:
        shape = len(labels.names), 1 if labels.groups is None else len(labels.groups)
        self._labels, self._rows = labels, rows.reshape(*shape, 4)
        self._types = np.full(shape[0], "float64", object)
        self._keys, self._known = np.zeros(shape, np.int64), np.zeros(shape, bool)

    def put(self, columns: Any, source: str, target: str) -> Flags:
        """Answer in the type `target`. Returns which of the columns it cannot wholly hold."""
        rows, old, new = self._rows[columns], types.step(source), types.step(target)
        if old != new:
            flat = rows.reshape(-1, 4)
            factors = (
                np.full(len(flat), max(a // b, 1.0), float) for a, b in ((old, new), (new, old))
            )
            rows = HostKernels().scale(flat, *factors).reshape(rows.shape)
        if target == "float64":
            keys, known = types.keys_of(rows[..., SUM]), ~np.isnan(rows[..., SUM])
        else:
            keys, known = _nearest_keys(rows[..., SUM], rows[..., SUM_REST], target)
        self._types[columns], self._keys[columns], self._known[columns] = target, keys, known
        return np.asarray(~known.all(axis=1))

    def shaped(self) -> Any:
        kinds, keys = self._types, self._keys
        if self._labels.groups is None and {*kinds} == {"int64", "float64"}:
            # One series holds them all, as floats unless that changes one.
            whole = kinds == "int64"
            if not types.changed_by(keys[whole, 0], "int64", "float64").any():
                keys[whole], kinds[whole] = types.rekey(keys[whole], "int64", "float64"), "float64"
        return replace(self._labels, types=kinds).values(keys.reshape(-1, 1), self._known.ravel())


def _nearest_keys(high: Floats, low: Floats, type_: str) -> tuple[Keys, Flags]:
    """The keys of the whole numbers nearest to `high + low`, and which of them the type holds."""
    lowest = 0.0 if type_ == "uint64" else -(2.0**63)
    with np.errstate(invalid="ignore"):
        held = ((high - lowest) + low >= 0) & ((high - (lowest + 2.0**64)) + low < -0.5)
    high, low = np.where(held, high, 0), np.where(held, low, 0)
    # Both halves are exact, and their sum wraps to where a key lies.
    upper = np.rint(high / 2.0**32)
    lower = np.rint((high - upper * 2.0**32) + low)
    return ((upper.astype(np.int64) << 32) + lower.astype(np.int64)) ^ types.zero_key(type_), held
