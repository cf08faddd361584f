"""Judging one file against the earlier ones, and adding up the judgements of many files."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Flags, Floats
from dask_strata.drift.limits import LearntLimit, least_usual, usual_rows
from dask_strata.drift.measures import DIFFERENCES, Measures, effective_counts, measure, surprise
from dask_strata.drift.profile import DataProfile, by_names

#: The most findings that are listed, and the most columns that are kept for drawing.
MOST_FINDINGS, MOST_DRAWN = 1000, 24
#: From the most telling. From `constant` on, a column of a file gets the first that it fails.
CHECKS = (
    "vanished", "rows", "missing", "constant", "unfamiliar", "category_distance", "distance",
    "lost_values", "surge",
)  # fmt: skip


class Finding(NamedTuple):
    """A `value` past its `limit`. It is a breach if the job `enforced` that limit."""

    #: None stands for all the new files together, and for no column.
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
    #: Whether learnt limits are enforced, and whether written ones are, for each file.
    auto: bool
    by_file: bool
    require_columns: bool | None


@dataclass(frozen=True, eq=False)
class Judgement:
    """What was found in some files. Its size does not grow with their number."""

    measures: Measures
    findings: Sequence[Finding] = ()
    n_findings: int = 0
    n_breaches: int = 0
    #: The columns that have a breach, listed or not.
    breached: Sequence[Hashable] = ()
    #: For some columns of `findings`, the first finding and that column of its file.
    examples: Mapping[Hashable, tuple[Finding, DataProfile]] = field(default_factory=dict)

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
        )


class Gate:
    """The earlier files, and the limits for a new one."""

    def __init__(self, earlier: DataProfile, history: Measures, rules: Rules) -> None:
        self.earlier, self.history, self.rules = earlier, history, rules
        self.names = names = earlier.inventory.names
        self.learnt = {name: LearntLimit.of(history, name, names) for name in DIFFERENCES}
        self.rows = usual_rows(history.rows)
        self.varied = least_usual(history, "varied", names)
        #: The share of a file's rows that should have a value in each column.
        self.filled = 1 - earlier.inventory.missing_shares(names)
        if not rules.require_columns:
            usual = least_usual(history, "filled", names)
            self.filled = np.where(np.isnan(usual), self.filled, usual)

    @property
    def distance_limits(self) -> Floats:
        """For a file of the usual size. NaN is a limit that is neither written nor learnt yet."""
        written = self.rules.distance
        return np.where(np.isnan(written), self.learnt["distance"].limit, written)

    def judge(self, file: DataProfile, name: str) -> Judgement:
        measures = measure(file, self.earlier)
        findings = sorted(self._findings(file, name, measures), key=_order)
        breaches = [found for found in findings if found.enforced]
        examples: dict[Hashable, tuple[Finding, DataProfile]] = {}
        for found in findings:
            if found.column not in (None, *examples) and len(examples) < MOST_DRAWN:
                examples[found.column] = found, file.only(pd.Index([found.column]))
        breached = dict.fromkeys(found.column for found in breaches if found.column is not None)
        counts = len(findings), len(breaches)
        return Judgement(measures, findings[:MOST_FINDINGS], *counts, list(breached), examples)

    def _findings(self, file: DataProfile, name: str, measures: Measures) -> Iterator[Finding]:
        rules, n_rows, odds = self.rules, file.summary.n_rows, surprise(len(self.names))
        if self.rows and not self.rows[0] <= n_rows <= self.rows[1]:
            limit = self.rows[n_rows > self.rows[1]]
            yield Finding(name, None, "rows", n_rows, limit, True, rules.auto)
        figures = {figure: own[0].astype(np.float64) for figure, own in measures.figures.items()}
        unwritten = np.full(len(self.names), np.nan)

        def found(check: str, failed: Flags, value: Any, limit: Any, learnt: Any) -> list[Finding]:
            value, limit, learnt, _ = np.broadcast_arrays(value, limit, learnt, failed)
            enforced = np.where(learnt, rules.auto, rules.by_file)
            if check == "vanished" and rules.require_columns is not None:
                enforced = np.full(len(failed), rules.require_columns)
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
        yield from found("vanished", vanished, 0.0, self.filled, not rules.require_columns)

        failed, *rest = limited("missing", rules.missing)
        if rules.require_columns or (rules.auto and rules.require_columns is None):
            failed &= ~vanished
        else:
            # The column may come and go, unless a written limit says otherwise.
            failed &= ~((figures["filled"] == 0) & np.isnan(rules.missing))
        yield from found("missing", failed, *rest)

        # A written distance stands for all that a column's values may do.
        free = np.isnan(rules.distance)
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
            ("distance", "distance", ~is_text, rules.distance),
            ("lost_values", "lost_values", free, unwritten),
            ("surge", "surge", free, unwritten),
        ):
            failed, *rest = limited(difference, written)
            yield from found(check, failed & applies & passed, *rest)
            passed &= ~(failed & applies)


def _is_unlikely(share: Floats, draws: Any, odds: float) -> Flags:
    """Whether chance cannot explain that none of so many draws fell in this share."""
    return np.asarray((1 - np.minimum(share, 1)) ** draws < np.exp(-odds))


def _order(finding: Finding) -> tuple[Any, ...]:
    return finding.order
