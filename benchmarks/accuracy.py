"""Test accuracy with default settings and a time limit, beside the usual peers of each task.

    python benchmarks/accuracy.py [TASK ...] [--seconds 40] [--seeds 0 1 2] [--workers 2]
        [--only ours|peers] [--epochs N] [--data DIR]

A task is a folder with train.parquet and test.parquet, whose target is `label`. We fit from the
training rows cut into 12 Parquet files in their own order, on one-thread workers, and the limit
covers all of `fit`. `pbmc` is fitted on the cells' panels a and b, and tested on c. Tables are
compared with XGBoost, which gets the same seconds on two threads with its data already in memory,
and with one nearest neighbour. Text, vectors and cells are compared with linear models.

`clinc-vectors` has the sentences of `clinc` as embeddings by all-MiniLM-L6-v2. Its first run makes
them in the folder `--data`, which takes huggingface_hub, tokenizers and onnxruntime.
"""

import argparse
import multiprocessing
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from sentence_vectors import embedded

import dask_strata as ds

DATA = Path(__file__).parents[2] / "shared" / "data"
TASKS = ["regions", "covertype", "letter", "adult", "krkopt", "clinc", "clinc-vectors", "pbmc"]
PANELS = [DATA / "cells" / "panels" / f"{name}.h5ad" for name in "abc"]


@contextmanager
def workers(n_workers):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers, threads_per_worker=1, **local) as cluster, Client(cluster):
        yield


@contextmanager
def as_files(frame):
    with tempfile.TemporaryDirectory() as folder:
        for i, rows in enumerate(np.array_split(np.arange(len(frame)), 12)):
            frame.iloc[rows].to_parquet(f"{folder}/part-{i:02}.parquet", index=False)
        yield folder


def ours(task, seconds, seed, epochs=None):
    limit = None if epochs else seconds
    model = ds.ShardedClassifier(time_limit=limit, max_epochs=epochs, random_state=seed)
    if task == "pbmc":
        accuracy = model.fit(PANELS[:2], "cell_type").score(PANELS[2], "cell_type")
    else:
        train, test = read(task)
        model.set_params(text_columns=["text"] if "text" in train else None)
        with as_files(train) as folder:
            accuracy = model.fit(folder, "label").score(test, "label")
    history = model.history_
    print(
        f"  seed {seed}: {100 * accuracy:.2f}, {history['epochs']:.1f} epochs,",
        f"{model.stop_reason_}, {history['rows']['kept']:,} rows kept; seconds:",
        ", ".join(f"{name} {s:.1f}" for name, s in history["seconds"].items()),
        flush=True,
    )
    return accuracy


def peers(task, seconds):
    if task == "pbmc":
        yield "logistic regression", f"{100 * logistic_regression():.2f}"
    elif "text" in read(task)[0]:
        yield "linear SVM", f"{100 * linear_svm(task):.2f}"
    elif "vector" in read(task)[0]:
        yield "tuned logistic regression", f"{100 * tuned_logistic_regression(task):.2f}"
    else:
        yield "XGBoost", xgboost_on_time(task, seconds)
        yield "one nearest neighbour", f"{100 * nearest_neighbour(task):.2f}"


def logistic_regression():
    import anndata
    from sklearn.linear_model import LogisticRegression

    *known, third = map(anndata.read_h5ad, PANELS)
    both = anndata.concat(known, join="outer")[:, third.var_names]
    model = LogisticRegression(max_iter=300).fit(both.X, both.obs.cell_type)
    return model.score(third.X, third.obs.cell_type)


def tuned_logistic_regression(task):
    """A held-out tenth chooses the penalty, and then it is fitted on all rows."""
    from sklearn.linear_model import LogisticRegression

    (x, y), test = ((np.stack(part["vector"]), part["label"]) for part in read(task))
    inner = np.random.default_rng(0).random(len(x)) < 0.9
    models = [LogisticRegression(C=c, max_iter=300) for c in (1, 3, 10, 30, 100, 300)]
    best = max(models, key=lambda model: model.fit(x[inner], y[inner]).score(x[~inner], y[~inner]))
    return best.fit(x, y).score(*test)


