"""The body of the network: encoded rows in, one embedding a row out.

A numeric column is a learned piecewise-linear curve through a table, and a categorical column is a
row of a table. Sparse entries and vectors go through linear maps to the first layer, and to the
embedding itself, which gives them a linear path to the classes. The network holds no weights
itself, so the same one serves the trained weights, their average and the best so far.

A *flag*, a numeric column of two values, enters as it is. With five numeric columns or fewer, the
fine-grained ones also get sine and cosine waves, or two of them a `Grid`. The hidden layers have
LayerNorm and SiLU. `train/recipe.py` chooses the sizes and the dropout.
`export/network.py` has each part again, for ONNX.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dask_strata.learning.data.batches import Minibatch
from dask_strata.learning.data.plane import FINE_KNOTS
from dask_strata.learning.data.rows import MISSING_RANK, TOP_RANK, VECTOR_UNIT, Shape
from dask_strata.learning.model.snapshot import member_name
from dask_strata.learning.nn.grid import Grid
from dask_strata.learning.train.recipe import Architecture

Weights = Mapping[str, Tensor]

FLAG_STEP = 2.0
"""A flag is 0 or this, and minus this where it is missing."""

_VECTOR_NORM = 3.0


class Shares(NamedTuple):
    """What multiplies the linear maps on their way into the layers, and the layers' result."""

    mapped: float
    deep: float


