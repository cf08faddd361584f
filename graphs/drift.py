"""One read of some files gives the profiles of their parts, and the measures of each delivery.

A delivery's profile goes from its tasks to the one that measures it, and never reaches the client.
"""

import uuid
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from dask.task_spec import List, TaskRef
from dask.tokenize import tokenize

from dask_strata.columns import types
from dask_strata.columns.types import Types
from dask_strata.drift.common import CommonValues
from dask_strata.drift.gate import Gate, Judgement
from dask_strata.drift.measures import Delivery, Measures, files_remembered, measure
from dask_strata.drift.profile import DataProfile, Inventory
from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed, SourceFeed
from dask_strata.graphs.layers import Layer, constant, literal, stack, tree
from dask_strata.partition import Partition, name_index
from dask_strata.sketches.leaf import read_weights, summarise
from dask_strata.sketches.table import TableSummary

#: The names of a feed's files, in groups.
Parts = Sequence[Sequence[str]]


@dataclass(frozen=True, eq=False)
class ProfiledColumns:
    """The columns to profile. The first of `names` are sketched, and have the `declared` types."""

    names: pd.Index
    declared: Types
    weights: Hashable
    eps: float
    nonzero: bool
    salt: str = ""
    #: Of so many last columns, only the missing values are counted.
    n_keys: int = 0

    @classmethod
    def of(
        cls,
        feed: Feed,
        names: pd.Index,
        keys: pd.Index,
        label: Hashable,
        ignored: Sequence[Hashable],
        **settings: Any,
    ) -> "ProfiledColumns":
        """An `ignored` column is taken as one of the `keys`, unless it is sketched."""
        found = types.of_dtypes(feed.schema.dtypes[feed.schema.positions(names)])
        ordered = (found != types.OTHER) & (names != label)
        counted = ~ordered & ~names.isin(ignored)
        keys = names[~ordered & ~counted].append(keys)
        names = names[ordered].append([names[counted], keys])
        return cls(names, found[ordered], n_keys=len(keys), **settings)

    def leaves(self, feed: Feed) -> Layer:
        chosen = [*self.names, *[self.weights] * (self.weights is not None)]
        counted = self.names[len(self.declared) : len(self.names) - self.n_keys]
        feed = feed.as_dictionaries(counted).select(chosen)
        feed = feed.counting(len(self.declared) * (self.weights is None))
        return feed.map("sketch_leaf", _leaf, self, in_order=True)

    def merged(self, profiles: Sequence[DataProfile]) -> DataProfile:
        """There are none where a filter leaves nothing of a file to read."""
        if profiles:
            return DataProfile.merged(profiles)
        none = np.zeros(len(self.names), np.int64)
        summary = TableSummary.empty(self.eps, nonzero=self.nonzero)
        return DataProfile(summary, Inventory(self.names, none, none, {}, 0.0, self.salt))


def _leaf(partition: Partition, profiled: ProfiledColumns) -> DataProfile:
    names, declared, weights = profiled.names, profiled.declared, None
    if profiled.weights is not None:
        weights = read_weights(partition, len(names), profiled.weights)
    summary = summarise(
        partition, names[: len(declared)], declared, profiled.eps, weights=weights,
        nonzero=profiled.nonzero,
    ).on_host()  # fmt: skip
    inventory = Inventory.of(partition, names, summary, profiled.n_keys, weights, profiled.salt)
    return DataProfile(summary, inventory)


def profile_of(feed: Feed, profiled: ProfiledColumns) -> DataProfile:
    [profile] = run.compute(tree(profiled.leaves(feed), "sketch_merge", DataProfile.merged))
    assert isinstance(profile, DataProfile)
    return profile


def common_values(feed: Feed, names: Sequence[Hashable]) -> list[CommonValues]:
    """Of these columns, whatever their types."""
    if not names:
        return []
    profiled = ProfiledColumns(name_index(names), np.empty(0, object), None, eps=1.0, nonzero=False)
    found = profile_of(feed, profiled).inventory.common
    return [found.get(name, CommonValues.unlisted(0)) for name in names]


