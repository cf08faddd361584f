"""Checks that every form of the softmax must pass, on any device."""

import math

import torch
from learning.ranks import CPU, on_ranks
from torch.nn import functional

from dask_strata.learning.nn.shards import shard_index, shard_range
from dask_strata.learning.nn.softmax import NEVER, Candidates, ShardedSoftmax
from dask_strata.learning.runtime.group import Group

CONFIDENT_LOSSES = [1, 5e-3, 1e-4]


def plain(embeddings, weights, offsets, labels, shares, dtype=torch.float64):
    """The losses and both gradients, with the products in `dtype` as under autocast."""
    leaves = [part.to(dtype, copy=True).requires_grad_() for part in (embeddings, weights)]
    scores = (leaves[0] @ leaves[1].T).to(torch.promote_types(dtype, torch.float32)) + offsets
    losses = functional.cross_entropy(scores, labels, reduction="none")
    return losses.detach(), *torch.autograd.grad(losses, leaves, shares.to(losses.dtype))


def sharded(kind, embeddings, weights, offsets, labels, shares, n_shards, chunk, device=CPU):
    """The same from `kind`, and whether each target scored highest."""

    def work(rank, backend):
        mine = slice(*shard_range(len(weights), n_shards, rank))
        own = weights[mine], offsets[mine], shard_index(labels, len(weights), n_shards, rank)
        candidates = Candidates(*(part.to(device) for part in own))
        rows = embeddings.to(device), shares.to(device)
        softmax = kind(*rows, candidates, Group(backend, device), chunk)
        gradient = torch.zeros_like(weights[mine])
        for where, part in softmax.class_gradients():
            gradient[where] = part.cpu()
        return softmax.losses.cpu(), softmax.embedding_gradient.cpu(), gradient, softmax.correct

    losses, pulls, gradients, correct = zip(*on_ranks(n_shards, work), strict=True)
    return losses[-1], torch.cat(pulls), torch.cat(gradients), correct[-1].cpu()


def error(found, wanted):
    return float((found.double() - wanted).norm() / wanted.norm())


def check_confident_rows(kind, loss, device=CPU):
    """Every row has about this loss. bfloat16 must serve us no worse than it does plain PyTorch."""
    generator = torch.Generator().manual_seed(0)
    weights = functional.normalize(torch.randn(300, 64, generator=generator))
    labels, shares, offsets = torch.arange(0, 288, 3), torch.ones(96), torch.zeros(300)
    lengths = torch.full((96, 1), 10.0)
    for _ in range(30):
        losses = plain(lengths * weights[labels], weights, offsets, labels, shares)[0]
        lengths += (losses / loss).log()[:, None].float()
    problem = weights, offsets, labels, shares
    embeddings = lengths * weights[labels]
    exact, rounded = plain(embeddings, *problem), plain(embeddings, *problem, torch.bfloat16)
    assert math.isclose(exact[0].mean(), loss, rel_tol=0.01)
    found = sharded(kind, embeddings.bfloat16(), *problem, 2, 128, device)
    for ours, theirs, wanted in zip(found, rounded, exact, strict=False):
        assert error(ours, wanted) < min(0.03, 1.5 * error(theirs, wanted))


def check_odd_sizes(kind, n_rows, n_classes, width, scale, n_shards, dtype, device=CPU):
    generator = torch.Generator().manual_seed(n_classes)
    embeddings, weights = (
        (spread * torch.randn(n, width, generator=generator)).bfloat16().float()
        for n, spread in [(n_rows, 1), (n_classes, scale / math.sqrt(width))]
    )
    offsets, shares = (torch.rand(n, generator=generator) for n in (n_classes, n_rows))
    labels = torch.randint(n_classes, (n_rows,), generator=generator)
    # Masked slots fill whole tiles, and a row of padding has no weight.
    offsets[100:290], shares[1] = NEVER, 0
    labels[offsets[labels] == NEVER] = 0
    labels[0] = (weights @ embeddings[0] + offsets).argmax()
    problem = weights, offsets, labels, shares
    *found, correct = sharded(kind, embeddings.to(dtype), *problem, n_shards, 256, device)
    *chunked, truly = sharded(ShardedSoftmax, embeddings, *problem, 1, 50)
    for oracle in plain(embeddings, *problem), chunked:
        for ours, wanted in zip(found, oracle, strict=True):
            assert error(ours, wanted) < (0.005 if dtype == torch.bfloat16 else 1e-4)
    assert correct.equal(truly)


ODD_SIZES = [(6, 2, 5, 1, 3), (132, 601, 64, 3, 1), (30, 700, 200, 3, 2), (12, 70, 16, 100, 2)]
