"""Milliseconds to predict one row of a pandas frame with no client, beside LightGBM.

    python benchmarks/one_row.py [TASK ...]

Each figure is the median of 300 calls on different test rows. Our models are fitted briefly on all
training rows by two ranks, so they are ensembles and may keep rows. LightGBM has 100 rounds.
"""

import argparse
import time

import lightgbm
import numpy as np
from accuracy import read

import dask_strata as ds


def milliseconds(predict, rows):
    times = []
    for row in [rows[i : i + 1] for i in range(300)]:
        started = time.perf_counter()
        predict(row)
        times.append(time.perf_counter() - started)
    return 1000 * np.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["letter", "adult", "houses"])
    for task in parser.parse_args().tasks:
        train, test = read(task)
        rows = test.drop(columns="label")
        numeric = train["label"].dtype.kind == "f"
        estimator = ds.ShardedRegressor if numeric else ds.ShardedClassifier
        model = estimator(time_limit=None, max_epochs=2, n_shards=2).fit(train, "label")
        ours = milliseconds(model.predict, rows)

        kinds = dict.fromkeys(rows.select_dtypes(exclude="number"), "category")
        peer = (lightgbm.LGBMRegressor if numeric else lightgbm.LGBMClassifier)(verbose=-1)
        peer.fit(train.drop(columns="label").astype(kinds), train["label"])
        theirs = milliseconds(peer.predict, rows.astype(kinds))
        print(
            f"{task}, {model.history_['rows']['kept']:,} rows kept: {ours:.2f} ms,",
            f"LightGBM {theirs:.2f} ms, ratio {ours / theirs:.2f}",
        )


if __name__ == "__main__":
    main()
