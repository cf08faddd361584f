"""The names of columns and of group keys, as flags give them."""

from collections.abc import Iterable

import pandas as pd

from dask_strata.pipelines.grouping import key_of_text


def split_names(known: pd.Index, given: Iterable[str | None]) -> list[str]:
    """Commas part names, unless a `known` column is called just that."""
    names = (
        name
        for item in given
        if item is not None
        for name in ([item] if item in known else map(str.strip, item.split(",")))
    )
    return list(dict.fromkeys(names))


def split_keys(known: pd.Index, by: Iterable[str]) -> list[str | pd.Grouper]:
    """The `by` that the flags stand for. Commas part keys, unless a `known` name has them."""
    keys = []
    for text in by:
        name, _, freq = text.rpartition(":")
        is_one = text in known or (name in known and "," not in freq)
        parts = [text] if is_one else map(str.strip, text.split(","))
        keys += [key_of_text(part, known) for part in parts]
    return keys