def profiles_of(feed: Feed, profiled: ProfiledColumns, parts: Parts) -> list[DataProfile]:
    return run.compute(_grouped(feed, profiled, parts, [])[0])


def judged(
    feed: Feed,
    profiled: ProfiledColumns,
    parts: Parts,
    gate: Gate,
    deliveries: Sequence[Delivery],
    there: Mapping[str, DataProfile],
) -> tuple[list[DataProfile], Judgement]:
    """Each part's profile, and what the gate finds. A delivery joins what is `there` of it."""
    by_part, each = _grouped(feed, profiled, parts, [own.files for own in deliveries])
    token = uuid.uuid4().hex
    shared = constant("drift_gate", token, gate)
    calls = (
        (Gate.judge, shared.ref(), each.ref(i), literal(own), literal(there.get(own.name)))
        for i, own in enumerate(deliveries)
    )
    root = tree(stack("drift_judge", token, calls, [shared, each]), "drift_join", Judgement.joined)
    return _with_parts(by_part, root, token)


def learnt(
    feed: Feed, profiled: ProfiledColumns, parts: Parts, deliveries: Sequence[Delivery]
) -> tuple[list[DataProfile], Measures]:
    """Each part's profile, and the last deliveries' measures as if they had come one by one."""
    # The very first one has nothing to differ from.
    last = deliveries[1:][-files_remembered(len(profiled.names)) :]
    before = [name for own in deliveries[: len(deliveries) - len(last)] for name in own.files]
    by_part, each = _grouped(feed, profiled, parts, [before, *(own.files for own in last)])
    token = uuid.uuid4().hex
    # Item i has the profile of all that comes before the i-th of `last`.
    so_far = [each.ref(), *(TaskRef((f"sketch_merge-{token}", i)) for i in range(len(last) - 1))]
    steps = ((DataProfile.merged, List(own, each.ref(i))) for i, own in enumerate(so_far[:-1], 1))
    merges = stack("sketch_merge", token, steps, [each])
    calls = [(measure, each.ref(i + 1), so_far[i], literal(own)) for i, own in enumerate(last)]
    measures = stack("drift_measure", token, [(Measures.empty,), *calls], [merges, each])
    return _with_parts(by_part, tree(measures, "drift", Measures.joined), token)


def _with_parts(by_part: Layer, root: Layer, token: str) -> tuple[list[DataProfile], Any]:
    results = List(root.ref(), *map(by_part.ref, range(by_part.size)))
    both = stack("drift_result", token, [(list, results)], [by_part, root])
    [[found, *profiles]] = run.compute(both)
    return profiles, found


def _grouped(feed: Feed, profiled: ProfiledColumns, *groupings: Parts) -> list[Layer]:
    """For each way to group the files, the profiles of its groups. All come from one read."""
    assert feed.source
    numbers = [{name: i for i, names in enumerate(own) for name in names} for own in groupings]
    source, found = feed.source.by_file(
        lambda name: tuple(own.get(name) for own in numbers), tokenize(feed.source.token, groupings)
    )
    # A cell has the files that go together in every grouping.
    cells: dict[Any, list[int]] = {}
    for position, cell in enumerate(found):
        cells.setdefault(cell or (0,) * len(groupings), []).append(position)
    leaves = profiled.leaves(SourceFeed(source))
    merged = tree(leaves, "sketch_file", profiled.merged, parts=list(cells.values()))
    layers = []
    for number, grouping in enumerate(groupings):
        members: list[list[int]] = [[] for _ in grouping]
        for position, cell in enumerate(cells if grouping else ()):
            members[cell[number]].append(position)
        layers.append(tree(merged, "sketch_merge", profiled.merged, parts=members))
    return layers
