"""`Network.embed` as ONNX nodes, with one method for each part of the network.

Every tensor's first axis runs over an ensemble's members, so the nodes do not grow with them. A
model with weights that no method has read is refused.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dask_strata.errors import InvalidValueError, listing
from dask_strata.learning.data.rows import MISSING_RANK, TOP_RANK
from dask_strata.learning.export.graph import Graph, Value
from dask_strata.learning.export.inputs import Encoded
from dask_strata.learning.model.snapshot import Snapshot, member_name
from dask_strata.learning.nn.grid import GAIN, SIDES, WIDTH, Grid
from dask_strata.learning.nn.network import FLAG_STEP, Network


class Body:
    def __init__(self, graph: Graph, model: Snapshot) -> None:
        self._graph, self._arrays, self._unread = graph, model.body, set(model.body)
        self._network = Network.unpack(model.meta, torch.device("cpu"))
        self._architecture = self._network.architecture

    def embed(self, rows: Encoded) -> Value:
        """Rows x the embedding's width."""
        graph, architecture, shares = self._graph, self._architecture, self._network.shares
        hidden, mapped = self._first_layer(rows), self._vectors(rows.vectors)
        if rows.entries is not None:
            mapped.append(self._sparse(*rows.entries))
        for part in mapped:
            hidden = graph.Add(hidden, graph.Mul(part, np.float32(shares.mapped)))
        for layer in range(architecture.depth):
            normed = self._norm(layer, hidden)
            hidden = self._layer(layer + 1, graph.Mul(normed, graph.Sigmoid(normed)))
        embeddings = self._norm(architecture.depth, hidden)
        if architecture.deep_share is not None:
            linear = [graph.Slice(part, [0], [architecture.embedding], [2]) for part in mapped]
            embeddings = graph.Sum(graph.Mul(embeddings, np.float32(shares.deep)), *linear)
        if self._unread:
            raise InvalidValueError(f"The weights {listing(sorted(self._unread))} have no export.")
        return graph.Reshape(graph.Transpose(embeddings, perm=[1, 0, 2]), [0, self._network.width])

    def _weights(self, name: str) -> Any:
        """Those of all members, stacked."""
        names = [member_name(member, name) for member in range(self._architecture.members)]
        self._unread.difference_update(names)
        return np.stack([self._arrays[each] for each in names])

    def _first_layer(self, rows: Encoded) -> Value:
        """Each part of its input, given with its width, meets its own columns of the matrix."""
        graph = self._graph
        parts = [] if rows.ranks is None else self._numeric(rows.ranks)
        if rows.categories is not None:
            parts.append(self._categories(rows.categories))
        bias = graph.constant(self._weights("layer0.bias")[:, None])
        if not parts:
            return bias
        matrix = self._weights("layer0.matrix").swapaxes(1, 2)
        *own, rest = np.split(matrix, np.cumsum([width for _, width in parts]), axis=1)
        if rest.size:
            self._unread.add("layer0.matrix")
        return graph.Sum(bias, *map(graph.MatMul, [part for part, _ in parts], own))

    def _numeric(self, ranks: Value) -> list[tuple[Value, int]]:
        network, parts = self._network, []
        if len(network.curved):
            parts.append(self._curves(self._graph.Gather(ranks, network.curved.numpy(), axis=1)))
        if len(network.fine):
            parts += self._waves(ranks, network.fine, network.frequencies)
        if len(network.flags):
            parts.append(self._flags(ranks))
        return parts + self._grid(ranks, network.grid) if network.grid else parts

    def _flags(self, ranks: Value) -> tuple[Value, int]:
        graph, flags = self._graph, self._network.flags.numpy()
        own = graph.Gather(ranks, flags, axis=1)
        levels = graph.Mul(own, np.float32(FLAG_STEP / TOP_RANK))
        missing = graph.Equal(own, np.float32(MISSING_RANK))
        return graph.Where(missing, np.float32(-FLAG_STEP), levels), len(flags)

    def _grid(self, ranks: Value, grid: Grid) -> list[tuple[Value, int]]:
        graph, axis = self._graph, self._graph.constant([2])
        own = graph.cast(graph.Gather(ranks, grid.columns.numpy(), axis=1), np.int64)
        places = graph.GatherElements(grid.places.numpy(), own, axis=0)
        scaled = graph.Mul(graph.Unsqueeze(places, [1]), grid.densities.numpy())
        cells = graph.Floor(scaled)
        steps = graph.Mul(graph.cast(cells, np.int64), grid.strides.numpy())
        numbers = graph.Add(*(graph.Gather(steps, [i], axis=2) for i in range(2)))
        slots = graph.Mod(graph.Add(numbers, grid.corners.numpy()), grid.slots)
        rows = graph.Add(slots, grid.firsts.numpy())
        x, y = (graph.Gather(graph.Sub(scaled, cells), [i], axis=2) for i in range(2))
        # A corner's share along an axis is the distance from the other side of the cell.
        across, up = (
            graph.Sub(x, np.array([1, 0, 1, 0], np.float32)),
            graph.Sub(y, np.array([1, 1, 0, 0], np.float32)),
        )
        shares = graph.Unsqueeze(graph.Abs(graph.Mul(across, up)), axis)
        found = graph.Gather(GAIN * self._weights("corners"), rows, axis=1)
        blended = graph.Reshape(graph.MatMul(shares, found), [0, 0, len(SIDES) * WIDTH])
        waves = self._waves(places, torch.arange(2), grid.frequencies)
        return [*waves, (blended, len(SIDES) * WIDTH)]

    def _curves(self, ranks: Value) -> tuple[Value, int]:
        graph, network = self._graph, self._network
        names = ("steps", "slopes", "missing")
        members = zip(*(torch.tensor(self._weights(name)) for name in names), strict=True)
        tables = [network.curves(dict(zip(names, own, strict=True))).numpy() for own in members]
        table = graph.constant(np.stack(tables))
        missing = graph.Equal(ranks, np.float32(MISSING_RANK))
        place = graph.Mul(ranks, (network.bins / TOP_RANK).numpy())
        piece = graph.Min(graph.Floor(place), (network.bins - 1).numpy())

        def at(edge: Value) -> Value:
            edge = graph.Where(missing, np.float32(self._architecture.bins + 1), edge)
            rows = graph.Add(graph.cast(edge, np.int64), network.first_edges.numpy())
            return graph.Gather(table, rows, axis=1)

        below, above = at(piece), at(graph.Add(piece, np.float32(1)))
        rise = graph.Mul(graph.Sub(above, below), graph.Unsqueeze(graph.Sub(place, piece), [2]))
        return self._side_by_side(graph.Add(below, rise), len(network.bins))

    def _waves(self, columns: Value, fine: Tensor, frequencies: Tensor) -> list[tuple[Value, int]]:
        graph = self._graph
        repeated = graph.Gather(columns, fine.numpy().repeat(len(frequencies)), axis=1)
        angles = graph.Mul(repeated, np.tile(frequencies.numpy(), len(fine)))
        return [(wave(angles), len(fine) * len(frequencies)) for wave in (graph.Sin, graph.Cos)]

    def _categories(self, codes: Value) -> tuple[Value, int]:
        graph, first = self._graph, self._network.first_codes.numpy()
        found = graph.Gather(self._weights("categories"), graph.Add(codes, first), axis=1)
        return self._side_by_side(found, len(first))

    def _side_by_side(self, columns: Value, n_columns: int) -> tuple[Value, int]:
        width = n_columns * self._architecture.feature_width
        return self._graph.Reshape(columns, [0, 0, width]), width

    def _sparse(self, used: Value, values: Value) -> Value:
        graph = self._graph
        found = graph.MatMul(values, graph.Gather(self._weights("sparse"), used, axis=1))
        return graph.Mul(found, np.float32(self._architecture.sparse_scale))

    def _vectors(self, codes: list[Value]) -> list[Value]:
        return [
            self._graph.MatMul(own, self._weights(f"vector{i}.matrix").swapaxes(1, 2) * scale)
            for i, (own, scale) in enumerate(zip(codes, self._network.vector_scales, strict=True))
        ]

    def _layer(self, layer: int, inputs: Value) -> Value:
        matrix, bias = (self._weights(f"layer{layer}.{name}") for name in ("matrix", "bias"))
        return self._graph.Add(self._graph.MatMul(inputs, matrix.swapaxes(1, 2)), bias[:, None])

    def _norm(self, layer: int, inputs: Value) -> Value:
        gain = self._weights(f"layer{layer}.gain")
        normed = self._graph.LayerNormalization(inputs, np.ones_like(gain[0]))
        return self._graph.Mul(normed, gain[:, None])
