"""Binners, transformers and scalers by group, against pandas and scikit-learn."""

import pickle
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from oracles import cut_up
from sklearn import preprocessing
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import dask_strata as ds
from dask_strata.pipelines.dataset import feed_for
from dask_strata.sketches.exact import bin_search, brackets

DAY = pd.Grouper(key="time", freq="D")
FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(params=[ds.QuantileBinner, ds.QuantileTransformer, ds.RobustScaler])
def kind(request):
    return request.param


def requests(seed=0, n_rows=3000):
    """Groups of very different sizes and scales, with missing keys and values."""
    rng = np.random.default_rng(seed)
    shop = np.minimum(rng.geometric(0.4, n_rows), 9)
    seconds = pd.to_timedelta(rng.integers(3 * 86_400, size=n_rows), "s")
    return pd.DataFrame(
        {
            "x": pd.Series(rng.lognormal(shop)).mask(rng.random(n_rows) < 0.05),
            "shop": pd.Series([f"s{i}" for i in shop], dtype="string").mask(shop == 3),
            "n": rng.poisson(shop),
            "time": pd.Timestamp("2024-03-30", tz="Europe/Paris") + seconds,
        }
    )


def groups_of(frame, by):
    keys = [frame["time"].dt.normalize() if key is DAY else frame[key] for key in by]
    return frame.groupby(keys, dropna=False)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("by", [["shop"], [DAY, "shop"]])
def test_ranks_are_those_of_pandas(by):
    frame, rng = requests(1), np.random.default_rng(1)
    fitted = ds.QuantileTransformer(n_quantiles=3000, by=by).fit(cut_up(frame, 3, rng))
    found, groups = fitted.transform(frame), groups_of(frame, by)
    for name in "x", "n":
        own = groups[name]
        expected = (own.rank() - 1) / (own.transform("count") - 1)
        expected = expected.mask(frame[name] == own.transform("max"), 1.0)
        expected = expected.mask(frame[name] == own.transform("min"), 0.0)
        np.testing.assert_allclose(found[name], expected, atol=1e-12)
    back = fitted.inverse_transform(found)
    pd.testing.assert_frame_equal(back, frame.astype({"n": float}))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("n_bins", [2, 8])
def test_codes_are_those_of_qcut_and_go_back_to_their_middles(n_bins):
    rng = np.random.default_rng(n_bins)
    keys = rng.permutation(np.repeat(np.arange(30), n_bins * rng.integers(2, 20, 30)))
    frame = pd.DataFrame({"k": keys, "x": rng.normal(keys)})
    binner = ds.QuantileBinner(n_bins, by="k").fit(cut_up(frame, 3, rng))
    codes = binner.transform(frame)
    expected = frame.groupby("k")["x"].transform(pd.qcut, n_bins, labels=False)
    np.testing.assert_array_equal(codes["x"], expected)
    edges = np.stack(binner.bin_edges_["x"])
    middles = (edges[:, :-1] + edges[:, 1:]) / 2
    np.testing.assert_allclose(binner.inverse_transform(codes)["x"], middles[keys, expected])
    assert (binner.n_bins_["x"] == n_bins).all()


