"""A whole fit: survey, scatter and train, with a new gang whenever one breaks, by one deadline."""

import hashlib
import logging
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from dask_strata.errors import InvalidValueError, StrataError, TimeLimitError, TooLargeError
from dask_strata.graphs import events
from dask_strata.graphs.memory import MEMORY_LIMIT
from dask_strata.graphs.training import worker_rank
from dask_strata.graphs.training.checkpoints import CheckpointCollector
from dask_strata.graphs.training.deadline import Clock
from dask_strata.graphs.training.executors import Executor, current_executor
from dask_strata.graphs.training.gang import Gang, GangBroken
from dask_strata.graphs.training.passes import Labelled, Passes
from dask_strata.graphs.training.worker_rank import Assignment, RankSpec
from dask_strata.learning.data.encoding import Encoder
from dask_strata.learning.data.features import Features
from dask_strata.learning.data.labels import ClassWeight
from dask_strata.learning.data.survey import Census
from dask_strata.learning.model import stored, warm
from dask_strata.learning.model.checkpoints import CheckpointFolder
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.model.snapshot import TRAINING, Snapshot
from dask_strata.learning.model.warm import WarmStart
from dask_strata.learning.nn.shards import shard_range
from dask_strata.learning.train import recipe
from dask_strata.learning.train.contracts import TrainingPlan

logger = logging.getLogger(__name__)

#: Gangs that may break in a row with no new checkpoint, and the longest wait for any worker.
_MOST_FAILURES = 3
_WORKER_SECONDS = 60.0
#: A cautious speed for moving weights to the client or to storage.
_BYTES_A_SECOND = 100e6
#: A checkpoint is five times its model, and the client holds one while it fetches the next.
CLIENT_MODEL_BYTES = MEMORY_LIMIT // 16
#: A small fit's steps are too short to share among threads, which then only spin.
_ROWS_A_THREAD, _CLASSES_A_THREAD = 50_000, 2_000
_REPORT_SECONDS = 0.2
_SHOWN = ("step", "epoch", "loss", "accuracy", "validation", "rows_per_second", "epoch_seconds")


class WorkersLostError(StrataError, RuntimeError):
    """There are no workers, or they keep dying."""


@dataclass(frozen=True, eq=False)
class FitRequest:
    """The checked arguments of a fit."""

    features: Features
    data: Labelled
    #: Data, the share of the rows to hold out, or None to choose it.
    validation: Labelled | float | None
    plan: TrainingPlan
    #: Whether the plan's seed was given, and not drawn.
    seeded: bool
    n_shards: int | None
    folder: CheckpointFolder | None
    #: What all ranks' specs have in common.
    spec: RankSpec
    class_weight: ClassWeight = None
    #: The model of a warm start.
    earlier: Model | None = None


@dataclass(frozen=True, eq=False)
class Fitted:
    """With a `checkpoint_dir`, the model's class weights are there, and await their manifest."""

    model: Model
    stop_reason: str
    history: dict[str, Any]


def fit(request: FitRequest, clock: Clock) -> Fitted:
    with current_executor() as executor:
        return _Supervisor(request, clock, executor).run()


