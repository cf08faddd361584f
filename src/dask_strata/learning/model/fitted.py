"""A fitted model, and what one task does with it and a partition.

It is made of NumPy arrays and stored blocks, so it outlives its cluster and serves on any device.
"""

import os
import uuid
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dask_strata import storage
from dask_strata.allocator import reusing_memory
from dask_strata.device import Device, release_gpu_memory, to_host
from dask_strata.errors import TooLargeError
from dask_strata.extras import require
from dask_strata.learning.data.encoding import Encoder
from dask_strata.learning.data.features import FeatureLayout
from dask_strata.learning.data.one_row import RowEncoder
from dask_strata.learning.data.rows import Rows
from dask_strata.learning.model import migrations, stored
from dask_strata.learning.model.snapshot import NEIGHBOURS, Snapshot
from dask_strata.partition import Partition

if TYPE_CHECKING:
    from dask_strata.learning.model.scoring import Scorer

KIND = "classifier"
VERSION = 4
#: Stored class weights of more than this stay where they are, and are read a block at a time.
GATHER_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class Model:
    encoder: Encoder
    snapshot: Snapshot
    _token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __sizeof__(self) -> int:
        held = [p for p in self.snapshot.ranges if not isinstance(p.arrays, stored.StoredArrays)]
        return replace(self.snapshot, ranges=held).nbytes + int(self.encoder.classes.nbytes)

    @property
    def embedding_width(self) -> int:
        architecture = self.snapshot.meta["architecture"]
        return int(architecture["embedding"] * architecture["members"])

    @property
    def n_kept_rows(self) -> int:
        """How many training rows it holds for a vote of neighbours."""
        return len(self.snapshot.body.get(f"{NEIGHBOURS}.labels", ()))

    def gathered_if_small(self) -> Self:
        """The model with its class weights in memory, unless they are large."""
        if sum(map(stored.size_of, self.snapshot.ranges)) > GATHER_BYTES:
            return self
        return replace(self, snapshot=stored.in_memory(self.snapshot))

    def save(self, path: storage.PathLike, meta: Mapping[str, Any]) -> None:
        own, contents = self.encoder.pack()
        stored.save(os.fspath(path), KIND, VERSION, self.snapshot, {**meta, **own}, contents)

    @classmethod
    def load(cls, path: storage.PathLike) -> tuple[Self, dict[str, Any]]:
        """The model, and the `meta` that it was saved with."""
        found = migrations.model(stored.load(path, KIND, VERSION))
        encoder = Encoder.unpack(found.meta, found)
        return cls(encoder, stored.restore(found)).gathered_if_small(), found.meta

    def scorer(self, device: Device) -> "Scorer":
        require("torch")
        from dask_strata.learning.model.scoring import Scorer
        from dask_strata.learning.runtime.self_check import check_usable

        check_usable(device)
        return Scorer(self.snapshot, device)

    def prepare(self, partition: Partition, layout: FeatureLayout) -> tuple["Scorer", Rows]:
        """A scorer on the partition's device, and the partition's rows."""
        with reusing_memory():
            rows = self.encoder.encode(partition, layout)
        if partition.device == "cuda":
            release_gpu_memory()
        return self.scorer(partition.device), rows

    def prepare_one(self, data: Any) -> tuple["Scorer", Rows] | None:
        """Like `prepare` on the CPU, for one row that `RowEncoder` takes."""
        if (ready := _ready.get(self)) is None:
            ready = _ready[self] = self.scorer("cpu"), RowEncoder(self.encoder)
        row = ready[1].encode(data)
        return None if row is None else (ready[0], row)


#: Kept beside the models, so that it is neither pickled nor copied with them.
_ready: WeakKeyDictionary[Model, tuple["Scorer", RowEncoder]] = WeakKeyDictionary()


def top_k(
    partition: Partition, model: Model, layout: FeatureLayout, k: int
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """The likeliest labels and their probabilities, each rows x k."""
    return top_k_of(model, *model.prepare(partition, layout), k)


def top_k_of(
    model: Model, scorer: "Scorer", rows: Rows, k: int
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    numbers, chances = scorer.top_k(rows, k)
    labels = model.encoder.classes.take(numbers.ravel()).to_numpy()
    return labels.reshape(numbers.shape), chances


def labels(partition: Partition, model: Model, layout: FeatureLayout) -> NDArray[Any]:
    return top_k(partition, model, layout, 1)[0][:, 0]


def label_series(partition: Partition, model: Model, layout: FeatureLayout) -> pd.Series:
    return prediction_frame(partition, model, layout, 1)["prediction"]


def prediction_frame(
    partition: Partition, model: Model, layout: FeatureLayout, k: int
) -> pd.DataFrame:
    return _ranked(model, *top_k(partition, model, layout, k), to_host(partition.table.index))


def no_predictions(model: Model, k: int, index: pd.Index) -> pd.DataFrame:
    """The columns of `prediction_frame`, with no rows."""
    return _ranked(model, np.empty((0, k), object), np.empty((0, k), np.float32), index)


def _ranked(
    model: Model, best: NDArray[Any], chances: NDArray[np.float32], index: pd.Index
) -> pd.DataFrame:
    columns = {}
    for i in range(best.shape[1]):
        suffix = f"_{i + 1}" if i else ""
        columns[f"prediction{suffix}"] = pd.Series(best[:, i], dtype=model.encoder.classes.dtype)
        columns[f"probability{suffix}"] = pd.Series(chances[:, i])
    return pd.DataFrame(columns).set_axis(index)


def probabilities(
    partition: Partition, model: Model, layout: FeatureLayout, most_bytes: int
) -> NDArray[np.float32]:
    check_probabilities_fit(partition.n_rows, model, most_bytes)
    scorer, rows = model.prepare(partition, layout)
    return scorer.probabilities(rows)


def check_probabilities_fit(n_rows: int, model: Model, most_bytes: int) -> None:
    n_classes = len(model.encoder.classes)
    if (size := 4 * n_rows * n_classes) > most_bytes:
        raise TooLargeError(
            f"The probabilities of {n_classes:,} classes for {n_rows:,} rows take "
            f"{size / 2**30:,.1f} GiB, and there is room for {most_bytes / 2**30:,.1f}. "
            "Use predict_top_k, or predict fewer rows at a time."
        )


def embeddings(partition: Partition, model: Model, layout: FeatureLayout) -> NDArray[np.float32]:
    scorer, rows = model.prepare(partition, layout)
    return scorer.embeddings(rows)


def embedding_frame(vectors: NDArray[np.float32], index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(vectors, index).add_prefix("embedding_")


def result_frame(
    partition: Partition,
    model: Model,
    layout: FeatureLayout,
    predict: Callable[[Partition, Model, FeatureLayout], pd.DataFrame],
    keep: Mapping[int, pd.Series],
    embed: bool,
) -> pd.DataFrame:
    """The columns at the positions in `keep`, like its empty series, and then the results."""
    index = to_host(partition.table.index)
    columns: dict[Hashable, Any] = {}
    for position, like in keep.items():
        column = partition.column(position)
        values = like.reindex(range(len(index))) if column is None else to_host(column)
        columns[like.name] = values.astype(like.dtype).array
    frames = [*([pd.DataFrame(columns, index)] if keep else []), predict(partition, model, layout)]
    if embed:
        frames.append(embedding_frame(embeddings(partition, model, layout), index))
    return pd.concat(frames, axis=1)
