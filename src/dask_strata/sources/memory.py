"""Frames, arrays and sparse matrices that are already in memory.

They are cut into views by their shape alone, so results do not depend on the machine.
"""

import uuid
from dataclasses import dataclass
from operator import length_hint
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.device import Device, on_gpu
from dask_strata.errors import InvalidTypeError, InvalidValueError
from dask_strata.partition import Partition, Schema, Selection, framed, is_sparse
from dask_strata.sources.base import Piece, Source
from dask_strata.sources.scaling import scaled, scaled_dtype

_CPU_VALUES = 2**22
_CPU_MIN_ROWS = 2**18
_CPU_MAX_VALUES = 2**25
_GPU_VALUES = 2**28
_FEW_ROWS = 1024


@dataclass(frozen=True, eq=False)
class MemoryPiece(Piece):
    """A frame or a matrix with every column of its source."""

    data: Any
    row_total: float | None = None

    @property
    def n_rows(self) -> int:
        return int(self.data.shape[0])

    def rows_by_span(self) -> list[tuple[int, int]]:
        return [(0, self.n_rows)]

    def read(self, wanted: Selection, device: Device) -> Partition:
        local = np.flatnonzero(wanted.slots >= 0)
        positions = wanted.slots[local]
        everything = len(local) == len(wanted.slots)
        if hasattr(self.data, "columns"):
            return Partition(self.data if everything else _columns(self.data, local), positions)
        matrix = as_matrix(self.data)
        matrix = matrix if self.row_total is None else scaled(matrix, self.row_total)
        matrix = matrix if everything else matrix[:, local]
        if isinstance(matrix, np.ma.MaskedArray):
            matrix = _filled(matrix, wanted.schema.dtypes[positions[0]] if len(local) else None)
        rows = pd.DataFrame(index=pd.RangeIndex(self.n_rows))
        return Partition(rows, np.empty(0, np.int64), matrix, positions)


def _filled(masked: Any, dtype: np.dtype[Any] | None) -> Any:
    """A plain array of the schema's `dtype`, with NaN or NaT where `masked` has its mask."""
    dtype = masked.dtype if dtype is None else dtype
    values = np.asarray(masked.data).astype(dtype)
    if masked.dtype.kind in "iu" and dtype.kind == "f":
        shown = masked.compressed()
        large = shown[np.abs(shown.astype(dtype)) >= 2**53].tolist()
        if changed := next((value for value in large if float(value) != value), None):
            raise InvalidValueError(
                f"Masked integers are read as floats, which cannot hold {changed}. "
                "Use a DataFrame of Int64 columns."
            )
    if np.ma.is_masked(masked):
        if dtype.kind not in "fMmO":
            raise InvalidTypeError(
                f"A block has masked values, but its array is declared as plain {dtype}, which "
                "cannot be missing. Convert the array with astype(float)."
            )
        values[masked.mask] = "NaT" if dtype.kind in "Mm" else np.nan
    return values


def _columns(frame: Any, local: Any) -> Any:
    """Some columns of a frame. Unlike `iloc`, this copies no values in pandas 2."""
    if on_gpu(frame):
        return frame.iloc[:, local.tolist()]
    return framed([frame.iloc[:, i].array for i in local], frame.columns[local], frame.index)


def as_matrix(data: Any) -> Any:
    """`data` with two axes. If it is sparse, as CSR or CSC with no entry stored twice."""
    if data.ndim == 1:
        data = data.reshape(-1, 1)
    if is_sparse(data):
        data = data if data.format in ("csr", "csc") else data.tocsr()
        if not data.has_canonical_format:
            data = data.copy()
            data.sum_duplicates()
    return data


def schema_of(data: Any, width: int | None = None) -> Schema:
    """The schema of a frame, or of an array whose columns are named from 0."""
    if hasattr(data, "columns"):
        return Schema.of_columns(data.columns, data.dtypes)
    if data.ndim not in (1, 2):
        raise InvalidValueError(f"An array must have one or two axes, not {data.ndim}.")
    if width is None:
        width = data.shape[1] if data.ndim == 2 else 1
    needs_nan = isinstance(data, np.ma.MaskedArray) and data.dtype.kind in "biu"
    dtype = np.float64 if needs_nan else data.dtype
    return Schema.of_matrix(pd.RangeIndex(width), dtype, sparse=is_sparse(data))


