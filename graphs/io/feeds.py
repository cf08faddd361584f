"""Feeds turn any data into a layer with one task a partition.

A file is read inside the task that uses it, so a partition never waits in a worker's memory, and
no two passes share one.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from operator import getitem
from typing import Any, ClassVar, Self

import dask
import numpy as np
import pandas as pd
from dask.task_spec import List, TaskRef
from dask.tokenize import tokenize

from dask_strata.device import gpu_memory_advice, on_gpu
from dask_strata.errors import InvalidValueError, RowError
from dask_strata.graphs import run
from dask_strata.graphs.layers import Layer, constant, literal, stack
from dask_strata.index.row_features import RowFeatureIndex, narrowed
from dask_strata.partition import Partition, Schema, Selection
from dask_strata.sources import frames, streams
from dask_strata.sources.base import Piece, Source
from dask_strata.sources.copies import MOST_PASSES
from dask_strata.sources.files import File
from dask_strata.sources.filters.conditions import Filter
from dask_strata.sources.filters.rows import filtered
from dask_strata.sources.index_column import indexed
from dask_strata.sources.memory import MemoryPiece

_ADVICE = "Lower partition_size in open_dataset, or give a Dask collection smaller partitions."


@dataclass(frozen=True, eq=False)
class Inputs:
    """One argument a partition, and the layers that they refer to."""

    items: Sequence[Any]
    below: Sequence[Layer]
    token: str


@dataclass(frozen=True, eq=False)
class Pass:
    """What the tasks of one pass share. Calling it reads a partition and applies the function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    wanted: Selection
    attached: tuple[Hashable, ...]
    device_setting: str
    source_on_gpu: bool

    def __call__(self, data: Any, number: int, start: int | None, values: Sequence[Any]) -> Any:
        piece: Piece = MemoryPiece(data) if hasattr(type(data), "ndim") else data
        on_device = self.source_on_gpu or on_gpu(data)
        device = run.task_device(self.device_setting, data_on_gpu=on_device)
        with gpu_memory_advice(_ADVICE) if device == "cuda" else nullcontext():
            partition = replace(piece.read(self.wanted, device), number=number, device=device)
            partition = partition if start is None else partition.numbered(start)
            for offset, (name, column) in enumerate(zip(self.attached, values, strict=True)):
                partition = partition.with_column(len(self.wanted.schema) + offset, name, column)
            try:
                return self.function(partition, *self.args)
            except RowError as error:
                message, row = error.args
                raise InvalidValueError(f"{message}, in {_place(piece, partition, row)}.") from None


