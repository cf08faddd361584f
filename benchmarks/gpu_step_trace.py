"""Counts what a GPU's training step would do, by tracing it on PyTorch's meta device.

    python benchmarks/gpu_step_trace.py [--classes 1000000] [--batch 4096]

It needs no GPU, and times nothing. An operation is one of PyTorch's that is not a view or an
allocation, or a Triton kernel. A wait reads a value back, or copies from the host inside the step;
an operation whose size depends on values cannot be traced at all.

Bytes moved count each array once for every operation that reads or writes it, and only the rows
that an indexing operation names. That is a lower bound for any tiled product, cuBLAS's or ours,
since every tile loads the other side again and relies on the cache. For the Triton kernels, whose
tiles are known, two further figures drop that reliance. The meta device has no autocast, so the
layers before the softmax count as float32, without their conversions.
"""

import argparse
import math
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # The meta device would import it later, while parts of PyTorch are replaced.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dask_strata.learning.data.batches import EpochLayout, epoch_batches
from dask_strata.learning.data.rows import Rows, Shape
from dask_strata.learning.nn import fused_softmax
from dask_strata.learning.nn.network import Network
from dask_strata.learning.nn.softmax import ShardedSoftmax
from dask_strata.learning.runtime.group import Group
from dask_strata.learning.train.contracts import TrainingPlan
from dask_strata.learning.train.recipe import choose_recipe
from dask_strata.learning.train.state import TrainingState
from dask_strata.learning.train.step import Step

META = torch.device("meta")
MOST_BYTES = 25e9
#: An H100 SXM's multiprocessors and second-level cache.
PROCESSORS, CACHE_BYTES = 132, 50e6
#: The arguments of each kernel that every tile along the grid's first axis loads in full.
STREAMED = {"first_pass": (2, 3), "second_pass": (0, 1, 4)}

ALLOCATIONS = {"empty", "new_empty", "empty_like", "_unsafe_view"}
SHAPE_ONLY = {"new_zeros", "zeros_like", "ones_like", "full_like", "copy_", "fill_", "zero_"}
GATHERS, SCATTERS = {"index_select", "gather"}, {"index_add_", "index_copy_", "scatter_"}


def tensors(*nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def size(*nested):
    """Bytes, in which an axis that is only broadcast counts once."""
    return sum(
        t.element_size() * math.prod(n for n, by in zip(t.shape, t.stride(), strict=True) if by)
        for t in tensors(nested)
    )


class Trace(TorchDispatchMode):
    """`moved` has the bytes by operation. `reloads` has (bytes, times) of what kernels stream."""

    def __init__(self):
        super().__init__()
        self.operations = self.waits = self.largest = 0
        self.moved, self.reloads = Counter(), []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name == "_local_scalar_dense":
            self.waits += 1
            return 1
        # The meta device lacks this one, which returns nothing.
        result = None if name == "_fused_adamw_" else operation(*args, **kwargs)
        self.largest = max([self.largest, *(t.numel() for t in tensors(result))])
        if operation.is_view or name in ALLOCATIONS:
            return result
        self.operations += 1
        on_host = any(t.device != META and t.dim() for t in tensors(args, result))
        self.waits += on_host and not kwargs.get("non_blocking")
        if name in GATHERS:
            self.moved[name] += size(args[1:]) + 2 * size(result)
        elif name in SCATTERS:
            self.moved[name] += size(args[1:]) + 2 * size(args[3])
        elif name == "_fused_adamw_":
            self.moved[name] += size(args) + size(args[0], args[2], args[3])
        else:
            self.moved[name] += size(args[name in SHAPE_ONLY :], result)
        return result

    def launch(self, name, grid, *arguments, tiling):
        self.operations += 1
        self.moved[name] += size(arguments)
        self.reloads += [(size(arguments[at]), grid[0] - 1) for at in STREAMED[name]]

    def total(self, cache_bytes=math.inf):
        """The bytes moved, if a streamed array larger than this comes from memory for each tile."""
        return self.moved.total() + sum(n * times for n, times in self.reloads if n > cache_bytes)


@contextmanager
def as_on_a_gpu():
    card = fused_softmax.LARGE_TILES, PROCESSORS
    with (
        mock.patch.object(torch, "Generator", return_value=torch.Generator()),
        mock.patch.object(torch, "autocast", return_value=nullcontext()),
        mock.patch.object(fused_softmax, "card_of", return_value=card),
    ):
        yield


def trace_step(n_classes, batch_size, rate=1.0, softmax=fused_softmax.FusedSoftmax, **settings):
    """One rank's step on 16 numeric columns, with the fetching of its batch."""
    shape, group, n_rows = Shape(n_classes, (1025,) * 16), Group(None, META), 8 * batch_size
    plan = TrainingPlan(class_sample_rate=rate, batch_size=batch_size)
    recipe = choose_recipe(shape, plan, n_rows=10**7, n_ranks=1, core_seconds=600, gpu=True)
    columns = np.zeros((n_rows, 16), np.uint16), np.zeros((n_rows, 0), np.int32)
    rows = Rows(*columns, labels=np.zeros(n_rows, np.int32))
    buckets = SimpleNamespace(sizes=[n_rows], read=lambda _: rows)
    trace = Trace()
    with as_on_a_gpu(), mock.patch.object(fused_softmax, "launch", trace.launch):
        network = Network(shape, recipe.architecture, META)
        step = Step(network, recipe, TrainingState(network, recipe, group, seed=0), group, 0)
        vars(step).update({"fixed_shape": True, "half": True, "softmax": softmax} | settings)
        layout = EpochLayout.of([n_rows], batch_size)
        with trace:
            step(next(epoch_batches(buckets, Rows.none(shape), layout, [0], META)))
    return trace


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=10**6)
    parser.add_argument("--batch", type=int, default=4096)
    options = parser.parse_args()
    sizes = options.classes, options.batch
    fused, chunked = trace_step(*sizes), trace_step(*sizes, softmax=ShardedSoftmax)
    print(f"An exact step of {options.classes:,} classes at batch {options.batch:,}, traced:")
    for name, trace in ("fused", fused), ("in chunks", chunked):
        counts = f"{trace.operations:,} operations, {trace.waits} waits"
        print(f"  {name}: {counts}, {trace.total() / 1e9:.1f} GB moved")
    print("Most of the fused step's bytes:")
    for name, n_bytes in fused.moved.most_common(5):
        print(f"  {name}: {n_bytes / 1e9:.2f} GB")
    print("The fused step, if every tile of a Triton kernel loads from memory again")
    print(f"  each array larger than an H100's cache: {fused.total(CACHE_BYTES) / 1e9:.1f} GB")
    print(f"  each array: {fused.total(0) / 1e9:.1f} GB")
    met = not fused.waits and fused.total() <= MOST_BYTES
    print(f"No wait, and at most {MOST_BYTES / 1e9:.0f} GB moved: {'met' if met else 'MISSED'}")
    return not met


if __name__ == "__main__":
    sys.exit(main())
