"""One training step of one worker rank.

It makes three collectives: gather the embeddings, exchange the softmax's sums, and add up the
body's gradients. Without sparse input its shapes are fixed, and it reads nothing back from a GPU.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dask_strata.learning.data.batches import Minibatch
from dask_strata.learning.nn.dropout import Dropout, VectorDropout
from dask_strata.learning.nn.fused_softmax import choose_softmax
from dask_strata.learning.nn.network import Network
from dask_strata.learning.nn.optimiser import AdamW
from dask_strata.learning.nn.ordered import Borders, OrderedLoss
from dask_strata.learning.nn.sampling import sample_classes
from dask_strata.learning.nn.shampoo import is_observed
from dask_strata.learning.nn.softmax import Candidates, ShardedSoftmax
from dask_strata.learning.nn.tables import category_gradient, sparse_gradient, thinned
from dask_strata.learning.runtime.group import Group
from dask_strata.learning.runtime.replay import can_record
from dask_strata.learning.train.recipe import Recipe
from dask_strata.learning.train.state import CLASSES, TrainingState
from dask_strata.learning.train.teacher import Teacher

#: In a warm start, what is added to the scores of classes that have no rows, so that the want of
#: them is no lesson; and of new ones, which have all their rows where the old have about a third.
_UNSEEN, _NEW = -30.0, 1.0
#: There too, a class moves at the full rate only if a batch pulls on it as so many wrong rows do.
#: Otherwise the few old rows would undo what all of them had taught.
_ROWS_TO_MOVE_NEW, _ROWS_TO_MOVE_OLD = 0.1, 10.0


class _Restrained(NamedTuple):
    """By class, what is added to its scores, and what its gradient is multiplied by."""

    offsets: Tensor
    yields: Tensor


@dataclass(frozen=True, eq=False)
class Restraint:
    """What holds a warm start back.

    Attributes
    ----------
    new, unseen
        For each class, whether it is new, and whether it has no rows, real or made up.
    teacher
        The earlier model, if it is to be distilled.
    """

    new: NDArray[np.bool_]
    unseen: NDArray[np.bool_]
    teacher: Teacher | None

    def of_shard(self, start: int, stop: int, device: torch.device) -> _Restrained:
        new, unseen = self.new[start:stop], self.unseen[start:stop]
        offsets = np.where(unseen, _UNSEEN, new * _NEW)
        yields = 1 / np.where(new, _ROWS_TO_MOVE_NEW, _ROWS_TO_MOVE_OLD)
        # A sample may name a spare last row.
        both = np.pad([offsets, yields], ((0, 0), (0, 1)))
        return _Restrained(*torch.tensor(both, dtype=torch.float32, device=device))


def gather_rows(
    embeddings: Tensor, batch: Minibatch, group: Group
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the embeddings, labels and weights of all ranks' rows, in one collective."""
    if group.size == 1:
        return embeddings, batch.labels.long(), batch.weights
    message = torch.cat([embeddings.view(torch.int32), batch.cells[:, -2:]], 1)
    rows = Minibatch(group.gather(message).flatten(0, 1), None)
    return rows.cells[:, :-2].view(torch.float32).contiguous(), rows.labels.long(), rows.weights