def linear_svm(task):
    """On the TF-IDF of words, pairs of words and pieces of 2 to 5 characters."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC

    train, test = read(task)
    terms = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )
    model = make_pipeline(terms, LinearSVC()).fit(train["text"], train["label"])
    return model.score(test["text"], test["label"])


def nearest_neighbour(task):
    """On the numeric columns. Held-out rows choose whether to standardise and to leave one out."""
    from sklearn.neighbors import KNeighborsClassifier

    train, test = read(task)
    columns = list(train.drop(columns="label").select_dtypes("number"))
    inner = np.random.default_rng(0).random(len(train)) < 0.9

    def accuracy(option, fitted, scored):
        used, standardise = option
        scale = fitted[used].std() if standardise else 1
        model = KNeighborsClassifier(1, algorithm="kd_tree")
        model.fit(fitted[used] / scale, fitted["label"])
        return np.mean(model.predict(scored[used] / scale) == scored["label"])

    subsets = [columns, *([c for c in columns if c != left] for left in columns)]
    options = [(used, standardise) for used in subsets for standardise in (False, True)]
    best = max(options, key=lambda option: accuracy(option, train[inner], train[~inner][:2000]))
    return accuracy(best, train, test)


def xgboost(task, seconds):
    """Default trees, stopped early on a tenth of the rows or when the time is up."""
    import xgboost as xgb

    class Deadline(xgb.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            return time.perf_counter() > started + seconds

    train, test = read(task)
    classes, labels = np.unique(train["label"], return_inverse=True)
    both = pd.concat([train, test]).drop(columns="label")
    both = both.astype(dict.fromkeys(both.select_dtypes(exclude="number"), "category"))
    inner = np.random.default_rng(0).random(len(train)) < 0.9
    started = time.perf_counter()
    fitted, held_out = (
        xgb.DMatrix(both[: len(train)][rows], labels[rows], enable_categorical=True)
        for rows in (inner, ~inner)
    )
    model = xgb.train(
        {"objective": "multi:softmax", "num_class": len(classes), "nthread": 2},
        fitted,
        10_000,
        evals=[(held_out, "held_out")],
        callbacks=[xgb.callback.EarlyStopping(rounds=20, save_best=True), Deadline()],
        verbose_eval=False,
    )
    predicted = model.predict(xgb.DMatrix(both[len(train) :], enable_categorical=True))
    return np.mean(classes[predicted.astype(int)] == test["label"])


def xgboost_on_time(task, seconds):
    """In a process of its own, because a round cannot be interrupted."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return f"{100 * pool.apply_async(xgboost, (task, seconds)).get(1.5 * seconds):.2f}"
        except multiprocessing.TimeoutError:
            return f"no result in {1.5 * seconds:.0f} s"


def read(task):
    folder = DATA / "tasks" / task
    return [pd.read_parquet(folder / f"{part}.parquet") for part in ("train", "test")]


def arguments(description, tasks):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tasks", nargs="*", default=tasks, help="names, or absolute paths")
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--only", choices=["ours", "peers"])
    return parser


def main():
    parser = arguments(__doc__, TASKS)
    parser.add_argument("--epochs", type=int, help="in place of the time limit")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()))
    options = parser.parse_args()
    for task in options.tasks:
        print(task, flush=True)
        if task == "clinc-vectors":
            task = embedded(DATA / "tasks" / "clinc", options.data.absolute() / task)
        if options.only != "peers":
            with workers(options.workers):
                runs = [ours(task, options.seconds, s, options.epochs) for s in options.seeds]
            found = 100 * np.array(runs)
            print(f"  dask-strata: {found.mean():.2f} ({found.min():.2f} to {found.max():.2f})")
        for name, result in peers(task, options.seconds) if options.only != "ours" else ():
            print(f"  {name}: {result}", flush=True)


if __name__ == "__main__":
    main()
