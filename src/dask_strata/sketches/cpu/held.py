"""Exact quantiles of columns that one task can hold whole, and so reads only once.

Values that repeat are counted as they are read. Any other column is held, and spread over buckets,
of which only those that hold a wanted rank are looked into.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import blocks_of
from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged
from dask_strata.columns.types import Keys
from dask_strata.partition import Partition
from dask_strata.sketches.cpu import repeats, spreading
from dask_strata.sketches.cpu.backend import CpuKernels, room_for
from dask_strata.sketches.cpu.jit import frozen, kernel
from dask_strata.sketches.cpu.raw import TILE, Raw, cut, keys_at, raw_of, sample
from dask_strata.sketches.cpu.spreading import LANES
from dask_strata.sketches.exact import methods

#: The most runs of equal values that are collected from one column, at 24 bytes each.
MOST_RUNS = 2**21
_SAMPLE = 1024


class Answer(NamedTuple):
    #: One for each quantile, or None for a column without values.
    keys: Keys | None


def bytes_a_row(type_: str) -> int:
    """The most that a block takes for a value and its null flag."""
    return 5 if type_ in ("bool", "int8", "int16", "int32", "uint8", "uint16", "float32") else 9


def quantiles(
    partitions: Iterable[Partition], n_columns: int, q: Floats, method: str, nonzero: bool
) -> list[Answer | None]:
    """Each column's answer, or None where passes must find it: on a GPU, or past `MOST_RUNS`."""
    columns: list[list[Raw]] = [[] for _ in range(n_columns)]
    kinds, repeated = np.full(n_columns, types.NULL, object), []
    for partition in partitions:
        if partition.device != "cpu":
            return [None] * n_columns
        for block in blocks_of(partition, np.ones(n_columns, bool)) if partition.n_rows else ():
            raw = raw_of(block.values, block.nulls, types.zero_key(block.type))
            counted, runs = _repeated(raw, block.offsets, nonzero)
            kinds[block.positions] = block.type
            repeated.append((block.positions, runs))
            for local in np.flatnonzero(~counted):
                columns[block.positions[local]].append(cut(raw, *block.offsets[local : local + 2]))
    if not repeated:
        return [Answer(None)] * n_columns
    runs = CpuKernels().gather(n_columns, repeated)
    return [
        _answer(*column, q, method, nonzero) for column in zip(columns, runs, kinds, strict=True)
    ]


def _repeated(raw: Raw, offsets: Ints, nonzero: bool) -> tuple[Flags, Ragged]:
    """Which columns repeat their values, and for those the distinct keys and their rows."""
    counted, found = np.empty(len(offsets) - 1, bool), room_for(offsets)
    repeats.count_repeated(raw, frozen(offsets), nonzero, counted, found.offsets, found.arrays)
    keys, below, upto = (array[: found.size] for array in found.arrays)
    return counted, Ragged(found.offsets, (keys.copy(), upto - below))


def _written_out(like: Raw, keys: Keys, rows: Floats) -> Raw:
    values = types.raw_of(keys, "float64") if like.is_float else keys
    dtype = f"{values.dtype.kind}{4 if len(like.narrow) else 8}"
    return raw_of(np.repeat(values.astype(dtype), rows.astype(np.int64)), None, like.zero)


def _answer(
    parts: list[Raw], runs: Any, type_: str, q: Floats, method: str, nonzero: bool
) -> Answer | None:
    counted: _Counted | _Spread
    if not parts:
        counted = _Counted(*runs)
    elif len(runs[0]):
        counted = _Spread([*parts, _written_out(parts[0], *runs)], nonzero, len(q))
    else:
        counted = _Spread(parts, nonzero, len(q))
    if not counted.total:
        return Answer(None)
    asked = methods.wanted_ranks(method, q, counted.total, weighted=False)
    ranks = np.ceil(asked).clip(1, counted.total)
    if (narrowed := counted.around(ranks.ravel())) is None:
        return None
    found = CpuKernels().select(narrowed[0], Ragged.single(narrowed[1]))
    return Answer(methods.answers(method, q, counted.total, found.reshape(ranks.shape), type_))


