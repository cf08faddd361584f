import itertools
import uuid

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import columns, cut_up, frame_of, inverted_cdf, partitioned, rank_error

import dask_strata as ds
from dask_strata.graphs import exact
from dask_strata.sketches.exact import brackets
from dask_strata.sketches.exact.methods import METHODS

Q = np.append(np.arange(41) / 40, [0.07, 1e-9, 1 - 1e-9])


@pytest.mark.slow
@settings(max_examples=80)
@given(columns(), st.sampled_from([2**28, 4000]))
@pytest.mark.usefixtures("kernels")
def test_equals_numpy_whatever_the_budget(column, budget):
    rng, values, weights = column
    frame, name = frame_of(values, weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(brackets, "COLLECTED_BYTES", budget)
        found = ds.exact_quantile(cut_up(frame, 3, rng), Q, weights=name)["x"]
    if weights is None or (weights % 1 == 0).all():
        np.testing.assert_array_equal(found, inverted_cdf(values, Q, weights))
    else:
        assert rank_error(values, Q, found, weights) < 1e-12


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_other_methods_equal_pandas(method):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"f": rng.normal(size=4001), "i": rng.integers(0, 10**6, 4001)})
    frame.loc[::7, "f"] = np.nan
    found = ds.exact_quantile(cut_up(frame, 4, rng), Q, method=method)
    pd.testing.assert_frame_equal(found, frame.quantile(Q, interpolation=method), rtol=1e-14)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_equals_numpy_in_groups_of_every_size(method):
    rng = np.random.default_rng(0)
    keys = np.repeat(np.arange(1, 42), np.arange(1, 42))
    frame = pd.DataFrame({"k": keys, "x": rng.normal(size=len(keys))})
    found = ds.exact_quantile(frame, Q, by="k", method=method)["x"]
    for key, values in frame.groupby("k")["x"]:
        np.testing.assert_array_equal(found[key], np.quantile(values, Q, method=method))
    whole = ds.exact_quantile(frame, Q, method=method)["x"]
    np.testing.assert_array_equal(whole, np.quantile(frame["x"], Q, method=method))


def test_blends_of_times_and_infinities():
    frame = pd.DataFrame({"t": pd.to_datetime(["2024-01-01", "2024-01-03"]), "x": [1, np.inf]})
    found = ds.exact_quantile(frame, [0, 0.5, 1], method="linear")
    assert found["t"].dt.day.tolist() == [1, 2, 3]
    assert found["x"].tolist() == [1, np.inf, np.inf]


@pytest.mark.parametrize("nonzero", [False, True])
@pytest.mark.usefixtures("kernels")
def test_sparse_input(nonzero):
    rng = np.random.default_rng(1)
    dense = rng.normal(size=(8000, 3)) * (rng.random((8000, 3)) < [0.3, 0.9, 0.9999])
    weights = rng.integers(0, 3, 8000)
    found = ds.exact_quantile(scipy.sparse.csr_array(dense), Q, weights=weights, nonzero=nonzero)
    for i, column in enumerate(np.where(nonzero & (dense == 0), np.nan, dense).T):
        np.testing.assert_array_equal(found[i], inverted_cdf(column, Q, weights))


def test_no_pass_exceeds_its_budget_however_many_quantiles(monkeypatch):
    rng = np.random.default_rng(2)
    frame = pd.DataFrame(rng.normal(size=(40_000, 3)))
    q, passes = rng.random(500), []

    def watched(tally, request, *known):
        passes.append((sum(run.size for _, run in tally.collected), request.cuts.segments.size))
        return brackets.advance(tally, request, *known)

    monkeypatch.setattr(exact, "advance", watched)
    monkeypatch.setattr(brackets, "COLLECTED_BYTES", 8 * 2000)
    monkeypatch.setattr(brackets, "MOST_CUTS", 3000)
    found = ds.exact_quantile(cut_up(frame, 4, rng), q)
    np.testing.assert_array_equal(found, np.quantile(frame, q, axis=0, method="inverted_cdf"))
    collected, cuts = np.max(passes, axis=0)
    assert 0 < collected <= 2000
    assert cuts <= 3000 + 16


def test_data_that_changes_between_passes_is_an_error():
    frame = pd.DataFrame({"x": np.random.default_rng(3).normal(size=20_000)})
    reads = iter(range(1000))
    shifting = partitioned(frame).map_partitions(lambda part: part[next(reads) :], meta=frame[:0])
    with pytest.raises(ds.StrataError, match="changed between two passes"):
        ds.exact_quantile(shifting, Q)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("change", [lambda x: x + 100, lambda x: x.clip(-1, 1), lambda x: -x.abs()])
@pytest.mark.parametrize("job", ["quantiles", "bins"])
def test_values_that_change_between_passes_are_an_error(job, change, weights):
    rng = np.random.default_rng(4)
    frame = pd.DataFrame({"x": rng.normal(size=20_000), "w": rng.random(20_000)})
    # The ends lie in the partition that stays.
    steady, reads = frame.assign(x=frame.x * 3), itertools.count()

    def read(number, _):
        return steady if number else frame.assign(x=change(frame.x)) if next(reads) else frame

    data = dd.from_map(read, range(2), args=[uuid.uuid4().hex], meta=frame[:0])
    binner = ds.QuantileBinner(exact=True, columns="x")
    jobs = {
        "quantiles": lambda: ds.exact_quantile(data, [0.3, 0.9], columns="x", weights=weights),
        "bins": lambda: binner.fit(data, sample_weight=weights),
    }
    with pytest.raises(ds.StrataError, match="'x' changed between two passes"):
        jobs[job]()
