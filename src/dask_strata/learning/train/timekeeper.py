"""The one clock of all worker ranks: laps are the slowest rank's, and time left is the least."""

import math
import time

from dask_strata.learning.runtime.group import Group

_CHECKPOINT_BYTES_A_SECOND = 100e6
_CHECKPOINT_SHARE = 0.05


class Timekeeper:
    """Agreed readings, as of the last lap. Building one and ``lap`` are collectives.

    Attributes
    ----------
    spent, latest
        For each phase, the seconds of all its laps and of its last one.
    interrupted
        Whether any rank has asked to stop.
    """

    def __init__(self, deadline: float | None, group: Group) -> None:
        self._deadline, self._group = math.inf if deadline is None else deadline, group
        self.spent = dict.fromkeys(("setup", "steps", "validation", "checkpoints"), 0.0)
        self.latest: dict[str, float] = {}
        self.elapsed, self.left, self.interrupted = 0.0, math.inf, False
        self._checkpointed = 0.0
        self._mark = time.monotonic()
        self.lap("setup")

    def lap(self, phase: str, *, interrupt: bool = False) -> float:
        """Charge the time since the last lap to a phase, and return it."""
        now = time.monotonic()
        laps, lefts, interrupts = self._group.pool(
            now - self._mark, self._deadline - now, interrupt
        )
        # Waiting here for a slower rank belongs to that rank's lap, not to this rank's next.
        self._mark = time.monotonic()
        self.latest[phase] = seconds = max(laps)
        self.spent[phase] += seconds
        self.elapsed += seconds
        self.left = min(lefts)
        self.interrupted |= any(interrupts)
        if phase in ("setup", "checkpoints"):
            self._checkpointed = self.elapsed
        return seconds

    def checkpoint_is_due(self, interval: float, nbytes: int) -> bool:
        """Say whether one is due, would take a small share of the time, and would end in time."""
        cost = self.latest.get("checkpoints", nbytes / _CHECKPOINT_BYTES_A_SECOND)
        wait = max(interval, cost / _CHECKPOINT_SHARE) if interval else 0
        return self.elapsed - self._checkpointed >= wait and self.left > 3 * cost
