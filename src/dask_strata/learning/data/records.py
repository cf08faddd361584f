"""Rows that are given as dicts. A dict inside one is a struct, whose fields have dotted names."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.errors import InvalidTypeError
from dask_strata.partition import framed, is_sparse, name_index

Record = dict[Hashable, Any]
_DEEPEST = 64


def as_records(data: Any) -> list[Record] | None:
    """The rows of a dict or of a list of dicts, or None if `data` is neither."""
    # SciPy's DOK matrices are dicts too.
    rows = [data] if isinstance(data, dict) and not is_sparse(data) else data
    if not (isinstance(rows, list | tuple) and rows and isinstance(rows[0], dict)):
        return None
    for i, row in enumerate(rows):
        if not isinstance(row, dict):
            raise InvalidTypeError(f"Row 0 is a dict, but row {i} is {type(row).__name__}.")
    return [dict(_fields(row, None, 0)) for row in rows]


def _fields(row: Mapping[Any, Any], owner: Hashable, depth: int) -> Iterator[tuple[Hashable, Any]]:
    if depth > _DEEPEST:
        raise InvalidTypeError(f"A row's dicts are nested more than {_DEEPEST} deep.")
    for key, value in row.items():
        name = f"{owner}.{key}" if depth else key
        if isinstance(value, dict):
            yield from _fields(value, name, depth + 1)
        else:
            yield name, value


def frame_of(records: Sequence[Record]) -> pd.DataFrame:
    """Its columns hold objects, so that an absent key turns no integer into a float."""
    names = list(dict.fromkeys(name for record in records for name in record))
    index = pd.RangeIndex(len(records))
    columns = [
        np.fromiter((row.get(name) for row in records), object, len(index)) for name in names
    ]
    return framed([pd.Series(own, dtype=object) for own in columns], name_index(names), index)
