"""One run of a job, stage by stage. Nothing but `Output.publish` changes what readers see."""

import logging
import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from time import monotonic

from dask_strata import storage
from dask_strata.drift.measures import Measures
from dask_strata.errors import InvalidValueError, StrataError, listing
from dask_strata.graphs.drift import profile_of
from dask_strata.graphs.io.writing import write_parts
from dask_strata.index.row_features import RowFeatureIndex
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.estimators.binner import QuantileBinner
from dask_strata.pipelines.jobs import reading
from dask_strata.pipelines.jobs.counts import Counts, merged
from dask_strata.pipelines.jobs.keeper import Keeper
from dask_strata.pipelines.jobs.output import Output, locked
from dask_strata.pipelines.jobs.record import Record, failure, new_record
from dask_strata.pipelines.jobs.request import Request
from dask_strata.pipelines.jobs.state import KIND, VERSION, FileBatch, JobState, make_plan, stamp
from dask_strata.pipelines.jobs.upgrade import upgrade
from dask_strata.pipelines.plain import to_json
from dask_strata.pipelines.sketching import narrowed
from dask_strata.pipelines.summaries import model_summary
from dask_strata.pipelines.views.report import report_page
from dask_strata.sources import own_output
from dask_strata.sources.delta.rewrites import rewritten
from dask_strata.sources.files import File, listed_folders

logger = logging.getLogger(__name__)


def perform(request: Request, session: Session) -> Record:
    """The run's record, whatever its status. A failure raises."""
    folder = Path(request.job.output)
    with nullcontext(Output(folder)) if request.dry_run else locked(folder) as output:
        run = Run(request, output)
        try:
            run.perform(session)
        except Exception as error:
            run.record |= {"status": "failed", "error": failure(error, run.names())}
            # A job that has never got as far as a draft is still being written, and leaves nothing.
            if not request.dry_run and (output.previous or "sketch" in run.record["seconds"]):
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
                warnings.warn(f"The run ended, but is not in {output.log}. {error}", stacklevel=1)
        return run.record


