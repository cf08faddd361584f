"""The lesson of an earlier model."""

import numpy as np
import pytest
import torch
from learning.ranks import CPU, build, fit, mixed, stripes
from torch.nn import functional

from dask_strata.learning.data.batches import as_batch
from dask_strata.learning.model.snapshot import Snapshot
from dask_strata.learning.model.warm import WarmStart
from dask_strata.learning.train import teacher
from dask_strata.learning.train.contracts import Hooks, TrainingPlan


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


@pytest.mark.slow
def test_members_keep_their_teachers_as_ranks_are_lost_and_come_back(monkeypatch):
    shape, rows = stripes(200, 3)
    earlier, _ = fit(shape, rows, TrainingPlan(max_epochs=6), 3)
    start = WarmStart(earlier, np.arange(0), np.arange(3, dtype=np.int32), np.zeros(3, bool))
    likeness, pull = [], teacher.Teacher.pull

    def watched(self, embeddings, batch):
        taught = self._network.embed(self._body, batch)
        likeness.append(functional.cosine_similarity(embeddings, taught).mean())
        return pull(self, embeddings, batch)

    monkeypatch.setattr(teacher.Teacher, "pull", watched)
    saved = None
    for epochs, size in enumerate([3, 2, 3, 3], 1):
        pieces, plan = {}, TrainingPlan(max_epochs=epochs, checkpoint_seconds=0)

        def hooks(rank, pieces=pieces):
            return Hooks(checkpoint=lambda piece: pieces.update({rank: piece}))

        fit(shape, rows, plan, size, hooks=hooks, warm=start, resume=saved)
        saved = Snapshot.join([pieces[rank] for rank in range(size)])
    assert min(likeness) > 0.9
