"""A block on the GPU, and the launches of the kernels in values.cu, which read it."""

from typing import Any, NamedTuple

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Ints, Ragged, offsets_of
from dask_strata.sketches.cuda import runtime

#: The values of one block of threads: enough to repay setting up its table in shared memory.
CHUNK = 2**18
#: The rows of a table's `facts`, as in values.cu. Weights count in units of 2^-SCALE.
N_MISSING, N_SKIPPED, SCALE, N_ITEMS, LONGEST, READ_AGAIN = FACTS = range(6)
NO_NOTES = None, None, None
_MOST_TREE = 4096
_INFINITY = {4: 0x7F800000, 8: 0x7FF0000000000000}


class Table(NamedTuple):
    """One item a slot, on the device. Keys have the width of their values."""

    rows: Any
    units: Any
    low: Any
    high: Any


class Columns:
    """`weights` are on the device, for each row, or `per_value`."""

    def __init__(
        self, block: Block, weights: Any, *, nonzero: bool = False, per_value: bool = False
    ) -> None:
        self.gpu = gpu = runtime.current()
        dtype, self.size = block.values.dtype, int(block.offsets[-1])
        self.lengths = block.offsets[1:] - block.offsets[:-1]
        self.key_dtype = np.dtype(np.int32 if dtype.itemsize == 4 else np.int64)
        self.weighted = weights is not None
        if self.weighted and block.rows is not None and not per_value:
            weights, per_value = weights[gpu.put(block.rows)], True
        self.chunk_offsets = chunk_offsets = offsets_of((self.lengths + (CHUNK - 1)) // CHUNK)
        self.n_chunks = int(chunk_offsets[-1])
        self._program = runtime.VALUES[dtype.itemsize, self.weighted]
        self._arrays = (
            gpu.put(block.values).view(self.key_dtype), gpu.put(block.nulls), weights,
            *gpu.put_together(block.offsets, chunk_offsets),
        )  # fmt: skip
        self._weighed: list[Any] = [None, None]
        infinity = _INFINITY[dtype.itemsize] if dtype.kind == "f" else 0
        settings = len(self.lengths), CHUNK, infinity, types.zero_key(block.type), nonzero
        self._settings = tuple(np.array([*settings, not per_value], np.int64))

    def launch(self, name: str, blocks: int, threads: int, shared: int, *args: Any) -> None:
        given = *self._arrays, *self._weighed, *self._settings, *args
        self.gpu.launch(self._program, name, blocks, threads, shared, given)

    def read(self, name: str, *args: Any, shared: int = 0) -> None:
        """Run a kernel with one block a chunk."""
        threads = runtime.threads_for(self.size, self.n_chunks)
        self.launch(name, self.n_chunks, threads, shared, *args)

    @property
    def slot_bytes(self) -> int:
        return 4 + 2 * self.key_dtype.itemsize + 8 * self.weighted

    @property
    def most_slots(self) -> int:
        """How many slots of a column fit in shared memory."""
        return (self.gpu.shared_bytes - 8) // self.slot_bytes

    def count(
        self, widths: Any, slots: tuple[Any, ...], notes: tuple[Any, ...] = NO_NOTES
    ) -> tuple[Table, Any]:
        """The table and the facts of columns with so many slots each. See `SLOTS` and `NOTES`."""
        xp, size = self.gpu.xp, int(widths.sum())
        for step in range(2 * self.weighted):
            found = xp.zeros(len(widths), np.int64)
            self.read("weigh", found)
            self._weighed[step] = found
        rows, highest = xp.zeros(size, np.int64), 2 ** (8 * self.key_dtype.itemsize - 1) - 1
        units = xp.zeros(size, np.int64) if self.weighted else rows
        low, high = (xp.full(size, end, self.key_dtype) for end in (highest, -highest - 1))
        table, facts = Table(rows, units, low, high), xp.zeros((len(FACTS), len(widths)), np.int64)
        room = min(int(widths.max(initial=0)), self.most_slots)
        self.read("count", *slots, *table, *notes, room, facts, shared=8 + room * self.slot_bytes)
        return table, facts

    def measured(self, families: Ints) -> Any:
        """The moments of each chunk, one after another, on the device."""
        found = self.gpu.xp.empty(4 * self.n_chunks, np.float64)
        shared = 16 * runtime.threads_for(self.size, self.n_chunks)
        self.read("measure", self.gpu.put(families), found, shared=shared)
        return found

    def among(self, name: str, cuts: Ragged, homes: Any, dtype: Any, *args: Any) -> Any:
        """The result for each value of a kernel that searches `cuts`."""
        found, put = self.gpu.xp.empty(self.size, dtype), self.gpu.put
        room = min(1 << int(cuts.lengths.max(initial=0)).bit_length(), _MOST_TREE)
        room = room if homes is None else 0
        given = put(cuts.arrays[0]), put(cuts.offsets), put(homes, np.int32), room
        self.read(name, *given, *args, found, shared=8 * room)
        return found
