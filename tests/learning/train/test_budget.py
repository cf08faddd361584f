import math

import numpy as np
import pytest

from dask_strata.learning.train.budget import Budget, Schedule


def simulate(cost, limit, last_step=10**9):
    """Run a loop on a fake clock. Return its rates, its end, and epoch estimates by step."""
    budget, schedule, now, paces, estimates = Budget(), Schedule(last_step), 0.0, [], {}
    while n := min(budget.window(limit - now), last_step - len(paces)):
        step = len(paces)
        paces += schedule.paces(step, n, (limit - now) / budget.step_seconds if step else math.inf)
        seconds = sum(map(cost, range(step, step + n)))
        now += seconds
        budget.record(n, seconds)
        estimates[len(paces)] = budget.estimate(1000)
    return np.array(paces), now, estimates


def test_a_slow_first_step_is_left_out_of_the_estimate():
    noise = np.random.default_rng(0)
    paces, end, estimates = simulate(lambda step: noise.normal(0.01, 0.002) if step else 5, 60)
    assert estimates[1] is None
    assert estimates[max(step for step in estimates if step <= 20)] == pytest.approx(10, rel=0.15)
    assert len(paces) == pytest.approx(5500, rel=0.01)
    assert 59.9 < end < 60.05


def test_a_few_slow_steps_end_on_time_and_learn():
    paces, end, _ = simulate(lambda step: 0.5, 3)
    assert (len(paces), end) == (6, 3)
    assert paces.max() > 0.7


def test_one_step_is_taken_past_the_deadline():
    paces, _, _ = simulate(lambda step: 0.5, -1)
    assert len(paces) == 1
    assert paces[0] > 0


@pytest.mark.parametrize("change", [0.2, 1, 5])
def test_the_rate_reaches_zero_at_the_deadline_when_the_speed_changes(change):
    paces, end, _ = simulate(lambda step: 0.01 * (change if step > 400 else 1), 20)
    assert end == pytest.approx(20, abs=0.06)
    assert paces.max() > 0.95
    assert 0 < paces[-1] < 0.01
    assert (np.diff(paces[paces.argmax() :]) <= 0).all()


def test_without_a_deadline_the_clock_changes_no_rate():
    fast, slow = (simulate(lambda step, s=s: s, math.inf, 500)[0] for s in (0.001, 0.07))
    assert fast.tolist() == slow.tolist()
    assert fast[-1] == pytest.approx(1 / 500)


def test_cooling_down_brings_the_end_forward_without_a_jump():
    schedule = Schedule(1000)
    before = schedule.paces(0, 200, math.inf)
    schedule.cool_down(200)
    after = schedule.paces(200, schedule.last_step - 200, math.inf)
    assert schedule.last_step == 400
    assert after[0] == pytest.approx(before[-1], abs=0.01)
    assert after[-1] < 0.02


@pytest.mark.parametrize("step", [200, 2000])
def test_weights_shrink_as_far_however_long_the_fit_was(step):
    schedule = Schedule(100 * step)
    assert schedule.shrinkage(1) == 0
    schedule.cool_down(step, shrinking=True)
    paces = schedule.paces(step, schedule.last_step - step, math.inf)
    assert len(paces) == step
    assert sum(map(schedule.shrinkage, paces)) == pytest.approx(12 * np.mean(paces))
    assert paces[-1] < 0.02
