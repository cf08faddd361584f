"""Exact quantiles of columns that one task can hold whole, and so reads only once.

A column is counted into fine buckets, and only those that hold a wanted rank are looked into.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import blocks_of
from dask_strata.columns.ragged import Flags, Floats, Ragged, offsets_of
from dask_strata.columns.types import Keys
from dask_strata.partition import Partition
from dask_strata.sketches.cpu import grid
from dask_strata.sketches.cpu.backend import CpuKernels
from dask_strata.sketches.cpu.jit import frozen, kernel
from dask_strata.sketches.cpu.keys import float_keys
from dask_strata.sketches.exact import methods

#: The most runs of equal values that are collected from one column, at 24 bytes each.
MOST_RUNS = 2**21
_SAMPLE, _TILE = 1024, 1024
_NO_NULLS = np.empty(0, bool)


class Part(NamedTuple):
    """One partition's share of a column."""

    type: str
    values: Any
    #: Empty if no value is null.
    nulls: Flags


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
    columns: list[list[Part]] = [[] for _ in range(n_columns)]
    for partition in partitions:
        if partition.device != "cpu":
            return [None] * n_columns
        for block in blocks_of(partition, np.ones(n_columns, bool), singly=True):
            for local, position in enumerate(block.positions.tolist()):
                rows = slice(local * block.n_rows, (local + 1) * block.n_rows)
                nulls = _NO_NULLS if block.nulls is None else block.nulls[rows]
                values = np.ascontiguousarray(block.values[rows])
                columns[position].append(Part(block.type, frozen(values), frozen(nulls)))
    return [_answer(parts, q, method, nonzero) if parts else Answer(None) for parts in columns]


def _answer(parts: Sequence[Part], q: Floats, method: str, nonzero: bool) -> Answer | None:
    type_, offsets = parts[0].type, offsets_of(np.array([len(part.values) for part in parts]))
    n_rows = int(offsets[-1])
    bits = min(max(n_rows.bit_length() - 4, 10), 16)
    axis, drop = grid.axis_of(_sample(parts, 1 + n_rows // _SAMPLE)), grid.PLACE_BITS - bits
    buckets = np.split(np.empty(n_rows, np.uint16), offsets[1:-1])
    counts, is_float = np.zeros(2**bits, np.uint32), parts[0].values.dtype.kind == "f"
    for part, own in zip(parts, buckets, strict=True):
        skipped = nonzero, types.zero_key(type_)
        _count(part.values, is_float, part.nulls, skipped, axis, drop, own, counts)
    counts[0] = 0
    passed = np.cumsum(counts, dtype=np.float64)
    if not (total := float(passed[-1])):
        return Answer(None)
    asked = methods.wanted_ranks(method, q, total, weighted=False).clip(1, total)
    ranks, order = np.unique(asked, return_inverse=True)
    homes = np.searchsorted(passed, ranks)
    wanted = np.zeros(len(counts), bool)
    wanted[homes] = True
    # The ranks among the values of the wanted buckets alone.
    chosen, place = np.unique(homes, return_inverse=True)
    inside = np.cumsum(counts[chosen], dtype=np.float64)
    ranks += inside[place] - passed[homes]

    # Run 0 is of zeros, which are often most of a column. Alone in a bucket, they are counted.
    room = 1 + min(int(inside.max(initial=0)), MOST_RUNS)
    runs, lengths = np.empty(room, parts[0].values.dtype), np.empty(room)
    runs[0] = lengths[0] = 0
    if axis[0] == 0 and wanted[zeros := int(axis[3]) >> drop]:
        lengths[0], wanted[zeros] = counts[zeros], False
    latest, end = np.zeros(len(counts), np.uint32), 1
    for part, own in zip(parts, buckets, strict=True):
        if not (end := _collect(part.values, own, wanted, latest, runs, lengths, end)):
            return None
    values = Ragged.single(types.keys_of(runs[:end]), lengths[:end])
    found = CpuKernels().select(values, Ragged.single(ranks))
    return Answer(methods.answers(method, q, total, found[order], type_))


def _sample(parts: Sequence[Part], step: int) -> Keys:
    """Keys that span the column, less the few outermost, which may be far from the rest."""
    values = np.concatenate(
        [p.values[::step][~p.nulls[::step] if len(p.nulls) else ...] for p in parts]
    )
    keys = np.sort(types.keys_of(values[values == values]))
    spare = len(keys) // 256
    return keys[spare : len(keys) - spare] if len(keys) else np.zeros(1, np.int64)


@kernel
def _count(
    values: Any, is_float: bool, nulls: Flags, skipped: tuple[bool, int], axis: grid.Axis,
    drop: int, buckets: Any, counts: Any,
) -> None:  # fmt: skip
    """Write each value's bucket, which is its place less `drop` bits, and add it to `counts`.

    Bucket 0 takes the values that do not count.
    """
    all_keys, places = np.empty(_TILE, np.int64), np.empty(_TILE, np.uint32)
    for start in range(0, len(values), _TILE):
        tile, out = values[start : start + _TILE], buckets[start : start + _TILE]
        keys, null, any_nan = all_keys[: len(tile)], nulls[start : start + _TILE], False
        if is_float:
            any_nan = float_keys(tile, keys)
        else:
            for i in range(len(tile)):
                keys[i] = tile[i]
        grid.place(keys, axis, places)
        for i in range(len(tile)):
            out[i] = max(np.uint16(places[i] >> np.uint32(drop)), np.uint16(1))
        # Multiplying has no branch, and so is vectorised.
        for i in range(len(tile) * any_nan):
            out[i] *= tile[i] == tile[i]
        for i in range(len(tile) * skipped[0]):
            out[i] *= keys[i] != skipped[1]
        for i in range(len(null)):
            out[i] *= not null[i]
        for i in range(len(tile)):
            counts[out[i]] += np.uint32(1)


@kernel
def _collect(
    values: Any, buckets: Any, wanted: Flags, latest: Any, runs: Any, lengths: Floats, end: int
) -> int:
    """Append the values of the `wanted` buckets to `runs`. Returns the new end, or 0 if full.

    A value equal to the `latest` run of its bucket only lengthens that, so ties take no room.
    """
    rows, picked = np.empty(_TILE, np.uint32), np.empty(_TILE, values.dtype)
    for start in range(0, len(values), _TILE):
        tile, own = values[start : start + _TILE], buckets[start : start + _TILE]
        # With no branch in these two loops, the misses of the cache overlap.
        size = np.uint64(0)
        for i in range(len(own)):
            rows[size] = i
            size += np.uint64(wanted[own[i]])
        for i in range(size):
            picked[i] = tile[rows[i]]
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
