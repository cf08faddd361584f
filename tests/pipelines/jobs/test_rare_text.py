"""What a job remembers and reports can be shared."""

import io
import json
from pathlib import Path

import pyarrow.parquet as pq
from commands import contents, day, strata, strata_json, write_day, write_job

from dask_strata.drift.profile import Inventory
from dask_strata.errors import InvalidValueError


def run(*flags, code=0):
    return strata_json("run", "job.yaml", *flags, code=code)


def stored():
    """All the output's bytes, with Parquet's compression undone."""
    return b"".join(
        str(pq.read_table(io.BytesIO(data)).to_pydict()).encode()
        if name.endswith("parquet")
        else data
        for name, data in contents("out").items()
    )


def mail(number, **counts):
    named = [f"{name}@example.org" for name, count in counts.items() for _ in range(count)]
    return day(number).assign(
        email=named + [f"once{number}-{n}@example.org" for n in range(300 - len(named))]
    )


def test_no_text_from_fewer_than_five_rows_is_stored():
    write_job("{drift: {limits: auto}}", "reader: {partition_size: 1kB}")
    Path("events").mkdir()
    for number in (1, 2):
        rows = mail(number, twice=2, **{f"four{number}": 4, f"five{number}": 5})
        rows.sample(frac=1, random_state=0).to_parquet(
            f"events/{number}.parquet", row_group_size=50
        )
        run()
    write_day(3, mail(3, nobody=290, three=3))
    assert run(code=3)["drift"]["exceeded"] == ["email"]
    everything = stored()
    assert not [
        own
        for own in (b"once1", b"once2", b"once3", b"twice@", b"three@", b"four1@", b"four2@")
        if own in everything
    ]
    assert all(own in everything for own in (b"five1@", b"five2@", b"nobody@"))


def test_rare_values_are_still_told_from_unseen_ones():
    def users(number, prefix):
        return day(number).assign(user=[f"{prefix}{n % 150}" for n in range(300)])

    write_day(1, users(1, "U")), write_job("{drift: {limits: auto}}"), run()
    write_day(2, users(2, "U")), run()
    write_day(3, users(3, "u"))
    [breach] = run(code=3)["drift"]["breaches"]
    assert (breach["column"], breach["check"], breach["value"] > 0.95) == (
        "user",
        "unfamiliar",
        True,
    )


def test_two_jobs_hash_differently():
    write_day(1, mail(1))
    for output in ("a", "b"):
        write_job("[sketch]", output=output), run()
    a, b = (set(Inventory.load(f"{o}/current/inventory").common["email"].values) for o in "ab")
    assert len(a & b) < 30 < len(a)


def test_an_ignored_column_stores_no_values_from_any_night():
    write_day(1, mail(1, often=200)), write_job("[sketch]"), run()
    write_job("{drift: {columns: {email: ignore, kind: ignore}}}")
    write_day(2, mail(2, often=200)), run()
    paths = [Path("out/current/inventory"), *Path("out/batches").glob("*/inventory")]
    assert [Inventory.load(path).common for path in paths] == [{}] * 3
    assert "often@" not in Path("out/current/report.html").read_text()
    write_job("[sketch]"), run()
    assert (
        Inventory.load("out/current/inventory").common["email"].top(1)[0][0] == "often@example.org"
    )


def test_ignoring_one_column_still_judges_the_others_of_a_replaced_file():
    write_day(1), write_job("{drift: {max_distance: 0.3}}"), run()
    write_day(1, day(2).assign(x=9.0, y=9.0))
    write_job("{drift: {max_distance: 0.3, columns: {x: ignore}}}")
    assert run(code=3)["drift"]["exceeded"] == ["y"]


def test_a_row_that_an_error_quotes_is_not_recorded(monkeypatch):
    def refuse(*_):
        raise InvalidValueError(f"{path.absolute()}: column 'x' holds 'bob@example.org'.")

    write_day(1), write_job(), run()
    path = write_day(2)
    monkeypatch.setattr("dask_strata.pipelines.jobs.keeper.judged", refuse)
    assert "bob@" in strata("run", "job.yaml", code=2).stderr
    error = json.loads((max(Path("out/runs").iterdir()) / "record.json").read_text())["error"]
    assert ("day-2.parquet, 'x'" in error, b"bob@" in stored()) == (True, False)
