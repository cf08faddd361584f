import numpy as np
import pandas as pd
import pytest
from commands import day, strata_json, write_job
from delta_tables import actions, append, delete_by_vector, deltalake, read_by_deltalake

import dask_strata as ds

GATED = "{bin: {n_bins: 8}, drift: {limits: auto, max_distance: 0.3}}"


def published():
    """Run the job, and hold what it publishes to the table."""
    record, table = strata_json("run", "job.yaml"), read_by_deltalake("events").to_pandas()
    sketch = ds.Sketch.load("out/current/sketch")
    assert record["rows"] == sketch.count["x"] == len(table)
    if len(table):
        assert sketch.quantile(0.5)["y"] == np.quantile(table["y"], 0.5, method="inverted_cdf")
    assert sorted(pd.read_parquet("out/current/codes")["id"]) == sorted(table["id"])
    return record


def start(n_days, stages=GATED, **options):
    for number in range(n_days):
        append("events", day(number), **options)
    write_job(stages)
    published()
    return deltalake.DeltaTable("events")


@pytest.mark.slow
@pytest.mark.parametrize("partition_by", [None, "kind"])
def test_a_job_follows_appends_deletes_and_compactions(partition_by):
    start(2, "{bin: {n_bins: 8}}", partition_by=partition_by)
    table = append("events", day(2))
    assert published()["new_rows"] == 300
    table.alter.set_table_description("No row changes.")
    assert strata_json("run", "job.yaml")["status"] == "unchanged"
    table.delete("x > 1")
    assert published()["new_rows"] == 0
    table = append("events", day(4))
    published()
    table.optimize.compact()
    table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert published()["new_rows"] == 0
    table.update({"y": "y + 1"}, predicate="id < 100")
    assert published()["drift"]
    table.delete()
    published()
    append("events", day(3))
    assert published()["new_rows"] == 300


@pytest.mark.slow
def test_a_compaction_is_no_drift_and_hides_none():
    table = start(12)
    table.optimize.compact()
    assert published()["drift"] is None
    append("events", day(12)).optimize.compact()
    record = published()
    assert (record["new_rows"], record["learning"]["files"]) == (300, 11)
    append("events", day(13, shift=3.0))
    append("events", day(14)).optimize.compact()
    record = strata_json("run", "job.yaml", code=3)
    [breach] = record["drift"]["breaches"]
    assert (breach["column"], record["learning"]["files"]) == ("x", 12)
    assert breach["file"].endswith(actions("events", "add")[-3]["path"])


def test_a_compacted_file_is_judged_if_its_parts_are_vacuumed():
    start(1)
    (table := append("events", day(1, shift=3.0))).optimize.compact()
    table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    [breach] = strata_json("run", "job.yaml", code=3)["drift"]["breaches"]
    assert breach["file"].endswith(actions("events", "add")[-1]["path"])


def test_deleting_the_bad_rows_lets_a_job_go_on():
    start(2)
    table = append("events", pd.concat([day(2), day(3, shift=20.0)]))
    strata_json("run", "job.yaml", code=3)
    table.delete("x > 10")
    assert published()["new_rows"] == 300


def test_a_deletion_vector_changes_a_file_that_keeps_its_name():
    start(2, configuration={"delta.enableDeletionVectors": "true"})
    delete_by_vector("events", actions("events", "add")[0], np.flatnonzero(day(0)["x"] > -1))
    record = published()
    assert (len(record["inputs"]["changed"]), record["drift"]) == (1, None)


@pytest.mark.slow
def test_held_rows_never_slip_in_through_a_compaction():
    start(2, GATED.replace("0.3", "0.3, action: quarantine"))
    append("events", day(2, shift=20.0))
    table = append("events", day(3))
    assert strata_json("run", "job.yaml", code=5)["rows"] == 900
    table.optimize.compact()
    strata_json("run", "job.yaml", code=3)
    table.delete("x > 10")
    assert strata_json("run", "job.yaml", "--accept-drift")["held"] == []
    assert ds.Sketch.load("out/current/sketch").count["x"] == 900
