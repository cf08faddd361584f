"""Which level of a predicted distribution leaves a wanted share of the targets below it.

A target's *level* is the chance that its row's distribution gives to lower values. If the
distributions are right, levels are uniform. Validation counts them in cells that narrow towards
both ends. Those hold too few rows to be taken as they are, so the logarithms of the cells'
densities get a Gaussian prior about zero. Few rows then change little, and each cell learns from
its neighbours and from the other tail.

The prior is rough, since a network gives nearly every row the same small chance of the far bins,
and so many targets lie just inside one level.
"""

import numpy as np
from scipy.special import expit, log_softmax, logit, softmax

from dask_strata.columns.ragged import Floats

#: The borders of the cells.
LEVELS = np.concatenate([[0], expit(np.linspace(-7, 7, 57)), [1]])

#: Standard deviations of the prior: of what both sides share, broadly and in the tails' details.
_BROAD, _FINE = 0.4, 0.5
#: Of what one tail has alone, with its chance. That is much where the noise has a sharp edge.
_ALONE = {0.25: 0.75, 1.5: 0.25}
#: In logits of the level: how far broad and fine changes reach, and where a tail is wholly a tail.
_BROAD_REACH, _FINE_REACH, _TAIL = 4, 0.7, 4
_MOST_STEPS, _LEAST_STEP = 100, 1e-3


def shares_below(counts: Floats) -> Floats:
    """The share of new targets to expect below each of `LEVELS`, given the rows in each cell."""
    shares, evidence = zip(*(_likeliest(counts, _prior(alone)) for alone in _ALONE), strict=True)
    below = np.append(0, softmax(np.log([*_ALONE.values()]) + evidence) @ shares).cumsum()
    return np.asarray(below / below[-1])


def _prior(alone: float) -> Floats:
    def nearness(places: Floats, reach: float) -> Floats:
        return np.asarray(np.exp(-np.abs(places[:, None] - places) / reach))

    middles = logit((LEVELS[:-1] + LEVELS[1:]) / 2)
    outness = np.minimum(np.abs(middles) / _TAIL, 1)
    tails = np.outer(outness, outness)
    return np.asarray(
        _BROAD**2 * nearness(np.abs(middles), _BROAD_REACH)
        + _FINE**2 * nearness(np.abs(middles), _FINE_REACH) * tails**2
        + alone**2 * nearness(middles, _BROAD_REACH) * tails
    )


def _likeliest(counts: Floats, prior: Floats) -> tuple[Floats, float]:
    """The cells' shares by Newton's method, and Laplace's estimate of the prior's log evidence."""
    n_rows, even, changes = counts.sum(), np.log(np.diff(LEVELS)), np.zeros(len(counts))
    for _ in range(_MOST_STEPS):
        shares = softmax(even + changes)
        slope = counts - n_rows * shares
        bend = np.eye(len(counts)) + n_rows * prior @ (np.diag(shares) - np.outer(shares, shares))
        step = np.linalg.solve(bend, prior @ slope - changes)
        if np.abs(step).max() < _LEAST_STEP:
            break
        changes += step / max(1, np.abs(step).max())
    cost = changes @ np.linalg.solve(prior, changes) + np.linalg.slogdet(bend)[1]
    return shares, float(counts @ log_softmax(even + changes) - cost / 2)
