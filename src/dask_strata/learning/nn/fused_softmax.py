"""The sharded softmax on a GPU, with no rows x classes score ever written to memory.

Only the two passes over the rivals differ from `ShardedSoftmax`. Triton is imported when a step
first needs it, and its kernels are held to plain PyTorch before they train anything.
"""

import logging
import math
import threading
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dask_strata.device import is_out_of_gpu_memory
from dask_strata.learning.nn.softmax import NEVER, Candidates, Rivals, ShardedSoftmax
from dask_strata.learning.runtime.group import Group
from dask_strata.learning.runtime.host import require_close

logger = logging.getLogger(__name__)

#: With fewer classes, the second pass has too few tiles to occupy a GPU.
LEAST_CLASSES = 4096
#: The sums of a tile of wider vectors do not fit in registers.
_WIDEST = 256
#: The first pass cuts the classes into enough parts to fill the GPU this many times.
_WAVES = 4
_LOG2_E = math.log2(math.e)

_checking = threading.Lock()


class Tiling(NamedTuple):
    """The vectors that a program holds and streams at a time, and Triton's settings for it."""

    held: int
    streamed: int
    num_warps: int
    num_stages: int


#: At the greatest width, these take 161 KiB and 53 KiB of shared memory.
LARGE_TILES, SMALL_TILES = Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 2)


def card_of(device: torch.device) -> tuple[Tiling, int]:
    """Return the tiling that suits a GPU, and its number of multiprocessors."""
    card = torch.cuda.get_device_properties(device)
    return LARGE_TILES if card.major == 9 else SMALL_TILES, card.multi_processor_count


def launch(name: str, grid: tuple[int, ...], *arguments: Tensor | int, tiling: Tiling) -> None:
    """Start one of `softmax_kernels` on the current stream."""
    from dask_strata.learning.nn import softmax_kernels

    getattr(softmax_kernels, name)[grid](*arguments, **tiling._asdict())


class FusedSoftmax(ShardedSoftmax):
    """A chunk only bounds the memory of the class gradient. It must be a whole number of tiles."""

    def _usual_chunk(self) -> int:
        return 2**18

    def _first_pass(self) -> Rivals:
        weights, offsets, targets = self._candidates
        n_rows, width = self._embeddings.shape
        tiling, n_processors = card_of(weights.device)
        self._tiling, held, dtype = tiling, tiling.held, self._embeddings.dtype
        self._width = max(16, 1 << (width - 1).bit_length())
        self._rows = _padded(self._embeddings, held, self._width, dtype)
        self._classes = _padded(weights, held, self._width, dtype)
        self._targets = functional.pad(targets.int(), (0, -n_rows % held), value=-1)
        offsets = weights.new_zeros(len(weights)) if offsets is None else offsets
        self._offsets = functional.pad(
            offsets * _LOG2_E, (0, -len(weights) % held), value=-math.inf
        )

        row_tiles, n_tiles = len(self._rows) // held, len(self._classes) // tiling.streamed
        n_parts = max(1, min(n_tiles, _WAVES * n_processors // row_tiles))
        tops, sums = (weights.new_empty(n_parts, len(self._rows)) for _ in range(2))
        vectors = weights.new_empty(n_parts, *self._rows.shape)
        launch(
            "first_pass", (row_tiles, n_parts), self._rows, self._targets, self._classes,
            self._offsets, tops, sums, vectors, n_tiles, self._width, tiling=tiling,
        )  # fmt: skip

        tops, sums, vectors = tops[:, :n_rows], sums[:, :n_rows], vectors[:, :n_rows, :width]
        top = tops.amax(0)
        scales = (tops - top).exp2()
        # A row may have no rival on this shard.
        total = (sums * scales).sum(0).clamp(min=1e-30)
        expected = (vectors * (scales / total)[:, :, None]).sum(0)
        return Rivals((top + total.log2()) / _LOG2_E, top / _LOG2_E, expected)

    def _second_pass(self) -> Iterator[tuple[slice, Tensor]]:
        n_rows, width = self._embeddings.shape
        log_sums = self._log_sum * _LOG2_E - self._shares.log2()
        log_sums = functional.pad(log_sums, (0, len(self._rows) - n_rows), value=math.inf)
        for chunk in self._chunks:
            n_classes, tiling = chunk.stop - chunk.start, self._tiling
            class_tiles = math.ceil(n_classes / tiling.held)
            whole = slice(chunk.start, chunk.start + class_tiles * tiling.held)
            gradient = log_sums.new_empty(class_tiles * tiling.held, self._width)
            launch(
                "second_pass", (class_tiles,), self._rows, self._targets - chunk.start,
                self._classes[whole], self._offsets[whole], log_sums, gradient,
                len(self._rows) // tiling.streamed, self._width, tiling=tiling,
            )  # fmt: skip
            yield chunk, gradient[:n_classes, :width]


def _padded(vectors: Tensor, tile: int, width: int, dtype: torch.dtype) -> Tensor:
    """Round and pad with zeros, in one reading of the vectors."""
    n, own_width = vectors.shape
    padded = vectors.new_empty(n + -n % tile, width, dtype=dtype)
    padded[:n, :own_width].copy_(vectors)
    padded[:n, own_width:].zero_()
    padded[n:].zero_()
    return padded


def choose_softmax(device: torch.device, width: int, n_classes: int) -> type[ShardedSoftmax]:
    """Return the form of the softmax for bfloat16 steps that score so many classes."""
    if n_classes < LEAST_CLASSES or width > _WIDEST:
        return ShardedSoftmax
    with _checking:
        return FusedSoftmax if _can_fuse(device, width) else ShardedSoftmax


@cache
def _can_fuse(device: torch.device, width: int) -> bool:
    """Whether the kernels can be built here. If they can and are wrong, raise `DeviceError`."""
    generator = torch.Generator().manual_seed(0)
    n_rows, n_classes = 200, 20_000 if device.type == "cuda" else 150
    # Values that bfloat16 holds exactly leave only the kernels' own rounding.
    embeddings, weights = (
        (torch.randn(n, width, generator=generator) * spread).bfloat16().float().requires_grad_()
        for n, spread in [(n_rows, 1), (n_classes, 3 / math.sqrt(width))]
    )
    offsets, shares = (torch.rand(n, generator=generator) for n in (n_classes, n_rows))
    targets = torch.randint(1, n_classes, (n_rows,), generator=generator)
    offsets[0], shares[0] = NEVER, 0
    with torch.enable_grad():
        scores = functional.linear(embeddings, weights, offsets)
        targets[::2] = scores[::2].argmax(1)
        losses = functional.cross_entropy(scores, targets, reduction="none")
        wanted = losses, *torch.autograd.grad(losses, [embeddings, weights], shares)

    rows = embeddings.detach().to(device, torch.bfloat16)
    candidates = Candidates(*(part.detach().to(device) for part in (weights, offsets, targets)))
    try:
        softmax = FusedSoftmax(rows, shares.to(device), candidates, Group(None, device))
        gradient = torch.cat([part for _, part in softmax.class_gradients()])
    # Triton may be missing, or lack a C compiler or a folder for its cache. Each has its own error.
    except Exception as error:
        if is_out_of_gpu_memory(error):
            raise
        logger.warning("Triton cannot build the fused softmax, so steps are slower: %r", error)
        return False
    found = softmax.losses, softmax.embedding_gradient, gradient
    names = "loss", "gradient of the embeddings", "gradient of the classes"
    for name, ours, plain in zip(names, found, wanted, strict=True):
        require_close(f"the fused softmax's {name}", ours, plain, tolerance=0.01)
    return True
