"""What some JSON values have been seen to be, and the one type that holds them all.

Shapes add up in any grouping to the same type, with fields in the order in which they were met.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import add
from typing import Any

import pyarrow as pa

from dask_strata.columns.widening import TEXT, ColumnType

DEEPEST, MOST_FIELDS = 64, 10_000
#: The dialect of a column from JSON. If it is text for want of one kind, the kinds follow.
JSON = "JSON"
_HUGE, _OBJECTS, _ARRAYS = "integers beyond int64", "objects", "arrays"
_KINDS = {
    int: "numbers",
    float: "numbers",
    bool: "booleans",
    str: "text",
    dict: _OBJECTS,
    list: _ARRAYS,
}
Path = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Shape:
    #: Each kind of value, and how common it was in the last lines that were looked at.
    kinds: Counter[str] = field(default_factory=Counter)
    has_floats: bool = False
    #: Those of the objects' fields, and of the arrays' items.
    fields: Mapping[str, "Shape"] = field(default_factory=dict)
    items: "Shape | None" = None

    @classmethod
    def of(cls, values: Sequence[Any], depth: int = 1) -> "Shape":
        """Raises RecursionError past `DEEPEST`."""
        classes, kinds = Counter(map(type, values)), Counter[str]()
        for class_ in classes.keys() & _KINDS.keys():
            kinds[_KINDS[class_]] += classes[class_]
        if depth > DEEPEST and (dict in classes or list in classes):
            raise RecursionError
        if int in classes and any(type(v) is int and not -(2**63) <= v < 2**63 for v in values):
            kinds[_HUGE] = 1
        by_name, items = defaultdict(list), None
        for own in (v for v in values if type(v) is dict) if dict in classes else ():
            for name, value in own.items():
                by_name[name].append(value)
            if len(by_name) > MOST_FIELDS:
                raise OverflowError
        if list in classes:
            items = cls.of([item for v in values if type(v) is list for item in v], depth + 1)
        fields = {name: cls.of(own, depth + 1) for name, own in by_name.items()}
        return cls(kinds, float in classes, fields, items)

    @classmethod
    def of_type(cls, kind: pa.DataType) -> "Shape":
        if pa.types.is_struct(kind):
            return cls(Counter([_OBJECTS]), fields={f.name: cls.of_type(f.type) for f in kind})
        if pa.types.is_list(kind):
            return cls(Counter([_ARRAYS]), items=cls.of_type(kind.value_type))
        examples = {pa.int64(): 0, pa.float64(): 0.0, pa.bool_(): False, TEXT: ""}
        return cls.of([examples.get(kind)])

    def __add__(self, other: "Shape") -> "Shape":
        if other is self:
            return self
        fields = dict(self.fields)
        for name, own in other.fields.items():
            fields[name] = fields[name] + own if name in fields else own
        items = (
            self.items + other.items if self.items and other.items else self.items or other.items
        )
        kinds = Counter(self.kinds.keys()) | other.kinds if other.kinds else self.kinds
        return Shape(kinds, self.has_floats or other.has_floats, fields, items)

    @property
    def is_mixed(self) -> bool:
        return len(self.kinds) > 1

    @cached_property
    def width(self) -> int:
        """Its fields, at any depth."""
        inner = sum(1 + own.width for own in self.fields.values())
        return inner + (self.items.width if self.items else 0)

    @cached_property
    def type(self) -> pa.DataType:
        """Objects without a field hold nothing, and so are null."""
        if self.is_mixed:
            return TEXT
        return pa.null() if _OBJECTS in self.kinds and not self.fields else self._as("type")

    @cached_property
    def usual_type(self) -> pa.DataType:
        """The type of most of the values, in which Arrow can parse most lines."""
        return self._as("usual_type")

    def _as(self, inner: str) -> pa.DataType:
        kind = max(sorted(self.kinds), key=self.kinds.__getitem__, default=None)
        if kind == _OBJECTS:
            return pa.struct([(name, getattr(own, inner)) for name, own in self.fields.items()])
        if kind == _ARRAYS:
            return pa.list_(getattr(self.items, inner))
        if kind in ("numbers", _HUGE):
            return pa.float64() if self.has_floats else pa.int64()
        return {"booleans": pa.bool_(), "text": TEXT, None: pa.null()}[kind]

    def paths(self, above: Path = ()) -> Iterator[tuple[Path, "Shape"]]:
        """Every field that lies in no array. An object comes before its own fields."""
        for name, own in self.fields.items():
            yield (path := (*above, name)), own
            yield from own.paths(path)

    @cached_property
    def plain(self) -> dict[Path, pa.DataType]:
        """The `paths` of numbers, booleans, text and nulls, with only objects above them."""
        found: dict[Path, pa.DataType] = {}
        for name, own in self.fields.items():
            if not own.is_mixed and not own.items and (own.fields or _OBJECTS not in own.kinds):
                inner = own.plain if own.fields else {(): own.type}
                found |= {(name, *path): kind for path, kind in inner.items()}
        return found

    def column_type(self, *, nulls: bool) -> ColumnType:
        dialect = f"{JSON} {' and '.join(sorted(self.kinds))}" if self.is_mixed else JSON
        return ColumnType(self.type, nulls, empty=self.type == pa.null(), dialect=dialect)


def settled(seen: Mapping[ColumnType, str]) -> dict[ColumnType, ColumnType]:
    """How to read a column of several JSON files, so that they are as one."""
    own = [kind for kind in seen if kind.dialect.startswith(JSON) and not kind.empty]
    if len({kind.type for kind in own}) < 2:
        return {}
    united = reduce(add, (Shape.of_type(kind.type) for kind in own)).column_type(nulls=True)
    return {
        kind: kind._replace(type=united.type, dialect=united.dialect)
        for kind in own
        if kind.type != united.type
    }


def mixed_kinds(kind: ColumnType) -> str:
    """What made text of a column, if anything did."""
    return kind.dialect.removeprefix(JSON).strip() if kind.dialect.startswith(JSON) else ""
