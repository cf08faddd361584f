"""Each failure in each phase, on real worker processes."""

import math
import os
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.dataframe as dd
import faults
import numpy as np
import pytest
from distributed import Client, LocalCluster
from faults import blobs, eventually, injected

from dask_strata import ShardedClassifier, StrataError
from dask_strata.graphs import events
from dask_strata.graphs.training import supervisor
from dask_strata.graphs.training.deadline import Clock

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="spools are found through /proc")

TRAIN, TEST = blobs(600), blobs(300, seed=1)
ENDLESS = {"time_limit": None, "max_epochs": 10**6}


@pytest.fixture(autouse=True)
def _checkpoint_at_every_chance_and_spool():
    with dask.config.set({"strata.checkpoint_seconds": 0, "strata.spool_memory": "2kB"}):
        yield


@pytest.fixture(autouse=True)
def network(request):
    """So few rows would train as an ensemble, but a batch size makes the ranks share steps."""
    shared = getattr(request, "param", "shared") == "shared"
    with dask.config.set({"strata.batch_size": 32} if shared else {}):
        yield


@pytest.fixture(scope="module")
def mortal_cluster():
    """Its nannies replace the workers that die."""
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as running:
        yield running


@pytest.fixture
def mortal(mortal_cluster):
    with Client(mortal_cluster) as client:
        client.wait_for_workers(2)
        yield client


def partitioned():
    return dd.from_pandas(TRAIN, npartitions=4)


def fit(data=None, **settings):
    model = ShardedClassifier(**{"time_limit": None, "max_epochs": 2, **settings})
    return model.fit(partitioned() if data is None else data, "label", validation=0)


def assert_learnt_from_every_row(model):
    assert model.history_["rows"]["training"] == len(TRAIN)
    assert model.score(TEST, "label") > 0.95


def assert_clean_and_usable(client):
    eventually(lambda: set(client.run(faults.leftovers).values()) == {(0, 0)})
    assert_learnt_from_every_row(fit())


@pytest.mark.slow
class TestAKilledWorker:
    def test_during_the_sketch(self, mortal, tmp_path):
        data = partitioned().map_partitions(faults.die_once, tmp_path / "died", meta=TRAIN[:0])
        model = fit(data)
        assert (tmp_path / "died").exists()
        assert len(model.history_["restarts"]) == 1
        assert_learnt_from_every_row(model)

    def test_during_a_warm_start(self, mortal, tmp_path):
        lacked, *_, new = sorted(set(TRAIN["label"]))
        model = fit(TRAIN[TRAIN["label"] != new], warm_start=True)
        with injected(mortal, faults.die_at_step, 1, 3, tmp_path / "died"):
            model.fit(TRAIN[TRAIN["label"] != lacked], "label", validation=0)
        assert len(model.history_["restarts"]) == 1
        assert model.evaluate_classes(TEST, "label")["recall"].min() > 2 / 3

    def test_during_the_scatter(self, mortal, tmp_path):
        before = set(mortal.nthreads())
        # With room to keep the partitions, some of those die with the worker too.
        with (
            dask.config.set({"strata.spool_memory": "1MB"}),
            injected(mortal, faults.die_on_delivery, tmp_path / "died"),
        ):
            model = fit()
        (restart,) = model.history_["restarts"]
        assert set(restart["lost"]) == before - set(mortal.nthreads())
        assert_learnt_from_every_row(model)

    @pytest.mark.parametrize("network", ["shared", "ensemble"], indirect=True)
    def test_at_step_3(self, mortal, tmp_path, caplog):
        seen = []
        with (
            injected(mortal, faults.die_at_step, 1, 3, tmp_path / "died"),
            events.listening(seen.append),
        ):
            model = fit()
        (restart,) = model.history_["restarts"]
        assert restart["step"] in (2, 3)
        assert f"again from step {restart['step']}. Lost {restart['lost'][0]}" in caplog.text
        after = seen[[event["stage"] for event in seen].index("recover") :]
        assert min(event["step"] for event in after if event["stage"] == "train") > restart["step"]
        assert restart["lost"][0] not in [shard["worker"] for shard in model.history_["shards"]]
        assert model.history_["epochs"] == pytest.approx(2, abs=0.1)
        assert_learnt_from_every_row(model)
        assert_clean_and_usable(mortal)

    def test_that_hosts_the_store_does_not_move_the_deadline(self, mortal, tmp_path):
        (noted := tmp_path / "deadlines").mkdir()
        starts = []

        def note_start(event):
            starts.append(time.monotonic() - event["elapsed"])

        with (
            injected(mortal, faults.die_at_step, 0, 3, tmp_path / "died"),
            injected(mortal, faults.note_deadlines, noted),
            events.listening(note_start),
        ):
            model = fit(time_limit=600, checkpoint_dir=tmp_path / "fit")
        (restart,) = model.history_["restarts"]
        assert model.history_["steps"] > restart["step"] >= 2
        # On Linux all processes share this clock. Both gangs' ranks have noted a deadline.
        deadlines = [float(name) - min(starts) for name in os.listdir(noted)]
        assert len(deadlines) >= 3
        assert 500 < min(deadlines) <= max(deadlines) < 600
        assert os.listdir(tmp_path / "fit") == ["model"]

    def test_that_keeps_happening_is_an_error(self, mortal, monkeypatch, tmp_path):
        monkeypatch.setattr(supervisor, "_MOST_FAILURES", 0)
        with (
            injected(mortal, faults.die_on_delivery, tmp_path / "died"),
            pytest.raises(StrataError, match=r"broke off.*Lost tcp://.*spool_memory"),
        ):
            fit()


