"""A partition in the forms that users take it in: a pandas frame, or a matrix with its names."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy  # It loads `scipy.sparse` on first use.

from dask_strata.device import to_host
from dask_strata.errors import TooLargeError
from dask_strata.index.row_features import RowFeatureIndex
from dask_strata.partition import Partition, Schema, framed, is_sparse

_MOST_MISSING = 2**24


def able_to_be_missing(schema: Schema, index: RowFeatureIndex) -> Schema:
    """`schema`, with an integer matrix as floats if some rows lack some of its features."""
    is_integer = schema.in_matrix.any() and schema.dtypes[schema.in_matrix][0].kind != "f"
    names = schema.names[schema.in_matrix]
    if not is_integer or (index.value_counts().reindex(names, fill_value=0) == index.n_rows).all():
        return schema
    dtypes = schema.dtypes.copy()
    dtypes[schema.in_matrix] = np.dtype(np.float64)
    return replace(schema, dtypes=dtypes)


def empty_frame(schema: Schema) -> pd.DataFrame:
    """A frame of no rows, with the dtypes that `as_frame` gives."""
    dtypes = _frame_dtypes(schema)
    empty = {dtype: _missing(dtype, 0) for dtype in set(dtypes)}
    return framed([empty[dtype] for dtype in dtypes], schema.names, pd.RangeIndex(0))


def as_frame(partition: Partition, schema: Schema) -> pd.DataFrame:
    """All the schema's columns. Those of a sparse matrix become sparse columns."""
    frame, dtypes = to_host(partition.frame), _frame_dtypes(schema)
    arrays: dict[int, Any] = {
        position: column.array
        for position, (_, column) in zip(partition.frame_positions, frame.items(), strict=True)
    }
    if partition.matrix is not None:
        matrix = to_host(partition.matrix)
        arrays.update(zip(partition.matrix_positions, _columns(matrix, schema), strict=True))
    n_missing = (len(schema) - len(arrays)) * partition.n_rows
    if schema.sparse and n_missing > _MOST_MISSING:
        raise TooLargeError(
            f"As a frame, a partition would store {n_missing:,} missing values for the features "
            "that its file lacks. Choose fewer columns, or use Dataset.to_matrices()."
        )
    columns = [
        arrays[i] if i in arrays else _missing(dtype, partition.n_rows)
        for i, dtype in enumerate(dtypes)
    ]
    return framed(columns, schema.names, frame.index)


def as_named_matrix(partition: Partition, schema: Schema) -> tuple[Any, pd.Index]:
    matrix = partition.matrix
    if matrix is None:
        empty = scipy.sparse.csr_matrix if schema.sparse else np.empty
        matrix = empty((partition.n_rows, 0), dtype=schema.dtypes[0])
    return matrix, schema.names[partition.matrix_positions]


def _frame_dtypes(schema: Schema) -> list[Any]:
    dtypes = schema.dtypes.copy()
    if schema.sparse and schema.in_matrix.any():
        dtypes[schema.in_matrix] = pd.SparseDtype(dtypes[schema.in_matrix][0], 0)
    return list(dtypes)


def _columns(matrix: Any, schema: Schema) -> list[Any]:
    dtype = schema.dtypes[schema.in_matrix][0]
    if not schema.sparse:
        return list(matrix.astype(dtype, copy=False).T)
    by_column = (matrix.tocsc() if is_sparse(matrix) else scipy.sparse.csc_matrix(matrix)).astype(
        dtype
    )
    return [pd.arrays.SparseArray.from_spmatrix(by_column[:, [i]]) for i in range(matrix.shape[1])]


def _missing(dtype: Any, n_rows: int) -> Any:
    return pd.Series(index=pd.RangeIndex(n_rows), dtype=dtype).array
