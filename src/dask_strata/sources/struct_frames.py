"""Tables and frames with the fields of their structs added as columns, which share their memory."""

from collections.abc import Container, Hashable
from typing import Any

import pandas as pd
import pyarrow as pa

from dask_strata.columns import structs


def table_with_fields(table: pa.Table, wanted: Container[Hashable] | None) -> pa.Table:
    if not any(map(pa.types.is_struct, table.schema.types)):
        return table
    names: list[Any] = structs.in_place(table.column_names, table.schema.types, wanted)
    columns, own = structs.picked(table, names), {field.name: field for field in table.schema}
    fields = [own.get(name) or pa.field(name, columns[name].type) for name in names]
    return pa.table([columns[name] for name in names], pa.schema(fields, table.schema.metadata))


def frame_with_fields(frame: Any, wanted: Container[Hashable] | None) -> Any:
    """A pandas or Dask frame. Dask computes only the fields that are then chosen."""
    dtypes = frame.dtypes
    fields = {
        dotted: name
        for name, dtype in zip(dtypes.index.tolist(), dtypes.tolist(), strict=True)
        if isinstance(dtype, pd.ArrowDtype)
        for dotted, _ in structs.fields_of(name, dtype)
    }
    if not fields:
        return frame
    names, added = structs.in_place(dtypes.index, dtypes, wanted), {}
    for dotted, name in fields.items():
        if dotted not in dtypes.index:
            column = frame[name]
            if isinstance(column, pd.Series):
                added[dotted] = _field(column, dotted).array
            else:
                empty = pd.Series(name=name, dtype=column.dtype)
                meta = (dotted, _field(empty, dotted).dtype)
                added[dotted] = column.map_partitions(_field, dotted, meta=meta)
    return frame.assign(**added)[names]


def _field(column: pd.Series, dotted: str) -> pd.Series:
    values = structs.picked(pa.table({column.name: pa.array(column)}), [dotted])[dotted]
    return pd.Series(pd.arrays.ArrowExtensionArray(values), column.index, name=dotted)
