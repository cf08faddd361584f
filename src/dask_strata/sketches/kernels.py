"""The interface between the CPU and CUDA kernels and all that is written once above them."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged
from dask_strata.device import Device


class Precision(NamedTuple):
    """How much a summary may forget."""

    #: The share of the weight that may lie unaccounted for between neighbouring entries.
    gap: float
    #: Up to this many distinct values, nothing is forgotten.
    exact: int
    #: Beyond this many entries, `gap` applies to all the weight and not just the light values'.
    most: int


@dataclass(frozen=True, eq=False)
class Counted:
    """A block's summary. Rows of weight 0 are counted, but make no entries."""

    #: Keys, the most weight that lies below each, and the least that lies up to and on each.
    entries: Ragged
    count: Ints
    missing: Ints


@dataclass(frozen=True, eq=False)
class Slots:
    """What lies in each slot. A column's n cuts make n + 1 slots, each closed at the top."""

    #: The rows, their weight, and their lowest and highest key.
    totals: Ragged
    #: The keys in the slots that were to be collected, and their weights if there are any.
    collected: Ragged


class Kernels(Protocol):
    """Weights are None, or float64 for each row as `put` returned them."""

    def put(self, array: Any) -> Any:
        """A host or GPU array, on this device."""

    def summarise(self, block: Block, weights: Any, nonzero: bool, precision: Precision) -> Counted:
        """Summarise the stored values."""

    def unstored(self, block: Block, weights: Any) -> tuple[Ints, Floats]:
        """For each sparse column, the number and weight of its unstored rows that have weight."""

    def search(self, block: Block, cuts: Ragged) -> Any:
        """For each stored value, the number of its column's cuts below it, or -1 if it is missing.

        The result is int32, on this device.
        """

    def tally(self, block: Block, weights: Any, cuts: Ragged, collect: Flags) -> Slots:
        """Put the stored values that have weight into slots. `collect` has one flag a slot."""


def kernels_for(device: Device) -> Kernels:
    if device == "cuda":
        from dask_strata.sketches.cuda.backend import CudaKernels

        return CudaKernels()
    from dask_strata.sketches.cpu.backend import CpuKernels

    return CpuKernels()
