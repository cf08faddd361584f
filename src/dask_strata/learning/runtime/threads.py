"""How many threads PyTorch gets: as many as there are cores that nothing else is using.

OpenMP threads spin while they wait for each other. Once one of them has to share its core, every
operation waits for that thread's next turn, and several threads are tens of times slower than one.
Only the calling thread's count is ever changed.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, Self, TypeVar

import joblib
import psutil
import torch

_T = TypeVar("_T")
logger = logging.getLogger(__name__)

#: The system counts idle time in hundredths of a second, so a reading needs about ten of those.
_READING_SECONDS = 0.1
_STEADY_READING_SECONDS = 2.0
_LONGEST_PAUSE = 16.0
#: The share of a core that others may use without costing us a thread.
_SLACK = 0.35

_setting = threading.Lock()
#: Unlike PyTorch's default, this respects a container's CPU quota.
_count_cores: Callable[[], int] = cache(joblib.cpu_count)


class _Usage(NamedTuple):
    """Seconds so far: on the clock, idle on our cores, and used by this process and this thread."""

    clock: float
    idle: float
    process: float
    thread: float


def _usage() -> _Usage:
    cores = dict(enumerate(psutil.cpu_times(percpu=True)))
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else cores
    idle = sum(cores[i].idle + getattr(cores[i], "iowait", 0) for i in ours if i in cores)
    return _Usage(time.monotonic(), idle, time.process_time(), time.thread_time())


class ThreadCount:
    """Sets the calling thread's count while it is entered, and then puts the old one back.

    Parameters
    ----------
    most
        By default, the count that the thread has.
    steady
        Start with `most`, and react only to load that lasts. The count changes how sums are
        rounded, so this keeps a run repeatable on an idle machine. Otherwise start with one.
    """

    def __init__(self, most: int | None = None, *, steady: bool = False) -> None:
        with _setting:
            self.count = self._found = torch.get_num_threads()
        self._most = min(most or self._found, _count_cores())
        self._steady = steady
        self._period = self._pause = _STEADY_READING_SECONDS if steady else _READING_SECONDS
        self._raised_at = self._paused_until = -math.inf

    def __enter__(self) -> Self:
        self._set(self._most if self._steady else 1)
        self._last = _usage()
        return self

    def __exit__(self, *_: object) -> None:
        _set_for_this_thread(self._found)

    def take_free_cores(self) -> int:
        """Wait for a first reading, and return the count that it allows."""
        if self.count < self._most:
            time.sleep(self._period)
            self._set(int(self._free_cores() + _SLACK))
        return self.count

    def adjusting(self, work: Iterable[_T]) -> Iterator[_T]:
        """Yield the items of `work`, and between them adjust the count to the load."""
        for item in work:
            if self._most > 1 and time.monotonic() >= self._last.clock + self._period:
                self._adjust(self._free_cores(), self._last.clock)
            yield item

    def _free_cores(self) -> float:
        """The cores that were idle or ours since the last reading."""
        before, self._last = self._last, _usage()
        spent = _Usage(*(new - old for new, old in zip(self._last, before, strict=True)))
        # The rest of the process's time went to other work, such as a worker's other tasks.
        return (spent.idle + min(spent.process, self.count * spent.thread)) / spent.clock

    def _adjust(self, free: float, now: float) -> None:
        spare = free - self.count
        if spare < -_SLACK and self.count > 1:
            # Our threads took about half of each core that they shared.
            self._set(self.count - math.ceil(-2 * spare))
            logger.info("The cores are busy, so PyTorch goes on with %d thread(s).", self.count)
            # Other ranks may have reached for the same free cores, and would do so again.
            too_soon = now < self._raised_at + 5 * self._period
            self._pause = min(2 * self._pause, _LONGEST_PAUSE) if too_soon else self._period
            self._paused_until = now + self._pause
        elif spare + _SLACK >= 1 and self.count < self._most and now >= self._paused_until:
            self._set(self.count + math.ceil(int(spare + _SLACK) / 2))
            self._raised_at = now

    def _set(self, count: int) -> None:
        self.count = max(1, min(count, self._most))
        _set_for_this_thread(self.count)


def _set_for_this_thread(count: int) -> None:
    """PyTorch also makes it the count that new threads start with, which another thread undoes."""
    if count != torch.get_num_threads():
        with _setting, ThreadPoolExecutor(1) as other:
            default = other.submit(torch.get_num_threads).result()
            torch.set_num_threads(count)
            other.submit(torch.set_num_threads, default).result()
