import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import contents, day, mistake, strata, strata_json, write_day, write_job
from scipy.stats import ks_2samp

import dask_strata as ds
from dask_strata.drift import hiding
from dask_strata.drift.measures import Measures
from dask_strata.drift.profile import Inventory
from dask_strata.sources.pieces import FilePiece

AUTO = "{drift: {limits: auto}}"


def run(*flags, code=0):
    return strata_json("run", "job.yaml", *flags, code=code)


def shop(number, rows=400):
    random = np.random.default_rng(number)
    return day(number, rows).assign(
        city=random.choice(["NYC", "SFO", "LAX"], rows),
        user=[f"U{n}" for n in random.integers(0, 1500, rows)],
        order=[f"{number}-{n}" for n in range(rows)],
        card=random.choice(["visa", "debit", "amex"], rows, p=[0.5, 0.4, 0.1]),
    )


def found(record, key="breaches"):
    return {(Path(b["file"]).stem, b["column"], b["check"]) for b in record["drift"][key]}


def start(stages=AUTO, days=12, more=""):
    for number in range(days):
        write_day(number, shop(number))
    write_job(stages, more)
    return run()


FAULTS = {
    ("city", "unfamiliar"): lambda rows: rows.assign(city=rows.city.replace("NYC", "ZZZ")),
    ("user", "unfamiliar"): lambda rows: rows.assign(user=rows.user.str.lower()),
    ("city", "category_distance"): lambda rows: rows.assign(city=rows.city.replace("NYC", "SFO")),
    ("x", "missing"): lambda rows: rows.assign(x=rows.x.where(rows.id % 10 == 0)),
    ("order", "missing"): lambda rows: rows.assign(order=rows.order.where(rows.id % 2 == 0)),
    ("y", "vanished"): lambda rows: rows.assign(y=np.nan),
    ("city", "vanished"): lambda rows: rows.drop(columns="city"),
    ("kind", "constant"): lambda rows: rows.assign(kind="ne"),
    ("y", "constant"): lambda rows: rows.assign(y=0.0),
    ("x", "unfamiliar"): lambda rows: rows.assign(x=rows.x * 60),
    ("y", "distance"): lambda rows: rows.assign(y=rows.y.abs()),
    ("card", "lost_values"): lambda rows: rows.assign(card=rows.card.replace("amex", "visa")),
    ("order", "category_distance"): lambda rows: rows.assign(
        order=rows.order.where(rows.id % 2 == 0, "unknown")
    ),
    ("x", "surge"): lambda rows: rows.assign(x=rows.x.mask(rows.id % 8 == 0, 0.0)),
    ("user", "surge"): lambda rows: rows.assign(user=rows.user.mask(rows.id % 8 == 0, "U7")),
    ("id", "vanished"): lambda rows: rows.drop(columns="id"),
    ("id", "missing"): lambda rows: rows.assign(id=rows.id.where(rows.id % 2 == 0)),
    (None, "rows"): lambda rows: rows[:40],
}


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["", "reader: {partition_size: 2kB, filters: kind != zz}"])
def test_each_broken_file_is_named_among_good_ones(reader):
    start(more=reader)
    before, expected = contents("out/current"), {("day-50", None, "rows")}
    for number, (blame, broken) in enumerate(FAULTS.items(), 20):
        broken(shop(number)).to_parquet(f"events/day-{number}.parquet", row_group_size=150)
        write_day(number + 100, shop(number + 100))
        expected.add((f"day-{number}", *blame))
    write_day(50, shop(50, rows=1200))
    record = run(code=3)
    assert found(record) == expected
    assert record["drift"]["unchecked"] == {"id": "keep", "order": "no common values"}
    assert contents("out/current") == before
    assert len(list(Path("out/batches").iterdir())) == 12


