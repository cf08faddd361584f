"""A row's place on a `Plane`, as inputs to the first layer.

Waves say roughly where the row is. Grids of several sizes say what is special there: each corner
of a cell has a learnt vector, and a row gets the blend of its cell's four (Müller and others,
2022). Corners share vectors by a hash, so the table does not grow with the area.
"""

import math

import numpy as np
import torch
from torch import Tensor

from dask_strata.learning.data.plane import Plane
from dask_strata.learning.data.rows import MISSING_RANK, TOP_RANK

#: The side of each grid's cells, and the length of a corner's vector.
SIDES, WIDTH = (1.0, 2.5, 6.25, 16.0), 4
#: What the vectors are multiplied by, which makes them learn faster than the curves.
GAIN = 3.0

_WAVES, _SHORTEST_WAVE = 12, 10.0
_PRIME = 2_654_435_761


class Grid:
    """The fixed part of the map. Its weights, ``corners``, are of `size`.

    Attributes
    ----------
    columns, places
        The two numeric columns, and each one's place for every rank.
    frequencies
        The waves' angles for each unit of a place.
    densities, strides, corners, firsts
        A place times a density is a cell, whose coordinates times the strides are its number. That
        plus each of the corners, modulo the slots, is a row of its grid, which begins at `firsts`.
    """

    def __init__(self, plane: Plane, device: torch.device) -> None:
        self.slots, self.size = plane.slots, (len(SIDES) * plane.slots, WIDTH)
        self.n_inputs = 4 * _WAVES + len(SIDES) * WIDTH
        ranks, steps = np.arange(MISSING_RANK + 1), np.linspace(0, TOP_RANK, len(plane.places[0]))
        places = np.column_stack([np.interp(ranks, steps, own) for own in plane.places])
        lengths = np.geomspace(_SHORTEST_WAVE, max(plane.extent, _SHORTEST_WAVE), _WAVES)
        self.columns = torch.tensor(plane.columns, device=device)
        self.places = torch.tensor(places, dtype=torch.float32, device=device)
        self.frequencies = torch.tensor(2 * math.pi / lengths, dtype=torch.float32, device=device)
        self.densities = 1 / torch.tensor(SIDES, device=device)[:, None]
        self.strides = torch.tensor([1, _PRIME], device=device)
        self.corners = torch.tensor([0, 1, _PRIME, _PRIME + 1], device=device)
        self.firsts = torch.arange(len(SIDES), device=device)[:, None] * plane.slots

    def inputs(self, table: Tensor, ranks: Tensor) -> list[Tensor]:
        """Return the sines, the cosines and the blended vectors, given all numeric columns."""
        places = self.places.gather(0, ranks.index_select(1, self.columns).long())
        angles = (places[:, :, None] * self.frequencies).flatten(1)
        scaled = places[:, None] * self.densities
        cells = scaled.floor()
        numbers = (cells.long() * self.strides).sum(2, keepdim=True)
        rows = (numbers + self.corners) % self.slots + self.firsts
        x, y = (scaled - cells).unbind(2)
        shares = torch.stack([(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y])
        # With the corners first, the sum runs over long stretches of memory.
        found = table.index_select(0, rows.permute(2, 0, 1).flatten()).view(*shares.shape, WIDTH)
        blended = (found * (GAIN * shares)[..., None]).sum(0)
        return [angles.sin(), angles.cos(), blended.flatten(1)]
