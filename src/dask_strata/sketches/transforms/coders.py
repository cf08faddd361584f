"""What the estimators do to each value: bin it or rank it. `decoders.py` undoes that."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy import special

from dask_strata.columns import types
from dask_strata.columns.blocks import Block, blocks_of
from dask_strata.device import array_module, on_gpu
from dask_strata.errors import InvalidTypeError, InvalidValueError
from dask_strata.extras import require
from dask_strata.partition import Partition
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.transforms.bins import Bins, count_below
from dask_strata.sketches.transforms.scale import RankScale

#: Levels are kept this far from 0 and 1 on their way to a normal score, as in scikit-learn.
TAIL = 1e-7


class Coder(Protocol):
    """Columns are numbered as they were fitted, and a partition's positions are those numbers."""

    @property
    def blank(self) -> Any:
        """The result for a missing value."""

    def dtype(self, column: int, given: Any) -> Any:
        """The dtype of a column's results, if it comes in the dtype `given`."""

    def __call__(self, partition: Partition, groups: Any) -> Iterator[tuple[Block, Any]]:
        """Each block and its results: a row for each dense column, or flat if it is sparse.

        `groups` are what `Groups.of_rows` gave.
        """


@dataclass(frozen=True, eq=False)
class BinCoder:
    bins: Bins
    sparse: bool

    @property
    def blank(self) -> int:
        return self.bins.n_bins

    def dtype(self, column: int, given: Any) -> Any:
        return self.bins.dtype(signed=self.sparse)

    def __call__(self, partition: Partition, groups: Any) -> Iterator[tuple[Block, Any]]:
        return self.bins.codes(partition, groups, from_zero=self.sparse)


@dataclass(frozen=True, eq=False)
class LevelCoder:
    scale: RankScale
    normal: bool
    blank: float = np.nan

    def dtype(self, column: int, given: Any) -> Any:
        return float_like(given)

    def __call__(self, partition: Partition, groups: Any) -> Iterator[tuple[Block, Any]]:
        for block, levels in self.scale.levels(partition, groups):
            if block.rows is not None:
                _check_sparse(self.scale, block, self.normal)
            if self.normal:
                levels = special_for(levels).ndtri(levels.clip(TAIL, 1 - TAIL))
            yield block, levels


def number_blocks(partition: Partition, names: pd.Index, wanted: str) -> Iterator[Block]:
    """The fitted columns as float64 on the partition's device, with NaN for what is missing."""
    put = kernels_for(partition.device).put
    for block in blocks_of(partition, np.ones(len(names), bool)):
        if not is_numeric(block.type):
            raise InvalidTypeError(f"Column {names[block.positions[0]]!r} must hold {wanted}.")
        values = put(block.converted("float64").values).astype(np.float64, copy=False)
        if block.nulls is not None:
            values = array_module(values).where(put(block.nulls), np.nan, values)
        yield replace(block, type="float64", values=values, nulls=None)


def is_numeric(type_: str) -> bool:
    """Whether floats can stand for its values, if it has any."""
    return types.widen(type_, "float64") == "float64"


def float_like(given: Any) -> np.dtype[Any]:
    return np.dtype(np.float32 if types.of_dtype(given) == "float32" else np.float64)


def special_for(array: Any) -> Any:
    return require("cupyx.scipy.special") if on_gpu(array) else special


def _check_sparse(scale: RankScale, block: Block, normal: bool) -> None:
    """Unstored zeros stay zeros, which keeps the order only if nothing lies under them."""
    for column in block.positions[np.diff(block.offsets) < block.n_rows] if normal else ():
        raise InvalidValueError(
            f"Column {scale.names[column]!r} is sparse, and a normal score of 0 would rank its "
            "zeros in the middle. Use output_distribution='uniform', or make the data dense."
        )
    zeros = np.repeat([*map(types.zero_key, scale.types[block.positions])], scale.height)
    for segment in np.flatnonzero(
        count_below(scale.of_columns(scale.segments, block.positions), zeros)
    ):
        name = scale.names[block.positions[segment // scale.height]]
        raise InvalidValueError(
            f"Column {name!r} is sparse and has negative values, so its ranks would be dense. Use "
            "QuantileBinner, whose codes stay sparse."
        )
