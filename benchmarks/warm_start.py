"""A warm start on a tenth more rows, beside a fresh fit on all of them.

    python benchmarks/warm_start.py [TASK ...] [--seconds 40] [--seeds 0 1 2] [--workers 2]

The new rows have all those of a few classes, and others at random. The warm start also gets twice
as many of the old rows, and a quarter of the seconds that the fresh fit took. Then a copy of the
old model learns from the new rows alone, less a fifth of the old classes, to see what those keep.
"""

import copy
import time

import numpy as np
import pandas as pd
from accuracy import arguments, as_files, read, workers

import dask_strata as ds


def split(train, rng):
    """The old rows and the new. Up to half of the new, or one class, are of new classes."""
    shares = train["label"].value_counts(normalize=True).sample(frac=1, random_state=rng)
    shares = shares[shares <= max(1 / 22, shares.min())]
    is_new = train["label"].isin(shares.index[: max(1, (shares.cumsum() <= 1 / 22).sum())])
    is_new |= rng.random(len(train)) < (1 / 11 - is_new.mean()) / (1 - is_new.mean())
    return train[~is_new], train[is_new]


def timed_fit(model, rows):
    with as_files(rows) as folder:
        started = time.perf_counter()
        return model.fit(folder, "label"), time.perf_counter() - started


def run(task, seconds, seed):
    (train, test), rng = read(task), np.random.default_rng(seed)
    old, new = split(train, rng)
    settings = {"time_limit": seconds, "random_state": seed}
    settings["text_columns"] = ["text"] if "text" in train else None
    earlier, _ = timed_fit(ds.ShardedClassifier(**settings), old)
    fresh, took = timed_fit(ds.ShardedClassifier(**settings), train)
    earlier.set_params(warm_start=True, time_limit=took / 4)
    sample = old.sample(2 * len(new), random_state=seed)
    warm, warm_took = timed_fit(copy.copy(earlier), pd.concat([new, sample]))
    lacked = pd.Series(earlier.classes_).sample(frac=0.2, random_state=seed)
    narrow, _ = timed_fit(copy.copy(earlier), new[~new["label"].isin(lacked)])
    theirs = test[test["label"].isin(lacked)]
    print(
        f"  seed {seed}: fresh {100 * fresh.score(test, 'label'):.2f} in {took:.1f} s;",
        f"warm {100 * warm.score(test, 'label'):.2f} in {warm_took:.1f} s,",
        f"with {len(warm.classes_) - len(earlier.classes_)} new classes; absent classes go from",
        f"{100 * earlier.score(theirs, 'label'):.1f} to {100 * narrow.score(theirs, 'label'):.1f}",
        flush=True,
    )


def main():
    options = arguments(__doc__, ["regions", "letter", "covertype", "clinc"]).parse_args()
    with workers(options.workers):
        for task in options.tasks:
            print(task, flush=True)
            for seed in options.seeds:
                run(task, options.seconds, seed)


if __name__ == "__main__":
    main()
