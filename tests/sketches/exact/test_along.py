"""`quantile_along` on plain arrays, against NumPy."""

import subprocess
import sys
import threading
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from dask.array.rechunk import intersect_chunks
from dask.optimization import cull
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from oracles import SHAPES, chunked

import dask_strata as ds
from dask_strata.device import to_host
from dask_strata.graphs import along, run
from dask_strata.graphs.along import in_process, on_workers, selection
from dask_strata.graphs.private_distributed import barriers_of
from dask_strata.sketches import cpu
from dask_strata.sketches.exact import packing
from dask_strata.sketches.exact.methods import METHODS, blends

Q = [0, 0.1, 0.25, 0.5, 0.9, 1]
KINDS = sorted(SHAPES.keys() - {"specials", "every_size"})


def by_numpy(values, q, axis, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return np.nanquantile(values, q, axis, **options)


def by_group(values, q, axes, labels, window=1, weights=None, **options):
    """Each group's steps are copied out, with their neighbours."""
    found, n = [], len(labels)
    for label in np.unique(labels):
        steps = (np.flatnonzero(labels == label)[:, None] + np.arange(window) - window // 2).ravel()
        steps = steps[(steps >= 0) & (steps < n)]
        taken = values.take(steps, axes[0])
        if weights is None:
            found.append(by_numpy(taken, q, axes, **options))
        else:
            own = np.broadcast_to(weights, values.shape).take(steps, axes[0])
            found.append(weighted(taken, q, axes, own))
    return np.stack(found, 1 + sum(axis not in axes for axis in range(axes[0])))


def weighted(values, q, axes, weights):
    values, weights = (
        np.moveaxis(own, axes, range(-len(axes), 0)) for own in np.broadcast_arrays(values, weights)
    )
    found = np.full((len(q), *values.shape[: -len(axes)]), np.nan)
    for cell in np.ndindex(found.shape[1:]):
        if (kept := ~np.isnan(values[cell]) & (weights[cell] > 0)).any():
            own = values[cell][kept], weights[cell][kept]
            found[:, *cell] = np.quantile(own[0], q, weights=own[1], method="inverted_cdf")
    return found


@st.composite
def cases(draw, kinds=KINDS):
    """A random generator, an array with some cells and values missing, and the axes to reduce."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = rng.choice([1, 2, 3, 7], rng.integers(1, 5))
    shape[rng.integers(len(shape))] = rng.choice([1, 9, 40, 130])
    values = SHAPES[draw(st.sampled_from(kinds))](rng, shape.prod()).reshape(shape)
    axes = tuple(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist())
    if values.dtype.kind == "f":
        cells = [1 if axis in axes else size for axis, size in enumerate(shape)]
        values[(rng.random(shape) < 0.2) | (rng.random(cells) < 0.2)] = np.nan
    return rng, values, axes


@contextmanager
def planned(plan):
    """Make small data go the way that large data does."""
    with pytest.MonkeyPatch.context() as patch:
        if plan == "disk":
            patch.setattr(along, "WAITING_BYTES", 0)
        if plan in ("tiles", "disk"):
            patch.setattr(selection, "TILE_BYTES", (1, 4000))
            patch.setattr(in_process, "_PIECE_BYTES", 16)
            patch.setattr(in_process, "_FLAGGED_FROM", 1)
            patch.setattr(along.arrays, "is_in_memory", lambda _: False)
        elif plan == "long":
            patch.setattr(cpu, "SIDE_BY_SIDE", 0)
            patch.setattr(cpu.CpuKernels, "slab_values", 300)
        elif plan == "passes":
            patch.setattr(along, "SERIES_VALUES", 20)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=25)
@given(cases(), st.sampled_from(["memory", "whole", "tiles", "disk", "long"]))
def test_every_method_shape_and_chunking_equals_numpy(method, case, plan):
    rng, values, axes = case
    with planned(plan):
        data = values if plan == "memory" else chunked(values, rng)
        found = ds.quantile_along(data, Q, axes, method=method)
        assert dask.is_dask_collection(found) == (plan != "memory")
        # NumPy takes a difference in the values' own type, where it may round or overflow.
        wanted = by_numpy(
            values.astype(float) if blends(method) else values, Q, axes, method=method
        )
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert_array_equal(np.asarray(found), wanted, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "examples"), [("tiles", 30), ("disk", 10), ("long", 20), ("passes", 8)]
)
@pytest.mark.parametrize("has_weights", [False, True])
def test_groups_windows_and_weights_equal_numpy(plan, examples, has_weights):
    @settings(max_examples=examples)
    @given(cases(["normal", "zeros", "float32"]), st.sampled_from([1, 3, 5]))
    def check(case, window):
        rng, values, axes = case
        if plan == "passes":
            values = values[tuple(slice(None if a in axes else 2) for a in range(values.ndim))]
        labels = rng.integers(0, rng.choice([1, 3]), values.shape[axes[0]]) * 10
        options = {"method": "inverted_cdf"}
        if has_weights:
            shape = [rng.choice([1, size]) for size in values.shape]
            options["weights"] = rng.integers(0, 4, shape).astype(float)
            axes = axes if len(axes) < values.ndim else tuple(sorted(axes))
            labels = np.resize(labels, values.shape[axes[0]])
        wanted = by_group(values, Q, axes, labels, window, **options)
        if has_weights and rng.random() < 0.5:
            options["weights"] = chunked(options["weights"], rng)
        with planned(plan):
            data = chunked(values, rng)
            found = ds.quantile_along(data, Q, axes, by=labels, window=window, **options)
            assert_array_equal(found.compute(), wanted)

    check()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_series_of_every_length_are_sorted(dtype):
    rng = np.random.default_rng(0)
    lengths = [*range(1, 70), 127, 128, 129, 255, 257, 511, 513, 1025, 3650, 4096]
    values = rng.normal(size=(sum(lengths), 19)).astype(dtype)
    labels, q = np.repeat(lengths, lengths), np.linspace(0, 1, 257)
    found = ds.quantile_along(values, q, 0, by=labels, method="nearest")
    for group, length in enumerate(lengths):
        assert_array_equal(
            found[:, group], np.quantile(values[labels == length], q, 0, method="nearest")
        )


@pytest.mark.parametrize("kind", sorted(SHAPES))
def test_a_few_ranks_of_longer_series(kind):
    rng = np.random.default_rng(0)
    values = SHAPES[kind](rng, 700 * 21).reshape(700, 21).copy()
    if values.dtype.kind == "f":
        values[rng.random(values.shape) < np.linspace(0, 1, 21) ** 0.2] = np.nan
    else:
        values[:350, 0], values[350:, 1] = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    # Many quantiles at once are read from the sorted series.
    many = np.linspace(0, 1, 9)
    lower = ds.quantile_along(values, many, 0, method="lower")
    assert_array_equal(lower, by_numpy(values, many, 0, method="lower"))
    for method in "lower", "linear", "inverted_cdf":
        wanted = ds.quantile_along(values, many, 0, method=method)
        for some in [4], [0, 8], [7, 1, 3]:
            found = ds.quantile_along(values, many[some], 0, method=method)
            assert_array_equal(found, wanted[some])


@pytest.mark.parametrize("length", [11_000, 2**14, 40_000])
def test_long_series(length):
    values = np.random.default_rng(0).normal(size=(length, 5)).astype("f4").clip(0)
    assert_array_equal(ds.quantile_along(values, Q, 0), np.quantile(values.astype(float), Q, 0))


@pytest.mark.parametrize("plan", ["whole", "long", "passes"])
@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u4", "u8", ">i8", "f2", ">f4", "M8[ns]", "M8[D]", "M8[M]", "m8[s]"]
)
def test_every_type(dtype, plan):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 2 if dtype == "?" else 100, (30, 3)).astype(dtype)
    if values.dtype.kind in "iu" and values.itemsize == 8:
        values += np.iinfo(values.dtype).max - 100
    if values.dtype.kind in "Mm":
        values[::4] = values[:, 2] = "NaT"
    for method in ("higher", "linear")[: 1 + (values.dtype.kind in "Mm")]:
        with planned(plan):
            found = ds.quantile_along(da.from_array(values, 11), Q, 0, method=method).compute()
        assert found.dtype == values.dtype.newbyteorder("=")
        for own, series in zip(found.T, values.T, strict=True):
            kept = series[series == series]
            assert_array_equal(own, np.quantile(kept if len(kept) else series, Q, method=method))


@pytest.mark.parametrize("q", [0.5, 1, [0.5], np.float64(0.5)])
@pytest.mark.parametrize("axis", [None, -1, ()])
def test_results_have_numpys_shape_and_type(q, axis):
    values = np.arange(6, dtype="f4").reshape(2, 3)
    found, wanted = ds.quantile_along(values, q, axis), np.quantile(values, q, axis)
    assert type(found) is type(wanted)
    assert_array_equal(found, wanted, strict=True)


def test_views_of_any_strides():
    values = np.random.default_rng(0).normal(size=(6, 9, 20, 3))
    records = np.zeros(values.shape, [("flag", "i1"), ("x", "f8")])
    records["x"] = values
    spread = np.broadcast_to(values[:1, :, :, :1], values.shape)
    for view in (
        values[::2, 1:, 2:9],
        values[::-1, ::-1],
        values[..., ::2],
        values.T,
        spread,
        records["x"],
    ):
        for axis in range(4):
            assert_array_equal(ds.quantile_along(view, Q, axis), np.quantile(view, Q, axis))


def test_infinities_and_extremes():
    inf, big = np.inf, np.finfo(float).max
    values = np.array([[1, -inf, inf, -big, -0.0], [inf, 1, inf, big, 0], [np.nan] * 5])
    found = ds.quantile_along(values, [0, 0.5, 1], 0)
    assert_array_equal(
        found, [[1, -inf, inf, -big, 0], [inf, -inf, inf, 0, 0], [inf, 1, inf, big, 0]]
    )


@pytest.mark.parametrize("plan", ["memory", "tiles", "disk", "passes"])
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_masked_values_are_missing(dtype, plan):
    rng = np.random.default_rng(0)
    values = np.ma.array(
        rng.integers(0, 99, (30, 3)), dtype, mask=rng.random((30, 3)) < [0, 0.5, 1]
    )
    with planned(plan):
        data = values if plan == "memory" else da.from_array(values, 7)
        [found] = dask.compute(ds.quantile_along(data, Q, 0, method="lower"))
    assert type(found) is np.ndarray
    assert_array_equal(found, by_numpy(values.astype(float).filled(np.nan), Q, 0, method="lower"))


def test_integers_are_never_rounded_or_made_up():
    large = np.ma.array([2**60 + 1, 1], mask=[0, 1])
    with pytest.raises(ds.StrataError, match=f"cannot hold {2**60 + 1}"):
        ds.quantile_along(large, method="lower")
    with pytest.raises(ds.StrataError, match="no weight"):
        ds.quantile_along([1, 2], weights=[0, 0], method="inverted_cdf")


@pytest.mark.parametrize("lazy", [False, True])
def test_empty_axes_and_missing_labels(lazy):
    def found(values, *args, **options):
        return np.asarray(
            ds.quantile_along(da.asarray(values) if lazy else values, *args, **options)
        )

    assert_array_equal(found(np.zeros((0, 2), int), [0.5], 0), [[np.nan] * 2], strict=True)
    assert found(np.zeros((2, 0)), Q, 0).shape == (len(Q), 0)
    assert found(np.zeros((2, 3)), [], 0).shape == (0, 3)
    assert found(np.zeros((2, 3)), 0.5, 0, by=[None, None]).shape == (0, 3)
    assert found(np.arange(4), 0.5, by=["b", None, "a", "b"]).tolist() == [2, 1.5]


def test_weights_along_the_reduced_axes_are_in_their_order():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(4, 2, 5)), rng.random((5, 4))
    options = {"weights": weights, "method": "inverted_cdf"}
    wanted = np.quantile(values, Q, (2, 0), **options)
    assert_array_equal(ds.quantile_along(values, Q, (2, 0), **options), wanted)


def unreadable(shape=(40, 3)):
    return da.from_delayed(dask.delayed(pytest.fail)("It was read."), shape, float)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 2}, "no axis 2"),
        ({"dim": "time"}, "no axis 'time'"),
        ({"dim": (0, -2)}, "repeats"),
        ({"q": 50}, "from 0 to 1"),
        ({"method": "mean"}, "'nearest', not 'mean'"),
        ({"by": [1, 2]}, "each of the 40 steps of axis 0"),
        ({"by": "time.month"}, "It is 'time.month'"),
        ({"by": range(40), "dim": None}, "give the axis"),
        ({"window": 3}, "window needs by"),
        ({"by": range(40), "window": 4}, "must be odd"),
        ({"weights": np.ones(40)}, "must be 'inverted_cdf'"),
        ({"weights": np.ones(3), "method": "inverted_cdf"}, r"not \(3,\)"),
        ({"weights": -np.ones(40), "method": "inverted_cdf"}, "one is -1"),
        ({"weights": np.full(40, np.nan), "method": "inverted_cdf"}, "one is missing"),
        ({"data": np.array(["a"])}, "not <U1"),
        ({"data": unreadable()[unreadable() > 0]}, "unknown shape"),
        ({"data": da.eye(2).map_blocks(scipy.sparse.csr_matrix)}, "dense blocks"),
        ({"data": {}}, "not dict"),
    ],
)
def test_errors_come_before_any_work(options, message):
    with pytest.raises(ds.StrataError, match=message):
        ds.quantile_along(**{"data": unreadable(), "dim": 0, **options})


@pytest.mark.parametrize("plan", ["tiles", "disk", "passes"])
def test_nothing_is_read_until_it_is_asked_for(plan):
    with planned(plan):
        found = ds.quantile_along(unreadable(), Q, 0, weights=unreadable(), method="inverted_cdf")
    assert found.shape == (len(Q), 3)


@pytest.mark.parametrize(("by", "n_reads"), [(None, 1), (np.arange(400), 3)])
def test_large_data_waits_on_disk_and_is_read_again_only_for_large_answers(
    by, n_reads, monkeypatch
):
    values, reads = np.random.default_rng(0).normal(size=(400, 30, 100)), []
    data = da.from_array(values, (10, 30, 100)).map_blocks(
        lambda x: reads.append(1) or x, meta=values
    )
    monkeypatch.setattr(run, "capacity", lambda: (1, 5 * values.nbytes))
    monkeypatch.setattr(along, "WAITING_BYTES", values.nbytes / 2)
    monkeypatch.setattr(selection, "TILE_BYTES", (1, 2**19))
    found = ds.quantile_along(data, 0.5, 0, by=by)
    assert not reads
    da.ones(2).rechunk(1)  # It imports distributed, which is not counted.
    tracemalloc.start()
    try:
        found = found.compute(scheduler="sync")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(found, np.quantile(values, 0.5, 0) if by is None else values)
    assert len(reads) == 40 * n_reads
    assert by is not None or peak < values.nbytes / 2


@pytest.mark.parametrize("plan", ["disk", "passes"])
def test_reading_stops_when_the_computation_is_interrupted(plan):
    reads, reading, interrupted = [], threading.Event(), threading.Event()

    def read(block):
        reads.append(1)
        reading.set()
        assert interrupted.wait(60)
        return block

    def interrupt():
        assert reading.wait(60)
        raise KeyboardInterrupt

    data = da.ones((400, 3), chunks=(10, 3)).map_blocks(read, meta=np.empty((0, 0)))
    with planned(plan), ThreadPoolExecutor(2) as pool:
        found = ds.quantile_along(data, 0.5, 0)
        with pytest.raises(KeyboardInterrupt):
            dask.compute(found, dask.delayed(interrupt)(), pool=pool)
        interrupted.set()
    assert len(reads) < 10


@pytest.mark.parametrize("plan", ["disk", "passes"])
@pytest.mark.parametrize("setting", ["pool", "scheduler"])
def test_tasks_do_not_wait_for_the_pool_that_they_fill(plan, setting):
    class Pool(ThreadPoolExecutor):
        def submit(self, *args):
            assert threading.current_thread() is threading.main_thread(), "It may wait for ever."
            return super().submit(*args)

    data = da.ones((40, 3), chunks=(10, 3))
    with planned(plan), Pool(2) as pool, dask.config.set({setting: pool}):
        found = dask.compute(*(ds.quantile_along(data * own, 0.5, 0) for own in (2, 3)))
    assert_array_equal(found, [[2] * 3, [3] * 3])


@pytest.mark.parametrize("plan", ["disk", "passes"])
def test_the_synchronous_scheduler_reads_on_the_callers_thread(plan):
    threads = set()
    data = da.ones((40, 3), chunks=(10, 3)).map_blocks(
        lambda block: threads.add(threading.get_ident()) or block, meta=np.empty((0, 0))
    )
    with planned(plan):
        ds.quantile_along(data, 0.5, 0).compute(scheduler="sync")
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("axes", [(1,), (1, 0), (2, 1)])
@pytest.mark.parametrize("missing", ["same", "changing", "some blocks"])
def test_cells_without_values_in_a_block(missing, axes):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2, 60, 7, 12))
    values[..., :2, :] = values[..., 5] = values[..., rng.random((7, 12)) < 0.3] = np.nan
    if missing == "changing":
        values[:, :20, rng.random((7, 12)) < 0.5] = values[:, 40:, 3:5] = np.nan
        values[1, 39, 0, 0] = 7
    elif missing == "some blocks":
        values[:, 20:40] = rng.normal(size=(2, 20, 7, 12))
    data = da.from_array(values, (1, 20, (4, 0, 3), (9, 3))) + 0
    weights = rng.integers(1, 4, [size if a in axes else 1 for a, size in enumerate(values.shape)])
    with planned("tiles"):
        found = ds.quantile_along(data, Q, axes)
        heavy = ds.quantile_along(data, Q, axes, weights=weights, method="inverted_cdf")
    assert_array_equal(found.compute(), by_numpy(values, Q, axes))
    assert_array_equal(heavy.compute(), weighted(values, Q, axes, weights))


def test_blocks_wait_without_their_missing_cells_unless_they_are_in_memory(monkeypatch):
    values, held, original = np.ones((64, 10, 10)), [], packing.packed
    values[:, :, 3:] = np.nan
    monkeypatch.setattr(in_process, "_PIECE_BYTES", 16)
    monkeypatch.setattr(packing, "packed", lambda *a: held.append(own := original(*a)) or own)
    data = da.from_array(values, (16, 10, 10))
    for own, size in (data, 0), ((data + 0).persist(), 0), (data + 0, 64 * 30):
        assert_array_equal(ds.quantile_along(own, 0.5, 0).compute(), values[0])
        assert sum(each.values.size for each in held) == size


@pytest.mark.slow
@settings(max_examples=30)
@given(st.integers(0, 2**32), st.sampled_from([1, 3]), st.booleans())
def test_groups_that_need_different_blocks_equal_numpy(seed, window, has_weights):
    rng = np.random.default_rng(seed)
    values, options = rng.normal(size=(3, 200, 5)), {"method": "inverted_cdf"}
    values[(rng.random(values.shape) < 0.2) | (rng.random((3, 1, 5)) < 0.3)] = np.nan
    # Runs of steps, whose groups may come again, and need not be in the order of time.
    labels = rng.permutation(20)[np.arange(200) // rng.integers(10, 40) % rng.integers(3, 20)]
    if has_weights:
        options["weights"] = rng.integers(0, 4, (1, 200, rng.choice([1, 5]))).astype(float)
    data = da.from_array(values, (rng.integers(2, 4), rng.integers(10, 70), 5))
    with planned("tiles"):
        found = ds.quantile_along(data, Q, 1, by=labels, window=window, **options)
    assert_array_equal(found.compute(), by_group(values, Q, (1,), labels, window, **options))


@pytest.mark.parametrize("labels", [np.arange(730) % 365 // 31, np.arange(730) // 50])
def test_a_group_does_not_wait_for_the_blocks_of_later_ones(labels, monkeypatch):
    values, held, original = np.random.default_rng(0).normal(size=(730, 4, 5)), [], packing.packed
    alive = weakref.WeakValueDictionary()

    def packed(*args):
        found = original(*args)
        alive[len(held)] = found.values
        held.append(sum(own.size for own in alive.values()))
        return found

    monkeypatch.setattr(packing, "packed", packed)
    with planned("tiles"):
        found = ds.quantile_along(da.from_array(values, (73, 4, 5)), Q, 0, by=labels)
    assert_array_equal(found.compute(scheduler="sync"), by_group(values, Q, (0,), labels))
    assert 0 < max(held) < 0.45 * values.size


@pytest.mark.slow
@pytest.mark.usefixtures("client")
@pytest.mark.parametrize(
    ("chunks", "axes"), [((1, 8, 8), (0,)), ((2, (5, 3), 8), (0,)), ((8, 1, 8), (1, 0))]
)
def test_many_blocks_move_between_workers_in_stages(chunks, axes, monkeypatch):
    rng, pieces, original = np.random.default_rng(0), [], da.Array.rechunk
    values, weights = rng.normal(size=(32, 8, 8)), rng.integers(1, 4, (1, 8, 8))

    def rechunk(array, *args, **options):
        moved = original(array, *args, **options)
        pieces.extend(map(len, intersect_chunks(array.chunks, moved.chunks)))
        return moved

    monkeypatch.setattr(da.Array, "rechunk", rechunk)
    monkeypatch.setattr(selection, "TILE_BYTES", (1, 1024))
    monkeypatch.setattr(on_workers, "_SENT_BYTES", 64)
    data = da.from_array(values, chunks)
    found = ds.quantile_along(data, Q, axes, weights=weights, method="inverted_cdf")
    assert max(pieces) <= 8
    assert_array_equal(found.compute(), weighted(values, Q, axes, weights))


@pytest.mark.slow
@pytest.mark.usefixtures("client")
def test_a_workers_bands_take_turns(monkeypatch):
    monkeypatch.setattr(selection, "TILE_BYTES", (1, 1024))
    monkeypatch.setattr(on_workers, "_SENT_BYTES", 64)
    monkeypatch.setattr(run, "worker_sizes", lambda: [(1, 2**30)])
    with dask.config.set({"array.rechunk.method": "p2p"}):
        graph = dict(ds.quantile_along(da.ones((64, 8, 8), chunks=(1, 8, 8)), 0.5, 0).dask)
    barriers = set(barriers_of(graph))
    earlier = sorted(len(barriers & cull(graph, own)[0].keys()) - 1 for own in barriers)
    assert earlier == [0] * 8 + [*range(8, 16)]


@pytest.mark.slow
@pytest.mark.usefixtures("client")
@pytest.mark.parametrize("plan", ["tiles", "passes"])
def test_on_workers(plan):
    rng = np.random.default_rng(0)
    values = np.ma.masked_less(rng.normal(size=(120, 8, 9)), -1)
    data = da.from_array(values, (10, 8, 9)).persist()
    with planned(plan):
        found = ds.quantile_along(data, Q, 0)
    assert any(("p2p" if plan == "tiles" else plan) in name for name in found.dask.layers)
    assert_array_equal(found.compute(), by_numpy(values.filled(np.nan), Q, 0))


@pytest.mark.parametrize("has_weights", [False, True])
def test_both_back_ends(kernels, has_weights):
    rng = np.random.default_rng(0)
    values, labels = rng.normal(size=(3, 50, 4)).astype("f4").clip(0), np.arange(50) % 3
    values[rng.random(values.shape) < 0.2] = values[0, :, 0] = np.nan
    weights = rng.integers(0, 4, (1, 50, 4)) if has_weights else None
    options = {"weights": weights, "method": "inverted_cdf"}
    wanted = by_group(values, Q, (1,), labels, 3, **options)
    for data in [values] if kernels == "cpu" else [values, sys.modules["cupy"].asarray(values)]:
        found = ds.quantile_along(data, Q, 1, by=labels, window=3, **options)
        assert type(found) is type(data)
        assert_array_equal(to_host(found), wanted)


@pytest.mark.slow
def test_xarray_is_not_imported():
    script = "import sys, dask_strata as ds; ds.quantile_along([1]); exit('xarray' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
