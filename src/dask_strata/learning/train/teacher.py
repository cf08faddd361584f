"""Distillation from the network that a warm start began as (Li and Hoiem, 2016).

A label says only which side of a border its row is on, so a sample of the old rows would redraw the
borders that all of them had settled. The earlier network's softened probabilities say how far each
row is from every border. They cover the old classes alone, and count only for the rows that it gets
right, so that new classes and real changes are learnt from the labels.
"""

import torch
from torch import Tensor

from dask_strata.learning.data.batches import Minibatch
from dask_strata.learning.model.warm import WarmStart
from dask_strata.learning.nn.network import Network

#: What the scores are divided by, and the weight of the lesson beside that of the labels.
_TEMPERATURE, _WEIGHT = 5.0, 5.0


class Teacher:
    """One member of an earlier model, all of whose classes this rank must have. It never learns."""

    def __init__(self, network: Network, start: WarmStart, member: int) -> None:
        self._network, device = network, network.device
        body = start.body(member, network.sizes)
        self._body = {name: torch.tensor(array, device=device) for name, array in body.items()}
        old, weights = start.classes(member, 0, len(start.origins))
        self._old = torch.tensor(old, device=device)
        self._classes = torch.tensor(weights, device=device)

    def pull(self, embeddings: Tensor, batch: Minibatch) -> Tensor:
        """Return the lesson's gradient for each row's embedding, as if its weight were 1."""
        own, taught = (
            (each @ self._classes.T / _TEMPERATURE).softmax(1)
            for each in (embeddings, self._network.embed(self._body, batch))
        )
        trusted = self._old[taught.argmax(1)] == batch.labels
        return (own - taught) @ self._classes * (_WEIGHT * trusted[:, None])
