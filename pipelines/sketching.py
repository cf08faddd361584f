"""`Sketch`: quantiles with a proven error, to add to, ask and store."""

import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from dask_strata import checks, storage
from dask_strata.device import Device, cuda_problem
from dask_strata.errors import InvalidTypeError, InvalidValueError, listing
from dask_strata.graphs import groups, run
from dask_strata.graphs.layers import Layer
from dask_strata.graphs.sketching import summary_graph
from dask_strata.partition import Schema
from dask_strata.pipelines.answers import Answers, Rolling, checked_quantiles, from_gpu
from dask_strata.pipelines.arrays.tables import as_table
from dask_strata.pipelines.dataset import feed_for, open_dataset
from dask_strata.pipelines.describing import described
from dask_strata.pipelines.grouping import group_keys, grouped_columns
from dask_strata.pipelines.histograms import histogram_of
from dask_strata.pipelines.key_filters import filtered
from dask_strata.pipelines.ordered import keep_ordered, ordered_columns
from dask_strata.pipelines.roles import feature_names
from dask_strata.pipelines.views.hook import HtmlView
from dask_strata.sketches import merging, stored
from dask_strata.sketches.alignment import retyped, united_columns
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.drift import ks_distance
from dask_strata.sketches.groups import merging as group_merging
from dask_strata.sketches.groups.keys import GroupKey, check_joinable, united_by
from dask_strata.sketches.groups.rollup import rolled_up
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.groups.windows import Windows
from dask_strata.sketches.table import TableSummary

AnySummary = TableSummary | GroupSummary
#: Held only to replace a sketch's levels. A thread that finds them replaced merges again.
_REPLACING = threading.Lock()


def graph_of(
    data: Any, by: Sequence[GroupKey], columns: Any, weights: Any, eps: float, nonzero: bool
) -> Layer:
    if not by:
        return summary_graph(ordered_columns(data, columns, weights), eps, nonzero=nonzero)
    return groups.summary_graph(
        grouped_columns(data, by, columns, weights, eps=eps, nonzero=nonzero)
    )


def _united(summaries: Sequence[Any]) -> AnySummary:
    by = united_by([each.by for each in summaries])
    return group_merging.finished(summaries) if by else merging.combine(summaries)


def _check_mergeable(levels: Sequence[Any]) -> None:
    """A clash of types must show now, not when the levels come to be merged."""
    _, types_, places = united_columns(levels)
    for level, own in zip(levels, places, strict=True):
        retyped(level, types_[own])
    if by := united_by([level.by for level in levels]):
        check_joinable(by, [level.keys for level in levels])


def _device() -> Device:
    """A finished sketch is on the host, and goes to a GPU only if this process is told so."""
    return "cuda" if run.device_setting() == "cuda" and not cuda_problem() else "cpu"