def _place(piece: Piece, partition: Partition, row: int) -> str:
    """A row's file, or else its label in the index."""
    before = 0
    for name, part in piece.by_file(str):
        if name is not None and row < (before := before + sum(n for _, n in part.rows_by_span())):
            return f"a row of {name}"
    return f"the row {partition.table.index[row]} of partition {partition.number}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Feed(ABC):
    """Chosen columns of some data, and then any that were attached."""

    #: Whether lazy results with one value a row are Dask arrays, and not series.
    gives_arrays: ClassVar[bool] = False
    #: The files or the data in memory, or None for a Dask collection.
    source: Source | None = None
    #: None chooses every column.
    chosen: pd.Index | None = None
    #: Chosen columns that a user has to name in order to see them.
    unlisted: tuple[Hashable, ...] = ()
    attached: tuple[tuple[Schema, Inputs], ...] = ()
    #: The text columns that a file may give as Arrow dictionaries.
    encoded: tuple[Hashable, ...] = ()
    #: So many of the first chosen columns are only counted, and may stay on their files' pages.
    n_unordered: int = 0
    #: What counting the rows found. Feeds of the same rows share it, so they are counted once.
    found_rows: list[Any] = field(default_factory=list)

    @property
    @abstractmethod
    def source_schema(self) -> Schema:
        """All the columns that could be chosen."""

    @property
    @abstractmethod
    def npartitions(self) -> int: ...

    @property
    @abstractmethod
    def example(self) -> Any:
        """A frame or matrix like the partitions, or None for files. Dask's has no rows."""

    @property
    def known_row_counts(self) -> list[int] | None:
        """The rows of each partition, if that can be told without reading any."""
        return None

    def row_counts(self) -> list[int]:
        """The rows of each partition, counted with as few columns as possible if need be."""
        return self.known_row_counts or [sum(n for _, n in own) for own in self._rows_by_span()]

    def _rows_by_span(self) -> list[list[tuple[int, int]]]:
        if not self.found_rows:
            self.found_rows[:] = run.compute(self._count_layer())
        return self.found_rows

    def _count_layer(self) -> Layer:
        bare = replace(self, chosen=self.source_schema.names[:1], attached=())
        return bare.map("count_rows", _as_one_span)

    def row_features(self) -> RowFeatureIndex:
        """Which rows have which of the chosen features."""
        features = self.schema.names[self.schema.is_feature]
        if not self.source or (index := self.source.index) is None:
            return RowFeatureIndex().append(sum(self.row_counts()), features)
        if self.known_row_counts is None:
            index = narrowed(index, chain.from_iterable(self._rows_by_span()))
        return index.select(features)

    @abstractmethod
    def indexed_by(self, name: Hashable) -> Self:
        """With a column as the index of frames. It is then neither listed nor a feature."""

    def listed(self) -> Self:
        """Without the columns that were not asked for, and show only when they are."""
        names = self.selection.schema.names
        return self.select(names[~names.isin(self.unlisted)]) if self.unlisted else self

    @abstractmethod
    def filtered(self, filter: Filter) -> Self:
        """Only the rows that a checked `filter` keeps. Nothing may be attached yet."""

    @property
    def empty_index(self) -> pd.Index:
        """An index of no rows, of the kind that lazy results declare."""
        given = self.source.empty_index if self.source else None
        return pd.RangeIndex(0) if given is None else given

    def to_frame(self) -> Any:
        """The rows as a Dask frame."""
        schema = self.schema
        if self.source and self.source.index is not None:
            schema = frames.able_to_be_missing(schema, self.source.index)
        meta = frames.empty_frame(schema).set_axis(self.empty_index)
        return self.map_frames("read", frames.as_frame, meta, schema)

    @abstractmethod
    def _inputs(self) -> tuple[Inputs, Selection]:
        """Each partition's piece, frame or matrix, and the columns to take from it."""

    @property
    def numbers_rows(self) -> bool:
        """Whether rows are numbered from 0, for want of an index of their own."""
        return self.known_row_counts is not None

    def _starts(self, counting: bool = True) -> Sequence[int | None]:
        """The number of each partition's first row, or None to keep the data's own index."""
        if not self.numbers_rows or not (counting or self.known_row_counts):
            return [None] * self.npartitions
        return [0, *np.cumsum(self.row_counts()[:-1], dtype=np.int64).tolist()]

    @cached_property
    def selection(self) -> Selection:
        source = self.source_schema
        chosen = Selection.of(source, source.names if self.chosen is None else self.chosen)
        return replace(chosen, encoded=self.encoded, unordered=frozenset(range(self.n_unordered)))

    @cached_property
    def schema(self) -> Schema:
        """The columns that a task's partition is placed in."""
        return sum((schema for schema, _ in self.attached), self.selection.schema)

    def select(self, names: Iterable[Hashable]) -> Self:
        """Only these columns, in this order, and then the attached ones."""
        own = self.selection.schema
        return replace(self, chosen=own.names.take(own.positions(names)), unlisted=())

    def as_dictionaries(self, names: Iterable[Hashable]) -> Self:
        """Hint that tasks want these columns' codes, so that Parquet need not spell them out."""
        schema = self.source_schema.take(self.source_schema.positions(names))
        is_text = [isinstance(dtype, pd.StringDtype) for dtype in schema.dtypes]
        return replace(self, encoded=tuple(schema.names[is_text]))

    def counting(self, n_columns: int) -> Self:
        """Say that tasks take the first columns through `unordered_blocks`, and not by row."""
        return replace(self, n_unordered=n_columns)

    def attach(self, name: Hashable, values: Any) -> Self:
        """Add a last column, which is no feature, from values that match the rows by position."""
        if dask.is_dask_collection(values):
            values = values.compute()
        if not hasattr(values, "shape"):
            values = (
                pd.Series(list(values))
                if isinstance(values, list | tuple | range)
                else np.asarray(values)
            )
        if values.ndim == 2 and values.shape[1] == 1:
            values = values.iloc[:, 0] if hasattr(values, "iloc") else values[:, 0]
        ends = np.cumsum(self.row_counts())
        if values.shape != (ends[-1],):
            raise InvalidValueError(
                f"{name} must be a column's name, or one value for each of the {ends[-1]:,} rows. "
                f"Its shape is {values.shape}."
            )
        rows = getattr(values, "iloc", values)
        items = [literal(rows[a:b]) for a, b in zip([0, *ends[:-1]], ends, strict=True)]
        return self._with(name, values.dtype, Inputs(items, (), uuid.uuid4().hex))

    def _with(self, name: Hashable, dtype: Any, values: Inputs) -> Self:
        column = Schema.of_columns([name], [dtype], is_feature=False)
        return replace(self, attached=(*self.attached, (column, values)))

    def map(
        self,
        stage: str,
        function: Callable[..., Any],
        *args: Any,
        numbered: bool = False,
        in_order: bool = False,
    ) -> Layer:
        """A layer of `function(partition, *args)`.

        Building it reads no data, unless rows that a filter keeps have to be `numbered`. Where
        every result will be computed, `in_order` lets a task go on reading where another stopped.
        """
        inputs, wanted = self._inputs()
        shared = self._pass(function, args, replace(wanted, with_index=numbered))
        extras = [values for _, values in self.attached]
        token = tokenize(inputs.token, [values.token for values in extras], shared, numbered)
        settings = constant(f"{stage}_settings", token, shared)
        calls = (
            (Pass.__call__, settings.ref(), item, i, start, List(*(v.items[i] for v in extras)))
            for i, (item, start) in enumerate(
                zip(inputs.items, self._starts(numbered), strict=True)
            )
        )
        below = [settings, *inputs.below, *(layer for v in extras for layer in v.below)]
        if in_order and self.source and self.source.streams:
            return _in_chains(stage, token, list(calls), below, self.source.streams)
        return stack(stage, token, calls, below)

    def map_columns(
        self, stage: str, groups: Iterable[pd.Index], function: Callable[..., Any], *args: Any
    ) -> Layer:
        """A layer of `function(partitions, n_columns, *args)`, one task a group of columns.

        Only a `source` can be read so, and its columns come as for `counting`.
        """
        assert self.source
        pieces = constant(f"{stage}_pieces", self.source.token, self.source.pieces)
        reads = [
            self._pass(_itself, (), self.select(names).counting(len(names)).selection)
            for names in groups
        ]
        calls = (
            (_over_pieces, literal(read), pieces.ref(), function, *map(literal, args))
            for read in reads
        )
        return stack(stage, tokenize(self.source.token, reads, function, args), calls, [pieces])

    def map_frames(self, stage: str, function: Callable[..., Any], meta: Any, *args: Any) -> Any:
        """Like `map`, as a Dask frame or series. `function` keeps its partition's index."""
        import dask.dataframe as dd

        from dask_strata.graphs.private_dask_expr import guarded

        layer = self.map(stage, function, *args, numbered=True)
        frame = dd.from_graph(dict(layer.graph), meta, self.divisions, layer.keys, stage)
        return guarded(frame, self.files)

    @property
    def files(self) -> Sequence[File]:
        """The files that this feed reads itself."""
        return self.source.files if self.source else ()

    @property
    def divisions(self) -> tuple[Any, ...]:
        if self.numbers_rows and all(counts := self.row_counts()):
            return (*self._starts(), sum(counts) - 1)
        return (None,) * (self.npartitions + 1)

    def _pass(self, function: Callable[..., Any], args: tuple[Any, ...], wanted: Selection) -> Pass:
        names = tuple(schema.names[0] for schema, _ in self.attached)
        return Pass(function, args, wanted, names, run.device_setting(), on_gpu(self.example))


