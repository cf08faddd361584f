"""The interface between the CPU and CUDA kernels and all that is written once above them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged
from dask_strata.columns.series import Series, values_of
from dask_strata.columns.types import HIGHEST, Keys
from dask_strata.partition import Pages
from dask_strata.sketches.host import HostKernels
from dask_strata.sketches.summary import Summary

Segments = TypeVar("Segments", bound=Ragged)
#: For an array of total weights, the ranks that are wanted of each, along a new first axis.
RanksOf = Callable[[Floats], Floats]


class Precision(NamedTuple):
    """How much a summary may forget."""

    #: The share of the weight that may lie unaccounted for between neighbouring entries. In the
    #: tails, it is a share of `TAIL` times the weight beyond them.
    gap: float
    #: Up to this many distinct values, nothing is forgotten.
    exact: int
    #: Beyond this many entries, `gap` applies to all the weight and not just the light values'.
    most: int


LOSSLESS = Precision(0.0, HIGHEST, HIGHEST)


@dataclass(frozen=True, eq=False)
class BlockSummary:
    """A block's summary. Rows of weight 0 are counted, but make no entries."""

    entries: Summary
    count: Ints
    missing: Ints
    #: A row a column, if they were wanted.
    moments: Floats | None


@dataclass(frozen=True, eq=False)
class Slots:
    """What lies in each slot. A column's n cuts make n + 1 slots, each closed at the top."""

    #: The rows, their weight, and their lowest and highest key.
    totals: Ragged
    #: The keys in the slots that were to be collected, and their weights if there are any.
    collected: Ragged


class Dealt(NamedTuple):
    """A block's values by group, in the segments of its columns by those groups."""

    values: Ragged
    #: Columns by groups, or None if every row gave each column a value.
    count: Ints | None  # type: ignore[assignment]
    missing: Ints | None


class Kernels(HostKernels, ABC):
    """Each call serves all segments, and a block's segments are its columns.

    `weights` are None, or float64 for each row as `put` returned them. `values` are each segment's
    keys in any order, and then their positive weights if they have any. A call may reorder them.

    Entries and values come back on this device. Offsets, counts and answers are on the host.
    Only the CPU is given `Pages`, and never with weights.
    """

    #: So many values of an array's series are made into segments at a time.
    slab_values = 2**24

    @abstractmethod
    def put(self, array: Any) -> Any:
        """A host or GPU array, on this device."""

    @abstractmethod
    def summarise(
        self, block: Block | Pages, weights: Any, nonzero: bool, precision: Precision, moments: bool
    ) -> BlockSummary:
        """Summarise the stored values."""

    @abstractmethod
    def count(self, values: Ragged, precision: Precision) -> Summary: ...

    @abstractmethod
    def measure(self, values: Ragged, families: Ints) -> Floats:
        """Each segment's row of moments. `families` has one for each, from `families_of`."""

    @abstractmethod
    def merge(self, a: Summary, b: Summary) -> Summary:
        """The entries of both summaries' data, with nothing dropped."""

    @abstractmethod
    def combine(self, summaries: Sequence[Summary], precision: Precision) -> Summary:
        """Merge them, and prune to what `precision` needs. A single one may be overwritten."""

    @abstractmethod
    def totals(self, values: Ragged) -> Floats:
        """Each segment's weight."""

    @abstractmethod
    def query(self, summary: Summary, ranks: Floats) -> tuple[Keys, Floats]:
        """For segments by ranks, the best key and the most weight by which it misses, or zeros."""

    @abstractmethod
    def slide(
        self, summary: Summary, starts: Ints, ranks: Floats, points: Keys
    ) -> tuple[Keys, Floats, Floats]:
        """Ask windows, each the union of a segment and those from its start. `starts` never fall.

        For windows by `ranks`, what `query` gives. Then for windows by `points`, the share of the
        weight up to and on each, or NaN. The cost does not grow with the windows' length.
        """

    @abstractmethod
    def select(self, values: Ragged, ranks: Ragged) -> Keys:
        """The first key, in order, to reach each of its segment's ranks, or zero."""

    def select_along(self, series: Series, ranks_of: RanksOf) -> tuple[Any, Any]:
        """For groups by cells, the weight; and for ranks by those, the raw value that reaches each.

        Where there is no weight, that value means nothing.
        """
        blocks = series.blocks(self.put, self.slab_values)
        parts = [self._select_columns(block, weights, ranks_of) for block, weights in blocks]
        total, keys = map(np.concatenate, zip(*parts, strict=True))
        shape = series.n_cells, series.n_groups
        return total.reshape(shape).T, types.raw_of(keys, series.type).reshape(*shape, -1).T

    def _select_columns(self, block: Block, weights: Any, ranks_of: RanksOf) -> tuple[Floats, Keys]:
        """Each column's weight, and columns by ranks, the keys. `weights` are for each value."""
        values = values_of(block, weights)
        total = self.totals(values)
        ranks = ranks_of(total).T
        return total, self.select(values, Ragged.of_rows(ranks)).reshape(ranks.shape)

    @abstractmethod
    def sort(self, values: Ragged) -> Ints:
        """Sort each segment in place. Returns how many distinct keys each has."""

    @abstractmethod
    def deal(
        self, block: Block | Pages, weights: Any, nonzero: bool, groups: Any, rows: Ints
    ) -> Dealt:
        """Put values into groups. `groups` has each row's, as uint32, and `rows` their sizes.

        The unstored zeros of a group become one value, with their weight. So may the rows that
        repeat a value on `Pages`.
        """

    @abstractmethod
    def gather(self, n_segments: int, parts: Sequence[tuple[Ints, Segments]]) -> Segments:
        """Put each part's segments at its positions, behind earlier parts', or at -1 nowhere.

        If some values have weights, the others get a weight of 1.
        """

    @abstractmethod
    def take(self, ragged: Segments, segments: Ints) -> Segments:
        """Some distinct segments."""

    @abstractmethod
    def unstored(self, block: Block, weights: Any) -> tuple[Ints, Floats]:
        """For each sparse column, the number and weight of its unstored rows that have weight."""

    @abstractmethod
    def search(self, block: Block, cuts: Ragged, homes: Any = None) -> Any:
        """For each stored value, the number of its column's cuts below it, or -1 if it is missing.

        `homes` give each value a segment of `cuts` in place of its column's. They and the result
        are flat, int32, and on this device.
        """

    @abstractmethod
    def levels(self, block: Block, knots: Ragged, homes: Any = None) -> Any:
        """Each stored value's level from 0 to 1, which is linear between its column's knots.

        Knots are ascending keys, and then the levels at which each starts and ends. A value on a
        knot gets their middle, but on the first 0 and on the last 1. `homes` are as for `search`.
        The result is float64, on this device, and shaped as the block is.
        """

    @abstractmethod
    def tally(self, block: Block | Pages, weights: Any, cuts: Ragged, collect: Flags) -> Slots:
        """Put the stored values that have weight into slots. `collect` has one flag a slot."""
