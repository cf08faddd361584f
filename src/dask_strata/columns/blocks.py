"""A partition's ordered columns as blocks, the one layout that the kernels read.

A block holds columns of one type, one after another, as float32, float64, int32 or int64.
"""

import datetime as dt
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_strata import device
from dask_strata.columns import types
from dask_strata.columns.ragged import Flags, Ints
from dask_strata.device import array_module, on_gpu
from dask_strata.errors import InvalidValueError
from dask_strata.partition import Pages, Partition, is_sparse, to_arrow

logger = logging.getLogger(__name__)

# A CPU block's scratch arrays should stay in cache. A GPU wants few launches, but sorts short
# columns, which takes more memory than counting them.
_CPU_VALUES, _GPU_VALUES, _GPU_SORTED_VALUES = 2**18, 2**27, 2**24
# With fewer rows than this, copying a frame's columns together beats taking them one by one.
_SHORT_ROWS = 2**13
# Row-major columns are turned in groups that fill cache lines, a tile of rows at a time.
_TURN_COLUMNS, _TILE_VALUES = 16, 2**14
_OBJECT_KINDS = (
    ("moment", (dt.datetime, np.datetime64)),
    ("date", (dt.date,)),
    ("time", (dt.time,)),
    ("duration", (dt.timedelta, np.timedelta64)),
    ("number", (int, float, Decimal, np.integer, np.floating, np.bool_)),
)


@dataclass(frozen=True, eq=False)
class Block:
    #: The columns' positions in the schema.
    positions: Ints
    type: str
    #: Raw values, on the host or on the GPU. NaN is missing.
    values: Any
    offsets: Ints
    n_rows: int
    #: Which values are null, or None. What `values` holds in their place means nothing.
    nulls: Any = None
    #: The row of each value of a sparse block. In other rows, the column is zero.
    rows: Any = None

    def converted(self, type_: str) -> "Block":
        return replace(self, type=type_, values=types.convert(self.values, self.type, type_))

    def widened_type(self, other: str) -> str | None:
        """The type in which to compare these values with those of the type `other`."""
        if other == "uint64" and types.family(self.type) == "int":
            present = self.values if self.nulls is None else self.values[~self.nulls]
            if not (present < 0).any():
                return other
        return types.widen(other, self.type)

    def column(self, local: int) -> "Block":
        start, stop = self.offsets[local : local + 2]
        values, nulls, rows = (
            None if array is None else array[start:stop]
            for array in (self.values, self.nulls, self.rows)
        )
        offsets = np.array([0, stop - start])
        return Block(self.positions[[local]], self.type, values, offsets, self.n_rows, nulls, rows)

    def broadcast(self, per_column: Any, xp: Any) -> Any:
        """An array with one item a column, as one of module `xp` that broadcasts to `shaped`."""
        if self.rows is None:
            return xp.asarray(per_column)[:, None]
        return xp.asarray(np.repeat(per_column, np.diff(self.offsets)))

    def shaped(self, per_value: Any) -> Any:
        """Columns by rows for a dense block. A sparse one's values stay flat."""
        if self.rows is None:
            return per_value.reshape(len(self.positions), self.n_rows)
        return per_value


def blocks_of(partition: Partition, wanted: Flags) -> Iterator[Block]:
    """The columns whose positions are `wanted`. Positions beyond its end are not."""
    size = _CPU_VALUES
    if partition.device == "cuda":
        size = _GPU_SORTED_VALUES if is_sparse(partition.matrix) else 64 * partition.n_rows
        size = min(max(size, _GPU_SORTED_VALUES), _GPU_VALUES)
    local = _chosen(partition.frame_positions, wanted)
    if len(local):
        yield from _table_blocks(partition, local, size)
    local = _chosen(partition.matrix_positions, wanted)
    if len(local):
        matrix = partition.matrix
        matrix = matrix if len(local) == matrix.shape[1] else matrix[:, local]
        split = _sparse_blocks if is_sparse(matrix) else _dense_blocks
        yield from split(matrix, partition.matrix_positions[local], size)


