"""What the binner, the transformer and the scaler share: their input, and how columns match.

Frames and files match by name, and arrays by position. Columns that were not fitted pass through.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import check_array

from dask_strata import storage
from dask_strata.columns import structs
from dask_strata.device import on_gpu
from dask_strata.errors import InvalidTypeError, InvalidValueError, UnknownColumnError, listing
from dask_strata.graphs import recoding as graphs
from dask_strata.graphs import run
from dask_strata.graphs.groups import summary_graph
from dask_strata.graphs.io.feeds import Feed
from dask_strata.partition import Schema, name_index
from dask_strata.pipelines.dataset import Dataset, feed_for, is_lazy
from dask_strata.pipelines.estimators.fitted import check_fitted
from dask_strata.pipelines.grouping import group_keys, grouped_columns
from dask_strata.pipelines.ordered import keep_ordered, ordered_columns, ordered_names, summary_of
from dask_strata.pipelines.roles import as_names, feature_names, passing_through
from dask_strata.pipelines.sketching import Sketch
from dask_strata.pipelines.sketching import summary_of as summary_in
from dask_strata.pipelines.views.hook import HtmlView
from dask_strata.sketches.cuts import Cuts
from dask_strata.sketches.groups.keys import GroupKey
from dask_strata.sketches.transforms.coders import Coder
from dask_strata.sketches.transforms.groups import Groups
from dask_strata.sketches.transforms.recoding import UNFITTED, Recoding
from dask_strata.sketches.transforms.robust import Scales
from dask_strata.sources.arrow import tables
from dask_strata.sources.cells import anndata_objects


class Columnwise(HtmlView, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """An estimator that learns from a summary of each column."""

    _KIND: ClassVar[str]
    #: Version 1 of the binner and the transformer is version 2 without groups.
    _VERSION: ClassVar[int] = 2
    by: Any
    columns: Hashable | Iterable[Hashable] | None
    _table: Cuts | Scales

    def __init_subclass__(cls, **options: Any) -> None:
        # scikit-learn's wrapper computes lazy results, and renames a frame's columns by position.
        super().__init_subclass__(auto_wrap_output_keys=None, **options)

    def set_output(self, *, transform: str | None = None) -> Self:
        """As in scikit-learn, for results in the host's memory. Lazy results stay lazy."""
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}
        return self

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """`fit` and then `transform`."""
        # A stream can be read only once.
        X = tables.reusable(X) if tables.speaks_arrow(X) and not is_lazy(X) else X
        return super().fit_transform(X, y, **fit_params)

    def _as_output(self, result: Any) -> Any:
        own = getattr(self, "_sklearn_output_config", {})
        wanted = own.get("transform", get_config()["transform_output"])
        if wanted != "default" and tables.speaks_arrow(result):
            if type(result).__module__.startswith(wanted):
                return result
            result = tables.as_pandas(result).reset_index(drop=True)
        elif wanted != "default" and anndata_objects.is_anndata(result):
            result = result.to_df()
        is_frame = isinstance(result, pd.DataFrame)
        if wanted in ("default", is_frame and "pandas") or is_lazy(result) or on_gpu(result):
            return result
        names = result.columns if is_frame else self.get_feature_names_out()
        wrapper = FunctionTransformer(feature_names_out=lambda *_: names)
        return wrapper.set_output(transform=wanted).fit_transform(result)

    def _chosen(self, X: Any, y: Any, weights: Any) -> tuple[Feed, tuple[GroupKey, ...], pd.Index]:
        """The data, the keys, and the ordered columns that may be fitted."""
        feed = feed_for(_checked_array(X, self))
        by = () if self.by is None else group_keys(self.by)
        keys = [key.name for key in by]
        return feed, by, ordered_names(feed, self.columns, weights, y, besides=keys)

    def _summary(
        self, data: Dataset, names: pd.Index, weights: Any, eps: float, by: Sequence[GroupKey] = ()
    ) -> Any:
        """Of those `names` whose values turn out to be ordered."""
        if by:
            grouped = grouped_columns(data, by, names, weights, eps=eps, nonzero=False)
            [summary] = run.compute(summary_graph(grouped))
        else:
            summary = summary_of(ordered_columns(data, names, weights), eps)
        return keep_ordered(summary, named=self.columns is not None)

    @staticmethod
    def _features(feed: Feed, names: pd.Index, groups: Groups) -> pd.Index:
        return feature_names(passing_through(feed, [*names, *groups.names]), {})

    def _adopt(self, table: Any, groups: Groups, seen: pd.Index) -> Self:
        self._table, self._groups, self._seen, self.n_features_in_ = table, groups, seen, len(seen)
        self.__dict__.pop("feature_names_in_", None)
        if all(isinstance(name, str) for name in seen):
            self.feature_names_in_ = seen.to_numpy(object)
        return self

    @staticmethod
    def _in_sketch(sketch: Sketch) -> tuple[Any, Groups, pd.Index]:
        """Its summary, its groups, and the columns that count as seen."""
        if not isinstance(sketch, Sketch):
            hint = " Call .compute() on it." if hasattr(sketch, "compute") else ""
            raise InvalidTypeError(
                f"from_sketch takes a Sketch, not {type(sketch).__name__}.{hint}"
            )
        groups = Groups.of(summary := usable(summary_in(sketch)))
        return summary, groups, name_index([*groups.names, *summary.names])

    @staticmethod
    def _by_of(groups: Groups) -> Any:
        """The argument `by` that makes these groups."""
        keys = [*map(_as_given, groups.by)]
        return keys[0] if len(keys) == 1 else keys or None

    def _recode(self, X: Any, coder_for: Any) -> Any:
        """Apply `coder_for(whether the data is sparse)`, and return the kind of data that came."""
        check_fitted(self)
        X = _checked_array(X, self, min_rows=0)
        whole, lazy, keys = feed_for(X), is_lazy(X), self._groups.names
        feed = passing_through(whole, [*self._table.names, *keys])
        if is_cells := anndata_objects.is_anndata(X):
            feed = feed.select(feed.schema.names[feed.schema.in_matrix])
        # Keys that show only when they are named, as a cell's `obs` do, come with the result.
        if len(unlisted := keys[(feed.schema.find(keys) < 0) & (whole.schema.find(keys) >= 0)]):
            feed = whole.select([*feed.schema.names, *unlisted])
        schema, coder = feed.schema, coder_for(feed.schema.sparse)
        numbers, keys = self._numbers(schema, is_cells or (lazy and feed.source is not None))
        is_arrow = not lazy and tables.speaks_arrow(X)
        if is_arrow or not schema.in_matrix.any():
            schema, numbers = self._as_fitted(schema, numbers)
        recoding = Recoding(coder, self._groups, keys, _results(coder, schema, numbers), numbers)
        if is_arrow:
            # The other columns pass through as they are, and never see pandas.
            fitted = recoding.take(np.flatnonzero(numbers != UNFITTED))
            frame = graphs.frames(feed.select(fitted.inputs), fitted, lazy=False, gpu=False)
            return tables.with_columns(X, frame, schema.names)
        if not schema.in_matrix.any():
            gpu = on_gpu(X if feed.source else feed.example)
            frame = graphs.frames(feed.as_dictionaries(keys), recoding, lazy=lazy, gpu=gpu)
            if isinstance(X, pd.DataFrame) and isinstance(X.columns, pd.MultiIndex):
                frame.columns = pd.MultiIndex.from_tuples(frame.columns, names=X.columns.names)
            return frame
        if lazy and feed.source:
            return Dataset(graphs.recoded(feed.source, feed.selection, recoding))
        matrix = graphs.matrices(feed, recoding)
        return anndata_objects.like(X, matrix) if is_cells else matrix

    def _numbers(self, schema: Schema, from_files: bool) -> tuple[Any, pd.Index]:
        """For each column of `schema`, its number among the fitted ones, and the keys' names."""
        names, fitted = schema.names, self._table.names
        found, seen = fitted.isin(names), self._seen
        is_array = _by_position(names) and schema.in_matrix.all()
        if is_array and len(names) != len(seen) and (_by_position(seen) or not found.all()):
            raise InvalidValueError(
                f"X has {len(names)} features, but {type(self).__name__} is expecting "
                f"{len(seen)} features as input."
            )
        unnamed = not found.all() if _by_position(names) else _by_position(seen) and not found.any()
        if unnamed and len(names) == len(seen):
            names = seen
        numbers = fitted.get_indexer(names)
        lacking = fitted[~fitted.isin(names)]
        structs.refuse_hidden(schema, [*lacking, *self._groups.names.difference(names, sort=False)])
        # Files come and go with their columns. In a frame, a lost column is a mistake.
        if len(lacking) == len(fitted) or (len(lacking) and not from_files):
            raise UnknownColumnError(f"The data lacks the fitted column {listing(lacking)}.")
        places = names.get_indexer(keys := self._groups.names)
        if (places < 0).any():
            raise UnknownColumnError(
                f"The data lacks {listing(keys[places < 0])}, which tells the group of each row."
            )
        return np.where(numbers < 0, UNFITTED, numbers), schema.names.take(places)

    def _as_fitted(self, schema: Schema, numbers: Any) -> tuple[Schema, Any]:
        """With the fitted columns that files lack, and those seen in `fit` in that order."""
        lacking = np.setdiff1d(np.arange(len(self._table.names)), numbers)
        if len(lacking):
            dtypes = [
                np.dtype("f4" if each == "float32" else "f8") for each in self._table.types[lacking]
            ]
            schema += Schema.of_columns(self._table.names.take(lacking), dtypes)
        places = self._seen.get_indexer(schema.names)
        order, known = np.arange(len(schema)), np.flatnonzero(places >= 0)
        order[known] = known[np.argsort(places[known])]
        return schema.take(order), np.append(numbers, lacking)[order]

    def save(self, path: storage.PathLike) -> None:
        """Store the fitted estimator as a folder, in place of an earlier one there."""
        check_fitted(self)
        table: Any = self._table
        (meta, arrays), (by, keys) = table.pack(), self._groups.pack()
        settings = {
            name: np.asarray(value).tolist()
            for name, value in self.get_params().items()
            if name not in ("by", "columns")
        }
        settings["columns"] = None
        if self.columns is not None:
            settings["columns"] = storage.names_to_json(as_names(self.columns))
        meta |= by | {"settings": settings, "seen": storage.names_to_json(self._seen)}
        storage.save(path, self._KIND, self._VERSION, meta, arrays | keys)

    @classmethod
    def _load(cls, path: storage.PathLike, unpack: Any) -> Self:
        stored = storage.load(path, cls._KIND, cls._VERSION)
        settings = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in stored.meta["settings"].items()
        }
        if settings["columns"] is not None:
            settings["columns"] = storage.names_from_json(settings["columns"])
        groups = Groups.unpack(stored.meta, stored)
        seen = name_index(storage.names_from_json(stored.meta["seen"]))
        made = cls(**settings, by=cls._by_of(groups))
        return made._adopt(unpack(stored.meta, stored), groups, seen)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