def test_the_message_names_the_file_the_column_and_the_check():
    start("{drift: {limits: auto, action: warn}}")
    write_day(20, shop(20).assign(kind="ne"))
    result = strata("run", "job.yaml")
    assert "Warning: 1 breach. In day-20.parquet, column 'kind', check 'constant'" in result.stderr
    assert result.stdout.startswith("Published 5,200 rows")


def test_each_file_is_read_once(monkeypatch):
    rows, read = [], FilePiece.read
    monkeypatch.setattr(FilePiece, "read", lambda p, *a: rows.append(p.n_rows) or read(p, *a))
    start(), write_day(20, shop(20)), write_day(21, shop(21)), run()
    assert sum(rows) == 14 * 400


@pytest.mark.slow
def test_a_first_run_learns_what_nightly_runs_would(monkeypatch):
    monkeypatch.setattr(hiding, "_hashes", lambda v, _, hashes=hiding._hashes: hashes(v, "one"))
    start(days=4)
    at_once, days = Measures.load("out/current/history"), [shop(n) for n in range(4)]
    true = [ks_2samp(pd.concat(days[:n]).y, days[n].y, method="asymp").statistic for n in (1, 2, 3)]
    assert at_once.of("distance", pd.Index(["y"]))[:, 0] == pytest.approx(true)
    shutil.rmtree("out"), shutil.rmtree("events")
    for number, rows in enumerate(days):
        write_day(number, rows), run()
    for figure, nightly in Measures.load("out/current/history").figures.items():
        assert nightly == pytest.approx(at_once.figures[figure], abs=2e-3, nan_ok=True)
    counts = dict(Inventory.load("out/current/inventory").common["city"].top(9))
    assert counts == pd.concat(days).city.value_counts().to_dict()


@pytest.mark.slow
@pytest.mark.parametrize("days", [1, 2, 10])
def test_a_young_job_stops_gross_faults_and_no_ordinary_file(days):
    def timed(number, rows=400):
        return shop(number, rows).assign(at=pd.Timestamp("2024-01-01") + pd.Timedelta(days=number))

    for number in range(days):
        write_day(number, timed(number))
    write_job(AUTO)
    assert run()["learning"] == {"files": days - 1, "needed": 10}
    rows = timed(20)
    broken = {
        ("x", "constant"): rows.assign(x=-9999.0),
        ("x", "unfamiliar"): rows.assign(x=rows.x * 60),
        ("city", "unfamiliar"): rows.assign(city=rows.city.str.lower()),
        ("x", "missing"): rows.assign(x=rows.x.where(rows.id % 10 == 0)),
        ("y", "vanished"): rows.drop(columns="y"),
        (None, "rows"): rows[:20],
    }
    paths = [write_day(number, own) for number, own in enumerate(broken.values(), 20)]
    assert found(run(code=3)) == {(f"day-{n}", *blame) for n, blame in enumerate(broken, 20)}
    for path in paths:
        path.unlink()
    write_day(30, timed(30, 1500).assign(x=lambda rows: rows.x + 0.5)), write_day(31, timed(31, 60))
    assert "Limits are cautious" in strata("run", "job.yaml").stdout


def test_the_record_lists_blank_text_and_the_columns_without_a_limit():
    late = pd.Timestamp("2024-01-01")

    def dated(number):
        rows = shop(number).assign(day=number, **({"late": late} if number > 8 else {}))
        return rows.assign(order=rows.order.mask(rows.id % 100 == 0, "test"))

    for number in range(12):
        write_day(number, dated(number))
    write_job(AUTO), run(), write_day(12, dated(12).assign(city=pd.array([None] * 400, "string")))
    drift = run(code=3)["drift"]
    assert drift["vanished_columns"] == ["city"]
    assert drift["unchecked"] == {
        "day": "any distance", "late": "no limit yet", "order": "no common values", "id": "keep"
    }  # fmt: skip