@dataclass(frozen=True, eq=False)
class SourceFeed(Feed):
    """Files, or data in memory."""

    source: Source = field()

    @property
    def source_schema(self) -> Schema:
        return self.source.schema

    @property
    def npartitions(self) -> int:
        return len(self.source.pieces)

    @property
    def example(self) -> Any:
        return self.source.example

    @property
    def known_row_counts(self) -> list[int] | None:
        counts = [piece.n_rows for piece in self.source.pieces]
        return [count for count in counts if count is not None] or None

    def _count_layer(self) -> Layer:
        calls = ((_rows_by_span, literal(piece)) for piece in self.source.pieces)
        return stack("count_rows", self.source.token, calls)

    def filtered(self, filter: Filter) -> Self:
        source = filtered(self.source, filter, tokenize(self.source.token, filter))
        return replace(self, source=source, found_rows=[])

    def indexed_by(self, name: Hashable) -> Self:
        source = indexed(self.source, name, tokenize(self.source.token, "index", name))
        return replace(self, source=source, unlisted=(*self.unlisted, name))

    def _inputs(self) -> tuple[Inputs, Selection]:
        pieces = [literal(piece) for piece in self.source.pieces]
        return Inputs(pieces, (), self.source.token), self.selection

    @property
    def numbers_rows(self) -> bool:
        return not self.source.indexed


