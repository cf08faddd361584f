"""Exact quantiles of columns that one task can hold whole, and so reads only once."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from dask_strata.columns.blocks import Block, unordered_blocks
from dask_strata.columns.ragged import Floats
from dask_strata.columns.types import Keys
from dask_strata.partition import Pages, Partition
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.exact import methods


def quantiles(
    partitions: Iterable[Partition], n_columns: int, q: Floats, method: str, nonzero: bool
) -> list[Keys | None] | None:
    """Each column's answers, or None for one without values. On a GPU, just None."""
    by_type: dict[str, list[Block | Pages]] = defaultdict(list)
    for partition in partitions:
        if partition.device != "cpu":
            return None
        for block in unordered_blocks(partition, np.ones(n_columns, bool) * (partition.n_rows > 0)):
            by_type[block.type].append(block)

    def ranks_of(total: Floats) -> Floats:
        return np.hstack([*methods.wanted_ranks(method, q, total[:, None], weighted=False)])

    answers: list[Keys | None] = [None] * n_columns
    for type_, blocks in by_type.items():
        columns = np.unique(np.concatenate([block.positions for block in blocks]))
        total, keys = kernels_for("cpu").quantiles(blocks, columns, nonzero, ranks_of)
        found = np.stack(np.hsplit(keys, 1 + (keys.shape[1] > len(q))))
        found = methods.answers(method, q, total[:, None], found, type_)
        for column, own in zip(columns[total > 0].tolist(), found[total > 0], strict=True):
            answers[column] = own
    return answers
