import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from oracles import columns, cut_up, frame_of, inverted_cdf, partitioned
from sklearn.preprocessing import KBinsDiscretizer

import dask_strata as ds


def codes_of(binner, values):
    return binner.transform(pd.DataFrame({"x": values}))["x"].tolist()


def test_each_of_few_values_has_its_own_bin():
    binner = ds.QuantileBinner(n_bins=4).fit(partitioned([0] * 17 + [4, 5, 6]))
    assert codes_of(binner, [0, 4, 5, 6]) == [0, 1, 2, 3]


def test_both_zeros_share_a_bin():
    binner = ds.QuantileBinner(n_bins=4).fit(partitioned([-1, -0.0], [0.0, 1]))
    assert binner.n_bins_["x"] == 3
    assert codes_of(binner, [-1, -0.0, 0.0, 1]) == [0, 1, 1, 2]


def test_missing_and_unseen_values():
    binner = ds.QuantileBinner(n_bins=2).fit(partitioned([1, 2, np.nan, 3, 4]))
    assert binner.missing_code_ == 2
    assert codes_of(binner, [1, 2, np.nan, 3, 4, -50, np.inf]) == [0, 0, 2, 1, 1, 0, 1]


@pytest.mark.slow
@given(columns(), st.sampled_from([2, 7, 255, 300]))
def test_codes_follow_the_edges_and_no_bin_is_lost(column, n_bins):
    rng, values, weights = column
    frame, name = frame_of(values, weights)
    binner = ds.QuantileBinner(n_bins).fit(cut_up(frame, 3, rng), sample_weight=name)
    codes = binner.transform(frame)["x"].to_numpy()
    inner = binner.bin_edges_["x"][1:-1]
    np.testing.assert_array_equal(
        codes, np.where(pd.isna(values), n_bins, np.searchsorted(inner, values))
    )
    assert codes.dtype == (np.uint8 if n_bins < 256 else np.uint16)
    used = ~pd.isna(values) & (True if weights is None else weights > 0)
    assert len(set(codes[used])) == binner.n_bins_["x"] == min(n_bins, len(set(values[used])))


@pytest.mark.slow
@given(columns(most_rows=12_000), st.sampled_from([2, 16, 255]))
def test_exact_edges_do_not_depend_on_the_partitioning(column, n_bins):
    rng, values, weights = column
    frame, name = frame_of(values, weights)
    whole = ds.QuantileBinner(n_bins, exact=True).fit(frame, sample_weight=name)
    shuffled = cut_up(frame.sample(frac=1, random_state=0), 5, rng)
    parts = ds.QuantileBinner(n_bins, exact=True).fit(shuffled, sample_weight=name)
    np.testing.assert_array_equal(whole.bin_edges_["x"], parts.bin_edges_["x"])
    if weights is None:
        assert whole.n_bins_["x"] == min(n_bins, frame["x"].nunique())


def test_exact_edges_are_numpys_quantiles_also_with_equal_weights():
    values = np.random.default_rng(0).normal(size=32_000)
    for weights in None, np.full(32_000, 0.1):
        binner = ds.QuantileBinner(32, exact=True).fit(values[:, None], sample_weight=weights)
        np.testing.assert_array_equal(
            binner.bin_edges_[0], inverted_cdf(values, np.arange(33) / 32)
        )


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("shares", [[0.7], [0.98], [0.3, 0.2, 0.1]])
def test_heavy_values_are_alone_and_the_rest_is_spread_evenly(shares, exact):
    rng = np.random.default_rng(1)
    which = rng.choice(len(shares) + 1, 300_000, p=[*shares, 1 - sum(shares)])
    values = np.where(which < len(shares), which / 2, rng.normal(size=300_000))
    frame = pd.DataFrame({"x": values})
    codes = ds.QuantileBinner(64, exact=exact).fit(cut_up(frame, 9, rng)).transform(frame)["x"]
    light = np.bincount(codes[which == len(shares)], minlength=64)
    assert (light == 0).sum() == len(shares)
    assert light.max() < 1.2 * light[light > 0].min()


