"""How long steps take, how many fit before a deadline, and how fast to learn at each.

Pure arithmetic on the seconds it is told: it reads no clock, so worker ranks that agree on the
readings agree on every decision. Imports no PyTorch.
"""

from collections import deque
from dataclasses import dataclass

WARM_UP_STEPS = 4
"""Steps that pay one-off costs, such as the first allocations and recording a CUDA graph."""

_WINDOW_SECONDS = 0.2
_REMEMBERED_WINDOWS = 32
_SHRINKAGE = 12.0


class Budget:
    """Estimates from windows of steps, between which the host need not wait for the device."""

    def __init__(self) -> None:
        self._steps = 0
        self._latest = 0.0
        self._windows: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED_WINDOWS)

    def record(self, steps: int, seconds: float) -> None:
        """Note that a window of steps took so long."""
        if self._steps >= WARM_UP_STEPS:
            self._windows.append((steps, seconds))
        self._steps += steps
        self._latest = seconds / steps

    def estimate(self, steps: float) -> float | None:
        """Return the seconds that so many steps take, or None during warm-up."""
        if not self._windows:
            return None
        counts, seconds = zip(*self._windows, strict=True)
        return float(steps * sum(seconds) / sum(counts))

    @property
    def step_seconds(self) -> float:
        """The time to allow for the next step: on a machine that has just slowed, the slower."""
        return max(self.estimate(1) or 0.0, self._latest, 1e-6)

    def window(self, seconds_left: float) -> int:
        """Return how many steps to take before looking at the clock again. 0 means stop."""
        if self._steps == 0:
            return 1
        if seconds_left < self.step_seconds:
            return 0
        seconds = min(_WINDOW_SECONDS, seconds_left)
        return max(1, min(int(seconds / self.step_seconds), self._steps - WARM_UP_STEPS + 1))


@dataclass
class Schedule:
    """A learning rate that falls to zero at the last step or the deadline, whichever is first.

    Attributes
    ----------
    last_step
        The step after which training ends, time permitting.
    timed
        How far through the schedule the clock alone has brought training, from 0 to 1.
    cooled_at, cooled_from
        The step at which ``cool_down`` was called, and how far through the schedule that was.
    shrinking
        Whether the weights shrink towards zero while the rate cools down.
    """

    last_step: int
    timed: float = 0.0
    cooled_at: int = 0
    cooled_from: float = 0.0
    shrinking: bool = False

    def progress(self, step: int, timed: float = 0.0) -> float:
        """Return how far through the schedule a step is, from 0 to 1."""
        counted = (step - self.cooled_at) / max(1, self.last_step - self.cooled_at)
        return max(self.cooled_from + (1 - self.cooled_from) * counted, self.timed, timed)

    def paces(self, step: int, n_steps: int, steps_that_fit: float) -> list[float]:
        """Return the rates, as shares of the peak, for the next steps, and move past them."""
        stride = (1 - self.timed) / max(steps_that_fit, n_steps)
        paces = []
        for i in range(n_steps):
            done = self.progress(step + i, self.timed + i * stride)
            rise = max((step + i + 1) / min(50, 1 + 0.03 * self.last_step), done / 0.03)
            paces.append(min(1.0, rise) * (1 - done))
        self.timed += n_steps * stride
        return paces

    def cool_down(self, step: int, *, shrinking: bool = False) -> None:
        """Run through what is left of the schedule in as many steps as were taken."""
        self.cooled_from, self.cooled_at, self.shrinking = self.progress(step), step, shrinking
        self.last_step = min(self.last_step, 2 * step)

    def shrinkage(self, pace: float) -> float:
        """Return the logarithm of what a step at this pace divides the weights by."""
        return pace * _SHRINKAGE / self.cooled_at if self.shrinking else 0.0
