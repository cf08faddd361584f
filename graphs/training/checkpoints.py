"""The client's side of checkpoints: fetching the ranks' pieces, and keeping the last whole one."""

from collections.abc import Mapping
from typing import Any

from dask_strata.graphs.training import worker_rank
from dask_strata.graphs.training.executors import Call
from dask_strata.graphs.training.gang import Gang
from dask_strata.learning.data.encoding import Encoder
from dask_strata.learning.model.checkpoints import Checkpoint, CheckpointFolder
from dask_strata.learning.model.snapshot import Snapshot


class CheckpointCollector:
    """With a folder, a piece only says where its class weights are, and they never come here.

    Attributes
    ----------
    latest
        The last whole checkpoint.
    _found
        The checkpoint that was in the folder, until `begin` takes it up.
    _asked, _fetching
        The gang and the step that were last asked for, and the pieces that are on their way.
    """

    def __init__(self, folder: CheckpointFolder | None) -> None:
        self._folder = folder
        self._found = None if folder is None else folder.latest()
        self.latest: Snapshot | None = None
        self._asked: tuple[str, int] | None = None
        self._fetching: list[Call] = []

    @property
    def step(self) -> int | None:
        return None if self.latest is None else int(self.latest.meta["step"])

    def begin(self, encoder: Encoder, facts: Mapping[str, Any]) -> Encoder:
        """Take up the folder's checkpoint, if there is one. Returns the encoder to train with."""
        if self._folder is not None and self._found is not None:
            self._folder.check_same_fit(self._found, facts)
            encoder, self.latest, facts = (
                self._found.encoder,
                self._found.snapshot,
                self._found.facts,
            )
        self._encoder, self._facts, self._found = encoder, facts, None
        return encoder

    def poll(self, gang: Gang) -> None:
        """Keep a checkpoint that has arrived, and ask for a newer one. Never waits for a rank."""
        if self._asked is not None and self._asked[0] != gang.id:
            self._fetching = []
        if self._fetching and all(call.done() for call in self._fetching):
            pieces = [None if call.exception() else call.result() for call in self._fetching]
            self._fetching = []
            if all(piece is not None for piece in pieces):
                self._keep(gang, Snapshot.join(pieces))  # type: ignore[arg-type]
        step = gang.checkpoint_step
        if not self._fetching and step is not None and (gang.id, step) != self._asked:
            self._asked = (gang.id, step)
            self._fetching = gang.call(
                "train_checkpoint", worker_rank.collect, [step] * len(gang.specs)
            )

    def _keep(self, gang: Gang, snapshot: Snapshot) -> None:
        if self._folder is not None:
            self._folder.commit(gang.id, Checkpoint(self._encoder, snapshot, self._facts))
        self.latest = snapshot
