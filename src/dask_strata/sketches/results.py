"""What is known of each segment, as the series or frame that pandas would give."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns import types, values
from dask_strata.columns.ragged import Flags
from dask_strata.columns.types import Keys, Types
from dask_strata.errors import TooLargeError

#: The most groups x columns x quantiles of a result.
MOST_ANSWERS = 250_000_000


def check_answers(n_groups: float, n_columns: int, n_quantiles: int) -> None:
    """Data without keys is one group."""
    if n_groups * n_columns * n_quantiles <= MOST_ANSWERS:
        return
    each = f"{n_columns * n_quantiles:,} answers for {n_columns:,} columns"
    most = f"The most is {MOST_ANSWERS:,} answers in all"
    if n_groups == 1:
        raise TooLargeError(f"That is {each}. {most}. Ask for fewer columns or quantiles at once.")
    raise TooLargeError(
        f"There are {n_groups:,.0f} groups or more, each with {each}. {most}. "
        "Use coarser keys, fewer columns or fewer quantiles, or filter the rows."
    )


@dataclass(frozen=True, eq=False)
class Labels:
    """The names of segments.

    Results are for segments by points, such as quantiles. `points` is an index of those, or for a
    single point that is no axis of the result, the name of the series.
    """

    names: pd.Index
    types: Types
    #: None without groups.
    groups: pd.MultiIndex | None = None

    def numbers(self, found: Any, points: Any = None) -> Any:
        if self.groups is None and not isinstance(points, pd.Index):
            return pd.Series(found.ravel(), self.names, name=points, copy=True)
        index = self.index(points)
        return pd.DataFrame(
            found.reshape(len(self.names), len(index)).T, index, self.names, copy=True
        )

    def values(self, keys: Keys, known: Flags, points: Any = None) -> Any:
        """The values of `keys`. A segment that is not `known` has missing ones."""
        if self.groups is None:
            if isinstance(points, pd.Index):
                return values.table(self.names, self.types, keys, known, points)
            return values.row(self.names, self.types, keys[:, 0], known, points)
        index = self.index(points)
        shape = len(self.names), len(index)
        if known.all():
            typed = self.types != types.NULL
            return values.table(self.names, self.types, keys.reshape(shape), typed, index)
        blank = np.repeat(~known, keys.shape[1]).reshape(shape)
        return _with_blanks(self.names, self.types, keys.reshape(shape).copy(), blank, index)

    def index(self, points: Any) -> pd.Index:
        """The rows of a result."""
        groups = self.groups
        if groups is None:
            return points
        if not isinstance(points, pd.Index):
            return groups.get_level_values(0) if groups.nlevels == 1 else groups
        codes, level = pd.factorize(points, use_na_sentinel=False)
        each = [np.repeat(own, len(points)) for own in groups.codes]
        last = np.tile(codes.astype(np.min_scalar_type(-len(points) - 1)), len(groups))
        return pd.MultiIndex(
            [*groups.levels, level], [*each, last], names=[*groups.names, None],
            verify_integrity=False,
        )  # fmt: skip


def distinct_names(given: Sequence[Hashable]) -> list[Hashable]:
    """A column of the data may have the name of one of ours. The last keeps it."""
    names: dict[Hashable, None] = {}
    for name in reversed(given):
        while name in names:
            name = f"{name}_"
        names[name] = None
    return list(reversed(names))


def flat_frame(found: pd.DataFrame) -> pd.DataFrame:
    """The answers for a list of quantiles, with their index as columns: the keys, and then `q`."""
    names = distinct_names([*found.index.names[:-1], "q", *found.columns])[: found.index.nlevels]
    labels = found.index.set_names(range(len(names))).to_frame(index=False).set_axis(names, axis=1)
    return pd.concat([labels, found.reset_index(drop=True)], axis=1)


def _with_blanks(names: pd.Index, kinds: Types, keys: Keys, blank: Flags, index: Any) -> Any:
    """Whole numbers beside missing ones become floats as in pandas, unless that changes one."""
    kinds, holed, masked = kinds.copy(), blank.any(axis=1), []
    for type_, has_holes, columns in types.by_type(kinds, holed.astype(object)):
        own, family = keys[columns], types.family(type_)
        if not has_holes or type_ == types.NULL:
            continue
        if family in ("timestamp", "duration"):
            keys[columns] = np.where(blank[columns], types.LOWEST, own)
            continue
        own = np.where(blank[columns], types.zero_key(type_), own)
        fits = np.full(len(columns), types.is_number(type_))
        if fits.any():
            fits &= ~types.changed_by(own.ravel(), type_, "float64").reshape(own.shape).any(axis=1)
            kinds[columns[fits]] = wide = type_ if family == "float" else "float64"
            floats = types.rekey(own[fits], type_, wide)
            own[fits] = np.where(blank[columns[fits]], types.keys_of(np.array(np.nan)), floats)
        keys[columns] = own
        masked += columns[~fits].tolist()
    frame = values.table(names, kinds, keys, kinds != types.NULL, index)
    for column in masked:
        series = frame.iloc[:, column]
        series = series if series.dtype == object else series.convert_dtypes()
        frame.isetitem(column, series.mask(blank[column]).array)
    return frame
