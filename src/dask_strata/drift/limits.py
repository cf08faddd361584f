"""Limits that are learnt from how the recent files differed from those before them.

A limit lies well past what all but 3% of those files reached, so that a few broken ones among them
do not move it. While the files are too few to learn from, a limit is also no lower than a cautious
one, which only a gross fault passes.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Flags, Floats
from dask_strata.drift.measures import Measures

#: With fewer measured files, limits are cautious.
FEWEST_FILES = 10
USUAL = 0.97
#: For each difference, the multiple of the usual one that is added to it, and a floor that is too.
#: The shares come in bursts, so they get more room than a distance does.
_DISTANCE_MARGIN, _SHARE_MARGIN = (0.5, 0.1), (3.0, 0.05)
#: A cautious limit on the number of rows, or on a share that may not fall to 0, is so far out.
CAUTIOUS_FACTOR = 10


@dataclass(frozen=True, eq=False)
class LearntLimit:
    """For each column, the limit for a file of the usual size, and the reach of chance there."""

    limit: Floats
    chance: Floats
    #: Where too few files were measured.
    is_young: Flags
    #: The difference that all but a few files stayed within.
    usual: Floats

    @classmethod
    def of(cls, history: Measures, difference: str, names: pd.Index) -> Self:
        chance = history.of(f"{difference}_chance", names)
        typical = percentile(chance, 0.5)
        # What small files owed to chance must not loosen the limit for the others.
        past = history.of(difference, names) - np.maximum(chance - typical, 0)
        usual = np.maximum(percentile(past, USUAL), 0)
        multiple, floor = _DISTANCE_MARGIN if difference == "distance" else _SHARE_MARGIN
        added = multiple * usual
        if difference != "distance":
            # A share that is often large may still not reach 1.
            added = np.minimum(added, (1 - usual) / 2)
        return cls(usual + added + floor, typical, too_few(past), usual)

    def at(self, chance: Floats) -> Floats:
        """The limits for a file in which chance has this reach."""
        learnt = self.limit + np.maximum(chance - self.chance, 0)
        # Halfway from what chance explains to the most that a difference can be.
        return np.where(self.is_young, np.fmax(learnt, (1 + chance) / 2), learnt)

    def without_floor(self, chance: Floats) -> Floats:
        """For a share that is in doubt already, so that it counts however few rows it is."""
        multiple = np.where(self.is_young, CAUTIOUS_FACTOR, 1 + _SHARE_MARGIN[0])
        return np.maximum(multiple * self.usual, chance)


def too_few(values: Floats) -> Flags:
    """Which columns were measured in too few files to learn from."""
    return np.asarray(np.count_nonzero(~np.isnan(values), axis=0) < FEWEST_FILES)


def least_usual(values: Floats) -> Floats:
    return -percentile(-values, USUAL)


def percentile(values: Floats, q: float) -> Floats:
    """Of each column's measured files, or NaN if there are none. `nanquantile` would loop."""
    if not len(values):
        return np.full(values.shape[1], np.nan)
    counts = np.count_nonzero(~np.isnan(values), axis=0)
    places = (np.maximum(counts - 1, 0) * q).astype(np.int64)
    found = np.take_along_axis(np.sort(values, axis=0), places[None], axis=0)[0]
    return np.asarray(found, np.float64)
