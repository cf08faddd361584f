import json
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from learning.ranks import HeldBuckets, fit, mixed, on_ranks, share_of, stripes

from dask_strata.errors import StrataError
from dask_strata.learning.data.rows import MISSING_RANK, Shape
from dask_strata.learning.model.scoring import Scorer
from dask_strata.learning.model.snapshot import Snapshot
from dask_strata.learning.nn.metrics import MetricCounts, Scores
from dask_strata.learning.train import timekeeper
from dask_strata.learning.train.contracts import Hooks, TrainingPlan
from dask_strata.learning.train.history import History
from dask_strata.learning.train.loop import train
from dask_strata.learning.train.step import Step


def accuracy(model, rows):
    return Scorer(model).tally(rows).metrics()["accuracy"]


def checkpoints(shape, rows, plan, size, validation=None):
    """Return the final model, and every checkpoint by its step."""
    pieces = []
    plan = replace(plan, checkpoint_seconds=0)
    model, _ = fit(shape, rows, plan, size, validation, lambda _: Hooks(checkpoint=pieces.append))
    steps = {piece.meta["step"] for piece in pieces}
    return model, {s: Snapshot.join([p for p in pieces if p.meta["step"] == s]) for s in steps}


@pytest.fixture
def step_seconds(monkeypatch):
    """A clock from 0 that only steps move. Set the costs of the first steps; the last repeats."""
    costs, now, call = [], [0.0], Step.__call__

    def slow(step, batch):
        now[0] += costs.pop(0) if costs[1:] else costs[0]
        call(step, batch)

    monkeypatch.setattr(Step, "__call__", slow)
    monkeypatch.setattr(timekeeper, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return costs


@pytest.mark.slow
@pytest.mark.parametrize(("n_classes", "size", "rate"), [(2, 3, 1), (7, 1, 1), (41, 2, 0.2)])
def test_it_learns(n_classes, size, rate):
    shape, rows = stripes(2000, n_classes)
    plan = TrainingPlan(max_epochs=5, batch_size=128, class_sample_rate=rate)
    model, outcomes = fit(shape, rows, plan, size)
    assert accuracy(model, stripes(500, n_classes, seed=1)[1]) > 0.8
    assert {(o.stop_reason, o.steps, o.epochs) for o in outcomes} == {("max_epochs", 80, 5)}
    assert [record["epoch"] for record in outcomes[0].history] == [1, 2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["missing", "category", "sparse"])
def test_each_kind_of_input_is_enough_alone(kind):
    _, rows = mixed(300, 2)
    none = np.zeros((300, 0), np.uint16)
    if kind == "missing":
        shape, labels = Shape(2, (1025, 3)), rows.ranks[:, 0] == MISSING_RANK
        rows = replace(rows, categories=none, entries=None)
    elif kind == "category":
        shape, labels = Shape(2, (), (4, 9000)), rows.categories[:, 1] % 2
        rows = replace(rows, ranks=none, entries=None)
    else:
        shape, labels = Shape(2, n_sparse=30), np.diff(rows.entries.indptr) > 0
        rows = replace(rows, ranks=none, categories=none)
    rows = replace(rows, labels=labels.astype(np.int32))
    model, _ = fit(shape, rows, TrainingPlan(max_epochs=5))
    assert Scorer(model).tally(rows).metrics()["balanced_accuracy"] > 0.95


@pytest.mark.slow
def test_uneven_and_empty_ranks_learn_every_row():
    shape, rows = stripes(6, 3)
    rows = replace(rows, labels=np.array([0, 0, 1, 1, 1, 2], np.int32))
    held = [[rows.take(np.arange(5))], [rows.take(np.array([5]))], []]

    def work(rank, group):
        plan = TrainingPlan(max_epochs=15, batch_size=2)
        return train(shape, HeldBuckets(held[rank]), HeldBuckets(), plan, group=group)

    outcomes = on_ranks(3, work)
    assert [outcome.steps for outcome in outcomes] == [45] * 3
    assert accuracy(Snapshot.join([outcome.model for outcome in outcomes]), rows) == 1


@pytest.mark.slow
def test_a_run_repeats_exactly_also_through_a_checkpoint():
    shape, rows = mixed(96, 11)
    plan = TrainingPlan(max_epochs=3, batch_size=16, class_sample_rate=0.5)
    model, saved = checkpoints(shape, rows, plan, 2, rows)
    json.dumps(saved[8].meta, allow_nan=False)
    wanted = Scorer(model).probabilities(rows)
    for resume in None, saved[8]:
        again, _ = fit(shape, rows, plan, 2, rows, resume=resume)
        np.testing.assert_array_equal(Scorer(again).probabilities(rows), wanted)
    other, _ = fit(shape, rows, replace(plan, random_state=1), 2, rows)
    assert not np.array_equal(Scorer(other).probabilities(rows), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_a_checkpoint_resumes_on_another_number_of_shards(size):
    # With every row in every batch, the number of shards changes only the rounding.
    shape, rows = stripes(48, 7)
    plan = TrainingPlan(max_epochs=8, batch_size=48)
    model, saved = checkpoints(shape, rows, plan, 3)
    resumed, outcomes = fit(shape, rows, plan, size, resume=saved[4])
    assert [record["step"] for record in outcomes[0].history] == list(range(1, 9))
    found, wanted = (Scorer(each).probabilities(rows) for each in (resumed, model))
    np.testing.assert_allclose(found, wanted, atol=2e-3)
    assert saved[8].model().body.keys() == model.body.keys()
    np.testing.assert_array_equal(Scorer(saved[8].model()).probabilities(rows), wanted)


@pytest.mark.slow
def test_it_stops_early_and_keeps_the_best_model():
    shape, rows = stripes(400, 2)
    noisy = np.where(np.arange(400) % 4, rows.labels, 1 - rows.labels)
    _, held_out = stripes(200, 2, seed=1)
    model, (outcome,) = fit(
        shape, replace(rows, labels=noisy), TrainingPlan(max_epochs=900), 1, held_out
    )
    assert outcome.stop_reason == "converged"
    assert outcome.epochs < 100
    kept = Scorer(model).tally(held_out).metrics()["log_loss"]
    losses = [record["validation_log_loss"] for record in outcome.history]
    assert pytest.approx(kept, rel=1e-4) in losses[:-1]
    assert kept < 0.85 * losses[-1]
    assert outcome.history[-1]["learning_rate"] < outcome.history[1]["learning_rate"] / 10


@pytest.mark.slow
def test_a_slow_first_step_neither_spoils_the_estimate_nor_ends_training(step_seconds):
    step_seconds += [5, 0.01]
    reports = []
    plan = TrainingPlan(deadline=10.5, batch_size=2)
    hooks = Hooks(reports.append, should_stop=lambda: len(reports) > 6)
    _, (outcome,) = fit(*stripes(2000, 3), plan, hooks=lambda _: hooks)
    assert outcome.stop_reason == "interrupted"
    assert outcome.steps > 20
    assert reports[-1].epoch_seconds == pytest.approx(10)
    assert reports[-1].seconds_left == pytest.approx(10.5 - reports[-1].seconds)
    json.dumps([asdict(report) for report in reports], allow_nan=False)


def test_a_few_slow_steps_give_a_usable_model_on_time(step_seconds):
    step_seconds += [0.5]
    shape, rows = stripes(5000, 2)
    model, (outcome,) = fit(shape, rows, TrainingPlan(deadline=3), validation=stripes(50, 2, 1)[1])
    assert outcome.stop_reason == "time_limit"
    assert 2.5 <= sum(outcome.seconds.values()) <= 3
    assert accuracy(model, rows) > 0.75


@pytest.mark.parametrize("reason", ["interrupted", "time_limit"])
def test_one_rank_stops_all_at_the_same_step(reason):
    shape, rows = stripes(200, 3)

    def work(rank, group):
        plan = TrainingPlan(deadline=0 if (rank, reason) == (1, "time_limit") else None)
        hooks = Hooks(should_stop=lambda: (rank, reason) == (1, "interrupted"))
        return train(shape, share_of(rows, rank, 2), HeldBuckets(), plan, group=group, hooks=hooks)

    assert [(o.stop_reason, o.steps) for o in on_ranks(2, work)] == [(reason, 1)] * 2


def test_a_loss_that_is_not_finite_on_one_rank_is_raised_on_all():
    shape, rows = mixed(40, 3)
    rows.entries.data[0] = np.inf

    def work(rank, group):
        with pytest.raises(FloatingPointError, match="loss became nan") as caught:
            train(shape, share_of(rows, rank, 2), HeldBuckets(), TrainingPlan(), group=group)
        return caught.value

    assert all(isinstance(error, StrataError) for error in on_ranks(2, work))


def test_rows_without_weight_neither_break_training_nor_validate():
    shape, rows = stripes(40, 3)
    rows = replace(rows, weights=np.zeros(40, np.float32))
    model, (outcome,) = fit(shape, rows, TrainingPlan(max_epochs=2), validation=rows)
    assert np.isfinite(Scorer(model).probabilities(rows)).all()
    assert "validation_accuracy" not in outcome.history[-1]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (torch.OutOfMemoryError, "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has"),
        (RuntimeError, "std::bad_alloc: out_of_memory: failed to allocate 2.00 GiB"),
    ],
)
def test_running_out_of_gpu_memory_names_the_settings_and_holds_no_tensor(
    monkeypatch, kind, message
):
    def exhaust(*_):
        raise kind(message)

    monkeypatch.setattr("dask_strata.learning.train.loop._TrainingLoop", exhaust)
    with pytest.raises(kind, match="GiB"):
        fit(*stripes(40, 3), TrainingPlan(), device="cpu")
    with pytest.raises(MemoryError, match=r"2.00 GiB.*class_sample_rate.*batch_size") as caught:
        fit(*stripes(40, 3), TrainingPlan(), device="cuda")
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("loss", "skill", "is_noise"),
    [(0.45, 0.4, True), (0.1, 0.4, False), (0.45, 0.95, False), (0.45, None, False)],
)
def test_noise_is_a_high_loss_near_the_training_loss(loss, skill, is_noise):
    best, last = {"step": 5, "loss": loss}, {"step": 9, "loss": 0.01}
    best |= {"validation_log_loss": 0.5, "validation_skill": skill} if skill else {}
    assert History([best, last], best_step=5).is_noisy() is is_noise


