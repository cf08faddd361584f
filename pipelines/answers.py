"""The questions that a sketch and its rolling windows both answer."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.columns.ragged import Floats, Ragged
from dask_strata.columns.types import Keys
from dask_strata.device import on_gpu, to_host
from dask_strata.errors import InvalidValueError
from dask_strata.pipelines.thresholds import thresholds
from dask_strata.sketches import statistics
from dask_strata.sketches.exact import methods
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.groups.windows import Windows
from dask_strata.sketches.results import Labels, check_answers, flat_frame
from dask_strata.sketches.table import TableSummary

Answering = TableSummary | GroupSummary | Windows


def from_gpu(points: Any) -> Any:
    """An argument as it is, but with what lies on a GPU copied from there."""
    if isinstance(points, list | tuple):
        return type(points)(map(from_gpu, points)) if any(map(on_gpu, points)) else points
    if on_gpu(points) and not (points := to_host(points)).ndim:
        return points[()]
    return points


def checked_quantiles(q: Any) -> Floats:
    """`q` as an array of no axis or one."""
    q = from_gpu(q)
    try:
        shares = np.asarray(q if np.isscalar(q) or hasattr(q, "shape") else list(q), np.float64)
    except (TypeError, ValueError):
        shares = np.array(np.nan)
    if shares.ndim > 1 or not ((shares >= 0) & (shares <= 1)).all():
        raise InvalidValueError(f"q must be a number from 0 to 1, or a list of them, not {q!r}.")
    return shares


def points_of(q: Floats) -> Any:
    """What labels the answers for `q`: an index for a list, and a name for a single one."""
    return pd.Index(q) if q.ndim else float(q)


def _observed(summary: Answering, q: Floats, method: str) -> tuple[Keys, Floats]:
    """For each row of the method's `wanted_ranks`, segments by quantiles: keys and errors."""
    if methods.checked(method, weighted=summary.weighted) == "inverted_cdf":
        keys, errors = summary.quantiles(q)
        return keys[None], errors[None]
    check_answers(summary.n_groups, len(summary.names), len(q))
    total = np.maximum(summary.total, 1)[:, None]
    ranks = np.concatenate(methods.wanted_ranks(method, q, total, weighted=False), axis=1)
    # The middle of a value's weight is clear of rounding. A miss from there is half a row short.
    shares = np.where(ranks == total, 1, np.where(ranks == 1, 0, (ranks - 0.5) / total))
    keys, errors = summary.quantiles(shares)
    errors, rows = np.where(errors > 0, errors + 0.5 / total, 0), 1 + methods.blends(method)
    return np.stack(np.hsplit(keys, rows)), np.stack(np.hsplit(errors, rows))


