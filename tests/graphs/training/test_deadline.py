import math
import re
from types import SimpleNamespace

import dask
import dask.dataframe as dd
import faults
import numpy as np
import pytest
from faults import blobs
from hypothesis import given
from hypothesis import strategies as st

from dask_strata import ShardedClassifier, StrataError
from dask_strata.graphs.training import deadline, gang, passes, supervisor, worker_rank
from dask_strata.graphs.training.deadline import Clock, Pace, spread_order
from dask_strata.learning.data import survey
from dask_strata.learning.train import timekeeper
from dask_strata.learning.train.step import Step
from dask_strata.pipelines.estimators import sharded

TRAIN = blobs(200)


@given(st.integers(1, 3000), st.integers(0, 2**32), st.floats(0, 1))
def test_any_beginning_of_the_order_leaves_no_long_gap(count, seed, share):
    order = spread_order(count, seed)
    assert sorted(order) == list(range(count))
    taken = np.sort(order[: max(1, int(share * count))])
    gaps = np.diff([*taken, taken[0] + count])
    assert gaps.max() <= 2 * count / len(taken) + 3


def test_waves_grow_to_what_fits():
    pace = Pace(slots=4)
    assert pace.wave(1000, math.inf) == 1000
    assert pace.wave(1000, 10) == 4
    pace.record(4, 0.5, trusted=False)
    assert pace.wave(1000, 10) == 4
    pace.record(4, 0.5)
    assert [pace.wave(1000, seconds) for seconds in (-1, 0.4, 1.1, 100)] == [0, 0, 8, 32]
    assert pace.wave(5, 100) == 5


@pytest.mark.parametrize("limit", [0.5, 20, 600])
def test_late_work_is_given_up_within_the_overrun_allowed(limit):
    clock = Clock(limit)
    assert 0 < clock.cutoff - clock.deadline < max(1, 0.05 * limit)


@pytest.fixture
def clock(monkeypatch):
    """The clock of a fit in this process, which only `sleep` moves, however busy the machine is."""
    now = [0.0]

    def sleep(seconds):
        now[0] += seconds

    fake = SimpleNamespace(monotonic=lambda: now[0], sleep=sleep)
    for module in (supervisor, gang, deadline, passes, worker_rank, survey, timekeeper, faults):
        monkeypatch.setattr(module, "time", fake)
    monkeypatch.setattr(sharded, "Clock", lambda limit: Clock(limit, now[0]))
    with dask.config.set(num_workers=1):
        yield fake


def slow_steps(monkeypatch, clock, seconds):
    call = Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *args: clock.sleep(seconds) or call(*args))


def slow(frame, npartitions, seconds):
    parts = dd.from_pandas(frame, npartitions=npartitions)
    return parts.map_partitions(faults.slowly, seconds, meta=frame[:0])


def test_slow_reading_and_slow_steps_still_give_a_model_in_time(clock, monkeypatch):
    slow_steps(monkeypatch, clock, 0.5)
    model = ShardedClassifier(time_limit=5).fit(slow(TRAIN, 1, 2.0), "label")
    assert model.history_["seconds"]["total"] == clock.monotonic() <= 5
    assert model.history_["seconds"]["sketch"] == 2
    assert (model.stop_reason_, model.history_["steps"]) == ("time_limit", 5)
    assert set(model.predict(TRAIN)) <= set(TRAIN.label)


@pytest.mark.parametrize("memory", ["1MB", "1kB"])
def test_data_that_takes_too_long_to_read_is_sampled_from_end_to_end(clock, memory):
    data = slow(blobs(6000, 3), 200, 0.1)
    with (
        dask.config.set({"strata.spool_memory": memory}),
        pytest.warns(UserWarning, match=r"time_limit=4.*a sample of \d"),
    ):
        model = ShardedClassifier(time_limit=4, max_epochs=8).fit(data, "label", validation=0)
    assert clock.monotonic() < 3
    assert 0 < model.history_["share_read"] < 0.25
    assert model.history_["rows"]["training"] == pytest.approx(6000 * model.history_["share_read"])
    assert model.score(blobs(300, 3, seed=1), "label") > 0.9


def test_workers_train_on_the_partitions_that_there_was_time_for(client, monkeypatch):
    waves = iter([2, 6, 0, 2, 4, 0])
    monkeypatch.setattr(Pace, "wave", lambda *_: next(waves))
    model = ShardedClassifier(time_limit=600, max_epochs=1)
    with pytest.warns(UserWarning, match="a sample of 30.0%"):
        model.fit(dd.from_pandas(TRAIN, npartitions=20), "label")
    assert (model.history_["rows"]["read"], model.history_["rows"]["training"]) == (80, 60)


def test_a_limit_too_short_for_one_step_names_one_that_does(clock, monkeypatch):
    slow_steps(monkeypatch, clock, 3)
    with pytest.raises(StrataError, match="too short for one training step") as caught:
        ShardedClassifier(time_limit=1).fit(TRAIN, "label")
    assert isinstance(caught.value, TimeoutError)
    enough = int(re.search(r"time_limit=(\d+) or more", str(caught.value))[1])
    assert ShardedClassifier(time_limit=enough).fit(TRAIN, "label").history_["steps"]


def test_a_read_that_outlasts_the_limit_is_not_waited_for(tmp_path):
    flag = tmp_path / "go on"
    data = dd.from_pandas(TRAIN, 1).map_partitions(
        lambda frame: faults.eventually(flag.exists) or frame, meta=TRAIN[:0]
    )
    with pytest.raises(StrataError, match="still being read"):
        ShardedClassifier(time_limit=0.1).fit(data, "label")
    flag.touch()
