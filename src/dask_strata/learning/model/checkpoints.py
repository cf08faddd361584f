"""A fit's `checkpoint_dir`: its latest checkpoint while it runs, and its model once it has ended.

Worker ranks write their class weights, and the client then adds the manifest. Each checkpoint has a
folder of its own, so that one being written never touches the last whole one.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from fsspec.implementations.local import LocalFileSystem

from dask_strata import atomic, storage
from dask_strata.errors import FileAccessError, InvalidValueError, OccupiedPathError
from dask_strata.learning.data.encoding import Encoder
from dask_strata.learning.data.routing import Holdout
from dask_strata.learning.model import fitted as model
from dask_strata.learning.model import migrations, stored
from dask_strata.learning.model.snapshot import TRAINING, Snapshot

KIND = "classifier checkpoint"
VERSION = 5
_MODEL = "model"
_CHECKPOINT = re.compile(r"checkpoint-([0-9a-f]{16})-(\d+)")
_ELIGIBLE, _HOMES, _GROUPS, _CHECKSUMS = (
    f"{TRAINING}.holdout.{name}" for name in ("eligible", "homes", "groups", "order")
)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    encoder: Encoder
    snapshot: Snapshot
    #: What the fit was of. Only the same fit may resume it.
    facts: Mapping[str, Any]
    #: What chose the validation rows, or None if the fit that resumes is to choose them.
    holdout: Holdout | None
    #: By partition, a checksum of the order of its labels.
    checksums: dict[int, int]

    def save(self, path: str) -> None:
        assert self.holdout is not None
        body = {**self.snapshot.body, _ELIGIBLE: self.holdout.eligible, _HOMES: self.holdout.homes}
        body[_CHECKSUMS] = np.array(list(self.checksums.items()), np.int64)
        if self.holdout.groups is not None:
            body[_GROUPS] = self.holdout.groups
        meta, contents = self.encoder.pack()
        meta["fit"] = {**self.facts, "holdout_rate": self.holdout.rate}
        stored.save(path, KIND, VERSION, replace(self.snapshot, body=body), meta, contents)

    @classmethod
    def load(cls, path: str) -> Self:
        found = migrations.checkpoint(stored.load(path, KIND, VERSION))
        encoder, snapshot = Encoder.unpack(found.meta, found), stored.restore(found)
        facts, body = found.meta["fit"], snapshot.body
        if facts["holdout_rate"] is None:
            return cls(encoder, snapshot, facts, None, {})
        holdout = Holdout(facts["holdout_rate"], body[_ELIGIBLE], body[_HOMES], body.get(_GROUPS))
        return cls(encoder, snapshot, facts, holdout, dict(body[_CHECKSUMS].tolist()))


def model_path(path: storage.PathLike) -> str:
    """`path`, or the folder of its model if it is a `checkpoint_dir`."""
    fs, root = storage.located(path)
    with atomic.reading(path):
        inside = not fs.exists(f"{root}/{storage.MANIFEST}") and fs.isdir(f"{root}/{_MODEL}")
    return f"{os.fspath(path).rstrip('/')}/{_MODEL}" if inside else os.fspath(path)


def check_model_folder(path: storage.PathLike, checkpoint_dir: str | None, overwrite: bool) -> None:
    """Refuse, before a fit, a place where its model could not be saved afterwards."""
    fs, root = storage.located(path)
    if not storage.holds(path, model.KIND):
        if storage.holds(model_path(path), model.KIND) or _checkpoints(fs, root):
            raise OccupiedPathError(
                f"{os.fspath(path)} holds a model or the checkpoints of a fit, as a checkpoint_dir "
                "does. Choose another path."
            )
        if checkpoint_dir is not None and atomic.lies_in(checkpoint_dir, path):
            raise OccupiedPathError(
                f"The checkpoints would be in {os.fspath(path)}, where the model is to be saved. "
                "Give each a folder of its own."
            )
    elif not overwrite:
        raise OccupiedPathError(
            f"{os.fspath(path)} holds a model. Choose another path, or drop --no-overwrite."
        )
    storage.check_writable(path, model.KIND)
    if checkpoint_dir is not None:
        CheckpointFolder(checkpoint_dir)


class CheckpointFolder:
    def __init__(self, path: storage.PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidValueError(f"checkpoint_dir must be a path or None, not {path!r}.")
        self._fs, self._root = storage.located(path)
        # Workers have other working directories.
        is_local = isinstance(self._fs, LocalFileSystem)
        self.path: str = self._root if is_local else os.fspath(path).rstrip("/")
        self.model_folder = f"{self.path}/{_MODEL}"
        with atomic.writing(f"checkpoint_dir {self.path}"):
            if self._fs.exists(f"{self._root}/{storage.MANIFEST}"):
                raise OccupiedPathError(
                    f"{self.path} was written by save. Give checkpoint_dir a folder of its own."
                )
            atomic.make_folder(self._fs, self._root)
            atomic.check_creatable(self.path)
        storage.check_writable(self.model_folder, model.KIND)

    def prefix(self, gang: str) -> str:
        """With a step added, the folder of a checkpoint by this gang."""
        return f"{self.path}/checkpoint-{gang}-"

    def latest(self) -> Checkpoint | None:
        for _, name in sorted(_checkpoints(self._fs, self._root), reverse=True):
            if self._fs.exists(f"{self._root}/{name}/{storage.MANIFEST}"):
                return Checkpoint.load(f"{self.path}/{name}")
        return None

    def check_same_fit(self, checkpoint: Checkpoint, facts: Mapping[str, Any]) -> None:
        """Refuse a checkpoint that differs in a fact that both fits know."""
        for name, value in facts.items():
            if checkpoint.facts.get(name, value) != value:
                self.refuse(name)

    def refuse(self, difference: str) -> None:
        raise InvalidValueError(
            f"checkpoint_dir {self.path} holds an unfinished fit that differs in its "
            f"{difference}. Run that fit again, remove the folder, or choose another."
        )

    def commit(self, gang: str, checkpoint: Checkpoint) -> None:
        """Make whole a checkpoint whose class weights are written, and remove earlier ones."""
        step = checkpoint.snapshot.meta["step"]
        self._check_reachable(checkpoint.snapshot)
        checkpoint.save(f"{self.prefix(gang)}{step}")
        self._clear(before=step)

    def finish(self, fitted: model.Model, meta: Mapping[str, Any]) -> model.Model:
        """Make whole the fit's model, which then takes the place of its checkpoints."""
        self._check_reachable(fitted.snapshot)
        fitted.save(self.model_folder, meta)
        snapshot = stored.restore(stored.load(self.model_folder, model.KIND, model.VERSION))
        self._clear()
        return model.Model(fitted.encoder, snapshot).gathered_if_small()

    def _check_reachable(self, snapshot: Snapshot) -> None:
        """Refuse class weights that were written to a disk that this process does not see."""
        self._fs.invalidate_cache()
        for part in snapshot.ranges:
            assert isinstance(part.arrays, stored.StoredArrays)
            name = next(iter(part.arrays.parts.values()))["file"]
            with atomic.reading(self.path):
                is_seen = self._fs.exists(f"{part.arrays.folder}/{name}")
            if not is_seen:
                raise FileAccessError(
                    f"The client does not see what a worker wrote to {self.path}. checkpoint_dir "
                    "must be on storage that the client and all workers share."
                )

    def _clear(self, before: float = float("inf")) -> None:
        for step, name in _checkpoints(self._fs, self._root):
            if step < before:
                storage.discard(f"{self.path}/{name}", KIND)


def _checkpoints(fs: Any, root: str) -> list[tuple[int, str]]:
    with atomic.reading(root):
        found = map(_CHECKPOINT.fullmatch, atomic.entries(fs, root))
    return [(int(match[2]), match[0]) for match in found if match]