@pytest.mark.usefixtures("kernels")
def test_scaling_is_that_of_pandas():
    frame, by = requests(2), ["shop", DAY]
    scaler = ds.RobustScaler(clip=(5, 90), impute=True, by=by)
    found = scaler.fit(cut_up(frame, 3, np.random.default_rng(2))).transform(frame)
    for name in "x", "n":
        own = groups_of(frame, by)[name]
        low, first, median, third, high = (
            own.transform("quantile", q) for q in (0.05, 0.25, 0.5, 0.75, 0.9)
        )
        tame, scale = frame[name].clip(low, high).fillna(median), (third - first).replace(0, 1)
        np.testing.assert_allclose(found[name], (tame - median) / scale, atol=1e-12)
        np.testing.assert_allclose(scaler.inverse_transform(found)[name], tame, atol=1e-9)
        np.testing.assert_allclose(scaler.center_[name], own.median())


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
def test_large_groups_are_within_the_error_and_exact_bins_ignore_the_partitioning(weighted):
    frame, rng = requests(3, 60_000)[["shop", "x"]].dropna(), np.random.default_rng(3)
    weights = {"sample_weight": "w"} if weighted else {}
    frame = frame.assign(w=rng.integers(1, 4, len(frame))) if weighted else frame
    rows = frame.loc[frame.index.repeat(frame["w"])] if weighted else frame
    found = ds.QuantileTransformer(by="shop").fit(cut_up(frame, 7, rng), **weights).transform(rows)
    own = rows.groupby("shop")["x"]
    assert (abs(found["x"] - own.rank(pct=True)) <= 2e-3 + 3 / own.transform("size")).all()
    binner = ds.QuantileBinner(16, exact=True, by="shop").fit(cut_up(frame, 7, rng), **weights)
    for shop, values in own:
        expected = np.quantile(values, np.arange(17) / 16, method="inverted_cdf")
        np.testing.assert_array_equal(binner.bin_edges_["x"][shop], expected)
    alone = ds.QuantileBinner(16, exact=True).fit(frame, **weights)
    new = frame.assign(shop="new")
    pd.testing.assert_frame_equal(binner.transform(new), alone.transform(new))


@pytest.mark.parametrize("weighted", [False, True])
def test_exact_bins_of_groups_that_share_small_passes(weighted, monkeypatch):
    rng = np.random.default_rng(6)
    keys = np.repeat(np.arange(12), [12_000, 40, 1500] * 4)
    frame = pd.DataFrame({"k": keys, "x": rng.normal(keys - 6)})
    # No group's sums may lose their digits to another's.
    frame["w"] = rng.integers(1, 4, len(keys)) * 2.0 ** (-60 * keys) if weighted else 1.0
    monkeypatch.setattr(brackets, "COLLECTED_BYTES", 16 * 20_000 if weighted else 800)
    monkeypatch.setattr(brackets, "_GATHERED", 30)
    for module in brackets, bin_search:
        monkeypatch.setattr(module, "MOST_CUTS", 200)
    binner = ds.QuantileBinner(8, exact=True, by="k", columns="x")
    binner.fit(cut_up(frame, 3, rng), sample_weight="w" if weighted else None)
    for key, own in frame.groupby("k"):
        expected = np.quantile(own.x, np.arange(9) / 8, weights=own.w, method="inverted_cdf")
        np.testing.assert_array_equal(binner.bin_edges_["x"][key], expected)


def test_an_unseen_group_is_ranked_among_the_rows_of_many_small_ones():
    rng = np.random.default_rng(7)
    keys = rng.integers(2000, size=20_000)
    frame = pd.DataFrame({"k": keys, "x": rng.lognormal(keys % 5), "y": -rng.random(len(keys))})
    # Each group is exact in it, so its `eps` costs nothing.
    coarse, expected = ds.sketch(frame, by="k", eps=0.05).compute(), frame.rank(pct=True)
    for made in (
        ds.QuantileTransformer(by="k").fit(frame),
        ds.QuantileTransformer.from_sketch(coarse),
    ):
        found = made.transform(frame.assign(k=-1))
        np.testing.assert_allclose(found[["x", "y"]], expected[["x", "y"]], atol=2e-3)


@pytest.mark.usefixtures("kernels")
def test_all_rows_serve_unseen_groups_and_those_without_values(kind):
    frame = requests(4, 600).drop(columns="time").dropna(subset="shop")
    fitted = kind(by="shop").fit(frame.assign(x=frame["x"].mask(frame["shop"] == "s2")))
    whole = kind().fit(frame.assign(x=frame["x"].mask(frame["shop"] == "s2")))
    for shop, names in ("new", ["x", "n"]), (None, ["x", "n"]), ("s2", ["x"]):
        new = frame.assign(shop=shop)
        found, expected = fitted.transform(new), whole.transform(new)
        pd.testing.assert_frame_equal(found[names], expected[names])
        back = fitted.inverse_transform(found)
        pd.testing.assert_frame_equal(back[names], whole.inverse_transform(expected)[names])


