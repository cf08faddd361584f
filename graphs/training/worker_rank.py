"""The long task of one worker rank, and the short tasks that call on it.

A rank loads PyTorch while the data is sketched, takes in parcels of rows, and trains when it gets
its assignment. All that it holds goes when its task ends, and cancelling the task ends it.
"""

import atexit
import gc
import logging
import queue
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dask_strata.allocator import reusing_memory
from dask_strata.device import Device, release_gpu_memory
from dask_strata.extras import require
from dask_strata.graphs import run
from dask_strata.graphs.training.executors import Channel
from dask_strata.graphs.training.mesh import Mesh
from dask_strata.learning.data.rows import Shape
from dask_strata.learning.data.spool import Parcel, Spool
from dask_strata.learning.model.snapshot import Snapshot
from dask_strata.learning.model.stored import write_ranges
from dask_strata.learning.model.warm import WarmStart
from dask_strata.learning.train.contracts import Hooks, Outcome, Progress, TrainingPlan

logger = logging.getLogger(__name__)
_CANCELLED = "cancelled"
#: Less than a nanny waits before it kills its worker.
_EXIT_SECONDS = 2.0
#: Waits for the other ranks, and gives the process group, or None if the rank is cancelled first.
_Join = Callable[["Assignment"], Any]


class RankGone(RuntimeError):
    """A short task found no rank to call on. Why is for the rank's own task to say."""


@dataclass(frozen=True)
class RankSpec:
    """Names a rank. Each attempt has its own gang id, so a stale task finds no rank to call on."""

    gang: str
    rank: int
    size: int
    device_setting: str
    data_on_gpu: bool
    spool_budget: int


@dataclass(frozen=True, eq=False)
class Assignment:
    """What a rank is to train, once it has its rows."""

    shape: Shape
    plan: TrainingPlan
    resume: Snapshot | None
    warm: WarmStart | None
    #: The host and port of the first rank's store, and the backend. A `Mesh` needs none.
    address: tuple[str, int, Any]
    threads: int
    checkpointing: bool
    #: Where class weights are written, or None to hand them to the client. A checkpoint's folder
    #: is named by adding its step.
    checkpoint_prefix: str | None
    model_folder: str | None


@dataclass(frozen=True, eq=False)
class _RankState:
    """What a running rank shares with the short tasks that call on it."""

    training: Spool
    validation: Spool
    assignments: queue.SimpleQueue[Assignment] = field(default_factory=queue.SimpleQueue)
    #: Pieces of checkpoints that the client has yet to collect, by step.
    pieces: dict[int, Snapshot] = field(default_factory=dict)


_running: dict[RankSpec, _RankState] = {}


@atexit.register
def _let_ranks_end() -> None:
    """A closing worker waits for no rank, and PyTorch aborts if Python exits under one."""
    give_up = time.monotonic() + _EXIT_SECONDS
    while _running and time.monotonic() < give_up:
        time.sleep(0.01)


def serve(spec: RankSpec, channel: Channel, peers: Sequence[str]) -> Outcome | str:
    """Be one rank of a gang. If it stops for a reason that is not its own, that is returned.

    Given `peers`, the address of each rank's worker, it reaches them there and opens no port.
    """
    channel.open()
    torch = require("torch")
    from dask_strata.learning.runtime import replay, self_check
    from dask_strata.learning.runtime.group import PeerLostError

    # Memory is reused from here on, since the tasks that encode rows gain as much as training does.
    with reusing_memory(), _registered(spec, channel) as state, ExitStack() as stack:
        device = run.task_device(spec.device_setting, data_on_gpu=spec.data_on_gpu)
        self_check.check_usable(device)
        card = str(torch.cuda.get_device_properties("cuda").uuid) if device == "cuda" else None
        meeting = _through_dask(spec, channel, peers) if peers else _directly(spec, channel)
        port, join = stack.enter_context(meeting)
        ready = {"host": channel.host, "port": port, "card": card}
        channel.send({"rank": spec.rank, "ready": ready})
        try:
            if (assignment := _await_assignment(state, channel)) is None:
                return _CANCELLED
            if channel.in_caller:
                threads = min(assignment.threads, torch.get_num_threads())
                assignment = replace(assignment, threads=threads)
            return _train(spec, channel, state, assignment, device, join) or _CANCELLED
        except Exception as error:
            _clear_frames(error)
            if isinstance(error, PeerLostError):
                logger.warning("Worker rank %d lost a peer: %s", spec.rank, error)
                return f"lost a peer: {error}"
            raise
        finally:
            if device == "cuda":
                replay.empty_cache()


