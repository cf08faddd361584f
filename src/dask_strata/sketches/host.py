"""The kernels that run on the host whatever the device, and blocks as the compiled core takes them.

Group keys are in Arrow on the host, moments are a few numbers a segment, and only the host holds
whole columns and finished summaries.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dask_strata import _core
from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged
from dask_strata.columns.types import Keys, Types
from dask_strata.device import to_host
from dask_strata.partition import Pages


class HostKernels:
    def number(self, keys: Sequence[tuple[Block, Any]]) -> tuple[Any, Any, Ints, Any]:
        """Each row's code, which is equal where all its keys are. Then the codes that are in use,
        ascending, the number of each one's rows, and one of those rows. Codes and rows are uint32.

        A key is a block of one column, and None. Or the block has indices into a dictionary, and
        the codes of the dictionary's values follow it. One key's code is 0 where it is missing.
        """
        return _core.number([(for_core(block), dictionary) for block, dictionary in keys])

    def renumber(self, codes: Any, used: Any, order: Ints | None) -> None:
        """Overwrite each code with its place among the `used` ones, taken in `order` if any."""
        _core.renumber(codes, used, order)

    def mix(self, hashes: Any, words: Any, offsets: Ints | None = None) -> None:
        """Stir a uint64 into each hash, or with `offsets` some bytes."""
        if offsets is None:
            _core.mix(hashes, words)
        else:
            _core.mix_texts(hashes, offsets, words)

    def by_range(self, hashes: Any, kept: Flags, n_ranges: int) -> tuple[Ints, list[int]]:
        """The `kept` hashes in their ranges' order and then the rest, and the ranges' bounds."""
        return _core.by_range(hashes, kept, n_ranges)

    def unstored_by_group(
        self, block: Block, weights: Any, groups: Any, rows: Ints
    ) -> tuple[Ints, Floats]:
        """`Kernels.unstored`, for a block's columns by groups."""
        stored = to_host(block.rows).astype(np.int64, copy=False)
        return _core.unstored(block.offsets, stored, to_host(weights), groups, rows)

    def pool(self, moments: Floats, starts: Ints, stops: Ints) -> Floats:
        """A row for each `moments[start:stop]`. If both ends ascend, length costs nothing."""
        return _core.pool(moments.ravel(), starts, stops).reshape(-1, 4)

    def scale(self, moments: Floats, times: Floats, over: Floats) -> Floats:
        """The moments of each row's values, multiplied by `times` and divided by `over`."""
        return _core.scale(moments.ravel(), times, over).reshape(-1, 4)

    def quantiles(
        self,
        blocks: Sequence[Block | Pages],
        columns: Ints,
        nonzero: bool,
        ranks_of: Callable[[Floats], Floats],
    ) -> tuple[Floats, Keys]:
        """The number of values in each of some `columns`, and columns by ranks, the keys at those.

        The blocks are all their parts, and have one type. `columns` are positions, ascending.
        `ranks_of` gives a row of ranks for each of some numbers of values.
        """
        parts = [(for_core(own), np.searchsorted(columns, own.positions)) for own in blocks]
        total, keys = _core.quantiles(parts, len(columns), nonzero, lambda n: ranks_of(n).ravel())
        return total, keys.reshape(len(columns), len(keys) // len(columns))

    def running_sums(self, offsets: Ints, items: Floats) -> Floats:
        """`np.cumsum`, which starts again in each segment."""
        return _core.running_sums(offsets, items)

    def knots(self, entries: Ragged, values: Ragged | None, weighted: bool, parts: int) -> Ragged:
        """Each segment's ends, its heavy values, and entries that divide the rest evenly, which
        make at most `parts` steps. They come as `Kernels.levels` takes them.

        A segment may have sorted `values` in place of entries.
        """
        offsets, *arrays = _core.knots(_segments(entries, values, weighted), parts)
        return Ragged(offsets, tuple(arrays))

    def edges(self, entries: Ragged, values: Ragged | None, weighted: bool, n_bins: int) -> Ragged:
        """The inner edges of each segment's bins: keys, and whether the edge lies just under it."""
        offsets, *arrays = _core.edges(_segments(entries, values, weighted), n_bins)
        return Ragged(offsets, tuple(arrays))

    def further_ranks(self, entries: Ragged, weighted: bool, n_bins: int) -> Ragged:
        """The ranks on which each segment's `edges` depend, and that its exact entries do not
        answer yet."""
        offsets, ranks = _core.further_ranks(_segments(entries, None, weighted), n_bins)
        return Ragged(offsets, (ranks,))


def _segments(entries: Ragged, values: Ragged | None, weighted: bool) -> Any:
    values = values or Ragged.empty(len(entries), [np.int64])
    return (entries.offsets, *entries.arrays), values.offsets, values.arrays[0], weighted


def families_of(kinds: Types) -> Ints:
    """How kernels are to read keys of these types: 1 for floats, 2 for uint64, and otherwise 0."""
    families = np.empty(len(kinds), np.int64)
    for type_, columns in types.by_type(kinds):
        families[columns] = 2 if type_ == "uint64" else types.family(type_) == "float"
    return families


def for_core(block: Block | Pages, *, by_row: bool = False) -> tuple[Any, ...]:
    """A sparse block's rows are passed on only if they are needed, for weights or groups."""
    family = "unsigned" if block.type == "uint64" else "whole"
    if isinstance(block, Pages):
        family = _PAGE_FAMILIES.get(types.family(block.type), family)
        return block.spans, types.is_narrow(block.type), family, block.columns, block.kept
    values = np.ascontiguousarray(to_host(block.values))
    family = "float" if values.dtype.kind == "f" else family
    rows = None
    if by_row and block.rows is not None:
        rows = to_host(block.rows).astype(np.int64, copy=False)
    narrow, nulls = values.itemsize == 4, to_host(block.nulls)
    return values.view(np.uint8), narrow, family, block.offsets, nulls, rows


_PAGE_FAMILIES = {"float": "float", "timestamp": "ticks", "duration": "ticks"}
