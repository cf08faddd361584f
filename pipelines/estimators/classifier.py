"""`ShardedClassifier`: a network whose classes are shared out among the workers."""

import math
import os
import warnings
from collections.abc import Hashable, Iterable
from typing import Any, Literal, Self

import dask
import numpy as np
import pandas as pd
from dask.utils import parse_bytes
from sklearn.base import BaseEstimator, ClassifierMixin

from dask_strata import checks, storage
from dask_strata.errors import InvalidValueError, OccupiedPathError
from dask_strata.graphs import prediction, run
from dask_strata.graphs.training import supervisor
from dask_strata.graphs.training.deadline import Clock
from dask_strata.graphs.training.executors import check_can_wait
from dask_strata.graphs.training.passes import Labelled
from dask_strata.graphs.training.worker_rank import RankSpec
from dask_strata.learning.model.checkpoints import CheckpointFolder, model_path
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.train.contracts import TrainingPlan
from dask_strata.pipelines.dataset import is_lazy
from dask_strata.pipelines.estimators import labelled
from dask_strata.pipelines.estimators.fitted import check_fitted
from dask_strata.pipelines.progress import in_notebook
from dask_strata.pipelines.views.hook import HtmlView
from dask_strata.sketches.cpu.backend import compile_kernels

_MOST_SHARDS = 1024

# The first use on a machine takes seconds, which must not come out of a fit's time limit.
compile_kernels()


