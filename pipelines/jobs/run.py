"""One run of a job, stage by stage. Nothing but `Output.publish` changes what readers see."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

from dask_strata import storage
from dask_strata.drift.gate import Finding
from dask_strata.drift.limits import FEWEST_FILES
from dask_strata.drift.measures import Measures
from dask_strata.errors import InvalidValueError, listing
from dask_strata.graphs.drift import judged, learnt, profile_of
from dask_strata.graphs.io.writing import write_parts
from dask_strata.index.row_features import RowFeatureIndex
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.estimators.binner import QuantileBinner
from dask_strata.pipelines.jobs import reading
from dask_strata.pipelines.jobs.counts import Counts, merged
from dask_strata.pipelines.jobs.drift import (
    Comparison,
    check_names,
    drift_record,
    gate_for,
    lost_rows,
)
from dask_strata.pipelines.jobs.output import Output, locked
from dask_strata.pipelines.jobs.record import Record, failure, new_record
from dask_strata.pipelines.jobs.spec import JobSpec, read_job
from dask_strata.pipelines.jobs.state import FileBatch, JobState, make_plan, stamp
from dask_strata.pipelines.jobs.upgrade import upgrade
from dask_strata.pipelines.plain import to_json
from dask_strata.pipelines.sketching import narrowed
from dask_strata.pipelines.summaries import model_summary
from dask_strata.pipelines.views.report import report_page
from dask_strata.sources import own_output
from dask_strata.sources.delta.rewrites import rewritten
from dask_strata.sources.files import File, listed_folders

logger = logging.getLogger(__name__)


def run_job(path: Path, session: Session, *, refit: bool, accept_drift: bool) -> Record:
    """The run's record, whose status is published, unchanged or drifted. A failure raises."""
    job = read_job(path)
    if refit and not job.stages.bin:
        raise InvalidValueError(f"--refit fits the bins again, but {path} has no bin stage.")
    if job.stages.train:
        session.needs("torch")
    with locked(Path(job.output)) as output:
        run = Run(path, job, output, refit)
        if run.idle:
            run.record["status"] = "unchanged"
            return run.record
        try:
            session.join()
            run.open()
            names = ([batch.name for batch in own] for own in (run.state.batches, run.batches))
            with output.drafting(*names), session.working() as client:
                run.record["workers"] = len(client.nthreads()) if client else 0
                run.perform(accept_drift)
        except Exception as error:
            run.record |= {"status": "failed", "error": failure(error, run.names())}
            # A job that has never got as far as a draft is still being written, and leaves nothing.
            if output.previous or "sketch" in run.record["seconds"]:
                try:
                    run.write_record(output.log)
                except OSError as problem:
                    logger.warning("The failed run is not in %s. %s", output.log, problem)
            raise
        try:
            run.write_record(output.log)
        except OSError as error:
            warnings.warn(f"The run ended, but is not in {output.log}. {error}", stacklevel=1)
        return run.record


