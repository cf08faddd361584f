"""The fields of structs, as columns with dotted names. A null struct makes its fields missing.

A source has both a struct and, after it, its fields. It lists only the fields, and gives the
struct to whoever names it.
"""

from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_strata.columns.widening import ColumnType, plain_type
from dask_strata.errors import InvalidValueError, UnknownColumnError, listing
from dask_strata.partition import Schema, name_index


def fields_of(name: Hashable, kind: Any) -> Iterator[tuple[str, pa.Field]]:
    """All that lies in a column of some type of Arrow or pandas, at any depth."""
    kind = kind.pyarrow_dtype if isinstance(kind, pd.ArrowDtype) else kind
    if isinstance(kind, pa.StructType) and isinstance(name, str):
        for field in kind:
            yield (dotted := f"{name}.{field.name}"), field
            yield from fields_of(dotted, field.type)


def with_fields(columns: Mapping[str, ColumnType]) -> dict[str, ColumnType]:
    """A file's columns, with each struct's fields after it."""
    found: dict[str, ColumnType] = {}
    for name, column in columns.items():
        found[name] = column._replace(is_repeated=True) if name in found else column
        for dotted, field in fields_of(name, column.type):
            empty = column.empty or field.type == pa.null()
            own = ColumnType(plain_type(field.type), column.nulls, empty=empty)
            found[dotted] = own._replace(is_repeated=dotted in found)
    return found


def values_of(name: str, values: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """The values of `fields_of`."""
    if pa.types.is_struct(values.type):
        for field, own in zip(values.type, values.flatten(), strict=True):
            yield (dotted := f"{name}.{field.name}"), own
            yield from values_of(dotted, own)


def picked(table: pa.Table, names: Iterable[str]) -> dict[str, pa.ChunkedArray]:
    """The table's columns, and those of their fields that are among `names`."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if not (lacking := set(names) - columns.keys()):
        return columns
    fields = (item for name, values in columns.items() for item in values_of(name, values))
    return columns | {name: values for name, values in fields if name in lacking}


def in_place(
    names: Iterable[Hashable], kinds: Iterable[Any], wanted: Container[Hashable] | None
) -> list[Hashable]:
    """The names of a table in memory, with each struct's fields after it."""
    found = name_index(
        each
        for name, kind in zip(names, kinds, strict=True)
        for each in (name, *(dotted for dotted, _ in fields_of(name, kind)))
    )
    if twice := [name for name in found[found.duplicated()] if wanted is None or name in wanted]:
        raise repeated(twice, "the data")
    return list(found.unique())


def repeated(names: Iterable[Hashable], where: str) -> InvalidValueError:
    return InvalidValueError(
        f"{listing(names)} names both a column and a field of a struct, or two fields, in {where}. "
        "Rename one of them, or leave the name out with open_dataset(columns=...)."
    )


def refuse_hidden(schema: Schema, lacking: Collection[Hashable]) -> None:
    """Refuse to take for missing those `lacking` columns that lie within one of the schema's."""
    dotted = {name for name in lacking if isinstance(name, str) and "." in name}
    for name, dtype in zip(schema.names, schema.dtypes, strict=True) if dotted else ():
        if dtype == np.dtype(object):
            hidden = [each for each in dotted if each.startswith(f"{name}.")]
            advice = "Read it with dtype_backend='pyarrow', since dicts are not looked into"
        else:
            hidden = [each for each, _ in fields_of(name, dtype) if each in dotted]
            advice = "Name the fields in open_dataset(columns=...)"
        if hidden:
            raise UnknownColumnError(
                f"The data lacks {listing(sorted(hidden))}, but has {name!r} whole. {advice}."
            )


def structs_in(schema: Schema) -> dict[Hashable, list[str]]:
    """Each struct whose fields the schema also has, with their names."""
    at = [i for i, dtype in enumerate(schema.dtypes.tolist()) if type(dtype) is pd.ArrowDtype]
    found = {schema.names[i]: dict(fields_of(schema.names[i], schema.dtypes[i])) for i in at}
    return {n: [*own] for n, own in found.items() if own and all(f in schema.names for f in own)}


def fields_unless(schema: Schema, whole: Collection[Hashable]) -> pd.Index:
    """The columns with fields in place of structs, but for the structs named in `whole`."""
    found = structs_in(schema)
    return _names(schema, found, {name for name in found if name not in whole})


def whole_unless(schema: Schema, needed: Iterable[Hashable]) -> pd.Index:
    """The columns as stored, but with its fields in place of a struct that has a `needed` one."""
    found, needed = structs_in(schema), set(needed)
    return _names(schema, found, {n for n, own in found.items() if not needed.isdisjoint(own)})


def _names(schema: Schema, found: Mapping[Hashable, list[str]], opened: set[Hashable]) -> pd.Index:
    inside = {field for name, own in found.items() if name not in opened for field in own}
    return schema.names[~schema.names.isin(opened | inside)] if found else schema.names