class ShardedClassifier(HtmlView, ClassifierMixin, BaseEstimator):  # type: ignore[misc]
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
    ) -> None:
        self.time_limit = time_limit
        self.max_epochs = max_epochs
        self.n_shards = n_shards
        self.class_sample_rate = class_sample_rate
        self.checkpoint_dir = checkpoint_dir
        self.random_state = random_state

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
        check_can_wait()
        clock = Clock(self._checked_time_limit())
        request = self._request(clock, data, y, sample_weight, validation)
        if isinstance(name := getattr(y, "name", None), str) and name in request.features.names:
            warnings.warn(
                f"y is named {name!r}, and so is a feature. If that column is the label, pass "
                f"y={name!r}, or the model learns from the answer.",
                stacklevel=2,
            )
        with in_notebook():
            fitted = supervisor.fit(request, clock)
        model, history = fitted.model, fitted.history
        if request.folder is not None:
            history["seconds"] = clock.summary()
            meta = self._meta(fitted.stop_reason, history)
            model = request.folder.finish(model, meta)
        history["seconds"] = clock.summary()
        self._adopt(model, fitted.stop_reason, history)
        _warn_of_unlabelled(history["rows"]["unlabelled"], history["rows"]["read"])
        if history["share_read"] < 1:
            warnings.warn(
                f"Reading all of the data would have used up time_limit={self.time_limit:g}, so "
                f"the model learnt from a sample of {history['share_read']:.1%} of the partitions.",
                stacklevel=2,
            )
        return self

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
        _warn_of_unlabelled(unlabelled, read)
        return tally.metrics()

    def score(self, data: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, as `evaluate` gives it."""
        return self.evaluate(data, y, sample_weight)["accuracy"]

    def plot_history(self) -> Any:
        """A matplotlib figure of the training curves."""
        from dask_strata.pipelines.views.plots import plot_history

        return plot_history(self)

    def save(self, path: storage.PathLike) -> None:
        """Store the fitted model in the folder `path`, in place of an earlier one.

        See Also
        --------
        load : Open it again.

        Examples
        --------
        >>> import tempfile
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(f"{folder}/model")
        ...     ShardedClassifier.load(f"{folder}/model").score(data, "kind")
        1.0
        """
        check_fitted(self)
        if (inside := model_path(path)) != os.fspath(path):
            raise OccupiedPathError(
                f"{os.fspath(path)} already holds {inside}, where a checkpoint_dir keeps its "
                "model. Choose another path."
            )
        self._model.save(path, self._meta(self.stop_reason_, self.history_))

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """The model that `save` stored at `path`, or that a fit left in that `checkpoint_dir`.

        Large class weights stay there, and are read by the workers that predict.

        See Also
        --------
        save : Has an example.
        """
        model, meta = Model.load(model_path(path))
        loaded = cls(**meta["parameters"])
        loaded._adopt(model, meta["stop_reason"], meta["history"])
        return loaded

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.allow_nan = inputs.sparse = inputs.categorical = inputs.string = True
        return tags

    def _checked_time_limit(self) -> float | None:
        if self.time_limit is None or self.time_limit == math.inf:
            return None
        return _above_zero("time_limit", self.time_limit, 1e9)

    def _request(
        self, clock: Clock, data: Any, y: Any, sample_weight: Any, validation: Any
    ) -> supervisor.FitRequest:
        """Everything is checked here, before the cluster is given any work."""
        rate, seed = self.class_sample_rate, self.random_state
        spacing = min(5.0, (clock.limit or math.inf) / 10)
        plan = TrainingPlan(
            max_epochs=_optional_count("max_epochs", self.max_epochs, 10**9),
            class_sample_rate=rate if rate == "auto" else _above_zero("class_sample_rate", rate, 1),
            random_state=int(np.random.default_rng().integers(2**32))
            if seed is None
            else checks.whole_number("random_state", seed, 0, 2**63 - 1),
            batch_size=_optional_count(*_setting("batch_size", None), 2**24),
            checkpoint_seconds=checks.number(*_setting("checkpoint_seconds", spacing), 0, math.inf),
        )
        n_shards = _optional_count("n_shards", self.n_shards, _MOST_SHARDS)
        device, budget = run.device_setting(), _spool_budget()
        features, rows = labelled.training_data(data, y, sample_weight)
        held_out = labelled.validation_data(validation, features, y, sample_weight)
        folder = None if self.checkpoint_dir is None else CheckpointFolder(self.checkpoint_dir)
        spec = RankSpec("", 0, 0, device, labelled.is_on_gpu(rows.feed), budget)
        return supervisor.FitRequest(
            features, rows, held_out, plan, seed is not None, n_shards, folder, spec
        )

    def _meta(self, stop_reason: str, history: dict[str, Any]) -> dict[str, Any]:
        given = {**self.get_params(), "checkpoint_dir": None}
        plain = {name: np.asarray(value).item() for name, value in given.items()}
        return {"parameters": plain, "stop_reason": stop_reason, "history": history}

    def _adopt(self, model: Model, stop_reason: str, history: dict[str, Any]) -> None:
        names = model.encoder.features.names
        self._model, self.stop_reason_, self.history_ = model, stop_reason, history
        self.classes_ = model.encoder.classes.to_numpy(copy=True)
        self.n_features_in_ = len(names)
        self.__dict__.pop("feature_names_in_", None)
        if all(isinstance(name, str) for name in names):
            self.feature_names_in_ = names.to_numpy(object)

    def _matched(self, data: Any, *roles: Any, also: Iterable[Hashable] = ()) -> Labelled:
        check_fitted(self)
        return labelled.matched(self._model.encoder.features, data, *roles, also=also)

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


def _setting(name: str, default: Any) -> tuple[str, Any]:
    return f"The Dask setting strata.{name}", dask.config.get(f"strata.{name}", default)


def _spool_budget() -> int:
    name, value = _setting("spool_memory", "256MiB")
    try:
        return checks.whole_number(name, parse_bytes(value), 1, 2**60)
    except (ValueError, AttributeError):
        raise InvalidValueError(f"{name} must be a size like '256MiB', not {value!r}.") from None


def _optional_count(name: str, value: Any, most: int) -> int | None:
    return None if value is None else checks.whole_number(name, value, 1, most)


def _above_zero(name: str, value: Any, most: float) -> float:
    if checks.number(name, value, 0, most) == 0:
        raise InvalidValueError(f"{name} must be above 0.")
    return float(value)


def _warn_of_unlabelled(unlabelled: int, read: int) -> None:
    if unlabelled:
        message = f"{unlabelled:,} of {read:,} rows have no label, and were left out."
        warnings.warn(message, stacklevel=3)
