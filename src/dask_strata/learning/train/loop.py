"""The training loop of one worker rank.

Steps run in windows. After each, the ranks pool their clocks and stop flags, and every decision
follows from the pooled values, so all ranks validate, checkpoint and stop at the same step. Without
a deadline nothing that changes the weights depends on the clock, so a CPU run repeats exactly for
as long as it keeps its threads.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import asdict
from itertools import count
from typing import Any

import torch

from dask_strata.allocator import reusing_memory
from dask_strata.device import is_out_of_gpu_memory
from dask_strata.errors import InvalidValueError, StrataError, TooLargeError
from dask_strata.learning.data.batches import EpochLayout, Minibatch, epoch_batches
from dask_strata.learning.data.rows import Buckets, Rows, Shape
from dask_strata.learning.model.snapshot import TRAINING, Snapshot
from dask_strata.learning.model.warm import WarmStart
from dask_strata.learning.nn.network import Network
from dask_strata.learning.nn.shampoo import next_refresh
from dask_strata.learning.runtime import resident
from dask_strata.learning.runtime.group import Group
from dask_strata.learning.runtime.host import without_denormals
from dask_strata.learning.runtime.replay import empty_cache, replaying
from dask_strata.learning.runtime.threads import ThreadCount
from dask_strata.learning.train.blending import Blending
from dask_strata.learning.train.budget import WARM_UP_STEPS, Budget, Schedule
from dask_strata.learning.train.contracts import Hooks, Outcome, Progress, StopReason, TrainingPlan
from dask_strata.learning.train.ensemble import EnsembleState
from dask_strata.learning.train.history import History
from dask_strata.learning.train.pooling import PooledRows
from dask_strata.learning.train.recipe import Recipe, most_epochs
from dask_strata.learning.train.rehearsal import Rehearsal
from dask_strata.learning.train.sizing import recipe_for
from dask_strata.learning.train.state import ModelState, TrainingState
from dask_strata.learning.train.step import Restraint, Step
from dask_strata.learning.train.teacher import Teacher
from dask_strata.learning.train.timekeeper import Timekeeper
from dask_strata.learning.train.validation import Validation

_NO_HOOKS = Hooks()
_AVERAGE_EVERY = 4
_AVERAGED_SHARE = 0.1
_REPORT_SECONDS = 0.2


class DivergedError(StrataError, FloatingPointError):
    """The loss is no longer a finite number."""


def train(
    shape: Shape,
    rows: Buckets,
    validation: Buckets,
    plan: TrainingPlan,
    *,
    device: torch.device | str = "cpu",
    group: Any = None,
    hooks: Hooks = _NO_HOOKS,
    resume: Snapshot | None = None,
    warm: WarmStart | None = None,
    threads: int | None = None,
) -> Outcome:
    """Train this rank's share of a model. Every rank of the group must call it.

    Parameters
    ----------
    rows, validation
        This rank's labelled rows. Either may be empty.
    group
        A process group, or None for a rank on its own.
    resume
        A checkpoint from any number of shards, with at least this rank's classes.
    warm
        An earlier model, from which to begin if there is no checkpoint.
    threads
        The most threads to use. By default, PyTorch's count.
    """
    resident.forget()
    try:
        own = ThreadCount(threads, steady=plan.deadline is None)
        with torch.enable_grad(), without_denormals(), reusing_memory(), own:
            ranks = Group(group, torch.device(device))
            return _TrainingLoop(
                shape, rows, validation, plan, ranks, hooks, resume, warm, own
            ).run()
    except (MemoryError, RuntimeError) as error:
        if torch.device(device).type != "cuda" or not is_out_of_gpu_memory(error):
            raise
        cause = str(error).partition(". GPU")[0]
    # Outside the handler the traceback is gone, and with it the tensors that its frames held.
    empty_cache()
    raise TooLargeError(
        f"The GPU ran out of memory while training {shape.n_classes:,} classes ({cause}). Lower "
        "class_sample_rate or the Dask setting strata.batch_size, or raise n_shards."
    )


class _TrainingLoop:
    """One attempt of one worker rank. Building it and `run` are collectives."""

    def __init__(
        self,
        shape: Shape,
        rows: Buckets,
        validation: Buckets,
        plan: TrainingPlan,
        group: Group,
        hooks: Hooks,
        resume: Snapshot | None,
        warm: WarmStart | None,
        threads: ThreadCount,
    ) -> None:
        self._plan, self._group, self._hooks = plan, group, hooks
        self._time = Timekeeper(plan.deadline, group)
        self._threads = threads
        rehearsal = warm and Rehearsal(rows, shape, warm, group, plan.random_state, self._time.left)
        self._rows: Buckets = rehearsal or rows
        sizes, held_out, cores = group.pool(
            sum(self._rows.sizes), sum(validation.sizes), threads.take_free_cores()
        )
        self._n_rows = int(sum(sizes))
        if not self._n_rows:
            raise InvalidValueError("There are no labelled rows to train on.")
        if resume:
            self._recipe = Recipe.from_json(resume.meta[TRAINING]["recipe"])
        else:
            self._recipe = recipe_for(
                shape, rows, plan, group, n_rows=self._n_rows, seconds=self._time.left,
                cores=cores, warm=warm,
            )  # fmt: skip
        # The ranks that share this rank's steps, and the seed of their network.
        sharing, seed = group, plan.random_state
        if self._recipe.ensemble:
            sharing, seed = Group(None, group.device), seed + group.rank * 2**63
            self._rows, sizes = PooledRows(self._rows, shape, group), [self._n_rows]
        self._layout = EpochLayout.of(sizes, self._recipe.batch_size)
        epochs = plan.max_epochs or most_epochs(self._layout.steps, validated=any(held_out))
        self._most_steps = epochs * self._layout.steps
        self._network = trained = Network(shape, self._recipe.for_ranks(group.size), group.device)
        if self._recipe.ensemble:
            trained = Network(shape, self._recipe.architecture, group.device)
        self._own = TrainingState(trained, self._recipe, sharing, seed)
        self._state: ModelState = (
            EnsembleState(self._own, self._network, group) if self._recipe.ensemble else self._own
        )
        self._validation = Validation(self._network, self._recipe, validation, self._layout, group)
        self._blending = Blending(self._network, rows, validation, group, wanted=plan.neighbours)
        self._budget = Budget()
        self._steps, self._schedule, self._history = 0, Schedule(self._most_steps), History()
        # For each rank, the member of an earlier model that its weights descend from.
        self._lineage = [rank if self._recipe.ensemble else 0 for rank in range(group.size)]
        if resume:
            self._resume(resume)
        restraint = None
        if warm and rehearsal:
            member = self._lineage[group.rank]
            teacher = Teacher(trained, warm, member) if self._recipe.taught else None
            restraint = Restraint(warm.origins < 0, rehearsal.unseen, teacher)
            if not resume:
                self._own.begin_from(warm, member)
        self._step = Step(trained, self._recipe, self._own, sharing, self._steps, restraint)
        self._first_step, self._reported = self._steps, -math.inf

    def run(self) -> Outcome:
        batches = self._threads.adjusting(self._batches())
        eager, device = self._step, self._group.device
        with replaying(eager, device) if eager.replayable else nullcontext(eager) as step:
            self._time.lap("setup")
            while n_steps := self._next_window():
                self._train_window(step, batches, n_steps)
                if self._steps % self._validation.interval == 0:
                    self._add_record(final=False)
                self._checkpoint()
                self._report()
        reason = self._stop_reason()
        if not self._history.is_current:
            self._add_record(final=True)
        if self._history.prefers_latest():
            self._state.forget_best()
        model = self._state.model(self._network.pack())
        if not self._time.interrupted and 0 < self._seconds_to_blend() <= 2 * self._time.left:
            model, figures = self._blending.blended(model, self._state.best)
            self._history.records[-1] |= figures
            self._time.lap("validation")
        return Outcome(
            model,
            reason,
            self._steps,
            self._steps / self._layout.steps,
            self._history.records,
            self._time.spent,
            self._recipe.sample_rate,
            self._recipe.batch_size,
        )

    def _batches(self) -> Iterator[Minibatch]:
        nothing, device = Rows.none(self._network.shape), self._group.device
        first_epoch, first_step = divmod(self._steps, self._layout.steps)
        for epoch in count(first_epoch):
            seed = [self._plan.random_state, self._group.rank, epoch]
            yield from epoch_batches(self._rows, nothing, self._layout, seed, device, first_step)
            first_step = 0

    def _seconds_for_steps(self) -> float:
        """Return the time left, less what the last validation and the neighbours will take."""
        validating = self._validation.seconds(self._budget, self._time)
        return self._time.left - validating - self._seconds_to_blend()

    def _seconds_to_blend(self) -> float:
        step_seconds, in_all = self._budget.estimate(1) or 0.0, self._time.elapsed + self._time.left
        return self._blending.seconds(step_seconds, self._layout.steps, in_all)

    def _next_window(self) -> int:
        if self._time.interrupted:
            return 0
        step, interval = self._steps, self._validation.interval
        return min(
            self._budget.window(self._seconds_for_steps()),
            max(0, self._schedule.last_step - step),
            interval - step % interval,
            next_refresh(step, self._group.device) - step,
        )

    def _train_window(
        self, step: Callable[[Minibatch], None], batches: Iterator[Minibatch], n_steps: int
    ) -> None:
        started = self._steps > self._first_step
        fit = self._seconds_for_steps() / self._budget.step_seconds if started else math.inf
        refresh = next_refresh(self._steps, self._group.device)
        for pace in self._schedule.paces(self._steps, n_steps, fit):
            self._step.pace.fill_(pace)
            step(next(batches))
            self._steps += 1
            if self._steps % _AVERAGE_EVERY == 0:
                self._average()
                if shrinkage := self._schedule.shrinkage(pace):
                    self._own.shrink(math.exp(-_AVERAGE_EVERY * shrinkage))
        loss, accuracy = self._step.read_metrics()
        if self._recipe.ensemble:
            loss, accuracy = (sum(own) / len(own) for own in self._group.pool(loss, accuracy))
        if not math.isfinite(loss):
            raise DivergedError(
                f"The training loss became {loss} by step {self._steps}. "
                "Look for extreme sample weights or sparse values."
            )
        if self._steps == refresh:
            for shampoo in self._own.matrices.values():
                shampoo.refresh()
        self._history.add_steps(n_steps, loss, accuracy, pace * self._recipe.rate)
        stop = self._hooks.should_stop is not None and self._hooks.should_stop()
        self._budget.record(n_steps, self._time.lap("steps", interrupt=stop))

    def _average(self) -> None:
        self._state.average(min(1.0, _AVERAGE_EVERY / (_AVERAGED_SHARE * self._steps)))

    def _add_record(self, *, final: bool) -> None:
        """Validate if there is time, keep the best model, and cool down once it stays the best."""
        self._average()
        counts = None
        if not self._time.interrupted:
            counts = self._validation.count(self._state, self._budget, self._time, self._threads)
        epoch = self._steps / self._layout.steps
        if self._history.add_record(self._steps, epoch, self._time.elapsed, counts) and not final:
            self._state.keep_as_best()
        if not self._schedule.cooled_at and self._history.has_stalled():
            shrinking = self._recipe.may_shrink and self._history.is_noisy()
            self._schedule.cool_down(self._steps, shrinking=shrinking)

    def _stop_reason(self) -> StopReason:
        if self._steps < self._schedule.last_step:
            return "interrupted" if self._time.interrupted else "time_limit"
        ran_all = self._plan.max_epochs and self._steps >= self._most_steps
        return "max_epochs" if ran_all else "converged"

    def _checkpoint(self) -> None:
        if self._hooks.checkpoint is None or not self._time.checkpoint_is_due(
            self._plan.checkpoint_seconds, self._state.checkpoint_bytes
        ):
            return
        training = {
            "recipe": asdict(self._recipe),
            "schedule": asdict(self._schedule),
            "most_steps": self._most_steps,
            "history": asdict(self._history),
            "seconds": self._time.elapsed,
            "lineage": self._lineage,
        }
        meta = {**self._network.pack(), "step": self._steps, TRAINING: training}
        self._hooks.checkpoint(self._state.checkpoint(meta))
        self._time.lap("checkpoints")

    def _resume(self, checkpoint: Snapshot) -> None:
        saved = checkpoint.meta[TRAINING]
        self._steps = checkpoint.meta["step"]
        self._history = History(**deepcopy(saved["history"]))
        self._time.elapsed += saved["seconds"]
        members = checkpoint.meta["architecture"]["members"]
        if lineage := saved.get("lineage"):
            self._lineage = [lineage[rank % members] for rank in range(self._group.size)]
        if members != self._network.architecture.members:
            # The best model so far had other members, and cannot be kept or compared.
            self._history.best_miss, self._history.since_best = None, 0
        self._state.restore(checkpoint, has_best=self._history.best_miss is not None)
        # A fit that is resumed with more epochs gets a schedule that is longer too.
        if saved["most_steps"] == self._most_steps:
            self._schedule = Schedule(**saved["schedule"])

    def _report(self) -> None:
        warm = self._steps - self._first_step > WARM_UP_STEPS
        if not self._hooks.report or (
            warm and self._time.elapsed < self._reported + _REPORT_SECONDS
        ):
            return
        self._reported = self._time.elapsed
        epoch_seconds = self._budget.estimate(self._layout.steps)
        to_the_end = self._budget.estimate(self._schedule.last_step - self._steps)
        progress = Progress(
            step=self._steps,
            epoch=self._steps / self._layout.steps,
            seconds=self._time.elapsed,
            loss=self._history.loss,
            accuracy=self._history.accuracy,
            validation=self._history.validation,
            rows_per_second=epoch_seconds and self._n_rows / epoch_seconds,
            epoch_seconds=epoch_seconds,
            seconds_left=to_the_end and max(0.0, min(to_the_end, self._time.left)),
        )
        self._hooks.report(progress)
