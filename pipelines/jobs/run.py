"""One run of a job, stage by stage. Nothing but `Output.publish` changes what readers see."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

from dask_strata import storage
from dask_strata.errors import InvalidValueError, listing
from dask_strata.graphs.io.writing import write_parts
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.estimators.binner import QuantileBinner
from dask_strata.pipelines.jobs import reading
from dask_strata.pipelines.jobs.drift import measure_drift
from dask_strata.pipelines.jobs.output import Output, locked
from dask_strata.pipelines.jobs.reading import Counts
from dask_strata.pipelines.jobs.record import Record, new_record
from dask_strata.pipelines.jobs.spec import JobSpec, read_job
from dask_strata.pipelines.jobs.state import FileBatch, JobState, make_plan, stamp
from dask_strata.pipelines.plain import to_json
from dask_strata.pipelines.sketching import Sketch, narrowed
from dask_strata.pipelines.summaries import model_summary
from dask_strata.pipelines.views.report import report_page
from dask_strata.sources import own_output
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
            with output.drafting(), session.working() as client:
                run.record["workers"] = len(client.nthreads()) if client else 0
                run.perform(accept_drift)
        except Exception as error:
            run.record |= {"status": "failed", "error": str(error) or type(error).__name__}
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
        self.state = JobState.load(output.previous / "state") if output.previous else JobState()
        self.files = reading.job_files(job)
        self.plan = make_plan(self.state, self.files, job.reading_digest)
        self.record = new_record(path, job, output, self.files, self.plan)
        self.record["seconds"]["list"] = monotonic() - self.started
        #: The batches that this run reads, with their data.
        self.unread: list[tuple[FileBatch, Dataset]] = []
        #: What the report draws.
        self.sketches: dict[str, Sketch] = {}
        self.frozen: QuantileBinner | None = None

    @property
    def idle(self) -> bool:
        same_files = self.plan.kept == self.state.batches and not self.plan.fresh
        return same_files and self.state.stages_digest == self.job.stages_digest and not self.refit

    def open(self) -> None:
        """Find the mistakes that footers and stored settings can show."""
        with self._stage("open"):
            self._load_bins()
            number = max((batch.number for batch in self.state.batches), default=0)
            for files in filter(None, (self.plan.again, self.plan.fresh)):
                number += 1
                batch = FileBatch(number, {file.name: stamp(file) for file in files})
                self.unread.append((batch, self._open(files)))
            same = self.state.reading_digest == self.job.reading_digest
            if self.job.stages.train or not same:
                known = len(self.unread) == 1 and not self.plan.kept
                self.everything = self.unread[0][1] if known else self._open(self.files)

    def perform(self, accept_drift: bool) -> None:
        with self._stage("sketch"):
            earlier, new, total = self._count()
        if earlier and new:
            with self._stage("drift"):
                limit = self.job.stages.drift.max_distance
                self.record["drift"] = drift = measure_drift(earlier, new, limit)
            self.sketches = {"earlier files": earlier.sketch, "new files": new.sketch}
            if drift["exceeded"] and not accept_drift:
                self.record["status"] = "drifted"
                return
        if self.job.stages.bin:
            with self._stage("bin"):
                self._bin(total, self.job.stages.bin.n_bins)
        elif self.frozen:
            self.output.carry("binner")
        self._learn()
        batches = [*self.plan.kept, *(batch for batch, _ in self.unread)]
        state = JobState(batches, self.job.reading_digest, self.job.stages_digest)
        state.save(self.output.draft / "state")
        for results in ("codes", "predictions"):
            if (folder := self.output.draft / results).exists():
                own_output.mark(str(folder), folder, listed_folders(self.files))
        self.record["status"] = "published"
        self.write_record(self.output.draft)
        self.output.publish()

    def write_record(self, folder: Path) -> None:
        self.record["seconds"].setdefault("total", monotonic() - self.started)
        storage.write_file(folder / "record.json", to_json(self.record).encode())
        storage.write_file(folder / "report.html", report_page(self.record, self.sketches).encode())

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

    def _count(self) -> tuple[Counts | None, Counts | None, Counts]:
        """The counts of the earlier files, of the new ones, and of all that there now are."""
        parts, new = self._kept_counts(), None
        for batch, data in self.unread:
            parts.append(reading.count(self.job, data))
            parts[-1].save(self.output.draft / "batches" / batch.name)
        if self.plan.fresh:
            new = parts.pop()
        earlier = reading.merged(parts)
        if earlier and new:
            reading.check_types(self.job, self.files, earlier, new)
        total = reading.merged([counts for counts in (earlier, new) if counts])
        assert total is not None
        total.save(self.output.draft)
        self.sketches = {"all files": total.sketch}
        self.record |= {"rows": total.index.n_rows, "new_rows": new.index.n_rows if new else 0}
        self.record |= {"feature_sets": total.index.n_feature_sets}
        if not earlier and self.state.reading_digest == self.job.reading_digest:
            # Every file was replaced, so drift is measured against what they replaced.
            earlier = Counts.load(self.output.current)
        return earlier, new, total

    def _kept_counts(self) -> list[Counts]:
        folders = [Path("batches", batch.name) for batch in self.plan.kept]
        for folder in folders:
            self.output.carry(folder)
        if folders and self.plan.kept == self.state.batches:
            return [Counts.load(self.output.current)]
        total = reading.merged(Counts.load(self.output.current / folder) for folder in folders)
        return [total] if total else []

    def _bin(self, total: Counts, n_bins: int) -> None:
        sketch = total.sketch
        # Bins for a column without values would turn all of its later values into missing ones.
        filled = narrowed(sketch, total.filled) if total.index.n_rows else sketch
        binner = self.frozen or QuantileBinner.from_sketch(filled, n_bins=n_bins)
        binner.save(self.output.draft / "binner")
        pending, codes = list(self.unread), self.output.draft / "codes"
        if self.frozen and (self.output.current / "codes").exists():
            kept = {batch.name for batch in self.plan.kept}
            for part in (self.output.current / "codes").iterdir():
                if part.name.partition("-")[0] in kept:
                    self.output.carry(Path("codes", part.name))
        else:
            listed = {file.name: file for file in self.files}
            pending += [(b, self._open([listed[name] for name in b.files])) for b in self.plan.kept]
        for batch, data in pending:
            write_parts(feed_for(binner.transform(data)), str(codes), batch.name)
        reading.check_codes(codes)
        unbinned = list(sketch.columns[~sketch.columns.isin(binner.n_bins_.index)])
        self.record["bins"] = {"fitted": not self.frozen, "n_bins": n_bins, "unbinned": unbinned}

    def _learn(self) -> None:
        job, draft = self.job, self.output.draft
        if not job.stages.train:
            return
        from dask_strata.pipelines.estimators.classifier import ShardedClassifier, prediction_frame

        with self._stage("train"):
            data = reading.with_roles(job, self.everything, job.label, job.weights)
            model = ShardedClassifier(**job.stages.train.model_dump())
            model.fit(data, job.label, sample_weight=job.weights).save(draft / "model")
        self.record["training"] = {**model_summary(model), "curve": model.history_["curve"]}
        if job.stages.predict:
            with self._stage("predict"):
                frame = prediction_frame(
                    model, self.everything, keep=job.keep, k=job.stages.predict.top_k
                )
                write_parts(feed_for(frame), str(draft / "predictions"))

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        started = monotonic()
        try:
            yield
        finally:
            self.record["seconds"][name] = monotonic() - started