class Run:
    def __init__(self, path: Path, job: JobSpec, output: Output, refit: bool) -> None:
        self.job, self.output, self.refit = job, output, refit
        self.started = monotonic()
        self.state = JobState(salt=output.run)
        if output.previous:
            upgrade(output, output.previous)
            self.state = JobState.load(output.previous / "state")
        self.files = reading.job_files(job)
        self.same_reading = self.state.reading_digest == job.reading_digest
        self.plan = make_plan(self.state, self.files, self._usable_batches())
        if self.same_reading and self.plan.fresh and (self.plan.deleted or self.plan.changed):
            options = job.reader.get("storage_options") or {}
            self.plan = self.plan.with_rewrites(rewritten(self.files, self.state.known, options))
        self.record = new_record(path, job, output, self.files, self.plan)
        self.record["seconds"]["list"] = monotonic() - self.started
        #: The batches that this run reads, with their data.
        self.unread: list[tuple[FileBatch, Dataset]] = []
        #: How the recent files differed from those before them.
        self.history = Measures.empty()
        #: What the report draws.
        self.shown: Comparison | Counts | None = None
        self._written = "", ""
        self.frozen: QuantileBinner | None = None

    @property
    def idle(self) -> bool:
        same_files = self.plan.kept == self.state.batches and not self.plan.fresh
        return same_files and self.state.stages_digest == self.job.stages_digest and not self.refit

    @property
    def batches(self) -> list[FileBatch]:
        return [*self.plan.kept, *(batch for batch, _ in self.unread)]

    def open(self) -> None:
        """Find the mistakes that footers and stored settings can show."""
        with self._stage("open"):
            self._load_bins()
            number = max((batch.number for batch in self.state.batches), default=0)
            for files in filter(None, (self.plan.again, self.plan.fresh)):
                number += 1
                batch = FileBatch(number, {file.name: stamp(file) for file in files})
                self.unread.append((batch, self._open(files)))
            if self.job.stages.train or not self.same_reading:
                known = len(self.unread) == 1 and not self.plan.kept
                self.everything = self.unread[0][1] if known else self._open(self.files)

    def perform(self, accept_drift: bool) -> None:
        stage, draft = self.job.stages.drift, self.output.draft
        with self._stage("sketch"):
            total, comparison = self._count()
        check_names(stage, total.inventory, *([comparison.earlier.inventory] if comparison else []))
        history = comparison.gate.history if comparison else self.history
        self.record["learning"] = {"files": len(history.rows), "needed": FEWEST_FILES}
        self.shown = comparison or total
        overall = [] if comparison else self._among_themselves(total)
        if self.plan.kept != self.state.batches:
            published = RowFeatureIndex.load(self.output.current / "index").n_rows
            overall += lost_rows(stage, published, total.index.n_rows)
        if comparison or overall:
            with self._stage("drift"):
                self.record["drift"] = drift = drift_record(self.job, comparison, overall)
            if drift["breaches"] and stage.action == "refuse" and not accept_drift:
                self.record["status"] = "drifted"
                return
        total.save(draft)
        self.history.save(draft / "history")
        typical_codes = []
        if self.job.stages.bin:
            with self._stage("bin"):
                typical_codes = self._bin(total, self.job.stages.bin.n_bins)
        elif self.frozen:
            self.output.carry("binner")
        self._learn()
        digests = self.job.reading_digest, self.job.stages_digest
        state = JobState(self.state.salt, self.batches, *digests, stage.ignored, typical_codes)
        state.save(draft / "state")
        for results in ("codes", "predictions"):
            if (folder := draft / results).exists():
                own_output.mark(str(folder), folder, listed_folders(self.files))
        self.record["status"] = "published"
        self.write_record(draft)
        self.output.publish()

    def write_record(self, folder: Path) -> None:
        self.record["seconds"].setdefault("total", monotonic() - self.started)
        if (text := to_json(self.record)) != self._written[0]:
            self._written = text, report_page(self.record, self.shown)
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

    def _count(self) -> tuple[Counts, Comparison | None]:
        """The counts of all the files that there now are, and how the new ones compare."""
        if self.same_reading:
            self.history = Measures.load(self.output.current / "history")
        total, comparison = self._kept_counts(), None
        if self.plan.compacted:
            new = reading.open_files(
                self.job, [*self.plan.compacted, *self.plan.fresh], whole=False
            )
            comparison = self._compare(new, Counts.load(self.output.current))
        for batch, data in self.unread:
            earlier = total
            if not earlier and self.same_reading and not self.plan.again:
                # Every file was replaced, so drift is measured against what they replaced.
                earlier = Counts.load(self.output.current)
            if earlier and self.plan.fresh and batch is self.unread[-1][0] and not comparison:
                comparison = self._compare(data, earlier)
                found = comparison.new
                if total:
                    reading.check_types(self.job, self.files, total, found)
            else:
                found = self._read(data)
            found.save(self.output.draft / "batches" / batch.name)
            total = total.merge(found) if total else found
        assert total is not None
        new_rows = found.index.n_rows if self.plan.fresh else 0
        new_rows = comparison.new.index.n_rows if comparison else new_rows
        self.record |= {"rows": total.index.n_rows, "new_rows": new_rows}
        self.record |= {"feature_sets": total.index.n_feature_sets}
        return total, comparison

    def _read(self, data: Dataset) -> Counts:
        """Files that are not judged. They become the history if that makes it longer."""
        feed, watched = feed_for(data), reading.watched_in(self.job, data, self.state.salt)
        if self.plan.kept or len(self.history.rows) >= len(feed.files):
            return reading.counts_of(self.job, data, profile_of(feed, watched))
        profile, self.history = learnt(feed, watched)
        return reading.counts_of(self.job, data, profile)

    def _compare(self, data: Dataset, earlier: Counts) -> Comparison:
        gate = gate_for(self.job.stages.drift, earlier, self.history)
        watched = reading.watched_in(self.job, data, self.state.salt)
        profile, judgement = judged(feed_for(data), watched, gate)
        found = Comparison(earlier, reading.counts_of(self.job, data, profile), gate, judgement)
        self.history = found.history
        return found

    def _among_themselves(self, total: Counts) -> list[Finding]:
        """Breaches of written limits in new files that have no earlier ones, from a second read."""
        stage = self.job.stages.drift
        if len(self.plan.fresh) < 2 or not stage.is_written:
            return []
        _, data = self.unread[-1]
        gate = gate_for(stage.model_copy(update={"limits": None}), total, self.history)
        watched = reading.watched_in(self.job, data, self.state.salt)
        _, judgement = judged(feed_for(data), watched, gate)
        return [finding for finding in judgement.findings if finding.enforced]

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
            self.record["seconds"][name] = monotonic() - started
