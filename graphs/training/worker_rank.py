"""The long task of one worker rank, and the short tasks that call on it.

A rank loads PyTorch while the data is sketched, takes in parcels of rows, and trains when it gets
its orders. All that it holds goes when its task ends, and the task ends once it is dismissed.
"""

import gc
import queue
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dask_strata.allocator import reusing_memory
from dask_strata.device import Device, release_gpu_memory
from dask_strata.extras import require
from dask_strata.graphs import run
from dask_strata.graphs.training.executors import Line
from dask_strata.learning.data.rows import Shape
from dask_strata.learning.data.spool import Parcel, Spool
from dask_strata.learning.model.snapshot import Snapshot
from dask_strata.learning.model.stored import write_ranges
from dask_strata.learning.train.contracts import Hooks, Outcome, Plan, Progress

_TALKING_TO_PEERS = (
    "dask_strata.learning.runtime.group",
    "dask_strata.learning.runtime.rendezvous",
)
_DISMISSED = "dismissed"


class RankGone(RuntimeError):
    """A short task found no rank to call on. Why is for the rank's own task to say."""


@dataclass(frozen=True)
class Seat:
    """A rank's place in its gang. No two attempts share a gang's id, so stale work finds nobody."""

    gang: str
    rank: int
    size: int
    device_setting: str
    data_on_gpu: bool
    spool_budget: int


@dataclass(frozen=True, eq=False)
class Orders:
    shape: Shape
    plan: Plan
    resume: Snapshot | None
    #: The host and port of the first rank's store, and the backend.
    venue: tuple[str, int, Any]
    threads: int
    checkpointing: bool
    #: Where class weights are written, or None to hand them to the client. A checkpoint's folder
    #: is named by adding its step.
    checkpoint_prefix: str | None
    model_folder: str | None


@dataclass(frozen=True, eq=False)
class _Post:
    training: Spool
    validation: Spool
    orders: queue.SimpleQueue[Orders] = field(default_factory=queue.SimpleQueue)
    #: Pieces of checkpoints that the client has yet to collect, by step.
    pieces: dict[int, Snapshot] = field(default_factory=dict)


_posts: dict[Seat, _Post] = {}


def serve(seat: Seat, line: Line) -> Outcome | str:
    """Be one rank of a gang. If it stops for a reason that is not its own, that is returned."""
    line.open()
    torch = require("torch")
    from dask_strata.learning.runtime import host, rendezvous, replay

    # Memory is reused from here on, since the tasks that encode rows gain as much as training does.
    with reusing_memory(), _manned(seat, line) as post:
        device = run.task_device(seat.device_setting, data_on_gpu=seat.data_on_gpu)
        host.check_usable(device)
        card = str(torch.cuda.get_device_properties("cuda").uuid) if device == "cuda" else None
        store = rendezvous.open_store(line.host) if seat.rank == 0 and seat.size > 1 else None
        # Read before any rank in this process can have changed it.
        threads = torch.get_num_threads()
        port = 0 if store is None else store.port
        line.tell({"rank": seat.rank, "ready": {"host": line.host, "port": port, "card": card}})
        try:
            if (orders := _await_orders(post, line)) is None:
                return _DISMISSED
            torch.set_num_threads(
                min(orders.threads, threads) if line.in_caller else orders.threads
            )
            return _train(seat, line, post, orders, device) or _DISMISSED
        except Exception as error:
            from_peers = _is_from_peers(error)
            _let_go(error)
            if from_peers:
                return f"{type(error).__name__}: {error}"
            raise
        finally:
            del store
            torch.set_num_threads(threads)
            if device == "cuda":
                replay.empty_cache()


@contextmanager
def _manned(seat: Seat, line: Line) -> Iterator[_Post]:
    with (
        closing(Spool(seat.spool_budget * 7 // 8, line.folder)) as training,
        closing(Spool(seat.spool_budget // 8, line.folder)) as validation,
    ):
        _posts[seat] = _Post(training, validation)
        try:
            yield _posts[seat]
        finally:
            del _posts[seat]


def _await_orders(post: _Post, line: Line) -> Orders | None:
    while not line.dismissed():
        with suppress(queue.Empty):
            return post.orders.get(timeout=0.1)
    return None


def _train(seat: Seat, line: Line, post: _Post, orders: Orders, device: Device) -> Outcome | None:
    from dask_strata.learning.runtime import rendezvous
    from dask_strata.learning.train import loop

    with ExitStack() as stack:
        if device == "cuda":
            release_gpu_memory()
        group = None
        if seat.size > 1:
            venue = rendezvous.Venue(*orders.venue)
            group = rendezvous.join(venue, seat.rank, seat.size, line.host, line.dismissed)
            if group is None:
                return None
            if venue.backend == "nccl":
                group = stack.enter_context(rendezvous.aborting(group, line.dismissed))
        outcome = loop.train(
            orders.shape, post.training, post.validation, orders.plan, device=device, group=group,
            hooks=_hooks(seat, line, post, orders), resume=orders.resume,
        )  # fmt: skip
    if line.dismissed() or outcome.stop_reason == "interrupted":
        return None
    line.tell({"rank": seat.rank, "trained": True})
    return replace(outcome, model=write_ranges(orders.model_folder, outcome.model))


def _hooks(seat: Seat, line: Line, post: _Post, orders: Orders) -> Hooks:
    def report(progress: Progress) -> None:
        line.tell({"rank": seat.rank, "progress": asdict(progress)})

    def checkpoint(piece: Snapshot) -> None:
        step = piece.meta["step"]
        prefix = orders.checkpoint_prefix
        # The last one stays, since the client may be collecting it from the other ranks.
        for stale in sorted(post.pieces)[:-1]:
            post.pieces.pop(stale, None)
        post.pieces[step] = write_ranges(prefix and f"{prefix}{step}", piece)
        line.tell({"rank": seat.rank, "checkpoint": step})

    return Hooks(
        report if seat.rank == 0 else None,
        checkpoint if orders.checkpointing else None,
        line.dismissed,
    )


def _is_from_peers(error: Exception) -> bool:
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, RuntimeError) and innermost.f_globals["__name__"] in _TALKING_TO_PEERS


def _let_go(error: BaseException | None) -> None:
    """Drop what the frames of a failure hold. Until its group is gone, gloo keeps peers waiting."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


def deliver(seat: Seat, parcels: tuple[Parcel, Parcel]) -> None:
    if post := _posts.get(seat):
        post.training.add(parcels[0])
        post.validation.add(parcels[1])


def seal(seat: Seat) -> tuple[int, int, float]:
    """End the deliveries. Returns the rows for training and for validation, and the time here."""
    post = _posts.get(seat)
    if post is None:
        raise RankGone(f"Worker rank {seat.rank} is no longer running.")
    return post.training.seal(), post.validation.seal(), time.monotonic()


def instruct(seat: Seat, orders: Orders) -> None:
    if post := _posts.get(seat):
        post.orders.put(orders)


def collect(seat: Seat, step: int) -> Snapshot | None:
    """The rank's piece of a checkpoint, or None if it has moved on."""
    post = _posts.get(seat)
    return None if post is None else post.pieces.pop(step, None)
