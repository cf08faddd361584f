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
from torch.nn import functional

from dask_strata.learning.data.rows import Buckets, Rows

_SLAB_CELLS = 2**20

#: Each bucket that is still to come: its rows, what shuffles them, and how many of them to skip.
Opened = Iterator[tuple[Rows, np.random.Generator, int]]


class Bags(NamedTuple):
    """Sparse rows on the device, as CSR."""

    offsets: Tensor
    features: Tensor
    values: Tensor


class Minibatch(NamedTuple):
    """Rows on the device.

    ``cells`` holds each row's ranks, categories, vectors, label and weight in one int32 matrix, so
    that handing a batch to a CUDA graph is a single copy.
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
    return Minibatch(_cells(rows, device), _bags(rows.entries, 0, len(rows), 0, device))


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
    opened = _opened(buckets, seed, skip=first_step * n_rows // layout.steps)
    kind = _ShuffledOnDevice if _shuffles(device) and nothing.entries is None else _Shuffled
    stream = kind(opened, nothing, device)
    row_cells = sum(array.shape[1] for array in _inputs(nothing)) + 2
    row_cells += 0 if nothing.entries is None else 1024
    slab_steps = max(1, min(64, _SLAB_CELLS // (layout.slots * row_cells)))
    slots = torch.arange(layout.slots, device=device)
    for start in range(first_step, layout.steps, slab_steps):
        stop, done = min(start + slab_steps, layout.steps), start * n_rows // layout.steps
        edges = [step * n_rows // layout.steps - done for step in range(start, stop + 1)]
        cells, entries = stream.take(edges[-1])
        # The same edges, worked out where they are used. Spare slots read a last row of zeros.
        ends = torch.arange(start, stop + 1, device=device)[:, None] * n_rows // layout.steps - done
        at = ends[:-1] + slots
        at.masked_fill_(at >= ends[1:], len(cells))
        slab = functional.pad(cells, (0, 0, 0, 1)).index_select(0, at.flatten())
        for low, high, batch in zip(edges, edges[1:], slab.unflatten(0, at.shape), strict=False):
            yield Minibatch(batch, _bags(entries, low, high, layout.slots - (high - low), device))


def _shuffles(device: torch.device) -> bool:
    """A GPU would wait for a host that picked each batch's rows."""
    return device.type != "cpu"


def _opened(buckets: Buckets, seed: Sequence[int], skip: int) -> Opened:
    sizes = buckets.sizes
    for bucket in np.random.default_rng(seed).permutation(len(sizes)).tolist():
        if skip < sizes[bucket]:
            yield buckets.read(bucket), np.random.default_rng([*seed, bucket + 1]), skip
        skip = max(0, skip - sizes[bucket])


class _Shuffled:
    """The rows of all buckets in a random order, holding one bucket at a time."""

    def __init__(self, opened: Opened, nothing: Rows, device: torch.device) -> None:
        self._opened, self._device = opened, device
        self._nothing = self._rows = nothing
        self._order = np.arange(0)

    def take(self, n_rows: int) -> tuple[Tensor, csr_array | None]:
        parts = []
        while n_rows:
            if not len(self._order):
                self._rows = self._nothing
                self._rows, rng, skipped = next(self._opened)
                self._order = rng.permutation(len(self._rows))[skipped:]
            parts.append(self._rows.take(self._order[:n_rows]))
            self._order = self._order[n_rows:]
            n_rows -= len(parts[-1])
        rows = parts[0] if len(parts) == 1 else Rows.concat(parts or [self._nothing])
        return _cells(rows, self._device), rows.entries


class _ShuffledOnDevice:
    """The same for dense rows, of which the host only hands over each bucket as it is."""

    def __init__(self, opened: Opened, nothing: Rows, device: torch.device) -> None:
        self._opened, self._device = opened, device
        self._cells = _cells(nothing, device)

    def take(self, n_rows: int) -> tuple[Tensor, None]:
        while len(self._cells) < n_rows:
            rows, rng, skipped = next(self._opened)
            generator = torch.Generator(self._device).manual_seed(int(rng.integers(2**63)))
            order = torch.randperm(len(rows), generator=generator, device=self._device)
            shuffled = _cells(rows, self._device).index_select(0, order[skipped:])
            self._cells = torch.cat([self._cells, shuffled])
        taken, self._cells = self._cells[:n_rows], self._cells[n_rows:]
        return taken, None


def _inputs(rows: Rows) -> list[NDArray[Any]]:
    return [rows.ranks, rows.categories, *([] if rows.vectors is None else [rows.vectors])]


def _cells(rows: Rows, device: torch.device) -> Tensor:
    inputs, start = _inputs(rows), 0
    size = len(rows), sum(array.shape[1] for array in inputs) + 2
    cells = torch.empty(size, dtype=torch.int32, device=device)
    for array in inputs:
        cells[:, start : start + array.shape[1]] = _upload(array, device)
        start += array.shape[1]
    batch = Minibatch(cells, None)
    for column, given, usual in (batch.labels, rows.labels, 0), (batch.weights, rows.weights, 1):
        if given is None:
            column.fill_(usual)
        else:
            column.copy_(_upload(given, device))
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
    tensor = torch.from_numpy(array if array.flags.carray else array.copy())
    if device.type == "cpu":
        return tensor
    if device.type == "cuda" and tensor.numel():
        # Only a copy from pinned memory lets the host run ahead of the device.
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
