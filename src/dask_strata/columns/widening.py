"""One type for a column that files store in several, and exact conversion to it.

The type is that of `types.widen`, in any order of the files. No conversion changes a value:
one that would is an error that names both files.
"""

from collections.abc import Hashable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_strata.columns import levels, types
from dask_strata.columns.blocks import arrow_block, first_rounded, nearest_floats
from dask_strata.columns.levels import Levels
from dask_strata.errors import InvalidTypeError

TEXT = pa.large_string()


class ColumnType(NamedTuple):
    """What a header says of one column."""

    type: pa.DataType
    #: Whether it may hold nulls, and whether it may hold negative integers.
    nulls: bool = True
    negative: bool = True
    #: A column without any value has no say in the type.
    empty: bool = False
    #: How a CSV file spells its values, and its separator.
    spelling: str = ""
    dialect: str = ""
    #: The order of its categories, if they are ordered.
    levels: Levels | None = None
    #: Whether its name is also that of a struct's field in the same file.
    is_repeated: bool = False


def plain_type(stored: pa.DataType) -> pa.DataType:
    """`stored` without what is only a matter of storage."""
    if pa.types.is_dictionary(stored):
        return plain_type(stored.value_type)
    if stored in (pa.string(), pa.string_view()):
        return TEXT
    if stored in (pa.binary(), pa.binary_view()):
        return pa.large_binary()
    if pa.types.is_decimal(stored) and stored.precision <= 38:
        return pa.decimal128(stored.precision, stored.scale)
    return pa.float32() if stored == pa.float16() else without_views(stored)


def without_views(kind: pa.DataType) -> pa.DataType:
    """Polars keeps text as views, also in lists and structs. Few of Arrow's kernels take those."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(without_views(field.type))

    if kind in (pa.string_view(), pa.binary_view()):
        return plain_type(kind)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct(map(inner, kind))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(inner(kind.value_field), kind.list_size)
    return pa.list_(inner(kind.value_field)) if pa.types.is_list(kind) else kind


def unite(name: Hashable, seen: Mapping[ColumnType, str]) -> pa.DataType:
    """The type for a column, from each type seen and a file that has it."""
    voices = {kind: file for kind, file in seen.items() if not kind.empty}
    if not voices:
        return min((k.type for k in seen if k.type != pa.null()), key=str, default=pa.float64())
    signed = any(k.negative and pa.types.is_signed_integer(k.type) for k in voices)
    # Floats and decimals go first, since no integer type may hold all the integers.
    order = sorted(voices, key=lambda k: (pa.types.is_integer(k.type), str(k.type)))
    united, first = order[0].type, order[0]
    for kind in order[1:]:
        wider = _wider(united, kind.type, signed)
        if wider is None:
            advice = "Set dtype or na_values" if kind.spelling else "Mend a file"
            raise InvalidTypeError(
                f"Column {name!r} is {describe(first.type)} in {voices[first]} but "
                f"{describe(kind.type)} in {voices[kind]}. {advice}, or leave the column out with "
                "open_dataset(columns=...)."
            )
        united = wider
    return united


def levels_of(seen: Mapping[Any, Iterable[ColumnType]]) -> dict[Hashable, Levels]:
    """The order of each column that has one, from the types seen of it."""
    found = {n: levels.united(k.levels for k in kinds if not k.empty) for n, kinds in seen.items()}
    return {name: order for name, order in found.items() if order is not None}


def describe(kind: pa.DataType) -> str:
    return "text" if kind == TEXT else str(kind)


def _wider(a: pa.DataType, b: pa.DataType, signed: bool) -> pa.DataType | None:
    """`types.widen`, with what only Arrow's types tell: decimals' digits and unordered types."""
    if a == b:
        return a
    whole = pa.decimal128(20, 0)
    exact = [whole if pa.types.is_integer(kind) or kind == pa.bool_() else kind for kind in (a, b)]
    if all(map(pa.types.is_decimal, exact)) and any(map(pa.types.is_decimal, (a, b))):
        scale = max(kind.scale for kind in exact)
        precision = min(max(kind.precision - kind.scale for kind in exact) + scale, 76)
        return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    if (wide := types.widen(types.of_arrow(a), types.of_arrow(b))) is None:
        return None
    family, unit, zone = types.parts(wide)
    if types.is_number(wide):
        is_unsigned = pa.uint64() in (a, b) and not signed
        return pa.from_numpy_dtype(types.second_choice(wide) if is_unsigned else wide)
    if family == "timestamp":
        return pa.timestamp(unit, zone or None)
    try:
        both = [pa.schema([("column", kind)]) for kind in (a, b)]
        return pa.unify_schemas(both, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def pandas_dtype(kind: pa.DataType, *, nulls: bool) -> Any:
    """The dtype in which a column comes. Integers with nulls stay integers."""
    if kind == TEXT:
        return pd.StringDtype("pyarrow")
    if pa.types.is_integer(kind) or kind == pa.bool_():
        plain = np.dtype(kind.to_pandas_dtype())
        return pd.array(np.empty(0, plain)).dtype if nulls else plain
    if pa.types.is_timestamp(kind):
        return pd.DatetimeTZDtype(kind.unit, kind.tz) if kind.tz else np.dtype(f"M8[{kind.unit}]")
    if pa.types.is_duration(kind):
        return np.dtype(f"m8[{kind.unit}]")
    return np.dtype(kind.to_pandas_dtype()) if pa.types.is_floating(kind) else pd.ArrowDtype(kind)


@cache
def arrow_type(dtype: Any) -> pa.DataType:
    """The inverse of `pandas_dtype`."""
    if isinstance(dtype, pd.ArrowDtype):
        return dtype.pyarrow_dtype
    if isinstance(dtype, pd.StringDtype):
        return TEXT
    if isinstance(dtype, pd.DatetimeTZDtype):
        return pa.timestamp(dtype.unit, dtype.tz)
    return pa.from_numpy_dtype(getattr(dtype, "numpy_dtype", dtype))


def widened(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """`values` as `kind`. Raises `ArrowInvalid` if one of them would change."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.chunked_array([pa.nulls(len(values), kind)])
    if pa.types.is_dictionary(values.type) and not pa.types.is_dictionary(kind):
        values = values.cast(values.type.value_type)
    if values.type == pa.bool_():
        values = values.cast(pa.uint8())
    if pa.types.is_floating(kind) and getattr(values.type, "precision", 0) > 18:
        if (rounded := first_rounded(values)) is not None:
            raise pa.ArrowInvalid(f"{rounded} would be rounded")
        values = nearest_floats(values)
    elif pa.types.is_floating(kind) and not pa.types.is_floating(values.type):
        # Arrow's own cast refuses every integer past 2^53, and rounds decimals without a word.
        block = arrow_block([values], np.zeros(1, np.int64))
        changed = values.filter(types.changed_by(block.values, block.type, "float64")).drop_null()
        if len(changed):
            raise pa.ArrowInvalid(f"{changed[0]} would be rounded")
        floats = block.converted("float64").values
        values = pa.chunked_array([pa.array(floats, mask=block.nulls, from_pandas=True)])
    return values.cast(kind)
