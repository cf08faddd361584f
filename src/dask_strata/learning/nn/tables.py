"""Gradients of the large input tables, for only the rows that a step read.

Every rank holds the whole of each table, gathers what all ranks read and works out the same sums.
The cost grows with the batch, not with the table.
"""

import torch
from torch import Tensor
from torch.nn import functional

from dask_strata.learning.data.batches import Bags
from dask_strata.learning.runtime.group import Group

_MANY_ENTRIES = 64


def thinned(bags: Bags, seed: int, share: float = 0.5) -> Bags:
    """Keep a random share of each long row's entries, so that no few are learnt by heart."""
    lengths = bags.offsets.diff()
    shares = torch.where(lengths >= _MANY_ENTRIES, share, 1.0).repeat_interleave(lengths)
    kept = torch.bernoulli(shares, generator=torch.Generator(shares.device).manual_seed(seed))
    return bags._replace(values=bags.values * kept / shares)


def category_gradient(rows: Tensor, gradient: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """Return the rows read by all ranks, with repeats, and the whole gradient of each.

    Keeping the repeats keeps the shapes fixed.
    """
    message = torch.cat([rows.int()[:, None], gradient.view(torch.int32)], 1)
    gathered = group.gather(message).flatten(0, 1)
    rows = gathered[:, 0].long()
    gradient = gathered[:, 1:].view(torch.float32).contiguous()
    slots = torch.searchsorted(rows.sort().values, rows)
    return rows, torch.zeros_like(gradient).index_add_(0, slots, gradient).index_select(0, slots)


def sparse_gradient(bags: Bags, gradient: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """Return the distinct features stored on all ranks, and the gradient of each.

    Their number differs from batch to batch, so this waits for the device.
    """
    owners = torch.repeat_interleave(bags.offsets.diff()) + group.rank * len(gradient)
    entries = torch.stack([bags.features.int(), owners.int(), bags.values.view(torch.int32)])
    if group.size > 1:
        counts = group.gather(bags.offsets[-1:]).flatten().tolist()
        padded = group.gather(functional.pad(entries, (0, max(*counts, 1) - entries.shape[1])))
        entries = torch.cat([part[:, :n] for part, n in zip(padded, counts, strict=True)], 1)
    features, order = entries[0].sort(stable=True)
    features, lengths = features.unique_consecutive(return_counts=True)
    sums = functional.embedding_bag(
        entries[1].index_select(0, order).long(),
        group.gather(gradient).flatten(0, 1),
        functional.pad(lengths.cumsum(0), (1, 0)),
        mode="sum",
        per_sample_weights=entries[2].index_select(0, order).view(torch.float32),
        include_last_offset=True,
    )
    return features.long(), sums
