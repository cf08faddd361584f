"""The public calls on CuPy's arrays, and what they cost. Without a GPU, they are the stand-in's."""

import pickle
import sys
from types import SimpleNamespace

import cupy_on_cpu
import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from cuda_on_cpu import Emulator
from dask.sizeof import sizeof
from dask.utils import Dispatch
from oracles import inverted_cdf, partitioned, rank_error

import dask_strata as ds
from dask_strata.graphs import run, spilling
from dask_strata.partition import Partition
from dask_strata.sketches.leaf import summarise
from dask_strata.sketches.merging import combine
from dask_strata.sketches.transforms import recoding

Q = np.linspace(0, 1, 41)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "real":
        return pytest.importorskip("cupy")
    return request.getfixturevalue("stand_in")


@pytest.fixture
def on_cuda(stand_in):
    with dask.config.set({"strata.device": "cuda", "scheduler": "synchronous"}):
        ds.sketch(np.ones(1)).compute()  # The self-check is not to be counted.
        yield


@pytest.fixture
def values():
    drawn = np.random.default_rng(2).lognormal(size=(30_000, 3)).astype(np.float32)
    drawn[::7, 1] = np.nan
    return drawn


def test_the_stand_in_refuses_what_cupy_refuses(cupy):
    placed, host = cupy.ones(3), np.ones(3)
    for mixed in (
        lambda: placed + host,
        lambda: host * placed,
        lambda: np.asarray(placed),
        lambda: cupy.concatenate([placed, host]),
        lambda: cupy.where(placed > 0, host, 0),
        lambda: placed.max(initial=0),
    ):
        with pytest.raises(TypeError):
            mixed()


def test_the_stand_in_counts_as_by_hand(stand_in):
    with cupy_on_cpu.counting() as used:
        placed = stand_in.asarray(np.arange(4.0))
        assert placed.sum() == 6
        assert placed[placed > 1].get().tolist() == [2, 3]
    assert (used.waits, used.launches, used.to_device, used.to_host) == (3, 4, 32, 1 + 16)


@pytest.mark.slow
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("weighted", [False, True])
def test_quantiles_of_an_array_on_the_gpu(cupy, values, order, weighted):
    given, weights = cupy.asarray(values, order=order), np.arange(len(values)) % 4.0
    weights, placed = (weights, cupy.asarray(weights)) if weighted else (None, None)
    lazy = da.from_array(given, chunks=(7000, 3), asarray=False)
    for data in given, lazy:
        sketch = ds.sketch(data, weights=placed).compute()
        exact = ds.exact_quantile(data, cupy.asarray(Q), weights=placed)
        for i, column in enumerate(values.T):
            assert rank_error(column, Q, sketch.quantile(Q)[i], weights) <= sketch.rank_error[i]
            np.testing.assert_array_equal(exact[i], inverted_cdf(column, Q, weights))
        assert sketch.rank_error.max() <= sketch.eps


def test_a_sketch_takes_arguments_that_are_on_the_gpu(cupy, values):
    sketch, points = ds.sketch(values).compute(), np.array([0.25, 0.5, 1])
    placed = cupy.asarray(points)
    for ask in sketch.quantile, sketch.cdf, sketch.rank_error_at:
        pd.testing.assert_frame_equal(ask(placed), ask(points))
        pd.testing.assert_frame_equal(ask(list(placed)), ask(points))
        pd.testing.assert_series_equal(ask(placed[1]), ask(0.5))
    pd.testing.assert_frame_equal(sketch.histogram(0, placed), sketch.histogram(0, points))


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_codes_stay_on_the_gpu(cupy, values, exact):
    given = cupy.asarray(values)
    binner = ds.QuantileBinner(16, exact=exact).fit(given)
    lazy = binner.transform(da.from_array(given, chunks=(7000, 3), asarray=False))
    for codes in binner.transform(given), lazy.compute():
        assert isinstance(codes, cupy.ndarray)
        np.testing.assert_array_equal(codes.get(), binner.transform(values))
        np.testing.assert_allclose(np.bincount(codes.get()[:, 0]) / len(values), 1 / 16, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["uniform", "normal"])
def test_levels_on_the_gpu_go_back_to_their_values(cupy, values, output):
    transformer = ds.QuantileTransformer(output_distribution=output)
    levels = transformer.fit_transform(cupy.asarray(values.astype(float)))
    np.testing.assert_allclose(levels.get(), transformer.transform(values.astype(float)), atol=1e-9)
    np.testing.assert_allclose(transformer.inverse_transform(levels).get(), values, rtol=1e-3)


