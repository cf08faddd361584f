"""`exact_quantile`: no error at all, out of core and without a shuffle."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from dask_strata import checks
from dask_strata.columns import types
from dask_strata.errors import InvalidValueError
from dask_strata.graphs.exact import quantiles_by_passes
from dask_strata.graphs.held import held_quantiles
from dask_strata.pipelines.ordered import keep_ordered, ordered_columns, summary_of
from dask_strata.pipelines.sketching import checked_quantiles, shaped
from dask_strata.sketches.exact import methods

_BRACKET_EPS = 1e-3


def exact_quantile(
    data: Any,
    q: Any = 0.5,
    *,
    columns: Hashable | Iterable[Hashable] | None = None,
    weights: Any = None,
    method: str = "inverted_cdf",
    nonzero: bool = False,
) -> pd.DataFrame | pd.Series:
    """Exact quantiles, shaped like `DataFrame.quantile`. This runs now, in one pass or a few.

    Parameters
    ----------
    data, columns, weights, nonzero : as for `sketch`
    q : a number from 0 to 1, or a list of them
    method : "inverted_cdf", or without weights "linear", "lower", "higher", "nearest", "midpoint"
        As in NumPy. The default gives observed values, like a sketch. **pandas' default is
        "linear"**, so pass that to get what `DataFrame.quantile` gives.
    """
    shares = checked_quantiles(q)
    method = checks.choice("method", method, methods.METHODS)
    if weights is not None and method != "inverted_cdf":
        raise InvalidValueError(f"With weights, method must be 'inverted_cdf', not {method!r}.")
    source = ordered_columns(data, columns, weights)
    names, flat = source.names, shares.ravel()
    types_ = types.of_dtypes(source.feed.schema.dtypes[: len(names)])
    answers = held_quantiles(source, flat, method, bool(nonzero))
    if rest := [column for column in range(len(names)) if column not in answers]:
        source = source.only(names[rest])
        summary = summary_of(source, _BRACKET_EPS, nonzero=bool(nonzero))
        types_[rest] = summary.types
        summary = keep_ordered(summary, named=columns is not None)
        found = quantiles_by_passes(source, summary, flat, method)
        answers.update(zip(names.get_indexer(summary.names).tolist(), found, strict=True))

    kept = sorted(answers)
    known = np.array([answers[column] is not None for column in kept], bool)
    keys = np.zeros((len(kept), len(flat)), np.int64)
    for row, column in enumerate(kept):
        if (own := answers[column]) is not None:
            keys[row] = own
    types_ = np.array([methods.result_type(method, each) for each in types_[kept]], object)
    return shaped(names[kept], types_, keys, known, shares)
