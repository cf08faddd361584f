"""Judging one file against the earlier ones, and adding up the judgements of many files."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.columns.ragged import Flags, Floats
from dask_strata.drift.limits import CAUTIOUS_FACTOR, LearntLimit, least_usual, too_few
from dask_strata.drift.measures import (
    DIFFERENCES,
    Delivery,
    Measures,
    effective_counts,
    measure,
    surprise,
)
from dask_strata.drift.profile import DataProfile, by_names
from dask_strata.drift.rows import UsualRows

#: The most findings that are listed, and the most columns that are kept for drawing.
MOST_FINDINGS, MOST_DRAWN = 1000, 24
#: Of the breaches that a delivery is held for, so many are kept.
MOST_REASONS = 10
#: From the most telling. From `constant` on, a column of a file gets the first that it fails.
CHECKS = (
    "unreadable", "types", "undated", "future", "max_age", "lost_rows", "vanished", "rows",
    "missing", "constant", "unfamiliar", "category_distance", "distance", "lost_values", "surge",
)  # fmt: skip


class Finding(NamedTuple):
    """A `value` past its `limit`. It is a breach if the job `enforced` that limit."""

    #: A file or a partition. None stands for several together, and for no column.
    file: str | None
    column: Hashable
    check: str
    value: float
    limit: float
    learnt: bool
    enforced: bool

    @property
    def order(self) -> tuple[Any, ...]:
        return not self.enforced, CHECKS.index(self.check), -abs(self.value - self.limit)


@dataclass(frozen=True, eq=False)
class Rules:
    """What a job file sets. The arrays follow the earlier columns, with NaN where it sets none."""

    distance: Floats
    missing: Floats
    ignored: Flags
    #: Where a column that goes blank is a breach, even if it often was.
    required: Flags
    #: Whether learnt limits are enforced, and whether that for blank columns is.
    auto: bool
    auto_blank: bool


@dataclass(frozen=True, eq=False)
class Judgement:
    """What was found in some files. Only `reasons` grows with their number."""

    measures: Measures
    findings: Sequence[Finding] = ()
    n_findings: int = 0
    n_breaches: int = 0
    #: The columns that have a breach, listed or not.
    breached: Sequence[Hashable] = ()
    #: For some columns of `findings`, the first finding and that column of its file.
    examples: Mapping[Hashable, tuple[Finding, DataProfile]] = field(default_factory=dict)
    #: The first breaches of each delivery that has any.
    reasons: Mapping[str, Sequence[Finding]] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        findings = sorted((found for part in parts for found in part.findings), key=_order)
        examples: dict[Hashable, tuple[Finding, DataProfile]] = {}
        pairs = (pair for part in parts for pair in part.examples.values())
        for pair in sorted(pairs, key=lambda pair: pair[0].order):
            if len(examples) < MOST_DRAWN:
                examples.setdefault(pair[0].column, pair)
        return cls(
            Measures.joined([part.measures for part in parts]),
            findings[:MOST_FINDINGS],
            sum(part.n_findings for part in parts),
            sum(part.n_breaches for part in parts),
            list(dict.fromkeys(name for part in parts for name in part.breached)),
            examples,
            {name: own for part in parts for name, own in part.reasons.items()},
        )


class Gate:
    """The earlier files, and the limits for a new one."""

    def __init__(self, earlier: DataProfile, history: Measures, rules: Rules) -> None:
        self.earlier, self.history, self.rules = earlier, history, rules
        self.names = names = earlier.inventory.names
        self.learnt = {name: LearntLimit.of(history, name, names) for name in DIFFERENCES}
        # With no history there is one earlier file, which stands for the usual.
        usual = history if len(history.rows) else measure(earlier, earlier)
        self.rows = UsualRows(usual.rows, usual.times)
        varied, filled = (usual.of(share, names) for share in ("varied", "filled"))
        self.varied = least_usual(varied) / np.where(too_few(varied), CAUTIOUS_FACTOR, 1)
        overall = 1 - earlier.inventory.missing_shares(names)
        #: The share of a file's rows that should have a value in each column.
        self.filled = np.where(rules.required | too_few(filled), overall, least_usual(filled))
        is_time = [types.family(own) in ("date", "timestamp") for own in earlier.summary.types]
        #: Times move on from file to file, so no limit on their values is cautious.
        self.waiting = names.isin(earlier.summary.names[np.array(is_time, bool)]) & too_few(varied)

    @property
    def distance_limits(self) -> Floats:
        """For a file of the usual size. NaN is a limit that is neither written nor learnt yet."""
        written, learnt = self.rules.distance, self.learnt["distance"]
        usual = np.where(self.waiting, np.nan, learnt.at(np.nan_to_num(learnt.chance)))
        return np.where(np.isnan(written), usual, written)

    def together(self, files: DataProfile, each: Judgement) -> list[Finding]:
        """Breaches of what the job file sets, in files that are each too small to show them."""
        findings = self._findings(files, None, measure(files, self.earlier))
        named = set(each.breached)
        return [f for f in findings if f.enforced and not f.learnt and f.column not in named]

    def judge(self, file: DataProfile, delivery: Delivery, there: DataProfile | None) -> Judgement:
        """`there` is what has been published of the same partition, which `file` joins."""
        late, file = file, DataProfile.merged([there, file]) if there else file
        measures = measure(file, self.earlier, delivery)
        findings = list(self._findings(file, delivery.name, measures))
        if there:
            findings = self._of_late(measures, findings, late, there, delivery.name)
        findings.sort(key=_order)
        breaches = [found for found in findings if found.enforced]
        examples: dict[Hashable, tuple[Finding, DataProfile]] = {}
        for found in findings:
            if found.column not in (None, *examples) and len(examples) < MOST_DRAWN:
                examples[found.column] = found, file.only(pd.Index([found.column]))
        breached = dict.fromkeys(found.column for found in breaches if found.column is not None)
        counts = len(findings), len(breaches)
        reasons = {delivery.name: breaches[:MOST_REASONS]} if breaches else {}
        listed = findings[:MOST_FINDINGS]
        return Judgement(measures, listed, *counts, list(breached), examples, reasons)

    def _of_late(
        self,
        whole: Measures,
        found: list[Finding],
        late: DataProfile,
        there: DataProfile,
        name: str,
    ) -> list[Finding]:
        """What late files are to blame for: of what was `found` in their partition, or alone."""
        delivery = Delivery(name, time=whole.times[0])
        before = measure(there, self.earlier, delivery)
        judged = dict(zip(self.history.partitions, self.history.rows, strict=True))
        if judged.get(name) == there.summary.n_rows:
            # It was published with these, so they count only if they have grown.
            known = {(own.column, own.check): own for own in self._findings(there, name, before)}
            found = [f for f in found if _is_worse(f, known.get((f.column, f.check)))]

        def swollen(share: str) -> set[Hashable]:
            had = before.figures[share][0]
            limit = self.learnt[share].without_floor(whole.figures[f"{share}_chance"][0])
            # A partition that was unusual already may go on so.
            return set(self.names[whole.figures[share][0] - had > np.maximum(limit, had)])

        # Part of a day may have any distribution, but the rest must not hide what no day has: other
        # values, a column less, or far more gaps or repeats of one value.
        gaps, repeats = swollen("missing"), swollen("surge")
        named = {None, *(own.column for own in found)}
        has = set(late.inventory.names[late.inventory.held > 0])

        def counts(own: Finding) -> bool:
            if own.check == "vanished":
                return own.column not in has or own.column in gaps
            is_swollen = own.column in (gaps if own.check == "missing" else repeats)
            return own.check == "unfamiliar" or (own.learnt and is_swollen)

        alone = self._findings(late, name, measure(late, self.earlier, delivery))
        return found + [own for own in alone if own.column not in named and counts(own)]

    def _findings(
        self, file: DataProfile, name: str | None, measures: Measures
    ) -> Iterator[Finding]:
        rules, n_rows, odds = self.rules, file.summary.n_rows, surprise(len(self.names))
        fewest, most = self.rows.at(measures.times[0])
        if not fewest <= n_rows <= most:
            limit = most if n_rows > most else fewest
            yield Finding(name, None, "rows", n_rows, limit, True, rules.auto)
        figures = {figure: own[0].astype(np.float64) for figure, own in measures.figures.items()}
        unwritten = np.full(len(self.names), np.nan)

        def found(check: str, failed: Flags, value: Any, limit: Any, learnt: Any) -> list[Finding]:
            value, limit, learnt, _ = np.broadcast_arrays(value, limit, learnt, failed)
            enforced = ~learnt | (rules.auto_blank if check == "vanished" else rules.auto)
            places = np.flatnonzero(failed & ~rules.ignored)
            columns = (own[places].tolist() for own in (self.names, value, limit, learnt, enforced))
            return [
                Finding(name, column, check, *rest) for column, *rest in zip(*columns, strict=True)
            ]

        def limited(difference: str, written: Floats) -> tuple[Flags, Floats, Floats, Flags]:
            chance, learnt = figures[f"{difference}_chance"], np.isnan(written)
            limit = np.where(learnt, self.learnt[difference].at(chance), written)
            limit = np.maximum(limit, chance)
            # The measures are rounded to float32.
            return figures[difference] > limit + 1e-6, figures[difference], limit, learnt

        absent = by_names(file.inventory.held, file.inventory.names, self.names) == 0
        unlikely = _is_unlikely(self.filled, n_rows, odds) | (absent & (self.filled > 0))
        vanished = (figures["filled"] == 0) & unlikely
        yield from found("vanished", vanished, 0.0, self.filled, ~rules.required)

        failed, *rest = limited("missing", rules.missing)
        # A blank column that is no breach may come and go, unless a written limit says otherwise.
        is_free = (figures["filled"] == 0) & np.isnan(rules.missing)
        failed &= ~np.where(rules.required | rules.auto_blank, vanished, is_free)
        yield from found("missing", failed, *rest)

        # A written distance stands for all that a column's values may do.
        free = np.isnan(rules.distance) & ~self.waiting
        limited_now = ~np.isnan(rules.distance) | free
        is_text = self.names.isin(list(self.earlier.inventory.common))
        counts = np.where(
            is_text,
            figures["filled"] * n_rows,
            by_names(effective_counts(file, file.summary), file.summary.names, self.names),
        )
        constant = free & (figures["varied"] == 0) & _is_unlikely(self.varied, counts, odds)
        yield from found("constant", constant, 0.0, self.varied, True)
        passed = ~constant
        for check, difference, applies, written in (
            ("unfamiliar", "unfamiliar", free, unwritten),
            ("category_distance", "distance", is_text, rules.distance),
            ("distance", "distance", ~is_text & limited_now, rules.distance),
            ("lost_values", "lost_values", free, unwritten),
            ("surge", "surge", free, unwritten),
        ):
            failed, *rest = limited(difference, written)
            yield from found(check, failed & applies & passed, *rest)
            passed &= ~(failed & applies)


def _is_worse(now: Finding, before: Finding | None) -> bool:
    """Whether it is further past its limit, by over a tenth, or on the other side of it."""
    if before is None or (now.value > now.limit) != (before.value > before.limit):
        return True
    return bool(np.sign(now.value - now.limit) * (now.value - before.value) > before.value / 10)


def _is_unlikely(share: Floats, draws: Any, odds: float) -> Flags:
    """Whether chance cannot explain that none of so many draws fell in this share."""
    return np.asarray((1 - np.minimum(share, 1)) ** draws < np.exp(-odds))


def _order(finding: Finding) -> tuple[Any, ...]:
    return finding.order
