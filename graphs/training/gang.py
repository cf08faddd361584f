"""One attempt's worker ranks, supervised from the client.

Every wait goes through `Gang.wait`, which also watches the ranks and their workers. So no task that
is pinned to a dead worker is waited for, and a rank's error is raised as soon as it is known.
"""

import copy
import math
import queue
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from distributed import KilledWorker

from dask_strata.graphs.training import worker_rank
from dask_strata.graphs.training.executors import Call, Future, Message, Site
from dask_strata.graphs.training.worker_rank import RankGone, Seat
from dask_strata.learning.train.contracts import Outcome

_ROLL_CALL_SECONDS = 0.25
#: How long ranks may be out of touch with each other before their gang is given up, when no worker
#: is known to have died and no rank has a reason.
_UNEXPLAINED_SECONDS = 5.0


class GangBroken(Exception):
    """The gang cannot go on, through no fault of the data or the code. Another one might."""

    def __init__(self, lost: Sequence[str], cause: str) -> None:
        super().__init__(cause)
        self.lost = list(lost)


class Gang:
    """A rank on each of `workers`, which may repeat. `dismiss` must follow `start`."""

    def __init__(self, site: Site, workers: Sequence[str], seat: Seat) -> None:
        self.site = site
        self.workers = list(workers)
        self.id = uuid.uuid4().hex[:16]
        self.seats = [
            replace(seat, gang=self.id, rank=i, size=len(workers)) for i in range(len(workers))
        ]
        #: What each rank said when it was ready for rows, and when the last of them did.
        self.ready: dict[int, dict[str, Any]] = {}
        self.ready_at = math.inf
        #: The latest progress, and the latest step of which every rank has a checkpoint's piece.
        self.progress: dict[str, Any] | None = None
        self.checkpoint_step: int | None = None
        #: Whether training is over, so that only the model is still to come.
        self.trained = False
        self._checkpoints: Counter[int] = Counter()
        self._lost: set[str] = set()
        self._next_roll_call = time.monotonic() + _ROLL_CALL_SECONDS
        self._out_of_touch_since = math.inf
        self._started: list[Future] = []
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._topic = f"strata-gang-{self.id}"
        self.ranks: list[Call] = []

    def start(self) -> None:
        line = self.site.listen(self._topic, self._inbox.put)
        for seat, worker in zip(self.seats, self.workers, strict=True):
            own = copy.copy(line)
            self.ranks.append(self.site.call("train_rank", worker, worker_rank.serve, seat, own))
            self._wake_on(self.ranks[-1])

    def call(self, stage: str, function: Callable[..., Any], *args: Sequence[Any]) -> list[Call]:
        """Start `function(seat, ...)` beside each rank. Each of `args` has one item a rank."""
        self._started = [future for future in self._started if not future.done()]
        calls = [
            self.site.call(stage, worker, function, *own)
            for worker, *own in zip(self.workers, self.seats, *args, strict=True)
        ]
        self._started += calls
        for call in calls:
            self._wake_on(call)
        return calls

    def _wake_on(self, call: Call) -> None:
        inbox = self._inbox
        call.add_done_callback(lambda _: inbox.put({}))

    def wait(
        self,
        futures: Sequence[Future],
        until: float = math.inf,
        *,
        vital: bool = True,
        tick: Callable[[int], None] | None = None,
    ) -> bool:
        """Whether all `futures` succeed by the time `until`. The first error is raised.

        Work that is not `vital` to this gang goes on though the gang breaks. `tick` is told now
        and then how many futures are done.
        """
        pending = list(futures)
        while True:
            done = [future for future in pending if future.done()]
            for future in done:
                if (error := future.exception()) is not None and not _is_loss(error, future):
                    raise error
            finished = {id(future) for future in done if future.exception() is None}
            pending = [future for future in pending if id(future) not in finished]
            if tick is not None:
                tick(len(futures) - len(pending))
            if not pending or time.monotonic() >= until:
                return not pending
            self.watch(min(until - time.monotonic(), 0.005 + 1e-5 * len(pending)), vital=vital)

    def wait_ready(self, until: float, *, vital: bool = True) -> bool:
        """Whether all ranks are ready for rows by the time `until`."""
        while len(self.ready) < len(self.seats) and time.monotonic() < until:
            if self._lost and not vital:
                return False
            self.watch(until - time.monotonic(), vital=vital)
        return len(self.ready) == len(self.seats)

    def watch(self, seconds: float, *, vital: bool = True) -> None:
        """Wait for news, for at most `seconds`. Raises a rank's error, or `GangBroken`."""
        with suppress(queue.Empty):
            self._hear(self._inbox.get(timeout=min(max(seconds, 0), _ROLL_CALL_SECONDS)))
            while True:
                self._hear(self._inbox.get_nowait())
        now = time.monotonic()
        if now >= self._next_roll_call:
            self._lost |= set(self.workers) - set(self.site.workers())
            self._next_roll_call = now + _ROLL_CALL_SECONDS
        stranded = self._stranded()
        if stranded:
            self._out_of_touch_since = min(self._out_of_touch_since, now)
        if vital and self._lost:
            raise GangBroken(sorted(self._lost), f"Lost {', '.join(sorted(self._lost))}")
        if vital and now - self._out_of_touch_since > _UNEXPLAINED_SECONDS:
            raise GangBroken([], stranded[0])

    def _stranded(self) -> list[str]:
        """How ranks ended that did so for no reason of their own. Such a reason is raised."""
        endings = []
        for number, call in enumerate(self.ranks):
            if not call.done():
                continue
            if (error := call.exception()) is not None and not _is_loss(error, call):
                error.add_note(f"Raised by worker rank {number}, on {self.workers[number]}.")
                raise error
            if error is not None or isinstance(call.result(), str):
                endings.append(f"Worker rank {number} stopped ({error or call.result()})")
        return endings

    def _hear(self, message: Message) -> None:
        if "ready" in message:
            # A worker that comes back at its old address runs the rank again, without its rows.
            if message["rank"] in self.ready:
                self._lost.add(self.workers[message["rank"]])
            self.ready[message["rank"]] = message["ready"]
            if len(self.ready) == len(self.seats):
                self.ready_at = time.monotonic()
        elif "progress" in message:
            self.progress = message["progress"]
        elif "trained" in message:
            self.trained = True
        elif "checkpoint" in message:
            self._checkpoints[message["checkpoint"]] += 1
            if self._checkpoints[message["checkpoint"]] == len(self.seats):
                self.checkpoint_step = message["checkpoint"]

    def threads(self) -> list[int]:
        """Each rank's share of its worker's threads."""
        threads, ranks = self.site.workers(), Counter(self.workers)
        return [max(threads.get(worker, 1) // ranks[worker], 1) for worker in self.workers]

    @property
    def finished(self) -> bool:
        ended = [call for call in self.ranks if call.done() and call.exception() is None]
        return sum(isinstance(call.result(), Outcome) for call in ended) == len(self.ranks)

    @property
    def venue(self) -> tuple[str, int, str]:
        """Where the ranks meet. NCCL serves only if each has a GPU of its own."""
        cards = {ready["card"] for ready in self.ready.values()} - {None}
        backend = "nccl" if len(cards) == len(self.seats) > 1 else "gloo"
        return self.ready[0]["host"], self.ready[0]["port"], backend

    @contextmanager
    def taking_turns(self, until: float) -> Iterator[bool]:
        """Whether the gang may train by `until`. Two NCCL groups on the same GPUs can deadlock."""
        if self.venue[2] != "nccl":
            yield True
            return
        lock, ours = self.site.turn(), False
        try:
            while not (ours := lock.acquire(timeout=0.1)) and time.monotonic() < until:
                self.watch(0)
            yield ours
        finally:
            if ours:
                lock.release()

    def dismiss(self) -> None:
        """Have every rank stop and drop what it holds. They do so within a few steps."""
        running = [future for future in (*self.ranks, *self._started) if not future.done()]
        self.site.cancel(running)
        if self.ranks:
            self.site.hang_up(self._topic)
        self.ranks, self._started = [], []


def _is_loss(error: BaseException, future: Future) -> bool:
    """Whether an error only reflects the loss of a rank. Dask gives up on a task that kills."""
    return isinstance(error, RankGone) or (
        isinstance(error, KilledWorker) and isinstance(future, Call)
    )
