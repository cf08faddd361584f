"""An ensemble for a small problem: each worker rank trains a network of its own on all the rows.

A small step is too short to share, so ranks exchange weights only to validate and to checkpoint.
The model scores the members' embeddings, side by side, against their class weights, side by side.
That is the mean of their scores, and it is sharded by class as any other model is.
Ranks beyond the most members train too, to keep in step, but add only their share of validation.
"""

import torch
from torch import Tensor

from dask_strata.learning.model.snapshot import Snapshot, member_name
from dask_strata.learning.nn.network import Network, Weights
from dask_strata.learning.runtime.group import Group
from dask_strata.learning.train.state import CLASSES, ModelState, TrainingState

_MEMBER = ".member"


class EnsembleState(ModelState):
    """The model that the ranks' own states make up. All that reads `latest` is a collective."""

    def __init__(self, own: TrainingState, network: Network, group: Group) -> None:
        super().__init__(network, group)
        self._own, self._group, self._members = own, group, network.architecture.members
        self._gathered: Weights | None = None
        self.checkpoint_bytes = own.checkpoint_bytes * self._members

    @property
    def latest(self) -> Weights:
        if self._gathered is None:
            self._gathered = self._gather(self._own.latest)
        return self._gathered

    def average(self, share: float) -> None:
        self._own.average(share)
        self._gathered = None

    def training_arrays(self) -> dict[str, Tensor]:
        own = self._own.training_arrays() if self._group.rank < self._members else {}
        return {f"{name}{_MEMBER}{self._group.rank}": array for name, array in own.items()}

    def restore(self, checkpoint: Snapshot, *, has_best: bool) -> None:
        """Ranks beyond the checkpoint's members begin as copies of them."""
        member = self._group.rank % checkpoint.meta["architecture"]["members"]
        for name, array in self._own.training_arrays().items():
            array.copy_(torch.tensor(checkpoint.body[f"{name}{_MEMBER}{member}"]))
        if has_best:
            self.keep_as_best()
        self._fill(self._best or {}, checkpoint)

    def _stores(self, name: str) -> bool:
        return _MEMBER in name or super()._stores(name)

    def _gather(self, own: Weights) -> Weights:
        flat = torch.cat([array.flatten() for array in own.values()])
        lengths = [array.numel() for array in own.values()]
        weights, classes = {}, []
        for member, row in enumerate(self._group.gather_first(flat, self._members)):
            for (name, like), part in zip(own.items(), row.split(lengths), strict=True):
                weights[member_name(member, name)] = part.view_as(like)
            classes.append(weights.pop(member_name(member, CLASSES))[self.start : self.stop])
        return {**weights, CLASSES: torch.cat(classes, 1) / self._members}