class Sketch(Answers, HtmlView):
    """Quantiles of many columns, each an observed value within `eps` of the rank asked for.

    Make one with `sketch`, or start with an empty one and `update` it. With `by`, what would be a
    series by column is a frame of groups by columns, and a list of quantiles adds a last level to
    its index, as in pandas' `groupby(by, dropna=False).quantile`.

    `by`, `eps` and `nonzero` are as for `sketch`. In a notebook, a sketch shows as a table. Past
    pandas' option `display.max_rows`, that is cut to the first columns and the largest groups. Set
    the option to `None` to see all.

    See Also
    --------
    QuantileBinner.from_sketch : Bins, without reading the data again.

    Examples
    --------
    >>> import pandas as pd
    >>> import dask_strata as ds
    >>> stream = ds.Sketch()
    >>> for day in [1, 2, 3], [4, 5]:
    ...     stream = stream.update(pd.DataFrame({"x": day}))
    >>> stream.quantile([0.5, 1])["x"].tolist()
    [3, 5]
    """

    #: Some levels, and their union. `update` replaces the list of levels, and never changes it.
    _collapsed: tuple[object, AnySummary | None] = None, None

    def __init__(self, *, by: Any = None, eps: float = 1e-3, nonzero: bool = False) -> None:
        eps = checks.number("eps", eps, merging.MIN_EPS, merging.MAX_EPS)
        empty = TableSummary.empty(eps, nonzero=bool(nonzero))
        self._levels: list[AnySummary] = [
            empty if by is None else GroupSummary.empty(group_keys(by), eps, bool(nonzero))
        ]

    @classmethod
    def _of(cls, summary: AnySummary) -> Self:
        made = cls()
        made._levels = [summary]
        return made

    @property
    def _summary(self) -> AnySummary:
        # The levels stay as they are, so that asking does not change later answers.
        levels, (source, collapsed) = self._levels, self._collapsed
        if collapsed is None or source is not levels:
            self._collapsed = levels, (collapsed := _united(levels))
        return collapsed

    def update(self, data: Any, *, weights: Any = None) -> Self:
        """Add rows, in place. Columns unite by name. After an error, nothing has changed.

        Levels carry like a binary counter, so a stream needs no known length. Several threads may
        update one sketch at once.
        """
        by = united_by([level.by for level in self._levels])
        data, weights = as_table(data, [key.name for key in by], weights)
        data = open_dataset(data)
        [added] = run.compute(graph_of(data, by, None, weights, self.eps, self.nonzero))
        added = keep_ordered(added, named=False)
        features = feature_names(feed_for(data), {"weights": weights})
        left_out = features.difference(added.names, False)
        while True:
            before = self._levels
            for level in before:
                filled = sum(runs.lengths for runs in level.by_column) > 0
                for name in left_out.intersection(level.names[filled]):
                    raise InvalidTypeError(
                        f"Column {name!r} has quantiles in the sketch, but is {data.dtypes[name]} "
                        "in the new rows. Convert it, or drop it to count those rows as missing."
                    )
            levels = merging.carried(before, added, _united)
            _check_mergeable(levels)
            with _REPLACING:
                if self._levels is before:
                    self._levels, self._collapsed = levels, (None, None)
                    return self

    def merge(self, other: "Sketch") -> "Sketch":
        """A new sketch of the rows of both, with the larger `eps`. Columns unite by name.

        Rows that lack a column count as missing there. Types widen as those of files do, and a
        widening that would change a kept value, such as 2**53 + 1 as a float, is an error. Sketches
        by group must have the same keys. After 10,000 merges in any order at the default `eps`, a
        stored column takes under 2 MB.
        """
        if not isinstance(other, Sketch):
            raise InvalidTypeError(f"A sketch merges with a Sketch, not {type(other).__name__}.")
        return Sketch._of(_united([self._summary, other._summary]))

    def rollup(self, by: Any = None) -> "Sketch":
        """A new sketch of the same rows, by fewer keys or longer buckets, or without groups.

        It has the whole guarantee. A group that is made of exact ones is exact too, and so may take
        as much room as they did.

        Parameters
        ----------
        by
            As for `sketch`, but of this sketch's keys, in any order. A time key's name keeps its
            buckets. A `pandas.Grouper` gives it longer ones, each of which must hold whole buckets
            of the old: hours nest in days, and days in weeks, but weeks not in months.

        Examples
        --------
        >>> import pandas as pd
        >>> import dask_strata as ds
        >>> trips = pd.DataFrame({"line": list("aabb"), "delay": [1, 3, 10, 30]})
        >>> ds.sketch(trips, by="line").compute().rollup().quantile(0.75).to_dict()
        {'delay': 10}
        """
        keys = () if by is None or (isinstance(by, list) and not by) else group_keys(by)
        return Sketch._of(rolled_up(self._summary, keys, kernels_for(_device())))

    def filter(self, filters: Any) -> "Sketch":
        """A new sketch of the rows that `open_dataset`'s `filters` would keep. They test only keys.

        A time bucket is kept or dropped whole, so a filter that would cut one is refused. If the
        rows had dates, `("day", "==", "2026-03-01")` cuts none. If they had times of day, that
        names just a midnight, and the day is `[("time", ">=", "2026-03-01"), ("time", "<",
        "2026-03-02")]`.
        """
        return Sketch._of(filtered(self._summary, filters))

    def rolling(self, window: Any) -> Rolling:
        """Windows along the one time key, within the other keys.

        As in pandas, a window ends with each bucket that has rows, and has that bucket's label. It
        holds the buckets whose labels are less than `window` before that. Rows without a time are
        in no window. Each has the whole guarantee, at a cost that does not grow with its length.

        Parameters
        ----------
        window
            A whole number of buckets, as text such as "24h", "7D" or "3MS", or as a `Timedelta`.
            Buckets of a day or more are counted on the local clock, so "7D" has seven days even
            when the clocks change. The key may also be plain dates or times.
        """
        return Rolling(Windows.of(self._summary, window, _device()))

    def distance(self, other: "Sketch") -> pd.DataFrame:
        """The Kolmogorov-Smirnov `distance` to another sketch, and the proven `error` of that.

        It is the most by which their `cdf`s differ, from 0 to 1. There is a row for each column
        that has values in both. Sketches by group must have the same keys, and the column is then
        the last level of the index, behind the groups that both have.
        """
        if not isinstance(other, Sketch):
            raise InvalidTypeError(f"A sketch compares with a Sketch, not {type(other).__name__}.")
        return ks_distance(self._summary, other._summary)

    def describe(self, q: Any = (0.25, 0.5, 0.75)) -> pd.DataFrame:
        """Each column's count, missing, sum, mean, std, min, quantiles, max and rank_error.

        It is shaped like pandas' `describe`, or with `by` like `groupby(by).describe`. Without
        `by`, a column that float64 would change, such as one of times, has the dtype `object`.
        """
        return described(self._summary, checked_quantiles(q))

    def histogram(self, column: Hashable, bins: Any = 20) -> pd.DataFrame:
        """A frame of each bin's `left` and `right` edge and `weight`, as in `numpy.histogram`.

        A bin includes its left edge, and the last also its right. Each weight is within
        `2 * rank_error * total_weight` of the truth, so NumPy's own where `rank_error` is 0. With
        `by`, all groups share the edges, and the bin's number is the last level of the index.

        Parameters
        ----------
        column
            A column's name.
        bins
            Rising edges, or up to 100,000 equal bins from the lowest finite value to the highest.
            Each infinity then gets one more. Times, durations, decimals and integers from 2**53 get
            edges of their own type: fewer if it has too few values in that range, and none for an
            empty column.
        """
        return histogram_of(summary_of(self, [column]), from_gpu(bins))

    @property
    def eps(self) -> float:
        """The most rank error allowed."""
        return max(level.eps for level in self._levels)

    @property
    def nonzero(self) -> bool:
        """Whether zeros are left out."""
        return self._levels[0].nonzero

    @property
    def columns(self) -> pd.Index:
        """The names of the summarised columns."""
        return self._summary.names

    @property
    def dtypes(self) -> pd.Series:
        """The name of each column's type, such as "float32" or "timestamp[ns, UTC]"."""
        return pd.Series(self._summary.types, self.columns, copy=True)

    @property
    def min(self) -> pd.Series | pd.DataFrame:
        """Each column's lowest value, exactly."""
        return self._end(0.0)

    @property
    def max(self) -> pd.Series | pd.DataFrame:
        """Each column's highest value, exactly."""
        return self._end(1.0)

    def _end(self, q: float) -> pd.Series | pd.DataFrame:
        summary = self._summary
        return summary.labels.values(summary.quantiles(np.array([q]))[0], summary.has_values)

    def plot(
        self, columns: Hashable | Iterable[Hashable] | None = None, *, kind: str | None = None
    ) -> Any:
        """A matplotlib figure, with a panel for each column.

        A lowest or highest value far from all the others, such as -9999, is left off the scale,
        with a note.

        Parameters
        ----------
        columns
            Up to 100 names. By default, the first 12.
        kind
            With `by`, the first three of these show the eight groups that have the most rows.

            - `"cdf"`: The share at or below each value, in a band that holds the true one. It is
              the default without groups.
            - `"tail"`: The same out to the last row, with 99%, 99.9% and 99.99% equally far apart.
            - `"histogram"`: The middle 99%, and how much lies beyond.
            - `"groups"`: The 5%, 25%, 50%, 75% and 95% quantiles of every group: a box each for up
              to 24, and bands for more. Bands run over time if that is the one key, and otherwise
              in the order of the medians. By time and other keys, it is a chart over time, with a
              line of medians for each of the eight largest series. It is the default with groups.
        """
        from dask_strata.pipelines.views.plots import plot_sketch

        return plot_sketch(self, columns, kind)

    def save(self, path: storage.PathLike) -> None:
        """Store the sketch as a folder, in place of an earlier sketch there."""
        stored.save_summary(self._summary, path)

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Open a saved sketch."""
        return cls._of(stored.load_summary(path))

    def __sizeof__(self) -> int:
        return sum(level.__sizeof__() for level in self._levels)

    def __repr__(self) -> str:
        summary = self._summary
        sizes = f"{summary.n_rows:,} rows, {len(summary.names):,} columns"
        if summary.by:
            sizes += f", {summary.n_groups:,} groups by {listing(key.name for key in summary.by)}"
        return f"<Sketch of {sizes}, eps={self.eps:g}>"


def summary_in(sketch: Sketch) -> TableSummary:
    """The summary of a sketch that has no groups."""
    if isinstance(summary := sketch._summary, GroupSummary):
        keys = listing(key.name for key in summary.by)
        raise InvalidValueError(f"This needs a sketch of all rows, not one by {keys}.")
    return summary


def summary_of(sketch: Sketch, names: Iterable[Hashable] | None = None) -> AnySummary:
    """The summary of any sketch, or of some of its columns in this order."""
    summary = sketch._summary
    if names is None:
        return summary
    return summary.take(Schema.of_columns(summary.names, summary.types).positions(names))


def narrowed(sketch: Sketch, names: Iterable[Hashable]) -> Sketch:
    """A sketch of some of the columns, in this order."""
    return Sketch._of(summary_of(sketch, names))
