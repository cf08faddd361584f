"""A filter on a sketch's keys. It keeps the groups whose rows it would keep, and cuts none."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from dask_strata.columns import levels
from dask_strata.columns.ragged import Ints, indices_of
from dask_strata.errors import InvalidValueError
from dask_strata.sketches.groups.extents import extents
from dask_strata.sketches.groups.periods import Period, ticks_a_day, ticks_of
from dask_strata.sketches.groups.rollup import key_position
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.table import TableSummary
from dask_strata.sources.filters.conditions import Condition, Filter
from dask_strata.sources.filters.matching import matching
from dask_strata.sources.filters.readings import Column

AnySummary = TypeVar("AnySummary", bound=TableSummary | GroupSummary)


def filtered(summary: AnySummary, filters: Any) -> AnySummary | GroupSummary:
    """The filter is tried on made-up rows: for a bucket, one wherever its verdict might change."""
    if (filter := Filter.of(filters)) is None:
        return summary
    tested = [key_position(summary.by, name) for name in filter.names]
    assert isinstance(summary, GroupSummary)
    conditions = [one for group in filter.alternatives for one in group]
    groups = np.arange(summary.n_groups)
    rows: dict[Hashable, pa.Array] = {}
    for at in tested:
        key, column = summary.by[at], summary.keys[at].take(groups)
        if key.period is not None and column.null_count < len(column):
            own = [one for one in conditions if one.name == key.name and one.values]
            sources, column = _trials(key.period, column, own, timed=key.timed)
            groups, rows = groups[sources], {name: old.take(sources) for name, old in rows.items()}
        rows[key.name] = column
    by = (summary.by[at] for at in tested)
    columns = {key.name: Column(rows[key.name], levels.of_dtype(key.categories)) for key in by}
    met = matching(filter, columns, len(groups))
    kept, dropped = (np.bincount(groups[own], minlength=summary.n_groups) for own in (met, ~met))
    for group in np.flatnonzero((kept > 0) & (dropped > 0))[:1]:
        raise _cut(summary, [at for at in tested if summary.by[at].period], group)
    chosen = summary.take(np.arange(len(summary.names)), np.flatnonzero(kept))
    return replace(chosen, n_rows=int(chosen.row_counts.rows.sum()))


def _trials(
    period: Period, labels: pa.Array, conditions: Sequence[Condition], *, timed: bool
) -> tuple[Ints, pa.Array]:
    """Each bucket's first time, and those in it that are on or just after a condition's value.

    Before them comes the position of each one's bucket. A missing label stands for itself. Unless
    the rows were `timed`, each time is put off to a midnight.
    """
    coded = labels.dictionary_encode()
    first, last = extents(period, coded.dictionary)
    named = [ticks_of(one.neighbours(labels.type)[0].drop_null()) for one in conditions]
    times = np.concatenate([first, *named, *(each + 1 for each in named)])
    times = np.unique(times if timed else times + -times % ticks_a_day(labels.type))
    starts = np.append(times.searchsorted(first), len(times))
    lengths = np.append(times.searchsorted(last, "right"), len(times) + 1) - starts
    buckets = coded.indices.fill_null(len(first)).to_numpy()
    trials = pa.concat_arrays([pa.array(times, labels.type), pa.nulls(1, labels.type)])
    sources = np.repeat(np.arange(len(labels)), lengths[buckets])
    return sources, trials.take(indices_of(starts[buckets], lengths[buckets]))


def _cut(summary: GroupSummary, timed: Sequence[int], group: int) -> InvalidValueError:
    buckets = []
    for at in timed:
        key, label = summary.by[at], summary.keys[at][group : group + 1]
        if key.period is not None and not label.null_count:
            [first], [last] = extents(key.period, label)
            signs, shift = ((">", "<="), 1) if _ends_on_edge(first) else ((">=", "<"), 0)
            ends = pa.array(np.array([first, last + 1]) - shift, label.type).to_pylist()
            pair = (f"({key.name!r}, {s!r}, '{end}')" for s, end in zip(signs, ends, strict=True))
            buckets.append(" and ".join(pair))
    return InvalidValueError(
        "The filter would cut a time bucket, which a sketch can only keep or drop whole. Filter at "
        f"the edges of buckets. This one is {', with '.join(buckets)}."
    )


def _ends_on_edge(first: int) -> bool:
    """Whether a bucket begins one tick after a round time. Weeks are closed right, but do not."""
    return bool(first % 10 == 1)