class Run:
    def __init__(self, request: Request, output: Output) -> None:
        self.job, self.output, self.refit = request.job, output, request.refit
        self.dry_run, self.started = request.dry_run, monotonic()
        self.state = JobState(salt=output.run)
        if output.previous:
            if not self.dry_run:
                upgrade(output, output.previous)
            elif storage.load(output.previous / "state", KIND, VERSION).version < VERSION:
                raise InvalidValueError(
                    f"{output.folder} is of an earlier release, and a dry run may not upgrade it. "
                    "Run the job once."
                )
            self.state = JobState.load(output.previous / "state")
        self.same_reading = self.state.reading_digest == self.job.reading_digest
        listed = reading.job_files(self.job)
        self.keeper = Keeper(request, self.state, listed, output.started)
        self._plan()
        self.record = new_record(request, output, listed, self.plan)
        self.record["seconds"]["list"] = monotonic() - self.started
        #: All the files, once they are counted.
        self.total: Counts | None = None
        self._written = "", ""
        self.frozen: QuantileBinner | None = None

    def _plan(self) -> None:
        """Begin an attempt, on the files that are not held back."""
        self.files = self.keeper.admitted
        self.plan = make_plan(self.state, self.files, self._usable_batches())
        if self.same_reading and self.plan.fresh and (self.plan.deleted or self.plan.changed):
            options = self.job.reader.get("storage_options") or {}
            self.plan = self.plan.with_rewrites(rewritten(self.files, self.state.known, options))
        #: The batches that this attempt reads, with their data.
        self.unread: list[tuple[FileBatch, Dataset]] = []
        self.keeper.begin(self.plan, self._history)

    @property
    def same_results(self) -> bool:
        same_files = self.plan.kept == self.state.batches and not self.plan.fresh
        return same_files and self.state.stages_digest == self.job.stages_digest and not self.refit

    @property
    def batches(self) -> list[FileBatch]:
        return [*self.plan.kept, *(batch for batch, _ in self.unread)]

    def perform(self, session: Session) -> None:
        """Make attempts until one holds no more files back."""
        keeper = self.keeper
        if self.same_results:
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
                    names = ([b.name for b in own] for own in (self.state.batches, self.batches))
                    with nullcontext() if self.dry_run else self.output.drafting(*names):
                        if self._attempt():
                            return
                except StrataError as error:
                    if not keeper.blames(error, self._published):
                        raise
                self._plan()

    def open(self) -> None:
        """Find the mistakes that footers and stored settings can show."""
        with self._stage("open"):
            self._load_bins()
            number = max((batch.number for batch in self.state.batches), default=0)
            for files in filter(None, (self.plan.again, self.plan.fresh)):
                number += 1
                batch = FileBatch(number, {file.name: stamp(file) for file in files})
                self.unread.append((batch, self._open(files)))
            if (self.job.stages.train and not self.same_results) or not self.same_reading:
                known = len(self.unread) == 1 and not self.plan.kept
                self.everything = self.unread[0][1] if known else self._open(self.files)

    def _attempt(self) -> bool:
        """False if the keeper has held files back, so that the plan is to be made again."""
        keeper, published = self.keeper, 0
        with self._stage("sketch"):
            total, new = self._count()
        self.total = total
        if self.plan.kept != self.state.batches:
            published = RowFeatureIndex.load(self.output.current / "index").n_rows
        with self._stage("drift"):
            verdict = keeper.decide(total, new, published)
        if verdict == "again":
            return False
        self.record["inputs"]["read_again"] = [file.name for file in self.plan.again]
        status = "drifted" if verdict == "refuse" else keeper.status("published")
        if verdict == "refuse" or self.dry_run or (self.same_results and not keeper.has_news):
            self.record["status"] = status
            return True
        draft = self.output.draft
        total.save(draft)
        keeper.learnt.save(draft / "history")
        typical_codes = []
        if self.job.stages.bin:
            with self._stage("bin"):
                typical_codes = self._bin(total, self.job.stages.bin.n_bins)
        elif self.frozen:
            self.output.carry("binner")
        self._learn()
        digests = self.job.reading_digest, self.job.stages_digest
        ignored = self.job.stages.drift.ignored
        state = JobState(
            self.state.salt, self.batches, *digests, ignored, typical_codes, keeper.memory
        )
        state.save(draft / "state")
        for results in ("codes", "predictions"):
            if (folder := draft / results).exists():
                own_output.mark(str(folder), folder, listed_folders(self.files))
        self.record["status"] = status
        self.write_record(draft)
        self.output.publish()
        return True

    def finish_record(self) -> None:
        if "total" not in self.record["seconds"]:
            self.keeper.report(self.record)
            self.record["seconds"]["total"] = monotonic() - self.started

    def write_record(self, folder: Path) -> None:
        self.finish_record()
        if (text := to_json(self.record)) != self._written[0]:
            self._written = text, report_page(self.record, self.keeper.comparison or self.total)
        for name, content in zip(("record.json", "report.html"), self._written, strict=True):
            storage.write_file(folder / name, content.encode())

    def names(self) -> list[str]:
        """Of the files, and of the columns that are known so far."""
        columns = [*self.job.carried, *(self.job.columns or ())]
        columns += [name for _, data in self.unread for name in data.columns]
        return [*(file.name for file in self.files), *map(repr, columns)]

    def _open(self, files: Sequence[File]) -> Dataset:
        return reading.open_files(self.job, files, whole=len(files) == len(self.files))

    def _load_bins(self) -> None:
        previous, stage = self.output.previous, self.job.stages.bin
        if previous and (previous / "binner").exists() and not self.refit:
            self.frozen = QuantileBinner.load(previous / "binner")
            if stage and stage.n_bins != self.frozen.n_bins:
                raise InvalidValueError(
                    f"n_bins is {stage.n_bins}, but the frozen bins were fitted with "
                    f"{self.frozen.n_bins}. Set it back, or run once with --refit."
                )
            if stage and (lost := self.job.not_features(self.frozen.n_bins_.index)):
                raise InvalidValueError(
                    f"The frozen bins are also for {listing(lost)}, which the job no longer takes "
                    "as a feature. Set it back, or run once with --refit."
                )

    def _usable_batches(self) -> set[str]:
        same = self.same_reading and self.state.ignored == self.job.stages.drift.ignored
        return self.output.batch_names() if same else set()

    def _published(self) -> Counts | None:
        return Counts.load(self.output.current) if self.same_reading else None

    def _history(self) -> Measures:
        path = self.output.current / "history"
        return Measures.load(path) if self.same_reading else Measures.empty()

    def _count(self) -> tuple[Counts, Counts | None]:
        """The counts of all the files that there now are, and of those that were compared."""
        total, new = self._kept_counts(), None
        if self.plan.compacted:
            data = self._open_some([*self.plan.compacted, *self.plan.fresh])
            new = self._read(data, self._published())
        for batch, data in self.unread:
            earlier = total
            if not earlier and not self.plan.again:
                # Every file was replaced, so drift is measured against what they replaced.
                earlier = self._published()
            if earlier and self.plan.fresh and batch is self.unread[-1][0] and not new:
                found = new = self._read(data, earlier)
                if total:
                    reading.check_types(self.job, self.files, total, found)
            else:
                found = self._read(data)
            if not self.dry_run:
                found.save(self.output.draft / "batches" / batch.name)
            total = total.merge(found) if total else found
        assert total is not None
        new_rows = (new or found).index.n_rows if new or self.plan.fresh else 0
        self.record |= {"rows": total.index.n_rows, "new_rows": new_rows}
        self.record |= {"feature_sets": total.index.n_feature_sets}
        return total, new

    def _read(self, data: Dataset, earlier: Counts | None = None) -> Counts:
        """The files are judged if there are `earlier` ones."""
        parts = [[file.name for file in feed_for(data).files]]
        if earlier:
            [profile] = self.keeper.compare(data, parts, earlier, self._counts_of)
        else:
            [profile] = self.keeper.read(data, parts)
        return reading.counts_of(self.job, data, profile)

    def _counts_of(self, names: Collection[str]) -> Counts:
        """Of the published files of one partition, which late ones join."""
        data = self._open_some([file for file in self.files if file.name in names])
        watched = reading.watched_in(self.job, data, self.state.salt)
        return reading.counts_of(self.job, data, profile_of(feed_for(data), watched))

    def _open_some(self, files: Sequence[File]) -> Dataset:
        return reading.open_files(self.job, files, whole=False)

    def _kept_counts(self) -> Counts | None:
        names = [batch.name for batch in self.plan.kept]
        if names and self.plan.kept == self.state.batches:
            return Counts.load(self.output.current)
        return merged(Counts.load(self.output.batches / name) for name in names)

    def _bin(self, total: Counts, n_bins: int) -> list[str]:
        """Write the codes, and name the files of them that have every type."""
        sketch = total.sketch
        # Bins for a column without values would turn all of its later values into missing ones.
        filled = narrowed(sketch, total.filled) if total.index.n_rows else sketch
        binner = self.frozen or QuantileBinner.from_sketch(filled, n_bins=n_bins)
        binner.save(self.output.draft / "binner")
        pending, codes, typical = list(self.unread), self.output.draft / "codes", []
        if self.frozen and (self.output.current / "codes").exists():
            kept = {batch.name for batch in self.plan.kept}
            self.output.carry_codes(lambda name: name.partition("-")[0] in kept)
            if all(name.partition("-")[0] in kept for name in self.state.typical_codes):
                typical = self.state.typical_codes
        else:
            listed = {file.name: file for file in self.files}
            pending += [(b, self._open([listed[name] for name in b.files])) for b in self.plan.kept]
        for batch, data in pending:
            write_parts(feed_for(binner.transform(data)), str(codes), batch.name)
        added = [f"{batch.name}-000000.parquet" for batch, _ in pending]
        typical = reading.checked_codes(codes, [*typical, *added] if typical else os.listdir(codes))
        unbinned = list(sketch.columns[~sketch.columns.isin(binner.n_bins_.index)])
        self.record["bins"] = {"fitted": not self.frozen, "n_bins": n_bins, "unbinned": unbinned}
        return typical

    def _learn(self) -> None:
        job, draft = self.job, self.output.draft
        if not job.stages.train:
            return
        if self.same_results:
            # Only the keeper's memory has changed.
            for name in ["model", *["predictions"] * bool(job.stages.predict)]:
                self.output.carry(name)
            return
        from dask_strata.pipelines.estimators.tasks import learner_for, results_frame

        with self._stage("train"):
            settings = job.stages.train.model_dump()
            groups, _ = settings.pop("groups"), settings.pop("warm_start")
            data = reading.with_roles(job, self.everything, job.label, job.weights, groups)
            model = learner_for(**settings)
            model.fit(data, job.label, job.weights, groups=groups).save(draft / "model")
        self.record["training"] = {**model_summary(model), "curve": model.history_["curve"]}
        if stage := job.stages.predict:
            with self._stage("predict"):
                frame = results_frame(
                    model, self.everything, job.keep, stage.top_k, stage.quantiles
                )
                write_parts(feed_for(frame), str(draft / "predictions"))

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        started = monotonic()
        try:
            yield
        finally:
            seconds = self.record["seconds"]
            seconds[name] = seconds.get(name, 0) + monotonic() - started
