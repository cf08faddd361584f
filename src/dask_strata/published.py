"""Following a job's `current` in an object store, which has no links.

`OUTPUT/current` is a small object that names a version, and `OUTPUT/versions/NAME` lists that
version's objects. Each object lies in `OUTPUT/_objects/NAME/` of the version that wrote it, and
never changes. So a path through `current` or a version means what it does on a disk.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from fsspec.utils import glob_translate

from dask_strata import object_stores
from dask_strata.errors import InvalidValueError, MissingFileError

#: Hidden, so that no tool that is given the output takes several versions' codes for one table.
OBJECTS = "_objects"
#: The number of a version is one more than that of the version which it was built on.
NAME = re.compile(r"([0-9]{6,})-[0-9]{8}T[0-9]{6}\.[0-9]{6}Z-[0-9a-f]{8}")
_THROUGH = re.compile(rf"(?P<root>.+)/(current|versions/(?P<name>{NAME.pattern}))(?P<rest>/.*|)")
_POINTER, _LISTING, _FORMAT = "job pointer", "job version", 1
_MOST_POINTER_BYTES = 2**14


class Entry(NamedTuple):
    #: The version that wrote the object.
    writer: str
    size: int


@dataclass(frozen=True)
class Version:
    #: The job's output, as a path within its file system.
    root: str
    name: str
    #: By their paths within the version.
    entries: Mapping[str, Entry]

    @classmethod
    def load(cls, fs: Any, root: str, name: str) -> Self:
        path = f"{root}/versions/{name}"
        try:
            body = _parsed(object_stores.get(fs, path), _LISTING, path)
        except FileNotFoundError:
            raise MissingFileError(
                f"The version {path} is gone. A job keeps its last two, so read through current."
            ) from None
        if not body:
            raise InvalidValueError(f"{path} is damaged: it does not list a job's version.")
        return cls(root, name, {key: Entry(*entry) for key, entry in body["objects"].items()})

    def save(self, fs: Any) -> None:
        fs.pipe_file(f"{self.root}/versions/{self.name}", _encoded(_LISTING, objects=self.entries))

    def path_of(self, name: str) -> str:
        return f"{self.root}/{OBJECTS}/{self.entries[name].writer}/{name}"

    def matching(self, pattern: str) -> list[str]:
        """The entries that are, or lie in, what a path or a glob within the version names."""
        wanted = re.compile(glob_translate(pattern).removesuffix(r"\Z") + r"(/|\Z)")
        return [name for name in self.entries if not pattern or wanted.match(name)]

    def folder_of(self, name: str) -> str | None:
        """Where a stored thing lies. One version wrote all of it."""
        inside = next((own for own in self.entries if own.startswith(f"{name}/")), None)
        return inside and f"{self.root}/{OBJECTS}/{self.entries[inside].writer}/{name}"


def pointer(names: list[str]) -> bytes:
    """What `current` holds: the published version, and some before it, the latest first."""
    return _encoded(_POINTER, version=names[0], earlier=names[1:])


def pointed_at(fs: Any, root: str) -> list[str]:
    """What `pointer` was given, or nothing if `current` is no pointer."""
    path = f"{root}/current"
    body = _parsed(fs.cat_file(path, start=0, end=_MOST_POINTER_BYTES), _POINTER, path)
    return [body["version"], *body["earlier"]] if body else []


def version_at(fs: Any, path: str) -> tuple[Version, str] | None:
    """The version that a path leads into, if any, and the rest of the path."""
    if not (object_stores.is_store(fs) and (steps := _THROUGH.fullmatch(path))):
        return None
    try:
        with object_stores.os_errors():
            names = [steps["name"]] if steps["name"] else pointed_at(fs, steps["root"])
    except ConnectionError:
        raise
    except OSError:  # An ordinary folder of that name is missing, denied or empty as an object.
        return None
    return (Version.load(fs, steps["root"], names[0]), steps["rest"].strip("/")) if names else None


def followed(fs: Any, path: str) -> str | None:
    """The URL of the stored thing that `path` names in a job's version, if it does."""
    found = version_at(fs, path)
    folder = found[0].folder_of(found[1]) if found else None
    return folder and str(fs.unstrip_protocol(folder))


def _encoded(kind: str, **body: Any) -> bytes:
    return json.dumps({"kind": kind, "format_version": _FORMAT, **body}).encode()


def _parsed(data: bytes, kind: str, path: str) -> dict[str, Any]:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(body, dict) or body.get("kind") != kind:
        return {}
    if body["format_version"] > _FORMAT:
        raise InvalidValueError(f"{path} is of a newer format. Upgrade dask-strata.")
    return body