@pytest.mark.parametrize(
    ("n_rows", "best", "latest", "is_kept"),
    [(800, 12, 18, True), (800, 12, 30, False), (80_000, 1200, 1800, False), (80, 12, 18, False)],
)
def test_the_latest_weights_win_within_the_luck_of_a_few_clean_rows(n_rows, best, latest, is_kept):
    history, labels = History(), torch.arange(n_rows) % 2
    for step, n_wrong in enumerate([best, latest]):
        said = torch.where(torch.arange(n_rows) < n_wrong, 1 - labels, labels)
        scores = Scores.none(n_rows, 2, "cpu").including(
            5 * torch.eye(2)[said], labels, torch.eye(2), 0
        )
        counts = MetricCounts(2, np.zeros(0, int), "cpu")
        counts.add(scores, labels, torch.ones(n_rows))
        history.add_steps(1, 0.1, 0.9, 0.01)
        history.add_record(step, step, step, counts)
    assert history.prefers_latest() is is_kept


@pytest.mark.slow
def test_weights_shrink_on_noise_also_through_a_checkpoint(monkeypatch):
    monkeypatch.setattr(History, "has_stalled", lambda history: len(history.records) > 1)
    (shape, rows), plan = stripes(256, 2), TrainingPlan(max_epochs=9, batch_size=16)
    sizes = []
    for is_noise in False, True:
        monkeypatch.setattr(History, "is_noisy", lambda _, said=is_noise: said)
        model, saved = checkpoints(shape, rows, plan, 1)
        sizes.append(np.abs(model.body["layer0.gain"]).mean())
    assert sizes[1] < sizes[0] / 4
    again, _ = fit(shape, rows, plan, resume=saved[48])
    np.testing.assert_array_equal(again.body["layer0.gain"], model.body["layer0.gain"])
