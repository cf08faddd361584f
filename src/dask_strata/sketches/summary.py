"""A summary of numbered segments. A segment is a column, or one column of one group.

Each segment has sorted entries, from its minimum to its maximum. An entry is an observed value's
key, an upper bound `below` on the weight under it, and a lower bound `upto` on the weight under and
on it. A *gap* is the next entry's `below` less this one's `upto`. No rank is further than half of
its gap from an entry that is proven to serve it.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np

from dask_strata.columns.ragged import Floats, Ragged

ENTRY_DTYPES = (np.int64, np.float64, np.float64)
#: The relative error of one sum or product in float64, twice over.
ULP = 2.0**-52
#: Near an end, a gap is held to its share of so many times the weight between it and that end.
TAIL = 20
#: A gap of this share of the weight is always allowed, since sums of weights are no more exact.
NEGLIGIBLE = 2.0**-48


class Summary(Ragged):
    """Its arrays are the keys, `below` and `upto`."""

    @cached_property
    def total(self) -> Floats:
        """Each segment's weight."""
        return self.ends(self.arrays[2], last=True)

    def weighing(self, total: Floats) -> Self:
        """Itself, told its `total`, which it would have to wait for if it is on a GPU."""
        vars(self)["total"] = total
        return self

    def moved(self, put: Callable[[Any], Any]) -> Self:
        return super().moved(put).weighing(self.total)

    @cached_property
    def widest_gap(self) -> Floats:
        """As a share of each segment's weight."""
        (_, below, upto), filled = self.arrays, self.lengths > 0
        # A segment's first `below` is 0, so the step from one segment to the next is no gap.
        gaps, widest = np.maximum(np.append(below[1:], 0.0) - upto, 0.0), np.zeros(len(self))
        widest[filled] = np.maximum.reduceat(gaps, self.offsets[:-1][filled]) / self.total[filled]
        return widest

    def rescaled(self) -> Self:
        """The same shares, with tiny weights scaled up to where their fractions have all digits."""
        tiny = (self.total > 0) & (self.total < 2.0**-900)
        if not tiny.any():
            return self
        scale = np.repeat(np.where(tiny, 2.0**800, 1.0), self.lengths)
        keys, below, upto = self.arrays
        return type(self)(self.offsets, (keys, below * scale, upto * scale))


def borders(below: Floats, upto: Floats) -> Floats:
    """The rank up to which each entry is the best answer: the middle of its gap."""
    return np.append(upto[:-1] + np.maximum(below[1:] - upto[:-1], 0) / 2, upto[-1:])


def ranks_of(q: Floats, total: Any, *, weighted: bool) -> Floats:
    """The weight that must be reached for each quantile.

    NumPy's `inverted_cdf` multiplies `q` without weights, and divides the weights with them. The
    two round differently, and this follows each. Quantile 1 is the maximum, however light.
    """
    ranks = q * total
    if weighted:
        ranks, total = np.nextafter(ranks, np.inf), np.where(total > 0, total, 1)
        for _ in range(4):
            lower = np.nextafter(ranks, 0)
            ranks = np.where(lower / total >= q, lower, ranks)
    return np.where(q == 1, np.inf, ranks)