@pytest.mark.slow
def test_a_classifiers_survey_and_ranks_come_from_the_gpu(cupy, values, monkeypatch):
    # Only CuPy has a stand-in, so the network stays on the host.
    monkeypatch.setattr("dask_strata.pipelines.estimators.labelled.is_on_gpu", lambda _: False)
    given, labels = cupy.asarray(values[:4000]), values[:4000, 0] > 1
    model = ds.ShardedClassifier(time_limit=None, max_epochs=4).fit(given, labels, validation=0)
    assert (model.predict(values[:4000]) == labels).mean() > 0.9


@pytest.mark.slow
@pytest.mark.usefixtures("on_cuda")
@pytest.mark.parametrize("kind", ["dense", "short", "overfull", "weighted", "sparse"])
def test_a_block_waits_three_times_at_most_and_only_the_roots_entries_come_back(kind):
    rng, n_blocks = np.random.default_rng(3), 10
    values = rng.normal(size=(n_blocks, 500 if kind == "short" else 20_000, 4))
    if kind == "overfull":
        values[:, ::2] = 0.5 + values[:, ::2] / 1e9
    if kind == "sparse":
        values *= rng.random(values.shape) < 0.3
    blocks = map(scipy.sparse.csc_matrix, values) if kind == "sparse" else values
    data = da.concatenate([da.from_array(own, chunks=-1, asarray=False) for own in blocks])
    weights = rng.random(len(data)) if kind == "weighted" else None
    with cupy_on_cpu.counting() as used:
        sketch = ds.sketch(data, weights=weights).compute()
    # Each of the three merges waits once, and the root has three arrays.
    assert used.waits <= 3 * n_blocks + 3 + 3
    # Besides those, a few numbers come for each column of a block or of a merge, and its moments.
    expected = 24 * sketch._summary.entries.size + 32 * 4 * n_blocks
    assert used.to_host - expected <= 80 * 4 * (n_blocks + 3)
    error = rank_error(values[..., 1].ravel(), Q, sketch.quantile(Q)[1], weights)
    assert error <= sketch.rank_error[1]


@pytest.mark.usefixtures("on_cuda")
def test_ranking_is_one_kernel_and_no_wait(stand_in, values):
    transformer, given = ds.QuantileTransformer().fit(values), stand_in.asarray(values, order="F")
    with cupy_on_cpu.counting() as used:
        transformer.transform(given)
    # The second launch writes the levels into the result, in its dtype.
    assert (used.waits, used.launches, used.to_host) == (0, 2, 0)


@pytest.mark.slow
@pytest.mark.usefixtures("on_cuda")
@pytest.mark.parametrize("by", [None, "k"])
def test_exact_answers_are_selected_on_the_gpu(by):
    rng = np.random.default_rng(4)
    frame = pd.DataFrame({"k": rng.integers(5, size=200_000), "x": rng.normal(size=200_000)})
    data = partitioned(*(frame[i::4] for i in range(4)))
    with cupy_on_cpu.counting() as used:
        found = ds.exact_quantile(data, Q, columns="x", by=by, method="lower")
    expected = (frame.groupby(by) if by else frame)["x"].quantile(Q, "lower")
    np.testing.assert_array_equal(found["x"], expected)
    # Without groups, a sketch comes first, and its root goes to the host.
    root = 0 if by else 24 * ds.sketch(data, columns="x").compute()._summary.entries.size
    assert used.to_host - root < frame["x"].nbytes / 100


@pytest.mark.usefixtures("on_cuda")
def test_thousands_of_groups_and_columns_that_change_between_partitions():
    rng = np.random.default_rng(5)
    keys = np.where(rng.random(30_000) < 0.5, 0, rng.integers(3000, size=30_000))
    first = pd.DataFrame({"k": keys, "x": rng.integers(10**6, size=len(keys))})
    second = first.assign(x=first["x"] + 0.5, y=np.float32(1))
    whole, data = pd.concat([first, second]), partitioned(first, second)
    sketch = ds.sketch(data, by="k", columns="x", eps=0.01).compute()
    pd.testing.assert_series_equal(sketch.max["x"], whole.groupby("k")["x"].max())
    assert rank_error(whole["x"][whole["k"] == 0], 0.3, [sketch.quantile(0.3)["x"][0]]) <= 0.01
    plain = ds.sketch(data, columns="x").compute()
    assert rank_error(whole["x"], Q, plain.quantile(Q)["x"]) <= plain.rank_error["x"]


def leaf(values):
    rows = pd.DataFrame(index=range(len(values)))
    partition = Partition(rows, np.empty(0, int), values, np.arange(3), device="cuda")
    return summarise(partition, pd.RangeIndex(3), np.full(3, "float32", object), 1e-3)


