"""A numeric target as ordered bins, and probabilities of the bins as means and quantiles.

The bins come from a sketch of the target. Within its bin, a row's value is taken to be distributed
as the training rows' were, so a bin of one value gives exactly that value.

A *wild* target is one of the last few, and lies beyond the others by many times their range. So few
rows cannot show where such a value occurs, and the least chance of it would swamp every mean. It
counts as the nearest of the others. More such rows may be real, so they are refused.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dask_strata.columns import types
from dask_strata.columns.blocks import block_at
from dask_strata.columns.ragged import Floats
from dask_strata.device import to_host
from dask_strata.errors import InvalidTypeError, InvalidValueError
from dask_strata.partition import Partition
from dask_strata.sketches.leaf import summarise
from dask_strata.sketches.summary import borders
from dask_strata.sketches.table import TableSummary
from dask_strata.sketches.transforms.spacing import columns_of

#: Differences of targets, and sums of a few of them, must be finite too.
LARGEST = 1e300
#: Training takes denormals for zero, so no two targets may differ by as little as one.
_SMALLEST = 1e-290
_EPS = 2e-4
_FEWEST_BINS, _MOST_BINS, _ROWS_A_BIN = 32, 256, 20
_PIECES_A_BIN = 8
#: The most wild targets at either end, and the empty stretch before them, in ranges of the rest.
_MOST_WILD, _WILD_GAP = 4, 10
#: The same for those that are refused. Either kind is at most one row in a hundred.
_MOST_REFUSED, _REFUSED_GAP = 4096, 100


def read_target(partition: Partition, position: int, name: Hashable) -> Floats:
    """A column as float64 on the host, with NaN where it is missing."""
    block = block_at(partition, position)
    if block.type == types.NULL:
        return np.full(partition.n_rows, np.nan)
    if types.widen(block.type, "float64") != "float64":
        raise InvalidTypeError(
            f"The target {name!r} must hold numbers, not {partition.column(position).dtype}. "
            "Convert it to numbers, or learn its values as classes with ShardedClassifier."
        )
    values = np.array(to_host(block.converted("float64").values), np.float64)
    if block.nulls is not None:
        values[to_host(block.nulls)] = np.nan
    if len(extreme := values[np.abs(values) > LARGEST]):
        raise InvalidValueError(
            f"The target {name!r} holds {extreme[0]}, and must lie within ±{LARGEST:g}. "
            "Make such values missing, and their rows are left out."
        )
    values[np.abs(values) < _SMALLEST] = 0
    return values


def summarise_target(values: Floats, weights: Floats | None) -> TableSummary:
    column = Partition(pd.DataFrame({0: values}, copy=False), np.zeros(1, np.int64))
    return summarise(column, pd.Index([0]), np.array(["float64"], object), _EPS, weights=weights)


def extremes(values: Floats) -> Floats:
    """The lowest and highest values, sorted. A sketch cannot tell how many rows hold them."""
    few = 2 * _MOST_REFUSED
    if len(values) > 2 * few:
        values = np.delete(np.partition(values, [few, -few]), slice(few, -few))
    return np.sort(values)


def _tame_range(ends: Floats, n_rows: int) -> tuple[float, float]:
    """The lowest and highest targets that are not wild, given the `extremes`."""
    most = int(np.clip(n_rows // 100, n_rows >= 10, _MOST_WILD))

    def highest(ends: Floats) -> float:
        for inner, outer in pairwise(ends[-most - 1 :]):
            # If all the rest are 0, nothing says what is large.
            if 0 < _WILD_GAP * (inner - ends[most] or abs(inner)) < outer - inner:
                return float(inner)
        return float(ends[-1])

    return -highest(-ends[::-1]), highest(ends)


def _refuse_far_rows(ends: Floats, n_rows: int) -> None:
    counts = np.arange(_MOST_WILD + 1, min(n_rows // 100, _MOST_REFUSED) + 1)
    for sign, own in [(1, ends), (-1, -ends[::-1])] if len(counts) else ():
        # As many rows again must show the range of the rest, which the first above zeros do not.
        ranges, gaps = own[-2 * counts] - own[counts[-1]], own[-counts] - own[-counts - 1]
        spread = own[-counts - 1] - own[counts[-1]]
        for count in counts[(ranges > 0) & (gaps > _REFUSED_GAP * spread)][-1:]:
            raise InvalidValueError(
                f"{count:,} targets, from {sign * own[-count]:g} on, lie far outside the range of "
                f"all the others, which ends at {sign * own[-count - 1]:g}, and would swamp every "
                "mean. If they are mistakes or codes, make them missing or filter them out. If "
                "they are real, learn the target's logarithm, or fit those rows apart."
            )


@dataclass(frozen=True, eq=False)
class TargetBins:
    """The arrays have one row a bin, in ascending order."""

    #: Evenly spaced quantiles of the bin, from its least value to its greatest.
    knots: Floats
    means: Floats
    #: The bin's share of the training rows' weight.
    shares: Floats
    #: The bins' scores are divided by this.
    temperature: float = 1.0
    #: Rising shares from 0 to 1, and the level of a distribution at which each one's quantile lies.
    levels: tuple[Sequence[float], Sequence[float]] = ((0, 1), (0, 1))

    @classmethod
    def of(cls, summary: TableSummary, ends: Floats, n_rows: int) -> Self:
        _refuse_far_rows(ends, n_rows)
        (column,) = columns_of(summary)
        tamed = types.raw_of(column.keys, "float64").clip(*_tame_range(ends, n_rows))
        values, places = np.unique(tamed, return_inverse=True)
        weights = np.diff(borders(column.below, column.upto), prepend=0) / column.upto[-1]
        weights = np.maximum(np.bincount(places, weights), np.finfo(float).eps)
        most = int(np.clip(n_rows // _ROWS_A_BIN, _FEWEST_BINS, _MOST_BINS))
        cuts = np.arange(1, len(values)) if len(values) <= most else _cuts(values, weights, most)
        bins = list(zip(np.split(values, cuts), np.split(weights, cuts), strict=True))
        levels = np.linspace(0, 1, _PIECES_A_BIN + 1)
        knots = np.array(
            [np.quantile(own, levels, weights=on, method="inverted_cdf") for own, on in bins]
        )
        means = [own[0] + np.average(own - own[0], weights=on) for own, on in bins]
        return cls(knots, np.array(means), np.array([on.sum() for _, on in bins]))

    def widened(self, other: Self) -> Self:
        """These bins, and beyond either end the parts of `other`'s bins that reach there."""
        low = np.nextafter(self.knots[0, 0], -np.inf)
        high = np.nextafter(self.knots[-1, -1], np.inf)
        tables = [other._within(-np.inf, low), self._table(), other._within(high, np.inf)]
        table = np.concatenate(tables)
        return type(self)(table[:, 2:], table[:, 1], table[:, 0] / table[:, 0].sum())

    def _within(self, low: float, high: float) -> Floats:
        """The table of the bins that reach into a range. One that is cut keeps its knots inside."""
        rows = []
        for row in self._table()[(self.knots[:, -1] >= low) & (self.knots[:, 0] <= high)]:
            inside = row[2:][(row[2:] >= low) & (row[2:] <= high)]
            knots = np.quantile(inside, np.linspace(0, 1, _PIECES_A_BIN + 1), method="nearest")
            cut = [row[0] * len(inside) / len(knots), inside.mean(), *knots]
            rows.append(row if len(inside) == len(knots) else cut)
        return np.reshape(rows, (-1, 3 + _PIECES_A_BIN))

    def _table(self) -> Floats:
        return np.column_stack([self.shares, self.means, self.knots])

    def count_outside(self, values: Floats) -> int:
        return int(np.count_nonzero((values < self.knots[0, 0]) | (values > self.knots[-1, -1])))

    def numbers(self, values: Floats) -> NDArray[np.int32]:
        """The bin of each value. One that lies between two bins goes to the nearer."""
        edges = (self.knots[:-1, -1] + self.knots[1:, 0]) / 2
        # Between neighbouring floats, the middle may round up.
        edges = np.where(edges < self.knots[1:, 0], edges, self.knots[:-1, -1])
        return np.searchsorted(edges, values).astype(np.int32)

    def mean(self, chances: NDArray[np.float32]) -> Floats:
        """The mean of each row's distribution, given rows x bins."""
        # The chances add up to 1 only roughly, which must not scale a large offset.
        centre = self.means[np.searchsorted(self.shares.cumsum(), 0.5)]
        found = centre + np.einsum("rb,b->r", chances, self.means - centre)
        return np.asarray(found.clip(self.knots[0, 0], self.knots[-1, -1]))

    def levels_of(self, q: Floats) -> Floats:
        """Where to read the distributions, to leave the shares `q` of the targets below."""
        return np.minimum(np.interp(q, *self.levels), 1)

    def quantiles(self, chances: NDArray[np.float32], q: Floats) -> Floats:
        """Rows x `q`. They never fall as `q` rises."""
        reached = chances.cumsum(1, dtype=np.float64)
        rows, found = np.arange(len(chances)), np.empty((len(chances), len(q)))
        for i, level in enumerate(self.levels_of(q)):
            wanted = level * reached[:, -1]
            bins = (reached < wanted[:, None]).sum(1)
            own = np.maximum(chances[rows, bins], np.finfo(np.float32).tiny)
            place = _PIECES_A_BIN * np.clip(1 - (reached[rows, bins] - wanted) / own, 0, 1)
            piece = np.minimum(place.astype(np.intp), _PIECES_A_BIN - 1)
            low, high = self.knots[bins, piece], self.knots[bins, piece + 1]
            found[:, i] = np.minimum(low + (place - piece) * (high - low), high)
        found[:, q == 0], found[:, q == 1] = self.knots[0, 0], self.knots[-1, -1]
        return found

    def pack(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The manifest's values and the parts for `storage.save`."""
        return {"temperature": self.temperature, "levels": self.levels}, {"target": self._table()}

    @classmethod
    def unpack(cls, meta: Mapping[str, Any], parts: Any) -> Self | None:
        if "temperature" not in meta:
            return None
        table = parts["target"]
        return cls(table[:, 2:], table[:, 1], table[:, 0], meta["temperature"], meta["levels"])


def _cuts(values: Floats, weights: Floats, n_bins: int) -> NDArray[np.intp]:
    """Where each bin but the first begins among the sorted `values`.

    Half of the bins go by weight. The others go by the root of weight times width, which keeps
    those of a long tail narrow, and lets no outlier take more than those.
    """
    spread = np.sqrt(np.gradient(values) / np.ptp(values) * weights)
    claims = (weights + spread / spread.sum()) * n_bins / 2
    starts = np.diff(np.floor(claims.cumsum() - claims / 2)) > 0
    alone = claims >= 1
    return 1 + np.flatnonzero(starts | alone[1:] | alone[:-1])
