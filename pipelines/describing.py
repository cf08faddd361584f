"""A summary's counts, moments and quantiles in one frame, shaped as pandas' `describe` gives it."""

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Flags, Floats
from dask_strata.sketches import statistics
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.table import TableSummary


def share_title(share: float) -> str:
    return f"{share * 100:.12g}%"


def described(summary: TableSummary | GroupSummary, q: Floats) -> pd.DataFrame:
    q, labels, known = np.unique(q), summary.labels, summary.has_values
    titles = ["count", "missing", "sum", "mean", "std", "min", *map(share_title, q), "max"]
    titles.append("rank_error")
    keys, rows = summary.quantiles(np.r_[0, q, 1])[0], summary.all_moments
    moments = (
        statistics.sums(labels, rows, weighted=summary.weighted),
        statistics.means(labels, rows),
        statistics.deviations(labels, rows),
    )
    width = len(summary.names)
    if summary.by:
        counts = map(labels.numbers, (summary.count, summary.missing))
        values = (labels.values(own[:, None], known) for own in keys.T)
        frame = pd.concat([*counts, *moments, *values, labels.numbers(summary.rank_error)], axis=1)
        column, title = np.divmod(np.arange(frame.shape[1]), len(titles))
        both = pd.MultiIndex([summary.names, titles], [column, title], verify_integrity=False)
        return frame.iloc[:, title * width + column].set_axis(both, axis=1)
    frame = labels.values(keys, known, pd.RangeIndex(keys.shape[1]))
    fits, parts = fit_floats(frame), []
    # Dates without values have NaN for their quantiles, and NaT for their mean.
    fits &= ~np.isin(summary.types, ["date", "time"])
    for chosen, dtype in ((fits, float), (~fits, object)):
        above = [each[chosen].astype(dtype) for each in (summary.count, summary.missing)]
        above += [own.astype(object).to_numpy()[chosen].astype(dtype) for own in moments]
        values = frame.loc[:, chosen].astype(dtype).to_numpy(dtype)
        table = np.vstack([*above, values, summary.rank_error[chosen].astype(dtype)])
        parts.append(pd.DataFrame(table, titles, np.flatnonzero(chosen), dtype=dtype))
    return pd.concat(parts, axis=1).sort_index(axis=1).set_axis(summary.names, axis=1)


def fit_floats(frame: pd.DataFrame) -> Flags:
    """Which columns hold only numbers that float64 surely keeps."""
    kinds = [dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in frame.dtypes]
    fits = np.isin(kinds, ["i", "u", "f"])
    whole = np.isin(kinds, ["i", "u"])
    fits[whole] = (np.abs(frame.loc[:, whole].to_numpy(float)) < 2**53).all(axis=0)
    return fits
