"""Feeds over Dask frames and arrays. Importing this imports `dask.dataframe`, which is slow."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, Self

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, TaskRef
from dask.tokenize import tokenize

from dask_strata.device import to_host
from dask_strata.errors import InvalidValueError
from dask_strata.graphs.io.feeds import Feed, Inputs, Pass
from dask_strata.graphs.layers import Layer, constant
from dask_strata.graphs.private_dask_expr import example_of, guarded, untuned
from dask_strata.partition import Schema, Selection, name_index, with_column
from dask_strata.sources.filters.conditions import Filter
from dask_strata.sources.filters.rows import kept_rows
from dask_strata.sources.memory import as_matrix, scaled_schema, schema_of
from dask_strata.sources.scaling import scaled


def feed_of(collection: Any, row_total: float | None = None) -> Feed:
    """The feed of a Dask frame, series or array."""
    feed: Feed
    if hasattr(type(collection), "divisions"):
        feed = FrameFeed(collection.to_frame() if collection.ndim == 1 else collection)
    else:
        if collection.ndim == 2:
            if np.isnan(collection.shape[1]):
                raise InvalidValueError("The array's width is unknown. Call compute_chunk_sizes().")
            collection = collection.rechunk({1: -1}) if collection.numblocks[1] > 1 else collection
        feed = ArrayFeed(collection)
    if row_total is None:
        return feed
    dtype = scaled_schema(feed.schema, feed.example).dtypes[0]
    meta = as_matrix(feed.example).astype(dtype)
    matrix = collection[:, None] if collection.ndim == 1 else collection
    return ArrayFeed(matrix.map_blocks(_scaled, row_total, meta=meta))


def _scaled(block: Any, total: float) -> Any:
    return scaled(as_matrix(block), total)


def inputs_of(collection: Any) -> Inputs:
    graph, keys = collection.__dask_graph__(), list(flatten(collection.__dask_keys__()))
    name = keys[0][0]
    if not isinstance(graph, HighLevelGraph) or name not in graph.layers:
        # `from_delayed` makes aliases that bear their target's key, which fusing an array loses.
        tasks = {
            key: Alias(key, node.target) if isinstance(node, Alias) else node
            for key, node in graph.items()
        }
        graph = HighLevelGraph({name: tasks}, {name: set()})
    return Inputs([TaskRef(key) for key in keys], [Layer(graph, name, len(keys))], name)


@dataclass(frozen=True, eq=False)
class FrameFeed(Feed):
    frame: Any
    #: Attached Dask series, which are the frame's last columns.
    series_names: tuple[Hashable, ...] = ()
    #: Applied once the columns are chosen, so that Dask still reads no others.
    filters: tuple[Filter, ...] = ()
    #: The column that is also the index, if there is one. It too is applied late.
    index_names: tuple[Hashable, ...] = ()

    @cached_property
    def source_schema(self) -> Schema:
        schema = schema_of(self.example)
        return replace(
            schema, is_feature=~schema.names.isin([*self.series_names, *self.index_names])
        )

    @property
    def npartitions(self) -> int:
        return int(self.frame.npartitions)

    @property
    def divisions(self) -> tuple[Any, ...]:
        return (None,) * (self.npartitions + 1) if self.index_names else tuple(self.frame.divisions)

    @property
    def example(self) -> Any:
        return example_of(self.frame)

    @property
    def empty_index(self) -> pd.Index:
        return to_host(reduce(_indexed, self.index_names, self.example).index)

    def to_frame(self) -> Any:
        return guarded(self._chosen_frame().copy())

    def attach(self, name: Hashable, values: Any) -> Self:
        if not dask.is_dask_collection(values) or values.npartitions != self.npartitions:
            return super().attach(name, values)
        if not hasattr(values, "divisions"):
            # An array that does not know its chunks came from a frame. Any other may be cut anyhow.
            if not np.isnan(values.shape[0]):
                return super().attach(name, values)
            values = dd.from_dask_array(values.ravel() if values.ndim > 1 else values)
        elif values.ndim == 2 and len(values.columns) == 1:
            values = values[values.columns[0]]
        if self.attached or values.ndim != 1:
            return super().attach(name, values)
        # One expression for both, since rows that were computed twice may differ in their order.
        own = self._chosen_frame()
        meta = with_column(example_of(own), example_of(values), name)
        frame = dd.map_partitions(
            with_column, own, values, name, meta=meta, align_dataframes=False,
            enforce_metadata=False,
        )  # fmt: skip
        series_names = (*self.series_names, *self.index_names, name)
        return replace(
            self, frame=frame, chosen=None, filters=(), index_names=(), series_names=series_names
        )

    def indexed_by(self, name: Hashable) -> Self:
        return replace(self, index_names=(name,), unlisted=(*self.unlisted, name))

    def filtered(self, filter: Filter) -> Self:
        return replace(self, filters=(*self.filters, filter), found_rows=[])

    def _chosen_frame(self) -> Any:
        names = self.selection.schema.names
        tested = [name for filter in self.filters for name in filter.names]
        needed = dict.fromkeys([*names, *tested, *self.index_names])
        frame = _with_columns(self.frame, name_index(needed))
        for filter in self.filters:
            keep = partial(kept_rows, filter=filter)
            frame = frame.map_partitions(keep, meta=example_of(frame), enforce_metadata=False)
        for name in self.index_names:
            meta, index = _indexed(example_of(frame), name), partial(_indexed, name=name)
            frame = frame.map_partitions(index, meta=meta, enforce_metadata=False).clear_divisions()
        return _with_columns(frame, names)

    def _wanted(self) -> Selection:
        return Selection(self.selection.schema, np.arange(len(self.selection.schema)))

    def _inputs(self) -> tuple[Inputs, Selection]:
        # Tuned, two passes over different columns would differ in their partitions.
        return inputs_of(untuned(self._chosen_frame())), self._wanted()

    def map_frames(self, stage: str, function: Callable[..., Any], meta: Any, *args: Any) -> Any:
        # Built on the frame's own expression, the result can be assigned to it without a shuffle.
        shared = self._pass(function, args, self._wanted())
        settings = constant(f"{stage}_settings", tokenize(shared), shared).delayed()
        frame = self._chosen_frame().map_partitions(
            _apply, settings, meta=meta, enforce_metadata=False, token=stage
        )
        return guarded(frame)


def _with_columns(frame: Any, names: pd.Index) -> Any:
    return frame if names.equals(name_index(frame.columns)) else frame[list(names)]


def _indexed(frame: Any, name: Hashable) -> Any:
    return frame.set_index([name], drop=False)


def _apply(frame: Any, shared: Pass) -> Any:
    return shared(frame, 0, None, ())


@dataclass(frozen=True, eq=False)
class ArrayFeed(Feed):
    """An array whose blocks hold whole rows."""

    gives_arrays = True
    array: Any
    #: Whether the rows were numbered before a filter made their number unknown.
    was_numbered: bool = False

    @cached_property
    def source_schema(self) -> Schema:
        return schema_of(self.example, self.array.shape[1] if self.array.ndim == 2 else 1)

    @property
    def npartitions(self) -> int:
        return int(self.array.numblocks[0])

    @property
    def example(self) -> Any:
        return example_of(self.array)

    @property
    def known_row_counts(self) -> list[int] | None:
        return None if np.isnan(self.array.shape[0]) else list(self.array.chunks[0])

    @property
    def numbers_rows(self) -> bool:
        return self.was_numbered or super().numbers_rows

    def indexed_by(self, name: Hashable) -> Self:
        raise InvalidValueError("The results of a Dask array are arrays, which have no index.")

    def filtered(self, filter: Filter) -> Self:
        chunks = ((np.nan,) * self.npartitions, *self.array.chunks[1:])
        keep = partial(kept_rows, filter=filter)
        array = self.array.map_blocks(keep, chunks=chunks, meta=self.example)
        return replace(self, array=array, was_numbered=self.numbers_rows, found_rows=[])

    def attach(self, name: Hashable, values: Any) -> Self:
        if dask.is_dask_collection(values) and hasattr(values, "chunks") and values.ndim == 1:
            if values.shape[0] == self.array.shape[0]:
                values = values.rechunk(self.array.chunks[:1])
            if values.npartitions == self.npartitions:
                return self._with(name, values.dtype, inputs_of(values))
        return super().attach(name, values)

    def _inputs(self) -> tuple[Inputs, Selection]:
        return inputs_of(self.array), self.selection
