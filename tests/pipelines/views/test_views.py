from html.parser import HTMLParser
from io import BytesIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dask_strata as ds
from dask_strata.drift.common import CommonValues
from dask_strata.pipelines.sketching import summary_of
from dask_strata.pipelines.views.comparisons import common_chart
from dask_strata.pipelines.views.distributions import distribution_charts, distributions

HOSTILE = '<img src=x>$\\frac$"'


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            HOSTILE: random.lognormal(size=400),
            "when": pd.date_range("2024-01-01", periods=400, tz="Asia/Tokyo"),
            "day": pd.date_range("2024-01-01", periods=400).date,
            "clock": pd.date_range("2024-01-01", periods=400, freq="min").time,
            "span": pd.to_timedelta(np.arange(400), "s"),
            "flag": random.random(400) < 0.3,
            "huge": np.resize([-np.inf, -1e308, 0, 1e308, np.inf], 400),
            "same": 7,
            "empty": np.nan,
        }
    )


@pytest.fixture(scope="module")
def model(frame):
    labels = np.where(frame.flag, HOSTILE, "other")
    return ds.ShardedClassifier(max_epochs=3).fit(frame[[HOSTILE, "flag"]], labels, validation=0.2)


@pytest.fixture(autouse=True)
def pyplot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")


def things(data):
    dataset = ds.open_dataset(data)
    sketch = ds.sketch(dataset).compute()
    estimators = (kind.from_sketch(sketch) for kind in (ds.QuantileBinner, ds.QuantileTransformer))
    return [dataset, dataset.index, sketch, *estimators]


def test_names_and_labels_are_shown_as_text(frame, model):
    for thing in [*things(frame), model]:
        page = Parsed(thing._repr_html_())
        assert "img" not in page.tags
        assert any("<img src=x>" in text for text in page.texts), thing


def test_a_sketch_shows_its_figures():
    texts = Parsed(ds.Sketch().update(pd.DataFrame({"v": [8, 2, 5, None]}))._repr_html_()).texts
    assert texts[-10:] == ["v", "float64", "3", "1", "2", "2", "5", "8", "8", "0%"]
    assert "Sketch" in Parsed(ds.Sketch()._repr_html_()).texts


def test_jupyter_is_given_our_view_of_an_estimator(model):
    for kind in (ds.QuantileBinner, ds.QuantileTransformer, ds.ShardedClassifier):
        assert "(not fitted)" in kind()._repr_mimebundle_()["text/html"]
    assert "max_epochs" in Parsed(model._repr_mimebundle_()["text/html"]).texts


@pytest.mark.slow
def test_views_of_30_000_columns_stay_small():
    for thing in things(np.arange(90_000, dtype=np.float32).reshape(3, -1)):
        html = thing._repr_html_()
        assert "30,000" in html or "30000" in html
        assert len(html) < 12_000


def test_the_band_holds_the_true_distribution():
    values = np.random.default_rng(1).lognormal(size=50_000).round(2)
    sketch = ds.sketch(pd.DataFrame({"v": values}), eps=0.05).compute()
    assert sketch.rank_error["v"] > 0
    [(x, low, high, _)] = distributions(summary_of(sketch), np.linspace(0, 1, 1001))[0].bands
    wide = x[::2] < x[1::2]
    true = np.searchsorted(np.sort(values), (x[::2] + x[1::2]) / 2, "right") / len(values)
    assert ((low[::2] <= true) & (true <= high[::2]))[wide].all()
    assert wide.sum() > 10
    assert (high - low).max() <= 0.101


@pytest.mark.slow
def test_a_sketch_plots_every_kind_of_column(frame):
    sketch = ds.sketch(frame).compute()
    figure = sketch.plot()
    figure.savefig(BytesIO(), dpi=20)
    assert len(figure.axes) == len(frame.columns)
    line = sketch.plot(HOSTILE).axes[0].lines[0]
    assert set(line.get_xdata()) == set(frame[HOSTILE])
    with pytest.raises(KeyError, match="nothing"):
        sketch.plot(["nothing"])


def test_a_model_plots_its_history(model):
    training, validation = model.plot_history().axes[0].lines
    curve = model.history_["curve"]
    assert list(training.get_ydata()) == [point["loss"] for point in curve]
    assert list(validation.get_ydata()) == [point["validation_log_loss"] for point in curve]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["histogram", "tail"])
def test_the_other_plots_take_every_kind_of_column(frame, kind):
    figure = ds.sketch(frame).compute().plot(kind=kind)
    figure.savefig(BytesIO(), dpi=20)
    assert len(figure.axes) == len(frame.columns)


@pytest.mark.parametrize("kind", ["cdf", "histogram", "tail"])
def test_a_sentinel_does_not_flatten_a_plot(kind):
    values = np.r_[np.random.default_rng(0).normal(size=900), [-9999] * 99, 1e12]
    [panel] = ds.sketch(pd.DataFrame({"v": values})).compute().plot(kind=kind).axes
    low, high = panel.get_xlim()
    assert -6 < low < -2 < 2 < high < 6
    assert ("lies beyond" if kind == "histogram" else "-9999") in panel.get_xlabel()


def test_a_sentinel_does_not_flatten_the_boxes_of_groups():
    frame = pd.DataFrame({"k": np.arange(100) % 4, "v": np.r_[[-9999] * 10, np.arange(90)]})
    [panel] = ds.sketch(frame, by="k").compute().plot().axes
    assert panel.get_xlim()[0] > -10
    assert "-9999" in panel.get_xlabel()


