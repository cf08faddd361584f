"""The argument of `cdf` as keys: points for all segments, or a threshold for each by its labels."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dask_strata.columns import types, values
from dask_strata.columns.ragged import Flags, Floats, Ints
from dask_strata.columns.types import Keys
from dask_strata.errors import InvalidTypeError, InvalidValueError, listing
from dask_strata.partition import name_index
from dask_strata.sketches.results import Labels, check_answers


class _Asked(NamedTuple):
    columns: Ints
    points: pd.Series
    #: For those columns by groups by answers, a position among `points`, or -1. An axis may be 1.
    chosen: Ints


def thresholds(x: Any, labels: Labels, has_values: Flags) -> tuple[Keys, Floats, Any]:
    """For segments by answers, a key and what its share counts: 1, 0 or NaN. Then their labels."""
    parts, title = _asked(x, labels)
    n_groups = 1 if labels.groups is None else len(labels.groups)
    shape = len(labels.names), n_groups, len(title) if isinstance(title, pd.Index) else 1
    check_answers(n_groups, shape[0], shape[2])
    keys, factors = np.zeros(shape, np.int64), np.full(shape, np.nan)
    filled = np.asarray(has_values.reshape(shape[:2]).any(axis=1))
    for columns, points, chosen in parts:
        blank = np.append(points.isna(), True)  # One more point, which is missing, stands at -1.
        used, known = np.zeros_like(blank), blank.copy()
        for type_, own in types.by_type(labels.types[columns]):
            if type_ != types.NULL:
                at = chosen if len(chosen) == 1 else chosen[own]
                floors, counts = np.zeros(len(used), np.int64), np.full(len(used), np.nan)
                some = np.unique(at[~blank[at]])
                floors[some], counts[some] = _floors(points.iloc[some], type_)
                keys[columns[own]], factors[columns[own]] = floors[at], counts[at]
                used[at] |= filled[columns[own]].any()
                known |= ~np.isnan(counts)
        for point in points[(used & ~known)[:-1]].iloc[:1]:
            whom = "any column of the sketch" if title is not None else "the column that it is for"
            raise InvalidTypeError(f"{point!r} cannot be compared with {whom}.")
    flat = shape[0] * shape[1], shape[2]
    return keys.reshape(flat), factors.reshape(flat), title


def _asked(x: Any, labels: Labels) -> tuple[list[_Asked], Any]:
    everywhere = np.arange(len(labels.names))
    if isinstance(x, pd.DataFrame):
        return _of_frame(x, labels)
    if isinstance(x, Mapping | pd.Series):
        given = x if isinstance(x, pd.Series) else pd.Series([*x.values()], name_index(x), object)
        index, sure = given.index, isinstance(x, Mapping)
        matches = [_columns(index, labels, sure)[:, None, None], _groups(index, labels, sure)[None]]
        # The most labels decide, so a group may have a column's name.
        chosen = max(matches, key=lambda each: len(np.unique(each[each >= 0])))
        if (chosen >= 0).any():
            return [_Asked(everywhere, given, chosen)], None
        if not len(everywhere) * matches[1].size and not isinstance(given.index, pd.RangeIndex):
            return [], None  # An empty sketch has no labels to match.
        if isinstance(x, Mapping):
            raise _unmatched(given.index, "no column or group")
    is_list = pd.api.types.is_list_like(x)
    points = list(x) if is_list else [x]
    chosen = np.arange(len(points))[None, None]
    title = pd.Index(points) if is_list else x
    return [_Asked(everywhere, pd.Series(points, dtype=object), chosen)], title


def _of_frame(x: pd.DataFrame, labels: Labels) -> tuple[list[_Asked], Any]:
    """Without groups, its rows are a list of points for each column."""
    places = _columns(x.columns, labels, sure=True)
    if len(places) and (places < 0).all():
        raise _unmatched(x.columns, "no column")
    rows, title = np.arange(len(x))[None], x.index.to_flat_index()
    if labels.groups is not None:
        rows, title = _groups(x.index, labels, sure=True), None
        if len(rows) and (rows < 0).all():
            raise _unmatched(x.index, "no group")
    parts, columns = [], np.flatnonzero(places >= 0)
    for _, own in types.by_type(x.dtypes.astype(str).to_numpy(object)[places[columns]]):
        points = pd.concat([x.iloc[:, at] for at in places[columns[own]]], ignore_index=True)
        chosen = np.where(rows < 0, -1, np.arange(len(own))[:, None, None] * len(x) + rows)
        parts.append(_Asked(columns[own], points, chosen))
    return parts, title


def _unmatched(given: pd.Index, what: str) -> InvalidValueError:
    return InvalidValueError(
        f"The thresholds' labels, {listing(given) or 'none'}, name {what} of the sketch."
    )


def _columns(given: pd.Index, labels: Labels, sure: bool) -> Ints:
    """For each column, its position in `given`, or -1."""
    return _places([given.to_flat_index()], [labels.names.to_flat_index()], [slice(None)], sure)


def _groups(given: pd.Index, labels: Labels, sure: bool) -> Ints:
    """Likewise for groups, as a column. `given` may have only some of the keys."""
    groups = labels.groups
    if groups is None:
        return np.full((1, 1), -1)
    if given.nlevels == 1 and len(given) and all(isinstance(each, tuple) for each in given):
        given = pd.MultiIndex.from_tuples(given)
    names = list(groups.names)
    if all(name in names for name in given.names):
        choices = [[names.index(name) for name in given.names]]
    else:
        choices = [list(each) for each in combinations(range(len(names)), given.nlevels)]
    own = [given.get_level_values(i) for i in range(given.nlevels)]
    found = [
        _places(own, [groups.levels[i] for i in keys], [groups.codes[i] for i in keys], sure)
        for keys in choices
    ]
    found = [each for each in found if (each >= 0).any()]
    if len(found) > 1:
        raise InvalidValueError(
            f"The thresholds' labels fit more than one of the keys {listing(names)}. Give a Series "
            "whose index is named after the key."
        )
    return (found[0] if found else np.full(len(groups), -1))[:, None]


def _places(given: list[pd.Index], levels: list[pd.Index], codes: list[Any], sure: bool) -> Ints:
    """For each item, which has its `codes` in the `levels`, the row of `given` that equals it.

    Unless one is `sure` that they are labels, those of a table's rows are none.
    """
    found = []
    for own, level in zip(given, levels, strict=True):
        blank = np.append(np.flatnonzero(level.isna()), -1)[0]
        at = np.where(own.isna(), blank, level.get_indexer(own))
        are_rows = not sure and len(given) == 1 and _numbers_rows(own, at, len(level))
        found.append(np.full_like(at, -1) if are_rows else at)
    rows = np.flatnonzero(np.min(found, axis=0) >= 0)
    known = pd.MultiIndex.from_arrays([at[rows] for at in found])
    if not known.is_unique:
        label = [own[rows[known.duplicated()][0]] for own in given]
        raise InvalidValueError(f"There are two thresholds for {listing(label)}.")
    items = [np.arange(len(level))[own] for level, own in zip(levels, codes, strict=True)]
    return np.asarray(np.append(rows, -1)[known.get_indexer(pd.MultiIndex.from_arrays(items))])


def _numbers_rows(index: pd.Index, places: Ints, n_labels: int) -> bool:
    """Whether an index that has these `places` among some labels only meets them by chance."""
    if isinstance(index, pd.RangeIndex):
        return not len(index) == n_labels == (places >= 0).sum()
    return index.name is None and index.dtype.kind in "iuf" and bool((places < 0).any())


def _floors(points: pd.Series, type_: str) -> tuple[Keys, Floats]:
    """`values.floor_key` of each point. It counts 0 below the type's range, and NaN if it has none.

    Numbers that float64 keeps, and times of the very type, are done all at once.
    """
    keys, counts = np.zeros(len(points), np.int64), np.ones(len(points))
    own, family, rest = types.of_dtype(points.dtype), types.family(type_), np.arange(len(points))
    if own == type_ and family in ("timestamp", "duration") and hasattr(points.array, "asi8"):
        return points.array.asi8, counts
    if types.is_number(own) and types.is_number(type_) and type_ != "float16":
        floats = points.to_numpy(np.float64)
        plain = np.abs(floats) < 2**53
        floats, rest = np.where(plain, floats, 0), rest[~plain]
        if family == "float":
            keys = types.keys_of(floats.astype(type_) if types.family(own) == "float" else floats)
        else:
            keys = np.floor(floats).astype(np.int64)
            counts[(keys < 0) & (type_ == "uint64")] = 0
            keys = keys ^ types.zero_key(type_)
    for at, point in zip(rest, points.iloc[rest], strict=True):
        floor = values.floor_key(point, type_)
        counts[at] = np.nan if floor is None else floor >= types.LOWEST
        keys[at] = min(max(floor or 0, types.LOWEST), types.HIGHEST)
    return keys, counts