def test_every_kind_of_input_gives_the_same(kind, tmp_path):
    frame = requests(5, 500).drop(columns="time")
    fitted = kind(by="shop").fit(frame)
    expected = fitted.transform(frame)
    frame.to_parquet(tmp_path / "rows.parquet")
    for data in (
        tmp_path / "rows.parquet",
        dd.from_pandas(frame.astype({"shop": "category"}), 3),
        pa.Table.from_pandas(frame, preserve_index=False),
    ):
        for found in fitted.transform(data), kind(by="shop").fit_transform(data):
            found = found.to_pandas() if isinstance(found, pa.Table) else found.compute()
            pd.testing.assert_frame_equal(found.astype({"shop": "string"}), expected)
    assert fitted.transform(frame[:0]).dtypes.equals(expected.dtypes)

    numbered = frame.assign(shop=frame["shop"].str[1].astype(float))
    values, expected = numbered.to_numpy(), expected.assign(shop=numbered["shop"]).to_numpy()
    np.testing.assert_array_equal(kind(by="shop").fit(numbered).transform(values), expected)
    lazy = kind(by=1).fit_transform(da.from_array(values, chunks=(200, 2)))
    np.testing.assert_array_equal(lazy.compute(), expected)


def test_keys_may_be_hive_folders_and_change_their_type(kind, tmp_path):
    frame = pd.DataFrame({"x": np.arange(40.0) ** 2, "k": np.arange(40) // 10})
    frame.to_parquet(tmp_path, partition_cols="k", index=False)
    fitted, expected = kind(by="k").fit(tmp_path), kind(by="k").fit_transform(frame)
    np.testing.assert_array_equal(fitted.transform(tmp_path).compute(), expected)
    np.testing.assert_array_equal(fitted.transform(frame.astype(float)), expected)
    with pytest.raises(ds.StrataError, match="lacks 'k'"):
        fitted.transform(frame[["x"]])
    with pytest.raises(ds.StrataError, match="key 'k'"):
        fitted.transform(frame.astype({"k": str}))


@pytest.mark.parametrize("by", ["shop", [pd.Grouper(key="time", freq="7h", label="right"), "shop"]])
def test_a_sketch_a_stored_copy_and_a_clone_give_what_fit_does(kind, by, tmp_path):
    frame = requests(6, 500).astype({"shop": "category"})
    fitted = kind(by=by).fit(frame)
    fitted.save(tmp_path / "fitted")
    loaded, made = (
        kind.load(tmp_path / "fitted"),
        kind.from_sketch(ds.sketch(frame, by=by).compute()),
    )
    # These rows begin on a later day, from which their buckets must not count.
    later = frame[frame["time"] >= "2024-03-31"]
    expected = fitted.transform(frame).loc[later.index]
    for other in loaded, made, clone(loaded).fit(frame), pickle.loads(pickle.dumps(fitted)):
        pd.testing.assert_frame_equal(other.transform(later), expected, check_like=other is made)
    assert "groups" in fitted._repr_html_()


@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        (ds.QuantileBinner, "binner-2", [0, 1, 0, 0]),
        (ds.QuantileTransformer, "transformer-2", [0.5, 1, 0, 0.4]),
        (ds.RobustScaler, "scaler-1", [0, 1, -1, -3.5 / 15.25]),
    ],
)
def test_stored_examples_open(kind, name, expected):
    """They were fitted to 1, 2 and 3 in group a, and 10, 20 and 30 in group b."""
    frame = pd.DataFrame({"k": list("aabc"), "x": [2, 3, 10, 3]})
    np.testing.assert_allclose(kind.load(FIXTURES / name).transform(frame)["x"], expected)


def test_in_a_pipeline(kind):
    frame = requests(7).dropna().drop(columns="time")
    label = frame["x"] > frame.groupby("shop")["x"].transform("median")
    encoder = make_column_transformer(
        (preprocessing.OneHotEncoder(), ["shop"]), (preprocessing.StandardScaler(), ["x"])
    )
    pipeline = make_pipeline(kind(by="shop"), encoder, LogisticRegression(C=100))
    assert pipeline.fit(frame, label).score(frame, label) > 0.95
    assert list(pipeline[0].get_feature_names_out()) == list(frame)


