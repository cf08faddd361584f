"""A vote of the nearest training rows, as a bonus to the scores of their classes.

The bonus is added before the softmax, so predictions, probabilities and metrics all see the same
scores. Rows are near in the learnt embedding, or in the values of a few numeric columns.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from dask_strata.learning.data.rows import MISSING_RANK, TOP_RANK
from dask_strata.learning.model.snapshot import NEIGHBOURS, Arrays
from dask_strata.learning.nn.metrics import Bonus

#: An ensemble's rows are compared by the start of their embeddings.
KEY_WIDTH = 128

_VOTERS = 16
#: A class's share of the vote counts little below this.
_LEAST_SHARE = 0.03
_DISTANCES_AT_ONCE = 2**21


class Voters:
    """The kept rows. Threads may share one.

    Attributes
    ----------
    arrays
        The rows' `labels` and `weights`, and either their `embeddings`, or their `ranks` in some
        `columns` with those columns' `values` at even steps of the rank.
    """

    def __init__(self, arrays: Arrays, device: torch.device) -> None:
        self.arrays, self._device = arrays, device
        self._labels = torch.tensor(arrays["labels"], device=device).long()
        self._weights = torch.tensor(arrays["weights"], device=device)
        self._k = min(_VOTERS, len(self._labels))
        self._tree = None
        if "ranks" in arrays:
            # Each prediction task builds the tree, so it is the quickest kind to build.
            points = self._points(arrays["ranks"])
            self._tree = KDTree(points, leafsize=32, compact_nodes=False, balanced_tree=False)
        else:
            self._keys = torch.tensor(arrays["embeddings"], device=device).float()
            self._squares = self._keys.square().sum(1)

    def nearest(self, ranks: NDArray[np.uint16], embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the squared distances and the positions of each row's neighbours."""
        if self._tree is not None:
            points = self._points(ranks[:, self.arrays["columns"]])
            apart, at = self._tree.query(points, range(1, self._k + 1))
            return torch.tensor(apart**2).to(self._device), torch.tensor(at).to(self._device)
        found = []
        n_rows = max(64, _DISTANCES_AT_ONCE // len(self._keys))
        for block in embeddings[:, :KEY_WIDTH].split(n_rows):
            rough = torch.addmm(self._squares, block, self._keys.T, alpha=-2)
            at = rough.topk(self._k, largest=False).indices
            # The product loses the digits of a small distance.
            found.append(((self._keys[at] - block[:, None]).square().sum(2), at))
        distances, positions = map(torch.cat, zip(*found, strict=True))
        return distances, positions

    def vote(self, distances: Tensor, positions: Tensor, power: float) -> Bonus:
        """Return the bonus at a strength of 1. A vote falls as this power of squared distance."""
        pulls = self._weights[positions].log() - power * distances.clamp(min=1e-30).log()
        labels = self._labels[positions]
        same = labels[:, :, None] == labels[:, None, :]
        shares = (same * pulls.softmax(1).float().nan_to_num(0)[:, None, :]).sum(2)
        repeated = same.tril(-1).any(2)
        return Bonus(labels, (shares / _LEAST_SHARE).log1p().masked_fill(repeated, 0))

    def _points(self, ranks: NDArray[np.uint16]) -> NDArray[np.float64]:
        points = np.empty(ranks.shape)
        for i, values in enumerate(self.arrays["values"]):
            found = np.interp(ranks[:, i], np.linspace(0, TOP_RANK, len(values)), values)
            # A missing value is as far from the least value as the greatest is.
            points[:, i] = np.where(ranks[:, i] == MISSING_RANK, 2 * values[0] - values[-1], found)
        return points


class Neighbours:
    """The vote of a stored model."""

    def __init__(self, settings: Mapping[str, Any], body: Arrays, device: torch.device) -> None:
        start = f"{NEIGHBOURS}."
        arrays = {name.removeprefix(start): body[name] for name in body if name.startswith(start)}
        self._voters = Voters(arrays, device)
        self._power, self._strength = settings["power"], settings["strength"]

    def bonus(self, ranks: NDArray[np.uint16], embeddings: Tensor) -> Bonus:
        classes, amounts = self._voters.vote(*self._voters.nearest(ranks, embeddings), self._power)
        return Bonus(classes, self._strength * amounts)
