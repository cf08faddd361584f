"""Dropout on a CPU, where drawing masks afresh would slow a step by a third."""

import math

import numpy as np
import torch
from torch import Tensor

from dask_strata.learning.train.recipe import Architecture

_PLACES = 2**18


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