def test_entries_have_a_size_and_travel_to_a_process_with_a_gpu_or_without(stand_in, values):
    summary = leaf(values)
    assert summary.on_gpu
    assert 0 < sizeof(summary) - 24 * summary.entries.size < 1000
    sent = pickle.dumps(summary)
    assert b"cupy" not in sent
    assert pickle.loads(sent).on_gpu
    merged = combine([summary, pickle.loads(sent), summary.on_host()]).on_host()
    assert (merged.total == 3 * (~np.isnan(values)).sum(0)).all()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stand_in.cuda.runtime, "getDeviceCount", lambda: 0)
        arrived = pickle.loads(sent)
    np.testing.assert_array_equal(arrived.entries.arrays[0], summary.entries.arrays[0].get())


def test_dask_cuda_learns_which_results_to_spill(stand_in, values, monkeypatch):
    module = SimpleNamespace(is_device_object=Dispatch())
    monkeypatch.setitem(sys.modules, "dask_cuda", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "dask_cuda.is_device_object", module)
    spilling.declare_results.cache_clear()
    assert run.task_device("cuda") == "cuda"
    spilling.declare_results.cache_clear()
    assert module.is_device_object(leaf(values))
    assert not module.is_device_object(leaf(values).on_host())


@pytest.mark.gpu
def test_dask_cuda_spills_entries_and_brings_them_back(values, tmp_path):
    store = pytest.importorskip("dask_cuda.device_host_file").DeviceHostFile(
        tmp_path, device_memory_limit=1000
    )
    run.task_device("cuda")
    store["leaf"] = summary = leaf(values)
    assert list(store.host) == ["leaf"]
    assert store["leaf"].entries.arrays[0].tolist() == summary.entries.arrays[0].tolist()


@pytest.mark.slow
def test_workers_exchange_entries_and_a_client_without_a_gpu_gets_the_same_sketch(client, emulator):
    rng = np.random.default_rng(6)
    frame = pd.DataFrame({"k": rng.integers(3, size=60_000), "x": rng.normal(size=60_000)})
    data = partitioned(*(frame[i::10] for i in range(10)))

    def answers():
        return [
            *(ds.sketch(data, by=by, eps=0.01).compute().quantile(Q) for by in (None, "k")),
            *(ds.exact_quantile(data, Q, by=by) for by in (None, "k")),
        ]

    folder = emulator.folder
    with dask.config.set({"strata.device": "cuda"}):
        client.run(lambda: cupy_on_cpu.install(Emulator(folder)))
        try:
            remote = answers()
        finally:
            client.run(cupy_on_cpu.uninstall)
        cupy_on_cpu.install(emulator)
        try:
            with dask.config.set(scheduler="synchronous"):
                local = answers()
        finally:
            cupy_on_cpu.uninstall()
    for own, other in zip(remote, local, strict=True):
        pd.testing.assert_frame_equal(own, other, check_exact=True)
    np.testing.assert_array_equal(remote[2]["x"], inverted_cdf(frame["x"], Q))


def test_rows_are_scaled_to_a_total(cupy, values):
    values[5] = 0
    sums = np.nansum(values, axis=1, dtype=float, keepdims=True)
    expected = np.nanquantile(values / np.where(sums, sums, 1) * 50, Q, 0, method="inverted_cdf")
    data = ds.open_dataset(cupy.asarray(values), row_total=50)
    np.testing.assert_allclose(ds.exact_quantile(data, Q), expected, rtol=1e-3)


class CupySparse:
    """As much of CuPy's CSC matrix as holds codes, with cuSPARSE's rule for what is kept."""

    __module__, format = "cupyx.scipy.sparse", "csc"

    def __init__(self, parts, shape):
        (self.data, self.indices, self.indptr), self.shape = parts, shape

    def eliminate_zeros(self):
        self.data[self.data < 0] = 0

    def asformat(self, format):
        return self


def test_sparse_codes_below_zero_stay_on_a_gpu(stand_in):
    codes = scipy.sparse.csc_matrix(np.array([[-2, 0, 9], [9, 0, -1], [1, 0, 0]], np.int16))
    codes.data[codes.data == 9] = 0
    parts = [stand_in.asarray(each) for each in (codes.data, codes.indices, codes.indptr)]
    given = CupySparse(parts, codes.shape)
    found = recoding._sparse_like(given, given, parts[0])
    on_host = scipy.sparse.csc_matrix((found.data.get(), found.indices.get(), found.indptr.get()))
    assert (on_host.nnz, on_host.dtype) == (3, np.float32)
    np.testing.assert_array_equal(on_host.toarray(), codes.toarray())
