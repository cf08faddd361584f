"""A training step recorded once as a CUDA graph, and replayed without launching its kernels."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dask_strata.learning.data.batches import Minibatch

EAGER_STEPS = 3

# A process may record one graph at a time, and must not empty PyTorch's cache meanwhile.
_recording = threading.Lock()


def can_record(device: torch.device) -> bool:
    """Another allocator than PyTorch's, such as RMM's, would lend out memory that a graph uses."""
    return device.type == "cuda" and torch.cuda.get_allocator_backend() != "pluggable"


def empty_cache() -> None:
    """Hand PyTorch's cached GPU memory back to the driver."""
    with _recording:
        torch.cuda.empty_cache()


@contextmanager
def replaying(step: Callable[[Minibatch], None], device: torch.device) -> Iterator[Replay]:
    """Destroy the graph on leaving, even by an error: NCCL cannot shut down while it exists."""
    replay = Replay(step, device)
    try:
        yield replay
    finally:
        replay.close()


class Replay:
    """Calls a step of fixed shapes: eagerly at first, then as a graph. Each call is one step."""

    def __init__(self, step: Callable[[Minibatch], None], device: torch.device) -> None:
        self._step, self._device = step, device
        self._stream = torch.cuda.Stream(device)
        self._calls = 0
        self._graph = torch.cuda.CUDAGraph()
        self._cells: Tensor | None = None

    def __call__(self, batch: Minibatch) -> None:
        self._calls += 1
        if self._calls <= EAGER_STEPS:
            self._warm_up(batch)
            return
        if self._cells is None:
            self._cells = self._record(batch)
        self._cells.copy_(batch.cells)
        self._graph.replay()

    def close(self) -> None:
        with _recording:
            self._graph.reset()

    def _warm_up(self, batch: Minibatch) -> None:
        """Let cuBLAS and NCCL set themselves up on the stream that will be recorded."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            self._step(batch)
        current.wait_stream(self._stream)

    def _record(self, batch: Minibatch) -> Tensor:
        """Record the step, which does not run it. Return the cells that the graph reads."""
        cells = batch.cells.clone()
        # The worker's other threads and NCCL's watchdog go on using CUDA meanwhile.
        graph = torch.cuda.graph(
            self._graph, stream=self._stream, capture_error_mode="thread_local"
        )
        # After a failed recording, `graph` alone would leave this thread on its stream for good.
        with _recording, _without_collection(), torch.cuda.stream(self._stream), graph:
            self._step(Minibatch(cells, None))
        return cells


@contextmanager
def _without_collection() -> Iterator[None]:
    """Garbage may hold GPU memory of RMM's, and freeing that in this thread voids a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
