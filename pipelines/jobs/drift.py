"""Drift between the earlier files and the new ones, from their sketches and indexes alone."""

from typing import Any

from dask_strata.pipelines.jobs.reading import Counts
from dask_strata.pipelines.sketching import distances


def measure_drift(earlier: Counts, new: Counts, limit: float | None) -> dict[str, Any]:
    """Each shared column's Kolmogorov-Smirnov distance and its error bound, the largest first."""
    found = distances(earlier.sketch, new.sketch)
    found = found.dropna().sort_values("distance", ascending=False, kind="stable")
    before, now = earlier.index.features, new.index.features
    blank = earlier.filled.intersection(new.sketch.columns).difference(new.filled)
    vanished = before[~before.isin(now) | before.isin(blank)] if new.index.n_rows else []
    return {
        "max_distance": limit,
        "exceeded": [] if limit is None else list(found.index[found["distance"] > limit]),
        "columns": found.to_dict("index"),
        "new_columns": list(now[~now.isin(before)]),
        "vanished_columns": list(vanished),
    }
