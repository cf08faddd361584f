"""What a job remembers, and the plan that follows from comparing it with the files.

A batch of files has a sketch and an index of its own. A sketch cannot forget rows, so a batch that
loses or changes a file is dropped, and its other files are read again. Every published file is thus
counted in exactly one batch.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa

from dask_strata import storage
from dask_strata.sources.files import File

KIND, VERSION = "job state", 3
#: A file's size, its modification time, and the columns that its folders give it.
Stamp = list[int | str]
_FILE_COLUMNS = pa.schema(
    {"batch": "int64", "name": "binary", "size": "int64", "modified": "string", "hive": "binary"}
)


def stamp(file: File) -> Stamp:
    hive = "/".join(f"{name}={value!r}" for name, value, _ in file.hive)
    return [file.size, file.modified, hive]


def number_keys(stamps: Iterable[Stamp]) -> set[str]:
    """The hive keys that are whole numbers in these files."""
    pairs = (pair.partition("=") for own in stamps for pair in str(own[-1]).split("/"))
    return {name for name, _, value in pairs if value.lstrip("-").isdecimal()}


class FileBatch(NamedTuple):
    number: int
    files: dict[str, Stamp]

    @property
    def name(self) -> str:
        return f"{self.number:06}"


@dataclass(frozen=True)
class JobState:
    #: For the hashes of rare values. It need only differ between jobs.
    salt: str
    batches: list[FileBatch] = field(default_factory=list)
    reading_digest: str = ""
    stages_digest: str = ""
    #: The columns whose values the batches' inventories leave out.
    ignored: list[str] = field(default_factory=list)
    #: Files of `codes/` that between them have every type of every column.
    typical_codes: list[str] = field(default_factory=list)
    #: The keeper's memory: what is held back, and when data last came.
    gate: dict[str, Any] = field(default_factory=dict)
    #: The stored merges of batches.
    merges: list[str] = field(default_factory=list)
    training_digest: str = ""
    #: Whether the job reads a struct as its fields. One that began without goes on so.
    fields: bool = False

    @property
    def stored(self) -> list[str]:
        """The names of the batches and of their merges."""
        return [*(batch.name for batch in self.batches), *self.merges]

    @property
    def files(self) -> dict[str, Stamp]:
        return {name: own for batch in self.batches for name, own in batch.files.items()}

    @property
    def known(self) -> set[tuple[str, str]]:
        """Each file's name and `modified`."""
        return {(name, str(own[1])) for name, own in self.files.items()}

    def save(self, path: Path) -> None:
        rows = [
            (batch.number, _raw(name), size, modified, _raw(str(hive)))
            for batch in self.batches
            for name, (size, modified, hive) in batch.files.items()
        ]
        files = pa.table(list(zip(*rows, strict=True)), _FILE_COLUMNS.names).cast(_FILE_COLUMNS)
        meta = {key: value for key, value in vars(self).items() if key != "batches"}
        storage.save(path, KIND, VERSION, meta, {"files": files})

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        stored = storage.load(path, KIND, VERSION)
        return cls(batches=batches_in(stored["files"]), **stored.meta)


def batches_in(table: pa.Table) -> list[FileBatch]:
    files: dict[int, dict[str, Stamp]] = {}
    for number, name, size, modified, hive in zip(*table.to_pydict().values(), strict=True):
        files.setdefault(number, {})[_text(name)] = [size, modified, _text(hive)]
    return [FileBatch(*batch) for batch in files.items()]


def _raw(text: str) -> bytes:
    """A path need not be valid UTF-8."""
    return text.encode(errors="surrogatepass")


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogatepass")


@dataclass(frozen=True)
class Plan:
    """`kept` batches stand. The files of `again` and of `fresh` are each read as a new batch."""

    kept: list[FileBatch]
    #: Unchanged files whose batch was dropped, and files that a Delta table made of such ones.
    again: list[File]
    #: New and changed files.
    fresh: list[File]
    changed: list[str]
    deleted: list[str]
    #: Files that were published, and are outside the window, whether or not they are still there.
    left: list[str]
    #: New files that were compacted into some of `again`. They are judged, but are in no batch.
    compacted: list[File] = field(default_factory=list)

    def with_rewrites(self, rewritten: Mapping[str, Sequence[File]]) -> Self:
        """`rewritten` names files that are not new, each with the new files that went into it."""
        return replace(
            self,
            again=[*self.again, *(file for file in self.fresh if file.name in rewritten)],
            fresh=[file for file in self.fresh if file.name not in rewritten],
            compacted=list({f.name: f for own in rewritten.values() for f in own}.values()),
        )


def make_plan(
    state: JobState, files: Sequence[File], usable: Container[str], has_left: Callable[[str], bool]
) -> Plan:
    """Only the batches whose names are `usable` can stand."""
    listed = {file.name: file for file in files}
    now = {name: stamp(file) for name, file in listed.items()}
    seen = state.files
    kept = [b for b in state.batches if b.name in usable and b.files.items() <= now.items()]
    counted = {name for batch in kept for name in batch.files}
    unread = [file for name, file in listed.items() if name not in counted]
    gone = {name: has_left(name) for name in seen if name not in now}
    return Plan(
        kept=kept,
        again=[file for file in unread if seen.get(file.name) == now[file.name]],
        fresh=[file for file in unread if seen.get(file.name) != now[file.name]],
        changed=[name for name in now if seen.get(name, now[name]) != now[name]],
        deleted=[name for name, left in gone.items() if not left],
        left=[name for name, left in gone.items() if left],
    )
