"""Group keys: columns of any flat type in Arrow, numbered, hashed, united and sorted by value.

A missing key is a group. NaN is missing, and -0.0 is 0.0.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_strata.columns import types, widening
from dask_strata.columns.blocks import Block, arrow_block, nearest_floats
from dask_strata.columns.iso_times import iso_times
from dask_strata.columns.ragged import Flags, Ints
from dask_strata.errors import InvalidTypeError, InvalidValueError, listing
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.groups.periods import Period, are_dates, check_one_zone

#: One array a key, each with one item a group.
KeyColumns = Sequence[pa.Array]
_HOST = kernels_for("cpu")


@dataclass(frozen=True)
class GroupKey:
    name: Hashable
    period: Period | None = None
    #: Those of a pandas categorical, whose order the results keep.
    categories: pd.CategoricalDtype | None = None
    #: Whether a row in its buckets has a time of day. If none has, a filter may name a day.
    timed: bool = False

    def having(self, array: Any) -> Self:
        """With what these rows add to `timed`. `column` has accepted them."""
        if self.period is None or self.timed or array is None:
            return self
        values = GroupKey(self.name).column(array, len(array))
        values = values.dictionary if pa.types.is_dictionary(values.type) else values
        # The first few nearly always tell, which saves parsing text twice.
        parts = (own for own in (values[:64], values) if own.null_count < len(own))
        return replace(self, timed=not all(are_dates(as_times(self.name, own)) for own in parts))

    def column(self, array: Any, n_rows: int) -> pa.Array:
        """The key of each row, from its column or None. It may be a dictionary array."""
        if array is None:
            return pa.nulls(n_rows)
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        if pa.types.is_dictionary(array.type):
            values = self.column(array.dictionary, len(array.dictionary))
            return pa.DictionaryArray.from_arrays(array.indices, _decoded(values), safe=False)
        if array.type == pa.uuid():
            return _spelt(array.storage.dictionary_encode())
        if isinstance(array.type, pa.BaseExtensionType):
            is_pandas = array.type.extension_name.startswith("pandas.")
            array = _as_text(array.to_pandas()) if is_pandas else array.storage
        if pa.types.is_nested(array.type):
            raise InvalidTypeError(f"Column {self.name!r} is {array.type}, and so cannot be a key.")
        if self.period is not None and array.null_count < len(array):
            return self.period.labels(as_times(self.name, array))
        if pa.types.is_floating(array.type):
            values = array.cast(widening.plain_type(array.type)).to_numpy(zero_copy_only=False)
            return pa.array(values + 0, from_pandas=True)
        return array.cast(widening.without_views(array.type))


def as_times(name: Hashable, array: pa.Array) -> pa.Array:
    """Text may spell dates or times, as hive folders and logs do."""
    kind = widening.plain_type(array.type)
    if kind == widening.TEXT:
        return iso_times(name, array.cast(kind))
    if types.family(types.of_arrow(kind)) not in ("timestamp", "date", types.NULL):
        raise timeless(name, kind)
    return array


def timeless(name: Hashable, kind: object) -> InvalidTypeError:
    return InvalidTypeError(
        f"Column {name!r} is {kind}, but only timestamps and dates, or ISO 8601 text, "
        "can be grouped by a frequency."
    )


def _spelt(uuids: pa.DictionaryArray) -> pa.DictionaryArray:
    texts = [str(UUID(bytes=each)) for each in uuids.dictionary.to_pylist()]
    return pa.DictionaryArray.from_arrays(uuids.indices, pa.array(texts, widening.TEXT))


def _as_text(values: Any) -> pa.Array:
    """Intervals and periods of pandas, which Arrow cannot compare."""
    codes, distinct = pd.factorize(values)
    return pa.array(distinct.astype(str)).take(pa.array(codes, mask=codes < 0))


def plain_categories(dtype: Any) -> pd.CategoricalDtype | None:
    """The categories of a dtype as its keys will be, if it has any."""
    if not isinstance(dtype, pd.CategoricalDtype) or dtype.categories is None:
        return None
    as_text = isinstance(dtype.categories, pd.IntervalIndex | pd.PeriodIndex)
    return pd.CategoricalDtype(dtype.categories.astype(str), dtype.ordered) if as_text else dtype


def united_by(given: Sequence[tuple[GroupKey, ...]]) -> tuple[GroupKey, ...]:
    """The keys of several summaries, which must group alike."""
    by = given[0]
    for other in (each for each in given[1:] if each is not by):
        names = [[key.name for key in each] for each in (by, other)]
        if names[0] != names[1]:
            raise InvalidValueError(
                f"A sketch by {listing(names[0]) or 'no key'} cannot be merged with one by "
                f"{listing(names[1]) or 'no key'}."
            )
        by = tuple(map(_united_key, by, other))
    return by


def _united_key(a: GroupKey, b: GroupKey) -> GroupKey:
    if not (a.period.agrees_with(b.period) if a.period and b.period else a.period is b.period):
        raise InvalidValueError(
            f"The sketches cut {a.name!r} into different time buckets. Give them one freq. If its "
            "buckets count from the first day, also give them one origin, or update one sketch."
        )
    period = a.period if a.period and a.period.start else b.period
    categories = a.categories or b.categories
    return replace(a, period=period, categories=categories, timed=a.timed or b.timed)


class Numbered(NamedTuple):
    """Rows by their distinct keys."""

    #: Each row's code, as uint32. Not every code need be in use.
    codes: Any
    #: For each group, its code, its number of rows, and its key.
    used: Any
    rows: Ints
    keys: KeyColumns

    def groups(self, order: Ints | None = None) -> Any:
        """Each row's group, or the place of that group in `order`. The codes are overwritten."""
        _HOST.renumber(self.codes, self.used, order)
        return self.codes


