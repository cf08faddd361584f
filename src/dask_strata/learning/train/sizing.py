"""What the worker ranks learn from a sample of their rows, to choose the recipe of a new fit."""

import math
from collections.abc import Sequence

import numpy as np

from dask_strata.learning.data.plane import SAMPLE_ROWS, find_plane, may_have_plane
from dask_strata.learning.data.rows import Buckets, Rows, Shape
from dask_strata.learning.model.warm import WarmStart
from dask_strata.learning.runtime.group import Group
from dask_strata.learning.train.contracts import TrainingPlan
from dask_strata.learning.train.pooling import first_bucket, pooled_sample
from dask_strata.learning.train.recipe import Architecture, Recipe, choose_recipe

#: With less time, a map would not repay the search for it.
_PLANE_SECONDS = 2.0


def recipe_for(
    shape: Shape,
    rows: Buckets,
    plan: TrainingPlan,
    group: Group,
    *,
    n_rows: int,
    seconds: float,
    cores: Sequence[float],
    warm: WarmStart | None,
) -> Recipe:
    """Return the same recipe on every rank, given all ranks' rows and cores. It is a collective."""
    sample = first_bucket(rows, shape)
    row_bytes, sparse_length = _typical_row(sample, group)
    plane = None
    if warm is None and seconds > _PLANE_SECONDS and may_have_plane(shape):
        plane = find_plane(shape, pooled_sample(sample, group, SAMPLE_ROWS), n_rows)
    return choose_recipe(
        shape,
        plan,
        n_rows=n_rows,
        n_ranks=group.size,
        core_seconds=seconds * sum(cores),
        gpu=group.device.type == "cuda",
        row_bytes=row_bytes,
        sparse_length=sparse_length,
        plane=plane,
        earlier=Architecture.from_json(warm.architecture) if warm else None,
        can_teach=warm is not None and warm.is_small,
    )


def _typical_row(sample: Rows, group: Group) -> tuple[float, float]:
    """Return the bytes of a row, and the norm of its sparse entries, over all ranks' samples."""
    values = np.zeros(0) if sample.entries is None else sample.entries.data
    own = len(sample), sample.nbytes, float(np.square(values).sum(dtype=float))
    n_rows, nbytes, squares = map(sum, group.pool(*own))
    return nbytes / max(n_rows, 1), math.sqrt(squares / max(n_rows, 1))