@contextmanager
def _directly(spec: RankSpec, channel: Channel) -> Iterator[tuple[int, _Join]]:
    """The port of the first rank's store, and how to join a gloo or NCCL group there."""
    from dask_strata.learning.runtime import rendezvous

    def join(assignment: Assignment) -> Any:
        address = rendezvous.GroupAddress(*assignment.address)
        return rendezvous.join(address, spec.rank, spec.size, channel.host, channel.cancelled)

    store = rendezvous.open_store(channel.host) if spec.rank == 0 and spec.size > 1 else None
    try:
        yield 0 if store is None else store.port, join
    finally:
        del store


@contextmanager
def _through_dask(
    spec: RankSpec, channel: Channel, peers: Sequence[str]
) -> Iterator[tuple[int, _Join]]:
    from dask_strata.learning.runtime.group import talking_to_peers
    from dask_strata.learning.runtime.relay import RelayedGroup

    @talking_to_peers()
    def join(_: Assignment) -> Any:
        mesh.connect()
        return RelayedGroup(spec.rank, spec.size, mesh.exchange)

    with Mesh(spec.gang, spec.rank, peers, channel.cancelled) as mesh:
        yield 0, join


@contextmanager
def _registered(spec: RankSpec, channel: Channel) -> Iterator[_RankState]:
    with (
        closing(Spool(spec.spool_budget * 7 // 8, channel.folder)) as training,
        closing(Spool(spec.spool_budget // 8, channel.folder)) as validation,
    ):
        _running[spec] = _RankState(training, validation)
        try:
            yield _running[spec]
        finally:
            del _running[spec]


def _await_assignment(state: _RankState, channel: Channel) -> Assignment | None:
    while not channel.cancelled():
        with suppress(queue.Empty):
            return state.assignments.get(timeout=0.1)
    return None


def _train(
    spec: RankSpec,
    channel: Channel,
    state: _RankState,
    assignment: Assignment,
    device: Device,
    join: _Join,
) -> Outcome | None:
    from dask_strata.learning.runtime import rendezvous
    from dask_strata.learning.train import loop

    with ExitStack() as stack:
        if device == "cuda":
            release_gpu_memory()
        group = None
        if spec.size > 1:
            if (group := join(assignment)) is None:
                return None
            if group.name() == "nccl":
                group = stack.enter_context(rendezvous.aborting(group, channel.cancelled))
        outcome = loop.train(
            assignment.shape, state.training, state.validation, assignment.plan, device=device,
            group=group, hooks=_hooks(spec, channel, state, assignment), resume=assignment.resume,
            warm=assignment.warm, threads=assignment.threads,
        )  # fmt: skip
    if channel.cancelled() or outcome.stop_reason == "interrupted":
        return None
    channel.send({"rank": spec.rank, "trained": True})
    return replace(outcome, model=write_ranges(assignment.model_folder, outcome.model))


def _hooks(spec: RankSpec, channel: Channel, state: _RankState, assignment: Assignment) -> Hooks:
    def report(progress: Progress) -> None:
        channel.send({"rank": spec.rank, "progress": asdict(progress)})

    def checkpoint(piece: Snapshot) -> None:
        step = piece.meta["step"]
        prefix = assignment.checkpoint_prefix
        # The last one stays, since the client may be collecting it from the other ranks.
        for stale in sorted(state.pieces)[:-1]:
            state.pieces.pop(stale, None)
        state.pieces[step] = write_ranges(prefix and f"{prefix}{step}", piece)
        channel.send({"rank": spec.rank, "checkpoint": step})

    return Hooks(
        report if spec.rank == 0 else None,
        checkpoint if assignment.checkpointing else None,
        channel.cancelled,
    )


def _clear_frames(error: BaseException | None) -> None:
    """Drop what the frames of a failure hold. Until its group is gone, gloo keeps peers waiting."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


def deliver(spec: RankSpec, parcels: tuple[Parcel, Parcel]) -> None:
    if state := _running.get(spec):
        state.training.add(parcels[0])
        state.validation.add(parcels[1])


def seal(spec: RankSpec) -> tuple[int, int, float]:
    """End the deliveries. Returns the rows for training and for validation, and the time here."""
    state = _running.get(spec)
    if state is None:
        raise RankGone(f"Worker rank {spec.rank} is no longer running.")
    return state.training.seal(), state.validation.seal(), time.monotonic()


def assign(spec: RankSpec, assignment: Assignment) -> None:
    if state := _running.get(spec):
        state.assignments.put(assignment)


def collect(spec: RankSpec, step: int) -> Snapshot | None:
    """The rank's piece of a checkpoint, or None if it has moved on."""
    state = _running.get(spec)
    return None if state is None else state.pieces.pop(step, None)
