"""`sketch` and `Sketch`: quantiles with a proven error, from one pass over the data."""

import threading
from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np
import pandas as pd
from dask.delayed import Delayed

from dask_strata import checks, storage
from dask_strata.columns import types, values
from dask_strata.columns.ragged import Flags, Floats, Ragged
from dask_strata.errors import InvalidTypeError, InvalidValueError
from dask_strata.graphs.layers import then
from dask_strata.graphs.sketching import summary_graph
from dask_strata.partition import Schema
from dask_strata.pipelines.dataset import feed_for, open_dataset
from dask_strata.pipelines.ordered import keep_ordered, ordered_columns, summary_of
from dask_strata.pipelines.roles import feature_names
from dask_strata.pipelines.views.hook import HtmlView
from dask_strata.sketches import merging, stored
from dask_strata.sketches.alignment import align
from dask_strata.sketches.drift import ks_distance
from dask_strata.sketches.table import TableSummary

#: Held only to replace a sketch's levels. A thread that finds them replaced merges again.
_REPLACING = threading.Lock()


def sketch(
    data: Any,
    *,
    columns: Hashable | Iterable[Hashable] | None = None,
    weights: Any = None,
    eps: float = 1e-3,
    nonzero: bool = False,
) -> Delayed:
    """Summarise the ordered columns of `data`. Call `.compute()` on the result for a `Sketch`.

    Parameters
    ----------
    data : anything that `open_dataset` takes
    columns : names, default every number, boolean, date, time and duration column
    weights : a column's name, or one finite, non-negative value for each row
    eps : the most rank error allowed, as a share of a column's weight, from 1e-6 to 1
    nonzero : whether to leave zeros out
    """
    eps = checks.number("eps", eps, merging.MIN_EPS, merging.MAX_EPS)
    root = summary_graph(ordered_columns(data, columns, weights), eps, nonzero=bool(nonzero))
    return then(root, "sketch", _finished, columns is not None).delayed()


def _finished(summary: TableSummary, named: bool) -> "Sketch":
    return Sketch._of(keep_ordered(summary, named=named))


def checked_quantiles(q: Any) -> Floats:
    """`q` as an array of no axis or one."""
    try:
        shares = np.asarray(q if np.isscalar(q) or hasattr(q, "shape") else list(q), np.float64)
    except (TypeError, ValueError):
        shares = np.array(np.nan)
    if shares.ndim > 1 or not ((shares >= 0) & (shares <= 1)).all():
        raise InvalidValueError(f"q must be a number from 0 to 1, or a list of them, not {q!r}.")
    return shares


def shaped(
    names: pd.Index, types_: Any, keys: Any, known: Flags, q: Floats
) -> pd.DataFrame | pd.Series:
    """`keys`, columns by quantiles, in the shape that `DataFrame.quantile` gives for `q`."""
    if q.ndim == 0:
        return values.row(names, types_, keys[:, 0], known, float(q))
    return values.table(names, types_, keys, known, pd.Index(q))


