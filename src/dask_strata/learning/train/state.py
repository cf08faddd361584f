"""The weights that one worker rank holds, with their optimisers, average and best copy.

Of the class weights, and of everything shaped like them, a rank holds only its own shard. Arrays
are changed in place and never replaced, because a CUDA graph remembers their addresses.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dask_strata.learning.model.snapshot import TRAINING, ClassRange, Snapshot
from dask_strata.learning.model.warm import WarmStart
from dask_strata.learning.nn.dropout import dropped_share
from dask_strata.learning.nn.network import Network, Weights
from dask_strata.learning.nn.optimiser import Trained
from dask_strata.learning.nn.shampoo import Shampoo
from dask_strata.learning.nn.shards import shard_range
from dask_strata.learning.runtime.group import Group
from dask_strata.learning.runtime.private_torch import copy_each, lerp_each
from dask_strata.learning.train.recipe import Recipe

CLASSES = "classes"

_MOST_DENSE_CODES = 8192
_VECTOR_DECAY = 0.6


class ModelState(ABC):
    """One rank's piece of the model: the latest, the best so far, and their snapshots.

    Attributes
    ----------
    start, stop
        This rank's classes.
    checkpoint_bytes
        Over all ranks. It follows from the shape alone, so that they agree on it.
    """

    checkpoint_bytes: int

    def __init__(self, network: Network, group: Group) -> None:
        self.start, self.stop = shard_range(network.shape.n_classes, group.size, group.rank)
        self._leads = group.rank == 0
        self._best: dict[str, Tensor] | None = None

    @property
    @abstractmethod
    def latest(self) -> Weights:
        """The model as it stands: the running average, where one is kept."""

    @abstractmethod
    def average(self, share: float) -> None:
        """Move the running average this share of the way to the weights."""

    @abstractmethod
    def training_arrays(self) -> dict[str, Tensor]:
        """Return what a checkpoint holds besides the best model."""

    @property
    def best(self) -> Weights:
        return self._best or self.latest

    def keep_as_best(self) -> None:
        if self._best is None:
            self._best = _copy(self.latest)
        else:
            copy_each([*self._best.values()], [*self.latest.values()])

    def forget_best(self) -> None:
        self._best = None

    def model(self, meta: Mapping[str, Any]) -> Snapshot:
        """Return this rank's piece of the best model. Training must be over: it shares memory."""
        return self._piece(meta, self.best, copy=False)

    def checkpoint(self, meta: Mapping[str, Any]) -> Snapshot:
        """Return a copy of this rank's piece of everything."""
        return self._piece(meta, {**self.best, **self.training_arrays()}, copy=True)

    def restore(self, checkpoint: Snapshot, *, has_best: bool) -> None:
        """Take up a checkpoint that any number of shards wrote."""
        if has_best:
            self.keep_as_best()
        self._fill({**(self._best or {}), **self.training_arrays()}, checkpoint)

    def _fill(self, arrays: Weights, checkpoint: Snapshot) -> None:
        by_class = {name: array for name, array in arrays.items() if name.endswith(CLASSES)}
        for name in arrays.keys() - by_class.keys():
            arrays[name].copy_(torch.tensor(checkpoint.body[name]))
        for part in checkpoint.ranges:
            low, high = max(self.start, part.start), min(self.stop, part.stop)
            for name, array in by_class.items() if low < high else ():
                stored = part.arrays[name][low - part.start : high - part.start]
                array[low - self.start : high - self.start] = torch.tensor(stored)

    def _stores(self, name: str) -> bool:
        return self._leads or name.endswith(CLASSES)

    def _piece(self, meta: Mapping[str, Any], arrays: Weights, *, copy: bool) -> Snapshot:
        held = {
            name: array.to("cpu", copy=copy).numpy()
            for name, array in arrays.items()
            if self._stores(name)
        }
        by_class = {name: held.pop(name) for name in list(held) if name.endswith(CLASSES)}
        ranges = [ClassRange(self.start, self.stop, by_class)] if self.start < self.stop else []
        return Snapshot(meta, held, ranges)


