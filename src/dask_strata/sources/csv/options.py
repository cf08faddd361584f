"""The options of the CSV reader. Each overrides a guess, which None leaves to be made."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import fsspec
import pandas as pd
import pyarrow as pa

from dask_strata import checks
from dask_strata.columns.widening import TEXT
from dask_strata.errors import InvalidValueError
from dask_strata.sources.text import TextOptions

DATE = pa.timestamp("us")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?")
_NAMED_TYPES = {"text": TEXT, "date": DATE, "datetime": DATE, "integer": pa.int64()}


@dataclass(frozen=True)
class CsvOptions(TextOptions):
    sep: str | None = None
    quotechar: str = '"'
    escapechar: str | None = None
    skiprows: int | None = None
    skipfooter: int | None = None
    skip_blank_lines: bool | None = None
    header: bool | None = None
    names: tuple[str, ...] | None = None
    na_values: tuple[str, ...] = ()
    decimal: str | None = None
    dayfirst: bool | None = None
    date_format: str | None = None
    #: By column. The key None stands for every column.
    dtype: Mapping[str | None, pa.DataType] | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        # As in pandas, header=None says that there is none.
        kept = {k: v for k, v in given.items() if v is not None or k in ("header", "compression")}
        return cls(**{name: _CHECKS[name](name, value) for name, value in kept.items()})

    @property
    def missing_numbers(self) -> list[float]:
        return [float(text) for text in self.na_values if _PLAIN_NUMBER.fullmatch(text)]

    def type_of(self, column: str) -> pa.DataType | None:
        return self.dtype.get(column, self.dtype.get(None)) if self.dtype else None


CSV_OPTIONS = tuple(field.name for field in fields(CsvOptions))


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidValueError(f"{name} must be text, not {value!r}.")
    return value


def _character(name: str, value: Any) -> str:
    if isinstance(value, str):
        one = "\t" if value == r"\t" else value.rstrip(" ") or value
        if len(one) == 1 and one.isascii() and one not in "\r\n\0":
            return one
    raise InvalidValueError(f"{name} must be one ASCII character, not {value!r}.")


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InvalidValueError(f"{name} must be True or False, not {value!r}.")
    return value


def _header(name: str, value: Any) -> bool:
    """Also takes pandas' None for no header and 0 for the first row."""
    return value is not None and ((type(value) is int and value == 0) or _flag(name, value))


def _count(name: str, value: Any) -> int:
    return checks.whole_number(name, value, 0, 10**6)


def _texts(name: str, value: Any) -> tuple[str, ...]:
    items = [value] if pd.api.types.is_scalar(value) else value
    if isinstance(items, Mapping) or not pd.api.types.is_list_like(items):
        raise InvalidValueError(f"{name} must be a list of texts, not {value!r}.")
    return tuple(str(item).strip() for item in items)


def _missing(name: str, value: Any) -> tuple[str, ...]:
    """Also -999 for -999.0, as a column of integers spells it."""
    texts = _texts(name, value)
    return (*texts, *(text[:-2] for text in texts if re.fullmatch(r"-?\d+\.0", text)))


def _encoding(name: str, value: Any) -> str:
    try:
        "".encode(text(name, value))
    except LookupError:
        raise InvalidValueError(f"{name} {value!r} is not a known text encoding.") from None
    return codecs.lookup(value).name.replace("utf-8-sig", "utf-8")


def _compression(name: str, value: Any) -> str | None:
    known = ["infer", "zstd", *filter(None, fsspec.available_compressions())]
    return None if value is None else checks.choice(name, value, dict.fromkeys(known))


def _types(name: str, value: Any) -> dict[str | None, pa.DataType]:
    given = value if isinstance(value, Mapping) else {None: value}
    return {column: _type(name, kind) for column, kind in given.items()}


def _type(name: str, value: Any) -> pa.DataType:
    if isinstance(value, str) and value in _NAMED_TYPES:
        return _NAMED_TYPES[value]
    try:
        dtype = pd.api.types.pandas_dtype(value)
    except (TypeError, ValueError):
        dtype = None
    if dtype is not None and dtype.kind in "iuf" and dtype != "float16":
        return pa.from_numpy_dtype(getattr(dtype, "numpy_dtype", dtype))
    if dtype is not None and dtype.kind in "OUM":
        return DATE if dtype.kind == "M" else TEXT
    raise InvalidValueError(f"{name} takes str, 'date' and integer or float types, not {value!r}.")


_CHECKS: dict[str, Any] = {
    "sep": _character,
    "quotechar": lambda name, value: value if value == "" else _character(name, value),
    "escapechar": _character,
    "encoding": _encoding,
    "compression": _compression,
    "skiprows": _count,
    "skipfooter": _count,
    "skip_blank_lines": _flag,
    "header": _header,
    "names": _texts,
    "na_values": _missing,
    "decimal": lambda name, value: checks.choice(name, value, (".", ",")),
    "dayfirst": _flag,
    "date_format": text,
    "dtype": _types,
}
