"""Softmax cross-entropy over classes that are spread across worker ranks.

Scores exist a few chunks of classes at a time. A first pass finds each row's log-sum-exp and its
expected class vector on this shard. One exchange of those, whose size does not depend on the
number of classes, gives the loss and the embeddings' gradient. A second pass gives the gradient of
the class weights, which never leave their rank.

Both passes cover only a row's *rivals*: the classes other than its target. The target's part is
added in full precision. Inside a rounded product, its probability near 1 would cancel against its
label, and leave a confident row with rounding error for a gradient.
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
#: Tensor cores run at full speed only on multiples of this.
_ALIGNMENT = 64


def chunk_classes(n_rows: int, device: torch.device) -> int:
    """Return how many classes to score at once: a cache's worth on a CPU, 2**26 scores on a GPU."""
    # Each chunk also costs a few passes over the embeddings, which narrow chunks would not repay.
    n_scores = 2**18 if device.type == "cpu" else 2**26
    return max(512, n_scores // max(n_rows, 1) // _ALIGNMENT * _ALIGNMENT)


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


class Rivals(NamedTuple):
    """For each row, over its rivals on one shard: log-sum-exp, top score and expected vector."""

    log_sum: Tensor
    top: Tensor
    expected: Tensor


class ShardedSoftmax:
    """One step's loss and gradients. Building it is a collective.

    Parameters
    ----------
    embeddings
        The rows of all ranks, an equal number from each, in the type to multiply in.
    shares
        Each row's weight in the loss.
    chunk
        How many classes to take at once. By default, what suits the device.

    Attributes
    ----------
    losses, correct
        For the rows of all ranks: the cross-entropy, and whether the target scored highest.
    embedding_gradient
        For this rank's rows.
    """

    def __init__(
        self,
        embeddings: Tensor,
        shares: Tensor,
        candidates: Candidates,
        group: Group,
        chunk: int | None = None,
    ) -> None:
        self._embeddings, self._shares, self._candidates = embeddings, shares, candidates
        weights, offsets, targets = candidates
        n, chunk = len(weights), chunk or self._usual_chunk()
        self._chunks = [slice(at, min(at + chunk, n)) for at in range(0, n, chunk)]
        if n:
            at, here = targets.clamp(min=0), targets >= 0
            wanted = weights.index_select(0, at) * here[:, None]
            score = (embeddings * wanted).sum(1)
            if offsets is not None:
                score += offsets.index_select(0, at) * here
            rivals = self._first_pass()
        else:
            wanted, score = shares.new_zeros(embeddings.shape), torch.zeros_like(shares)
            rivals = Rivals(score + NEVER, score + NEVER, wanted)

        figures = torch.stack([rivals.log_sum, rivals.top, score])
        figures, vectors = _exchange(figures, torch.stack([rivals.expected, wanted]), group)
        log_sums, tops, scores = figures.unbind(1)
        target = scores.sum(0)
        odds = (log_sums.logsumexp(0) if group.size > 1 else log_sums[0]) - target
        self.losses, self._missed = functional.softplus(odds, threshold=40), odds.sigmoid()
        self._log_sum = target + self.losses
        self.correct = target >= tops.amax(0)

        mine = slice(group.rank * vectors.shape[2], (group.rank + 1) * vectors.shape[2])
        mass = (log_sums[:, mine] - self._log_sum[mine]).exp().unsqueeze(2)
        gradient = (mass * vectors[:, 0]).addcmul_(
            self._missed[mine, None], vectors[:, 1], value=-1
        )
        self.embedding_gradient = gradient.sum(0) * shares[mine, None]

    def class_gradients(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk of the candidates with its gradient. It may be updated at once."""
        if not self._chunks:
            return
        pulls = self._embeddings * (self._shares * self._missed)[:, None]
        for chunk, gradient in self._second_pass():
            at, inside = self._targets_in(chunk)
            yield chunk, gradient.index_add_(0, at, pulls * inside[:, None], alpha=-1)

    def _usual_chunk(self) -> int:
        return chunk_classes(len(self._embeddings), self._embeddings.device)

    def _first_pass(self) -> Rivals:
        self._chunk_log_sums: list[Tensor] = []
        self._kept: deque[Tensor] = deque(maxlen=_KEPT_CHUNKS)
        dtype = self._shares.dtype
        for chunk in self._chunks:
            scores, vectors = self._scores(chunk)
            chances = scores.softmax(1)
            self._kept.append(chances)
            highest = scores.amax(1).to(dtype)
            # Cheaper than logsumexp, which would take every exponential again.
            chunk_log_sum = highest - chances.amax(1).to(dtype).log()
            self._chunk_log_sums.append(chunk_log_sum)
            mean = (chances @ vectors).to(dtype)
            if chunk.start == 0:
                log_sum, top, expected = chunk_log_sum, highest, mean
            else:
                log_sum, top = torch.logaddexp(log_sum, chunk_log_sum), top.maximum(highest)
                expected = expected.lerp(mean, (chunk_log_sum - log_sum).exp()[:, None])
        return Rivals(log_sum, top, expected)

    def _second_pass(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk with the gradient that it has as a rival."""
        # Backwards, because the last chunks' probabilities are still at hand.
        for chunk in reversed(self._chunks):
            chances = self._kept.pop() if self._kept else self._scores(chunk)[0].softmax(1)
            mass = (self._chunk_log_sums.pop() - self._log_sum).exp() * self._shares
            gradient = chances.T @ (self._embeddings * mass[:, None]).to(chances.dtype)
            yield chunk, gradient[: chunk.stop - chunk.start].to(mass.dtype)

    def _scores(self, chunk: slice) -> tuple[Tensor, Tensor]:
        """Return the rivals' scores, and the vectors that gave them."""
        weights, offsets, _ = self._candidates
        vectors = weights[chunk].to(self._embeddings.dtype)
        bias = None if offsets is None else offsets[chunk].to(vectors.dtype)
        if vectors.dtype == torch.bfloat16 and (spare := -len(vectors) % _ALIGNMENT):
            bias = vectors.new_zeros(len(vectors)) if bias is None else bias
            bias = functional.pad(bias, (0, spare), value=NEVER)
            vectors = functional.pad(vectors, (0, 0, 0, spare))
        scores = functional.linear(self._embeddings, vectors, bias)
        at, inside = (part[:, None] for part in self._targets_in(chunk))
        return scores.scatter_(1, at, scores.gather(1, at).masked_fill_(inside, NEVER)), vectors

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