def unordered_blocks(partition: Partition, wanted: Flags) -> Iterator[Block | Pages]:
    """`blocks_of`, and the columns that a pass has left on their pages."""
    yield from partition.pages
    yield from blocks_of(partition, wanted)


def block_at(partition: Partition, position: int) -> Block:
    """One column as a dense block. If the partition lacks it, it is all null and of type NULL."""
    if partition.is_arrow and position in partition.frame_positions:
        [name] = partition.table.columns[partition.frame_positions == position]
        return arrow_block([partition.arrow(position)], np.array([position]), name)
    if (series := partition.column(position)) is None:
        return arrow_block([pa.nulls(partition.n_rows)], np.array([position]))
    return column_block(series, position)


def arrow_block(columns: Sequence[Any], positions: Ints, name: Hashable = None) -> Block:
    """Arrow columns of one type as one block, which is a view if there is just one chunk."""
    chunks = [chunk for column in columns for chunk in getattr(column, "chunks", [column])]
    type_, values, nulls = _from_arrow(pa.chunked_array(chunks, columns[0].type), name)
    n_rows = len(columns[0])
    return Block(positions, type_, values, np.arange(len(columns) + 1) * n_rows, n_rows, nulls)


def _chosen(positions: Ints, wanted: Flags) -> Ints:
    if not len(positions):
        return positions
    inside = np.flatnonzero(positions < len(wanted))
    return inside[wanted[positions[inside]]]


