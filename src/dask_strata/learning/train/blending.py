"""After training: whether a vote of neighbours helps the validation rows, and how much to trust it.

Each way of measuring nearness is tried at several strengths, beside several temperatures of the
network's scores. The best is kept only if its log loss is clearly below that of the network alone,
at its own best temperature. Otherwise the model keeps no rows.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import entr
from torch import Tensor

from dask_strata.learning.data.batches import as_batch
from dask_strata.learning.data.rows import Buckets, Rows
from dask_strata.learning.model.snapshot import NEIGHBOURS, Arrays, Snapshot
from dask_strata.learning.nn.metrics import Bonus
from dask_strata.learning.nn.neighbours import KEY_WIDTH, Voters
from dask_strata.learning.nn.network import Network, Weights
from dask_strata.learning.runtime.group import Group
from dask_strata.learning.train.state import CLASSES

#: The most training rows that vote by their embeddings, and by their columns.
MOST_EMBEDDED, MOST_PLACED = 50_000, 500_000
MOST_CLASSES = 16_384

_LEAST_JUDGES, _MOST_JUDGES = 200, 2048
_BLOCK = 1024
_POWERS = (2.0, 4.0)
_SHARPNESSES = (0.18, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4)
_STRENGTHS = (0.15, 0.3, 0.5, 0.75, 1.0, 1.5)
#: A column counts towards nearness if shuffling it costs this share of what the best one's does.
_LEAST_IMPORTANCE = 0.1
_LEAST_GAIN = 0.001
_SHARE_OF_TIME = 0.1


class _Blend(NamedTuple):
    """A way to blend, and the log loss that it gives each of this rank's validation rows."""

    loss: float
    losses: Tensor
    sharpness: float
    settings: dict[str, float]
    arrays: Arrays


class Blending:
    """Building one and ``blended`` are collectives. ``rows`` is this rank's share alone."""

    def __init__(
        self, network: Network, rows: Buckets, validation: Buckets, group: Group, *, wanted: bool
    ) -> None:
        self._network, self._rows, self._validation, self._group = network, rows, validation, group
        shape = network.shape
        n_rows, n_judges = map(sum, group.pool(sum(rows.sizes), sum(validation.sizes)))
        wanted &= n_judges >= _LEAST_JUDGES and shape.n_classes <= MOST_CLASSES
        wanted &= not shape.bin_means
        self._by_embedding = wanted and n_rows <= MOST_EMBEDDED
        self._by_columns = wanted and n_rows <= MOST_PLACED and shape.knot_values is not None

    def seconds(self, step_seconds: float, epoch_steps: int, all_seconds: float) -> float:
        """Return the time to leave for it. That is none if it is not to run."""
        steps = self._by_embedding * (30 + epoch_steps / 2) + self._by_columns * 30
        seconds = steps and 0.1 + steps * step_seconds
        return seconds if seconds <= _SHARE_OF_TIME * all_seconds else 0.0

    def blended(self, piece: Snapshot, weights: Weights) -> tuple[Snapshot, dict[str, float]]:
        """Return this rank's piece of the model with these weights, with the vote if it helps.

        The vote's figure for the last record of the history comes with it.
        """
        group, judges = self._group, self._judges()
        classes = torch.cat(group.gather_uneven(weights[CLASSES]))
        embeddings = self._embed(weights, judges)
        trial = _Trial(judges, embeddings, classes, group)
        alone = best = trial.best({}, {}, None)
        for arrays in self._kinds_of_voters(weights, judges, trial):
            voters = Voters(arrays, group.device)
            nearest = voters.nearest(judges.ranks, embeddings)
            for power in _POWERS:
                found = trial.best({"power": power}, arrays, voters.vote(*nearest, power))
                best = min(best, found, key=lambda blend: blend.loss)
        if alone.loss - best.loss <= max(_LEAST_GAIN, trial.error(alone.losses - best.losses)):
            return piece, {}
        kept = {f"{NEIGHBOURS}.{name}": array for name, array in best.arrays.items()}
        model = Snapshot(
            {**piece.meta, NEIGHBOURS: best.settings},
            {**piece.body, **kept} if group.rank == 0 else piece.body,
            [
                replace(part, arrays={CLASSES: part.arrays[CLASSES] * np.float32(best.sharpness)})
                for part in piece.ranges
            ],
        )
        return model, {"vote_skill": trial.skill(best.loss)}

    def _judges(self) -> Rows:
        """Return a random sample of this rank's validation rows of known classes."""
        most = _MOST_JUDGES // self._group.size
        parts: list[Rows] = []
        for bucket in range(len(self._validation.sizes)):
            if (wanted := most - sum(map(len, parts))) > 0:
                rows = self._validation.read(bucket)
                assert rows.labels is not None
                known = np.random.default_rng(0).permutation(np.flatnonzero(rows.labels >= 0))
                parts.append(rows.take(known[:wanted]))
        return Rows.concat(parts or [Rows.none(self._network.shape)])

    def _embed(self, weights: Weights, rows: Rows) -> Tensor:
        device, parts = self._group.device, []
        for start in range(0, len(rows), _BLOCK):
            block = rows.take(np.arange(start, min(start + _BLOCK, len(rows))))
            parts.append(self._network.embed(weights, as_batch(block, device)))
        return torch.cat([torch.empty(0, self._network.width, device=device), *parts])

    def _kinds_of_voters(self, weights: Weights, judges: Rows, trial: "_Trial") -> Iterator[Arrays]:
        shape = self._network.shape
        columns = self._important(weights, judges, trial) if self._by_columns else []
        parts: list[list[NDArray[Any]]] = []
        for bucket in range(len(self._rows.sizes) + 1):
            # A block of no rows comes first, so that a rank with none sends the right types.
            rows = self._rows.read(bucket - 1) if bucket else Rows.none(shape)
            keys = self._embed(weights, rows if self._by_embedding else Rows.none(shape))
            keys_held = keys[:, :KEY_WIDTH].half().cpu().numpy()
            parts.append([*_labels_and_weights(rows), rows.ranks[:, columns], keys_held])
        labels, amounts, ranks, embeddings = (
            self._pooled(np.concatenate(own)) for own in zip(*parts, strict=True)
        )
        common = {"labels": labels, "weights": amounts}
        if self._by_embedding:
            yield {**common, "embeddings": embeddings}
        if columns and shape.knot_values is not None:
            values = shape.knot_values[columns]
            common |= {"ranks": ranks, "columns": np.array(columns)}
            # In their own units, as coordinates are, and then each in units of its spread.
            for own in values, values / values.std(1, keepdims=True).clip(1e-300):
                yield {**common, "values": own / (np.abs(own).max() or 1)}

    def _important(self, weights: Weights, judges: Rows, trial: "_Trial") -> list[int]:
        costs = []
        for column in range(judges.ranks.shape[1]):
            ranks = judges.ranks.copy()
            ranks[:, column] = np.roll(ranks[:, column], 1)
            costs.append(trial.cost_of(self._embed(weights, replace(judges, ranks=ranks))))
        return [i for i, cost in enumerate(costs) if cost > _LEAST_IMPORTANCE * max(*costs, 0)]

    def _pooled(self, own: NDArray[Any]) -> NDArray[Any]:
        """Return the rows of all ranks. They travel as bytes, which every backend takes."""
        flat = torch.from_numpy(own.ravel().view(np.uint8)).to(self._group.device)
        found = torch.cat(self._group.gather_uneven(flat)).cpu().numpy().view(own.dtype)
        return found.reshape(-1, *own.shape[1:]) if found.size else own


