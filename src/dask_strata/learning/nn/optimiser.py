"""AdamW in one fused kernel, for a whole array or for some of its rows.

Rows that a step does not name keep their weights and moments, so a step's cost does not grow with
the array. The step count and learning rate live on the device, where a CUDA graph can read them.
"""

import torch
from torch import Tensor

from dask_strata.learning.runtime.private_torch import fused_adamw

SETTINGS = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-9}


class Trained:
    """Weights with their two moments."""

    def __init__(self, weights: Tensor) -> None:
        self.weights = weights
        self.mean = torch.zeros_like(weights)
        self.square = torch.zeros_like(weights)

    def parts(self) -> dict[str, Tensor]:
        """Return the three arrays by name."""
        return {"weights": self.weights, "mean": self.mean, "square": self.square}


class AdamW:
    """The optimiser's settings and clock, shared by all the arrays that it trains."""

    def __init__(self, weight_decay: float, device: torch.device) -> None:
        self.weight_decay = weight_decay
        self.rate = torch.zeros((), device=device)
        self.step = torch.zeros((), device=device)

    def update(
        self, trained: Trained, gradient: Tensor, rows: Tensor | slice, slight: float = 0.0
    ) -> None:
        """Move the given rows. A row named twice must have the same gradient both times.

        Gradients well below `slight` move them in proportion, and not at the full rate.
        """
        whole = list(trained.parts().values())
        if isinstance(rows, slice):
            self._apply(slight, gradient, *(array[rows] for array in whole))
            return
        taken = [array.index_select(0, rows) for array in whole]
        self._apply(slight, gradient, *taken)
        for array, part in zip(whole, taken, strict=True):
            array.index_copy_(0, rows, part)

    def _apply(
        self, slight: float, gradient: Tensor, weights: Tensor, mean: Tensor, square: Tensor
    ) -> None:
        fused_adamw(
            weights, gradient, mean, square, self.step, lr=self.rate,
            weight_decay=self.weight_decay, **{**SETTINGS, "eps": SETTINGS["eps"] + slight},
        )  # fmt: skip
