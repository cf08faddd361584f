"""Right answers from NumPy alone, and data that is hard to sketch."""

from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from hypothesis import strategies as st


def partitioned(*parts):
    """A Dask frame with exactly these partitions. A list stands for a column named x."""
    frames = [
        part if isinstance(part, pd.DataFrame) else pd.DataFrame({"x": part}) for part in parts
    ]
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(
            [dask.delayed(frame) for frame in frames], frames[-1].iloc[:0], verify_meta=False
        )


def cut_up(frame, n_parts, rng):
    """`frame` in partitions of random lengths, of which some may be empty."""
    ends = [0, *np.sort(rng.integers(0, len(frame) + 1, n_parts - 1)), len(frame)]
    return partitioned(*(frame.iloc[a:b] for a, b in pairwise(ends)))


def chunked(values, rng):
    """A Dask array in chunks of random lengths, of which some may be empty."""
    ends = (np.sort(rng.integers(0, size + 1, rng.integers(3))) for size in values.shape)
    chunks = [
        np.diff([0, *own, size]).tolist() for own, size in zip(ends, values.shape, strict=True)
    ]
    return da.from_array(values, tuple(map(tuple, chunks)))


def inverted_cdf(values, q, weights=None):
    values = np.asarray(values)
    keep = ~pd.isna(values) if weights is None else ~pd.isna(values) & (weights > 0)
    weights = None if weights is None else np.asarray(weights)[keep]
    return np.quantile(values[keep], q, method="inverted_cdf", weights=weights)


def rank_error(values, q, answers, weights=None):
    return float(np.max(rank_errors(values, q, answers, weights), initial=0))


def rank_errors(values, q, answers, weights=None):
    """How far each answer's true ranks lie from its quantile. Answers must be observed."""
    values = np.asarray(values)
    weights = np.ones(len(values)) if weights is None else np.asarray(weights, float)
    keep = ~pd.isna(values) & (weights > 0)
    order = np.argsort(values[keep], kind="stable")
    ordered = values[keep][order]
    shares = np.append(0, np.cumsum(weights[keep][order], dtype=np.longdouble))
    shares /= shares[-1]
    under, upto = (
        np.searchsorted(ordered, np.asarray(answers), side) for side in ("left", "right")
    )
    assert (upto > under).all(), "an answer was never observed"
    return np.maximum(shares[under] - q, q - shares[upto])


SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "float32": lambda rng, n: rng.lognormal(size=n).astype(np.float32),
    "sorted": lambda rng, n: np.sort(rng.normal(size=n))[::-1],
    "zeros": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.05),
    "tied": lambda rng, n: np.where(rng.random(n) < 0.4, 1.25, rng.normal(size=n)),
    "every_size": lambda rng, n: rng.choice([-1, 1], n) * 10.0 ** rng.uniform(-320, 308, n),
    "specials": lambda rng, n: np.where(
        rng.random(n) < 0.3, rng.choice([np.inf, -np.inf, np.nan, -0.0, 0.0], n), rng.normal(size=n)
    ),
    "few": lambda rng, n: rng.integers(-3, 4, n).astype(np.int8),
    "rates": lambda rng, n: rng.choice([np.nan, -np.nan, -0.0, 0.0, *rng.normal(size=40)], n),
    "prices": lambda rng, n: rng.zipf(1.4, n).astype(np.float32) / 100,
    "codes": lambda rng, n: rng.integers(-20, 20, n) << 40,
    "zipf": lambda rng, n: rng.zipf(1.3, n),
    "int64": lambda rng, n: rng.integers(-(2**63), 2**63 - 1, n, endpoint=True),
    "ends": lambda rng, n: rng.choice([-(2**63), 2**63 - 40], n) + rng.integers(0, 40, n),
    "uint64": lambda rng, n: (
        rng.integers(0, 2**64, n, np.uint64) >> rng.integers(0, 64, n, np.uint64)
    ),
    "close": lambda rng, n: np.where(rng.random(n) < 0.1, -999, 2**60 + rng.integers(0, 5000, n)),
}
WEIGHTS = {
    "none": lambda rng, n: None,
    "whole": lambda rng, n: np.append(1, rng.integers(0, 4, n - 1)).astype(float),
    "uneven": lambda rng, n: rng.lognormal(0, 6, n),
}


@st.composite
def columns(draw, most_rows=30_000):
    """A random generator, a column whose first value is not missing, and weights or None."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n = draw(st.sampled_from([1, 2, 17, 900, 5000, most_rows]))
    values = SHAPES[draw(st.sampled_from(sorted(SHAPES)))](rng, n).copy()
    values[0] = 1 if pd.isna(values[0]) else values[0]
    return rng, values, WEIGHTS[draw(st.sampled_from(sorted(WEIGHTS)))](rng, n)


def frame_of(values, weights):
    """A frame, and the `weights` argument that goes with it."""
    if weights is None:
        return pd.DataFrame({"x": values}), None
    return pd.DataFrame({"x": values, "w": weights}), "w"
