"""A partition with its fitted columns replaced by a coder's results, and its others as they were.

Results stay where the data was: on the host or on the GPU, dense or sparse.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Ints, indices_of
from dask_strata.device import array_module, on_gpu, to_host
from dask_strata.errors import InvalidValueError
from dask_strata.partition import Partition, Schema, is_sparse, name_index
from dask_strata.sketches.transforms.coders import Coder
from dask_strata.sketches.transforms.groups import Groups

#: The number of a column that was not fitted. Blocks leave out what lies beyond the last.
UNFITTED = np.iinfo(np.int64).max


@dataclass(frozen=True, eq=False)
class Recoding:
    coder: Coder
    groups: Groups
    #: What the data calls the groups' keys.
    keys: pd.Index
    #: The columns of the result.
    schema: Schema
    #: For each of them, its number in the coder.
    numbers: Ints

    @property
    def inputs(self) -> pd.Index:
        """The columns to which a partition's positions refer: the result's, and any other keys."""
        others = self.keys[self.schema.find(self.keys) < 0]
        return name_index([*self.schema.names, *others]) if len(others) else self.schema.names

    def take(self, positions: Ints) -> "Recoding":
        return replace(self, schema=self.schema.take(positions), numbers=self.numbers[positions])

    def __call__(self, partition: Partition) -> Partition:
        groups = self.groups.of_rows(partition, self.inputs.get_indexer(self.keys))
        partition = partition.without_columns_from(len(self.schema))
        frame, frame_positions = self._frame(partition, groups)
        matrix = None if partition.matrix is None else self._matrix(partition, groups)
        return replace(partition, table=frame, frame_positions=frame_positions, matrix=matrix)

    def _frame(self, partition: Partition, groups: Any) -> tuple[Any, Ints]:
        frame, numbers = partition.table, self.numbers[partition.frame_positions]
        columns = {
            position: partition.column(position).reset_index(drop=True).copy()
            for position in partition.frame_positions[numbers == UNFITTED].tolist()
        }
        fitted = np.flatnonzero((self.numbers != UNFITTED) & ~self.schema.in_matrix)
        position_of = dict(zip(self.numbers[fitted].tolist(), fitted.tolist(), strict=True))
        alone = replace(partition, frame_positions=numbers, matrix_positions=numbers[:0])
        for block, results in self.coder(alone, groups):
            results = results if on_gpu(frame) else to_host(results)
            for number, own in zip(block.positions.tolist(), results, strict=True):
                position = position_of.pop(number)
                own = own if on_gpu(frame) else to_host(own)
                columns[position] = own.astype(self.schema.dtypes[position], copy=False)
        for position in position_of.values():
            index, dtype = pd.RangeIndex(partition.n_rows), self.schema.dtypes[position]
            columns[position] = pd.Series(self.coder.blank, index, dtype)
        if not columns:
            return frame, partition.frame_positions
        # cuDF never copies here, and refuses to be told so. It would turn NaN into null.
        make, option = (type(frame), "nan_as_null") if on_gpu(frame) else (pd.DataFrame, "copy")
        result = make(dict(sorted(columns.items())), **{option: False})
        result.index = frame.index
        return result, np.array(sorted(columns), np.int64)

    def _matrix(self, partition: Partition, groups: Any) -> Any:
        given, positions = partition.matrix, partition.matrix_positions
        numbers, dtype = self.numbers[positions], self.schema.dtypes[positions[0]]
        local_of = pd.Series(np.arange(len(numbers)), numbers)[numbers != UNFITTED]
        sparse = is_sparse(given)
        matrix = given.tocsc() if sparse else given
        xp = array_module(matrix)
        if sparse:
            offsets = to_host(matrix.indptr).astype(np.int64)
            out = xp.empty(len(matrix.data), dtype)
        else:
            out = xp.empty(matrix.shape[::-1], dtype)
        if len(local_of) < len(numbers):
            out[...] = matrix.data if sparse else matrix.T
            if matrix.dtype.kind in "iu" and dtype.kind == "f":
                self._check_unrounded(matrix, positions)
        alone = replace(
            partition, frame_positions=numbers[:0], matrix=matrix, matrix_positions=numbers
        )
        for block, results in self.coder(alone, groups):
            at = local_of.to_numpy()[local_of.index.get_indexer(block.positions)]
            if sparse:
                at = indices_of(offsets[at], offsets[at + 1] - offsets[at])
            results = results[0][None] if isinstance(results, list) else results
            # Copying to a slice is several times faster than scattering, above all on a GPU.
            is_run = not sparse and (np.diff(at) == 1).all()
            where = slice(at[0], at[-1] + 1) if is_run else xp.asarray(at)
            out[where] = xp.asarray(results) if on_gpu(out) else to_host(results)
        return _sparse_like(given, matrix, out) if sparse else out.T

    def _check_unrounded(self, matrix: Any, positions: Ints) -> None:
        """Whole numbers that pass through must fit the floats of their neighbours."""
        local = np.flatnonzero(self.numbers[positions] == UNFITTED)
        others = matrix[:, array_module(matrix).asarray(local)]
        values = others.data if is_sparse(others) else others
        with np.errstate(invalid="ignore"):
            back = values.astype(self.schema.dtypes[positions[0]]).astype(values.dtype)
        if len(changed := values[back != values]):
            raise InvalidValueError(
                f"An array has one dtype, in which {int(changed[0])} would be rounded on its way "
                "through. Use a DataFrame, or leave out the columns that are not fitted."
            )


def sparse_dtype(matrix: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """CuPy's sparse matrices hold only floats."""
    return np.dtype(np.float32) if on_gpu(matrix) and dtype.kind != "f" else dtype


def _sparse_like(given: Any, by_column: Any, data: Any) -> Any:
    xp, rows, offsets = array_module(data), by_column.indices, by_column.indptr
    # A code of 0 is the bin of the unstored zeros. A score of 0 may stand for any value.
    if data.dtype.kind == "f":
        rows, offsets = rows.copy(), offsets.copy()
    else:
        # CuPy's `eliminate_zeros` is cuSPARSE's compression, which may drop what is below zero too.
        kept = data != 0
        before = xp.concatenate([xp.zeros(1, offsets.dtype), xp.cumsum(kept, dtype=offsets.dtype)])
        data, rows, offsets = data[kept], rows[kept], before[offsets]
    stored = data.astype(sparse_dtype(given, data.dtype), copy=False)
    return type(by_column)((stored, rows, offsets), shape=by_column.shape).asformat(given.format)