class Sketch(HtmlView):
    """Quantiles of many columns, each an observed value within `eps` of the rank asked for.

    Make one with `sketch`, or start with an empty one and `update` it.
    """

    #: Some levels, and their union. `update` replaces the list of levels, and never changes it.
    _collapsed: tuple[object, TableSummary | None] = None, None

    def __init__(self, *, eps: float = 1e-3, nonzero: bool = False) -> None:
        eps = checks.number("eps", eps, merging.MIN_EPS, merging.MAX_EPS)
        self._levels = [TableSummary.empty(eps, nonzero=bool(nonzero))]

    @classmethod
    def _of(cls, summary: TableSummary) -> Self:
        made = cls()
        made._levels = [summary]
        return made

    @property
    def _summary(self) -> TableSummary:
        # The levels stay as they are, so that asking does not change later answers.
        levels, (source, collapsed) = self._levels, self._collapsed
        if collapsed is None or source is not levels:
            self._collapsed = levels, (collapsed := merging.combine(levels))
        return collapsed

    def update(self, data: Any, *, weights: Any = None) -> Self:
        """Add rows, in place. Columns unite by name. After an error, nothing has changed.

        Several threads may update one sketch at once.
        """
        data = open_dataset(data)
        added = summary_of(ordered_columns(data, None, weights), self.eps, nonzero=self.nonzero)
        added = keep_ordered(added, named=False)
        left_out = feature_names(feed_for(data), {"weights": weights}).difference(
            added.names, False
        )
        while True:
            before = self._levels
            for level in before:
                for name in left_out.intersection(level.names[level.has_values]):
                    raise InvalidTypeError(
                        f"Column {name!r} has quantiles in the sketch, but is {data.dtypes[name]} "
                        "in the new rows. Convert it, or drop it to count those rows as missing."
                    )
            levels = merging.carried(before, added)
            # A clash of types must show now, not when the levels come to be merged.
            align(levels)
            with _REPLACING:
                if self._levels is before:
                    self._levels, self._collapsed = levels, (None, None)
                    return self

    def merge(self, other: "Sketch") -> "Sketch":
        """A new sketch of the rows of both, with the larger `eps`. Columns unite by name."""
        if not isinstance(other, Sketch):
            raise InvalidTypeError(f"A sketch merges with a Sketch, not {type(other).__name__}.")
        return Sketch._of(merging.combine([self._summary, other._summary]))

    def quantile(self, q: Any = 0.5) -> pd.DataFrame | pd.Series:
        """A series by column for one `q`, or a frame with a row for each of a list.

        Values are observed ones, as with NumPy's `inverted_cdf`. pandas interpolates by default,
        which `exact_quantile(method="linear")` reproduces.
        """
        summary, shares = self._summary, checked_quantiles(q)
        keys, _ = summary.quantiles(shares.ravel())
        return shaped(summary.names, summary.types, keys, summary.has_values, shares)

    def rank_error_at(self, q: Any = 0.5) -> pd.DataFrame | pd.Series:
        """The proven error of `quantile(q)`, in its shape, as a share of each column's weight.

        It is at most `eps * min(1, 20 * min(q, 1 - q))`, unless rows came from a sketch that was
        stored before tails had a bound of their own.
        """
        summary, shares = self._summary, checked_quantiles(q)
        _, errors = summary.quantiles(shares.ravel())
        if shares.ndim == 0:
            return pd.Series(errors[:, 0], summary.names, name=float(shares))
        return pd.DataFrame(errors.T, pd.Index(shares), summary.names)

    def cdf(self, x: Any) -> pd.DataFrame | pd.Series:
        """The share of weight at or below `x`, within `rank_error`, shaped like `quantile`.

        It is NaN for a column that `x` cannot be compared with, such as a date with a number.
        """
        summary = self._summary
        points = list(x) if pd.api.types.is_list_like(x) else [x]
        keys = np.zeros((len(summary.names), len(points)), np.int64)
        factors = np.full(keys.shape, np.nan)
        known = np.array([pd.isna(point) is True for point in points], bool)
        blank = known.copy()
        for type_, columns in types.by_type(summary.types):
            if type_ == types.NULL:
                continue
            floors = [
                None if b else values.floor_key(p, type_)
                for p, b in zip(points, blank, strict=True)
            ]
            rows = np.flatnonzero([floor is not None for floor in floors])
            known[rows] = True
            wide = np.array(floors, object)[rows]
            keys[np.ix_(columns, rows)] = np.clip(wide, types.LOWEST, types.HIGHEST)
            factors[np.ix_(columns, rows)] = wide >= types.LOWEST
        shares = (summary.shares(Ragged.of_rows(keys)).reshape(keys.shape) * factors).T
        if summary.has_values.any() and not known.all():
            point = points[int(np.argmin(known))]
            raise InvalidTypeError(f"{point!r} cannot be compared with any column of the sketch.")
        if pd.api.types.is_list_like(x):
            return pd.DataFrame(shares, pd.Index(points), summary.names)
        return pd.Series(shares[0], summary.names, name=x)

    @property
    def eps(self) -> float:
        return max(level.eps for level in self._levels)

    @property
    def nonzero(self) -> bool:
        """Whether zeros are left out."""
        return self._levels[0].nonzero

    @property
    def columns(self) -> pd.Index:
        return self._summary.names

    @property
    def dtypes(self) -> pd.Series:
        """The name of each column's type, such as "float32" or "timestamp[ns, UTC]"."""
        return self._by_column(self._summary.types)

    @property
    def rank_error(self) -> pd.Series:
        """The proven bound on each column's error, as a share of its weight. 0 is exact."""
        return self._by_column(self._summary.rank_error)

    @property
    def count(self) -> pd.Series:
        """The rows that have a value, whatever their weight. With `nonzero`, not the zeros."""
        return self._by_column(self._summary.count)

    @property
    def missing(self) -> pd.Series:
        """The rows that hold NaN or null, or that lack the column."""
        return self._by_column(self._summary.missing)

    @property
    def total_weight(self) -> pd.Series:
        return self._by_column(self._summary.total)

    @property
    def min(self) -> pd.Series:
        return self._end(last=False)

    @property
    def max(self) -> pd.Series:
        return self._end(last=True)

    def _end(self, *, last: bool) -> pd.Series:
        summary = self._summary
        keys = summary.entries.ends(summary.entries.arrays[0], last=last)
        return values.row(summary.names, summary.types, keys, summary.has_values)

    def _by_column(self, array: Any) -> pd.Series:
        return pd.Series(array, self.columns, copy=True)

    def plot(self, columns: Hashable | Iterable[Hashable] | None = None) -> Any:
        """A matplotlib figure of the columns' distributions, each with its error band."""
        from dask_strata.pipelines.views.plots import plot_sketch

        return plot_sketch(self, columns)

    def save(self, path: storage.PathLike) -> None:
        """Store the sketch as a folder, in place of an earlier sketch there."""
        stored.save_summary(self._summary, path)

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        return cls._of(stored.load_summary(path))

    def __sizeof__(self) -> int:
        return sum(level.__sizeof__() for level in self._levels)

    def __repr__(self) -> str:
        summary = self._summary
        return (
            f"<Sketch of {summary.n_rows:,} rows, {len(summary.names):,} columns, eps={self.eps:g}>"
        )


def summary_in(sketch: Sketch) -> TableSummary:
    return sketch._summary


def narrowed(sketch: Sketch, names: Iterable[Hashable]) -> Sketch:
    """A sketch of some of the columns, in this order."""
    summary = sketch._summary
    return Sketch._of(
        summary.take(Schema.of_columns(summary.names, summary.types).positions(names))
    )


def distances(earlier: Sketch, new: Sketch) -> pd.DataFrame:
    """Each shared column's Kolmogorov-Smirnov `distance`, and the `error` of that."""
    return ks_distance(earlier._summary, new._summary)