@pytest.mark.slow
@pytest.mark.parametrize("n_groups", [3, 200])
def test_groups_have_a_table_and_plots(frame, n_groups):
    keys = [f"{HOSTILE}{n % n_groups}" for n in range(400)]
    sketch = ds.sketch(frame.assign(key=keys), by="key").compute()
    html = sketch._repr_html_()
    assert "img" not in Parsed(html).tags
    assert f"{HOSTILE}1" in Parsed(html).texts
    assert len(html) < 12_000
    sketch.plot([HOSTILE, "when", "huge", "empty"]).savefig(BytesIO(), dpi=20)
    figure = sketch.plot(HOSTILE, kind="histogram")
    figure.savefig(BytesIO(), dpi=20)
    assert len(figure.axes[0].patches) == min(n_groups, 8)


def test_a_groups_median_is_where_the_plot_and_table_put_it():
    frame = pd.DataFrame({"k": [2013, 2014] * 3, "v": [1, 10, 2, 20, 3, 30], "w": 0})
    sketch = ds.sketch(frame, by="k").compute()
    assert list(sketch.plot("v").axes[0].lines[0].get_xdata()) == [2, 20]
    texts = Parsed(sketch._repr_html_()).texts
    assert texts[-20:-10] == ["2014", "v", "3", "0", "10", "10", "20", "30", "30", "0%"]


@pytest.mark.parametrize("time", [pd.Grouper(key="when", freq="D"), "day"])
def test_a_sketch_by_time_and_a_key_has_a_line_for_each_key(frame, time):
    # Values fall as time passes, and the smallest group is left out.
    parts = [
        frame[: 40 + n].assign(key=f"{HOSTILE}{n}", v=100 * n - np.arange(40 + n)) for n in range(9)
    ]
    rows = pd.concat([*parts, frame[:1].assign(when=pd.NaT, day=None, key=f"{HOSTILE}1", v=7)])
    rows["when"] = rows.when.astype(frame.when.dtype)
    sketch = ds.sketch(rows, by=[time, "key"], columns=["v", "huge", "empty"]).compute()
    panel = sketch.plot().axes[0]
    for line, part in zip(panel.lines, parts[1:], strict=True):
        assert list(line.get_ydata()) == list(part.v)
        assert list(line.get_xdata().astype("M8[D]")) == list(part.day)
    labels = [part.key[0] for part in parts[1:]]
    assert [text.get_text() for text in panel.get_legend().get_texts()] == labels
    assert "the 8 largest of 9" in panel.get_xlabel()
    page = Parsed(sketch._repr_html_())
    assert "img" not in page.tags
    assert [text[2:] for text in page.texts if text.startswith("━")][:8] == labels


def test_views_can_show_all_columns_and_a_year_is_plain():
    frame = pd.DataFrame({f"c{n}": [2013, 2014] for n in range(70)})
    dataset, _, sketch, binner, _ = things(frame)
    for thing in (dataset, sketch, binner):
        assert "c69" not in Parsed(thing._repr_html_()).texts
        with pd.option_context("display.max_rows", None):
            assert "c69" in Parsed(thing._repr_html_()).texts
        assert "2,01" not in thing._repr_html_()


def test_charts_have_round_ticks():
    frame = pd.DataFrame(
        {"x": np.linspace(-3.7, 91.3, 400), "t": pd.date_range("2023-11-17", periods=400)}
    )
    texts = Parsed(distribution_charts({"": ds.sketch(frame).compute()}, ["x", "t"])).texts
    expected = {"0", "20", "40", "60", "80", "2024-01-01", "2024-07-01"}
    assert {text for text in texts if "%" not in text} == {"x", "t", *expected}


def test_sentinels_are_left_off_a_charts_scale():
    frame = pd.DataFrame({"x": np.r_[[-9999] * 40, [-999] * 10, np.linspace(-3.7, 91.3, 350)]})
    texts = Parsed(distribution_charts({"": ds.sketch(frame).compute()}, ["x"])).texts
    expected = {"x", "0", "20", "40", "60", "80", "off the scale: -9999, -999"}
    assert {text for text in texts if "%" not in text} == expected


@pytest.mark.parametrize(("far", "off"), [(-9999, ["off the scale: -9999"]), (9, [])])
def test_a_sentinel_is_left_off_the_scale_of_a_flag(far, off):
    sketch = ds.sketch(pd.DataFrame({"x": [far, 0, 1, 1] * 50})).compute()
    texts = Parsed(distribution_charts({"": sketch}, ["x"])).texts
    assert ([text for text in texts if "off" in text], "0.5" in texts) == (off, bool(off))


def test_bars_show_a_changed_value_among_commoner_ones_and_no_ids():
    earlier = np.repeat([f"v{n}" for n in range(20)], np.arange(100, 80, -1))
    ids = [f"id{n}" for n in range(50)]
    for old, new, shown in (
        (earlier, earlier[earlier != "v15"], "v15"),
        (ids, ids, "(all values)"),
    ):
        series = {"old": CommonValues.of(pa.array(old)), "new": CommonValues.of(pa.array(new))}
        assert shown in Parsed(common_chart("c", series, "salt")).texts