def numbered(columns: KeyColumns) -> Numbered:
    codes, used, rows, examples = _HOST.number([*map(_as_numbers, columns)])
    examples = pa.array(examples)
    return Numbered(codes, used, rows, [_decoded(column.take(examples)) for column in columns])


def _as_numbers(column: pa.Array) -> tuple[Block, Any]:
    """A key as `Kernels.number` takes it."""
    if pa.types.is_dictionary(column.type):
        values = column.dictionary
        is_text = widening.plain_type(values.type) == widening.TEXT
        if is_text and not values.null_count and len(values.unique()) == len(values):
            return _block(column.indices), None
        return _block(column.indices), _HOST.number([_as_numbers(values)])[0]
    # Wide decimals may differ where their floats do not.
    is_rounded = pa.types.is_decimal(column.type)
    if is_rounded or types.of_arrow(column.type) == types.OTHER:
        return _block(column.dictionary_encode().indices), None
    return _block(column), None


def _block(column: pa.Array) -> Block:
    return arrow_block([column], np.zeros(1, np.int64))


def _decoded(column: pa.Array) -> pa.Array:
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    plain = widening.plain_type(column.type)
    return column if column.type == plain else column.cast(plain)


def hashes(keys: KeyColumns) -> Any:
    """A uint64 for each group, which is the same in every type that its key may widen to."""
    mixed = np.zeros(len(keys[0]), np.uint64)
    for column in keys:
        _HOST.mix(mixed, *_words(column))
    return mixed


def by_range(keys: KeyColumns, kept: Flags, n_ranges: int) -> tuple[Ints, list[int]]:
    """The `kept` groups in the order of their ranges and then the rest, and the ranges' bounds."""
    mixed = hashes(keys) if n_ranges > 1 else np.zeros(len(kept), np.uint64)
    return _HOST.by_range(mixed, kept, n_ranges)


def _words(column: pa.Array) -> tuple[Any, Ints | None]:
    """A key as `Kernels.mix` takes it. A missing one is 0."""
    type_ = types.of_arrow(column.type)
    if column.null_count == len(column):
        return np.zeros(len(column), np.uint64), None
    if type_ == types.OTHER:
        data = column if column.type == widening.TEXT else column.cast(pa.large_binary())
        data = data.fill_null(b"") if data.null_count else data
        offsets = np.frombuffer(data.buffers()[1], np.int64)[data.offset :]
        return np.frombuffer(data.buffers()[2] or b"", np.uint8), offsets
    block = _block(nearest_floats(column) if pa.types.is_decimal(column.type) else column)
    if types.widen(type_, "float64") == "float64":
        words = block.converted("float64").values.astype(np.float64, copy=False).view(np.uint64)
    else:
        words = block.values.astype(np.int64).view(np.uint64) * np.uint64(types.step(type_))
    return words * column.is_valid().to_numpy(False) if column.null_count else words, None


