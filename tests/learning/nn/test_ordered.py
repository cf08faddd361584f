import numpy as np
import pytest
import torch
from learning.ranks import CPU, on_ranks

from dask_strata.learning.data.levels import LEVELS
from dask_strata.learning.data.rows import Shape
from dask_strata.learning.nn.ordered import Borders, OrderedCounts, OrderedLoss
from dask_strata.learning.nn.shards import shard_range
from dask_strata.learning.runtime.group import Group

MEANS, SHARES = (-3.0, 0.0, 0.5, 4.0), (0.1, 0.4, 0.3, 0.2)
BORDERS = Borders(Shape(4, bin_means=MEANS, bin_shares=SHARES), CPU)


def plain_losses(chances, labels):
    """The log loss over the borders, and the CRPS as E|X - y| - E|X - X'| / 2."""
    means = torch.tensor(MEANS)
    apart = (means[:, None] - means).abs()
    crps = (chances * apart[labels]).sum(1) - ((chances @ apart) * chances).sum(1) / 2
    below = chances.cumsum(1)[:, :-1]
    is_below = (labels[:, None] <= torch.arange(3)).float()
    logs = torch.nn.functional.binary_cross_entropy(below, is_below, reduction="none").sum(1)
    return torch.stack([logs, crps])


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_loss_and_gradients_over_shards_equal_plain_pytorchs(size):
    random = torch.Generator().manual_seed(0)
    rows, bins = (torch.randn(n, 5, generator=random, requires_grad=True) for n in (12, 4))
    labels, shares = torch.arange(12) % 4, torch.rand(12, generator=random)
    guess = plain_losses(torch.tensor([SHARES] * 4), torch.arange(4)) @ torch.tensor(SHARES)
    wanted = (plain_losses((rows @ bins.T).softmax(1), labels) / guess[:, None]).mean(0)
    (wanted @ shares).backward()

    def work(rank, backend):
        own = bins.detach()[slice(*shard_range(4, size, rank))]
        return OrderedLoss(rows.detach(), labels, shares, own, BORDERS, Group(backend, CPU))

    found = on_ranks(size, work)
    close = {"atol": 1e-4, "rtol": 1e-3}
    for each in found:
        torch.testing.assert_close(each.losses, wanted.detach(), **close)
    torch.testing.assert_close(torch.cat([f.embedding_gradient for f in found]), rows.grad, **close)
    by_bin = torch.cat([gradient for each in found for _, gradient in each.class_gradients()])
    torch.testing.assert_close(by_bin, bins.grad, **close)


@pytest.mark.parametrize("temperature", [0.8, 1.7])
def test_validation_finds_the_temperature_that_drew_the_labels(temperature):
    random = torch.Generator().manual_seed(0)
    scores = 2 * torch.randn(20_000, 4, generator=random)
    chances = (scores / temperature).softmax(1)
    labels = torch.multinomial(chances, 1, generator=random)[:, 0]
    counts = OrderedCounts(BORDERS, torch.eye(4), Group(None, CPU))
    counts.add(scores, labels, torch.ones(len(labels)))
    found = counts.metrics()
    assert found["temperature"] == pytest.approx(temperature, rel=0.06)
    errors = chances.numpy() @ MEANS - np.array(MEANS)[labels]
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.02)
    np.testing.assert_allclose(found["cells"], 20_000 * np.diff(LEVELS), rtol=0.15, atol=8)


def test_validation_counts_the_levels_of_weighted_targets():
    random = torch.Generator().manual_seed(0)
    scores = torch.randn(5000, 4, generator=random)
    labels = torch.multinomial((scores + torch.arange(4) / 3).softmax(1), 1, generator=random)[:, 0]
    weights = 1 + 3 * (labels == 3).float()
    counts = OrderedCounts(BORDERS, torch.eye(4), Group(None, CPU))
    for rows in torch.arange(5000).split(2000):
        counts.add(scores[rows], labels[rows], weights[rows])
    found = counts.metrics()
    reached = np.pad((scores / found["temperature"]).softmax(1).cumsum(1), [(0, 0), (1, 0)])
    low, high = (reached[np.arange(5000), labels + side] for side in (0, 1))
    drawn = np.random.default_rng(0).uniform(low, high, (100, 5000))
    wanted, _ = np.histogram(drawn, LEVELS, weights=np.tile(weights, (100, 1)))
    worth = float(weights.sum() ** 2 / weights.square().sum())
    np.testing.assert_allclose(found["cells"], worth * wanted / wanted.sum(), rtol=0.1, atol=1)
