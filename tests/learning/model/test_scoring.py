from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from learning.ranks import CPU, fit, mixed
from sklearn import metrics

from dask_strata.learning.data.batches import as_batch
from dask_strata.learning.model import scoring
from dask_strata.learning.model.scoring import Scorer
from dask_strata.learning.model.snapshot import Snapshot
from dask_strata.learning.nn import metrics as our_metrics
from dask_strata.learning.nn.network import Network
from dask_strata.learning.train.contracts import TrainingPlan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")


@pytest.fixture(scope="module")
def trained():
    """A model from three shards, rows of which it has seen half, and their probabilities."""
    shape, rows = mixed(120, 23)
    model, outcomes = fit(
        shape, rows.take(np.arange(60)), TrainingPlan(max_epochs=8), 3, validation=rows
    )
    body = {name: torch.tensor(array) for name, array in model.body.items()}
    classes = torch.tensor(np.concatenate([part.arrays["classes"] for part in model.ranges]))
    embeddings = Network.unpack(model.meta, CPU).embed(body, as_batch(rows, CPU))
    return model, rows, (embeddings @ classes.T).softmax(1).numpy(), outcomes


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(scoring, "_ROWS_A_READING", 50)
    monkeypatch.setattr(scoring, "_CLASSES_A_COPY", 7)
    monkeypatch.setattr(our_metrics, "chunk_classes", lambda *_: 1)


def by_scikit_learn(labels, chances, weights):
    known, weighted = {"labels": np.arange(chances.shape[1])}, {"sample_weight": weights}
    predicted = chances.argmax(1)
    return {
        "accuracy": metrics.accuracy_score(labels, predicted, **weighted),
        "top_5_accuracy": metrics.top_k_accuracy_score(labels, chances, k=5, **known, **weighted),
        "log_loss": metrics.log_loss(labels, chances, **known, **weighted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted, **weighted),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro", **weighted),
    }


@pytest.mark.parametrize("edges", [(0, 23), (0, 1, 12, 23)])
def test_probabilities_do_not_depend_on_the_ranges(trained, edges):
    model, rows, chances, _ = trained
    pieces = [model.cut(low, high) for low, high in pairwise(edges)]
    found = Scorer(Snapshot.join(pieces[::-1])).probabilities(rows)
    np.testing.assert_allclose(found, chances, atol=1e-5)


@pytest.mark.parametrize("k", [1, 3, 100])
def test_top_k_is_the_head_of_the_sorted_probabilities(trained, k):
    model, rows, chances, _ = trained
    classes, found = Scorer(model).top_k(replace(rows, labels=None), k)
    np.testing.assert_allclose(found, -np.sort(-chances)[:, :k], atol=1e-5)
    np.testing.assert_allclose(found, np.take_along_axis(chances, classes, 1), atol=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
def test_metrics_over_partitions_equal_scikit_learn(trained, weighted):
    model, rows, chances, _ = trained
    labels = rows.labels.copy()
    labels[[3, 100]], labels[7] = -(2**30), -5
    rows = replace(rows, labels=labels, weights=rows.weights * (labels != 4) if weighted else None)
    first, empty, last = (
        Scorer(model).tally(rows.take(part)) for part in np.split(np.arange(120), [70, 70])
    )
    # To scikit-learn, an unseen class is one more column, of probability 0.
    numbers = np.select([labels == -5, labels < 0], [23, 24], labels)
    wanted = by_scikit_learn(numbers, np.pad(chances, ((0, 0), (0, 2))), rows.weights)
    assert (first + empty + last).metrics() == pytest.approx(wanted, rel=1e-4)
    assert np.isnan(list(empty.metrics().values())).all()


def test_validation_over_shards_equals_scikit_learn(trained):
    _, rows, chances, outcomes = trained
    wanted = by_scikit_learn(rows.labels, chances, rows.weights)
    for outcome in outcomes:
        found = [{name: r[f"validation_{name}"] for name in wanted} for r in outcome.history]
        assert pytest.approx(wanted, rel=1e-4) in found
