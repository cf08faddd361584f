"""Exact metrics of a model in training, on the validation rows of all worker ranks.

Every validation of an attempt scores the same rows: all of them, or as large a random sample as
takes a small share of the time.
"""

import math
from itertools import islice

import numpy as np
import torch

from dask_strata.learning.data.batches import EpochLayout, epoch_batches
from dask_strata.learning.data.rows import UNKNOWN_CLASS, Buckets, Rows
from dask_strata.learning.nn.metrics import MetricCounts, Scores
from dask_strata.learning.nn.network import Network
from dask_strata.learning.nn.ordered import Borders, OrderedCounts
from dask_strata.learning.runtime.group import Group
from dask_strata.learning.runtime.threads import ThreadCount
from dask_strata.learning.train.budget import Budget
from dask_strata.learning.train.recipe import Recipe
from dask_strata.learning.train.state import CLASSES, ModelState
from dask_strata.learning.train.step import gather_rows
from dask_strata.learning.train.timekeeper import Timekeeper

_SHARE_OF_STEPS = 0.1
_SHARE_OF_TIME = 0.04
_OVERRUN_SECONDS = 0.1


class Validation:
    """Building one and ``count`` are collectives.

    Attributes
    ----------
    interval
        The steps between validations. It follows from sizes alone, so that a run repeats.
    """

    def __init__(
        self, network: Network, recipe: Recipe, rows: Buckets, epoch: EpochLayout, group: Group
    ) -> None:
        self._network, self._rows, self._group = network, rows, group
        (sizes,) = group.pool(sum(rows.sizes))
        self._layout = EpochLayout.of(sizes, max(recipe.batch_size, 256))
        self._n_batches = self._layout.steps if sum(sizes) else 0
        self._batch_cost = _cost_in_steps(network, recipe, self._layout.slots * group.size)
        least = math.ceil(self._n_batches * self._batch_cost / _SHARE_OF_STEPS)
        usual = min(epoch.steps, 512 if group.device.type == "cpu" else 2048)
        self.interval: int = usual * max(1, round(least / usual))

    def seconds(self, budget: Budget, clock: Timekeeper) -> float:
        """Return how long a validation is expected to take."""
        guess = self._affordable(budget, clock) * self._batch_cost * budget.step_seconds
        return clock.latest.get("validation", guess)

    def count(
        self, state: ModelState, budget: Budget, clock: Timekeeper, threads: ThreadCount
    ) -> MetricCounts | OrderedCounts | None:
        """Validate the latest model, unless there are no rows or there is no time."""
        n_batches = self._affordable(budget, clock)
        if not n_batches or self.seconds(budget, clock) > clock.left + _OVERRUN_SECONDS:
            return None
        self._n_batches = n_batches
        network, group, device = self._network, self._group, self._group.device
        n_classes, weights = network.shape.n_classes, state.latest
        counts: MetricCounts | OrderedCounts
        if network.shape.bin_means:
            counts = OrderedCounts(Borders(network.shape, device), weights[CLASSES], group)
        else:
            counts = MetricCounts(n_classes, np.array([UNKNOWN_CLASS]), device)
        nothing = Rows.none(network.shape)
        batches = epoch_batches(self._rows, nothing, self._layout, [group.rank], device)
        for batch in threads.adjusting(islice(batches, n_batches)):
            embeddings, labels, amounts = gather_rows(network.embed(weights, batch), batch, group)
            real = amounts > 0
            labels = torch.where(labels < 0, n_classes, labels)[real]
            if isinstance(counts, OrderedCounts):
                counts.add(embeddings[real], labels, amounts[real])
                continue
            scores = Scores.none(len(labels), min(5, n_classes), device)
            scores = scores.including(embeddings[real], labels, weights[CLASSES], state.start)
            counts.add(
                _over_shards(scores, group) if len(labels) else scores, labels, amounts[real]
            )
        has_weight = not math.isnan(counts.squared_miss())
        clock.lap("validation")
        return counts if has_weight else None

    def _affordable(self, budget: Budget, clock: Timekeeper) -> int:
        if "validation" in clock.latest or not self._n_batches:
            return self._n_batches
        allowed = max(_OVERRUN_SECONDS, _SHARE_OF_TIME * (clock.elapsed + clock.left))
        return int(min(self._n_batches, allowed / (self._batch_cost * budget.step_seconds)))


def _cost_in_steps(network: Network, recipe: Recipe, n_rows: int) -> float:
    """Return about how many training steps it takes to score so many rows against all classes."""
    n_classes, embedding = network.shape.n_classes, recipe.architecture.embedding
    body = sum(math.prod(size) for name, size in network.sizes.items() if name.endswith("matrix"))
    scored = min(n_classes, recipe.sample_rate * n_classes + recipe.batch_size / 2)
    ratio = (body + 3 * n_classes * embedding) / (3 * body + 4 * scored * embedding)
    # On a GPU, training is replayed in bfloat16 and validation is launched in float32.
    slower = 1 if network.device.type == "cpu" else 10
    return slower * ratio * n_rows / recipe.batch_size


def _over_shards(scores: Scores, group: Group) -> Scores:
    k = scores.best.shape[1]
    shards = group.gather(torch.column_stack([part.double() for part in scores]))
    return Scores.merge(
        [
            Scores(s[:, 0].float(), s[:, 1].float(), s[:, 2:-k].float(), s[:, -k:].long())
            for s in shards
        ]
    )