def _sample(parts: Sequence[Raw], lengths: Sequence[int]) -> Keys:
    step = -(-len(parts) // 16)
    share = _SAMPLE / sum(lengths[::step])
    chosen = zip(parts[::step], lengths[::step], strict=True)
    return np.sort(np.concatenate([sample(p, int(n * share) + 1, False) for p, n in chosen]))


class _Counted:
    """A column's keys, and the rows of each."""

    def __init__(self, keys: Keys, rows: Floats) -> None:
        self._values, self.total = Ragged.single(keys, rows), float(rows.sum())

    def around(self, ranks: Floats) -> tuple[Ragged, Floats]:
        return self._values, ranks


class _Spread:
    """Each value's bucket, and each bucket's rows."""

    def __init__(self, parts: Sequence[Raw], nonzero: bool, n_ranks: int) -> None:
        lengths = [len(part.narrow) + len(part.wide) for part in parts]
        size = int(np.clip(128 * n_ranks, 4096, spreading.MOST_BUCKETS))
        keys = _sample(parts, lengths)
        keys = np.repeat(keys if len(keys) else [parts[0].zero], 1 + 32 // (len(keys) + 1) * 2)
        spread = spreading.spread_of(parts[0], keys, size, 2.0)
        table = np.zeros(size + 2 * LANES, np.uint32)
        self._parts = parts
        self._buckets = np.split(np.empty(sum(lengths), np.uint16), np.cumsum(lengths)[:-1])
        for part, own in zip(parts, self._buckets, strict=True):
            spreading.count_buckets(part, spread, own, table)
        # Zeros are often most of a column. They are counted apart, and join their bucket here.
        self._zeros = 0 if nonzero else int(table[size : size + LANES].sum())
        self._rows, self._home = table[:size].astype(np.float64), _home_of_zero(parts[0], spread)
        self._rows[self._home] += self._zeros
        self.total = float(self._rows.sum())

    def around(self, ranks: Floats) -> tuple[Ragged, Floats] | None:
        """The values of the buckets that hold the ranks, and the ranks among those alone."""
        passed = np.cumsum(self._rows)
        homes, wanted = np.searchsorted(passed, ranks), np.zeros(len(passed) + 2 * LANES, bool)
        wanted[homes] = True
        inside = np.cumsum(self._rows * wanted[: len(passed)])
        room = 1 + min(int(inside[-1]), MOST_RUNS)
        runs, lengths, latest = (
            np.empty(room, np.int64),
            np.empty(room),
            np.zeros(len(wanted), np.uint32),
        )
        runs[0], lengths[0], end = self._parts[0].zero, self._zeros * wanted[self._home], 1
        for part, own in zip(self._parts, self._buckets, strict=True):
            if not (end := _collect(part, own, wanted, latest, runs, lengths, end)):
                return None
        kept = slice(0 if lengths[0] else 1, end)
        return Ragged.single(runs[kept], lengths[kept]), ranks + inside[homes] - passed[homes]


def _home_of_zero(like: Raw, spread: spreading.Spread) -> int:
    bits = np.full(1, like.zero, np.int32 if len(like.narrow) else np.int64)
    # Told that zero is another key, the kernel places it as any value.
    raw = raw_of(bits, None, like.zero + 1)._replace(is_float=like.is_float)
    bucket = np.empty(1, np.uint16)
    spreading.count_buckets(raw, spread, bucket, np.zeros(spread.n_buckets + 2 * LANES, np.uint32))
    return int(bucket[0])


@kernel
def _collect(
    raw: Raw, buckets: Any, wanted: Flags, latest: Any, runs: Keys, lengths: Floats, end: int
) -> int:
    """Append the keys of the `wanted` buckets to `runs`. Returns the new end, or 0 if full.

    A key equal to the `latest` run of its bucket only lengthens that, so ties take no room.
    """
    step = 4 * TILE
    rows, picked = np.empty(step + 1, np.uint32), np.empty(step, np.int64)
    for start in range(0, len(buckets), step):
        own = buckets[start : start + step]
        size = spreading.rows_in(own, wanted, rows)
        keys_at(cut(raw, start, start + step), rows[:size], picked)
        for i in range(size):
            bucket = own[rows[i]]
            if runs[latest[bucket]] == picked[i]:
                lengths[latest[bucket]] += 1
            elif end == len(runs):
                return 0
            else:
                runs[end], lengths[end], latest[bucket] = picked[i], 1, end
                end += 1
    return end
