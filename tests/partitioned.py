"""A source with a folder a day, and what a job must publish of it."""

from pathlib import Path

import numpy as np
import pandas as pd
from commands import day

import dask_strata as ds


def deliver(number, name="a", *, seed=0, date=None, rows=40, shift=0.0, **columns):
    date = date or f"{pd.Timestamp('2025-01-01') + pd.Timedelta(days=number):%Y-%m-%d}"
    path = Path(f"events/day={date}/{name}.parquet")
    path.parent.mkdir(parents=True, exist_ok=True)
    unique = 1000 * seed + 10 * number + "abcdefghij".index(name)
    day(unique, rows, shift).assign(**columns).to_parquet(path, index=False)
    return path


def job(output="out", last="3D", **stages):
    return {
        "sources": "events",
        "output": output,
        "keep": ["id", "day"],
        "label": "kind",
        **({"window": {"key": "day", "last": last}} if last else {}),
        "stages": {"sketch": {"by": "kind"}, "bin": {"n_bins": 8}, **stages},
    }


def table(path):
    return ds.open_dataset(path).to_dask_dataframe().compute()


def assert_published(output, frames):
    """`frames` has the rows of each file that should be there, by its path."""
    current, rows = f"{output}/current", pd.concat(frames.values())
    sketch, shares = ds.Sketch.load(f"{current}/sketch"), [0, 0.1, 0.5, 0.9, 1]
    assert sketch.count.to_dict() == rows.drop(columns=["id", "kind"]).count().to_dict()
    for share, value in sketch.quantile(shares)["x"].items():
        ranks = (rows.x < value).mean() - sketch.eps, (rows.x <= value).mean() + sketch.eps
        assert ranks[0] <= share <= ranks[1]
        assert value in rows.x.to_numpy()
    groups = ds.Sketch.load(f"{current}/groups")
    assert groups.max["x"].to_dict() == rows.groupby("kind").x.max().to_dict()
    assert groups.count["y"].to_dict() == rows.kind.value_counts().to_dict()
    by_name = {str(Path(path).absolute()): frame for path, frame in frames.items()}
    labels = ds.RowFeatureIndex.load(f"{current}/index").runs.label
    assert sorted(labels) == sorted(by_name)
    codes, ordered = table(f"{current}/codes"), pd.concat(map(by_name.get, labels))
    edges = ds.QuantileBinner.load(f"{current}/binner").bin_edges_["x"]
    assert codes.id.tolist() == ordered.id.tolist()
    assert codes.x.tolist() == np.searchsorted(edges[1:-1], ordered.x).tolist()


def read(*paths):
    return {path: pd.read_parquet(path) for path in paths}
