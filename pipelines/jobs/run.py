"""One run of a job, stage by stage. Nothing but `Output.publish` changes what readers see."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from time import monotonic

from dask_strata import storage, urls
from dask_strata.drift.measures import Measures
from dask_strata.errors import StrataError
from dask_strata.graphs.drift import profile_of
from dask_strata.index.row_features import RowFeatureIndex
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.estimators.binner import QuantileBinner
from dask_strata.pipelines.jobs import binning, disk, reading, replay, store
from dask_strata.pipelines.jobs.batches import OpenBatches
from dask_strata.pipelines.jobs.counts import Counts, merged
from dask_strata.pipelines.jobs.keeper import Keeper
from dask_strata.pipelines.jobs.merges import merge_names, total_of
from dask_strata.pipelines.jobs.output import Output
from dask_strata.pipelines.jobs.record import Record, failure, new_record
from dask_strata.pipelines.jobs.request import Request
from dask_strata.pipelines.jobs.state import FileBatch, JobState, make_plan
from dask_strata.pipelines.jobs.window import Span
from dask_strata.pipelines.plain import to_json
from dask_strata.pipelines.summaries import model_summary
from dask_strata.pipelines.views.report import report_page
from dask_strata.sources import own_output
from dask_strata.sources.delta.rewrites import rewritten
from dask_strata.sources.files import File, listed_folders

logger = urls.logger(__name__)


def perform(request: Request, session: Session) -> Record:
    """The run's record, whatever its status. A failure raises."""
    with _opened(request) as output:
        run = Run(request, output)
        try:
            run.perform(session)
        except Exception as error:
            run.record |= {"status": "failed", "error": failure(error, run.names())}
            # A job that has never got as far as a draft is still being written, and leaves nothing.
            if not request.dry_run and (run.state.batches or "sketch" in run.record["seconds"]):
                try:
                    run.write_record(output.log)
                except OSError as problem:
                    logger.warning("The failed run is not in %s. %s", output.log, problem)
            raise
        run.finish_record()
        if not request.dry_run and (run.record["status"] != "unchanged" or run.record["drift"]):
            try:
                run.write_record(output.log)
            except OSError as error:
                message = f"The run ended, but is not in {output.log}. {error}"
                warnings.warn(urls.redacted(message), stacklevel=1)
        return run.record


def _opened(request: Request) -> AbstractContextManager[Output]:
    if "://" in (place := request.job.output):
        return store.opened(place)
    return (disk.untouched if request.dry_run else disk.locked)(Path(place))


