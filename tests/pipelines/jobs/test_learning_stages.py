"""A job that trains a regressor, holds out groups, or must warn of its model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import day, mistake, strata, strata_json, write_day

import dask_strata as ds

JOB = "sources: events\noutput: out\nlabel: price\nkeep: [id, shop]\ncolumns: [x, y]\nstages: "


def test_regression_with_groups_and_quantiles():
    frame = day(1, rows=1000).eval("price = 100 * x").eval("shop = id % 10")
    write_day(1, frame)
    train = "{task: regression, groups: shop, max_epochs: 3}"
    Path("job.yaml").write_text(f"{JOB}{{train: {train}, predict: {{quantiles: [0.9]}}}}")
    training = strata_json("run", "job.yaml")["training"]
    assert training["rows"]["validation"] == 100
    assert training["validation_rmse"] < 30
    model, found = (
        ds.ShardedRegressor.load("out/current/model"),
        pd.read_parquet("out/current/predictions"),
    )
    assert list(found) == ["id", "shop", "prediction", "quantile_0.9"]
    np.testing.assert_allclose(found.prediction, model.predict(frame), atol=1e-3)
    assert "best validation RMSE" in next(Path("out/runs").glob("*/report.html")).read_text()


def test_a_warning_is_shown_and_kept_in_the_report():
    write_day(1, day(1).eval("price = 100 * x").assign(shop=1))
    Path("job.yaml").write_text(JOB + "{train: {max_epochs: 1}}")
    warning = "Warning: The label has 300 distinct numbers"
    assert warning in strata("run", "job.yaml").stderr
    assert warning in next(Path("out/runs").glob("*/report.html")).read_text()


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("{train: {task: regression}, predict: {top_k: 2}}", "top_k are for classes"),
        ("{train: {}, predict: {quantiles: [0.5]}}", "needs task: regression"),
        ("{train: {groups: x}}", "name 'x' in keep"),
    ],
)
def test_settings_that_do_not_go_together(stages, message):
    Path("job.yaml").write_text(JOB + stages)
    assert message in mistake("run", "job.yaml")