def joined(by: Sequence[GroupKey], parts: Sequence[KeyColumns]) -> KeyColumns:
    """The keys of all parts end to end, in types that hold them all."""
    return [_joined(key, arrays) for key, *arrays in zip(by, *parts, strict=True)]


def check_joinable(by: Sequence[GroupKey], parts: Sequence[KeyColumns]) -> None:
    for key, *arrays in zip(by, *parts, strict=True):
        if len({array.type for array in arrays}) > 1:
            _joined(key, arrays)


def _joined(key: GroupKey, arrays: Sequence[pa.Array]) -> pa.Array:
    if len({array.type for array in arrays}) > 1:
        name, seen = key.name, {_described(array): "" for array in arrays}
        if key.period is not None:
            check_one_zone(name, [kind.type for kind in seen if not kind.empty])
        try:
            kind = widening.unite(name, seen)
            wide = [widening.widened(pa.chunked_array([array]), kind) for array in arrays]
        except (InvalidTypeError, pa.ArrowException) as error:
            found = " and ".join(sorted({widening.describe(k.type) for k in seen if not k.empty}))
            raise InvalidTypeError(
                f"The key {name!r} is {found} in different rows, and no type holds all of its "
                "values. Convert it to one type."
            ) from error
        arrays = [chunk for array in wide for chunk in array.chunks] or [pa.nulls(0, kind)]
    return pa.concat_arrays(arrays)


def _described(array: pa.Array) -> widening.ColumnType:
    empty = array.null_count == len(array)
    negative = not empty and pa.types.is_signed_integer(array.type) and pc.min(array).as_py() < 0
    return widening.ColumnType(array.type, negative=negative, empty=empty)


def places_among(by: Sequence[GroupKey], known: KeyColumns, keys: KeyColumns) -> Ints:
    """For each of `keys`, its place among the distinct `known` ones, or -1."""
    both = numbered(joined(by, [known, keys]))
    groups, places = both.groups(), np.full(len(both.used), -1)
    places[groups[: len(known[0])]] = np.arange(len(known[0]))
    return np.asarray(places[groups[len(known[0]) :]])


def sorted_index(by: Sequence[GroupKey], keys: KeyColumns) -> tuple[Ints, pd.MultiIndex]:
    """The order in which pandas lists these groups, and their index in that order."""
    levels, codes = zip(*map(_level, by, keys), strict=True)
    order = np.empty(len(codes[0]), np.int64)
    if len(by) == 1:
        order[codes[0]] = np.arange(len(order))
    else:
        order = np.lexsort(codes[::-1])
    names = [key.name for key in by]
    return order, pd.MultiIndex(
        levels, [c[order] for c in codes], names=names, verify_integrity=False
    )


def _level(key: GroupKey, column: pa.Array) -> tuple[pd.Index, Any]:
    """The distinct keys in order with the missing one last, and each group's place among them."""
    distinct = numbered([column])
    [values] = distinct.keys
    values = values.cast(pa.float64()) if values.type == pa.null() else values
    is_whole = pa.types.is_integer(values.type) or values.type == pa.bool_()
    if is_whole and values.null_count:
        level = pd.Index(widening.pandas_dtype(values.type, nulls=True).__from_arrow__(values))
    else:
        series = values.to_pandas()
        series = series.where(series.notna(), np.nan) if series.dtype == object else series
        level = pd.Index(series, dtype=series.dtype, tupleize_cols=False)
    ranks = values
    if key.categories is not None and key.period is None:
        places = key.categories.categories.get_indexer(level)
        if (places < 0).sum() == values.null_count:
            level = pd.CategoricalIndex(pd.Categorical.from_codes(places, dtype=key.categories))
            ranks = pa.array(places, mask=places < 0)
    order = pc.sort_indices(ranks).to_numpy().astype(np.int64)
    return level.take(order), distinct.groups(order)
