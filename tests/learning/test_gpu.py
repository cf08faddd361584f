from dataclasses import replace

import numpy as np
import pytest
import torch
from learning import softmax_cases
from learning.ranks import CPU, HeldBuckets, build, fit, mixed, stripes

from dask_strata.learning.data.batches import EpochLayout, as_batch, epoch_batches
from dask_strata.learning.data.rows import Rows
from dask_strata.learning.model.scoring import Scorer
from dask_strata.learning.nn.fused_softmax import FusedSoftmax, choose_softmax
from dask_strata.learning.nn.softmax import ShardedSoftmax
from dask_strata.learning.runtime.replay import Replay
from dask_strata.learning.runtime.self_check import check_training
from dask_strata.learning.train.budget import WARM_UP_STEPS
from dask_strata.learning.train.contracts import TrainingPlan

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")


def test_the_self_check_passes_with_the_fused_softmax():
    check_training(GPU)
    for width in 64, 128, 256:
        assert choose_softmax(GPU, width, 10**6) is FusedSoftmax


@pytest.mark.parametrize("kind", [ShardedSoftmax, FusedSoftmax])
@pytest.mark.parametrize("loss", softmax_cases.CONFIDENT_LOSSES)
def test_confident_rows_keep_their_gradient(kind, loss):
    softmax_cases.check_confident_rows(kind, loss, GPU)


@pytest.mark.parametrize("sizes", [*softmax_cases.ODD_SIZES, (1000, 20_001, 256, 3, 2)])
def test_the_fused_softmax_equals_plain_pytorch(sizes):
    softmax_cases.check_odd_sizes(FusedSoftmax, *sizes, torch.bfloat16, GPU)


def test_a_million_classes_train_in_8_gib():
    shape, rows = stripes(50_000, 10**6)
    torch.cuda.reset_peak_memory_stats()
    plan = TrainingPlan(max_epochs=1, class_sample_rate=1.0, batch_size=4096)
    model, _ = fit(shape, rows, plan, device=GPU)
    assert torch.cuda.max_memory_allocated() < 8 * 2**30
    few = rows.take(np.arange(16))
    on_cpu, on_gpu, kept = (Scorer(model, each).top_k(few, 3)[1] for each in (CPU, GPU, GPU))
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=0.01)
    np.testing.assert_array_equal(kept, on_gpu)


@pytest.mark.parametrize("n_classes", [300, 50_000])
@pytest.mark.parametrize("rate", [1.0, 0.1])
def test_replayed_steps_equal_eager_ones(rate, n_classes):
    shape, rows = stripes(512, n_classes)
    losses = []
    for replayed in False, True:
        step = build(shape, rate=rate, device=GPU)[2]
        call = Replay(step, GPU) if replayed else step
        step.pace.fill_(0.1)
        for chosen in np.arange(512).reshape(8, -1):
            call(as_batch(rows.take(chosen), GPU))
            losses.append(step.read_metrics()[0])
    assert losses[8:] == pytest.approx(losses[:8], rel=0.02)


@pytest.mark.parametrize("n_classes", [300, 50_000])
@pytest.mark.parametrize("rate", [1.0, 0.1])
def test_the_host_never_waits_between_reports(rate, n_classes):
    shape, rows = mixed(2000, n_classes)
    shape, rows = replace(shape, n_sparse=0), replace(rows, entries=None)
    _, state, step = build(shape, rate=rate, device=GPU)
    replay = Replay(step, GPU)
    buckets = HeldBuckets([rows.take(part) for part in np.arange(2000).reshape(2, -1)])
    batches = epoch_batches(buckets, Rows.none(shape), EpochLayout.of([2000], 16), [0], GPU)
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
