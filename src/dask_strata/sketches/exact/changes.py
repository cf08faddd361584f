"""Noticing that the data has changed between two passes, from what the first one proved."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Floats, Ints
from dask_strata.columns.types import Keys
from dask_strata.errors import InvalidValueError
from dask_strata.sketches.exact.segmented import HOST
from dask_strata.sketches.exact.tally import Request, Tally
from dask_strata.sketches.table import TableSummary, keys_up_to


@dataclass(frozen=True, eq=False)
class ExpectedTally:
    """What a summary says that the tally of a request must find."""

    names: pd.Index
    weighted: bool
    total: Floats
    lowest: Keys
    highest: Keys
    #: For each slot, the least and the most of its column's weight that lies up to and in it.
    least: Floats
    most: Floats

    @classmethod
    def of(cls, summary: TableSummary, columns: Ints, request: Request) -> Self:
        entries, cuts = summary.entries.take(columns), request.cuts.segments
        keys, below, upto = entries.arrays
        reached = np.insert(keys_up_to(entries, cuts), cuts.offsets[1:], entries.lengths)
        owners = np.repeat(np.arange(len(cuts)), cuts.lengths + 1)
        starts, lengths, total = (
            entries.offsets[owners],
            entries.lengths[owners],
            entries.total[owners],
        )
        least = np.where(reached > 0, upto[starts + reached - 1], 0.0)
        most = np.where(reached < lengths, below.take(starts + reached, mode="clip"), total)
        ends = entries.ends(keys, last=False), entries.ends(keys, last=True)
        shares = least / total, most / total
        return cls(request.cuts.names, summary.weighted, entries.total, *ends, *shares)

    def check(self, tally: Tally) -> None:
        slots = tally.totals
        (_, _, lowest, highest), firsts = slots.arrays, slots.offsets[:-1]
        passed = HOST.running_sums(slots.offsets, slots.arrays[1])
        passed /= np.repeat(self.total, slots.lengths)
        slack = 1e-6 if self.weighted else 0.0
        outside = (passed < self.least - slack) | (passed > self.most + slack)
        differs = np.logical_or.reduceat(outside, firsts)
        differs |= np.minimum.reduceat(lowest, firsts) != self.lowest
        differs |= np.maximum.reduceat(highest, firsts) != self.highest
        for name in self.names[differs]:
            raise InvalidValueError(
                f"Column {name!r} changed between two passes. Exact quantiles read the data "
                "several times, so it must stay the same. Persist a Dask collection that is random."
            )