class TrainingState(ModelState):
    """One rank's weights.

    Attributes
    ----------
    weights
        All the weights being trained, by name.
    matrices, vectors
        The optimisers of the layers' matrices, and of all other small weights as one flat array.
    dense
        The names of the weights in ``matrices`` and then of those in ``vectors``.
    tables
        The large weights, which are updated by row. ``classes`` ends in a spare row, to which
        masked slots write.
    appearances
        How many sampled steps had each class as a label.
    """

    def __init__(self, network: Network, recipe: Recipe, group: Group, seed: int) -> None:
        super().__init__(network, group)
        self.weights = network.initial_weights(_generator(torch.device("cpu"), seed))
        classes = torch.empty(
            self.stop - self.start + 1, recipe.architecture.embedding, device=network.device
        ).normal_(0, 0.01, generator=_generator(network.device, seed, group.rank + 1))

        large = ["sparse"] if network.shape.n_sparse else []
        large += ["categories"] if sum(network.shape.n_codes) > _MOST_DENSE_CODES else []
        self.tables = {name: Trained(self.weights[name]) for name in large}
        # A vector that needs dropout needs its map held small too.
        decays = {
            f"vector{i}.matrix": _VECTOR_DECAY * dropped_share(recipe.vector_dropout, length)
            for i, length in enumerate(network.shape.vectors)
        }
        self.matrices = {
            name: Shampoo(array, recipe.matrix_rate, decays.get(name, 0.0))
            for name, array in self.weights.items()
            if name.endswith("matrix")
        }
        small = [name for name in self.weights if name not in (*self.tables, *self.matrices)]
        self.dense = [*self.matrices, *small]
        self.vectors = Trained(torch.cat([self.weights[name].flatten() for name in small]))
        parts = self.vectors.weights.split([self.weights[name].numel() for name in small])
        for name, part in zip(small, parts, strict=True):
            self.weights[name] = part.view(network.sizes[name])
        self.tables[CLASSES] = Trained(classes)
        self.weights[CLASSES] = classes[:-1]
        self.appearances = torch.zeros(len(classes), dtype=torch.int32, device=network.device)

        self._average = _copy(self.weights) if recipe.averaged else None
        n_weights = sum(map(math.prod, network.sizes.values()))
        n_weights += network.shape.n_classes * recipe.architecture.embedding
        self.checkpoint_bytes = 4 * n_weights * (5 if recipe.averaged else 4)

    @property
    def latest(self) -> Weights:
        return self._average or self.weights

    def average(self, share: float) -> None:
        if self._average:
            lerp_each([*self._average.values()], [*self.weights.values()], share)

    def shrink(self, factor: float) -> None:
        for array in self.weights.values():
            array.mul_(factor)

    def begin_from(self, start: WarmStart, member: int) -> None:
        """Begin as a member of an earlier model. New classes keep their weights."""
        for name, array in start.body(member, self.weights.keys() - {CLASSES}).items():
            self.weights[name].copy_(torch.tensor(array))
        classes = self.weights[CLASSES]
        old, weights = map(torch.from_numpy, start.classes(member, self.start, self.stop))
        classes[old.to(classes.device)] = weights.to(classes.device)
        self.average(1.0)

    def training_arrays(self) -> dict[str, Tensor]:
        arrays = {f"average.{name}": array for name, array in (self._average or {}).items()}
        arrays[f"appearances.{CLASSES}"] = self.appearances[:-1]
        for name, trained in {"vectors": self.vectors, **self.tables}.items():
            for part, array in trained.parts().items():
                arrays[f"{part}.{name}"] = array[:-1] if name == CLASSES else array
        for name, shampoo in self.matrices.items():
            parts = {"weights": self.weights[name], **shampoo.parts()}
            arrays |= {f"{part}.{name}": array for part, array in parts.items()}
        return {f"{TRAINING}.{name}": array for name, array in arrays.items()}


def _copy(weights: Weights) -> dict[str, Tensor]:
    return {name: array.clone() for name, array in weights.items()}


def _generator(device: torch.device, *seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(np.random.default_rng(seed).integers(2**63)))
