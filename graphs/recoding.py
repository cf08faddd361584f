"""The graphs of `transform`: a feed's partitions, recoded, as a frame, an array or a source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from dask.task_spec import Task
from dask.tokenize import tokenize

from dask_strata.columns.ragged import Ints
from dask_strata.device import Device, on_gpu
from dask_strata.graphs.io import outputs
from dask_strata.graphs.io.feeds import Feed, Inputs, SourceFeed
from dask_strata.graphs.layers import constant, literal
from dask_strata.partition import Partition, Selection, is_sparse
from dask_strata.sketches.transforms.recoding import UNFITTED, Recoding, sparse_dtype
from dask_strata.sources.base import Piece, Source, WrappedPiece
from dask_strata.sources.frames import as_frame, empty_frame


def _frame(partition: Partition, recoding: Recoding, moved: Ints, keep_on_gpu: bool) -> Any:
    result = recoding(replace(partition, frame_positions=moved[partition.frame_positions]))
    if keep_on_gpu:
        result.frame.columns = recoding.schema.names
        return result.frame
    return as_frame(result, recoding.schema)


def frames(feed: Feed, recoding: Recoding, *, lazy: bool, gpu: bool) -> Any:
    """A frame with the recoding's columns. Its inputs include all of the feed's."""
    args = recoding, recoding.inputs.get_indexer(feed.schema.names), gpu
    if not lazy:
        return outputs.gathered(feed.map("transform", _frame, *args))
    return feed.map_frames("transform", _frame, _frame_meta(feed, recoding), *args)


def _frame_meta(feed: Feed, recoding: Recoding) -> Any:
    schema, given = recoding.schema, feed.example
    if feed.source or not on_gpu(given):
        return empty_frame(schema).set_axis(feed.empty_index)
    meta = given[list(schema.names)].copy()
    for position in np.flatnonzero(recoding.numbers != UNFITTED):
        meta[schema.names[position]] = pd.Series(dtype=schema.dtypes[position]).array
    return meta


def _matrix(partition: Partition, recoding: Recoding) -> Any:
    matrix = recoding(partition).matrix
    order = np.argsort(partition.matrix_positions)
    return matrix if (np.diff(order) == 1).all() else matrix[:, order]


def matrices(feed: Feed, recoding: Recoding) -> Any:
    """An array or sparse matrix with the feed's columns, which is lazy if the feed's array is."""
    layer = feed.map("transform", _matrix, recoding)
    if not feed.gives_arrays:
        return outputs.gathered(layer)
    given, shape, dtype = feed.example, (0, len(feed.schema)), recoding.schema.dtypes[0]
    meta = (
        type(given)(shape, dtype=sparse_dtype(given, dtype))
        if is_sparse(given)
        else np.empty_like(given, dtype, subok=False, shape=shape)
    )
    return outputs.lazy_array(feed, layer, meta)


@dataclass(frozen=True, eq=False)
class _RecodedPiece(WrappedPiece):
    #: A selection of the piece's own source, and its recoding. It travels apart from the pieces.
    shared: tuple[Selection, Recoding] | None

    def read(self, wanted: Selection, device: Device) -> Partition:
        assert self.shared
        chosen, whole = self.shared
        recoding = whole.take(whole.schema.find(wanted.schema.names))
        positions, places = whole.schema.find(recoding.inputs), np.full(len(whole.schema), -1)
        places[positions] = np.arange(len(positions))
        slots = np.where(chosen.slots >= 0, places[chosen.slots], -1)
        stored = replace(wanted, schema=chosen.schema.take(positions), slots=slots)
        return recoding(replace(self.piece.read(stored, device), device=device))


def _shared_in(piece: Piece) -> list[Any]:
    """What each of the nested wrappers shares with those of the other pieces."""
    if not isinstance(piece, WrappedPiece):
        return []
    return [piece.shared if isinstance(piece, _RecodedPiece) else None, *_shared_in(piece.piece)]


def _sharing(piece: Piece, shared: Sequence[Any]) -> Piece:
    """The piece with these in place of `_shared_in(piece)`, or with none."""
    if not isinstance(piece, WrappedPiece):
        return piece
    piece = replace(piece, piece=_sharing(piece.piece, shared[1:]))
    if isinstance(piece, _RecodedPiece):
        return replace(piece, shared=shared[0] if shared else None)
    return piece


@dataclass(frozen=True, eq=False)
class _RecodedFeed(SourceFeed):
    """Its fitted tables reach each worker once, and not in every task."""

    def _inputs(self) -> tuple[Inputs, Selection]:
        pieces, token = self.source.pieces, self.source.token
        tables = constant("transform_tables", token, _shared_in(pieces[0]))
        items = [Task(None, _sharing, literal(_sharing(own, ())), tables.ref()) for own in pieces]
        return Inputs(items, [tables], token), self.selection


def recoded(source: Source, chosen: Selection, recoding: Recoding) -> Feed:
    """A feed of the `chosen` columns, whose partitions each keep their own features."""
    pieces = [_RecodedPiece(piece, (chosen, recoding)) for piece in source.pieces]
    token = tokenize(source.token, recoding)
    return _RecodedFeed(replace(source, schema=recoding.schema, pieces=pieces, token=token))
