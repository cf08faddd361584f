import pandas as pd
from commands import day, mistake, strata_json, write_day, write_job

import dask_strata as ds


def assert_published(expected):
    assert strata_json("run", "job.yaml")["rows"] == len(expected)
    assert ds.Sketch.load("out/current/sketch").count["x"] == len(expected)
    assert ds.RowFeatureIndex.load("out/current/index").n_rows == len(expected)
    assert sorted(pd.read_parquet("out/current/codes")["id"]) == sorted(expected["id"])


def test_a_changed_filter_is_not_mixed_with_earlier_counts():
    write_day(1), write_job(more='reader: {filters: [[y, ">", 0]]}')
    assert_published(day(1).query("y > 0"))
    write_day(2), write_job(more='reader: {filters: ["y <= 0", "kind != sw"]}')
    assert_published(pd.concat([day(1), day(2)]).query("y <= 0 and kind != 'sw'"))


def test_new_files_may_have_no_matching_row_or_lack_the_column():
    write_day(1), write_job(more='reader: {filters: "y > 0"}')
    assert_published(kept := day(1).query("y > 0"))
    write_day(2, day(2).assign(y=-1.0))
    assert_published(kept)
    write_day(3, day(3).drop(columns="y"))
    assert_published(kept)


def test_a_bad_filter_is_refused():
    write_day(1), write_job(more='reader: {filters: [[y, "=>", 0]]}')
    assert "operator '=>'" in mistake("run", "job.yaml")
    write_job(more='reader: {filters: "z > 0"}')
    assert "no column 'z'" in mistake("run", "job.yaml")
