"""What the classifier and the regressor share: settings, fitting and storing."""

import math
import os
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import dask
import numpy as np
import pandas as pd
from dask.utils import parse_bytes
from sklearn.base import BaseEstimator

from dask_strata import atomic, checks, storage
from dask_strata.columns.ragged import Floats
from dask_strata.errors import InvalidValueError, OccupiedPathError, UnknownColumnError, listing
from dask_strata.extras import require
from dask_strata.graphs import prediction, run
from dask_strata.graphs.training import supervisor
from dask_strata.graphs.training.deadline import Clock
from dask_strata.graphs.training.executors import check_can_wait
from dask_strata.graphs.training.passes import Labelled
from dask_strata.graphs.training.worker_rank import RankSpec
from dask_strata.learning.data.features import TEXT
from dask_strata.learning.data.labels import ClassWeight
from dask_strata.learning.data.records import as_records
from dask_strata.learning.data.rows import Rows
from dask_strata.learning.model.checkpoints import CheckpointFolder, model_path
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.train.contracts import TrainingPlan
from dask_strata.pipelines.dataset import is_lazy
from dask_strata.pipelines.estimators import diagnosis, labelled
from dask_strata.pipelines.estimators.fitted import check_fitted
from dask_strata.pipelines.progress import in_notebook
from dask_strata.pipelines.roles import as_names
from dask_strata.pipelines.views.dashboard import on_dashboard
from dask_strata.pipelines.views.hook import HtmlView

if TYPE_CHECKING:
    from dask_strata.learning.model.scoring import Scorer

_MOST_SHARDS = 1024


