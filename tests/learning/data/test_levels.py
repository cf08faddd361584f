import numpy as np
import pytest
from scipy import stats

from dask_strata.learning.data.levels import LEVELS, shares_below

TAILS = [0.01, 0.99]


def beyond(truth, n_rows, seed):
    """The true shares beyond the corrected 1% and 99% quantiles of a standard normal forecast."""
    counts, _ = np.histogram(stats.norm.cdf(truth.rvs(n_rows, random_state=seed)), LEVELS)
    low, high = stats.norm.ppf(np.interp(TAILS, shares_below(counts), LEVELS))
    return truth.cdf(low), truth.sf(high)


@pytest.mark.parametrize(
    ("truth", "n_rows"),
    [
        (stats.norm(), 200),
        (stats.norm(0, 1.3), 700),
        (stats.norm(0, 0.8), 700),
        (stats.skewnorm(2, -1, 1.4), 2000),
    ],
)
def test_the_tails_get_their_share_from_few_rows(truth, n_rows):
    found = np.array([beyond(truth, n_rows, seed) for seed in range(20)])
    assert ((found > 0.005) & (found < 0.02)).mean() >= 0.9


def test_a_crowd_of_targets_just_inside_one_level_is_not_spread_outwards():
    levels, shares = [0, 0.007, 0.012, 0.1, 1], [0, 0.003, 0.022, 0.1, 1]
    half = np.diff(np.interp(LEVELS, levels, shares))[: len(LEVELS) // 2]
    used = np.interp(0.01, shares_below(1300 * np.append(half, half[::-1])), LEVELS)
    assert 0.007 < np.interp(used, levels, shares) < 0.014


@pytest.mark.parametrize("n_rows", [0, 1, 1e6])
def test_even_counts_change_nothing(n_rows):
    np.testing.assert_allclose(shares_below(n_rows * np.diff(LEVELS)), LEVELS, atol=1e-9)


@pytest.mark.parametrize("n_rows", [1, 1e3, 1e8])
@pytest.mark.parametrize("cell", [0, 10, 29, 57])
def test_the_shares_rise_from_0_to_1_when_one_cell_has_every_row(cell, n_rows):
    found = shares_below(n_rows * np.eye(len(LEVELS) - 1)[cell])
    assert (found[0], found[-1]) == (0, 1)
    assert (np.diff(found) >= 0).all()
    assert np.diff(found)[cell] > np.diff(LEVELS)[cell]


@pytest.mark.parametrize("truth", [stats.norm(1, 2), stats.t(3), stats.norm(0, 0.4)])
def test_many_rows_are_taken_at_their_word(truth):
    wanted = truth.cdf(stats.norm.ppf(LEVELS))
    np.testing.assert_allclose(shares_below(1e6 * np.diff(wanted)), wanted, rtol=0.05, atol=2e-3)