def _as_given(key: GroupKey) -> Any:
    if (period := key.period) is None:
        return key.name
    closed, label = (("left", "right")[side] for side in (period.closed_right, period.label_right))
    offset = pd.Timedelta(period.offset) if period.offset else None
    return pd.Grouper(
        key=key.name, freq=period.freq, closed=closed, label=label, origin=period.origin,
        offset=offset,
    )  # fmt: skip


def _by_position(names: pd.Index) -> bool:
    return bool(names.equals(pd.RangeIndex(len(names))))


def _checked_array(X: Any, estimator: Columnwise, min_rows: int = 1) -> Any:
    """Hold arrays and lists in memory to scikit-learn's rules. Other data goes on as it is."""
    if is_lazy(X) or on_gpu(X) or isinstance(X, pd.DataFrame | pd.Series | np.ma.MaskedArray):
        return X
    # A query that has yet to run is refused later, with advice.
    if anndata_objects.is_anndata(X) or hasattr(type(X), "collect"):
        return X
    if tables.speaks_arrow(X):
        return tables.reusable(X)
    keeps_type = getattr(getattr(X, "dtype", None), "kind", "O") in "biufMm"
    try:
        return check_array(
            X, accept_sparse=["csr", "csc"], dtype=None if keeps_type else "numeric",
            ensure_all_finite=False, ensure_min_samples=min_rows, estimator=estimator,
        )  # fmt: skip
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(str(error)) from error


def usable(summary: Any) -> Any:
    if not len(summary.names):
        raise InvalidValueError("There is nothing to fit: the data has no ordered column.")
    if not summary.n_rows:
        raise InvalidValueError("There is nothing to fit: the data has no rows.")
    if summary.count.any() and not summary.has_values.any():
        raise InvalidValueError("There is nothing to fit: every weight is zero.")
    return summary


def _results(coder: Coder, schema: Schema, numbers: Any) -> Schema:
    dtypes, fitted = schema.dtypes.copy(), np.flatnonzero(numbers != UNFITTED)
    dtypes[fitted] = [coder.dtype(numbers[i], dtypes[i]) for i in fitted]
    if schema.in_matrix.any():
        dtypes[schema.in_matrix] = np.result_type(*set(dtypes[schema.in_matrix]))
    return replace(schema, dtypes=dtypes)
