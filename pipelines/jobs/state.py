"""What a job remembers, and the plan that follows from comparing it with the files.

The files that one run read together are a batch, with a sketch and an index of its own. A sketch
cannot forget rows, so a batch that loses or changes a file is dropped, and its other files are read
again. Every listed file is thus counted in exactly one batch.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from dask_strata import storage
from dask_strata.sources.files import File

KIND, VERSION = "job state", 1
#: A file's size, its modification time, and the columns that its folders give it.
Stamp = list[int | str]


def stamp(file: File) -> Stamp:
    hive = "/".join(f"{name}={value!r}" for name, value, _ in file.hive)
    return [file.size, file.modified, hive]


@dataclass(frozen=True)
class FileBatch:
    number: int
    files: dict[str, Stamp]

    @property
    def name(self) -> str:
        return f"{self.number:06}"


@dataclass(frozen=True)
class JobState:
    batches: list[FileBatch] = field(default_factory=list)
    reading_digest: str = ""
    stages_digest: str = ""

    def save(self, path: Path) -> None:
        storage.save(path, KIND, VERSION, asdict(self), {})

    @classmethod
    def load(cls, path: Path) -> Self:
        meta = storage.load(path, KIND, VERSION).meta
        return cls(**{**meta, "batches": [FileBatch(**batch) for batch in meta["batches"]]})


@dataclass(frozen=True)
class Plan:
    """`kept` batches stand. The files of `again` and of `fresh` are each read as a new batch."""

    kept: list[FileBatch]
    #: Unchanged files whose batch was dropped.
    again: list[File]
    #: New and changed files.
    fresh: list[File]
    changed: list[str]
    deleted: list[str]


def make_plan(state: JobState, files: Sequence[File], reading_digest: str) -> Plan:
    now = {file.name: stamp(file) for file in files}
    seen = {name: known for batch in state.batches for name, known in batch.files.items()}
    kept = [
        batch
        for batch in state.batches
        if state.reading_digest == reading_digest
        and all(now.get(name) == known for name, known in batch.files.items())
    ]
    counted = {name for batch in kept for name in batch.files}
    unread = [file for file in files if file.name not in counted]
    return Plan(
        kept=kept,
        again=[file for file in unread if seen.get(file.name) == now[file.name]],
        fresh=[file for file in unread if seen.get(file.name) != now[file.name]],
        changed=[name for name in now if seen.get(name, now[name]) != now[name]],
        deleted=[name for name in seen if name not in now],
    )