def test_a_surge_is_the_largest_gain_of_any_value():
    days = [shop(0), shop(1).assign(y=lambda rows: rows.y.clip(upper=0.5), card="amex")]
    write_day(0, days[0]), write_day(1, days[1]), write_job(AUTO), run()
    names = pd.Index(["y", "card", "city"])
    shares = [[rows[name].value_counts(normalize=True) for rows in days] for name in names]
    true = [new.sub(old, fill_value=0).max() for old, new in shares]
    assert Measures.load("out/current/history").of("surge", names)[0] == pytest.approx(true)


@pytest.mark.slow
def test_a_backfill_is_named_and_left_off_the_chart_of_rows():
    start(), write_day(20, shop(20, rows=20_000))
    assert "(20,000 rows; expected at most 501)" in strata("run", "job.yaml", code=3).stderr
    report = (max(Path("out/runs").iterdir()) / "report.html").read_text()
    assert "off the scale: up to 20,000" in report
    assert ">2k<" in report


@pytest.mark.slow
def test_a_limit_applies_to_each_file():
    start("{drift: {max_distance: 0.2}}", days=1)
    for number in range(20, 29):
        write_day(number, shop(number))
    write_day(29, shop(29).assign(x=shop(29).x + 1000))
    assert found(run(code=3)) == {("day-29", "x", "distance")}
    write_day(29, shop(29).assign(x=np.nan).drop(columns=["y", "city", "id"]))
    record = run(code=3)
    assert found(record) == {("day-29", "x", "vanished"), ("day-29", "y", "vanished")}
    assert found(record, "notices") >= {
        ("day-29", "city", "vanished"),
        ("day-29", "id", "vanished"),
    }
    write_job("{drift: {max_distance: 0.2, require_columns: false}}")
    assert run()["drift"]["breaches"] == []


@pytest.mark.slow
def test_a_first_run_holds_its_files_to_written_limits():
    for number in range(10):
        write_day(number, day(number, shift=1000 * (number == 0)))
    write_job("{drift: {max_distance: 0.2}}")
    assert found(run(code=3)) == {("day-0", "x", "distance")}
    assert not Path("out/current").exists()
    write_day(0)
    assert run()["drift"] is None


def test_files_too_small_to_judge_are_held_to_a_limit_together():
    start("{drift: {max_distance: 0.2}}", days=1)
    for number in range(20, 35):
        write_day(number, day(number, rows=2, shift=1000).assign(city="NYC"))
    [breach] = run(code=3)["drift"]["breaches"]
    assert (breach["file"], breach["column"], breach["value"]) == (None, "x", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stages", "code"), [(AUTO, 3), ("{drift: {max_distance: 0.9}}", 3), ("[sketch]", 0)]
)
def test_the_loss_of_most_rows_is_a_breach_of_any_gate(stages, code):
    start(stages)
    for number in range(1, 12):
        Path(f"events/day-{number}.parquet").unlink()
    record = run(code=code)
    [lost] = record["drift"]["breaches" if code else "notices"]
    assert (lost["check"], lost["value"], lost["limit"]) == ("lost_rows", 400, 2400)
    assert "400 are left" in Path("out/runs", record["run"], "report.html").read_text()
    assert ds.Sketch.load("out/current/sketch").count["x"] == (4800 if code else 400)
    run("--accept-drift")
    assert ds.Sketch.load("out/current/sketch").count["x"] == 400


def test_lost_rows_are_counted_net_of_new_ones():
    start(days=2)
    (
        Path("events/day-0.parquet").unlink(),
        Path("events/day-1.parquet").unlink(),
        write_day(2, shop(2)),
    )
    assert run()["rows"] == 400
    write_day(2, shop(2, rows=199))
    assert "over half of the published rows are gone" in strata("run", "job.yaml", code=3).stderr


