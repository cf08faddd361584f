"""A second fit goes on from the first."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree

import dask_strata as ds
from dask_strata.learning.model import warm
from dask_strata.learning.train.history import History

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")
CENTRES = np.random.default_rng(0).normal(size=(12, 6)) * 2.5
NAMES = np.array([*"abcdefghijkl"])
OLD, NEW = np.arange(0, 12, 2), np.arange(1, 12, 2)


def blobs(classes, n_rows, seed, form="columns"):
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, n_rows)
    points = CENTRES[labels] + 0.7 * rng.normal(size=(n_rows, 6))
    if form == "vector":
        frame = pd.DataFrame({"point": list(points)})
    elif form == "text":
        words = [[f"w{label}x{i}" for i in rng.integers(5, size=3)] for label in labels]
        frame = pd.DataFrame({"text": ["please " + " ".join(own) for own in words]})
    else:
        frame = pd.DataFrame(points).add_prefix("x").assign(shop=rng.choice([*"pq"], n_rows))
    return frame.assign(label=NAMES[labels])


def learner(kind=ds.ShardedClassifier, **settings):
    return kind(**{"time_limit": None, "max_epochs": 8, "warm_start": True, **settings})


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("warm") / "model"
    learner(n_shards=2).fit(blobs(OLD, 900, 0), "label").save(path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("form", ["columns", "vector", "text"])
def test_new_classes_are_learnt_and_those_that_the_rows_lack_stay(form):
    model = learner(text_columns=["text"] if form == "text" else None)
    old = blobs(OLD, 500, 2, form)
    before = model.fit(blobs(OLD, 900, 0, form), "label").score(old, "label")
    model.fit(blobs([0, 1, 3], 400, 1, form), "label")
    assert model.classes_.tolist() == [*"abcdegik"]
    lacked = old[old["label"] != "a"]
    assert model.score(lacked, "label") > 0.8 * before > 0.7
    assert model.score(blobs([0, 1, 3], 300, 3, form), "label") > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("n_shards", [1, 3])
@pytest.mark.parametrize("shared", [2**21, 0])
def test_a_loaded_ensemble_goes_on_with_other_shards(stored, n_shards, shared, monkeypatch):
    monkeypatch.setattr(warm, "_MOST_SHARED_WEIGHTS", shared)
    model = ds.ShardedClassifier.load(stored).set_params(n_shards=n_shards, max_epochs=1)
    # Ranks that share a network each need only some of the earlier classes.
    with dask.config.set({"strata.batch_size": None if shared else 32}):
        model.fit(blobs([1], 8, 1), "label")
    assert model.score(blobs(OLD, 500, 2), "label") > 0.8
    assert len(model.classes_) == 7


def test_a_rank_may_have_no_rows(stored):
    model = ds.ShardedClassifier.load(stored).set_params(n_shards=3, max_epochs=1)
    assert model.fit(blobs([1], 2, 1), "label").score(blobs(OLD, 500, 2), "label") > 0.8


@pytest.mark.slow
def test_on_workers_and_into_the_folder_that_holds_the_earlier_model(client, tmp_path):
    model = learner(checkpoint_dir=tmp_path).fit(blobs(OLD, 900, 0), "label")
    model.fit(pd.concat([blobs(NEW, 500, 1), blobs(OLD, 100, 4)]), "label")
    assert ds.ShardedClassifier.load(tmp_path).score(blobs(range(12), 600, 2), "label") > 0.9


def test_new_categories_get_codes_and_old_ones_keep_theirs():
    def rows(kinds):
        kind = np.resize(kinds, 240)
        return pd.DataFrame({"first": kind, "second": "x", "label": np.isin(kind, ["b", "d"])})

    model = learner().fit(rows(["a", "b"]), "label").fit(rows(["d", "c"]), "label")
    assert model.score(rows([*"abcd"]), "label") == 1


def test_a_regressor_reaches_targets_beyond_its_range():
    def rows(levels, seed):
        rng = np.random.default_rng(seed)
        level = rng.choice(levels, 600)
        return pd.DataFrame({"kind": level.astype(str), "label": level + rng.normal(size=600)})

    model = learner(ds.ShardedRegressor, max_epochs=12).fit(rows([0, 10], 0), "label")
    model.fit(rows([-30, 0, 10, 40], 1), "label")
    found = model.predict(pd.DataFrame({"kind": ["-30", "0", "10", "40"]}))
    np.testing.assert_allclose(found, [-30, 0, 10, 40], atol=4)
    assert not model.history_["wild_targets"]


def test_without_the_setting_a_fit_starts_again(stored):
    model = ds.ShardedClassifier.load(stored).set_params(warm_start=False, max_epochs=1, n_shards=1)
    assert model.fit(blobs([1, 3], 60, 1), "label").classes_.tolist() == ["b", "d"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.drop(columns="x1"), "'x1', which the data lacks"),
        (lambda rows: rows.assign(label=1), "'label' held text"),
        (lambda rows: rows.assign(shop=1), "'shop' held text"),
    ],
)
def test_other_data_is_refused_and_the_model_stays(stored, change, message):
    model, rows = ds.ShardedClassifier.load(stored), blobs(OLD, 60, 1)
    before = model.predict_proba(rows)
    with pytest.raises(ds.StrataError, match=message):
        model.fit(change(rows), "label")
    np.testing.assert_array_equal(model.predict_proba(rows), before)


@pytest.mark.slow
@pytest.mark.parametrize("n_shards", [1, 2])
def test_a_new_class_takes_over_the_rows_of_an_old_one(n_shards):
    def rows(labels):
        return pd.DataFrame({"kind": np.repeat([*"abcd"], 100), "label": np.repeat(labels, 100)})

    model = learner(max_epochs=3, random_state=0).fit(rows([0, 1, 2, 2]), "label")
    # With two partitions, only one rank has rows of the new class.
    later = rows([0, 1, 2, 3])
    model.set_params(n_shards=n_shards).fit(dd.from_pandas(later, n_shards), "label")
    assert model.predict_proba(later[::100]).diagonal().min() > 0.8


@pytest.mark.slow
def test_a_change_among_the_old_classes_is_learnt():
    def swapped(rows):
        return rows.assign(label=rows["label"].replace({"a": "c", "c": "a"}))

    model = learner(random_state=0).fit(blobs(OLD, 900, 0), "label")
    model.fit(swapped(blobs(OLD, 400, 1)), "label")
    assert model.score(swapped(blobs([0, 2], 300, 2)), "label") > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("name", "n_shards"), [("z", 1), ("c", 2)])
def test_a_class_that_was_renamed_or_merged_gives_way(name, n_shards):
    def renamed(rows):
        return rows.assign(label=rows["label"].replace({"a": name}))

    model = learner(random_state=0, n_shards=n_shards).fit(blobs(OLD, 900, 0, "vector"), "label")
    model.fit(renamed(blobs(OLD[:-1], 400, 1, "vector")), "label")
    assert model.score(renamed(blobs([0], 200, 2, "vector")), "label") > 0.9
    assert model.score(blobs(OLD[-1:], 200, 3, "vector"), "label") > 0.8


@pytest.mark.slow
def test_a_small_sample_leaves_the_borders_between_old_classes_alone():
    points = np.random.default_rng(0).random((6000, 6))
    labels = KDTree(points[:20]).query(points)[1]
    rows = pd.DataFrame(points).add_prefix("x").assign(label=labels)
    old, test = rows[:3000], rows[3000:]
    model = learner(random_state=0).fit(old, "label")
    before = model.predict(test)
    model.fit(old[:300], "label")
    assert np.mean(model.predict(test) == before) > 0.93


@pytest.mark.parametrize(("share", "is_rehearsed"), [(0.03, False), (0.5, True)])
def test_a_class_with_few_rows_gets_made_up_ones_unless_it_was_always_rare(share, is_rehearsed):
    x = np.linspace(0, 1, 1000)
    rows = pd.DataFrame({"x": x, "label": x < share})
    model = learner(n_shards=1, max_epochs=4, random_state=0).fit(rows, "label")
    later = pd.concat([rows[x < share][::2][:12], rows[x >= share].sample(388, random_state=0)])
    with dask.config.set({"strata.batch_size": 40}):
        model.set_params(max_epochs=1).fit(later, "label", validation=0)
    assert (model.history_["steps"] > 10) == is_rehearsed


@pytest.mark.slow
def test_no_vote_is_taken_among_rows_that_lack_a_class():
    points = np.random.default_rng(0).random((1600, 2))
    rows = pd.DataFrame(points).add_prefix("x").assign(label=KDTree(points[:40]).query(points)[1])
    model = learner(max_epochs=2, random_state=0).fit(rows, "label")
    lacked = rows[rows["label"] < 20]
    before = model.score(lacked, "label")
    model.set_params(neighbours=True).fit(rows.drop(lacked.index), "label", validation=0.35)
    assert model.score(lacked, "label") > 2 / 3 * before > 0.4


@pytest.mark.parametrize(
    ("new", "dtype"),
    [
        (pd.Index([2.0, 3.0]), "int32"),
        (pd.Index([3], dtype="uint8"), "int32"),
        (pd.Index([2**40]), "int64"),
        (pd.Index([0.5]), "float64"),
    ],
)
def test_numbers_of_another_type_give_classes_that_are_numbers(new, dtype):
    rows = pd.DataFrame({"x": 0.0, "label": np.array([1, 2], "int32")})
    model = learner(max_epochs=1).fit(rows, "label")
    model.fit(pd.DataFrame({"x": 1.0, "label": new}), "label")
    assert model.classes_.tolist() == sorted({1, 2, *new})
    assert model.predict(rows).dtype == dtype


@pytest.mark.slow
def test_weights_that_were_learnt_before_are_not_shrunk(stored, monkeypatch):
    monkeypatch.setattr(History, "has_stalled", lambda _: True)
    monkeypatch.setattr(History, "is_noisy", lambda _: True)
    monkeypatch.setattr(warm, "_MOST_SHARED_WEIGHTS", 0)
    model, old = ds.ShardedClassifier.load(stored).set_params(n_shards=1), blobs(OLD[1:], 300, 2)
    model.fit(blobs([0, 1], 400, 1), "label")
    assert model.evaluate(old, "label")["log_loss"] < 0.5
