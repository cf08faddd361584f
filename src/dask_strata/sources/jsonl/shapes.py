"""What some JSON values have been seen to be, and the one type that holds them all.

Shapes add up in any grouping to the same type, with fields in the order in which they were met.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import add

import pyarrow as pa

from dask_strata.columns.widening import TEXT, ColumnType

#: The dialect of a column from JSON. If it is text for want of one kind, the kinds follow.
JSON = "JSON"
#: The kinds of value, as `core/src/json.rs` has them. A float would round a `LONG` integer.
INT, LONG, FLOAT, HUGE, BOOL, STRING, OBJECT, ARRAY = (1 << bit for bit in range(8))
_WORDS = {
    ARRAY: "arrays",
    BOOL: "booleans",
    HUGE: "integers beyond int64",
    INT | LONG | FLOAT | HUGE: "numbers",
    OBJECT: "objects",
    STRING: "text",
}
_OF_TYPE = {pa.int64(): INT | LONG, pa.float64(): FLOAT, pa.bool_(): BOOL, TEXT: STRING}
Path = tuple[str, ...]


def kinds_of(kind: pa.DataType) -> int:
    if pa.types.is_nested(kind):
        return OBJECT if pa.types.is_struct(kind) else ARRAY
    return _OF_TYPE.get(kind, 0)


@dataclass(frozen=True, eq=False)
class Shape:
    kinds: int = 0
    #: Those of the objects' fields, and of the arrays' items.
    fields: Mapping[str, "Shape"] = field(default_factory=dict)
    items: "Shape | None" = None

    @classmethod
    def of_type(cls, kind: pa.DataType) -> "Shape":
        if pa.types.is_struct(kind):
            return cls(OBJECT, {f.name: cls.of_type(f.type) for f in kind})
        items = cls.of_type(kind.value_type) if pa.types.is_list(kind) else None
        return cls(kinds_of(kind), items=items)

    def __add__(self, other: "Shape") -> "Shape":
        fields = dict(self.fields)
        for name, own in other.fields.items():
            fields[name] = fields[name] + own if name in fields else own
        items = (
            self.items + other.items if self.items and other.items else self.items or other.items
        )
        return Shape(self.kinds | other.kinds, fields, items)

    @property
    def mixed(self) -> str:
        """Its kinds in words, if it has several."""
        words = [word for kinds, word in _WORDS.items() if kinds & self.kinds]
        return " and ".join(words) if len(words) > 1 else ""

    @cached_property
    def width(self) -> int:
        """Its fields, at any depth."""
        inner = sum(1 + own.width for own in self.fields.values())
        return inner + (self.items.width if self.items else 0)

    @cached_property
    def type(self) -> pa.DataType:
        """Objects without a field hold nothing, and so are null."""
        if self.mixed or self.kinds == STRING:
            return TEXT
        if self.kinds == OBJECT and self.fields:
            return pa.struct([(name, own.type) for name, own in self.fields.items()])
        if self.kinds == ARRAY and self.items:
            return pa.list_(self.items.type)
        return next((t for t, own in reversed(_OF_TYPE.items()) if own & self.kinds), pa.null())

    def paths(self, above: Path = ()) -> Iterator[tuple[Path, "Shape"]]:
        """Every field that lies in no array. An object comes before its own fields."""
        for name, own in self.fields.items():
            yield (path := (*above, name)), own
            yield from own.paths(path)

    def column_type(self, *, nulls: bool) -> ColumnType:
        dialect = f"{JSON} {self.mixed}".strip()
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