@pytest.mark.slow
def test_written_limits_win_and_a_columns_own_wins_over_them():
    start()
    rows = shop(20).drop(columns="user")
    write_day(20, rows.assign(x=rows.x + 3, y=rows.y + 0.4, city="NYC", order=None))
    blank = {("order", "vanished"), ("user", "vanished")}
    for settings, expected in {
        "limits: auto, require_columns: false, max_distance: 1, columns: {city: ignore}": set(),
        "max_distance: 0.3, columns: {x: {max_distance: 0.95}}": set(),
        "max_distance: 0.95, columns: {y: {max_distance: 0.1}}": {("y", "distance")},
        "max_category_distance: 0.5": {("city", "category_distance"), *blank},
        "columns: {city: {max_distance: 0.5}}": {("city", "category_distance")},
        "max_missing_change: 1": blank,
        "max_missing_change: 0.5, require_columns: false": {
            ("order", "missing"),
            ("user", "missing"),
        },
        "require_columns: true, columns: {user: ignore}": {("order", "vanished")},
    }.items():
        shutil.copytree("out", "saved", symlinks=True)
        write_job(f"{{drift: {{{settings}}}}}")
        assert {breach[1:] for breach in found(run(code=3 if expected else 0))} == expected
        shutil.rmtree("out"), Path("saved").rename("out")


@pytest.mark.slow
def test_small_files_get_room_for_chance():
    start("{drift: {max_distance: 0.05, max_category_distance: 0.05, max_missing_change: 0}}", 3)
    for number in range(20, 50):
        write_day(number, shop(number, rows=number - 19))
    assert run()["drift"]["breaches"] == []
    write_day(60, shop(60, rows=20).assign(x=9.0))
    assert found(run(code=3)) == {("day-60", "x", "distance")}


def test_a_few_heavy_rows_count_as_few():
    def weighted(number):
        return shop(number).assign(w=np.where(np.arange(400) < 2, 1e6, 1))

    for number in range(3):
        write_day(number, weighted(number))
    write_job("{drift: {max_distance: 0.1}}", "weights: w"), run()
    write_day(9, weighted(9))
    drift = run()["drift"]
    assert (drift["columns"]["x"]["distance"] > 0.3, drift["breaches"]) == (True, [])


def test_the_target_of_a_regression_is_watched_as_a_number():
    def priced(number, unit=1):
        return day(number).assign(kind=day(number).x * unit)

    write_day(1, priced(1)), write_job("[sketch]"), run()
    write_day(2, priced(2, unit=100))
    write_job("{drift: {max_distance: 0.3}, train: {task: regression}}")
    assert found(run(code=3)) == {("day-2", "kind", "distance")}


@pytest.mark.slow
def test_a_lasting_change_is_learnt_once_it_is_accepted():
    start()
    for number in (20, 21):
        write_day(number, shop(number).drop(columns="y"))
        assert found(run("--accept-drift")) == {(f"day-{number}", "y", "vanished")}
    write_day(22, shop(22).drop(columns="y"))
    assert run()["drift"]["breaches"] == []


@pytest.mark.slow
def test_the_history_is_bounded_and_a_lost_batch_is_read_again():
    for number in range(125):
        write_day(number, day(number, rows=5))
    write_job(AUTO), run(), write_day(200, day(200, rows=5)), run()
    assert len(Measures.load("out/current/history").rows) == 120
    shutil.rmtree(max(Path("out/batches").glob("0*")))
    record = run()
    assert (record["rows"], len(record["inputs"]["read_again"])) == (630, 1)


def test_wrong_settings_are_named():
    write_day(1), write_job("{drift: {columns: {x: ignored}}}")
    assert "Write ignore" in mistake("run", "job.yaml")
    write_job("{drift: {limits: learn}}")
    assert "'auto'" in mistake("run", "job.yaml")
    write_job("{drift: {columns: {id: {max_distance: 0}}}}")
    assert "'id' is under keep" in mistake("run", "job.yaml")
    write_job("{drift: {columns: {z: {max_distance: 0.1}}}}")
    assert "names 'z'" in mistake("run", "job.yaml")
    write_job("{drift: {columns: {z: ignore}}}")
    assert "names 'z'" in strata("run", "job.yaml").stderr
