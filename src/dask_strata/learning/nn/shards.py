"""Which shard owns which class.

With ``size = ceil(n_classes / n_shards)``, shard ``s`` owns the classes from ``s * size``, so the
last shards may be short or empty. Imports no PyTorch.
"""

import operator
import sys
from typing import Any

import numpy as np

from dask_strata.device import on_gpu
from dask_strata.errors import InvalidTypeError, InvalidValueError, OutOfRangeError


def shard_range(n_classes: int, n_shards: int, shard: int) -> tuple[int, int]:
    """Return the start and stop of the classes that a shard owns."""
    size = -(-n_classes // n_shards)
    return min(shard * size, n_classes), min((shard + 1) * size, n_classes)


def shard_index(
    labels: Any, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1
) -> Any:
    """Turn class numbers into positions within one shard of the classes.

    With ``size = ceil(index_num / nshards)``, a label becomes ``label % size`` on shard
    ``label // size``, and ``ignore_value`` on every other shard.

    Parameters
    ----------
    labels : list, NumPy or CuPy array, or PyTorch tensor of integers, of any shape
        Each must be in ``range(index_num)``.
    index_num : int
        The number of classes.
    nshards : int
        The number of shards.
    shard_id : int
        The shard, in ``range(nshards)``.
    ignore_value : int, default -1
        What the labels of other shards become.

    Returns
    -------
    int64 array of the same shape: a tensor or CuPy array on the same device for one, else NumPy.

    Examples
    --------
    >>> shard_index([1, 6, 9], 10, 3, 2).tolist()
    [-1, -1, 1]
    """
    index_num, nshards, shard_id = map(operator.index, (index_num, nshards, shard_id))
    if index_num < 1 or nshards < 1:
        raise InvalidValueError(
            f"index_num and nshards must be at least 1, not {index_num} and {nshards}"
        )
    if not 0 <= shard_id < nshards:
        raise OutOfRangeError(f"shard_id must be from 0 to {nshards - 1}, not {shard_id}")
    labels = _as_int64(labels)
    outside = (labels < 0) | (labels >= index_num)
    if outside.any():
        raise OutOfRangeError(
            f"labels must be from 0 to {index_num - 1} (index_num is {index_num}), "
            f"but one is {int(labels[outside][0])}"
        )
    start, stop = shard_range(index_num, nshards, shard_id)
    owned = (labels >= start) & (labels < stop)
    return owned * (labels - start) + ~owned * operator.index(ignore_value)


def _as_int64(labels: Any) -> Any:
    # Whoever holds a tensor has imported PyTorch already.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(labels, torch.Tensor):
        if not (labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool):
            return labels.long()
    else:
        if not on_gpu(labels):
            labels = np.asarray(labels)
        if labels.dtype.kind in "iu" or labels.size == 0:
            return labels.astype(np.int64)
    raise InvalidTypeError(f"labels must be integers, not {labels.dtype}")
