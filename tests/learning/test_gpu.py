from dataclasses import replace

import numpy as np
import pytest
import torch
from learning.ranks import CPU, HeldBuckets, build, fit, mixed, stripes

from dask_strata.learning.data.batches import EpochLayout, as_batch, epoch_batches
from dask_strata.learning.data.rows import Rows
from dask_strata.learning.model.scoring import Scorer
from dask_strata.learning.runtime.replay import Replay
from dask_strata.learning.train.budget import WARM_UP_STEPS
from dask_strata.learning.train.contracts import TrainingPlan

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")


@pytest.mark.parametrize("rate", [1.0, 0.1])
def test_replayed_steps_equal_eager_ones(rate):
    shape, rows = stripes(512, 300)
    losses = []
    for replayed in False, True:
        step = build(shape, rate=rate, device=GPU)[2]
        call = Replay(step, GPU) if replayed else step
        step.pace.fill_(0.1)
        for chosen in np.arange(512).reshape(8, -1):
            call(as_batch(rows.take(chosen), GPU))
            losses.append(step.read_metrics()[0])
    assert losses[8:] == pytest.approx(losses[:8], rel=0.02)


@pytest.mark.parametrize("rate", [1.0, 0.1])
def test_the_host_never_waits_between_reports(rate):
    shape, rows = mixed(2000, 300)
    shape, rows = replace(shape, n_sparse=0), replace(rows, entries=None)
    _, state, step = build(shape, rate=rate, device=GPU)
    replay = Replay(step, GPU)
    batches = epoch_batches(
        HeldBuckets([rows]), Rows.none(shape), EpochLayout.of([2000], 16), [0], GPU
    )
    for _ in range(WARM_UP_STEPS):
        replay(next(batches))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            step.pace.fill_(0.1)
            replay(batch)
            state.average(0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < step.read_metrics()[0] < 10


@pytest.mark.parametrize(("device", "size"), [(CPU, 1), (GPU, 1), (GPU, 2)])
def test_a_model_predicts_alike_on_either_device(device, size):
    shape, rows = stripes(2000, 7)
    model, _ = fit(shape, rows, TrainingPlan(max_epochs=8), size, rows, device=device)
    on_cpu, on_gpu = (Scorer(model, each) for each in (CPU, GPU))
    np.testing.assert_allclose(on_gpu.probabilities(rows), on_cpu.probabilities(rows), atol=1e-3)
    assert on_gpu.tally(rows).metrics()["accuracy"] > 0.8


def test_sparse_rows_train():
    shape, rows = mixed(100, 3)
    model, _ = fit(shape, rows, TrainingPlan(max_epochs=50), device=GPU)
    assert Scorer(model).tally(rows).metrics()["accuracy"] > 0.8


def test_the_gpu_is_usable_after_running_out_of_memory():
    shape, rows = stripes(100, 3)
    with pytest.raises(MemoryError, match="n_shards"):
        fit(replace(shape, n_classes=2**31 - 1), rows, TrainingPlan(max_epochs=1), device=GPU)
    assert (
        fit(shape, rows, TrainingPlan(max_epochs=1), device=GPU)[1][0].stop_reason == "max_epochs"
    )
