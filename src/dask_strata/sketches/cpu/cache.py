"""The disk cache of compiled kernels, and our only use of Numba's private interfaces.

Numba's own cache ignores a folder that it cannot write to, fails if there is no other, and keeps
a kernel whose callee has changed. This one reads every folder, and writes to the first that it can.
A file holds one kernel for one signature, and is named by a hash of all that it was built from.
"""

import hashlib
import inspect
import logging
import os
import pickle
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

logger = logging.getLogger(__name__)
HERE = Path(__file__).parent


@dataclass(frozen=True)
class CacheFolder:
    path: Path
    #: It lies where anyone can write. Loading a kernel runs code, so it must be the user's alone.
    temporary: bool = False

    def check(self) -> None:
        if self.temporary and hasattr(os, "getuid"):
            found = self.path.lstat()
            if found.st_uid != os.getuid() or found.st_mode & 0o077:
                raise PermissionError(f"{self.path} is not private to this user")

    def read(self, name: str) -> bytes:
        self.check()
        return (self.path / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        self.path.mkdir(0o700 if self.temporary else 0o777, parents=True, exist_ok=True)
        self.check()
        draft = self.path / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(content)
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)


#: Where this process has found or put its kernels. None stands for one that it could not keep.
_folders_used: set[CacheFolder | None] = set()


def describe_cache() -> dict[str, Any]:
    """Where the kernels used so far are, and whether that is lasting, temporary or nowhere."""
    folders = [folder for folder in _folders_used if folder]
    kind = "temporary" if any(folder.temporary for folder in folders) else "lasting"
    paths = sorted(str(folder.path) for folder in folders)
    return {"folders": paths, "cache": "none" if None in _folders_used else kind}


def cache_folders() -> Iterator[CacheFolder]:
    if numba.config.CACHE_DIR:
        yield _inside(numba.config.CACHE_DIR, "dask-strata")
    else:
        yield CacheFolder(HERE / "__pycache__")
        if chosen := os.environ.get("XDG_CACHE_HOME"):
            yield _inside(chosen, "dask-strata")
        elif os.path.isabs(home := os.path.expanduser("~")):
            yield _inside(home, ".cache/dask-strata")
    with suppress(FileNotFoundError):  # No temporary folder is writable.
        yield _private(tempfile.gettempdir())


def _inside(base: str, name: str) -> CacheFolder:
    # Containers often set HOME or NUMBA_CACHE_DIR to /tmp.
    with suppress(OSError):
        if os.stat(base).st_mode & stat.S_ISVTX:
            return _private(base)
    return CacheFolder(Path(base, name))


def _private(base: str) -> CacheFolder:
    user = os.getuid() if hasattr(os, "getuid") else "kernels"
    return CacheFolder(Path(base, f"dask-strata-{user}"), temporary=True)


class KernelCache(NullCache):  # type: ignore[misc]
    """What a Numba dispatcher asks before it compiles, and tells afterwards."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Read at import: the files may be upgraded under a process that runs the old code.
        self._sources = _digest(HERE), _digest(Path(inspect.getfile(function)))

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        name = self._name(signature, context.codegen())
        for folder in cache_folders():
            try:
                compiled = CompileResult._rebuild(context, *pickle.loads(folder.read(name)))
            except OSError as error:
                logger.debug("No cached kernel in %s: %s", folder.path, error)
            except Exception as error:
                logger.warning("The cached kernel %s is damaged: %r", folder.path / name, error)
            else:
                _folders_used.add(folder)
                return compiled
        _say_once("Compiling kernels on first use. `dask-strata doctor` does this ahead of time.")
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # It holds addresses of this process.
            logger.warning("The kernel %s cannot be cached.", self._function.__qualname__)
            return
        name, content = self._name(signature, compiled.codegen), dumps(compiled._reduce())
        for folder in cache_folders():
            try:
                folder.write(name, content)
            except OSError as error:
                logger.debug("Cannot cache a kernel in %s: %s", folder.path, error)
            else:
                _folders_used.add(folder)
                return
        _folders_used.add(None)
        _say_once("The kernels cannot be cached. Set NUMBA_CACHE_DIR to a writable folder.")

    def _name(self, signature: Any, codegen: Any) -> str:
        function = self._function
        closure = dumps([cell.cell_contents for cell in function.__closure__ or ()])
        tools = sys.implementation.cache_tag, numba.__version__, np.__version__
        target = codegen.magic_tuple(), numba.config.BOUNDSCHECK
        place = function.__module__, function.__code__.co_firstlineno
        key = repr((place, self._sources, closure, signature, tools, target))
        return f"{function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


@cache
def _digest(path: Path) -> str:
    files = sorted(path.glob("*.py")) if path.is_dir() else [path]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _say_once(message: str) -> None:
    logger.warning(message)
