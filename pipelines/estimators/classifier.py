"""`ShardedClassifier`: a network whose classes are shared out among the workers."""

from collections.abc import Hashable, Iterable
from typing import Any, Literal, Self

import pandas as pd
from sklearn.base import ClassifierMixin

from dask_strata import checks, storage
from dask_strata.errors import InvalidValueError
from dask_strata.graphs import prediction
from dask_strata.learning.model.fitted import Model
from dask_strata.pipelines.dataset import is_lazy
from dask_strata.pipelines.estimators.sharded import ShardedEstimator, warn_of_unlabelled


class ShardedClassifier(ClassifierMixin, ShardedEstimator):  # type: ignore[misc]
    """A neural classifier for tables of any length, with up to millions of classes.

    With a Dask client it trains on the workers, each of which holds one shard of the classes.
    Without one it trains in the calling process.

    Parameters
    ----------
    time_limit : float or None, default 60
        Seconds for all of `fit`, reading included. None sets no limit.
    max_epochs : int or None, default None
        The most passes over the rows. By default 100, or 20 with no validation rows.
    n_shards : int or None, default None
        The number of worker ranks. By default, one for each worker.
    class_sample_rate : float or "auto", default "auto"
        The share of the classes that a step scores besides the batch's own. 1 is the exact softmax.
        Evaluation and prediction are always exact.
    checkpoint_dir : path or None, default None
        A folder that the client and all workers reach. A fit that was cut off resumes from it, and
        a large model stays in it.
    random_state : int or None, default 0
    text_columns : name, list of names or None, default None
        Columns to read as words and pieces of words. Other text is read as categories.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    stop_reason_ : "time_limit", "max_epochs" or "converged"
    history_ : dict
        The training curve, the rows used, any restarts, and where the time went.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Set only if all the features' names are text.

    See Also
    --------
    open_dataset : Choose the files and columns to learn from.
    shard_index : Split class numbers among shards, for a training loop of your own.

    Examples
    --------
    >>> import pandas as pd
    >>> from dask_strata import ShardedClassifier
    >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
    >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
    >>> model.score(data, "kind")
    1.0
    """

    def __init__(
        self,
        *,
        time_limit: float | None = 60,
        max_epochs: int | None = None,
        n_shards: int | None = None,
        class_sample_rate: float | Literal["auto"] = "auto",
        checkpoint_dir: storage.PathLike | None = None,
        random_state: int | None = 0,
        text_columns: Hashable | Iterable[Hashable] | None = None,
    ) -> None:
        self.time_limit = time_limit
        self.max_epochs = max_epochs
        self.n_shards = n_shards
        self.class_sample_rate = class_sample_rate
        self.checkpoint_dir = checkpoint_dir
        self.random_state = random_state
        self.text_columns = text_columns

    def fit(self, data: Any, y: Any, sample_weight: Any = None, *, validation: Any = None) -> Self:
        """Train a new model.

        Parameters
        ----------
        data
            Anything that `open_dataset` takes. Every other column is a feature.
        y, sample_weight
            A column's name, or values aligned with the rows. Rows with no label are left out.
        validation
            What decides when to stop and which model to keep: a share of the rows, data with the
            label's column, or a tuple `(data, y)`. None chooses a share, and 0 holds nothing out.

        See Also
        --------
        evaluate : Measure the model on other rows.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> model.classes_.tolist(), model.stop_reason_
        (['cow', 'hen'], 'max_epochs')
        """
        return self._fit(data, y, sample_weight, validation)

    def predict(self, data: Any) -> Any:
        """The likeliest label of each row.

        Data in memory gives an array. Lazy data gives a Dask Series with the data's index, or a
        Dask array for a Dask array.

        See Also
        --------
        predict_top_k : The runners-up too, with probabilities.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> model.predict(pd.DataFrame({"legs": [4, 2]})).tolist()
        ['cow', 'hen']
        """
        rows = self._matched(data)
        return prediction.labels(self._model, rows.feed, rows.layout, lazy=is_lazy(data))

    def predict_proba(self, data: Any) -> Any:
        """Rows x `classes_`, as a NumPy or Dask array. A result that cannot fit is refused.

        See Also
        --------
        predict_top_k : Only the likeliest classes, which fits at any class count.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> model.predict_proba(data[:3]).argmax(axis=1).tolist()
        [1, 0, 1]
        """
        rows = self._matched(data)
        return prediction.probabilities(self._model, rows.feed, rows.layout, lazy=is_lazy(data))

    def predict_top_k(self, data: Any, k: int = 5) -> tuple[Any, Any]:
        """The `k` likeliest labels, best first, and their probabilities: two arrays, rows x k.

        With fewer than `k` classes, there is a column for each class.

        See Also
        --------
        predict_proba : The probabilities of all classes.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> labels, probabilities = model.predict_top_k(data[:1], k=2)
        >>> labels.tolist(), probabilities.shape
        ([['hen', 'cow']], (1, 2))
        """
        rows = self._matched(data)
        k = self._checked_k(k)
        return prediction.top_k(self._model, rows.feed, rows.layout, k, lazy=is_lazy(data))

    def evaluate(self, data: Any, y: Any, sample_weight: Any = None) -> dict[str, float]:
        """`accuracy`, `top_5_accuracy`, `log_loss`, `balanced_accuracy` and `macro_f1`.

        Rows of a class that was not fitted count as errors. Rows with no label are left out.

        See Also
        --------
        score : The accuracy alone.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> model.evaluate(data, "kind")["macro_f1"]
        1.0
        """
        if y is None:
            raise InvalidValueError("y must be the label column's name, or a label for each row.")
        rows = self._matched(data, y, sample_weight)
        tally, read, unlabelled = prediction.tally(self._model, rows.feed, rows.layout)
        if not tally.by_class.any():
            raise InvalidValueError(f"None of the {read:,} rows has a label and a weight above 0.")
        if not tally.is_finite():
            raise InvalidValueError("The weights are too large to add up. Scale them down.")
        warn_of_unlabelled(unlabelled, read)
        return tally.metrics()

    def score(self, data: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, as `evaluate` gives it."""
        return self.evaluate(data, y, sample_weight)["accuracy"]

    def _adopt(self, model: Model, stop_reason: str, history: dict[str, Any]) -> None:
        super()._adopt(model, stop_reason, history)
        self.classes_ = model.encoder.classes.to_numpy(copy=True)

    def _checked_k(self, k: int) -> int:
        return min(checks.whole_number("k", k, 1, 2**31), len(self.classes_))


def prediction_frame(
    model: ShardedClassifier, data: Any, *, keep: Iterable[Hashable] = (), k: int = 1
) -> Any:
    """A Dask frame of the columns `keep`, `prediction` and `probability`, from a single read.

    The runners-up follow as `prediction_2`, `probability_2` and so on.
    """
    names = list(dict.fromkeys(keep))
    rows = model._matched(data, also=names)
    schema = rows.feed.schema
    kept = {
        int(position): pd.Series(dtype=schema.dtypes[position], name=name)
        for position, name in zip(schema.positions(names), names, strict=True)
    }
    return prediction.frame(model._model, rows.feed, rows.layout, kept, model._checked_k(k))