class _Supervisor:
    """Runs one fit from the calling process.

    Attributes
    ----------
    _request, _clock, _executor
        What to fit, by when, and where.
    _gang
        The worker ranks of the present attempt.
    _checkpoints
        Has the last whole checkpoint, from which the next attempt starts.
    _holdout, _factors
        What chooses the validation rows, and each class's weight, alike in every attempt.
    _warm
        The weights that an attempt begins with if there is no checkpoint.
    _history
        What becomes the model's `history_`.
    _id, _reported
        Names the fit in its events; and the last event of a pass, with its time.
    """

    def __init__(self, request: FitRequest, clock: Clock, executor: Executor) -> None:
        self._request, self._clock, self._executor = request, clock, executor
        self._id = uuid.uuid4().hex[:8]
        self._reported: tuple[tuple[str, int], float] = (("", 0), 0.0)
        self._checkpoints = CheckpointCollector(request.folder)
        if not request.seeded:
            seed = self._checkpoints.seed(request.plan.random_state)
            self._request = replace(request, plan=replace(request.plan, random_state=seed))
        self._history: dict[str, Any] = {"restarts": []}

    def run(self) -> Fitted:
        request, clock = self._request, self._clock
        self._gang = Gang(self._executor, self._choose_workers(()), request.spec)
        try:
            self._gang.start()
            clock.book("start")
            seed = request.plan.random_state
            with Passes(self._executor, request.data, clock, seed, self._report_pass) as passes:
                encoder, census = passes.survey(self._gang, request.features)
                if encoder.target is not None:
                    wild = encoder.target.count_outside(census.labels.extremes)
                    self._history["wild_targets"] = wild
                if request.earlier is not None:
                    _, label = request.data.layout.label or (0, "y")
                    encoder = warm.extended(request.earlier.encoder, encoder, label)
                rate = 0.0 if isinstance(request.validation, Labelled) else request.validation
                facts = self._facts(census)
                encoder, self._holdout = self._checkpoints.begin(encoder, census, rate, facts)
                self._factors = census.labels.class_weights(encoder.classes, request.class_weight)
                self._check_room(encoder)
                self._warm = self._warm_start(encoder, census)
                clock.book("sketch")
                self._history["resumed_from"] = self._checkpoints.step
                self._history["free_text"] = [str(name) for name in census.free_text]
                self._history["guess"] = census.labels.guess(encoder.classes, self._factors)
                if (groups := self._holdout.groups) is not None and not groups.any():
                    self._history["groups_unsplit"] = True
                self._history["rows"] = {
                    "read": census.read, "unlabelled": census.unlabelled, "training": 0,
                    "validation": 0, "kept": 0,
                }  # fmt: skip
                fitted = self._attempts(passes, encoder, census)
        finally:
            self._gang.cancel()
        self._publish("done", stop_reason=fitted.stop_reason)
        return fitted

    def _attempts(self, passes: Passes, encoder: Encoder, census: Census) -> Fitted:
        while True:
            try:
                self._scatter(passes, encoder, census)
                return self._train(encoder, census)
            except GangBroken as broken:
                self._gang.cancel()
                self._note_restart(broken)
                with suppress(TimeLimitError):
                    workers = self._choose_workers(broken.lost)
                    self._gang = Gang(self._executor, workers, self._request.spec)
                    self._gang.start()
                    self._clock.book("recover")
                    continue
                if self._checkpoints.latest is None:
                    raise self._clock.too_short(f"no worker was left ({broken})") from None
            except TimeLimitError:
                if self._checkpoints.latest is None:
                    raise
            step = self._checkpoints.step
            logger.warning("Time ran out, so the model is that of the checkpoint at step %d.", step)
            return self._from_checkpoint(encoder, census, self._checkpoints.latest)

    def _choose_workers(self, lost: Sequence[str]) -> list[str]:
        """A worker for each rank. After a loss, there are no more ranks than workers."""
        give_up, waited = time.monotonic() + _WORKER_SECONDS, False
        while not (workers := sorted(self._executor.workers())):
            if time.monotonic() > self._clock.cutoff:
                raise self._clock.too_short("the cluster had no workers")
            if time.monotonic() > give_up:
                raise WorkersLostError(f"The cluster has had no workers for {_WORKER_SECONDS:g} s.")
            if not waited:
                logger.warning("The cluster has no workers. Waiting up to %g s.", _WORKER_SECONDS)
            waited = True
            time.sleep(0.05)
        wanted = self._request.n_shards or len(workers)
        return list(islice(cycle(workers), min(wanted, len(workers)) if lost else wanted))

    def _note_restart(self, broken: GangBroken) -> None:
        restarts, step = self._history["restarts"], self._checkpoints.step or 0
        self._clock.book("train" if self._gang.progress else "scatter")
        if sum(restart["step"] == step for restart in restarts) >= _MOST_FAILURES:
            raise WorkersLostError(
                f"Training broke off {_MOST_FAILURES + 1} times at step {step:,}. {broken}. If "
                "workers run out of memory, give them more, add workers, or lower the Dask setting "
                "strata.spool_memory."
            ) from None
        logger.warning("Training starts again from step %d. %s.", step, broken)
        restarts.append({"lost": broken.lost, "step": step, "elapsed": self._clock.elapsed})
        self._publish("recover", lost=broken.lost, step=step)

    def _facts(self, census: Census) -> dict[str, Any]:
        """What tells this fit from another. A sample of the rows says nothing about them all."""
        request, validation = self._request, self._request.validation
        layout = request.data.layout
        facts = {
            "features": request.features.digest(),
            "random_state": request.plan.random_state if request.seeded else None,
            "seed": request.plan.random_state,
            "validation": "data" if isinstance(validation, Labelled) else validation,
            "task": "regression" if layout.is_regression else "classification",
            "groups": None if layout.group is None else str(layout.group[1]),
            "class_weight": hashlib.sha256(repr(request.class_weight).encode()).hexdigest(),
            "warm_start": request.earlier and warm.digest(request.earlier.snapshot),
        }
        whole = len(census.rows) == request.data.feed.npartitions
        return {**facts, "rows": census.digest, "weights": census.top_weight} if whole else facts

    def _warm_start(self, encoder: Encoder, census: Census) -> WarmStart | None:
        if (earlier := self._request.earlier) is None:
            return None
        absent = census.labels.absent(encoder.classes, self._factors)
        return WarmStart.of(earlier.encoder, earlier.snapshot, encoder, absent)

    def _check_room(self, encoder: Encoder) -> None:
        size = recipe.model_bytes(encoder.shape)
        if self._executor.remote and self._request.folder is None and size > CLIENT_MODEL_BYTES:
            raise TooLargeError(
                f"A model of {len(encoder.classes):,} classes takes {size / 2**30:.1f} GiB, and "
                "its checkpoints several times that, which is too much for the client. Set "
                "checkpoint_dir to a folder that the client and all workers reach."
            )

    def _scatter(self, passes: Passes, encoder: Encoder, census: Census) -> None:
        gang, clock, validation = self._gang, self._clock, self._request.validation
        if not gang.wait_ready(clock.cutoff):
            raise clock.too_short("the worker ranks were still starting")
        clock.book("recover" if self._history["restarts"] else "start")
        share, unlearnt = passes.scatter(gang, encoder, census, self._holdout, self._factors)
        self._history |= {"share_read": share, "share_unlearnt": unlearnt}
        if isinstance(validation, Labelled):
            passes.scatter_validation(gang, validation, encoder, census, self._factors)

    def _train(self, encoder: Encoder, census: Census) -> Fitted:
        gang, clock = self._gang, self._clock
        seals = gang.call("scatter_seal", worker_rank.seal)
        if not gang.wait(seals, clock.cutoff):
            raise clock.too_short("the worker ranks were still sorting their rows")
        now = time.monotonic()
        rows, held_out, their_now = zip(*(seal.result() for seal in seals), strict=True)
        if not sum(rows):
            raise InvalidValueError("No row that was read has a label and a weight above zero.")
        n_classes, size = len(encoder.classes), len(gang.specs)
        self._history["rows"] |= {"training": sum(rows), "validation": sum(held_out)}
        self._history["shards"] = [
            {"rank": i, "worker": worker, "classes": [*shard_range(n_classes, size, i)], "rows": n}
            for i, (worker, n) in enumerate(zip(gang.workers, rows, strict=True))
        ]
        with gang.gpu_lock(clock.deadline) as locked:
            if not locked:
                raise clock.too_short("another fit was still using the GPUs")
            clock.book("scatter")
            useful = 1 + (sum(rows) // _ROWS_A_THREAD + n_classes // _CLASSES_A_THREAD) // size
            assignments = [
                self._assignment(encoder, i, their_now[i] - now, min(threads, useful))
                for i, threads in enumerate(gang.threads())
            ]
            gang.call("train_assign", worker_rank.assign, assignments)
            self._supervise()
        outcomes = [call.result() for call in gang.ranks]
        clock.book("train")
        last = outcomes[0]
        self._history |= {
            "curve": self._curve(last.history),
            "steps": last.steps,
            "epochs": last.epochs,
        }
        self._note_sampling(encoder, census, last.sample_rate, last.batch_size)
        model = Model(encoder, Snapshot.join([outcome.model for outcome in outcomes]))
        self._history["rows"]["kept"] = model.n_kept_rows
        return Fitted(model, last.stop_reason, self._history)

    def _assignment(
        self, encoder: Encoder, number: int, clock_offset: float, threads: int
    ) -> Assignment:
        gang, folder, plan = self._gang, self._request.folder, self._request.plan
        n_rows = self._history["rows"]["training"]
        moving = recipe.model_bytes(encoder.shape, n_rows, len(gang.specs)) / _BYTES_A_SECOND
        handed_over = self._executor.remote or folder is not None
        if self._clock.limit is not None:
            reserve = 0.05 + (moving if handed_over else 0)
            plan = replace(plan, deadline=self._clock.deadline - reserve + clock_offset)
        if folder is None and plan.checkpoint_seconds:
            # A rank cannot tell how long the client takes over fetching its checkpoints.
            plan = replace(plan, checkpoint_seconds=max(plan.checkpoint_seconds, 30 * moving))
        if self._warm and self._warm.absent.any():
            # The rows that are here would outvote every class that they lack.
            plan = replace(plan, neighbours=False)
        resume = self._checkpoints.latest
        classes = shard_range(len(encoder.classes), len(gang.specs), number)
        return Assignment(
            encoder.shape,
            plan,
            None if resume is None else stored.overlapping(resume, *classes),
            self._warm and self._warm.for_classes(*classes),
            gang.group_address,
            threads,
            checkpointing=handed_over,
            checkpoint_prefix=None if folder is None else folder.prefix(gang.id),
            model_folder=None if folder is None else folder.model_folder,
        )

    def _supervise(self) -> None:
        """Keep the checkpoints and pass on the progress, until every rank has its outcome."""
        gang, clock, shown, finished = self._gang, self._clock, None, False
        while not finished:
            # Read first, so that what the ranks said before they ended is still heard.
            finished = gang.finished
            gang.watch(0 if finished else 0.1)
            self._checkpoints.poll(gang)
            if gang.progress is not shown and gang.progress is not None:
                overdue = time.monotonic() > clock.deadline and not self._checkpoints.step
                if overdue and shown is None and gang.progress["step"] == 1:
                    raise clock.too_short("the first step had only just ended", measured=True)
                shown = gang.progress
                self._report_training(shown)
            # With a checkpoint to fall back on, or no step taken, late ranks are not waited for.
            late = time.monotonic() > clock.cutoff and not (gang.trained or finished)
            if late and (self._checkpoints.step or shown is None):
                raise clock.too_short("the first step had not ended")

    def _from_checkpoint(self, encoder: Encoder, census: Census, checkpoint: Snapshot) -> Fitted:
        """The result when time has run out before a gang could finish."""
        self._clock.book("train")
        steps, curve = checkpoint.meta["step"], checkpoint.meta[TRAINING]["history"]["records"]
        used = checkpoint.meta[TRAINING]["recipe"]
        self._note_sampling(encoder, census, used["sample_rate"], used["batch_size"])
        past = {
            "steps": steps,
            "curve": self._curve(curve),
            "epochs": curve[-1]["epoch"] if curve else 0.0,
        }
        history = {"share_read": 1.0, "share_unlearnt": 0.0, "shards": [], **self._history, **past}
        return Fitted(Model(encoder, stored.best_model(checkpoint)), "time_limit", history)

    def _note_sampling(self, encoder: Encoder, census: Census, rate: float, n_rows: int) -> None:
        """The training figures of sampled steps need a guess of their own to be judged by."""
        if rate < 1 and encoder.target is None:
            guess = census.labels.sampled_guess(encoder.classes, self._factors, rate, n_rows)
            self._history["sampled_guess"] = guess

    def _curve(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """How often a regressor's likeliest bin is right says nothing of use."""
        if not self._request.data.layout.is_regression:
            return records
        return [{k: v for k, v in record.items() if k != "accuracy"} for record in records]

    def _report_pass(self, stage: str, done: int, total: int) -> None:
        now, (last, when) = time.monotonic(), self._reported
        if (stage, done) != last and (done in (0, total) or now > when + _REPORT_SECONDS):
            self._reported = ((stage, done), now)
            self._publish(stage, done=done, total=total)

    def _report_training(self, progress: Mapping[str, Any]) -> None:
        facts = {name: progress[name] for name in _SHOWN}
        if self._request.data.layout.is_regression:
            facts["accuracy"] = None
        if progress["seconds_left"] is not None:
            facts["seconds_left"] = progress["seconds_left"]
        self._publish("train", **facts, shards=self._history["shards"])

    def _publish(self, stage: str, **facts: Any) -> None:
        events.publish(stage, **{"fit": self._id, **self._clock.facts(), **facts})
