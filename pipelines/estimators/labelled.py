"""A learner's arguments as feeds, with features matched by name."""

import warnings
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dask_strata import checks
from dask_strata.device import on_gpu
from dask_strata.errors import InvalidTypeError, InvalidValueError, UnknownColumnError, listing
from dask_strata.graphs.io.feeds import Feed
from dask_strata.graphs.peeking import vector_lengths
from dask_strata.graphs.training.passes import Labelled
from dask_strata.learning.data.features import VECTOR, Features
from dask_strata.learning.data.records import as_records, frame_of
from dask_strata.pipelines.dataset import feed_for, is_paths, open_dataset
from dask_strata.pipelines.roles import arrange, as_names, feature_names, is_name


def training_data(
    data: Any,
    y: Any,
    sample_weight: Any,
    text_columns: Any = None,
    groups: Any = None,
    fitted: Features | None = None,
) -> tuple[Features, Labelled]:
    """The features are the data's own, unless those of a `fitted` model are to be kept."""
    if y is None:
        raise InvalidValueError(
            "fit requires y to be passed, but the target y is None. Give the label column's name, "
            "or one label for each row."
        )
    if fitted is not None:
        return fitted, matched(fitted, data, y, sample_weight, groups=groups)
    feed, roles = _feed(data), {"y": y, "sample_weight": sample_weight, "groups": groups}
    names = feature_names(feed, roles)
    sample = feed.example if feed.source and hasattr(feed.example, "columns") else None
    schema = feed.schema.take(feed.schema.positions(names))
    measure = partial(vector_lengths, feed)
    features = Features.of(schema, _lacked_by_some(feed, names), _width(feed), sample, measure)
    if text_columns is not None:
        features = features.with_text(as_names(text_columns))
    feed, positions = arrange(feed, names, roles)
    return features, Labelled(feed, features.layout(np.arange(len(names)), positions, feed.schema))


def _feed(data: Any) -> Feed:
    """As in scikit-learn, a list of rows will do, and so will what only turns into an array."""
    if isinstance(data, list) and data and isinstance(data[0], list):
        # An array would turn numbers that stand beside text into text.
        data = array if (array := np.asarray(data)).dtype.kind in "biuf" else pd.DataFrame(data)
    elif hasattr(data, "__array__") and not hasattr(data, "shape"):
        data = np.asarray(data)
    return feed_for(data)


def _lacked_by_some(feed: Feed, names: pd.Index) -> NDArray[np.bool_]:
    if not feed.source or (index := feed.source.index) is None:
        return np.zeros(len(names), bool)
    return np.asarray(index.value_counts().reindex(names) < index.n_rows)


def validation_data(
    validation: Any, features: Features, y: Any, sample_weight: Any
) -> Labelled | float | None:
    """A share of the rows, data with the label column, or a tuple of data, labels and weights."""
    if validation is None:
        return None
    if is_name(validation) and not is_paths(validation):
        share = checks.number("validation", validation, 0, 1)
        if share == 1:
            raise InvalidValueError("validation must be below 1, or no rows are left to train on.")
        return share
    if isinstance(validation, tuple) and not is_paths(validation) and len(validation) in (2, 3):
        return matched(features, *validation)
    if not is_name(y):
        raise InvalidValueError("Since y is no column's name, give validation as (data, labels).")
    data = open_dataset(validation)
    weighted = sample_weight is not None and is_name(sample_weight)
    weights = sample_weight if weighted and sample_weight in data.columns else None
    return matched(features, data, y, weights)


def matched(
    features: Features,
    data: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    groups: Any = None,
    also: Iterable[Hashable] = (),
    owner: str = "the model",
) -> Labelled:
    """`data` with the features that it has, and then the columns `also` that are not among them."""
    records = as_records(data)
    feed = _feed(data if records is None else frame_of(records))
    schema = feed.schema
    # An array need not hold the column that was its label.
    if features.width and _width(feed) not in (None, features.width, len(features.names)):
        raise InvalidValueError(
            f"X has {_width(feed)} features, but {owner} is expecting {features.width} "
            "features as input. Reshape your data to rows x features."
        )
    found = schema.find(features.names)
    # A panel of genes is expected to lack some, unlike a table.
    panel = not features.width and schema.in_matrix[found[found >= 0]].any()
    lacking = (found < 0) & ~features.optional
    if records is not None:
        _check_single_values(features, records[0])
        # An absent key is a missing value, unless it is there in another spelling.
        others = schema.names[~schema.names.isin(features.names)]
        lacking = (found < 0) & bool(_near_misses(features.names[found < 0], others)[0])
    if (found < 0).all() or (lacking.any() and not panel):
        absent = features.names[lacking if lacking.any() else found < 0]
        raise UnknownColumnError(
            f"The model's features include {listing(absent)}, which the data lacks. "
            f"Its columns are {listing(schema.names, 20)}.{_near_misses(absent, schema.names)[1]}"
        )
    if (found < 0).any() and records is None:
        _warn_of_mismatch(features, found >= 0, schema.names)
    present = np.flatnonzero(found >= 0)
    names = [*features.names[present], *(name for name in also if name not in features.names)]
    roles = {"y": y, "sample_weight": sample_weight, "groups": groups}
    feed, positions = arrange(feed, names, roles)
    return Labelled(feed, features.layout(present, positions, feed.schema))


def _check_single_values(features: Features, record: dict[Hashable, Any]) -> None:
    for name in features.names[features.kinds != VECTOR]:
        if isinstance(record.get(name), list | np.ndarray | pd.Series):
            raise InvalidTypeError(
                f"A dict is one row, but {name!r} has a list of values. For several rows, give a "
                "list of dicts or a DataFrame."
            )


def _warn_of_mismatch(features: Features, found: NDArray[np.bool_], columns: pd.Index) -> None:
    """Warn where the data lacks most of the features, or has many under slightly other names."""
    n_found, (n_near, cause) = int(found.sum()), _near_misses(features.names[~found], columns)
    expected = int((~features.optional).sum()) or min(len(found), len(columns))
    if n_found < expected / 2 or n_near > n_found / 10:
        cause = (
            cause or f" It lacks {listing(features.names[~found], 3)}: are they named otherwise?"
        )
        warnings.warn(
            f"Only {n_found:,} of the model's {len(found):,} features are in the data, and the "
            f"rest count as missing, so the results may be poor.{cause}",
            stacklevel=5,
        )


def _near_misses(absent: pd.Index, columns: pd.Index) -> tuple[int, str]:
    """How many absent features the data has in another spelling, and a sentence that says so."""
    spelt = {str(name).strip().casefold(): name for name in columns}
    pairs = [
        (name, spelt[key]) for name in absent if (key := str(name).strip().casefold()) in spelt
    ]
    if not pairs:
        return 0, ""
    fitted, given = pairs[0]
    how = "in type" if str(fitted) == str(given) else "in letter case or in spaces around them"
    return len(pairs), (
        f" {len(pairs):,} name(s) differ only {how}, as {given!r} does from the model's "
        f"{fitted!r}. Rename them."
    )


def _width(feed: Feed) -> int | None:
    """The number of columns, if the data is an array."""
    schema = feed.source_schema
    return len(schema) if schema.in_matrix.all() and schema.names.dtype.kind == "i" else None


def is_on_gpu(feed: Feed) -> bool:
    return on_gpu(feed.example)