def test_other_columns_pass_through_and_names_match():
    frame = pd.DataFrame(
        {"id": list("abcd"), "x": [4, 3, 2, 1], "y": [0, 1, 0, 1], "w": 1.0, "z": [1, 2, 3, 4.0]},
        index=[5, 5, 2, 9],
    ).astype({"id": "category"})
    binner = ds.QuantileBinner(2).fit(frame, "y", sample_weight="w")
    expected = frame.assign(x=np.uint8([1, 1, 0, 0]), z=np.uint8([0, 0, 1, 1]))
    pd.testing.assert_frame_equal(binner.transform(frame[frame.columns[::-1]]), expected)
    lazy = binner.transform(dd.from_pandas(frame, 2, sort=False))
    pd.testing.assert_frame_equal(lazy.compute(), expected)
    pd.testing.assert_series_equal(lazy.dtypes, expected.dtypes)
    assert binner.transform(frame.assign(x=2.5, z=2))[["x", "z"]].iloc[0].tolist() == [1, 0]
    with pytest.raises(ds.StrataError, match="'z'"):
        binner.transform(frame.drop(columns="z"))
    with pytest.raises(ds.StrataError, match="'z' was float64"):
        binner.transform(frame.assign(z="text"))


def test_a_column_that_files_lack_is_missing_there(tmp_path):
    pd.DataFrame({"a": [1, 2]}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"a": [3], "c": [6], "note": ["n"]}).to_parquet(tmp_path / "1.parquet")
    data = ds.open_dataset(tmp_path, partition_size=1)
    binner = ds.QuantileBinner().fit(data)
    codes = binner.transform(data).compute()
    assert codes[["a", "c"]].to_dict("list") == {"a": [0, 1, 2], "c": [255, 255, 0]}
    assert codes["note"].isna().tolist() == [True, True, False]
    assert binner.transform(tmp_path / "0.parquet").compute()["c"].tolist() == [255, 255]


def test_arrays_give_arrays():
    values = np.random.default_rng(2).normal(size=(3000, 20))
    binner = ds.QuantileBinner(10).fit(values)
    expected = np.stack(
        [np.searchsorted(binner.bin_edges_[i][1:-1], values[:, i]) for i in range(20)], 1
    )
    np.testing.assert_array_equal(binner.transform(values), expected)
    lazy = binner.transform(da.from_array(values, chunks=(700, 8)))
    assert (lazy.shape, lazy.dtype) == (values.shape, np.uint8)
    np.testing.assert_array_equal(lazy.compute(), expected)
    some = ds.QuantileBinner(10, columns=[3]).fit_transform(values)
    np.testing.assert_array_equal(some, np.where(np.arange(20) == 3, expected, values))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csc_matrix])
def test_sparse_codes_count_from_the_bin_of_zero(kind):
    rng = np.random.default_rng(3)
    dense = rng.normal(size=(4000, 5)) * (rng.random((4000, 5)) < [0, 0.1, 0.5, 0.9, 1])
    dense[7, 2] = np.nan
    given = kind(dense)
    binner = ds.QuantileBinner(16).fit(given)
    codes = binner.transform(given)
    expected = binner.transform(dense).astype(int) - binner.transform(np.zeros((1, 5)))
    expected[7, 2] = binner.missing_code_
    assert (type(codes), codes.dtype, codes.nnz) == (kind, np.int8, np.count_nonzero(expected))
    np.testing.assert_array_equal(codes.toarray(), expected)
    np.testing.assert_array_equal(given.toarray(), dense)


