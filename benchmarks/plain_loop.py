"""Our network trained by an ordinary PyTorch loop, with all its rows already on the device."""

import time

import numpy as np
import torch
from torch.nn import functional

from dask_strata.learning.data.batches import Minibatch, as_batch
from dask_strata.learning.data.rows import TOP_RANK, Rows
from dask_strata.learning.nn.network import Network


def table(n_rows, n_features, n_classes):
    """Uniform features, and labels that are stripes of the first, so that every class occurs."""
    rng = np.random.default_rng(0)
    features = rng.random((n_rows, n_features), np.float32)
    order = rng.permutation(n_rows)
    features[:, 0] = order / n_rows
    return features, (order * n_classes // n_rows).astype(np.int32)


def encoded(features, labels):
    ranks = (features * TOP_RANK).astype(np.uint16)
    return Rows(ranks, np.zeros((len(ranks), 0), np.int32), None, labels)


def plain_rows_per_second(shape, architecture, rows, batch_size, seconds, device="cpu"):
    """Cross-entropy over all classes and fused AdamW; in bfloat16 on a GPU."""
    device = torch.device(device)
    network = Network(shape, architecture, device)
    weights = network.initial_weights(torch.Generator())
    weights["classes"] = 0.01 * torch.randn(shape.n_classes, architecture.embedding, device=device)
    optimiser = torch.optim.AdamW([w.requires_grad_() for w in weights.values()], 0.01, fused=True)
    cells = as_batch(rows, device).cells

    def run(n_steps):
        started = time.perf_counter()
        for chosen in torch.randint(len(cells), (n_steps, batch_size), device=device):
            batch = Minibatch(cells[chosen], None)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                scores = network.embed(weights, batch) @ weights["classes"].T
                loss = functional.cross_entropy(scores, batch.labels.long())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        loss.item()
        return (time.perf_counter() - started) / n_steps

    run(2)
    return batch_size / run(max(3, int(seconds / run(3))))


def network_of(model):
    """The shape and architecture that a fit chose."""
    network = Network.unpack(model._model.snapshot.meta, torch.device("cpu"))
    return network.shape, network.architecture