class _Trial:
    """Scores blends on all ranks' validation rows. Every method is a collective."""

    def __init__(self, rows: Rows, embeddings: Tensor, classes: Tensor, group: Group) -> None:
        self._embeddings, self._classes, self._group = embeddings, classes, group
        labels, weights = (torch.tensor(x, device=group.device) for x in _labels_and_weights(rows))
        self._labels = labels.long()
        self._shares = weights.double() / (sum(group.pool(float(weights.sum()))[0]) or 1)
        self._sharpnesses = torch.tensor(_SHARPNESSES, device=group.device)
        log_sums = [
            torch.stack([(scores * sharpness).logsumexp(1) for sharpness in _SHARPNESSES])
            for scores in (block @ classes.T for block in embeddings.split(64))
        ]
        #: Sharpnesses x rows.
        self._log_sums = torch.cat(log_sums, 1)
        self._targets = (embeddings * classes[self._labels]).sum(1)

    def best(self, settings: dict[str, float], arrays: Arrays, bonus: Bonus | None) -> _Blend:
        """Return the best blend with this bonus."""
        strengths = _STRENGTHS if bonus else (0.0,)
        losses = (self._log_sums - self._sharpnesses[:, None] * self._targets)[None]
        if bonus:
            scores = (self._classes[bonus.classes] * self._embeddings[:, None]).sum(2)
            chances = (self._sharpnesses[:, None, None] * scores - self._log_sums[..., None]).exp()
            right = (bonus.amounts * (bonus.classes == self._labels[:, None])).sum(1)
            growths = [(chances * (s * bonus.amounts).expm1()).sum(2) for s in strengths]
            changes = [more.log1p() - s * right for more, s in zip(growths, strengths, strict=True)]
            losses = losses + torch.stack(changes)
        means = self._mean(losses)
        i, j = divmod(int(means.argmin()), len(_SHARPNESSES))
        settings = {**settings, "strength": strengths[i]}
        return _Blend(float(means[i, j]), losses[i, j], _SHARPNESSES[j], settings, arrays)

    def cost_of(self, embeddings: Tensor) -> float:
        """Return how much accuracy is lost with these embeddings in place of the true ones."""
        true, other = (
            torch.cat([(block @ self._classes.T).argmax(1) for block in own.split(64)])
            for own in (self._embeddings, embeddings)
        )
        return float(self._mean((true == self._labels).float() - (other == self._labels).float()))

    def skill(self, loss: float) -> float:
        """Return the share of a guess's log loss that is saved."""
        own = self._shares.new_zeros(len(self._classes)).index_add_(0, self._labels, self._shares)
        guessed = float(entr(self._group.gather(own).sum(0).cpu().numpy()).sum())
        return 1 - loss / guessed if guessed > 0 else 0.0

    def error(self, values: Tensor) -> float:
        """Return the standard error of their mean."""
        return math.sqrt(self._mean((values - self._mean(values)).square() * self._shares))

    def _mean(self, values: Tensor) -> Tensor:
        return self._group.gather((values.double() * self._shares).sum(-1)[None]).sum((0, 1))


def _labels_and_weights(rows: Rows) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    return (
        np.zeros(len(rows), np.int32) if rows.labels is None else rows.labels,
        np.ones(len(rows), np.float32) if rows.weights is None else rows.weights,
    )
