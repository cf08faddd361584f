"""The meta device stands in for a GPU: it holds shapes, and no values."""

import weakref
from dataclasses import replace

import pytest
import torch
from learning.ranks import CPU, fit, stripes

from dask_strata.learning.model.scoring import Scorer
from dask_strata.learning.runtime import resident
from dask_strata.learning.train.contracts import TrainingPlan

META = torch.device("meta")


def trained():
    return fit(*stripes(40, 7), TrainingPlan(max_epochs=1))[0]


def weights(model, device=META):
    """The class weights that a new partition's scorer would use."""
    ((_, block),) = Scorer(model, device)._class_weights()
    return block


@pytest.fixture(autouse=True)
def room(monkeypatch):
    monkeypatch.setattr(resident, "_free_bytes", lambda _: 2**20)


def test_partitions_share_one_copy_unless_there_is_no_room(monkeypatch):
    model = trained()
    assert weights(model) is weights(model)
    assert weights(model, CPU) is not weights(model, CPU)
    monkeypatch.setattr(resident, "_free_bytes", lambda _: 2 * weights(model, CPU).nbytes)
    model = replace(model)
    assert weights(model) is not weights(model)


@pytest.mark.parametrize(
    "event", [list.clear, lambda models: weights(replace(models[0])), lambda _: trained()]
)
def test_the_copy_goes_with_its_model_or_for_another_or_for_a_fit(event):
    models = [trained()]
    copy = weakref.ref(weights(models[0]))
    assert copy() is not None
    event(models)
    assert copy() is None