def type_name(data: Any) -> str:
    """Such as polars.LazyFrame, since many libraries have a class of one name."""
    package = type(data).__module__.partition(".")[0].lstrip("_")
    return ("" if package == "builtins" else f"{package}.") + type(data).__name__


def scaled_schema(schema: Schema, data: Any) -> Schema:
    """The schema of a matrix under `row_total`."""
    is_plain = len(schema) and schema.in_matrix.all() and not isinstance(data, np.ma.MaskedArray)
    if not is_plain or schema.dtypes[0].kind not in "biuf":
        raise InvalidValueError(
            f"row_total scales a plain matrix of numbers, which this {type_name(data)} is not."
        )
    return Schema.of_matrix(schema.names, scaled_dtype(schema.dtypes[0]), sparse=schema.sparse)


def open_memory(data: Any, row_total: float | None = None) -> Source:
    """A source over a pandas or cuDF frame or series, or a NumPy, CuPy or sparse matrix."""
    if hasattr(type(data), "to_frame"):
        data = data.to_frame()
    if not all(hasattr(data, a) for a in ("shape", "ndim")) or not (
        hasattr(data, "dtype") or hasattr(data, "iloc")
    ):
        advice = " Call its collect()." if hasattr(type(data), "collect") else ""
        raise InvalidTypeError(
            f"Data must be a path, a list of paths, a DataFrame of pandas, Polars, Dask or cuDF, "
            "an array, a sparse matrix, an AnnData, a pyarrow dataset or an object with "
            f"__arrow_c_stream__, not {type_name(data)}.{advice}"
        )
    if isinstance(data, np.ma.MaskedArray) or (
        isinstance(data, np.ndarray) and data.dtype.kind in "OUSV" and data.ndim in (1, 2)
    ):
        data = pd.DataFrame(data).infer_objects()
    elif isinstance(data, np.ndarray):
        data = np.asarray(data)
    schema = schema_of(data) if row_total is None else scaled_schema(schema_of(data), data)
    is_frame = hasattr(data, "columns")
    rows = data.iloc if is_frame else as_matrix(data)
    n_rows = data.shape[0]
    step = rows_a_partition(n_rows, _count_values(data), gpu=on_gpu(data))
    if n_rows <= step:
        pieces = [MemoryPiece(data if is_frame else rows, row_total)]
    else:
        pieces = [MemoryPiece(rows[i : i + step], row_total) for i in range(0, n_rows, step)]
    # Hashing the values would take longer than sketching them.
    reads = None if on_gpu(data) or is_sparse(data) or row_total else len(pieces)
    return Source(schema, pieces, uuid.uuid4().hex, is_frame, pieces[0].data, reads)


def _count_values(data: Any) -> int:
    """About how many values it has, those in a frame's lists included."""
    if not isinstance(data, pd.DataFrame) or len(data) <= _FEW_ROWS:
        return int(data.nnz if is_sparse(data) else data.size)
    some = data.iloc[:: len(data) // 16]
    cells = some.iloc[:, [dtype.kind == "O" for dtype in data.dtypes]].to_numpy(object).ravel()
    elements = sum(length_hint(cell) for cell in cells if isinstance(cell, list | np.ndarray))
    return int(data.size + elements * len(data) // len(some))


def rows_a_partition(n_rows: int, n_values: int, *, gpu: bool = False) -> int:
    n_rows = max(n_rows, 1)
    width = max(1, n_values // n_rows)
    if gpu:
        most = _GPU_VALUES // width
    else:
        most = min(max(_CPU_VALUES // width, _CPU_MIN_ROWS), _CPU_MAX_VALUES // width)
    count = -(-n_rows // max(most, 1))
    return int(-(-n_rows // count))
