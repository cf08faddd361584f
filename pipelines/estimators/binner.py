"""`QuantileBinner`: equal-frequency bins that can be stored and used again."""

import warnings
from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from dask_strata import checks, storage
from dask_strata.columns import values
from dask_strata.graphs import exact, exact_groups
from dask_strata.pipelines.dataset import Dataset
from dask_strata.pipelines.estimators.columnwise import Columnwise, usable
from dask_strata.pipelines.grouping import grouped_columns
from dask_strata.pipelines.ordered import ordered_columns
from dask_strata.pipelines.sketching import Sketch
from dask_strata.sketches.table import TableSummary
from dask_strata.sketches.transforms.bins import MOST_BINS, Bins
from dask_strata.sketches.transforms.coders import BinCoder
from dask_strata.sketches.transforms.decoders import BinDecoder
from dask_strata.sketches.transforms.groups import Groups, segments_of

#: How far an edge may be off, in bins. With 255 bins, it gives a sketch's default `eps`.
_EDGE_ERROR = 0.255


class QuantileBinner(Columnwise):
    """Turn ordered columns into the codes of weighted equal-frequency bins.

    A heavy value gets a bin to itself, and the other bins are spread over the rest. With very few
    bins, a few light values may have to join a heavy neighbour.

    Parameters
    ----------
    n_bins : int, default 255
        The most bins of a column, from 2 to 65,535. Codes are uint8 up to 255, and uint16 beyond.
    exact : bool, default False
        Whether to make further passes for exact edges, which do not depend on the partitioning.
    columns : names or None
        By default, every ordered column.
    by : keys or None
        As for `sketch`. Each group has bins of its own.

    Attributes
    ----------
    bin_edges_ : Series of arrays by column, or with `by` a frame of groups by columns
        `n_bins_ + 1` values from the minimum to the maximum. A bin includes its upper edge, and
        the outer bins also take whatever lies beyond them.
    n_bins_ : Series or frame, likewise
        Fewer than `n_bins` where a column has fewer distinct values, not counting those that
        together hold under a millionth of its weight.
    missing_code_ : int
        The code of a missing value in any column, which is `n_bins`. A column that had no values in
        `fit` is always missing.

    What goes in and comes out
    --------------------------
    This holds for `QuantileTransformer` and `RobustScaler` too.

    - The result is of the kind that came in: a pandas, cuDF or Dask frame, or a NumPy, CuPy, Dask
      or sparse array. Table files give a Dask frame.
    - Frames and files match columns by name, and arrays by position. Columns come back in the order
      seen in `fit`.
    - Columns that were not fitted pass through: text, those not in `columns=`, and one that `y` or
      `sample_weight` names. An array has one dtype, so there they take the type that NumPy promotes
      to, unless that would round one.
    - A fitted column that files lack is missing there. In a frame, its absence is an error.
    - A frame does not overwrite the files that dask-strata or `dd.read_parquet` opened for it:
      `to_parquet` refuses their folder, unless it appends, and `to_csv` their names. What you
      derive from the frame keeps the first guard, except through `persist`, `to_delayed`, `to_bag`,
      `to_dask_array` or `dask.optimize`.

    Groups
    ------
    - The keys are not fitted. They pass through as they came, and both `transform` and
      `inverse_transform` need them. An array's keys are columns, given by their positions. Keys
      that show only when they are named, such as a cell's `obs`, come with the result.
    - A missing key is a group, as in `sketch`.
    - A group that `fit` never saw is transformed as all of its rows together would be. So is a
      column in which a group had no values. With time buckets, that holds for every later bucket.
    - A group keeps at most one edge or knot for each of its distinct values, so the fitted tables
      of many small groups can be as large as their data. They reach each worker once.

    See Also
    --------
    QuantileTransformer : Scores in place of codes.

    Examples
    --------
    >>> import dask_strata as ds
    >>> import pandas as pd
    >>> frame = pd.DataFrame({"x": [1.0, 2.0, 30.0, 400.0, None]})
    >>> ds.QuantileBinner(n_bins=2).fit_transform(frame).x.tolist()
    [0, 0, 1, 1, 2]
    """

    _KIND = "quantile binner"
    _table: Bins

    def __init__(
        self,
        n_bins: int = 255,
        *,
        exact: bool = False,
        columns: Hashable | Iterable[Hashable] | None = None,
        by: Any = None,
    ) -> None:
        self.n_bins = n_bins
        self.exact = exact
        self.columns = columns
        self.by = by

    def fit(self, X: Any, y: Any = None, *, sample_weight: Any = None) -> Self:
        """Find the edges. A column that `y` or `sample_weight` names is not binned."""
        n_bins = checks.whole_number("n_bins", self.n_bins, 2, MOST_BINS)
        feed, by, names = self._chosen(X, y, sample_weight)
        data, eps = Dataset(feed), _eps(n_bins)
        summary = usable(self._summary(data, names, sample_weight, eps, by))
        own, whole = self._exact(data, summary, sample_weight) if self.exact else (summary, None)
        bins, groups = Bins.of(*segments_of(own, eps, whole), n_bins), Groups.of(summary)
        return self._adopt(bins, groups, self._features(feed, bins.names, groups))

    def _exact(self, data: Dataset, summary: Any, weights: Any) -> tuple[Any, TableSummary]:
        """It and the summary of all rows, with entries that do not depend on the partitioning."""
        names, eps, n_bins = summary.names, summary.eps, int(self.n_bins)
        whole = self._summary(data, names, weights, eps) if summary.by else summary
        whole = exact.summary_for_bins(ordered_columns(data, names, weights), whole, n_bins)
        if not summary.by:
            return whole, whole
        grouped = grouped_columns(data, summary.by, names, weights, eps=eps, nonzero=False)
        return exact_groups.summary_for_bins(grouped, summary, n_bins), whole

    @classmethod
    def from_sketch(cls, sketch: Sketch, n_bins: int = 255) -> Self:
        """A fitted binner for the sketch's columns, and for its groups. No data is read.

        A warning says if the sketch is too coarse: for more than 255 bins, make it with `eps` near
        `0.25 / n_bins`.
        """
        summary, groups, seen = cls._in_sketch(sketch)
        count = checks.whole_number("n_bins", n_bins, 2, MOST_BINS)
        summary, kept = segments_of(summary, _eps(count))
        bins = Bins.of(summary, kept, count)
        if (summary.rank_error * n_bins > 1).any():
            warnings.warn(
                f"The sketch is too coarse for {n_bins:,} bins, which will be uneven or fewer. "
                f"Make it with eps={_EDGE_ERROR / n_bins:.1g}.",
                stacklevel=2,
            )
        return cls(n_bins, by=cls._by_of(groups))._adopt(bins, groups, seen)

    def transform(self, X: Any) -> Any:
        """The codes, in the kind of data that came.

        Sparse data gives sparse codes. They are signed, and count from the bin that holds zero, so
        an unstored zero has code 0. Sparse files give a `Dataset` whose partitions keep their own
        features: see `Dataset.to_matrices()`. CuPy's sparse matrices hold their codes as float32.
        """
        return self._as_output(self._recode(X, lambda sparse: BinCoder(self._table, sparse)))

    def inverse_transform(self, X: Any) -> Any:
        """The middle of each code's bin, as in scikit-learn's `KBinsDiscretizer`.

        The missing code gives a missing value, and any other that is no bin's is an error. A bin
        that can hold only one value, such as the whole numbers over 3 and up to 4, gives that. One
        with an infinite edge gives the value at its other end. Numbers come back as floats, dates
        as timestamps, and times of day as durations. The unstored codes of sparse data give zero.
        """
        return self._recode(X, lambda sparse: BinDecoder.of(self._table, sparse))

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Open a saved binner."""
        return cls._load(path, Bins.unpack)

    @cached_property
    def bin_edges_(self) -> pd.Series | pd.DataFrame:
        # An array for each of many groups takes longer to make than their bins do.
        edges, height, arrays = self._table.edges(), self._table.height, []
        for column, type_ in enumerate(self._table.types):
            own = edges.between(column * height, (column + 1) * height)
            decoded = values.decode(own.arrays[0], type_)
            arrays += [decoded[start:stop] for start, stop in pairwise(own.offsets.tolist())]
        return self._labelled(np.fromiter(arrays, object))

    def _labelled(self, per_segment: Any) -> pd.Series | pd.DataFrame:
        bins = self._table
        if not self._groups.by:
            return pd.Series(per_segment, bins.names)
        return self._groups.frame(bins.names, per_segment, bins.counts > 0)

    def _adopt(self, table: Bins, groups: Groups, seen: pd.Index) -> Self:
        super()._adopt(table, groups, seen)
        self.__dict__.pop("bin_edges_", None)
        self.n_bins_, self.missing_code_ = self._labelled(table.counts), table.n_bins
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags


def _eps(n_bins: int) -> float:
    return min(1e-3, _EDGE_ERROR / n_bins)
