"""A block on the GPU, and the launches of the kernels that read it.

On the device, keys have the width of their values, and weights are whole units of a power of two
that is chosen for each column. `wide_keys` and `weight_of` turn both into the host's form.
"""

from typing import Any, NamedTuple

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Floats, Ints, Ragged
from dask_strata.columns.types import Keys
from dask_strata.device import to_host
from dask_strata.sketches.cuda import runtime

#: The values of one block of threads: enough to repay setting up its table in shared memory.
CHUNK = 2**18
#: A column's weight comes to about 2^UNIT_BITS units, which leaves room for a gap beside it.
UNIT_BITS = 60
_NULL = np.uint64(0)
_MOST_TREE = 4096


class Table(NamedTuple):
    """One item a slot, on the device."""

    rows: Any
    units: Any
    low: Any
    high: Any


class Columns:
    def __init__(self, block: Block, weights: Any, *, nonzero: bool = False) -> None:
        self.runtime = runtime.current()
        self.xp = xp = self.runtime.xp
        self.lengths, self.offsets = np.diff(block.offsets), xp.asarray(block.offsets, np.int64)
        self.key_dtype = np.dtype(f"i{block.values.dtype.itemsize}")
        self.bits = xp.ascontiguousarray(xp.asarray(block.values)).view(self.key_dtype)
        self._float = block.values.dtype if block.values.dtype.kind == "f" else None
        self._is_float32 = block.values.dtype == np.float32
        self._nulls = None if block.nulls is None else xp.ascontiguousarray(xp.asarray(block.nulls))
        self._per_row = block.rows is None
        if weights is not None and not self._per_row:
            weights = weights[xp.asarray(block.rows)]
        self.weights = weights
        self._scales = np.zeros(len(self.lengths), np.int32)
        self._device_scales: Any = None
        infinity = (
            np.array(np.inf, self._float).view(self.key_dtype) if self._float is not None else 0
        )
        self._settings = CHUNK, int(infinity), types.zero_key(block.type), nonzero, self._per_row
        if weights is not None:
            self._choose_scales()

    def launch(self, name: str, *args: Any, shared: int = 0, chunks: int = 1) -> None:
        """Run a kernel with a block for each column and chunk. Python numbers pass as 64 bits."""
        options = runtime.options(self.key_dtype.itemsize, self.weights is not None)
        grid = len(self.lengths), chunks
        self.runtime.launch(name, options, grid, shared, [_argument(each) for each in args])

    def read(self, name: str, *args: Any, shared: int = 0, chunked: bool = True) -> None:
        """Run a kernel whose first parameters are `VALUES`."""
        arrays = self.bits, self._nulls, self.weights, self.offsets, self._device_scales
        chunks = max(1, -(-int(self.lengths.max()) // CHUNK)) if chunked else 1
        self.launch(name, *arrays, *self._settings, *args, shared=shared, chunks=chunks)

    @property
    def slot_bytes(self) -> int:
        return 4 + 2 * self.key_dtype.itemsize + 8 * (self.weights is not None)

    @property
    def most_slots(self) -> int:
        """How many slots of a column fit in shared memory."""
        return int(self.runtime.shared_bytes // self.slot_bytes)

    def count(
        self, slot_offsets: Ints, *, grids: tuple[Any, ...] = (None,) * 3, slots: Any = None
    ) -> tuple[Table, Ints, Ints]:
        """The table, and each column's missing and skipped values."""
        xp, size, limits = self.xp, int(slot_offsets[-1]), np.iinfo(self.key_dtype)
        rows = xp.zeros(size, np.int64)
        units = rows if self.weights is None else xp.zeros(size, np.int64)
        low, high = (xp.full(size, end, self.key_dtype) for end in (limits.max, limits.min))
        left_out = xp.zeros((len(self.lengths), 2), np.int64)
        room = min(int(np.diff(slot_offsets).max()), self.most_slots)
        table = Table(rows, units, low, high)
        self.read(
            "count", *grids, slots, xp.asarray(slot_offsets), room, *table, left_out,
            shared=room * self.slot_bytes,
        )  # fmt: skip
        missing, skipped = to_host(left_out).T
        return table, missing, skipped

    def search(self, cuts: Ragged) -> Any:
        xp, keys = self.xp, cuts.arrays[0]
        if self._is_float32:
            keys = _float32_floor(keys)
        slots = xp.empty(len(self.bits), np.int32)
        room = min(1 << int(cuts.lengths.max()).bit_length(), _MOST_TREE)
        self.read(
            "search", xp.asarray(keys), xp.asarray(cuts.offsets), room, slots, shared=8 * room
        )
        return slots

    def marked(self, slots: Any, slot_offsets: Ints, flags: Any) -> Any:
        """The places of the values whose slot is flagged, in order."""
        marks = self.xp.empty(len(slots), bool)
        self.read("mark", slots, self.xp.asarray(slot_offsets), flags, marks)
        return self.xp.flatnonzero(marks)

    def columns_at(self, places: Any) -> Any:
        return self.xp.searchsorted(self.offsets, places, "right") - 1

    def keys_at(self, places: Any) -> Any:
        bits, highest = self.bits[places], np.iinfo(self.key_dtype).max
        return bits if self._float is None else self.xp.where(bits < 0, -(bits & highest), bits)

    def weights_at(self, places: Any, columns: Any) -> Any:
        return self.weights[places - self.offsets[columns] if self._per_row else places]

    def units_at(self, places: Any, columns: Any) -> Any:
        if self.weights is None:
            return self.xp.ones(len(places), np.int64)
        return units_of(self.xp, self.weights_at(places, columns), self._device_scales[columns])

    def wide_keys(self, keys: Any) -> Keys:
        keys = to_host(keys)
        if not self._is_float32:
            return np.asarray(keys, np.int64)
        bits = np.where(keys < 0, -keys | np.iinfo(np.int32).min, keys)
        with np.errstate(invalid="ignore"):
            return np.asarray(types.keys_of(bits.view(np.float32)))

    def weight_of(self, units: Any, lengths: Ints) -> Floats:
        """The weights of `units`, of which each column has `lengths`."""
        weights = to_host(units).astype(np.float64)
        with np.errstate(over="ignore"):
            return np.asarray(np.ldexp(weights, -np.repeat(self._scales, lengths)))

    def _choose_scales(self) -> None:
        """Start from a scale that is safe for all, and refine it for each column's own weight."""
        self._scales += safe_scale(self.weights, int(self.lengths.max()))
        while True:
            self._device_scales = self.xp.array(self._scales)
            totals = self.xp.zeros(len(self.lengths), np.int64)
            self.read("weigh", totals)
            totals = to_host(totals)
            spare = np.where(totals > 0, UNIT_BITS - np.frexp(totals)[1], 0)
            if spare.max() <= 2:
                return
            self._scales += np.maximum(spare, 0).astype(np.int32)


def widened(values: Any) -> Any:
    """Contiguous float32 values as float64. CuPy's own conversion turns denormals into zero."""
    current = runtime.current()
    wide = current.xp.empty(values.shape, np.float64)
    if values.size:
        args = values.view(np.int32), np.int64(values.size), np.int64(CHUNK), wide
        current.launch("widen", runtime.options(4, False), (-(-values.size // CHUNK), 1), 0, args)
    return wide


def safe_scale(weights: Any, n_rows: int) -> int:
    """A scale at which any `n_rows` of the weights come to at most 2^UNIT_BITS units."""
    largest = float(weights.max()) if len(weights) else 0.0
    return UNIT_BITS - int(np.frexp(largest)[1]) - n_rows.bit_length()


def units_of(xp: Any, weights: Any, scales: Any) -> Any:
    """As `Reader::units` gives them."""
    units = xp.ceil(xp.ldexp(weights, scales)).astype(np.int64)
    return xp.maximum(units, (weights > 0).astype(np.int64))


def _argument(value: Any) -> Any:
    if value is None:
        return _NULL
    if isinstance(value, int | float):
        return np.float64(value) if isinstance(value, float) else np.int64(value)
    return value


def _float32_floor(keys: Keys) -> Keys:
    """The 32-bit keys of the largest float32 at or under each key, which cut float32s alike."""
    values = types.raw_of(keys, "float64")
    with np.errstate(over="ignore", invalid="ignore"):
        # The key just under that of -inf stands for no value, and reads as NaN.
        near = np.where(np.isnan(values), -np.inf, values).astype(np.float32)
    bits = near.view(np.int32).astype(np.int64)
    return np.asarray(np.where(bits < 0, -(bits & 0x7FFFFFFF), bits) - (types.keys_of(near) > keys))
