"""Rows that all worker ranks share with each other. All that takes a group is a collective."""

import io
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from dask_strata.learning.data.rows import Buckets, Rows, Shape
from dask_strata.learning.runtime.group import Group


class PooledRows:
    """The rows of all ranks, as `Buckets` with one bucket."""

    def __init__(self, own: Buckets, shape: Shape, group: Group) -> None:
        blocks = [own.read(bucket) for bucket in range(len(own.sizes))]
        self._rows = _pooled(Rows.concat(blocks or [Rows.none(shape)]), group)
        self.sizes = [len(self._rows)]

    def read(self, bucket: int) -> Rows:
        return self._rows


def first_bucket(rows: Buckets, shape: Shape) -> Rows:
    """Return a random sample of this rank's rows, which has some if the rank has any."""
    return next((rows.read(i) for i, size in enumerate(rows.sizes) if size), Rows.none(shape))


def pooled_sample(own: Rows, group: Group, most: int) -> Rows:
    """Return the same random rows on every rank, with no sparse features or vectors."""
    chosen = np.random.default_rng(0).permutation(len(own))[: most // group.size]
    return _pooled(Rows(own.ranks, own.categories, labels=own.labels).take(chosen), group)


def _pooled(own: Rows, group: Group) -> Rows:
    mine = torch.frombuffer(bytearray(_as_bytes(own)), dtype=torch.uint8).to(group.device)
    parts = [part.cpu().numpy().tobytes() for part in group.gather_uneven(mine)]
    return Rows.concat([*map(_from_bytes, parts)])


def _as_bytes(rows: Rows) -> bytes:
    """Not a pickle, since it crosses the network."""
    csr, file = rows.entries, io.BytesIO()
    sparse = (None,) * 4 if csr is None else (csr.shape, csr.data, csr.indices, csr.indptr)
    arrays = [rows.ranks, rows.categories, rows.labels, rows.weights, rows.vectors, *sparse]
    file.write(bytes(array is not None for array in arrays))
    for array in arrays:
        if array is not None:
            np.save(file, array, allow_pickle=False)
    return file.getvalue()


def _from_bytes(data: bytes) -> Rows:
    file = io.BytesIO(data)
    arrays: list[Any] = [np.load(file) if present else None for present in file.read(9)]
    ranks, categories, labels, weights, vectors, size, *sparse = arrays
    entries = None if size is None else csr_array(tuple(sparse), tuple(size))
    return Rows(ranks, categories, entries, labels, weights, vectors)