class ShardedEstimator(HtmlView, BaseEstimator):  # type: ignore[misc]
    """A subclass's constructor sets these attributes, and its `fit` calls `_fit`."""

    time_limit: float | None
    max_epochs: int | None
    n_shards: int | None
    checkpoint_dir: storage.PathLike | None
    random_state: int | None
    warm_start: bool
    text_columns: Hashable | Iterable[Hashable] | None = None
    neighbours: bool = False
    class_sample_rate: float | Literal["auto"] = "auto"
    _is_regression: ClassVar[bool] = False

    def embed(self, data: Any) -> Any:
        """The vector that the network makes of each row: float32, rows x the embedding's width.

        Data in memory gives a NumPy array, and lazy data a Dask array. Rows that the model takes
        to be alike lie close together. The vectors of two fits cannot be compared. The width is
        usually 64, times the members of an ensemble.

        See Also
        --------
        predict : What the model concludes from that vector.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> len(ShardedClassifier(max_epochs=3).fit(data, "kind").embed(data))
        64
        """
        if one := self._one_row(data):
            return one[0].embeddings(one[1])
        rows = self._matched(data)
        return prediction.embeddings(self._model, rows.feed, rows.layout, lazy=is_lazy(data))

    def permutation_importance(
        self,
        data: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        columns: Hashable | Iterable[Hashable] | None = None,
        n_repeats: int = 5,
        max_rows: int = 100_000,
        random_state: int = 0,
    ) -> pd.DataFrame:
        """How much `score` falls when a feature's values are shuffled among the rows.

        One read draws an even sample from all partitions, so files may be sorted in any way. The
        workers then share out the features. Use rows that the model was not fitted on. A vector or
        a text is one feature, and so is each column of a sparse matrix. Features that stand in for
        each other may all look unimportant.

        Parameters
        ----------
        data, y, sample_weight
            As for `evaluate`.
        columns
            The features to measure, by default all. Each costs `n_repeats` predictions of the
            sample, and a sparse one only of the rows that it enters or leaves.
        n_repeats
            How many shuffles, up to 1,000.
        max_rows
            The most rows in the sample. It also ends at 64 MiB of encoded rows.
        random_state
            With the same partitions, it fixes the sample and the shuffles.

        Returns
        -------
        DataFrame
            By feature, the mean fall as `importance`, and its `std` over the shuffles.

        See Also
        --------
        sklearn.inspection.permutation_importance : The same figures, for data in memory.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"eyes": 2, "legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> model.permutation_importance(data, "kind")["importance"].idxmax()
        'legs'
        """
        settings = (
            checks.whole_number("n_repeats", n_repeats, 1, 1000),
            checks.whole_number("max_rows", max_rows, 2, 2**62),
            checks.whole_number("random_state", random_state, 0, 2**63 - 1),
        )
        rows, features = self._labelled(data, y, sample_weight), self._model.encoder.features.names
        names = features if columns is None else as_names(columns)
        if ((chosen := features.get_indexer(names)) < 0).any():
            raise UnknownColumnError(
                f"columns names {listing(names[chosen < 0])}, which is not a feature. The features "
                f"are {listing(features, 20)}."
            )
        falls, counts = prediction.score_falls(
            self._model, rows.feed, rows.layout, chosen, *settings
        )
        check_evaluated(*counts)
        found = {"importance": falls.mean(1), "std": falls.std(1)}
        return pd.DataFrame(found, names.rename("column"))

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
        self._model.save(path, self._meta(self._model, self.stop_reason_, self.history_))

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """The model that `save` stored at `path`, or that a fit left in that `checkpoint_dir`.

        Large class weights stay there, and are read by the workers that predict.

        See Also
        --------
        save : Has an example.
        """
        model, meta = Model.load(model_path(path))
        if (model.encoder.target is not None) != cls._is_regression:
            other = "ShardedClassifier" if cls._is_regression else "ShardedRegressor"
            raise InvalidValueError(f"{os.fspath(path)} holds a {other}. Use {other}.load.")
        return cls._restored(model, meta)

    @classmethod
    def _restored(cls, model: Model, meta: dict[str, Any]) -> Self:
        loaded = cls(**meta["parameters"])
        loaded.text_columns = model.encoder.features.of_kind(TEXT).tolist() or None
        loaded._adopt(model, meta["stop_reason"], meta["history"])
        return loaded

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.allow_nan = inputs.sparse = inputs.categorical = inputs.string = True
        return tags

    def _fit(self, data: Any, y: Any, sample_weight: Any, validation: Any, groups: Any) -> Self:
        check_can_wait()
        clock = Clock(self._checked_time_limit())
        request = self._request(clock, data, y, sample_weight, validation, groups)
        if isinstance(name := getattr(y, "name", None), str) and name in request.features.names:
            warnings.warn(
                f"y is named {name!r}, and so is a feature. If that column is the label, pass "
                f"y={name!r}, or the model learns from the answer.",
                stacklevel=3,
            )
        with in_notebook(), on_dashboard():
            fitted = supervisor.fit(request, clock)
        model, history = self._calibrated(fitted.model, fitted.history), fitted.history
        history["seconds"] = clock.summary()
        said = diagnosis.fit_warnings(model.encoder, fitted.stop_reason, history, self.time_limit)
        history["warnings"] = list(said)
        if request.folder is not None:
            model = request.folder.finish(model, self._meta(model, fitted.stop_reason, history))
            history["seconds"] = clock.summary()
        self._adopt(model, fitted.stop_reason, history)
        for message in history["warnings"]:
            warnings.warn(message, stacklevel=3)
        return self

    def _export(self, path: storage.PathLike, q: Floats) -> None:
        check_fitted(self)
        require("torch")
        from dask_strata.learning.export.model import to_onnx

        if not isinstance(path, str | os.PathLike) or not os.fspath(path).lower().endswith(".onnx"):
            raise InvalidValueError(f"The path must be that of an .onnx file, not {path!r}.")
        atomic.write_file(path, to_onnx(self._model, q))

    def _calibrated(self, model: Model, history: dict[str, Any]) -> Model:
        return model

    def _checked_class_weight(self) -> ClassWeight:
        return None

    def _checked_time_limit(self) -> float | None:
        if self.time_limit is None or self.time_limit == math.inf:
            return None
        return _above_zero("time_limit", self.time_limit, 1e9)

    def _request(
        self, clock: Clock, data: Any, y: Any, sample_weight: Any, validation: Any, groups: Any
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
            neighbours=_switch("neighbours", self.neighbours),
        )
        n_shards = _optional_count("n_shards", self.n_shards, _MOST_SHARDS)
        device, budget = run.device_setting(), _spool_budget()
        earlier = getattr(self, "_model", None) if _switch("warm_start", self.warm_start) else None
        features, rows = labelled.training_data(
            data, y, sample_weight, self.text_columns, groups, earlier and earlier.encoder.features
        )
        rows = Labelled(rows.feed, replace(rows.layout, is_regression=self._is_regression))
        class_weight = self._checked_class_weight()
        held_out = labelled.validation_data(validation, features, y, sample_weight)
        folder = None if self.checkpoint_dir is None else CheckpointFolder(self.checkpoint_dir)
        spec = RankSpec("", 0, 0, device, labelled.is_on_gpu(rows.feed), budget)
        return supervisor.FitRequest(
            features, rows, held_out, plan, seed is not None, n_shards, folder, spec, class_weight,
            earlier,
        )  # fmt: skip

    def _meta(self, model: Model, stop_reason: str, history: dict[str, Any]) -> dict[str, Any]:
        given = {**self.get_params(), "checkpoint_dir": None, "text_columns": None}
        plain = {name: np.asarray(value).item() for name, value in given.items()}
        return {"parameters": plain, "stop_reason": stop_reason, "history": history}

    def _adopt(self, model: Model, stop_reason: str, history: dict[str, Any]) -> None:
        names = model.encoder.features.names
        self._model, self.stop_reason_, self.history_ = model, stop_reason, history
        self.n_features_in_ = len(names)
        self.__dict__.pop("feature_names_in_", None)
        if all(isinstance(name, str) for name in names):
            self.feature_names_in_ = names.to_numpy(object)

    def _matched(self, data: Any, *roles: Any, also: Iterable[Hashable] = ()) -> Labelled:
        check_fitted(self)
        features = self._model.encoder.features
        return labelled.matched(features, data, *roles, also=also, owner=type(self).__name__)

    def _one_row(self, data: Any) -> tuple["Scorer", Rows] | None:
        """A single row in memory, ready to score here. A graph would take several times longer."""
        check_fitted(self)
        if isinstance(data, dict) or (type(data) is list and len(data) == 1):
            if (records := as_records(data)) is None:
                return None
            data = records[0]
        elif type(data) not in (pd.DataFrame, np.ndarray) or data.ndim != 2 or len(data) != 1:
            return None
        if run.current_client() is not None or run.device_setting() == "cuda":
            return None
        return self._model.prepare_one(data)

    def _labelled(self, data: Any, y: Any, sample_weight: Any) -> Labelled:
        if y is None:
            raise InvalidValueError("y must be the label column's name, or a label for each row.")
        return self._matched(data, y, sample_weight)

    def _keeping(self, data: Any, keep: Iterable[Hashable]) -> tuple[Labelled, prediction.Keep]:
        names = list(dict.fromkeys(keep))
        rows = self._matched(data, also=names)
        schema = rows.feed.schema
        return rows, {
            int(position): pd.Series(dtype=schema.dtypes[position], name=name)
            for position, name in zip(schema.positions(names), names, strict=True)
        }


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


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _above_zero(name: str, value: Any, most: float) -> float:
    if checks.number(name, value, 0, most) == 0:
        raise InvalidValueError(f"{name} must be above 0.")
    return float(value)


def check_evaluated(weight: float, read: int, unlabelled: int) -> None:
    """Refuse metrics of no weight or of too much, and warn of the rows that were left out."""
    if not weight:
        raise InvalidValueError(f"None of the {read:,} rows has a label and a weight above 0.")
    if not math.isfinite(weight):
        raise InvalidValueError("The weights are too large to add up. Scale them down.")
    if unlabelled:
        warnings.warn(diagnosis.unlabelled_rows(unlabelled, read), stacklevel=3)