class Answers(ABC):
    @property
    @abstractmethod
    def _summary(self) -> Answering: ...

    def quantile(self, q: Any = 0.5, *, method: str = "inverted_cdf") -> pd.DataFrame | pd.Series:
        """A series by column for one `q`, or a frame with a row for each of a list.

        Parameters
        ----------
        q
            A number from 0 to 1, or a list of them.
        method
            As for `exact_quantile`, whose answer this is wherever `rank_error` is 0. The default
            gives observed values, and is the only one with weights. pandas' default is "linear".
        """
        summary, shares = self._summary, checked_quantiles(q)
        found, labels = _observed(summary, shares.ravel(), method)[0], summary.labels
        keys, kinds, height = found[0], labels.types.copy(), summary.n_groups
        for type_, columns in types.by_type(labels.types) if methods.blends(method) else ():
            if type_ != types.NULL:
                own = (columns[:, None] * height + np.arange(height)).ravel()
                total = summary.total[own, None]
                keys[own] = methods.answers(method, shares.ravel(), total, found[:, own], type_)
                kinds[columns] = methods.result_type(method, type_)
        labels = Labels(labels.names, kinds, labels.groups)
        return labels.values(keys, summary.has_values, points_of(shares))

    def rank_error_at(
        self, q: Any = 0.5, *, method: str = "inverted_cdf"
    ) -> pd.DataFrame | pd.Series:
        """The proven error of `quantile(q)`, in its shape, as a share of each column's weight.

        It is at most `eps * min(1, 20 * min(q, 1 - q))`, unless rows came from a sketch that was
        stored before tails had a bound of their own. With another `method`, it bounds how far each
        value that goes into the answer lies from the one that NumPy takes, which is up to two rows'
        share more.
        """
        summary, shares = self._summary, checked_quantiles(q)
        errors = _observed(summary, shares.ravel(), method)[1].max(axis=0)
        return summary.labels.numbers(errors, points_of(shares))

    def cdf(self, x: Any) -> pd.DataFrame | pd.Series:
        """The share of weight at or below `x`, within `rank_error`, shaped like `quantile`.

        Parameters
        ----------
        x
            Dates in text are ISO 8601.

            - A point, or a list of them, for all columns. The share is NaN for a column that a
              point cannot be compared with, such as a date with a number.
            - A dict or Series with a threshold for each column, or else for each group. Its labels
              may be those of only some keys, such as a limit for each endpoint at all hours. What
              has no threshold gives NaN. A Series that matches neither is a list of points. So is
              one with pandas' default index, unless that has just the sketch's own labels, and one
              whose index is of numbers and has no name, unless the sketch has all of those.
            - A frame of groups by columns. Without groups, its rows are lists of points.
        """
        summary = self._summary
        keys, factors, title = thresholds(from_gpu(x), summary.labels, summary.has_values)
        shares = summary.shares(Ragged.of_rows(keys)).reshape(keys.shape) * factors
        return summary.labels.numbers(shares, title)

    def to_frame(self, q: Any = 0.5, *, method: str = "inverted_cdf") -> pd.DataFrame:
        """`quantile` in flat columns, as the command writes it: the keys, `q`, and the columns.

        Of two columns with one name, the first gets a `_` after it.
        """
        return flat_frame(self.quantile(checked_quantiles(q).ravel(), method=method))

    @property
    def rank_error(self) -> pd.Series | pd.DataFrame:
        """The proven bound on each column's error, as a share of its weight. 0 is exact."""
        return self._by_segment("rank_error")

    @property
    def count(self) -> pd.Series | pd.DataFrame:
        """The rows that have a value, whatever their weight. With `nonzero`, not the zeros."""
        return self._by_segment("count")

    @property
    def missing(self) -> pd.Series | pd.DataFrame:
        """The rows that hold NaN or null, or that lack the column."""
        return self._by_segment("missing")

    @property
    def total_weight(self) -> pd.Series | pd.DataFrame:
        """The sum of each column's weights."""
        return self._by_segment("total")

    @property
    def sum(self) -> pd.Series | pd.DataFrame:
        """The sum of each column's values, each times its weight. Points in time have none.

        Without weights, that of integers or decimals is exact if it fits in 64 bits, and otherwise
        a float. A sketch that was stored without moments gives NaN, as for `mean` and `std`, and so
        does whatever it is merged into.
        """
        summary = self._summary
        return statistics.sums(summary.labels, summary.all_moments, weighted=summary.weighted)

    @property
    def mean(self) -> pd.Series | pd.DataFrame:
        """Each column's mean: a float, a time or a duration. Weights count as repeated rows."""
        summary = self._summary
        return statistics.means(summary.labels, summary.all_moments)

    @property
    def std(self) -> pd.Series | pd.DataFrame:
        """Each column's standard deviation, with `ddof=1`. It needs a total weight above 1."""
        summary = self._summary
        return statistics.deviations(summary.labels, summary.all_moments)

    def _by_segment(self, figure: str) -> pd.Series | pd.DataFrame:
        summary = self._summary
        return summary.labels.numbers(getattr(summary, figure))


class Rolling(Answers):
    """The windows of `Sketch.rolling`, which answer as a sketch does, with a row for each.

    They have the methods `quantile`, `rank_error_at`, `cdf` and `to_frame`, and the properties
    `count`, `missing`, `total_weight`, `rank_error`, `sum`, `mean` and `std`.
    """

    def __init__(self, windows: Windows) -> None:
        self._windows = windows

    @property
    def _summary(self) -> Windows:
        return self._windows

    def __repr__(self) -> str:
        windows = self._windows
        return f"<{windows.n_groups:,} rolling windows of {len(windows.names):,} columns>"