def test_codes_of_cells_keep_each_files_own_genes(shared_data):
    pytest.importorskip("anndata")
    cells = ds.open_dataset(shared_data / "cells" / "panels")
    binner = ds.QuantileBinner(8).fit(cells)
    codes = binner.transform(cells)
    assert codes.index.n_feature_sets == 2
    for read, found in zip(cells.to_matrices(), codes.to_matrices(), strict=True):
        (values, genes), (own, own_genes) = read.compute(), found.compute()
        assert scipy.sparse.issparse(own)
        assert list(own_genes) == list(genes)
        inner = binner.bin_edges_[genes[5]][1:-1]
        expected = np.searchsorted(inner, values[:, [5]].toarray()) - np.searchsorted(inner, 0)
        np.testing.assert_array_equal(own[:, [5]].toarray(), expected)
    some = list(binner.n_bins_.index[[9, 2]])
    top = ds.sketch(codes, columns=some).compute().max
    np.testing.assert_array_equal(top, binner.n_bins_[some] - 1)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees_learn_as_well_from_the_codes(library, shared_data):
    module = pytest.importorskip(library)
    train, test = (
        pd.read_parquet(shared_data / "tasks" / "adult" / f"{part}.parquet")
        for part in ("train", "test")
    )
    binner = ds.QuantileBinner().fit(train)
    numeric = list(binner.n_bins_.index)

    def accuracy(prepare, **options):
        if library == "xgboost":
            model = module.XGBClassifier(n_estimators=30, n_jobs=1, **options)
        else:
            model = module.LGBMClassifier(n_estimators=30, n_jobs=1, verbose=-1)
        model.fit(prepare(train)[numeric], train["label"] == ">50K")
        return model.score(prepare(test)[numeric], test["label"] == ">50K")

    binned = accuracy(binner.transform, missing=binner.missing_code_)
    assert binned > max(0.82, accuracy(lambda frame: frame) - 0.005)


def test_a_sketch_too_coarse_for_the_bins_warns():
    sketch = ds.sketch(np.arange(10_000), eps=0.1).compute()
    with pytest.warns(UserWarning, match="eps=0.001"):
        ds.QuantileBinner.from_sketch(sketch)


def test_the_inverse_is_scikit_learns():
    values = np.random.default_rng(4).lognormal(size=(800, 3))
    theirs = KBinsDiscretizer(8, encode="ordinal", quantile_method="inverted_cdf").fit(values)
    binner = ds.QuantileBinner(8).fit(values)
    codes = binner.transform(values)
    expected = theirs.inverse_transform(codes)
    np.testing.assert_allclose(binner.inverse_transform(codes), expected)
    lazy = binner.inverse_transform(da.from_array(codes, chunks=(300, 2)))
    np.testing.assert_allclose(lazy.compute(), expected)


@pytest.mark.slow
@given(columns(most_rows=2000), st.sampled_from([2, 7, 255]))
def test_the_inverse_lies_in_its_bin(column, n_bins):
    frame, name = frame_of(*column[1:])
    binner = ds.QuantileBinner(n_bins).fit(frame, sample_weight=name)
    codes = binner.transform(frame)
    back = binner.inverse_transform(codes)
    assert back["x"].isna().equals(codes["x"] == n_bins)
    # Floats cannot tell the largest whole numbers apart.
    if frame["x"].dtype.kind not in "iu" or frame["x"].astype(float).abs().max() < 2**52:
        pd.testing.assert_frame_equal(binner.transform(back), codes)


def test_the_inverse_of_whole_numbers_times_and_infinities():
    days = pd.to_datetime(["2024-01-01", "2024-01-03", None], utc=True)
    frame = pd.DataFrame({"n": [3, 4, 8], "t": days, "x": [-np.inf, 1, np.inf], "none": np.nan})
    binner = ds.QuantileBinner().fit(frame)
    expected = frame.assign(n=[3.0, 4, 6], t=days - pd.to_timedelta([0, 1, 0], "D").as_unit("s"))
    back = binner.inverse_transform(binner.transform(frame))
    pd.testing.assert_frame_equal(back, expected.assign(x=[-np.inf, 1, 1]))


@pytest.mark.parametrize("code", [3, -1, 0.5, np.inf])
def test_what_is_no_code_has_no_inverse(code):
    binner = ds.QuantileBinner().fit(pd.DataFrame({"a": [1.0, 2, 3], "b": [1.0, 2, 3]}))
    with pytest.raises(ds.StrataError, match=f"'b' has the value {code}"):
        binner.inverse_transform(pd.DataFrame({"a": [0.0, 1], "b": [0.0, code]}))


def test_the_inverse_of_sparse_codes_keeps_the_zeros():
    dense = np.array([[-3.0], [-1], [0], [0], [2], [np.nan]])
    binner = ds.QuantileBinner().fit(dense)
    back = binner.inverse_transform(binner.transform(scipy.sparse.csr_array(dense)))
    np.testing.assert_array_equal(back.toarray()[:, 0], [-3, -2, 0, 0, 1, np.nan])
