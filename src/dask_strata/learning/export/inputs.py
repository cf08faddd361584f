"""`Encoder.encode` as ONNX nodes. Codes are worked out in doubles, and are the same as ours."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.columns.ragged import Floats, offsets_of
from dask_strata.errors import InvalidValueError
from dask_strata.learning.data.encoding import FIRST_CATEGORY, MISSING, POOLED, Encoder
from dask_strata.learning.data.features import CATEGORICAL, VECTOR
from dask_strata.learning.data.rows import MISSING_RANK, TOP_RANK, TOP_VECTOR_CODE
from dask_strata.learning.data.vectors import VectorScale
from dask_strata.learning.export.graph import Graph, Value
from dask_strata.sketches.transforms.scale import RankScale

SPARSE_INPUT = "sparse"
#: ONNX has no missing text. The last three are what ONNX Runtime makes of Python's missing values.
_MISSING_TEXTS = ("", "None", "nan", "<NA>")
_SECONDS = {
    "timestamp": "Seconds since 1970-01-01 UTC",
    "date": "Seconds since 1970-01-01",
    "duration": "Seconds",
    "time": "Seconds since midnight",
}


@dataclass(frozen=True)
class Encoded:
    """`Rows` in a graph. Each is None if there is no such feature."""

    #: float32, rows x numeric columns.
    ranks: Value | None
    #: int64, rows x categorical columns.
    categories: Value | None
    #: For each vector, float32, rows x its codes.
    vectors: list[Value]
    #: The sparse features that any of the rows has, and float32, rows x those.
    entries: tuple[Value, Value] | None


def encoded(graph: Graph, encoder: Encoder) -> Encoded:
    features, units = encoder.features, encoder.sparse_units
    ranks = _ranks(graph, encoder.scale) if len(encoder.scale.names) else None
    categorical = zip(features.of_kind(CATEGORICAL), encoder.categories, strict=True)
    codes = [_category(graph, *each) for each in categorical]
    vectors = zip(features.of_kind(VECTOR), encoder.vector_scales, strict=True)
    return Encoded(
        ranks,
        graph.columns(codes) if codes else None,
        [_vector(graph, *each) for each in vectors],
        _entries(graph, units) if len(units) else None,
    )


def _ranks(graph: Graph, scale: RankScale) -> Value:
    meanings = [
        f"{_SECONDS.get(types.family(t), 'A number')}. NaN is missing." for t in scale.types
    ]
    values = graph.columns(
        graph.input(str(name), float, meaning)
        for name, meaning in zip(scale.names, meanings, strict=True)
    )
    tables = [_pieces(scale, i) for i in range(len(scale.names))]
    offsets = offsets_of([table.shape[1] for table in tables])
    knots, widths, levels, rises, ends, end_levels = np.concatenate(tables, axis=1)

    # A binary search, in all columns at once, for the last knot below the value, or else the first.
    knots, place, last = map(graph.constant, (knots, offsets[:-1], offsets[1:] - 1))
    for bit in reversed(range(int(np.diff(offsets).max() - 1).bit_length())):
        probe = graph.Min(graph.Add(place, 1 << bit), last)
        place = graph.Where(graph.Less(graph.Gather(knots, probe), values), probe, place)

    width = graph.Gather(widths, place)
    beyond = graph.Min(graph.Max(graph.Sub(values, graph.Gather(knots, place)), 0.0), width)
    rise = graph.Mul(graph.Div(beyond, width), graph.Gather(rises, place))
    level = graph.Where(
        graph.Less(values, graph.Gather(ends, place)),
        graph.Add(graph.Gather(levels, place), rise),
        graph.Gather(end_levels, place),
    )
    ranks = graph.cast(graph.Round(graph.Mul(level, float(TOP_RANK))), np.float32)
    missing = graph.Or(graph.IsNaN(values), scale.n_knots == 0)
    return graph.Where(missing, np.float32(MISSING_RANK), ranks)


def _pieces(scale: RankScale, column: int) -> Floats:
    """For each knot: its value, width, level and rise, and the value and level at which it ends."""
    keys, levels, _ = scale.segments[column]
    knots = _as_doubles(types.raw_of(keys, scale.types[column]), scale.types[column])
    if not len(knots):
        knots, levels = np.zeros(1), np.zeros(1)
    if (knots[1:] == knots[:-1]).any():
        raise InvalidValueError(
            f"The feature {scale.names[column]!r} cannot be exported, since doubles cannot tell "
            "its values apart. Subtract an offset from it, or make it text, and fit again."
        )
    with np.errstate(over="ignore"):
        ends = np.append(knots[1:], np.nextafter(knots[-1], np.inf))
        widths = np.append(np.diff(knots), np.inf)
    end_levels, finite = np.append(levels[1:], 1), np.isfinite(widths)
    rises = np.where(finite, end_levels - levels, 0)
    return np.stack([knots, np.where(finite, widths, 1), levels, rises, ends, end_levels])


def _as_doubles(raw: Any, type_: str) -> Floats:
    if types.family(type_) not in _SECONDS:
        return np.asarray(types.convert(raw, type_, "float64"), float)
    step = types.step(type_)
    return np.asarray(raw / (10**9 // step) if step < 10**9 else raw * (step / 10**9))


def _category(graph: Graph, name: Hashable, categories: pd.Index) -> Value:
    codes = list(range(FIRST_CATEGORY, FIRST_CATEGORY + len(categories)))
    settings = {"domain": "ai.onnx.ml", "default_int64": POOLED}
    if _are_doubles(categories):
        values = graph.input(str(name), float, "A category. NaN is missing.")
        keys = graph.tensor([*map(float, categories), np.nan])
        return graph.LabelEncoder(
            values, keys_tensor=keys, values_int64s=[*codes, MISSING], **settings
        )
    known = dict(zip(as_texts(categories, f"The feature {name!r}"), codes, strict=True))
    missing = [text for text in _MISSING_TEXTS if text not in known]
    known |= dict.fromkeys(missing, MISSING)
    values = graph.input(str(name), object, f"A category. Each of {missing} is missing.")
    return graph.LabelEncoder(
        values, keys_strings=list(known), values_int64s=list(known.values()), **settings
    )


def _are_doubles(categories: pd.Index) -> bool:
    """Past 2^53, an unseen integer could pass for a category."""
    if categories.dtype.kind in "bf":
        return True
    is_number = categories.inferred_type in (
        "integer",
        "floating",
        "mixed-integer-float",
        "boolean",
    )
    return is_number and all(abs(value) < 2**53 for value in categories.tolist())


def as_texts(values: pd.Index, owner: str) -> list[str]:
    texts = [*map(str, values.tolist())]
    if len(set(texts)) < len(texts):
        raise InvalidValueError(
            f"{owner} cannot be exported, since some of its values are the same as text, like 1 "
            "and '1'. Give them one type, and fit again."
        )
    return texts


def _vector(graph: Graph, name: Hashable, scale: VectorScale) -> Value:
    length = len(scale.centres)
    values = graph.input(str(name), float, "A vector. NaN is missing.", length or None)
    if not length:
        values = graph.Slice(values, [0], [0], [1])
    scaled = graph.Mul(graph.Sub(values, scale.centres), scale.gains)
    scaled = graph.Where(graph.IsNaN(scaled), 0.0, scaled)
    clipped = graph.Clip(scaled, -float(TOP_VECTOR_CODE), float(TOP_VECTOR_CODE))
    gaps = graph.ReduceSum(graph.cast(graph.IsNaN(values), float), [1])
    codes = graph.Concat(clipped, graph.Mul(gaps, scale.gap_gain), axis=1)
    return graph.cast(graph.Round(codes), np.float32)


def _entries(graph: Graph, units: Any) -> tuple[Value, Value]:
    meaning = "The sparse features, in the order of the metadata's sparse_features."
    values = graph.cast(graph.input(SPARSE_INPUT, float, meaning, len(units)), np.float32)
    # Few rows have few of the features, and need only their weights.
    counts = graph.ReduceSum(graph.cast(graph.cast(values, bool), np.float32), [0], keepdims=0)
    used = graph.Squeeze(graph.NonZero(counts), [0])
    values, largest = graph.Gather(values, used, axis=1), np.finfo(np.float32).max
    values = graph.Clip(graph.Where(graph.IsNaN(values), np.float32(0), values), -largest, largest)
    ratios = graph.Div(graph.cast(values, float), graph.Gather(units.astype(float), used))
    # ONNX Runtime has arcsinh only for float32, which a ratio may exceed.
    root = graph.Sqrt(graph.Add(graph.Mul(ratios, ratios), 1.0))
    arcsinh = graph.Mul(graph.Sign(ratios), graph.Log(graph.Add(graph.Abs(ratios), root)))
    return used, graph.cast(arcsinh, np.float32)