class Step:
    """Trains ``state`` on a batch each time it is called.

    Attributes
    ----------
    pace
        The learning rate as a share of its peak. Set it in place before a call.
    replayable
        Whether a CUDA graph can record the step.
    """

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        state: TrainingState,
        group: Group,
        steps_done: int,
        restraint: Restraint | None = None,
    ) -> None:
        self._network, self._recipe, self._state, self._group = network, recipe, state, group
        device = network.device
        self.fixed_shape = device.type == "cuda"
        self.replayable = can_record(device) and not (group.on_host or network.shape.n_sparse)
        self.half = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        self.pace = torch.zeros((), device=device)
        self._count = torch.full((), steps_done, device=device)
        self._sums = torch.zeros(3, device=device)
        self._adamw = AdamW(recipe.weight_decay, device)
        self._dropout = None
        if recipe.dropout and not self.fixed_shape:
            self._dropout = Dropout(recipe.architecture, recipe.dropout)
        self._vector_dropout = None
        if recipe.vector_dropout:
            lengths = network.shape.vectors
            self._vector_dropout = VectorDropout(lengths, recipe.vector_dropout, device)
        self._leaves = {name: array.detach() for name, array in state.weights.items()}
        for name in state.dense:
            self._leaves[name].requires_grad_()
        self._n_classes = state.stop - state.start
        self._n_drawn = math.ceil(recipe.sample_rate * self._n_classes)
        self._restrained = restraint and restraint.of_shard(state.start, state.stop, device)
        self._teacher = restraint and restraint.teacher
        self._borders = Borders(network.shape, device) if network.shape.bin_means else None
        self.softmax = ShardedSoftmax
        if self.half and not self._borders:
            n_scored = min(self._n_classes, self._n_drawn + recipe.batch_size)
            self.softmax = choose_softmax(device, recipe.architecture.embedding, n_scored)

    def __call__(self, batch: Minibatch) -> None:
        self._count += 1
        self._adamw.step.copy_(self._count)
        if batch.bags is not None:
            batch = batch._replace(
                bags=thinned(batch.bags, int(self._count), self._recipe.kept_entries)
            )
        if self._vector_dropout:
            batch = self._vector_dropout(batch, self._count)
        found = self._network.look_up(self._leaves, batch)
        read = {name: found[name].requires_grad_() for name in found if name in self._state.tables}
        masks = self._dropout.masks(len(batch.cells), int(self._count)) if self._dropout else None
        device_type = self._network.device.type
        # A CUDA graph cannot record autocast's cache of converted weights.
        with torch.autocast(device_type, torch.bfloat16, enabled=self.half, cache_enabled=False):
            embeddings = self._network.forward(self._leaves, batch, found, masks).float()
        gathered, labels, weights = gather_rows(embeddings.detach(), batch, self._group)
        total = weights.sum().clamp(min=torch.finfo(torch.float32).tiny)
        pull = self._train_classes(gathered, labels, weights / total)
        if self._teacher:
            lesson = self._teacher.pull(embeddings.detach(), batch)
            pull = pull.addcmul(lesson, (batch.weights / total)[:, None])
        dense = [self._leaves[name] for name in self._state.dense]
        gradients = torch.autograd.grad(embeddings, [*dense, *read.values()], pull)
        torch.mul(self.pace, self._recipe.rate, out=self._adamw.rate)
        self._train_dense(gradients[: len(dense)])
        for name, gradient in zip(read, gradients[len(dense) :], strict=True):
            self._train_table(name, batch, gradient)

    def read_metrics(self) -> tuple[float, float]:
        """Return the loss and accuracy since the last reading. This waits for the device."""
        loss, correct, weight = self._sums.tolist()
        self._sums.zero_()
        return loss / (weight or 1), correct / (weight or 1)

    def _train_classes(self, embeddings: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
        """Update this shard's class weights, and return the gradient of this rank's embeddings."""
        candidates, rows = self._candidates(labels)
        softmax: ShardedSoftmax | OrderedLoss
        if self._borders:
            own = candidates.weights
            softmax = OrderedLoss(embeddings, labels, shares, own, self._borders, self._group)
        else:
            rounded = embeddings.bfloat16() if self.half else embeddings
            softmax = self.softmax(rounded, shares, candidates, self._group)
        figures = torch.stack([softmax.losses, softmax.correct, torch.ones_like(shares)])
        self._sums.addmv_(figures, shares)
        torch.mul(self.pace, self._recipe.class_rate, out=self._adamw.rate)
        for chunk, gradient in softmax.class_gradients():
            where = chunk if rows is None else rows[chunk]
            slight = 0.0
            if self._restrained:
                gradient, slight = gradient * self._restrained.yields[where, None], 1 / len(labels)
            self._adamw.update(self._state.tables[CLASSES], gradient, where, slight)
        return softmax.embedding_gradient

    def _candidates(self, labels: Tensor) -> tuple[Candidates, Tensor | None]:
        """Return the classes to score, and their rows in the shard unless that is all of them."""
        state = self._state
        targets = torch.where(labels < state.stop, labels - state.start, -1).clamp(min=-1)
        if self._n_drawn >= self._n_classes:
            offsets = self._restrained.offsets[:-1] if self._restrained else None
            return Candidates(state.weights[CLASSES], offsets, targets), None
        rows, offsets, places = sample_classes(
            targets, state.appearances, self._n_drawn, self._count, fixed_shape=self.fixed_shape
        )
        if self._restrained:
            offsets = offsets + self._restrained.offsets.index_select(0, rows)
        weights = state.tables[CLASSES].weights.index_select(0, rows)
        return Candidates(weights, offsets, places), rows

    def _train_dense(self, gradients: tuple[Tensor, ...]) -> None:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        self._group.add_up(flat)
        # A graph replays one fixed list of operations.
        observe = self.fixed_shape or is_observed(int(self._count) - 1, flat.device)
        at = 0
        for shampoo, own in zip(self._state.matrices.values(), gradients, strict=False):
            shampoo.update(flat[at : at + own.numel()].view(own.shape), self.pace, observe=observe)
            at += own.numel()
        self._adamw.update(self._state.vectors, flat[at:], slice(None))

    def _train_table(self, name: str, batch: Minibatch, gradient: Tensor) -> None:
        if name == "sparse" and batch.bags is not None:
            rows, sums = sparse_gradient(batch.bags, gradient.contiguous(), self._group)
        else:
            read = self._network.category_rows(batch)
            rows, sums = category_gradient(read, gradient.contiguous(), self._group)
        self._adamw.update(self._state.tables[name], sums, rows)