class Run:
    def __init__(self, request: Request, output: Output) -> None:
        self.output, self.refit = output, request.refit
        self.dry_run, self.started = request.dry_run, monotonic()
        self.state = JobState(salt=output.run, fields=True)
        if output.has_published:
            self.state = JobState.load(output.needed("state"))
        if not self.state.fields:
            request = replace(request, job=request.job.with_whole_structs())
        self.job = request.job
        self.same_reading = self.state.reading_digest == self.job.reading_digest
        same = self.same_reading and self.state.ignored == self.job.stages.drift.ignored
        #: The stored batches and merges that can stand.
        self.usable = output.batch_names().intersection(self.state.stored) if same else set()
        listed = reading.job_files(self.job, self.state.files, same_reading=self.same_reading)
        self.keeper = Keeper(request, self.state, listed, output.started)
        self._plan()
        self.record = new_record(request, output, listed, self.plan)
        self.record["seconds"]["list"] = monotonic() - self.started
        #: All the files, once they are counted.
        self.total: Counts | None = None
        self._written = "", ""
        self.frozen: QuantileBinner | None = None

    def _plan(self) -> None:
        """Begin an attempt, on the files in the window that are not held back."""
        admitted, listed = self.keeper.admitted, self.keeper.files
        span = Span.of(self.job.window, admitted, self.output.started)
        self.keeper.forget(span.holds)
        self.files = list(filter(span.holds, admitted))

        def has_left(name: str) -> bool:
            return not span.holds(listed[name]) if name in listed else span.has_passed(name)

        self.plan = make_plan(self.state, self.files, self.usable, has_left)
        if self.same_reading and self.plan.fresh and (self.plan.deleted or self.plan.changed):
            options = self.job.reader.get("storage_options") or {}
            self.plan = self.plan.with_rewrites(rewritten(self.files, self.state.known, options))
        #: What this attempt reads: the files to read again, and then the fresh ones.
        self.unread: list[OpenBatches] = []
        self._everything: Dataset | None = None
        self.keeper.begin(self.plan, self._history)

    @property
    def same_results(self) -> bool:
        same_files = self.plan.kept == self.state.batches and not self.plan.fresh
        return same_files and self.state.stages_digest == self.job.stages_digest and not self.refit

    @property
    def is_idle(self) -> bool:
        return self.same_results and not self.keeper.has_news

    @property
    def batches(self) -> list[FileBatch]:
        return [*self.plan.kept, *(batch for own in self.unread for batch in own.batches)]

    def perform(self, session: Session) -> None:
        """Make attempts until one holds no more files back."""
        keeper = self.keeper
        if self.is_idle:
            self.record["status"] = "drifted" if keeper.is_silenced else keeper.status("unchanged")
            return
        session.join()
        with ExitStack() as stack:
            # A cluster starts only once the files have opened, so that a mistake costs no wait.
            working = cache(lambda: stack.enter_context(session.working()))
            while True:
                try:
                    self.open()
                    client = working()
                    self.record["workers"] = len(client.nthreads()) if client else 0
                    with nullcontext() if self.dry_run else self.output.drafting(self.state.stored):
                        if self._attempt():
                            return
                except StrataError as error:
                    if not keeper.blames(error, self._published):
                        raise
                self._plan()

    def open(self) -> None:
        """Find the mistakes that footers and stored settings can show."""
        with self._stage("open"):
            refits = self.refit and self.job.stages.bin
            self.frozen = None if refits else binning.frozen_bins(self.job, self.output)
            number = max((batch.number for batch in self.state.batches), default=0) + 1
            for files in filter(None, (self.plan.again, self.plan.fresh)):
                whole = len(files) == len(self.files)
                self.unread.append(OpenBatches.new(self.job, files, number, whole=whole))
                number += len(self.unread[-1].batches)
            train = self.job.stages.train
            if not self.same_reading or (train and not (train.warm_start or self.same_results)):
                self.everything()

    def everything(self) -> Dataset:
        if self._everything is None:
            known = len(self.unread) == 1 and not self.plan.kept
            self._everything = self.unread[0].uncut if known else self._open(self.files)
        return self._everything

    def _attempt(self) -> bool:
        """False if the keeper has held files back, so that the plan is to be made again."""
        keeper = self.keeper
        with self._stage("sketch"):
            total, new = self._count()
        self.total = total
        with self._stage("drift"):
            verdict = keeper.decide(total, new, self._rows_to_stay())
        if verdict == "again":
            return False
        self.record["inputs"]["read_again"] = [file.name for file in self.plan.again]
        self.record["inputs"]["left"] = self.plan.left
        status = "drifted" if verdict == "refuse" else keeper.status("published")
        if verdict == "refuse" or self.dry_run or self.is_idle:
            self.record["status"] = status
            return True
        state = self._draft(total, new)
        self.record["status"] = status
        self.write_record(self.output.draft)
        self.output.publish(state.stored)
        return True

    def _draft(self, total: Counts, new: Counts | None) -> JobState:
        job, draft = self.job, self.output.draft
        total.save(draft)
        self.keeper.learnt.save(draft / "history")
        typical_codes, digest = [], job.training_digest(total.index.features)
        if self.frozen:
            self.output.carry("binner")
        if job.stages.bin:
            with self._stage("bin"):
                typical_codes = self._bin(total, job.stages.bin.n_bins)
        if job.stages.train:
            self._learn(total, new, is_same_model=digest == self.state.training_digest)
        stored = self.usable | {path.name for path in draft.glob("batches/*")}
        state = replace(
            self.state,
            batches=self.batches,
            reading_digest=job.reading_digest,
            stages_digest=job.stages_digest,
            ignored=job.stages.drift.ignored,
            typical_codes=typical_codes,
            gate=self.keeper.memory,
            merges=[name for name in merge_names(self.plan.kept) if name in stored],
            training_digest=digest,
        )
        state.save(draft / "state")
        for results in ("codes", "predictions"):
            if (folder := draft / results).exists():
                own_output.mark(str(folder), folder, listed_folders(self.files))
        return state

    def finish_record(self) -> None:
        if "total" not in self.record["seconds"]:
            self.keeper.report(self.record)
            self.record["seconds"]["total"] = monotonic() - self.started

    def write_record(self, folder: storage.PathLike) -> None:
        self.finish_record()
        if (text := to_json(self.record)) != self._written[0]:
            self._written = text, report_page(self.record, self.keeper.comparison or self.total)
        for name, content in zip(("record.json", "report.html"), self._written, strict=True):
            storage.write_file(f"{folder}/{name}", content.encode())

    def names(self) -> list[str]:
        """Of the files, and of the columns that are known so far."""
        columns = [*self.job.carried, *(self.job.columns or ())]
        columns += [name for own in self.unread for name in own.data.columns]
        return [*(file.name for file in self.files), *map(repr, columns)]

    def _open(self, files: Sequence[File]) -> Dataset:
        return reading.open_files(self.job, files, whole=len(files) == len(self.files))

    def _published(self) -> Counts | None:
        return Counts.found_by(self.output.published) if self.same_reading else None

    def _history(self) -> Measures:
        if not self.same_reading:
            return Measures.empty()
        return Measures.load(self.output.needed("history"))

    def _rows_to_stay(self) -> int:
        """The published rows that have not left the window, or 0 if none of those can be lost."""
        if sum(len(b.files) for b in self.plan.kept) + len(self.plan.left) == len(self.keeper.seen):
            return 0
        index, left = RowFeatureIndex.load(self.output.needed("index")), set(self.plan.left)
        rows = reading.rows_by_file(index, left)
        return index.n_rows - sum(rows[name] for name in left)

    def _count(self) -> tuple[Counts, Counts | None]:
        """The counts of all the files that there now are, and of those that were compared."""
        total, new, new_rows = self._kept_counts(), None, 0
        if self.plan.compacted and (published := self._published()):
            files = [*self.plan.compacted, *self.plan.fresh]
            data = reading.open_files(self.job, files, whole=False)
            parts = [[file.name for file in files]]
            [profile] = self.keeper.compare(data, parts, published, self._counts_of)
            new = reading.counts_of(self.job, data, profile)
        for own in self.unread:
            is_fresh = bool(self.plan.fresh) and own is self.unread[-1]
            # If every file was replaced, drift is measured against what they replaced.
            earlier = (total or self._published()) if is_fresh and not new else None
            found = self._read(own, earlier)
            if earlier and total:
                reading.check_types(self.job, self.files, total, found)
            new, new_rows = found if earlier else new, found.index.n_rows * is_fresh
            total = total.merge(found) if total else found
        assert total is not None
        new_rows = new.index.n_rows if new else new_rows
        self.record |= {"rows": total.index.n_rows, "new_rows": new_rows}
        self.record |= {"feature_sets": total.index.n_feature_sets}
        return total, new

    def _read(self, own: OpenBatches, earlier: Counts | None) -> Counts:
        """Store each batch, and give their sum. Files are judged if there are `earlier` ones."""
        if earlier:
            profiles = self.keeper.compare(own.data, own.parts, earlier, self._counts_of)
        else:
            profiles = self.keeper.read(own.data, own.parts)
        each = own.counts(self.job, profiles)
        if not self.dry_run:
            for batch, counts in zip(own.batches, each, strict=True):
                counts.save(self.output.draft / "batches" / batch.name)
        return merged(each)

    def _counts_of(self, names: Collection[str]) -> Counts:
        """Of the published files of one partition, which late ones join."""
        own = [batch for batch in self.plan.kept if not batch.files.keys().isdisjoint(names)]
        found = [Counts.load(self.output.batch(batch.name)) for batch in own]
        if again := [file for file in self.plan.again if file.name in names]:
            data = reading.open_files(self.job, again, whole=False)
            profile = profile_of(
                feed_for(data), reading.watched_in(self.job, data, self.state.salt)
            )
            found.append(reading.counts_of(self.job, data, profile))
        return merged(found)

    def _kept_counts(self) -> Counts | None:
        if self.plan.kept and self.plan.kept == self.state.batches:
            return self._published()
        saves = bool(self.job.window) and not self.dry_run
        return total_of(self.output, self.plan.kept, self.usable, saves=saves)

    def _bin(self, total: Counts, n_bins: int) -> list[str]:
        """Write the codes, and name the files of them that have every type."""
        if not (binner := self.frozen):
            binner = binning.fitted_bins(total, n_bins)
            binner.save(self.output.draft / "binner")
        names = total.sketch.columns
        unbinned = list(names[~names.isin(binner.n_bins_.index)])
        pending, carried = list(self.unread), set()
        if self.frozen and self.output.published("codes"):
            carried = {batch.name for batch in self.plan.kept}
        elif kept := self.plan.kept:
            files = [self.keeper.files[name] for batch in kept for name in batch.files]
            pending.append(OpenBatches.of(kept, self._open(files)))
        self.record["bins"] = {"fitted": not self.frozen, "n_bins": n_bins, "unbinned": unbinned}
        return binning.write_codes(self.output, binner, carried, pending, self.state.typical_codes)

    def _learn(self, total: Counts, new: Counts | None, *, is_same_model: bool) -> None:
        job, output, stage = self.job, self.output, self.job.stages.train
        assert stage
        if self.same_results:
            # Only the keeper's memory has changed.
            for name in ["model", *["predictions"] * bool(job.stages.predict)]:
                output.carry(name)
            return
        from dask_strata.pipelines.jobs import training

        with self._stage("train"):
            path = (
                stage.warm_start and is_same_model and not self.refit and output.published("model")
            )
            model = training.load_learner(path) if path else None
            if model is not None and not self.record["new_rows"]:
                output.carry("model")
            else:
                data = self._with_sample(total, new, stage.random_state) if path else None
                model = training.fitted(job, data or self.everything(), model)
                model.save(output.draft / "model")
                facts = {"curve": model.history_["curve"], "warm_start": bool(path)}
                self.record["training"] = model_summary(model) | facts
        if job.stages.predict:
            with self._stage("predict"):
                folder = output.results("predictions")
                training.write_predictions(job, model, self.everything(), folder)

    def _with_sample(self, total: Counts, new: Counts | None, seed: int) -> Dataset:
        """The sample differs from night to night, and is the same for a run that is repeated."""
        files = [*self.plan.compacted, *self.plan.fresh]
        names = {file.name for file in files}
        rows = reading.rows_by_file(total.index, self.keeper.files)
        rows |= reading.rows_by_file((new or total).index, names)
        old = [file for file in self.files if file.name not in names]
        return replay.with_sample(self.job, files, old, rows, [seed, self.batches[-1].number])

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        started = monotonic()
        try:
            yield
        finally:
            seconds = self.record["seconds"]
            seconds[name] = seconds.get(name, 0) + monotonic() - started
