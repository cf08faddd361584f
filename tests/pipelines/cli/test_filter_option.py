import pandas as pd
from commands import day, mistake, strata_json, write_day

import dask_strata as ds
from dask_strata.pipelines.cli import main


def test_every_command_that_reads_files_takes_it():
    names = [{param.name for param in command.params} for command in main.commands.values()]
    assert ["filters" in each for each in names] == ["files" in each for each in names]


def test_all_conditions_hold_of_the_rows_that_are_read():
    for month in (6, 7, 8):
        write_day(month, folder=f"events/month={month}")
    kept = pd.concat([day(7), day(8)]).query("kind in ('ne', 'sw') and y > -0.5")
    given = ["--filter", "month >= 7", "--filter", "kind in ne, sw", "--filter", "y>-0.5"]
    assert strata_json("describe", "events", *given)["rows"] == len(kept)
    strata_json("bin", "events", "-c", "x", "--keep", "id", "-o", "codes", *given)
    assert pd.read_parquet("codes")["id"].tolist() == kept["id"].tolist()
    assert ds.QuantileBinner.load("codes/_binner").bin_edges_["x"][0] == kept["x"].min()


def test_a_bad_one_is_a_mistake():
    write_day(1)
    assert "not one condition" in mistake("describe", "events", "--filter", "x > 1 and y > 1")
    assert "no column 'z'" in mistake("describe", "events", "--filter", "z > 1")
    assert "'many' is no number" in mistake("describe", "events", "--filter", "x > many")
