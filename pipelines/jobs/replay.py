"""The rows of a warm start: all the new ones, and a seeded sample of the old.

A file is read in whole partitions. So the sample comes from a few of them, spread evenly over the
old files, and those are thinned.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from dask.tokenize import tokenize

from dask_strata.columns.ragged import Flags, offsets_of
from dask_strata.device import Device
from dask_strata.graphs.io.feeds import SourceFeed
from dask_strata.partition import Partition, Selection
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.jobs import reading
from dask_strata.pipelines.jobs.spec import JobSpec
from dask_strata.sources.base import WrappedPiece
from dask_strata.sources.files import File
from dask_strata.sources.filters.rows import rows_of

#: Old rows for each new one, and the fewest, so that one small file does not undo the model.
_OLD_FOR_NEW, _FEWEST = 2, 2_000
#: Rows read for each that is sampled, and so few that reading them all costs nothing.
_READ_FOR_SAMPLED, _CHEAP = 4, 200_000


@dataclass(frozen=True, eq=False)
class _ThinnedPiece(WrappedPiece):
    share: float
    seed: int
    n_rows = None

    def read(self, wanted: Selection, device: Device) -> Partition:
        partition = self.piece.read(wanted, device)
        return rows_of(partition, self._flags(partition.n_rows))

    def rows_by_span(self) -> list[tuple[int, int]]:
        firsts, counts = zip(*self.piece.rows_by_span(), strict=True)
        parts = np.split(self._flags(sum(counts)), offsets_of(counts)[1:-1])
        return [(first, int(part.sum())) for first, part in zip(firsts, parts, strict=True)]

    def _flags(self, n_rows: int) -> Flags:
        return np.random.default_rng(self.seed).random(n_rows) < self.share


def with_sample(
    job: JobSpec,
    new: Sequence[File],
    old: Sequence[File],
    rows: Mapping[str, int],
    seed: Sequence[int],
) -> Dataset:
    """The `new` files after a sample of the `old`. `rows` has each file's number of rows."""
    random, old = np.random.default_rng(seed), [file for file in old if rows[file.name]]
    wanted = max(_OLD_FOR_NEW * sum(rows[file.name] for file in new), _FEWEST)
    to_read = max(_READ_FOR_SAMPLED * wanted, _CHEAP)
    chosen = _spread([rows[file.name] for file in old], to_read, random)
    old_names = {old[i].name for i in chosen}
    feed = feed_for(reading.open_files(job, [*(old[i] for i in chosen), *new], whole=False))
    assert isinstance(feed, SourceFeed)
    source, names = feed.source.by_file(str, tokenize(feed.source.token, wanted, seed))
    n_pieces = Counter(names)
    olds = [i for i, name in enumerate(names) if name in old_names]
    # Under a filter only the file's number of rows is known.
    sizes = [rows[names[i]] / n_pieces[names[i]] for i in olds]
    chosen = _spread(sizes, to_read, random)
    read = sum(sizes[i] for i in chosen)
    shares = {olds[i]: wanted / read for i in chosen}
    pieces = [
        _ThinnedPiece(piece, shares.get(i, 1.0), int(random.integers(2**63)))
        for i, piece in enumerate(source.pieces)
        if i in shares or names[i] not in old_names
    ]
    return Dataset(replace(feed, source=replace(source, pieces=pieces, streams=()), found_rows=[]))


def _spread(sizes: Sequence[float], enough: int, random: np.random.Generator) -> list[int]:
    """Evenly spaced positions from a random start, whose sizes add up to about `enough`."""
    if sum(sizes) <= enough:
        return list(range(len(sizes)))
    count, start = math.ceil(len(sizes) * enough / sum(sizes)), random.random()
    return [int((i + start) * len(sizes) / count) for i in range(count)]
