"""Numbers less their median, over the range between two of their quantiles."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from dask_strata import storage
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Floats
from dask_strata.columns.types import Types
from dask_strata.device import array_module
from dask_strata.errors import InvalidValueError, listing
from dask_strata.partition import Partition, name_index
from dask_strata.sketches.transforms.coders import float_like, number_blocks
from dask_strata.sketches.transforms.groups import Homes


@dataclass(frozen=True, eq=False)
class Scales:
    names: pd.Index
    #: The centre, the scale, and the lower and upper limit if there are any, each for columns by
    #: their segments. They are NaN where a segment had no values.
    figures: Floats

    @classmethod
    def of(cls, names: pd.Index, quantiles: Floats) -> Self:
        """From the median, the ends of the range, and any limits, laid out as the figures are."""
        if (endless := np.isinf(quantiles[:3]).any(axis=(0, 2))).any():
            raise InvalidValueError(
                f"Column {listing(names[endless])} has so many infinities that its median or its "
                "range is infinite. Replace them, or narrow quantile_range."
            )
        scale = quantiles[2] - quantiles[1]
        # As in scikit-learn, a range that may be rounding alone scales nothing.
        scale[scale < 10 * np.finfo(np.float64).eps] = 1.0
        return cls(names, np.stack([quantiles[0], scale, *quantiles[3:]]))

    @property
    def types(self) -> Types:
        return np.full(len(self.names), "float64", object)

    def pack(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"columns": storage.names_to_json(self.names)}, {"figures": self.figures}

    @classmethod
    def unpack(cls, meta: Mapping[str, Any], arrays: Any) -> Self:
        return cls(name_index(storage.names_from_json(meta["columns"])), arrays["figures"])


@dataclass(frozen=True, eq=False)
class ScaleCoder:
    scales: Scales
    impute: bool = False
    inverse: bool = False

    @property
    def blank(self) -> float:
        return 0.0 if self.impute else np.nan

    def dtype(self, column: int, given: Any) -> Any:
        return float_like(given)

    def __call__(self, partition: Partition, groups: Any) -> Iterator[tuple[Block, Any]]:
        for block in number_blocks(partition, self.scales.names, "numbers"):
            figures = self.scales.figures[:, block.positions]
            if block.rows is not None:
                self._check_sparse(block, figures)
            figures = figures.reshape(len(figures), -1)
            homes = Homes(partition, block, groups, ~np.isnan(figures[0]))
            xp, found = array_module(block.values), block.shaped(block.values)
            center, scale = map(homes.each, figures[:2])
            if self.inverse:
                yield block, found * scale + center
                continue
            for limit, nearer in zip(figures[2:], (xp.maximum, xp.minimum), strict=False):
                found = nearer(found, homes.each(limit))
            found = (found - center) / scale
            yield block, xp.where(xp.isnan(found), 0.0, found) if self.impute else found

    def _check_sparse(self, block: Block, figures: Floats) -> None:
        """Unstored zeros have to stay zeros."""
        moved = np.abs(figures[0]) > 0
        if len(figures) > 2:
            moved |= (figures[2] > 0) | (figures[3] < 0)
        for column in block.positions[moved.any(axis=1) & (np.diff(block.offsets) < block.n_rows)]:
            raise InvalidValueError(
                f"Column {self.scales.names[column]!r} is sparse, and its zeros would not stay "
                "zeros, since they are not its median or lie outside clip. Make the data dense."
            )
