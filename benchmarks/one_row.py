"""Milliseconds to predict one row, with no client and from an ONNX file, beside LightGBM.

    python benchmarks/one_row.py [TASK ...] [--members 2] [--rows N] [--runtime PYTHON] [--no-peer]

Each figure is the median of 300 calls on different test rows. Our models are fitted briefly by as
many ranks as `--members`, so small tasks give ensembles. LightGBM has 100 rounds. The ONNX file is
served on one thread by `served.py`, in a process of the Python that `--runtime` names, which needs
only ONNX Runtime. Its results on up to 10,000 test rows are compared with ours.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from accuracy import read
from served import milliseconds

import dask_strata as ds


def served(model, rows, python):
    columns = {
        name: column.to_numpy(float)
        if column.dtype.kind in "biuf"
        else np.array([*column.astype(object).fillna("")])
        for name, column in rows.items()
    }
    wanted = getattr(model, "predict_proba", model.predict)(rows)
    with tempfile.TemporaryDirectory() as folder:
        model.to_onnx(f"{folder}/model.onnx")
        np.savez(f"{folder}/rows.npz", **columns)
        np.save(f"{folder}/wanted.npy", wanted)
        command = [python, Path(__file__).with_name("served.py"), folder]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def peer(train, rows):
    import lightgbm

    kinds = dict.fromkeys(rows.select_dtypes(exclude="number"), "category")
    numeric = train["label"].dtype.kind == "f"
    model = (lightgbm.LGBMRegressor if numeric else lightgbm.LGBMClassifier)(verbose=-1)
    model.fit(train.drop(columns="label").astype(kinds), train["label"])
    return milliseconds(model.predict, one_by_one(rows.astype(kinds)))


def one_by_one(rows):
    return [rows[i : i + 1] for i in range(300)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = ["letter", "adult", "houses", "covertype", "regions"]
    parser.add_argument("tasks", nargs="*", default=tasks)
    parser.add_argument("--members", type=int, default=2)
    parser.add_argument("--rows", type=int, help="fit on at most so many")
    parser.add_argument("--runtime", default=sys.executable)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    for task in options.tasks:
        train, test = read(task)
        train = train.sample(min(options.rows or len(train), len(train)), random_state=0)
        rows = test.drop(columns="label")[:10_000]
        numeric = train["label"].dtype.kind == "f"
        estimator = ds.ShardedRegressor if numeric else ds.ShardedClassifier
        model = estimator(time_limit=None, max_epochs=1, n_shards=options.members)
        model.fit(train, "label")
        frame = milliseconds(model.predict, one_by_one(rows))
        record = milliseconds(model.predict, rows[:300].to_dict("records"))
        print(f"{task}: a frame {frame:.2f} ms, a dict {record:.2f} ms")
        print(f"  ONNX Runtime: {served(model, rows, options.runtime)}", flush=True)
        # With a tree for each of thousands of classes, it would not finish.
        if not options.no_peer and (numeric or len(model.classes_) <= 100):
            theirs = peer(train, rows)
            print(f"  LightGBM: {theirs:.2f} ms, ratio of a frame {frame / theirs:.2f}", flush=True)


if __name__ == "__main__":
    main()
