"""What the classifier and the regressor share: settings, fitting and storing."""

import math
import os
import warnings
from collections.abc import Hashable, Iterable
from typing import Any, Literal, Self

import dask
import numpy as np
from dask.utils import parse_bytes
from sklearn.base import BaseEstimator

from dask_strata import checks, storage
from dask_strata.errors import InvalidValueError, OccupiedPathError, listing
from dask_strata.graphs import run
from dask_strata.graphs.training import supervisor
from dask_strata.graphs.training.deadline import Clock
from dask_strata.graphs.training.executors import check_can_wait
from dask_strata.graphs.training.passes import Labelled
from dask_strata.graphs.training.worker_rank import RankSpec
from dask_strata.learning.data.features import TEXT
from dask_strata.learning.model.checkpoints import CheckpointFolder, model_path
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.train.contracts import TrainingPlan
from dask_strata.pipelines.estimators import labelled
from dask_strata.pipelines.estimators.fitted import check_fitted
from dask_strata.pipelines.progress import in_notebook
from dask_strata.pipelines.views.hook import HtmlView
from dask_strata.sketches.cpu.backend import compile_kernels

_MOST_SHARDS = 1024

# The first use on a machine takes seconds, which must not come out of a fit's time limit.
compile_kernels()


class ShardedEstimator(HtmlView, BaseEstimator):  # type: ignore[misc]
    """A subclass's constructor sets these attributes, and its `fit` calls `_fit`."""

    time_limit: float | None
    max_epochs: int | None
    n_shards: int | None
    checkpoint_dir: storage.PathLike | None
    random_state: int | None
    text_columns: Hashable | Iterable[Hashable] | None = None
    class_sample_rate: float | Literal["auto"] = "auto"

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
        loaded.text_columns = model.encoder.features.of_kind(TEXT).tolist() or None
        loaded._adopt(model, meta["stop_reason"], meta["history"])
        return loaded

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.allow_nan = inputs.sparse = inputs.categorical = inputs.string = True
        return tags

    def _fit(self, data: Any, y: Any, sample_weight: Any, validation: Any) -> Self:
        check_can_wait()
        clock = Clock(self._checked_time_limit())
        request = self._request(clock, data, y, sample_weight, validation)
        if isinstance(name := getattr(y, "name", None), str) and name in request.features.names:
            warnings.warn(
                f"y is named {name!r}, and so is a feature. If that column is the label, pass "
                f"y={name!r}, or the model learns from the answer.",
                stacklevel=3,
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
        warn_of_unlabelled(history["rows"]["unlabelled"], history["rows"]["read"])
        if free_text := history["free_text"]:
            warnings.warn(
                f"Column {listing(free_text)} looks like free text, but was read as categories, "
                "most of which are too rare to learn from. Name it in text_columns "
                "(--text-columns on the command line).",
                stacklevel=3,
            )
        if history["share_read"] < 1:
            warnings.warn(
                f"Reading all of the data would have used up time_limit={self.time_limit:g}, so "
                f"the model learnt from a sample of {history['share_read']:.1%} of the partitions.",
                stacklevel=3,
            )
        return self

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
        features, rows = labelled.training_data(data, y, sample_weight, self.text_columns)
        held_out = labelled.validation_data(validation, features, y, sample_weight)
        folder = None if self.checkpoint_dir is None else CheckpointFolder(self.checkpoint_dir)
        spec = RankSpec("", 0, 0, device, labelled.is_on_gpu(rows.feed), budget)
        return supervisor.FitRequest(
            features, rows, held_out, plan, seed is not None, n_shards, folder, spec
        )

    def _meta(self, stop_reason: str, history: dict[str, Any]) -> dict[str, Any]:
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
        return labelled.matched(self._model.encoder.features, data, *roles, also=also)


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


def warn_of_unlabelled(unlabelled: int, read: int) -> None:
    if unlabelled:
        message = f"{unlabelled:,} of {read:,} rows have no label, and were left out."
        warnings.warn(message, stacklevel=3)
