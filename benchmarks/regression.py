"""Test error of `ShardedRegressor` with default settings and a time limit, beside LightGBM.

    python benchmarks/regression.py [TASK ...] [--seconds 40] [--seeds 0 1 2] [--workers 2]
        [--only ours|peers]

We fit once, from the training rows cut into 12 Parquet files, on two one-thread workers. LightGBM
fits one model for the mean and one for each quantile, with a learning rate of 0.05 and its other
defaults, each stopped early on a tenth of the rows. Ratios are ours to LightGBM's. We also show
the shares of the test rows that lie strictly beyond our 1% and 99% quantiles.
"""

import time

import lightgbm
import numpy as np
from accuracy import arguments, as_files, read, workers
from sklearn.metrics import mean_pinball_loss, root_mean_squared_error

import dask_strata as ds

Q, TAILS = [0.1, 0.5, 0.9], [0.01, 0.99]
NAMES = ["RMSE", *(f"pinball {q}" for q in Q), "coverage", "seconds", "below 1%", "above 99%"]


def figures(target, means, quantiles, seconds):
    low, _, high = quantiles
    pinball = [mean_pinball_loss(target, own, alpha=q) for q, own in zip(Q, quantiles, strict=True)]
    coverage = np.mean((low <= target) & (target <= high))
    return np.array([root_mean_squared_error(target, means), *pinball, coverage, seconds])


def ours(train, test, seconds, seed):
    with as_files(train) as folder:
        started = time.perf_counter()
        model = ds.ShardedRegressor(time_limit=seconds, random_state=seed).fit(folder, "label")
        took = time.perf_counter() - started
    target, (low, high) = test["label"], model.predict_quantiles(test, TAILS).T
    found = figures(target, model.predict(test), model.predict_quantiles(test, Q).T, took)
    return np.append(found, [np.mean(target < low), np.mean(target > high)])


def boosted(train, test):
    inner = np.random.default_rng(0).random(len(train)) < 0.9
    features, started = train.drop(columns="label"), time.perf_counter()

    def predictions(**objective):
        fitted, held_out = (
            lightgbm.Dataset(features[rows], train["label"][rows]) for rows in (inner, ~inner)
        )
        model = lightgbm.train(
            {"learning_rate": 0.05, "num_threads": 1, "verbose": -1, **objective},
            fitted,
            10_000,
            valid_sets=[held_out],
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
        )
        return model.predict(test.drop(columns="label"))

    means, quantiles = predictions(), [predictions(objective="quantile", alpha=q) for q in Q]
    return figures(test["label"], means, quantiles, time.perf_counter() - started)


def show(title, values):
    cells = (f"{name} {value:.5g}" for name, value in zip(NAMES, values, strict=False))
    print(f"  {title}:", ", ".join(cells), flush=True)


def main():
    options = arguments(__doc__, ["houses", "pol"]).parse_args()
    for task in options.tasks:
        print(task, flush=True)
        (train, test), found = read(task), []
        if options.only != "peers":
            with workers(options.workers):
                for seed in options.seeds:
                    found.append(ours(train, test, options.seconds, seed))
                    show(f"seed {seed}", found[-1])
            show("dask-strata", np.mean(found, axis=0))
        if options.only != "ours":
            show("LightGBM", peer := boosted(train, test))
        if not options.only:
            show("ratio", np.mean(found, axis=0)[:4] / peer[:4])


if __name__ == "__main__":
    main()
