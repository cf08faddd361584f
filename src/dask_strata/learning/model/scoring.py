"""Exact predictions and metrics from a stored model.

The class weights are read one range at a time and dropped, so a model whose ranges load lazily is
never whole in the host's memory. A GPU keeps them if it has room.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dask_strata.allocator import reusing_memory
from dask_strata.learning.data.batches import as_batch
from dask_strata.learning.data.rows import Rows
from dask_strata.learning.model.snapshot import NEIGHBOURS, Snapshot
from dask_strata.learning.model.tally import MetricTally
from dask_strata.learning.nn.metrics import Bonus, MetricCounts, Scores
from dask_strata.learning.nn.neighbours import Neighbours
from dask_strata.learning.nn.network import Network
from dask_strata.learning.runtime.resident import Blocks, keeping
from dask_strata.learning.runtime.threads import ThreadCount
from dask_strata.learning.train.state import CLASSES

_ROWS_A_READING = 65_536
_CLASSES_A_COPY = 65_536
_FEW_CLASSES = 1024
_T = TypeVar("_T")


class _AsTheyAre:
    """Leaves the threads alone."""

    def adjusting(self, work: Iterable[_T]) -> Iterable[_T]:
        return work


_Threads = ThreadCount | _AsTheyAre


class Scorer:
    """Applies a whole model or checkpoint. Threads may share one."""

    def __init__(self, model: Snapshot, device: torch.device | str = "cpu") -> None:
        self._device = torch.device(device)
        self._model = model
        self._network = Network.unpack(model.meta, self._device)
        self._n_classes = self._network.shape.n_classes
        self._body = {
            # NumPy copies on one thread, where PyTorch would start all of its own.
            name: torch.from_numpy(np.array(model.body[name])).to(self._device)
            for name in self._network.sizes
        }
        self._block = 1024 if self._device.type == "cpu" else 16_384
        settings = model.meta.get(NEIGHBOURS)
        self._neighbours = settings and Neighbours(settings, model.body, self._device)

    @reusing_memory()
    def top_k(self, rows: Rows, k: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Return each row's best classes and their probabilities, rows x min(k, classes)."""
        k = min(k, self._n_classes)
        classes, chances = np.empty((len(rows), k), np.int64), np.empty((len(rows), k), np.float32)
        with self._threads(rows) as threads:
            labels = self._tensor(np.zeros(len(rows), np.int64))
            for block, scores in self._scores(rows, labels, k, threads):
                classes[block] = scores.classes.cpu().numpy()
                chances[block] = (scores.best - scores.log_sum[:, None]).exp().cpu().numpy()
        return classes, chances

    @reusing_memory()
    def probabilities(self, rows: Rows, temperature: float = 1.0) -> NDArray[np.float32]:
        """Return rows x classes, from the scores divided by ``temperature``."""
        result = torch.empty(len(rows), self._n_classes)
        with self._threads(rows) as threads:
            for blocks in self._embedded(rows, threads):
                for start, weights in self._class_weights():
                    for block, embeddings in threads.adjusting(blocks):
                        result[block, start : start + len(weights)] = (embeddings @ weights.T).cpu()
                for block, embeddings in threads.adjusting(blocks):
                    if bonus := self._bonus(rows, block, embeddings):
                        result[block].scatter_add_(1, bonus.classes.cpu(), bonus.amounts.cpu())
                    result[block] = (result[block] / temperature).softmax(1)
        return result.numpy()

    @reusing_memory()
    def embeddings(self, rows: Rows) -> NDArray[np.float32]:
        """Return the vectors that are scored against the classes, one a row."""
        result = torch.empty(len(rows), self._network.width)
        with self._threads(rows) as threads:
            for block, embeddings in chain.from_iterable(self._embedded(rows, threads)):
                result[block] = embeddings.cpu()
        return result.numpy()

    @reusing_memory()
    def tally(self, rows: Rows) -> MetricTally:
        """Return the sums behind the metrics. Each negative label is a class of its own."""
        if rows.labels is None:
            raise ValueError("rows without labels cannot be evaluated")
        numbers = rows.labels.astype(np.int64)
        unseen, at = np.unique(numbers[numbers < 0], return_inverse=True)
        numbers[numbers < 0] = self._n_classes + at
        with self._threads(rows) as threads:
            labels = self._tensor(numbers)
            weights = self._tensor(np.ones(len(rows)) if rows.weights is None else rows.weights)
            counts = MetricCounts(self._n_classes, unseen, self._device)
            for block, scores in self._scores(rows, labels, min(5, self._n_classes), threads):
                counts.add(scores, labels[block], weights[block])
            return counts.read()

    def _threads(self, rows: Rows) -> AbstractContextManager[_Threads]:
        """Setting the count takes longer than scoring one row does."""
        is_tiny = len(rows) == 1 and self._n_classes <= _FEW_CLASSES
        return nullcontext(_AsTheyAre()) if is_tiny else ThreadCount()

    def _scores(
        self, rows: Rows, labels: Tensor, k: int, threads: _Threads
    ) -> Iterator[tuple[slice, Scores]]:
        for blocks in self._embedded(rows, threads):
            scores = [Scores.none(len(embeddings), k, self._device) for _, embeddings in blocks]
            bonuses = [self._bonus(rows, *block) for block in threads.adjusting(blocks)]
            for start, weights in self._class_weights():
                for i, (block, embeddings) in enumerate(threads.adjusting(blocks)):
                    scores[i] = scores[i].including(
                        embeddings, labels[block], weights, start, bonuses[i]
                    )
            yield from zip((block for block, _ in blocks), scores, strict=True)

    def _bonus(self, rows: Rows, block: slice, embeddings: Tensor) -> Bonus | None:
        return self._neighbours.bonus(rows.ranks[block], embeddings) if self._neighbours else None

    def _embedded(self, rows: Rows, threads: _Threads) -> Iterator[list[tuple[slice, Tensor]]]:
        """Yield blocks of embeddings, as many together as share one reading of the classes."""
        for first in range(0, len(rows), _ROWS_A_READING):
            last = min(first + _ROWS_A_READING, len(rows))
            blocks = []
            for low in threads.adjusting(range(first, last, self._block)):
                high = min(low + self._block, last)
                batch = as_batch(rows.take(np.arange(low, high)), self._device)
                blocks.append((slice(low, high), self._network.embed(self._body, batch)))
            yield blocks

    def _class_weights(self) -> Blocks:
        n_bytes = 4 * self._n_classes * self._network.width
        return keeping(self._model, self._read_class_weights(), n_bytes, self._device)

    def _read_class_weights(self) -> Blocks:
        for part in self._model.ranges:
            weights = part.arrays[CLASSES]
            for low in range(0, len(weights), _CLASSES_A_COPY):
                yield part.start + low, self._tensor(weights[low : low + _CLASSES_A_COPY])

    def _tensor(self, array: NDArray[np.generic]) -> Tensor:
        return torch.tensor(array, device=self._device)
