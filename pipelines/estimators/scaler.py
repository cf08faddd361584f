"""`RobustScaler`: numbers less their median, over their interquartile range."""

from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np
import pandas as pd

from dask_strata import checks, storage
from dask_strata.columns import types
from dask_strata.columns.ragged import Floats
from dask_strata.errors import InvalidTypeError, InvalidValueError, listing
from dask_strata.graphs import exact_groups
from dask_strata.pipelines.dataset import Dataset
from dask_strata.pipelines.estimators.columnwise import Columnwise
from dask_strata.pipelines.exact import exact_quantile
from dask_strata.pipelines.grouping import grouped_columns
from dask_strata.pipelines.sketching import Sketch, narrowed
from dask_strata.sketches.groups.keys import sorted_index
from dask_strata.sketches.transforms.coders import is_numeric
from dask_strata.sketches.transforms.groups import Groups
from dask_strata.sketches.transforms.robust import ScaleCoder, Scales

_BRACKET_EPS = 1e-3


class RobustScaler(Columnwise):
    """Take the median from numbers and divide by a range of quantiles, as scikit-learn's does.

    The quantiles are exact, by NumPy's method `linear`, and are those of the values before any is
    clipped or filled. A range of zero scales by 1. Sparse data stays sparse, so its medians must
    be zero. `QuantileBinner` says what goes in and comes out, and how groups work.

    Parameters
    ----------
    quantile_range : two percentiles, default (25, 75)
        The range that becomes 1.
    clip : two percentiles or None
        Values are first limited to these, as with `(1, 99)`.
    impute : bool, default False
        Whether missing values are filled with the median, and so become 0. So does all of a column
        that had no values in `fit`, which is otherwise missing.
    by : keys or None
        As for `sketch`. Each group has a median, a range and limits of its own.
    columns : names or None
        By default, every column of numbers or booleans.

    Attributes
    ----------
    center_, scale_ : arrays, or with `by` frames of groups by fitted columns
        The medians and the ranges. An array has an item for each feature seen in `fit`, which is 0
        and 1 for one that passes through.

    See Also
    --------
    QuantileTransformer : Ranks, which no outlier stretches.

    Examples
    --------
    >>> import dask_strata as ds
    >>> import pandas as pd
    >>> frame = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0, 99.0, None]})
    >>> ds.RobustScaler(clip=(0, 75), impute=True).fit_transform(frame).x.tolist()
    [-1.0, -0.5, 0.0, 0.5, 0.5, 0.0]
    """

    _KIND, _VERSION = "robust scaler", 1
    _table: Scales

    def __init__(
        self,
        quantile_range: tuple[float, float] = (25, 75),
        clip: tuple[float, float] | None = None,
        impute: bool = False,
        by: Any = None,
        *,
        columns: Hashable | Iterable[Hashable] | None = None,
    ) -> None:
        self.quantile_range = quantile_range
        self.clip = clip
        self.impute = impute
        self.by = by
        self.columns = columns

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the quantiles, as `exact_quantile` does. A column that `y` names is not scaled."""
        q, (feed, by, names) = self._shares(), self._chosen(X, y, None)
        data, dtypes = Dataset(feed), feed.schema.dtypes[feed.schema.positions(names)]
        kinds = pd.Series(types.of_dtypes(dtypes), names, object)
        # Only their values tell what columns of Python objects hold.
        if len(unknown := names[kinds == types.NULL]):
            summary = self._summary(data, unknown, None, 1.0)
            kinds.iloc[names.get_indexer(unknown)] = types.OTHER
            kinds.iloc[names.get_indexer(summary.names)] = summary.types
        names = self._numeric(names, kinds)
        whole = exact_quantile(data, q, columns=names, method="linear")
        found, groups = whole.to_numpy(np.float64)[:, :, None], Groups()
        if by:
            grouped = grouped_columns(
                data, by, names, None, eps=_BRACKET_EPS, nonzero=False, n_quantiles=len(q)
            )
            answers, by = exact_groups.quantiles(grouped, q, "linear")[0], grouped.grouping.by
            order, _ = sorted_index(by, answers.keys)
            groups = Groups(by, [column.take(order) for column in answers.keys])
            own = types.raw_of(answers.found, "float64").transpose(2, 0, 1)
            found = np.concatenate([np.where(answers.known, own, np.nan), found], axis=2)
        return self._adopt(_scales(names, found), groups, self._features(feed, names, groups))

    @classmethod
    def from_sketch(
        cls,
        sketch: Sketch,
        quantile_range: tuple[float, float] = (25, 75),
        clip: tuple[float, float] | None = None,
        impute: bool = False,
    ) -> Self:
        """A fitted scaler for the sketch's numbers, and for its groups. No data is read.

        The quantiles have the sketch's rank error. Those of a weighted one are `inverted_cdf`.
        """
        made, (summary, groups, seen) = cls(quantile_range, clip, impute), cls._in_sketch(sketch)
        q, made.by = made._shares(), cls._by_of(groups)
        names = made._numeric(summary.names, summary.types)
        sketch, method = narrowed(sketch, names), "inverted_cdf" if summary.weighted else "linear"
        tables = [
            each.quantile(q, method=method).to_numpy(np.float64, na_value=np.nan)
            for each in ([sketch, sketch.rollup()] if groups.by else [sketch])
        ]
        found = np.concatenate(tables).reshape(-1, len(q), len(names)).transpose(1, 2, 0)
        return made._adopt(_scales(names, found), groups, seen)

    def transform(self, X: Any) -> Any:
        """The scaled values, in the kind of data that came: float32 for float32, else float64."""
        return self._as_output(
            self._recode(X, lambda _: ScaleCoder(self._table, bool(self.impute)))
        )

    def inverse_transform(self, X: Any) -> Any:
        """The values before scaling. What was clipped or filled stays so."""
        return self._recode(X, lambda _: ScaleCoder(self._table, inverse=True))

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Open a saved scaler."""
        return cls._load(path, Scales.unpack)

    def _shares(self) -> Floats:
        """The quantiles that `Scales.of` takes, after checking every setting."""
        if not isinstance(self.impute, bool | np.bool_):
            raise InvalidValueError(f"impute must be True or False, not {self.impute!r}.")
        limits = () if self.clip is None else _percentiles("clip", self.clip)
        percentiles = 50, *_percentiles("quantile_range", self.quantile_range), *limits
        return np.array([each / 100 for each in percentiles])

    def _numeric(self, names: pd.Index, kinds: Iterable[str]) -> pd.Index:
        flags = np.fromiter(map(is_numeric, kinds), bool)
        if self.columns is not None and not flags.all():
            raise InvalidTypeError(f"Column {listing(names[~flags])} has no numbers to scale.")
        if not flags.any():
            raise InvalidValueError("There is nothing to fit: the data has no column of numbers.")
        return names[flags]

    def _adopt(self, table: Scales, groups: Groups, seen: pd.Index) -> Self:
        center, scale = table.figures[:2].reshape(2, -1)
        self.center_, self.scale_ = (
            groups.frame(table.names, own, ~np.isnan(center))
            if groups.by
            else np.append(own, neutral)[table.names.get_indexer(seen)]
            for own, neutral in ((center, 0.0), (scale, 1.0))
        )
        return super()._adopt(table, groups, seen)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _percentiles(name: str, given: Any) -> tuple[float, float]:
    if not isinstance(given, tuple | list | np.ndarray) or np.shape(np.array(given, object)) != (
        2,
    ):
        raise InvalidValueError(f"{name} must be two percentiles, such as (5, 95), not {given!r}.")
    low = checks.number(f"The start of {name}", given[0], 0, 100)
    return low, checks.number(f"The end of {name}", given[1], low, 100)


def _scales(names: pd.Index, quantiles: Floats) -> Scales:
    if np.isnan(quantiles).all():
        raise InvalidValueError("There is nothing to fit: the data has no values.")
    return Scales.of(names, quantiles)
