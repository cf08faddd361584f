"""Which of a shard's classes a sampled step scores.

They are the batch's own classes and an evenly spaced sample of all. Every score, the target's too,
is lowered by the log of its class's chance of being there. Then the scores that fit the sample best
are those of the exact softmax. Correcting only the classes drawn at random would favour rare ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dask_strata.learning.nn.softmax import NEVER

# Multiples of 2**32 over the golden ratio spread evenly, so every class is soon drawn.
_GOLDEN = 2654435769


class Sample(NamedTuple):
    """Sampled rows of a shard, the offsets of their scores, and each target's place among them."""

    rows: Tensor
    offsets: Tensor
    targets: Tensor


def sample_classes(
    targets: Tensor, appearances: Tensor, n_drawn: int, step: Tensor, *, fixed_shape: bool
) -> Sample:
    """Choose the classes of one step.

    Parameters
    ----------
    targets
        Each row's class within the shard, or -1.
    appearances
        For each class of the shard and then a spare one, how many batches it has been a label in.
        This batch is added.
    n_drawn, step
        How many classes to draw, and the step's number from 1.
    fixed_shape
        Keep a slot for every row and every drawn class, so that the host need not ask how many are
        distinct. Unused slots are masked, and name the spare row.
    """
    n_classes = len(appearances) - 1
    shift = (step * _GOLDEN & 0xFFFFFFFF) * n_classes >> 32
    drawn = (torch.arange(n_drawn, device=targets.device) * n_classes + shift) // n_drawn
    own = torch.where(targets < 0, n_classes, targets)
    rows = torch.cat([own, drawn]).sort().values
    used = (rows.diff(prepend=rows[:1] - 1) > 0) & (rows < n_classes)
    if not fixed_shape:
        rows = rows[used]
    places = torch.where(targets < 0, -1, torch.searchsorted(rows, targets))

    rate = n_drawn / n_classes
    offsets = -(rate + (1 - rate) * appearances.index_select(0, rows) / step).log()
    appearances.index_copy_(0, own, appearances.index_select(0, own) + 1)
    if fixed_shape:
        rows, offsets = torch.where(used, rows, n_classes), torch.where(used, offsets, NEVER)
    return Sample(rows, offsets, places)