@pytest.mark.slow
@pytest.mark.parametrize("network", ["shared", "ensemble"], indirect=True)
def test_an_exception_on_one_rank_reaches_the_caller_and_frees_its_peer(client):
    with injected(client, faults.raise_at_step, 1, 2), pytest.raises(ZeroDivisionError) as caught:
        fit(**ENDLESS)
    assert "a fault of this rank alone" in str(caught.value)
    assert "worker rank 1" in caught.value.__notes__[0]
    assert_clean_and_usable(client)


@pytest.mark.slow
def test_memory_that_runs_out_inside_a_collective_is_not_blamed_on_a_peer(client):
    with (
        injected(client, faults.starve_a_collective, 1),
        pytest.raises(RuntimeError, match="allocate memory") as caught,
    ):
        fit(**ENDLESS)
    assert not isinstance(caught.value, StrataError)
    assert "worker rank 1" in caught.value.__notes__[0]


@pytest.mark.slow
def test_a_lost_scheduler_is_one_clear_error(tmp_path):
    address = tmp_path / "scheduler.json"
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", "127.0.0.1"]
    command += ["--port", "0", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    options = ["--scheduler-file", address]
    worker_command = [sys.executable, "-m", "distributed.cli.dask_worker", "--host", "127.0.0.1"]
    worker_command += ["--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with (
        subprocess.Popen([*command, *options]) as scheduler,
        subprocess.Popen([*worker_command, *options]) as worker,
    ):
        try:
            # The client tries to reconnect for as long as its timeout.
            with Client(scheduler_file=str(address), timeout=15) as client:
                client.wait_for_workers(1)
                with (
                    events.listening(lambda event: event["stage"] == "train" and scheduler.kill()),
                    pytest.raises(ConnectionError, match="connection to the scheduler") as caught,
                ):
                    fit(**ENDLESS)
        finally:
            scheduler.kill()
            worker.kill()
    assert isinstance(caught.value, StrataError)
    assert "".join(traceback.format_exception(caught.value)).count("Traceback") == 1


@pytest.mark.slow
def test_a_loss_that_is_not_finite_on_one_rank_reaches_the_caller(client):
    with (
        dask.config.set({"strata.spool_memory": "1MB"}),
        injected(client, faults.poison_weights, 1),
        pytest.raises(FloatingPointError, match="loss became") as caught,
    ):
        ShardedClassifier(**ENDLESS).fit(TRAIN, "label", np.ones(len(TRAIN)))
    assert isinstance(caught.value, StrataError)
    assert_clean_and_usable(client)


@pytest.mark.slow
def test_an_error_in_reading_reaches_the_caller_and_dismisses_the_ranks(client):
    with pytest.raises(StrataError, match="not negative"):
        ShardedClassifier().fit(partitioned().assign(w=-1.0), "label", "w")
    assert_clean_and_usable(client)


def interrupt_training(look):
    """Press Ctrl-C during an endless fit. Returns what `look` saw just before."""
    seen = []

    def press(event):
        if event["stage"] == "train":
            seen.append(look())
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with events.listening(press), pytest.raises(KeyboardInterrupt):
            fit(**ENDLESS)
    finally:
        signal.signal(signal.SIGINT, previous)
    return seen[0]


@pytest.mark.slow
def test_ctrl_c_stops_every_rank_and_removes_the_spools(client):
    during = interrupt_training(lambda: client.run(faults.leftovers))
    assert list(during.values()) == [(1, 1), (1, 1)]
    assert_clean_and_usable(client)


def test_ctrl_c_stops_a_fit_in_this_process():
    _, others = faults.leftovers()
    assert interrupt_training(faults.leftovers) == (1, others + 1)
    eventually(lambda: faults.leftovers() == (0, others))


@pytest.mark.slow
def test_two_fits_at_once_both_train_on_both_workers(client, tmp_path):
    with injected(client, faults.meet_before_training, tmp_path, 4), ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: fit(), range(2))
    assert_learnt_from_every_row(first)
    assert np.array_equal(first.predict_proba(TEST), second.predict_proba(TEST))


