"""Ranks and codes back into values.

Numbers come back as floats, dates as timestamps, and times of day as durations. A decoder's table
has the raw values of those types, with a float's bits as an int64.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dask_strata.columns import types, values
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Ints, Ragged
from dask_strata.columns.types import Keys, Types
from dask_strata.device import array_module, to_host
from dask_strata.errors import InvalidValueError
from dask_strata.partition import Partition
from dask_strata.sketches.cuts import Cuts, places_by_type
from dask_strata.sketches.transforms.bins import Bins, count_below
from dask_strata.sketches.transforms.coders import (
    TAIL,
    float_like,
    is_numeric,
    number_blocks,
    special_for,
)
from dask_strata.sketches.transforms.groups import Homes
from dask_strata.sketches.transforms.scale import RankScale


@dataclass(frozen=True, eq=False)
class _Decoder(ABC):
    table: Cuts
    blank = np.nan

    def dtype(self, column: int, given: Any) -> Any:
        type_ = self.table.types[column]
        if type_ == "float64":
            return float_like(given)
        return values.decode(np.empty(0, np.int64), type_).dtype

    def __call__(self, partition: Partition, groups: Any) -> Iterator[tuple[Block, Any]]:
        table = self.table
        for whole in number_blocks(partition, table.names, "what transform returns: numbers"):
            kinds = table.types[whole.positions]
            # Times with a zone come as a pandas array, which has one axis.
            together = len(set(kinds)) == 1 and not types.parts(kinds[0])[2]
            for block in [whole] if together else map(whole.column, range(len(kinds))):
                own = table.of_columns(table.segments, block.positions)
                homes = Homes(partition, block, groups, own.lengths > 0)
                yield block, self._values(block, own, homes, table.types[block.positions[0]])

    def _values(self, block: Block, own: Ragged, homes: Homes, type_: str) -> Any:
        xp, is_float = array_module(block.values), type_ == "float64"
        found = xp.full(block.shaped(block.values).shape, np.nan if is_float else types.LOWEST)
        if own.size:
            raw = homes.kernels.put(own.arrays[0])
            raw, missing = self._raw(block, own, homes, raw.view(np.float64) if is_float else raw)
            found = xp.where(missing | homes.each(own.lengths == 0), found, raw)
        if is_float:
            return found
        times = to_host(found)
        return [values.decode(times[0], type_)] if len(times) == 1 else values.decode(times, type_)

    @abstractmethod
    def _raw(self, block: Block, own: Ragged, homes: Homes, raw: Any) -> tuple[Any, Any]:
        """The block's raw results, from those of its `own` segments, and which are missing."""


@dataclass(frozen=True, eq=False)
class LevelDecoder(_Decoder):
    """Its table has the knots."""

    normal: bool

    @classmethod
    def of(cls, scale: RankScale, normal: bool) -> Self:
        raw = np.empty_like(keys := scale.segments.arrays[0])
        for type_, places in places_by_type(scale.types, scale.segments):
            raw[places] = _widened(keys[places], type_).view(np.int64)
        return cls(Cuts(scale.names, _wide(scale.types), scale.segments.with_first(raw)), normal)

    def _raw(self, block: Block, own: Ragged, homes: Homes, raw: Any) -> tuple[Any, Any]:
        xp, levels = array_module(raw), block.values
        if self.normal:
            levels = special_for(levels).ndtr(levels)
            # The scores of the two ends, even as float32, go back to the ends.
            levels = xp.where(xp.abs(levels - 0.5) >= 0.5 - 1.001 * TAIL, xp.rint(levels), levels)
        starts, ends = map(homes.kernels.put, own.arrays[1:])
        # No level is negative, so its bits are its key.
        cuts = Ragged(own.offsets, (ends.view(np.int64),))
        asked = Block(block.positions, "float64", levels, block.offsets, block.n_rows)
        slots, levels = map(block.shaped, (homes.kernels.search(asked, cuts, homes.flat), levels))
        first, last = homes.each(own.offsets[:-1]), homes.each(own.offsets[1:] - 1)
        right = xp.maximum(xp.where(levels >= 1, last, xp.minimum(first + slots, last)), 0)
        left = right - (right > first)
        begins, stops = ends[left], starts[right]
        with np.errstate(all="ignore"):
            share = xp.where(levels > begins, (levels - begins) / (stops - begins), 0.0)
            return _blend(raw[left], raw[right], xp.where(levels >= stops, 1.0, share)), slots < 0


