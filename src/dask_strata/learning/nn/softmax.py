"""Softmax cross-entropy over classes that are spread across worker ranks.

Scores exist a few chunks of classes at a time. A first pass finds each row's log-sum-exp and its
expected class vector on this shard. One exchange of those, whose size does not depend on the
number of classes, gives the loss and the embeddings' gradient. A second pass gives the gradient of
the class weights, which never leave their rank.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dask_strata.learning.runtime.group import Group

NEVER = -1e30
"""The score of a masked class. It is finite, so that a chunk of masked classes gives no NaN."""

_KEPT_CHUNKS = 12


def chunk_classes(n_rows: int, device: torch.device) -> int:
    """Return how many classes to score at once: a cache's worth on a CPU, 2**26 scores on a GPU."""
    # Each chunk also costs a few passes over the embeddings, which narrow chunks would not repay.
    return max(512, (2**18 if device.type == "cpu" else 2**26) // max(n_rows, 1) // 64 * 64)


class Candidates(NamedTuple):
    """The classes of one shard that a step scores.

    Attributes
    ----------
    weights
        Classes x embedding width.
    offsets
        Added to each class's scores, if given.
    targets
        For each row of all ranks, its class's position in ``weights``, or -1 if it is not here.
    """

    weights: Tensor
    offsets: Tensor | None
    targets: Tensor


class ShardedSoftmax:
    """One step's loss and gradients. Building it is a collective.

    Parameters
    ----------
    embeddings
        The rows of all ranks, an equal number from each, in the type to multiply in.
    shares
        Each row's weight in the loss.

    Attributes
    ----------
    losses, correct
        For the rows of all ranks: the cross-entropy, and whether the target scored highest.
    embedding_gradient
        For this rank's rows.
    """

    def __init__(
        self, embeddings: Tensor, shares: Tensor, candidates: Candidates, group: Group, chunk: int
    ) -> None:
        self._embeddings, self._shares, self._candidates = embeddings, shares, candidates
        n = len(candidates.weights)
        self._chunks = [slice(at, min(at + chunk, n)) for at in range(0, n, chunk)]
        self._chunk_log_sums: list[Tensor] = []
        self._kept: deque[Tensor] = deque(maxlen=_KEPT_CHUNKS)

        figures, vectors = _exchange(*self._first_pass(), group)
        log_sums, tops, targets = figures.unbind(1)
        self._log_sum = log_sums.logsumexp(0) if group.size > 1 else log_sums[0]
        target = targets.sum(0)
        self.losses = self._log_sum - target
        self.correct = target >= tops.amax(0)

        mine = slice(group.rank * vectors.shape[2], (group.rank + 1) * vectors.shape[2])
        mass = (log_sums[:, mine] - self._log_sum[mine]).exp().unsqueeze(2)
        gradient = (mass * vectors[:, 0] - vectors[:, 1]).sum(0)
        self.embedding_gradient = gradient * shares[mine, None]

    def class_gradients(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk of the candidates with its gradient. It may be updated at once."""
        pulls = self._embeddings * self._shares[:, None]
        # Backwards, because the last chunks' probabilities are still at hand.
        for chunk, log_sum in zip(self._chunks[::-1], self._chunk_log_sums[::-1], strict=True):
            chances = self._kept.pop() if self._kept else self._scores(chunk).softmax(1)
            mass = (log_sum - self._log_sum).exp()
            gradient = (chances.T @ (pulls * mass[:, None]).to(chances.dtype)).to(pulls.dtype)
            at, inside = self._targets_in(chunk)
            yield chunk, gradient.index_add_(0, at, pulls * inside[:, None], alpha=-1)

    def _first_pass(self) -> tuple[Tensor, Tensor]:
        """Return (log-sum-exp, top score, target score) and (expected, target) class vectors."""
        weights, _, targets = self._candidates
        log_sum = top = torch.full_like(self._shares, NEVER)
        target = torch.zeros_like(self._shares)
        expected = wanted = self._shares.new_zeros(self._embeddings.shape)
        for chunk in self._chunks:
            scores = self._scores(chunk)
            chances = scores.softmax(1)
            self._kept.append(chances)
            highest = scores.amax(1).to(top.dtype)
            # Cheaper than logsumexp, which would take every exponential again.
            chunk_log_sum = highest - chances.amax(1).to(top.dtype).log()
            self._chunk_log_sums.append(chunk_log_sum)
            at, inside = self._targets_in(chunk)
            target = torch.where(inside, scores.gather(1, at[:, None])[:, 0], target)
            mean = (chances @ weights[chunk].to(chances.dtype)).to(top.dtype)
            if chunk.start == 0:
                log_sum, top, expected = chunk_log_sum, highest, mean
            else:
                log_sum, top = torch.logaddexp(log_sum, chunk_log_sum), top.maximum(highest)
                expected = expected.lerp(mean, (chunk_log_sum - log_sum).exp()[:, None])
        if self._chunks:
            wanted = weights.index_select(0, targets.clamp(min=0)) * (targets >= 0)[:, None]
        return torch.stack([log_sum, top, target]), torch.stack([expected, wanted])

    def _scores(self, chunk: slice) -> Tensor:
        weights, offsets, _ = self._candidates
        vectors = weights[chunk].to(self._embeddings.dtype)
        bias = None if offsets is None else offsets[chunk].to(vectors.dtype)
        return functional.linear(self._embeddings, vectors, bias)

    def _targets_in(self, chunk: slice) -> tuple[Tensor, Tensor]:
        """Return a valid position in the chunk for every row, and whether it is the target."""
        at = self._candidates.targets - chunk.start
        valid = at.clamp(0, chunk.stop - chunk.start - 1)
        return valid, valid == at


def _exchange(figures: Tensor, vectors: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """Return, by shard, the figures of all rows and the vectors of this rank's rows."""
    if group.size == 1:
        return figures[None], vectors[None]
    by_rank = vectors.unflatten(1, (group.size, -1)).transpose(0, 1)
    message = torch.cat([figures.view(1, -1).expand(group.size, -1), by_rank.flatten(1)], 1)
    received = group.swap(message)
    return (
        received[:, : figures.numel()].unflatten(1, figures.shape),
        received[:, figures.numel() :].unflatten(1, by_rank.shape[1:]),
    )
