"""A worker rank's rows as batches of one fixed shape, on the device.

Each row appears once an epoch. The rows are spread evenly over the epoch's steps, which all ranks
share, and slots left over are padded with rows of weight 0.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from dask_strata.learning.data.rows import Buckets, Rows

_SLAB_CELLS = 2**20


class Bags(NamedTuple):
    """Sparse rows on the device, as CSR."""

    offsets: Tensor
    features: Tensor
    values: Tensor


class Minibatch(NamedTuple):
    """Rows on the device.

    ``cells`` holds each row's ranks, categories, label and weight in one int32 matrix, so that
    handing a batch to a CUDA graph is a single copy.
    """

    cells: Tensor
    bags: Bags | None

    @property
    def labels(self) -> Tensor:
        return self.cells[:, -2]

    @property
    def weights(self) -> Tensor:
        return self.cells[:, -1].view(torch.float32)


class EpochLayout(NamedTuple):
    """The steps of an epoch, and the rows that each rank brings to a step, padding included."""

    steps: int
    slots: int

    @staticmethod
    def of(rows_by_rank: Sequence[float], batch_size: int) -> EpochLayout:
        steps = max(1, math.ceil(sum(rows_by_rank) / batch_size))
        return EpochLayout(steps, math.ceil(max(rows_by_rank) / steps))


def as_batch(rows: Rows, device: torch.device) -> Minibatch:
    """Return all the rows as one batch."""
    return Minibatch(_upload(_cells(rows), device), _bags(rows.entries, 0, len(rows), 0, device))


def epoch_batches(
    buckets: Buckets,
    nothing: Rows,
    layout: EpochLayout,
    seed: Sequence[int],
    device: torch.device,
    first_step: int = 0,
) -> Iterator[Minibatch]:
    """Yield an epoch's batches from ``first_step`` on. ``nothing`` is a block of no rows."""
    n_rows = sum(buckets.sizes)
    stream = _Shuffled(buckets, nothing, seed, skip=first_step * n_rows // layout.steps)
    row_cells = nothing.ranks.shape[1] + nothing.categories.shape[1] + 2
    row_cells += 0 if nothing.entries is None else 1024
    slab_steps = max(1, min(64, _SLAB_CELLS // (layout.slots * row_cells)))
    for start in range(first_step, layout.steps, slab_steps):
        steps = range(start, min(start + slab_steps, layout.steps) + 1)
        edges = [step * n_rows // layout.steps - start * n_rows // layout.steps for step in steps]
        rows = stream.take(edges[-1])
        cells = _cells(rows)
        slab = np.zeros((len(edges) - 1, layout.slots, cells.shape[1]), np.int32)
        slab[np.arange(layout.slots) < np.diff(edges)[:, None]] = cells
        for low, high, batch in zip(edges, edges[1:], _upload(slab, device), strict=False):
            yield Minibatch(
                batch, _bags(rows.entries, low, high, layout.slots - (high - low), device)
            )


class _Shuffled:
    """The rows of all buckets in a random order, holding one bucket at a time."""

    def __init__(self, buckets: Buckets, nothing: Rows, seed: Sequence[int], skip: int) -> None:
        self._buckets, self._seed, self._skip = buckets, seed, skip
        self._sizes = buckets.sizes
        self._waiting = iter(np.random.default_rng(seed).permutation(len(self._sizes)).tolist())
        self._nothing = self._rows = nothing
        self._order = np.arange(0)

    def take(self, n_rows: int) -> Rows:
        parts = []
        while n_rows:
            while not len(self._order):
                self._open(next(self._waiting))
            parts.append(self._rows.take(self._order[:n_rows]))
            self._order = self._order[n_rows:]
            n_rows -= len(parts[-1])
        return parts[0] if len(parts) == 1 else Rows.concat(parts or [self._nothing])

    def _open(self, bucket: int) -> None:
        size = self._sizes[bucket]
        skipped = min(self._skip, size)
        self._skip -= skipped
        self._rows = self._nothing
        if skipped < size:
            self._rows = self._buckets.read(bucket)
            order = np.random.default_rng([*self._seed, bucket + 1]).permutation(size)
            self._order = order[skipped:]


def _cells(rows: Rows) -> NDArray[np.int32]:
    n_numeric = rows.ranks.shape[1]
    cells = np.empty((len(rows), n_numeric + rows.categories.shape[1] + 2), np.int32)
    cells[:, :n_numeric] = rows.ranks
    cells[:, n_numeric:-2] = rows.categories
    cells[:, -2] = 0 if rows.labels is None else rows.labels
    cells.view(np.float32)[:, -1] = 1 if rows.weights is None else rows.weights
    return cells


def _bags(
    entries: csr_array | None, low: int, high: int, padding: int, device: torch.device
) -> Bags | None:
    if entries is None:
        return None
    offsets = np.pad(entries.indptr[low : high + 1].astype(np.int64), (0, padding), mode="edge")
    stored = slice(offsets[0], offsets[-1])
    return Bags(
        _upload(offsets - offsets[0], device),
        _upload(entries.indices[stored].astype(np.int64), device),
        _upload(entries.data[stored].astype(np.float32), device),
    )


def _upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # Only a copy from pinned memory lets the host run ahead of the device.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