@dataclass(frozen=True, eq=False)
class BinDecoder(_Decoder):
    """Its table has the middle of each bin."""

    missing_code: int
    #: For each segment, the bin from which its codes count.
    origins: Ints

    @classmethod
    def of(cls, bins: Bins, sparse: bool) -> Self:
        lows, highs = bins.edges(highest=False), bins.edges(lowest=False)
        raw, is_first = np.empty(lows.size, np.int64), np.zeros(lows.size, bool)
        is_first[lows.offsets[:-1][lows.lengths > 0]] = True
        for type_, at in places_by_type(bins.types, lows):
            middles = _middles(lows.arrays[0][at], highs.arrays[0][at], is_first[at], type_)
            raw[at] = middles.view(np.int64)
        zeros = np.repeat([*map(types.zero_key, bins.types)], bins.height)
        origins = count_below(bins.segments, zeros if sparse else types.LOWEST)
        return cls(Cuts(bins.names, _wide(bins.types), lows.with_first(raw)), bins.n_bins, origins)

    def _raw(self, block: Block, own: Ragged, homes: Homes, raw: Any) -> tuple[Any, Any]:
        xp, codes = array_module(raw), block.shaped(block.values)
        missing = xp.isnan(codes) | (codes == self.missing_code)
        origins = self.origins.reshape(len(self.table.names), -1)[block.positions].ravel()
        bins = xp.where(missing, 0.0, codes + homes.each(origins))
        wrong = ~missing & (
            (bins < 0) | (bins >= homes.each(own.lengths)) | (bins != xp.rint(bins))
        )
        if wrong.any():
            place = int(to_host(wrong).argmax())
            column = block.positions[np.searchsorted(block.offsets, place, "right") - 1]
            raise InvalidValueError(
                f"Column {self.table.names[column]!r} has the value "
                f"{float(block.values[place]):g}, which is not the code of one of its bins."
            )
        places = homes.each(own.offsets[:-1]) + bins.astype(np.int64)
        return raw[xp.minimum(places, len(raw) - 1)], missing


def _middles(lows: Keys, highs: Keys, is_first: Flags, type_: str) -> Any:
    """A raw value in each bin. Only the first includes its lower edge."""
    low, high = _widened(lows, type_), _widened(highs, type_)
    with np.errstate(all="ignore"):
        middle = _blend(low, high, np.full(len(low), 0.5))
        if low.dtype.kind == "f":
            middle = np.where(is_first, middle, np.maximum(middle, np.nextafter(low, high)))
        return np.where(~is_first & (types.key_before(highs, type_) <= lows), high, middle)


def _blend(low: Any, high: Any, share: Any) -> Any:
    """The raw values that lie a `share` of the way, which is from 0 to 1."""
    xp = array_module(share)
    if low.dtype.kind != "f":
        # Whole numbers are subtracted first, and so lose no digits.
        apart = (high - low).view(xp.uint64).astype(xp.float64)
        step = xp.minimum(xp.rint(share * apart), 2.0**64 - 2048)
        return xp.where(share == 1, high, low + step.astype(xp.uint64).view(xp.int64))
    between = xp.minimum(xp.maximum(low * (1 - share) + high * share, low), high)
    # Next to an infinity, the finite value stands for the whole stretch.
    between = xp.where(xp.isinf(low), high, xp.where(xp.isinf(high), low, between))
    return xp.where(share == 1, high, xp.where(share == 0, low, between))


def _between(type_: str) -> str:
    """The type that holds the values between those of `type_`."""
    if is_numeric(type_):
        return "float64"
    return {"date": "timestamp[s]", "time": "duration[ns]"}.get(type_, type_)


def _wide(kinds: Types) -> Types:
    return np.array([*map(_between, kinds)], object)


def _widened(keys: Keys, type_: str) -> Any:
    return types.convert(types.raw_of(keys, type_), type_, _between(type_))