@pytest.mark.slow
def test_ranks_that_stand_still_cost_the_deadline_nothing(client, tmp_path, monkeypatch):
    hung = tmp_path / "hung"
    # Time runs out at the moment when they stand still.
    monkeypatch.setattr(Clock, "cutoff", property(lambda _: 0 if hung.exists() else math.inf))
    with injected(client, faults.hang_at_step, 4, hung):
        model = fit(time_limit=600, max_epochs=10**6, checkpoint_dir=tmp_path / "fit")
    monkeypatch.undo()
    assert hung.exists()
    assert model.stop_reason_ == "time_limit"
    assert model.history_["steps"] in (3, 4)
    stored = ShardedClassifier.load(tmp_path / "fit")
    assert np.array_equal(stored.predict_proba(TEST), model.predict_proba(TEST))
    assert_clean_and_usable(client)


CLIENT = """
import sys, dask, distributed, faults, dask_strata as ds
settings = {"strata.checkpoint_seconds": 0, "strata.batch_size": 32}
with distributed.Client(sys.argv[1]), dask.config.set(settings):
    model = ds.ShardedClassifier(time_limit=None, max_epochs=2, checkpoint_dir=sys.argv[2])
    model.fit(faults.blobs(600), "label", validation=0)
"""


@pytest.mark.slow
def test_a_killed_clients_fit_resumes_in_another_process(client, tmp_path):
    folder = tmp_path / "fit"
    command = [sys.executable, "-c", CLIENT, client.scheduler.address, folder]
    with (
        injected(client, faults.hang_at_step, 4, tmp_path / "hung"),
        subprocess.Popen(command, cwd=os.path.dirname(faults.__file__)) as process,
    ):
        try:
            eventually(lambda: process.poll() is not None or (tmp_path / "hung").exists(), 120)
            assert process.poll() is None
        finally:
            process.kill()
    eventually(lambda: set(client.run(faults.leftovers).values()) == {(0, 0)})

    for other in (TRAIN[1:], TRAIN.assign(x=-TRAIN.x), TRAIN.rename(columns={"x": "z"})):
        with pytest.raises(StrataError, match="holds an unfinished fit that differs"):
            fit(other, checkpoint_dir=folder)
    model = fit(checkpoint_dir=folder, n_shards=3)
    assert model.history_["resumed_from"] in (3, 4)
    assert_learnt_from_every_row(model)
    assert os.listdir(folder) == ["model"]
    assert fit(checkpoint_dir=folder, max_epochs=1).history_["resumed_from"] is None


EXITING = """
import atexit, threading, time, types
from dask_strata.graphs.training import worker_rank

def rank():
    spec = worker_rank.RankSpec("gang", 0, 1, "cpu", False, 2**20)
    with worker_rank._registered(spec, types.SimpleNamespace(folder=None)):
        running.set()
        exiting.wait()
        time.sleep(1)
        print("ended", flush=True)

worker_rank._EXIT_SECONDS = 60
running, exiting = threading.Event(), threading.Event()
atexit.register(exiting.set)
threading.Thread(target=rank, daemon=True).start()
running.wait(60)
"""


@pytest.mark.slow
def test_a_process_lets_its_rank_end_before_it_exits():
    assert subprocess.check_output([sys.executable, "-c", EXITING], text=True) == "ended\n"


@pytest.mark.slow
def test_a_checkpoint_dir_that_the_workers_do_not_share_is_refused(client, tmp_path):
    # Each process has a memory file system of its own.
    with pytest.raises(StrataError, match="storage that the client and all workers share"):
        fit(checkpoint_dir=f"memory://{tmp_path.name}-{time.time_ns()}")
