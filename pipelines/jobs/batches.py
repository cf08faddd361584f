"""How the files that a run reads are cut into batches, and what is stored of each.

A batch is the files of one partition that one run read. So a partition leaves the window whole, and
a changed file costs no more than its own partition. All of a run's batches come from one read.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Self

import numpy as np
from dask.tokenize import tokenize

from dask_strata.drift.profile import DataProfile
from dask_strata.graphs.io.feeds import SourceFeed
from dask_strata.index.row_features import split
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.jobs import reading
from dask_strata.pipelines.jobs.counts import Counts
from dask_strata.pipelines.jobs.groups import sketches_by_group
from dask_strata.pipelines.jobs.spec import JobSpec
from dask_strata.pipelines.jobs.state import FileBatch, stamp
from dask_strata.pipelines.jobs.window import moment
from dask_strata.sources.files import File

#: Past these, neighbouring partitions share a batch, since a run holds the sketches of all at once.
_MOST_BATCHES, _MOST_COLUMNS = 100, 10_000


@dataclass(frozen=True, eq=False)
class OpenBatches:
    """Batches as one dataset, in which each has partitions of its own."""

    batches: list[FileBatch]
    data: Dataset
    #: For each partition of `data`, the position of its batch.
    owners: Sequence[int]
    #: The same rows, in the partitions that `open_dataset` would give.
    uncut: Dataset

    @classmethod
    def new(cls, job: JobSpec, files: Sequence[File], first: int, *, whole: bool) -> Self:
        """Numbered from `first`. `whole` is as for `reading.open_files`."""
        units = [_grouped(unit, _folder) for unit in _grouped(files, partial(_unit, job))]
        data = reading.open_files(job, list(chain(*chain(*units))), whole=whole)
        most = min(_MOST_BATCHES, _MOST_COLUMNS // max(len(data.columns), 1))
        parts = [part for unit in units for part in _shared(unit, most // len(units))]
        stamps = ({file.name: stamp(file) for file in part} for part in parts)
        return cls.of([FileBatch(*batch) for batch in enumerate(stamps, first)], data)

    @classmethod
    def of(cls, batches: list[FileBatch], data: Dataset) -> Self:
        """`data` has the batches' files, in their order."""
        feed, places = feed_for(data), _places(batches)
        assert isinstance(feed, SourceFeed)
        source, owners = feed.source.by_file(places.get, tokenize(feed.source.token, places))
        return cls(
            batches,
            Dataset(replace(feed, source=source, found_rows=[])),
            [n or 0 for n in owners],
            data,
        )

    @property
    def parts(self) -> list[list[str]]:
        """The names of each batch's files."""
        return [list(batch.files) for batch in self.batches]

    @property
    def stems(self) -> list[str]:
        """For each partition, the name of its file of codes, less the suffix."""
        starts: dict[int, int] = {}
        return [
            f"{self.batches[owner].name}-{number - starts.setdefault(owner, number):06}"
            for number, owner in enumerate(self.owners)
        ]

    def counts(self, job: JobSpec, profiles: Sequence[DataProfile]) -> list[Counts]:
        """Of each batch, from its profile."""
        places = _places(self.batches)
        indexes = split(self.data.index, lambda label: places[reading.file_of(label, places)])
        groups = sketches_by_group(job, self.data, list(self._positions()))
        found = []
        for place, (profile, grouped) in enumerate(zip(profiles, groups, strict=True)):
            counts = reading.assembled(job, profile, indexes[place], grouped)
            # Columns of the other batches must leave the window with those.
            is_shared = len(self.batches) > 1 and counts.index.n_rows
            found.append(counts.without_absent_columns() if is_shared else counts)
        return found

    def _positions(self) -> Iterator[range]:
        starts = np.searchsorted(self.owners, np.arange(len(self.batches) + 1)).tolist()
        return map(range, starts, starts[1:])


def _places(batches: Sequence[FileBatch]) -> dict[str, int]:
    return {name: place for place, batch in enumerate(batches) for name in batch.files}


def _grouped(files: Iterable[File], key: Callable[[File], Hashable]) -> list[list[File]]:
    groups: dict[Hashable, list[File]] = {}
    for file in files:
        groups.setdefault(key(file), []).append(file)
    return list(groups.values())


def _folder(file: File) -> Hashable:
    """A file in no hive folder is a partition of its own."""
    return stamp(file)[-1] or file.name


def _unit(job: JobSpec, file: File) -> Hashable:
    """What a batch may not mix: the files that leave the window, or are judged, together."""
    names, values = [name for name, *_ in file.hive], []
    for key in (job.stages.drift.per, job.window and job.window.key):
        if key in names:
            values.append(moment(file, key) or repr(file.hive[: names.index(key) + 1]))
    return tuple(values)


def _shared(parts: Sequence[list[File]], most: int) -> Iterator[list[File]]:
    """Neighbours joined, into `most` at most."""
    for own in np.array_split(np.arange(len(parts)), min(max(most, 1), len(parts))):
        yield [file for i in own for file in parts[i]]