class Network:
    """The layers for one shape of data.

    Attributes
    ----------
    sizes
        The shape of each array of weights, by name.
    width
        The length of an embedding. An ensemble's is its members', side by side.
    flags, curved
        The numeric columns that enter as they are, and the others.
    bins, first_edges
        For each curved column, the pieces of its curve, and where that begins in `curves`.
    fine, frequencies
        The numeric columns that get waves, and the waves' angles for each step of a rank.
    first_codes
        Where each categorical column begins in the table ``categories``.
    vector_scales
        What each vector's codes are multiplied by, so that any length is learnt at one pace.
    """

    def __init__(self, shape: Shape, architecture: Architecture, device: torch.device) -> None:
        self.shape, self.architecture, self.device = shape, architecture, device
        knots = torch.tensor(shape.knots, dtype=torch.int64)
        fine = (knots >= FINE_KNOTS).nonzero()[:, 0] if architecture.waves else knots[:0]
        is_flag = (knots <= 2) & architecture.flags
        self.flags, self.curved = (own.nonzero()[:, 0].to(device) for own in (is_flag, ~is_flag))
        knots = knots[~is_flag]
        self.grid = Grid(architecture.plane, device) if architecture.plane else None
        others = len(self.flags) + 2 * len(fine) * architecture.waves
        self._own_sizes = _sizes(shape, architecture, len(knots), others, self.grid)
        self.sizes = {
            member_name(member, name): size
            for member in range(architecture.members)
            for name, size in self._own_sizes.items()
        }
        self.width = architecture.members * architecture.embedding
        self.fine = fine.to(device)
        self._host_bins = (knots - 1).clamp(1, architecture.bins).float()
        self.bins = self._host_bins.to(device)
        cycles = torch.logspace(0, math.log10(architecture.top_cycles), architecture.waves)
        self.frequencies = (2 * math.pi / TOP_RANK * cycles).to(device)
        edges = torch.arange(architecture.bins + 1, device=device)
        self._ramps = (3 * (edges / self.bins[:, None] - 0.5))[:, :, None]
        self._step_scales = self.bins.rsqrt()[:, None, None]
        self.first_edges = torch.arange(len(knots), device=device) * (architecture.bins + 2)
        self.first_codes = torch.tensor((0, *shape.n_codes)).cumsum(0)[:-1].to(device)
        self.vector_scales = [_VECTOR_NORM / math.sqrt(n) / VECTOR_UNIT for n in shape.vectors]
        # The layers must still serve any other columns in full, so then their input is damped.
        share = architecture.deep_share or 1.0
        self.shares = Shares(share, 1.0) if shape.knots or shape.n_codes else Shares(1.0, share)

    def pack(self) -> dict[str, Any]:
        """Return what ``unpack`` needs, as JSON values."""
        shape = self.shape
        lists = {"knots": [*map(int, shape.knots)], "levels": [*map(int, shape.n_codes)]}
        lists["vectors"] = [*map(int, shape.vectors)]
        counts = {"n_classes": int(shape.n_classes), "n_sparse": int(shape.n_sparse)}
        return {"shape": counts | lists, "architecture": asdict(self.architecture)}

    @staticmethod
    def unpack(meta: Mapping[str, Any], device: torch.device) -> Network:
        own = meta["shape"]
        shape = Shape(own["n_classes"], tuple(own["knots"]), tuple(own["levels"]), own["n_sparse"])
        shape = replace(shape, vectors=tuple(own["vectors"]))
        return Network(shape, Architecture.from_json(meta["architecture"]), device)

    def initial_weights(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Draw the weights on the host, so that they are the same on any device."""
        spreads = {"steps": 0.1, "slopes": 1.0, "categories": 0.3, "sparse": 0.01}
        spreads["corners"] = 0.01
        weights = {}
        for name, size in self.sizes.items():
            spread = 0.6 / math.sqrt(size[1]) if name.endswith("matrix") else spreads.get(name)
            if spread:
                weights[name] = torch.empty(size).normal_(0, spread, generator=generator)
            else:
                weights[name] = torch.full(size, 1.0 if name.endswith("gain") else 0.0)
        if "steps" in weights and self.architecture.roughness > 1:
            # The fewer values a column has, the more it starts as a table of unrelated vectors.
            roughness = self.architecture.roughness * (7 / self._host_bins) ** 2
            weights["steps"] *= roughness.clamp(1, self.architecture.roughness)[:, None, None]
        return {name: array.to(self.device) for name, array in weights.items()}

    def category_rows(self, batch: Minibatch) -> Tensor:
        """Return the rows of the table ``categories`` that a batch reads, row by row."""
        codes = batch.cells.narrow(1, len(self.shape.knots), len(self.shape.n_codes))
        return (codes + self.first_codes).flatten()

    def look_up(self, weights: Weights, batch: Minibatch) -> dict[str, Tensor]:
        """Return what a batch reads from the tables that may be too large to update whole."""
        found = {}
        if self.shape.n_codes:
            found["categories"] = weights["categories"].index_select(0, self.category_rows(batch))
        if batch.bags is not None:
            found["sparse"] = functional.embedding_bag(
                batch.bags.features,
                weights["sparse"],
                batch.bags.offsets,
                mode="sum",
                per_sample_weights=batch.bags.values,
                include_last_offset=True,
            )
        return found

    def embed(self, weights: Weights, batch: Minibatch) -> Tensor:
        """Return the rows' embeddings."""
        parts = []
        for member in range(self.architecture.members):
            own = {name: weights[member_name(member, name)] for name in self._own_sizes}
            parts.append(self.forward(own, batch, self.look_up(own, batch)))
        return torch.cat(parts, 1) if parts[1:] else parts[0]

    def forward(
        self, weights: Weights, batch: Minibatch, found: Weights, masks: Tensor | None = None
    ) -> Tensor:
        """Return one member's embeddings, given its ``look_up`` and any dropout masks by layer."""
        architecture = self.architecture
        columns = self._numeric(weights, batch.cells[:, : len(self.shape.knots)])
        if "categories" in found:
            columns.append(found["categories"].view(len(batch.cells), -1))
        hidden = weights["layer0.bias"].expand(len(batch.cells), -1)
        if columns:
            hidden = self._layer(weights, 0, torch.cat(columns, 1) if columns[1:] else columns[0])
        mapped = self._vectors(weights, batch)
        if "sparse" in found:
            mapped.append(architecture.sparse_scale * found["sparse"])
        for part in mapped:
            hidden = hidden.add(part, alpha=self.shares.mapped)
        for layer in range(architecture.depth):
            active = functional.silu(_norm(weights, layer, hidden))
            active = active if masks is None else active * masks[layer]
            hidden = self._layer(weights, layer + 1, active)
        deep = _norm(weights, architecture.depth, hidden)
        if architecture.deep_share is None:
            return deep
        return sum((part[:, : architecture.embedding] for part in mapped), self.shares.deep * deep)

    def curves(self, weights: Weights) -> Tensor:
        """Return each curved column's vector at each edge, and then for a missing value."""
        # Learning the steps of a curve, not its heights, lets one row move all that lies above it.
        curves = weights["steps"].cumsum(1) * self._step_scales + weights["slopes"] * self._ramps
        return torch.cat([curves, weights["missing"]], 1).flatten(0, 1)

    def _vectors(self, weights: Weights, batch: Minibatch) -> list[Tensor]:
        if not (lengths := self.shape.vectors):
            return []
        codes = batch.cells[:, -2 - sum(lengths) : -2].split_with_sizes(lengths, 1)
        return [
            functional.linear(own * scale, weights[f"vector{i}.matrix"])
            for i, (own, scale) in enumerate(zip(codes, self.vector_scales, strict=True))
        ]

    def _numeric(self, weights: Weights, ranks: Tensor) -> list[Tensor]:
        columns = []
        if len(self.curved):
            own = ranks.index_select(1, self.curved) if len(self.flags) else ranks
            columns.append(self._along_curves(self.curves(weights), own))
        if len(self.fine):
            angles = (ranks.index_select(1, self.fine)[:, :, None] * self.frequencies).flatten(1)
            columns += [angles.sin(), angles.cos()]
        if len(self.flags):
            own = ranks.index_select(1, self.flags)
            levels = own * (FLAG_STEP / TOP_RANK)
            columns.append(levels.masked_fill(own == MISSING_RANK, -FLAG_STEP))
        return columns + self.grid.inputs(weights["corners"], ranks) if self.grid else columns

    def _along_curves(self, table: Tensor, ranks: Tensor) -> Tensor:
        missing = ranks == MISSING_RANK
        place = ranks * (self.bins / TOP_RANK)
        piece = place.floor().minimum(self.bins - 1)
        below, above = (
            table.index_select(0, (edge.long() + self.first_edges).flatten())
            for edge in (
                piece.masked_fill(missing, self.architecture.bins + 1),
                (piece + 1).masked_fill(missing, self.architecture.bins + 1),
            )
        )
        return below.lerp(above, (place - piece).view(-1, 1)).view(len(ranks), -1)

    def _layer(self, weights: Weights, layer: int, inputs: Tensor) -> Tensor:
        name = f"layer{layer}"
        return functional.linear(inputs, weights[f"{name}.matrix"], weights[f"{name}.bias"])


def _norm(weights: Weights, layer: int, inputs: Tensor) -> Tensor:
    return functional.layer_norm(inputs, inputs.shape[1:], weights[f"layer{layer}.gain"])


def _sizes(
    shape: Shape, architecture: Architecture, n_numeric: int, n_others: int, grid: Grid | None
) -> dict[str, tuple[int, ...]]:
    """Given how many columns have curves, and how many inputs are flags and waves."""
    each = architecture.feature_width
    sizes: dict[str, tuple[int, ...]] = {}
    if n_numeric:
        sizes["steps"] = (n_numeric, architecture.bins + 1, each)
        sizes["slopes"] = sizes["missing"] = (n_numeric, 1, each)
    if shape.n_codes:
        sizes["categories"] = (sum(shape.n_codes), each)
    if shape.n_sparse:
        sizes["sparse"] = (shape.n_sparse, architecture.width)
    for i, n_codes in enumerate(shape.vectors):
        sizes[f"vector{i}.matrix"] = (architecture.width, n_codes)
    inputs = (n_numeric + len(shape.n_codes)) * each + n_others
    if grid:
        sizes["corners"] = grid.size
        inputs += grid.n_inputs
    for layer, outputs in enumerate(
        [*[architecture.width] * architecture.depth, architecture.embedding]
    ):
        if inputs:
            sizes[f"layer{layer}.matrix"] = (outputs, inputs)
        sizes[f"layer{layer}.bias"] = sizes[f"layer{layer}.gain"] = (outputs,)
        inputs = outputs
    return sizes