def _table_blocks(partition: Partition, local: Ints, size: int) -> Iterator[Block]:
    table, positions, n_rows = partition.table, partition.frame_positions, partition.n_rows
    width = max(1, size // max(n_rows, 1))
    for_gpu = partition.device == "cuda" or on_gpu(table)
    joined = device.joined_on_gpu if for_gpu else np.concatenate
    is_short = n_rows < _SHORT_ROWS and not on_gpu(table)
    # Going through all the columns once is several times faster than `iloc` for each.
    all_series = cache(lambda: [series for _, series in table.items()])
    by_type = defaultdict(list)
    for i, dtype in zip(local.tolist(), np.asarray(table.dtypes)[local], strict=True):
        by_type[dtype].append(i)
    for dtype, alike in by_type.items():
        for group in (alike[first : first + width] for first in range(0, len(alike), width)):
            singles = (
                arrow_block([table.arrays[i]], positions[[i]], table.columns[i])
                if partition.is_arrow
                else column_block(all_series()[i], positions[i])
                for i in group
            )
            is_decimal = isinstance(dtype, pd.ArrowDtype) and dtype.type is Decimal
            if len(group) == 1 or is_decimal or not types.is_ordered(dtype):
                yield from singles
            elif partition.is_arrow and (is_short or not for_gpu):
                yield arrow_block([table.arrays[i] for i in group], positions[group])
            elif is_short and isinstance(dtype, np.dtype):
                yield from _dense_blocks(table.iloc[:, group].to_numpy(), positions[group], size)
            else:
                yield _stacked(list(singles), joined)


def _stacked(singles: Sequence[Block], joined: Callable[[list[Any]], Any]) -> Block:
    """Columns of one type as one block."""
    n_rows = singles[0].n_rows
    values, nulls = joined([each.values for each in singles]), None
    if any(each.nulls is not None for each in singles):
        none = array_module(values).zeros(n_rows, bool)
        nulls = joined([none if each.nulls is None else each.nulls for each in singles])
    positions = np.concatenate([each.positions for each in singles])
    offsets = np.arange(len(singles) + 1) * n_rows
    return Block(positions, singles[0].type, values, offsets, n_rows, nulls)


def column_block(series: Any, position: Any = 0) -> Block:
    """One pandas or cuDF series."""
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if types.of_dtype(series.dtype) == types.OTHER:
        type_, values, nulls = _unordered(len(series))
    elif on_gpu(series):
        type_, values, nulls = _from_cudf(series)
    elif series.dtype == object:
        type_, values, nulls = _from_objects(series)
    elif isinstance(series.dtype, np.dtype):
        type_, values, nulls = from_array(series.to_numpy())
    else:
        type_, values, nulls = _from_arrow(pa.array(series), series.name)
    n_rows = len(series)
    return Block(np.array([position]), type_, values, np.array([0, n_rows]), n_rows, nulls)


def _dense_blocks(matrix: Any, positions: Ints, size: int) -> Iterator[Block]:
    n_rows = matrix.shape[0]
    width = max(1, size // max(n_rows, 1))
    group = width if on_gpu(matrix) else width * -(-_TURN_COLUMNS // width)
    for first in range(0, len(positions), group):
        columns = _by_column(matrix[:, first : first + group])
        for start in range(0, len(columns), width):
            type_, values, nulls = from_array(columns[start : start + width].ravel())
            own = positions[first + start : first + start + width]
            yield Block(own, type_, values, np.arange(len(own) + 1) * n_rows, n_rows, nulls)


def _by_column(matrix: Any) -> Any:
    """The transpose of `matrix`, with the values of each column side by side."""
    if on_gpu(matrix) or matrix.strides[0] == matrix.itemsize:
        return matrix.T
    turned = np.empty(matrix.shape[::-1], matrix.dtype)
    tile = max(_TURN_COLUMNS, _TILE_VALUES // matrix.shape[1])
    for start in range(0, len(matrix), tile):
        turned[:, start : start + tile] = matrix[start : start + tile].T
    return turned


def _sparse_blocks(matrix: Any, positions: Ints, size: int) -> Iterator[Block]:
    columns = matrix.tocsc()
    offsets = np.asarray(columns.indptr.tolist(), np.int64)
    start = 0
    while start < len(positions):
        stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + size, "right")) - 1)
        entries = slice(offsets[start], offsets[stop])
        type_, values, _ = from_array(columns.data[entries])
        own = offsets[start : stop + 1] - offsets[start]
        rows = columns.indices[entries]
        yield Block(positions[start:stop], type_, values, own, matrix.shape[0], rows=rows)
        start = stop


def _unordered(n_rows: int, type_: str = types.OTHER) -> tuple[str, Any, Any]:
    return type_, np.zeros(n_rows, np.int32), np.ones(n_rows, bool)


def from_array(values: Any) -> tuple[str, Any, Any]:
    """The type, raw values and nulls of a NumPy or CuPy array."""
    if values.dtype == object:
        return _from_objects(pd.Series(values, dtype=object))
    xp, type_ = array_module(values), types.of_dtype(values.dtype)
    kind, size = values.dtype.kind, values.dtype.itemsize
    if type_ == types.OTHER:
        return _unordered(len(values))
    if kind in "Mm":
        ticks = np.ascontiguousarray(values, f"{kind}8[{types.parts(type_)[1]}]").view(np.int64)
        return type_, ticks, ticks == types.LOWEST
    if type_ == "uint64":
        return type_, values.astype(xp.int64) ^ types.LOWEST, None
    narrow = size <= 4 and type_ != "uint32"
    raw = f"{'float' if kind == 'f' else 'int'}{32 if narrow else 64}"
    return type_, xp.ascontiguousarray(values, raw), None


def _from_objects(series: pd.Series) -> tuple[str, Any, Any]:
    """Python objects are ordered if they are all of one kind that a typed column can hold."""
    if pd.api.types.infer_dtype(series) == "string":
        return _unordered(len(series))
    kinds = {_kind_of_object(each) for each in set(map(type, series.dropna()))}
    try:
        if kinds <= {"number"} or kinds in ({"date"}, {"time"}):
            return _from_arrow(to_arrow(series), series.name)
        if kinds <= {"date", "moment"} or kinds == {"duration"}:
            # Arrow would drop nanoseconds, and the time of a datetime that stands among dates.
            convert = pd.to_timedelta if "duration" in kinds else pd.to_datetime
            return _from_arrow(pa.array(convert(series)))
    except InvalidValueError:
        raise
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        logger.info("The objects of column %r have no one ordered type: %s", series.name, error)
    return _unordered(len(series))


def _kind_of_object(class_: type) -> str:
    return next((kind for kind, bases in _OBJECT_KINDS if issubclass(class_, bases)), types.OTHER)


def _from_arrow(array: Any, name: Hashable = None) -> tuple[str, Any, Any]:
    type_ = types.of_arrow(array.type)
    if type_ in (types.NULL, types.OTHER):
        return _unordered(len(array), type_)
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    family = types.family(type_)
    nulls = ~_bits(array, 0) if array.null_count else None
    if family == "bool":
        return type_, _bits(array, 1).astype(np.int32), nulls
    if pa.types.is_decimal(array.type):
        return type_, _from_decimals(array, family == "float", name), nulls
    if family in ("date", "time"):
        array = array.cast(pa.date32() if family == "date" else pa.time64("ns"))
    dtype = type_ if types.is_number(type_) else f"int{array.type.bit_width}"
    values = from_array(_view(array, dtype))[1]
    # Some writers store NaT as its number.
    if family in ("timestamp", "duration") and values.min(initial=0) == types.LOWEST:
        nulls = (values == types.LOWEST) | (False if nulls is None else nulls)
    return type_, values, nulls


def nearest_floats(decimals: Any) -> Any:
    """Parsing gives a decimal's nearest float64, which Arrow's direct cast does not promise."""
    return decimals.cast(pa.large_string()).cast(pa.float64())


def first_rounded(decimals: Any) -> Decimal | None:
    """One of them that its nearest float64 neither equals nor prints as, if there is one."""
    printed = nearest_floats(decimals).cast(pa.large_string())
    with suppress(pa.ArrowInvalid):  # A float may have more digits than the type.
        decimals = decimals.filter(pc.not_equal(printed.cast(decimals.type), decimals))
    values = (each.as_py() for each in decimals.unique().drop_null())
    return next((v for v in values if v not in (Decimal(float(v)), Decimal(repr(float(v))))), None)


def _from_decimals(array: pa.Array, as_floats: bool, name: Hashable) -> Any:
    """Digits after the point may be rounded, and those before it never."""
    kind = array.type
    if as_floats:
        values = _view(nearest_floats(array), "float64")
        lost = first_rounded(array.filter(np.abs(values) >= 2.0**53))
    else:
        wide = array if kind.bit_width > 64 else array.cast(pa.decimal128(18, kind.scale))
        words = _view(wide, f"{wide.type.bit_width // 64}i8")
        values = words[:, 0].copy()
        beyond = array.filter((words[:, 1:] != (values >> 63)[:, None]).any(axis=1)).drop_null()
        lost = beyond[0] if len(beyond) else None
    if lost is not None:
        raise InvalidValueError(
            f"Column {name!r} is {kind}, and its value {lost} would have to be rounded to fit 64 "
            "bits. Convert the column to floats, or leave it out."
        )
    return values


def _view(array: pa.Array, dtype: str) -> Any:
    """An array's values in place. Arrow's `to_numpy` would turn integers with nulls into floats."""
    stop = array.offset + len(array)
    return np.frombuffer(array.buffers()[1] or b"", dtype, stop)[array.offset :]


def _bits(array: pa.Array, buffer: int) -> Any:
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8)
    bits = np.unpackbits(packed, count=array.offset + len(array), bitorder="little")
    return bits[array.offset :].view(bool)


def _from_cudf(series: Any) -> tuple[str, Any, Any]:
    type_ = types.of_dtype(series.dtype)
    family, _, zone = types.parts(type_)
    if family in ("timestamp", "duration"):
        numbers = (series.dt.tz_convert(None) if zone else series).astype("int64")
    elif series.dtype.kind in "biuf":
        numbers = series
    else:
        return _from_arrow(series.to_arrow(), series.name)
    if not series.null_count:
        return type_, from_array(numbers.values)[1], None
    if family == "float":
        # `values` gives NaN for nulls, but only under NumPy's dtypes. `fillna` would fill NaN too.
        plain = numbers if isinstance(numbers.dtype, np.dtype) else numbers.astype(type_)
        return type_, from_array(plain.values)[1], None
    filled = numbers.fillna(False if family == "bool" else 0)
    return type_, from_array(filled.values)[1], series.isna().values
