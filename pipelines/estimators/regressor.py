"""`ShardedRegressor`: the sharded network, learning the bins of a numeric target."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from dask_strata import checks, storage
from dask_strata.columns.ragged import Floats
from dask_strata.errors import InvalidValueError
from dask_strata.graphs import prediction
from dask_strata.learning.data.levels import LEVELS, shares_below
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.model.regression import estimates_of
from dask_strata.pipelines.dataset import is_lazy
from dask_strata.pipelines.estimators.sharded import ShardedEstimator, check_evaluated


class ShardedRegressor(RegressorMixin, ShardedEstimator):  # type: ignore[misc]
    """A neural regressor for tables of any length, which predicts a mean and any quantile.

    It learns a whole distribution for each row, over bins that a sketch cuts the target into. It
    reads data, trains, recovers and is stored as `ShardedClassifier` is.

    Parameters
    ----------
    time_limit : float or None, default 60
        Seconds for all of `fit`, reading included. None sets no limit.
    max_epochs : int or None, default None
        The most passes over the rows.
    n_shards : int or None, default None
        The number of worker ranks. By default, one for each worker.
    checkpoint_dir : path or None, default None
        A folder that the client and all workers reach. A fit that was cut off resumes from it.
    random_state : int or None, default 0
        As for the classifier.
    text_columns : names or None, default None
        Columns to read as words and pieces of words, and not as categories.
    warm_start : bool, default False
        As for the classifier. Targets beyond the model's range get bins of their own.

    Attributes
    ----------
    stop_reason_ : str
        "time_limit", "max_epochs" or "converged".
    history_ : dict
        The training curve, the rows used, any restarts and warnings, and where the time went. Its
        `curve` has `validation_loss`, `validation_temperature`, `validation_skill` (the share of a
        guess's CRPS that the model saves) and `validation_rmse`. These count each target as the
        mean of its bin.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Set only if all the features' names are text.

    Method
    ------
    The first pass sketches the target and cuts it into about one bin for every 20 rows, from 32 to
    256. Half of the bins go by weight, and the rest keep the bins of a long tail narrow. A value
    that is common gets a bin to itself. The network learns the bins as its classes.

    The loss knows that the bins are ordered: it adds log loss to the continuous ranked probability
    score (CRPS), and guessing gives 1. Validation keeps the model with the best CRPS, and the
    temperature with the least loss, which widens or narrows all its distributions. It also
    counts where in their distributions its targets fall. If 2% lie below the level of 0.01, the 1%
    quantile is read at a lower level. Few rows move the levels little, and means not at all. The
    shares hold over all rows together, and not for each kind of row. With no validation rows there
    are no such corrections, and intervals tend to be too narrow.

    A mean is the sum of the bins' own means, weighted by their chances. Within a bin, quantiles
    follow the training targets that fell in it.

    It passes scikit-learn's estimator checks, with the classifier's exceptions other than those
    about labels of any type.

    See Also
    --------
    ShardedClassifier : For labels that are not amounts.

    Examples
    --------
    >>> import pandas as pd
    >>> from dask_strata import ShardedRegressor
    >>> data = pd.DataFrame({"rooms": [1, 2] * 32, "rent": [500, 900] * 32})
    >>> model = ShardedRegressor(max_epochs=10).fit(data, "rent")
    >>> model.predict(data[:2]).round(-2).tolist()
    [500.0, 900.0]
    >>> model.predict_quantiles(data[:2], [0.1, 0.9]).tolist()
    [[500.0, 500.0], [900.0, 900.0]]
    >>> list(model.evaluate(data, "rent"))
    ['rmse', 'mae', 'r2', 'pinball']
    """

    _is_regression = True

    def __init__(
        self,
        *,
        time_limit: float | None = 60,
        max_epochs: int | None = None,
        n_shards: int | None = None,
        checkpoint_dir: storage.PathLike | None = None,
        random_state: int | None = 0,
        text_columns: Hashable | Iterable[Hashable] | None = None,
        warm_start: bool = False,
    ) -> None:
        self.time_limit = time_limit
        self.max_epochs = max_epochs
        self.n_shards = n_shards
        self.checkpoint_dir = checkpoint_dir
        self.random_state = random_state
        self.text_columns = text_columns
        self.warm_start = warm_start

    def fit(
        self,
        data: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        validation: Any = None,
        groups: Any = None,
    ) -> Self:
        """Train the model. `y` holds finite numbers, and rows where it is missing are left out.

        The target holds numbers, booleans or decimals, and is read as float64. It needs no scaling,
        though values nearer to 0 than 1e-290 count as 0. Text, times, and values beyond ±10³⁰⁰,
        infinity included, are refused.

        A wild target, such as one mistaken 10¹², counts as the nearest of the others, with a
        warning and a count in `history_["wild_targets"]`. It is wild if it is among the last four
        rows at either end (one in a hundred, in small data), beyond a gap of ten times the range of
        the rest. More such rows, up to one in a hundred, are refused if the gap is 100 times that
        range. Other far values count in full, so make a code such as -9999 missing. `evaluate`
        takes every target as it is.

        See Also
        --------
        ShardedClassifier.fit : Describes the arguments.
        """
        return self._fit(data, y, sample_weight, validation, groups)

    def predict(self, data: Any) -> Any:
        """The mean of each row's distribution, as float64.

        Data in memory gives an array. Lazy data gives a Dask Series with the data's index, or a
        Dask array for a Dask array.

        See Also
        --------
        predict_quantiles : The median, or an interval.
        """
        if one := self._one_row(data):
            return estimates_of(self._model, *one, np.empty(0))[:, 0]
        rows = self._matched(data)
        return prediction.means(self._model, rows.feed, rows.layout, lazy=is_lazy(data))

    def predict_quantiles(self, data: Any, q: float | Sequence[float] = (0.1, 0.5, 0.9)) -> Any:
        """Rows x `q`, as a NumPy or Dask array. They never cross, nor leave the fitted range.

        A target with few distinct values has only those values as quantiles, so its intervals cover
        more than their share.

        See Also
        --------
        predict : The mean.
        """
        if not len(shares := _checked_shares(q)):
            raise InvalidValueError("q must hold at least one share, such as 0.5.")
        if one := self._one_row(data):
            return estimates_of(self._model, *one, shares)[:, 1:]
        rows = self._matched(data)
        return prediction.quantiles(self._model, rows.feed, rows.layout, shares, lazy=is_lazy(data))

    def evaluate(self, data: Any, y: Any, sample_weight: Any = None) -> dict[str, float]:
        """`rmse`, `mae` and `r2` of `predict`, and the mean `pinball` loss at 0.1, 0.5 and 0.9.

        It runs at once, and the metrics are scikit-learn's. Rows with no target are left out.

        See Also
        --------
        score : `r2` alone.
        """
        rows = self._labelled(data, y, sample_weight)
        found, read, unlabelled = prediction.residuals(self._model, rows.feed, rows.layout)
        check_evaluated(found.weight, read, unlabelled)
        # As in scikit-learn, one row has no variance to explain.
        return found.metrics() | ({"r2": math.nan} if read - unlabelled < 2 else {})

    def score(self, data: Any, y: Any, sample_weight: Any = None) -> float:
        """R², as `evaluate` gives it."""
        return self.evaluate(data, y, sample_weight)["r2"]

    def to_onnx(self, path: storage.PathLike, q: float | Sequence[float] = (0.1, 0.5, 0.9)) -> None:
        """Write the model to an `.onnx` file, whose outputs are `prediction` and `quantiles`.

        Both are doubles. The quantiles are those at `q`, which the file's metadata lists too.

        See Also
        --------
        ShardedClassifier.to_onnx : Describes the inputs, and what is refused.
        """
        if not len(shares := _checked_shares(q)):
            raise InvalidValueError("q must hold at least one share, such as 0.5.")
        self._export(path, shares)

    def _calibrated(self, model: Model, history: dict[str, Any]) -> Model:
        """The model with the best validation's temperature and levels. The curve loses cells."""
        assert model.encoder.target is not None
        best = max(history["curve"] or [{}], key=lambda r: r.get("validation_skill", -math.inf))
        bins = replace(model.encoder.target, temperature=best.get("validation_temperature", 1.0))
        if cells := best.get("validation_cells"):
            bins = replace(bins, levels=(shares_below(np.array(cells)).tolist(), LEVELS.tolist()))
        for record in history["curve"]:
            record.pop("validation_cells", None)
        return Model(replace(model.encoder, target=bins), model.snapshot)


def estimate_frame(
    model: ShardedRegressor,
    data: Any,
    *,
    keep: Iterable[Hashable] = (),
    q: Sequence[float] = (),
    embed: bool = False,
) -> Any:
    """A Dask frame of the columns `keep`, `prediction` and `quantile_<q>`, from a single read."""
    rows, kept = model._keeping(data, keep)
    shares = _checked_shares(list(dict.fromkeys(q)))
    return prediction.estimate_frame(model._model, rows.feed, rows.layout, kept, shares, embed)


def _checked_shares(q: Any) -> Floats:
    return np.array([checks.number("q", share, 0, 1) for share in (q if np.ndim(q) else [q])])
