"""Shampoo (Gupta, Koren and Singer, 2018) for the matrices of the layers.

A matrix's momentum is whitened on both sides by the running covariances of its gradient, and scaled
to a fixed length. That reaches in a few hundred steps what AdamW reaches in thousands, which counts
most where every step also pays for collectives. ``update`` never waits for the device.
"""

import math
import threading

import torch
from torch import Tensor

_MOMENTUM = 0.9
_MEMORY = 0.9
_DAMPING = 1e-6
_WIDEST = 512
_OBSERVED_STEPS = 16

# PyTorch loads its GPU solvers on first use, and fails if two threads do so at once.
_solving = threading.Lock()


def next_refresh(step: int, device: torch.device) -> int:
    """Return the first step past this one after which to refresh: at doubling gaps, then even."""
    gap = 64 if device.type == "cpu" else 512
    return min(1 << step.bit_length(), (step // gap + 1) * gap)


def is_observed(step: int, device: torch.device) -> bool:
    """Say whether the step after this one is near enough to a refresh to count in it."""
    return next_refresh(step, device) - step <= _OBSERVED_STEPS


class Shampoo:
    """The optimiser of one matrix, which it changes in place. `decay` is relative to `rate`."""

    def __init__(self, weights: Tensor, rate: float, decay: float = 0.0) -> None:
        self._weights, self._decay = weights, rate * decay
        self._length = rate * math.sqrt(min(weights.shape))
        self._mean = torch.zeros_like(weights)
        # Whitening a very wide side would cost more than the rest of the step.
        sides = {side: n for side, n in enumerate(weights.shape) if n <= _WIDEST}
        self._covariances = {side: weights.new_zeros(n, n) for side, n in sides.items()}
        self._whiteners = {side: torch.eye(n, device=weights.device) for side, n in sides.items()}

    def parts(self) -> dict[str, Tensor]:
        """Return the optimiser's state by name."""
        covariances = {f"covariance{side}": array for side, array in self._covariances.items()}
        whiteners = {f"whitener{side}": array for side, array in self._whiteners.items()}
        return {"mean": self._mean, **covariances, **whiteners}

    def update(self, gradient: Tensor, pace: Tensor, *, observe: bool) -> None:
        """Take a step at ``pace`` times the peak rate. ``observe`` feeds the covariances."""
        direction = gradient.lerp(self._mean.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
        for side, whitener in self._whiteners.items():
            if observe:
                rows = gradient.T if side else gradient
                self._covariances[side].addmm_(rows, rows.T, beta=_MEMORY)
            direction = direction @ whitener if side else whitener @ direction
        length = torch.linalg.vector_norm(direction).clamp(min=1e-20)
        if self._decay:
            self._weights.mul_(1 - self._decay * pace)
        self._weights.addcmul_(direction, pace / length, value=-self._length)

    def refresh(self) -> None:
        """Work out the whitening from the covariances. This waits for the device."""
        for side, covariance in self._covariances.items():
            # A covariance that is not finite comes with such a loss, which is the better report.
            scaled = (covariance / covariance.trace()).nan_to_num(0, 0, 0)
            scaled.diagonal().add_(_DAMPING)
            # In float32 the solver can fail to converge on nearly singular covariances.
            with _solving:
                values, vectors = torch.linalg.eigh(scaled.double())
            roots = values.clamp(min=_DAMPING) ** (-0.5 / len(self._covariances))
            self._whiteners[side].copy_((vectors * roots).float() @ vectors.T.float())
