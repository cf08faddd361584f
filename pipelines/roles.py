"""Which columns of the data are features, and which are labels or weights."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import pandas as pd

from dask_strata.columns import structs
from dask_strata.errors import InvalidValueError
from dask_strata.graphs.io.feeds import Feed
from dask_strata.partition import name_index
from dask_strata.sources.arrow.tables import as_pandas, speaks_arrow


def is_name(value: Any) -> bool:
    """Whether a label or weight argument names a column, as against holding values."""
    return bool(pd.api.types.is_scalar(value))


def as_names(columns: Hashable | Iterable[Hashable]) -> pd.Index:
    """The `columns` argument as names. One name alone will do."""
    names: Any = [columns] if is_name(columns) else columns
    return name_index(names)


def feature_names(feed: Feed, roles: Mapping[str, Any]) -> pd.Index:
    """The feed's features, less the columns that `roles` name."""
    schema = feed.schema
    is_feature = schema.is_feature & ~schema.names.isin(feed.unlisted)
    is_feature[schema.positions([value for value in roles.values() if names_one(value, feed)])] = (
        False
    )
    return schema.names[is_feature]


def passing_through(feed: Feed, needed: Iterable[Hashable] = ()) -> Feed:
    """The listed columns, in which a struct stays whole unless one of its fields is `needed`."""
    if not (found := structs.structs_in(feed.schema)):
        return feed.listed()
    names = structs.whole_unless(feed.schema, needed)
    return feed.select(names[names.isin(found) | ~names.isin(feed.unlisted)])


def arrange(
    feed: Feed, features: Iterable[Hashable], roles: Mapping[str, Any]
) -> tuple[Feed, dict[str, int]]:
    """A feed with `features` as its first columns, and the position of each role after them.

    `roles` maps an argument's name, such as "weights", to a column's name, to values aligned with
    the rows, or to None, which gets no position.
    """
    names = list(features)
    positions = {}
    given = {role: value for role, value in roles.items() if value is not None}
    for role, value in given.items():
        if names_one(value, feed):
            if value in names:
                raise InvalidValueError(
                    f"Column {value!r} is given as {role}, and as another input."
                )
            positions[role] = len(names)
            names.append(value)
    feed = feed.select(names)
    for role, value in given.items():
        if role not in positions:
            positions[role] = len(feed.schema)
            feed = feed.attach(f"<{role}>", as_pandas(value) if speaks_arrow(value) else value)
    return feed, positions


def names_one(value: Any, feed: Feed) -> bool:
    """Like `is_name`, but None is no name, and a tuple is one if the feed has such a column."""
    if isinstance(value, tuple):
        return any(value == name for name in feed.schema.names if isinstance(name, tuple))
    return value is not None and is_name(value)