def _in_chains(
    stage: str, token: str, calls: list[Any], below: Sequence[Layer], ranges: Sequence[range]
) -> Layer:
    """The layer of `calls`, where those of each of the `ranges` wait for one another.

    A range may be several chains. Each passes over the rows before its own, so it pays only on a
    thread that would be idle.
    """
    n_others = len(calls) - sum(map(len, ranges))
    most = min(max(run.capacity()[0] // (len(ranges) + n_others), 1), MOST_PASSES)
    token, links = tokenize(token, most), list[Any]()
    # Without an input of its own for each link, Dask runs a whole chain before it merges anything.
    turns = stack(f"{stage}_slice_turn", token, [(int,)] * (len(calls) - n_others))
    for own in ranges:
        for numbers in np.array_split(own, min(most, len(own))):
            before = None
            for i in numbers.tolist():
                links.append((_after, before, turns.ref(len(links)), *calls[i][1:]))
                before = TaskRef((f"{stage}_slice-{token}", len(links) - 1))
                calls[i] = (getitem, before, 0)
    return stack(
        stage, token, calls, [stack(f"{stage}_slice", token, links, [turns, *below]), *below]
    )


def _after(
    before: tuple[Any, streams.Cursor] | None, _: int, *arguments: Any
) -> tuple[Any, streams.Cursor]:
    with streams.in_order(before[1] if before else None) as cursor:
        return Pass.__call__(*arguments), cursor


def _itself(partition: Partition) -> Partition:
    return partition


def _over_pieces(
    read: Pass, pieces: Sequence[Piece], function: Callable[..., Any], *args: Any
) -> Any:
    partitions = (read(piece, number, None, ()) for number, piece in enumerate(pieces))
    with streams.in_order():
        return function(partitions, len(read.wanted.schema), *args)


def _as_one_span(partition: Partition) -> list[tuple[int, int]]:
    return [(0, partition.n_rows)]


def _rows_by_span(piece: Piece) -> list[tuple[int, int]]:
    return piece.rows_by_span()