@pytest.fixture(scope="module")
def cells():
    anndata, rng = pytest.importorskip("anndata"), np.random.default_rng(8)
    batch = rng.integers(1, 4, 300)
    counts = rng.lognormal(batch[:, None], size=(300, 4)) * (rng.random((300, 4)) < 0.4)
    obs = pd.DataFrame({"batch": batch}, [f"c{i}" for i in range(300)])
    return anndata.AnnData(scipy.sparse.csr_matrix(counts), obs, pd.DataFrame(index=list("abcd")))


@pytest.mark.usefixtures("kernels")
def test_sparse_cells_by_a_column_of_obs(kind, cells, tmp_path):
    fitted, dense = kind(by="batch").fit(cells), cells.to_df().assign(batch=cells.obs["batch"])
    coded = fitted.transform(dense)
    expected = coded.to_numpy(float)[:, :4]
    back = np.where(expected == 0, 0, fitted.inverse_transform(coded).to_numpy()[:, :4])
    np.testing.assert_allclose(fitted.transform(cells).X.toarray(), expected)
    cells.write_h5ad(tmp_path / "cells.h5ad")
    lazy = fitted.transform(tmp_path / "cells.h5ad")
    for data, wanted in (lazy, expected), (fitted.inverse_transform(lazy), back):
        [part] = ds.open_dataset(data, columns=["b", "c"]).to_matrices()
        np.testing.assert_allclose(part.compute()[0].toarray(), wanted[:, 1:3])


def test_the_tables_are_in_one_task_of_a_graph(cells, tmp_path):
    rng = np.random.default_rng(9)
    frame = pd.DataFrame(rng.random((20_000, 4)), columns=list("abcd"))
    frame["batch"] = rng.integers(100, size=len(frame))
    fitted = ds.QuantileTransformer(by="batch").fit(frame)
    for i in range(3):
        frame[:9].to_parquet(tmp_path / f"{i}.parquet")
        cells.write_h5ad(tmp_path / f"{i}.h5ad")
    tables, matrices = (
        ds.open_dataset(f"{tmp_path}/*.{suffix}", partition_size=1)
        for suffix in ("parquet", "h5ad")
    )
    for graph in (
        fitted.transform(tables).optimize().__dask_graph__(),
        fitted.transform(dd.from_pandas(frame[:9], 3)).optimize().__dask_graph__(),
        feed_for(fitted.inverse_transform(fitted.transform(matrices))).map("count", len).graph,
    ):
        assert sum(len(pickle.dumps(task)) > 10**6 for task in dict(graph).values()) == 1


@pytest.mark.slow
def test_many_groups_on_worker_processes(client, tmp_path):
    rng = np.random.default_rng(10)
    frame = pd.DataFrame({"k": rng.integers(20_000, size=200_000).astype(str)})
    frame["x"] = rng.normal(size=len(frame))
    for i in range(4):
        frame[i * 50_000 : (i + 1) * 50_000].to_parquet(tmp_path / f"{i}.parquet", index=False)
    data, own = ds.open_dataset(tmp_path, partition_size=1), frame.groupby("k")["x"]
    codes = ds.QuantileBinner(by="k").fit_transform(data).compute()
    np.testing.assert_array_equal(codes["x"], own.rank() - 1)
    ranker = ds.QuantileTransformer(by="k")
    back = ranker.inverse_transform(ranker.fit_transform(data)).compute()
    np.testing.assert_allclose(back["x"], frame["x"])
    scaled = ds.RobustScaler((0, 0), by="k").fit_transform(data).compute()
    np.testing.assert_allclose(scaled["x"], frame["x"] - own.transform("median"), atol=1e-12)


@pytest.mark.slow
def test_an_array_by_group_stays_on_the_gpu(kind, stand_in):
    frame = requests(11, 500)
    values = frame[["n", "x"]].to_numpy()
    fitted = kind(by=0).fit(stand_in.asarray(values))
    found = fitted.transform(stand_in.asarray(values))
    np.testing.assert_allclose(found.get(), kind(by=0).fit_transform(values), atol=1e-12)
    back = fitted.inverse_transform(found)
    np.testing.assert_allclose(back.get(), fitted.inverse_transform(found.get()))
