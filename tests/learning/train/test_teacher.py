"""The lesson of an earlier model."""

import numpy as np
import torch
from learning.ranks import CPU, build, mixed
from torch.nn import functional

from dask_strata.learning.data.batches import as_batch
from dask_strata.learning.model.warm import WarmStart
from dask_strata.learning.train import teacher


def test_the_pull_is_the_gradient_of_a_softened_cross_entropy_on_the_rows_it_gets_right():
    shape, rows = mixed(60, 3)
    network, state, _ = build(shape)
    state.weights["classes"].mul_(100)
    state.average(1.0)
    origins = np.array([2, -1, 0], np.int32)
    every_row = np.arange(sum(shape.n_codes))
    start = WarmStart(state.model(network.pack()), every_row, origins, np.zeros(3, bool))
    batch, classes = as_batch(rows, CPU), state.weights["classes"][[2, 0]]
    embeddings = torch.randn(60, network.width, generator=torch.Generator().manual_seed(0))

    scores, heat = network.embed(state.weights, batch) @ classes.T, teacher._TEMPERATURE
    trusted = 2 * scores.argmax(1) == batch.labels
    losses = functional.cross_entropy(
        embeddings.requires_grad_() @ classes.T / heat, (scores / heat).softmax(1), reduction="none"
    )
    (teacher._WEIGHT * heat * losses[trusted].sum()).backward()

    assert 5 < trusted.sum() < 40
    found = teacher.Teacher(network, start, 0).pull(embeddings.detach(), batch)
    torch.testing.assert_close(found, embeddings.grad, atol=1e-4, rtol=1e-4)
