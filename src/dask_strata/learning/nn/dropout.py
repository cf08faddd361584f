"""Dropout from masks that are drawn once. Drawing them afresh would slow a step by a third."""

import math

import numpy as np
import torch
from torch import Tensor

from dask_strata.learning.data.batches import Minibatch
from dask_strata.learning.train.recipe import Architecture

_PLACES = 2**18
_VECTOR_MASKS = 1021
#: Elements are dropped at no more than their vector's length over this. Short ones lack spares.
_LONG_VECTOR = 768


class Dropout:
    """Draws one long mask, from which each step cuts its own at a random place."""

    def __init__(self, architecture: Architecture, rate: float) -> None:
        self._architecture, self._rate = architecture, rate
        self._long = torch.empty(0)

    def masks(self, n_rows: int, step: int) -> Tensor:
        """Return layers x rows x units, each 0 or what keeps the mean at 1."""
        size = self._architecture.depth, n_rows, self._architecture.width
        if len(self._long) != _PLACES + math.prod(size):
            drawn = np.random.default_rng(0).random(_PLACES + math.prod(size), np.float32)
            self._long = torch.from_numpy(drawn >= self._rate) / (1 - self._rate)
        start = int(np.random.default_rng(step).integers(_PLACES))
        return self._long[start : start + math.prod(size)].view(size)


def dropped_share(rate: float, length: int) -> float:
    return min(rate, length / _LONG_VECTOR)


class VectorDropout:
    """Sets some of the elements of a batch's vectors to their means, without asking the host."""

    def __init__(self, lengths: tuple[int, ...], rate: float, device: torch.device) -> None:
        # A vector's last code says how much of it is missing, and stays.
        rates = np.concatenate([[dropped_share(rate, n)] * (n - 1) + [0] for n in lengths])
        kept = np.random.default_rng(0).random((_VECTOR_MASKS, len(rates)), np.float32) >= rates
        self._masks = torch.tensor(kept / (1 - rates), dtype=torch.float32, device=device)

    def __call__(self, batch: Minibatch, step: Tensor) -> Minibatch:
        cells, width = batch.cells.clone(), self._masks.shape[1]
        turns = (torch.arange(len(cells), device=cells.device) + step * len(cells)) % _VECTOR_MASKS
        codes = cells[:, -2 - width : -2]
        codes.copy_(codes * self._masks.index_select(0, turns))
        return batch._replace(cells=cells)
