"""Delta tables for tests, and what `deltalake` itself reads from them."""

import json
import struct
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

deltalake = pytest.importorskip("deltalake")

_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
_ROARING_MAGIC, _ROARING_COOKIE = 1681511377, 12346


def append(path, rows, **options):
    table = (
        pa.Table.from_pandas(rows, preserve_index=False) if isinstance(rows, pd.DataFrame) else rows
    )
    deltalake.write_deltalake(path, pa.table(table), **{"mode": "append", **options})
    return deltalake.DeltaTable(path)


def read_by_deltalake(path, version=None):
    """Through its query engine, which alone applies deletion vectors and mapped names."""
    query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(path, version))
    return pa.table(query.execute("select * from t").read_all())


def actions(path, kind):
    """The log's actions of one kind, oldest first."""
    commits = sorted(Path(path, "_delta_log").glob("*.json"))
    lines = (json.loads(line) for commit in commits for line in commit.read_text().splitlines())
    return [line[kind] for line in lines if kind in line]


def commit(path, operation, *lines):
    """What other engines can do to a table, and `deltalake` cannot."""
    version = deltalake.DeltaTable(path).version() + 1
    lines = [{"commitInfo": {"timestamp": 0, "operation": operation}}, *lines]
    Path(path, "_delta_log", f"{version:020}.json").write_text("\n".join(map(json.dumps, lines)))


def alter(path, change):
    """Commit the schema that `change` makes of the list of fields."""
    metadata = actions(path, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    schema["fields"] = change(schema["fields"])
    commit(path, "CHANGE COLUMN", {"metaData": metadata | {"schemaString": json.dumps(schema)}})


def delete_by_vector(path, added, rows):
    """Give the file of an add action a deletion vector of `rows`: up to 4,096 below 65,536."""
    rows = sorted(map(int, rows))
    header = _ROARING_MAGIC, 1, 0, _ROARING_COOKIE, 1, 0, len(rows) - 1, 16
    bitmap = struct.pack(f"<IQIIIHHI{len(rows)}H", *header, *rows)
    words = struct.iter_unpack(">I", bitmap + bytes(-len(bitmap) % 4))
    text = "".join(_Z85[word // 85**i % 85] for (word,) in words for i in range(4, -1, -1))
    vector = {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": len(bitmap)}
    removed = {key: added[key] for key in ("path", "deletionVector") if key in added}
    commit(
        path,
        "DELETE",
        {"remove": removed | {"dataChange": True, "deletionTimestamp": 0}},
        {"add": added | {"deletionVector": vector | {"cardinality": len(rows)}}},
    )
