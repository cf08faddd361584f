"""One row of plain numbers, categories and vectors, encoded without pandas' cost for each column.

It gives what `Encoder.encode` gives. For any other row it gives None, and leaves that row, with its
errors and warnings, to the encoder.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.errors import RowError
from dask_strata.learning.data.encoding import FIRST_CATEGORY, MISSING, POOLED, Encoder
from dask_strata.learning.data.features import CATEGORICAL, NUMERIC, VECTOR
from dask_strata.learning.data.rows import MISSING_RANK, TOP_RANK, Rows
from dask_strata.learning.data.vectors import VectorScale, as_floats

#: Up to here, float64 holds every integer.
_EXACT = 2**53
_CLASSES = {"string": str, "integer": int}


class RowEncoder:
    def __init__(self, encoder: Encoder) -> None:
        features, scale = encoder.features, encoder.scale
        self._names, self._width = features.names, features.width
        self._numeric = np.flatnonzero(features.kinds == NUMERIC)
        self._categorical = np.flatnonzero(features.kinds == CATEGORICAL)
        self._vectors = np.flatnonzero(features.kinds == VECTOR)
        self._scales, self._keys = encoder.vector_scales, dict.fromkeys(features.names).keys()
        self._curves = [
            (np.asarray(types.raw_of(keys, type_), float), levels * TOP_RANK)
            for type_, (keys, levels, _) in zip(scale.types, scale.segments, strict=True)
        ]
        self._codes = [
            (_CLASSES.get(own.inferred_type), {v: i for i, v in enumerate(own, FIRST_CATEGORY)})
            for own in encoder.categories
        ]
        self._is_plain = (
            len(self._numeric) + len(self._categorical) + len(self._vectors) == len(self._names)
            and all(types.is_number(type_) and type_ != "uint64" for type_ in scale.types)
            and all(np.abs(knots).max(initial=0) < _EXACT for knots, _ in self._curves)
        )

    def encode(self, data: Any) -> Rows | None:
        """`data` is a dict, or a pandas frame or a NumPy array of one row."""
        if not self._is_plain or (values := self._features(data)) is None:
            return None
        ranks = list(map(_rank, values[self._numeric].tolist(), self._curves))
        codes = list(map(_code, values[self._categorical].tolist(), self._codes))
        parts = list(map(_vector, values[self._vectors].tolist(), self._scales))
        if None in ranks or None in codes or any(part is None for part in parts):
            return None
        joined = np.hstack(parts) if parts else None
        return Rows(np.array([ranks], np.uint16), np.array([codes], np.int32), vectors=joined)

    def _features(self, data: Any) -> Any:
        if isinstance(data, dict):
            # With keys both absent and unknown, some may be misspelt.
            is_clear = data and (data.keys() <= self._keys or self._keys <= data.keys())
            return np.fromiter(map(data.get, self._keys), object) if is_clear else None
        if not isinstance(data, pd.DataFrame):
            is_whole = data.shape[1] == self._width == len(self._names)
            return data[0] if is_whole and data.dtype.kind in "biuf" else None
        if data.columns.equals(self._names):
            return data.to_numpy(object)[0]
        if not data.columns.is_unique or data.columns.nlevels > 1:
            return None
        found = data.columns.get_indexer(self._names)
        return None if (found < 0).any() else data.to_numpy(object)[0, found]


def _is_missing(value: Any) -> bool:
    return value is None or value is pd.NA or (type(value) is float and math.isnan(value))


def _rank(value: Any, curve: tuple[Any, Any]) -> int | None:
    if _is_missing(value):
        return MISSING_RANK
    if type(value) not in (float, int, bool) or abs(value) >= _EXACT or not len(curve[0]):
        return None
    rank = float(np.interp(value, *curve, left=0, right=TOP_RANK))
    return round(rank) if math.isfinite(rank) else None


def _vector(value: Any, scale: VectorScale) -> Any:
    length = len(scale.centres)
    try:
        values = np.full(length, np.nan) if _is_missing(value) else as_floats(value, "", 0)
    except RowError:
        return None
    return scale.codes(values[None]) if len(values) == length else None


def _code(value: Any, known: tuple[type | None, dict[Any, int]]) -> int | None:
    if _is_missing(value):
        return MISSING
    return known[1].get(value, POOLED) if type(value) is known[0] else None
