import os

import dask
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client
from faults import blobs

from dask_strata import ShardedClassifier

pytestmark = pytest.mark.gpu

TRAIN = blobs(20_000, 50).assign(kind=lambda frame: frame.label.str[-1])
TEST = blobs(1000, 50, seed=1).assign(kind=lambda frame: frame.label.str[-1])


def fit(data=TRAIN, **settings):
    return ShardedClassifier(time_limit=None, max_epochs=10, **settings).fit(data, "label")


def peak_gpu_bytes():
    import torch

    return torch.cuda.max_memory_allocated()


def assert_same_on_both_devices(model):
    with dask.config.set({"strata.device": "cpu"}):
        assert model.score(TEST, "label") > 0.95
        on_cpu = model.predict_proba(TEST)
    with dask.config.set({"strata.device": "cuda"}):
        np.testing.assert_allclose(model.predict_proba(TEST), on_cpu, atol=0.02)


def test_the_whole_job_on_dask_cuda_workers(tmp_path):
    dask_cuda = pytest.importorskip("dask_cuda")
    dd.from_pandas(TRAIN, npartitions=4).to_parquet(tmp_path / "data")
    with (
        dask_cuda.LocalCUDACluster(host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        model = fit(tmp_path / "data")
        assert all(client.run(peak_gpu_bytes).values())
        assert len(model.history_["shards"]) == len(client.nthreads())
        assert model.score(tmp_path / "data", "label") > 0.95
        model.save(tmp_path / "model")
    assert_same_on_both_devices(ShardedClassifier.load(tmp_path / "model"))


def test_two_gloo_ranks_share_one_card(client):
    with dask.config.set({"strata.device": "cuda"}):
        model = fit()
    assert all(client.run(peak_gpu_bytes).values())
    assert len(model.history_["shards"]) == 2
    assert_same_on_both_devices(model)


def test_a_model_trained_on_the_cpu_predicts_on_the_gpu():
    with dask.config.set({"strata.device": "cpu"}):
        model = fit()
    assert_same_on_both_devices(model)


def test_an_array_on_the_gpu_trains_there():
    import cupy
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = peak_gpu_bytes()
    features = cupy.asarray(TRAIN[["x", "y"]].to_numpy())
    model = ShardedClassifier(time_limit=None, max_epochs=10).fit(features, TRAIN.label)
    assert peak_gpu_bytes() > before
    assert model.score(features, TRAIN.label) > 0.95


def test_a_cudf_frame_trains_and_is_predicted():
    cudf = pytest.importorskip("cudf")
    model = fit(cudf.from_pandas(TRAIN))
    assert (model.predict(cudf.from_pandas(TEST)) == TEST.label).mean() > 0.95


def test_training_gets_the_memory_that_sketching_cached():
    import cupy

    pool = cupy.get_default_memory_pool()
    pool.malloc(2**30)
    assert pool.free_bytes() >= 2**30
    with dask.config.set({"strata.device": "cuda"}):
        fit()
    assert pool.free_bytes() < 2**30


def test_ranks_on_their_own_gpus_train_over_nccl(monkeypatch):
    import torch

    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    dask_cuda = pytest.importorskip("dask_cuda")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    options = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with dask_cuda.LocalCUDACluster(**options) as cluster, Client(cluster) as client:
        models = [fit(class_sample_rate=rate) for rate in (1, 0.5)]
        assert set(client.run(os.getenv, "NCCL_SOCKET_IFNAME").values()) == {"=lo"}
    for model in models:
        assert len(model.history_["shards"]) == 2
        assert_same_on_both_devices(model)
