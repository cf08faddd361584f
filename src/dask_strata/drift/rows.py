"""How many rows to expect, from the recent files and from when they were.

There are three guesses: the median of all files, that of the nearest ones at the same time of day,
and that of the nearest ones at the same time of the week. The one that would have guessed the
recent files best sets the limits, so data without a cycle is not held to one.
"""

import math
from typing import NamedTuple

import numpy as np

from dask_strata.columns.ragged import Floats, Ints
from dask_strata.drift.limits import CAUTIOUS_FACTOR, FEWEST_FILES, USUAL, percentile

_DAY = 86_400
#: A guess rests on at least so many other days, and on at most so many files.
_FEWEST_ALIKE, _MOST_ALIKE = 2, 7
#: In logarithms: the multiples of the usual miss that are allowed below and above, and a floor that
#: is added. Short days come in bursts, as holidays do, so they get more room.
_MULTIPLES, _FLOOR = np.array([3.0, 1.5]), math.log(1.25)
#: So that a missing third shows, the room below stops at this, or at twice the usual miss.
_MOST_DOWN = -math.log(0.73)


class _Guess(NamedTuple):
    #: In seconds, or 0 for the median of all.
    period: int
    #: How far the logarithm of the rows may lie below the guess, and above it.
    down: float
    up: float


class UsualRows:
    """`times` are in seconds, and NaN where they are not known."""

    def __init__(self, rows: Ints, times: Floats) -> None:
        self.logs, self.times = np.log1p(rows), times
        is_young = len(rows) < FEWEST_FILES
        floor = math.log(CAUTIOUS_FACTOR) if is_young else _FLOOR
        self.guesses = []
        for period in (0, _DAY, 7 * _DAY):
            misses = self.logs - [self._middle(period, own) for own in times]
            if not period or np.count_nonzero(~np.isnan(misses)) >= FEWEST_FILES:
                usual = percentile(np.stack([-misses, misses], axis=1), USUAL).clip(0)
                down, up = _MULTIPLES * usual + floor
                down = down if is_young else min(down, max(_MOST_DOWN, 2 * usual[0]))
                self.guesses.append(_Guess(period, down, up))
        self.guesses.sort(key=lambda guess: guess.down + guess.up)

    def at(self, time: float) -> tuple[int, int]:
        """The fewest and the most rows that a file of this time may have."""
        middles = ((self._middle(own.period, time), own) for own in self.guesses)
        middle, guess = next(pair for pair in middles if not math.isnan(pair[0]))
        # Rows that arrive at random vary by the root of their number.
        typical = round(math.expm1(middle), 6)
        fewest = min(math.expm1(middle - guess.down), typical - 4 * math.sqrt(typical))
        most = max(math.expm1(middle + guess.up), typical + 4 * math.sqrt(typical) + 4)
        return max(math.floor(fewest), 0), math.ceil(most)

    def _middle(self, period: int, time: float) -> float:
        """A cycle's guess never rests on the files of that very time."""
        if not period:
            return float(np.sort(self.logs)[(len(self.logs) - 1) // 2])
        apart = np.abs(self.times - time)
        alike = np.flatnonzero((apart % period == 0) & (apart > 0))
        if len(set(self.times[alike])) < _FEWEST_ALIKE:
            return math.nan
        return float(np.median(self.logs[alike[np.argsort(apart[alike])[:_MOST_ALIKE]]]))
