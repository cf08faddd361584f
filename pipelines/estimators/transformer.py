"""`QuantileTransformer`: columns as uniform or normal scores, from all of the rows."""

from collections.abc import Hashable, Iterable
from typing import Any, Self

from dask_strata import checks, storage
from dask_strata.pipelines.dataset import Dataset
from dask_strata.pipelines.estimators.columnwise import Columnwise, usable
from dask_strata.pipelines.sketching import Sketch
from dask_strata.sketches.transforms.coders import LevelCoder
from dask_strata.sketches.transforms.decoders import LevelDecoder
from dask_strata.sketches.transforms.groups import Groups, segments_of
from dask_strata.sketches.transforms.scale import RankScale

_MOST_QUANTILES = 100_000


class QuantileTransformer(Columnwise):
    """Map ordered columns to a uniform or a normal distribution, as scikit-learn's does.

    Tied values get the middle of their ranks, the minimum 0 and the maximum 1. Missing values stay
    missing, and weights count as repeated rows. Unstored zeros stay zeros, so sparse data must not
    be negative, and takes the uniform scale. `QuantileBinner` says what goes in and comes out.

    Parameters
    ----------
    n_quantiles : int, default 1000
        The most knots of a column, from 2 to 100,000. The map is linear between them.
    output_distribution : "uniform" or "normal", default "uniform"
        Normal scores stop at ±5.2.
    columns : names or None
        By default, every ordered column.
    by : keys or None
        As for `sketch`. Each row is ranked within its group. `QuantileBinner` says how groups work.

    See Also
    --------
    QuantileBinner : Codes in place of scores.

    Examples
    --------
    >>> import dask_strata as ds
    >>> import pandas as pd
    >>> frame = pd.DataFrame({"x": [1.0, 20.0, 300.0]})
    >>> ds.QuantileTransformer().fit_transform(frame).x.round(2).tolist()
    [0.0, 0.5, 1.0]
    """

    _KIND = "quantile transformer"
    _table: RankScale

    def __init__(
        self,
        *,
        n_quantiles: int = 1000,
        output_distribution: str = "uniform",
        columns: Hashable | Iterable[Hashable] | None = None,
        by: Any = None,
    ) -> None:
        self.n_quantiles = n_quantiles
        self.output_distribution = output_distribution
        self.columns = columns
        self.by = by

    def fit(self, X: Any, y: Any = None, *, sample_weight: Any = None) -> Self:
        """Find the knots. A column that `y` or `sample_weight` names is left as it is."""
        n_knots, (feed, by, names) = self._n_knots(), self._chosen(X, y, sample_weight)
        summary = usable(self._summary(Dataset(feed), names, sample_weight, _eps(n_knots), by))
        scale, groups = _scale_of(summary, n_knots), Groups.of(summary)
        return self._adopt(scale, groups, self._features(feed, scale.names, groups))

    @classmethod
    def from_sketch(
        cls, sketch: Sketch, *, n_quantiles: int = 1000, output_distribution: str = "uniform"
    ) -> Self:
        """A fitted transformer for the sketch's columns, and for its groups. No data is read."""
        summary, groups, seen = cls._in_sketch(sketch)
        by = cls._by_of(groups)
        made = cls(n_quantiles=n_quantiles, output_distribution=output_distribution, by=by)
        return made._adopt(_scale_of(summary, made._n_knots()), groups, seen)

    def transform(self, X: Any) -> Any:
        """The scores, in the kind of data that came: float32 for float32, and else float64."""
        return self._as_output(
            self._recode(X, lambda _: LevelCoder(self._table, self._is_normal()))
        )

    def inverse_transform(self, X: Any) -> Any:
        """The values that have these scores: floats for numbers, and timestamps for dates.

        Times of day give durations.
        """
        return self._recode(X, lambda _: LevelDecoder.of(self._table, self._is_normal()))

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Open a saved transformer."""
        return cls._load(path, RankScale.unpack)

    def _is_normal(self) -> bool:
        choices = "uniform", "normal"
        return checks.choice("output_distribution", self.output_distribution, choices) == "normal"

    def _n_knots(self) -> int:
        """After checking every setting."""
        self._is_normal()
        return checks.whole_number("n_quantiles", self.n_quantiles, 2, _MOST_QUANTILES)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _eps(n_knots: int) -> float:
    return min(1e-3, 1 / n_knots)


def _scale_of(summary: Any, n_knots: int) -> RankScale:
    return RankScale.by_weight(*segments_of(summary, _eps(n_knots)), n_knots)
