"""Which of a job's files may be published, and the memory of those that are held back.

A run is a series of attempts. Each plans on the `admitted` files, and the keeper judges the new
ones. If it holds any back, the next attempt goes without them. So what is published, the learnt
limits too, is just what it would be if the held files were not there.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import pandas as pd

from dask_strata.drift.gate import MOST_REASONS, Finding, Gate, Judgement
from dask_strata.drift.limits import FEWEST_FILES
from dask_strata.drift.measures import Delivery, Measures
from dask_strata.drift.profile import DataProfile
from dask_strata.errors import UnknownColumnError
from dask_strata.graphs.drift import Parts, judged, learnt, profiles_of
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.jobs import faults, reading
from dask_strata.pipelines.jobs.counts import Counts
from dask_strata.pipelines.jobs.deliveries import (
    check_per,
    dated_ahead,
    deliveries,
    named,
    partition_keys,
    written_at,
)
from dask_strata.pipelines.jobs.drift import (
    Comparison,
    check_names,
    drift_record,
    gate_for,
    lost_rows,
    plain,
)
from dask_strata.pipelines.jobs.record import Record
from dask_strata.pipelines.jobs.request import Request
from dask_strata.pipelines.jobs.state import JobState, Plan, Stamp, stamp
from dask_strata.pipelines.jobs.window import moment
from dask_strata.sources.files import File

#: The counts of the batches that hold the named files.
CountsOf = Callable[[Collection[str]], Counts]
Verdict = Literal["publish", "refuse", "again"]
MOST_SHORTCUTS = 3


class Keeper:
    """For one run. `files` are all that are listed."""

    def __init__(
        self, request: Request, state: JobState, files: Sequence[File], now: datetime
    ) -> None:
        self.request, self.job, self.stage = request, request.job, request.job.stages.drift
        self.state, self.now, self.files = state, now, {file.name: file for file in files}
        check_per(files, self.stage.per)
        self.seen = state.files
        unpublished = [file for file in files if self.seen.get(file.name) != stamp(file)]
        self.waiting = {own.name: own for own in deliveries(unpublished, self.stage.per)}
        self.was_held = {entry["name"]: entry for entry in state.gate.get("held", ())}
        self.accepted = self._accepted(self._waiting_in(self.was_held), strict=False)
        #: By the name of the delivery.
        self.held = {name: own for name, own in self.was_held.items() if self._stands(own)}
        if not self.admitted:
            # There is no version without files, so these are judged again, and refuse the run.
            self.held = {}
        self.came: str | None = state.gate.get("came")
        #: The first attempt's, which has all of the new files.
        self.comparison: Comparison | None = None
        self.overall: list[Finding] = []
        self.is_first = True
        self.n_failures = 0
        self.compacted: Sequence[File] = ()
        self._hold_undated()

    @property
    def admitted(self) -> list[File]:
        held = {name for entry in self.held.values() for name in entry["files"]}
        return [file for name, file in self.files.items() if name not in held]

    @property
    def memory(self) -> dict[str, Any]:
        """For the next run, as JSON."""
        return {"held": list(self.held.values()), "came": self.came}

    @property
    def has_news(self) -> bool:
        """Whether the memory has to be published, even if no counts have changed."""
        return any(self.was_held.get(name) != entry for name, entry in self.held.items())

    def forget(self, matters: Callable[[File], bool]) -> None:
        """Stop holding what no longer matters, since it has left the window."""
        self.held = {
            name: own
            for name, own in self.held.items()
            if any(matters(self.files[file]) for file in own["files"])
        }

    def begin(self, plan: Plan, history: Callable[[], Measures]) -> None:
        """Start an attempt."""
        self.plan, self.compacted, self._history = plan, plan.compacted, history
        self.new = deliveries([*plan.compacted, *plan.fresh], self.stage.per)
        self.history: Measures | None = None
        self.judged: tuple[Counts, Gate, Judgement] | None = None
        if self.is_first:
            self.accepted |= self._accepted([*self._waiting_in(self.held), *self.new], strict=True)
            self._note_arrivals([*plan.compacted, *plan.fresh])
            self.is_first = False

    def read(self, data: Dataset, parts: Parts) -> list[DataProfile]:
        """Each part of files that are not judged. They become the history if it grows by that."""
        feed, own = feed_for(data), deliveries(feed_for(data).files, self.stage.per)
        watched = reading.watched_in(self.job, data, self.state.salt)
        if self.plan.kept or len(self.learnt.rows) >= len(own):
            return profiles_of(feed, watched, parts)
        profiles, self.history = learnt(feed, watched, parts, own)
        return profiles

    def compare(
        self, data: Dataset, parts: Parts, earlier: Counts, counts_of: CountsOf
    ) -> list[DataProfile]:
        """Each part of the new files. `counts_of` is for the files that late ones join."""
        gate = gate_for(self.stage, earlier, self.learnt, self._dating)
        late, standing = {}, {name for batch in self.plan.kept for name in batch.files}
        standing |= {file.name for file in self.plan.again if file.name in self.seen}
        if partitions := {own.name for own in self.new if own.is_partition}:
            there = deliveries((self.files[name] for name in standing), self.stage.per)
            late = {
                own.name: counts_of(own.files).profile for own in there if own.name in partitions
            }
        watched = reading.watched_in(self.job, data, self.state.salt)
        profiles, judgement = judged(feed_for(data), watched, parts, gate, self.new, late)
        self.judged = earlier, gate, judgement
        self.history = Measures.joined([gate.history, judgement.measures])
        return profiles

    @property
    def learnt(self) -> Measures:
        """How the recent files differed from those before them, this attempt's too."""
        if self.history is None:
            self.history = self._history()
        return self.history

    def decide(self, total: Counts, new: Counts | None, published_rows: int) -> Verdict:
        """`total` is of all the admitted files, and `new` of those that were compared."""
        found = self.judged and new and Comparison(self.judged[0], new, *self.judged[1:])
        check_names(self.stage, total.inventory, *([found.earlier.inventory] if found else []))
        overall = dated_ahead(self.new, self.files, self.job.window, self.now)
        if found:
            self.comparison, reasons = self.comparison or found, dict(found.judgement.reasons)
            if len(self.new) > 1:
                overall += found.gate.together(found.new.profile, found.judgement)
        else:
            each = self._among_themselves(total)
            overall += [own for own in each.findings if own.enforced]
            reasons = dict(each.reasons)
        for own in overall:
            if own.file is not None and own not in reasons.get(own.file, ()):
                reasons[own.file] = [own, *reasons.get(own.file, ())]
        self.overall += [own for own in overall if own not in self.overall]
        suspects = [own for own in self.new if own.name not in self.accepted]
        guilty = {own.name: reasons[own.name] for own in suspects if own.name in reasons}
        if not guilty and (shared := [own for own in overall if own.file is None]):
            guilty = {own.name: shared for own in suspects}
        if guilty and self.stage.action != "warn":
            return "again" if self._hold(self.new, guilty) else "refuse"
        lost = lost_rows(self.stage, published_rows, total.index.n_rows)
        self.overall += lost
        is_lost = any(own.enforced for own in lost) and not self._lets_all_pass
        return "refuse" if is_lost or self.is_silenced else "publish"

    def blames(self, error: Exception, published: Callable[[], Counts | None]) -> bool:
        """After an attempt has failed: whether that was due to new files, which are now held."""
        if self.stage.action != "quarantine" or not faults.is_of_input(error):
            return False
        others = [*(self.files[n] for b in self.plan.kept for n in b.files), *self.plan.again]
        if not others and isinstance(error, UnknownColumnError):
            return False  # No file has the column, so the job file is at fault.
        find = partial(faults.find, self.job, error, others, published(), self.state.salt)
        found, self.n_failures = {}, self.n_failures + 1
        blamed = [file for file in self.plan.fresh if file.name in str(error)]
        # The error names only the first bad file. If many are, reading them all is quicker.
        if len(blamed) == 1 and self.n_failures <= MOST_SHORTCUTS:
            found = find(blamed)
        found = found or find(self.plan.fresh)
        guilty: dict[str, list[Finding]] = {}
        for own in self.new:
            if reasons := [found[name].finding for name in own.files if name in found]:
                guilty[own.name] = reasons
        passing = {name for name, fault in found.items() if fault.may_pass}
        if not guilty or not self._hold(self.new, guilty, passing):
            return False
        for fault in found.values():
            self.overall.append(fault.finding)
            self.request.tell(f"{fault.finding.file} is held back. {fault.message}")
        return True

    @property
    def is_silenced(self) -> bool:
        """Whether `max_age` refuses the run. While files are held, it only adds its breach."""
        is_old = any(own.check == "max_age" for own in self.overall)
        return is_old and not (self._lets_all_pass or self.held)

    def status(self, otherwise: str) -> str:
        return "quarantined" if self.held else otherwise

    def report(self, record: Record) -> None:
        """Fill in the record's `drift`, `learning`, `held` and `accepted`."""
        if self.comparison or self.overall:
            record["drift"] = drift_record(self.job, self.comparison, self.overall)
        if history := self.comparison.gate.history if self.comparison else self.history:
            record["learning"] = {"files": len(history.rows), "needed": FEWEST_FILES}
        shown = "name", "files", "since", "breaches"
        record["held"] = [
            {key: own[key] for key in shown} | {"files": list(own["files"])}
            for own in self.held.values()
        ]
        breached = {own.file for own in self.overall} | self.was_held.keys()
        breached |= self.comparison.judgement.reasons.keys() if self.comparison else set()
        record["accepted"] = sorted(self.accepted & breached - self.held.keys())
        record["last_data"] = self.came

    @property
    def _lets_all_pass(self) -> bool:
        return self.request.accept is True or self.stage.action == "warn"

    @property
    def _dating(self) -> list[str]:
        """The columns that say which partition a row is in, and so move by design."""
        keys = [self.job.window.key] if self.job.window else []
        return [*keys, *{k for f in self.plan.fresh for k in partition_keys(f, self.stage.per)}]

    def _waiting_in(self, names: Collection[str]) -> list[Delivery]:
        return [self.waiting[name] for name in names if name in self.waiting]

    def _stamps(self, delivery: Delivery) -> dict[str, Stamp]:
        return {name: stamp(self.files[name]) for name in delivery.files}

    def _stands(self, entry: Mapping[str, Any]) -> bool:
        """Whether nothing has happened for which it should be judged again."""
        now = self.waiting.get(entry["name"])
        same = now and now.name not in self.accepted and self._stamps(now) == entry["files"]
        return bool(same and entry["settings"] == self.job.gate_digest and not entry["may_pass"])

    def _hold_undated(self) -> None:
        """New files that the window cannot place. The listing shows them anew in every run."""
        if window := self.job.window:
            guilty = {
                own.name: [Finding(name, None, "undated", 0, 0, False, True)]
                for own in self.waiting.values()
                for name in own.files
                if moment(self.files[name], window.key) is None
            }
            self._hold(self.waiting.values(), guilty, passing=self.files)

    def _hold(
        self,
        among: Collection[Delivery],
        guilty: Mapping[str, Sequence[Finding]],
        passing: Collection[str] = (),
    ) -> bool:
        """False if they cannot be left out, or if nothing would be left."""
        chosen = [own for own in among if own.name in guilty]
        names = {name for own in chosen for name in own.files}
        # Rows that a table has compacted with published ones cannot be told apart from those.
        is_compacted = any(file.name in names for file in self.compacted)
        left = any(file.name not in names for file in self.admitted)
        if self.stage.action != "quarantine" or is_compacted or not left:
            return False
        today = self.now.isoformat(timespec="seconds")
        for own in chosen:
            self.held[own.name] = {
                "name": own.name,
                "files": self._stamps(own),
                "since": self.was_held.get(own.name, {}).get("since", today),
                "breaches": [plain(found) for found in guilty[own.name][:MOST_REASONS]],
                "settings": self.job.gate_digest,
                "may_pass": any(name in passing for name in own.files),
            }
        return True

    def _accepted(self, among: Collection[Delivery], *, strict: bool) -> set[str]:
        if isinstance(accept := self.request.accept, bool):
            return {own.name for own in among}
        return {name for given in accept for name in named(given, among, strict=strict)}

    def _note_arrivals(self, new: Sequence[File]) -> None:
        """Data comes when a file is written, unless the file kept the time of an older copy."""
        known = {name: own for old in self.was_held.values() for name, own in old["files"].items()}
        arrived = [file for file in new if known.get(file.name) != stamp(file)]
        last = datetime.fromisoformat(self.came) if self.came else None
        if arrived or not last:
            times = filter(None, map(written_at, arrived or self.files.values()))
            newest = min(max(times, default=self.now), self.now)
            last = self.now if last and newest <= last else newest
            self.came = last.astimezone(UTC).isoformat()
        if self.stage.max_age and not new:
            age, limit = self.now - last, pd.Timedelta(self.stage.max_age).total_seconds()
            if age.total_seconds() > limit:
                hours = age.total_seconds() / 3600, limit / 3600
                self.overall.append(Finding(None, None, "max_age", *hours, False, True))

    def _among_themselves(self, total: Counts) -> Judgement:
        """New files that have no earlier ones, against written limits, from a second read."""
        if len(self.new) < 2 or not self.stage.is_written:
            return Judgement(Measures.empty())
        data = reading.open_files(self.job, self.plan.fresh, whole=False)
        written = self.stage.model_copy(update={"limits": None})
        gate = gate_for(written, total, self.learnt, self._dating)
        watched = reading.watched_in(self.job, data, self.state.salt)
        return judged(feed_for(data), watched, [], gate, self.new, {})[1]
