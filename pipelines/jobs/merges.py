"""The counts of many batches, from a few stored merges of them.

A sketch cannot forget rows, so each night a window is added up anew. To make that cheap, the merge
of every eight batches is stored beside them, and that of every eight of those, and so on. A merge
is named after its batches, so it is used only while they all stand.
"""

import hashlib
from collections.abc import Container, Iterator, Sequence
from itertools import groupby

from dask_strata.pipelines.jobs.counts import Counts, merged
from dask_strata.pipelines.jobs.output import Output
from dask_strata.pipelines.jobs.state import FileBatch

_FAN_IN = 8


def total_of(
    output: Output, batches: Sequence[FileBatch], stored: Container[str], *, saves: bool
) -> Counts | None:
    """Of published batches, with the `stored` merges. If it `saves`, new ones go in the draft."""

    def counts(own: Sequence[FileBatch]) -> Counts:
        if len(own) == 1 or _name(own) in stored:
            return Counts.load(output.batch(_name(own)))
        total = merged(map(counts, _parts(own)))
        # The merges at both ends of the window would be of no use tomorrow.
        if saves and own[0] is not batches[0] and own[-1] is not batches[-1]:
            total.save(output.draft / "batches" / _name(own))
        return total

    return counts(batches) if batches else None


def merge_names(batches: Sequence[FileBatch]) -> Iterator[str]:
    """Of every merge that `total_of` might use."""
    if len(batches) > 1:
        yield _name(batches)
        for part in _parts(batches):
            yield from merge_names(part)


def _parts(batches: Sequence[FileBatch]) -> list[list[FileBatch]]:
    """Two to eight, by the first octal digit in which their numbers differ."""
    span = 1
    while batches[0].number // (span * _FAN_IN) != batches[-1].number // (span * _FAN_IN):
        span *= _FAN_IN
    return [list(own) for _, own in groupby(batches, lambda batch: batch.number // span)]


def _name(batches: Sequence[FileBatch]) -> str:
    if len(batches) == 1:
        return batches[0].name
    digest = hashlib.sha256(repr([batch.number for batch in batches]).encode()).hexdigest()
    return f"{batches[0].name}-{digest[:16]}"
