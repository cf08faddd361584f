"""A job's drift stage: its rules, the judging of new files, and what the record says of them."""

import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Floats
from dask_strata.drift.gate import Finding, Gate, Judgement, Rules
from dask_strata.drift.measures import Measures, category_distance, is_comparable, shared_common
from dask_strata.drift.profile import Inventory
from dask_strata.errors import listing
from dask_strata.pipelines.jobs.counts import Counts
from dask_strata.pipelines.jobs.spec import DriftStage, JobSpec
from dask_strata.pipelines.sketching import distances


@dataclass(frozen=True, eq=False)
class Comparison:
    """New files beside the earlier ones."""

    earlier: Counts
    new: Counts
    gate: Gate
    judgement: Judgement

    @property
    def history(self) -> Measures:
        """Of the last files, the new ones too."""
        return Measures.joined([self.gate.history, self.judgement.measures])


def gate_for(stage: DriftStage, earlier: Counts, history: Measures) -> Gate:
    inventory = earlier.inventory
    names, is_text = inventory.names, inventory.names.isin(list(inventory.common))

    def written(key: str) -> Floats:
        limits = np.full(len(names), getattr(stage, key), float)
        for name, own in stage.columns.items():
            if name in names and getattr(own, key) is not None:
                limits[names.get_loc(name)] = getattr(own, key)
        return limits

    rules = Rules(
        distance=np.where(is_text, written("max_category_distance"), written("max_distance")),
        missing=written("max_missing_change"),
        ignored=names.isin(stage.ignored),
        auto=stage.limits == "auto",
        by_file=stage.by_file,
        require_columns=stage.require_columns,
    )
    return Gate(earlier.profile, history, rules)


def check_names(job: JobSpec, watched: Inventory) -> None:
    """Warn of limits that can have no effect. It is no error, as columns come and go."""
    stage = job.stages.drift
    if unknown := [name for name in stage.columns if name not in watched.names]:
        message = f"The drift stage names {listing(unknown)}, but watches no such column."
        warnings.warn(message, stacklevel=1)
    for name, own in stage.columns.items():
        given, needed = "max_category_distance", "max_distance"
        if name in watched.common:
            given, needed = needed, given
        if name in unknown or getattr(own, needed) is getattr(own, given) is None:
            continue
        if name in job.keep and name != job.label:
            warnings.warn(f"Column {name!r} is under keep, so it has no distance.", stacklevel=1)
        elif getattr(own, needed) is None:
            message = f"{given} does not apply to column {name!r}. Its limit is {needed}."
            warnings.warn(message, stacklevel=1)


def drift_record(job: JobSpec, found: Comparison) -> dict[str, Any]:
    stage, judgement, earlier, new = job.stages.drift, found.judgement, found.earlier, found.new
    ordered = distances(earlier.with_target or earlier.sketch, new.with_target or new.sketch)
    ordered = ordered.dropna().sort_values("distance", ascending=False, kind="stable")
    together = []
    if (limit := stage.max_distance) is not None and not stage.by_file:
        over = ordered["distance"][ordered["distance"] > limit].items()
        together = [Finding(None, name, "distance", d, limit, False, True) for name, d in over]
    findings = [*together, *judgement.findings]
    pairs = shared_common(new.profile, earlier.profile).items()
    categories = sorted(
        ((n, category_distance(*pair)) for n, pair in pairs), key=lambda c: -c[1][0]
    )
    before, now = earlier.index.features, new.index.features
    blank = earlier.inventory.with_values.intersection(new.inventory.names)
    blank = blank.difference(new.inventory.with_values)
    vanished = before[~before.isin(now) | before.isin(blank)] if new.index.n_rows else []
    return {
        "max_distance": limit,
        "exceeded": [*(each.column for each in together), *judgement.breached],
        "breaches": [_plain(each) for each in findings if each.enforced],
        "n_breaches": len(together) + judgement.n_breaches,
        "notices": [_plain(each) for each in findings if not each.enforced],
        "n_notices": judgement.n_findings - judgement.n_breaches,
        "columns": ordered.to_dict("index"),
        "categories": {name: {"distance": d, "error": error} for name, (d, error, _) in categories},
        "missing": _missing(earlier.inventory, new.inventory, new.index.n_rows),
        "new_columns": list(now[~now.isin(before)]),
        "vanished_columns": list(vanished),
        "unchecked": dict(_unchecked(job, found)),
    }


def _plain(finding: Finding) -> dict[str, Any]:
    return {key: value for key, value in finding._asdict().items() if key != "enforced"}


def _missing(earlier: Inventory, new: Inventory, n_rows: int) -> dict[Hashable, dict[str, float]]:
    """The shares of the columns that miss any value, the most changed first."""
    shares = pd.DataFrame({"earlier": earlier.missing_shares(earlier.names)}, earlier.names)
    filled = pd.Series(new.filled, new.names).reindex(earlier.names, fill_value=0)
    shares["new"] = 1 - filled / (n_rows or np.nan)
    shares = shares[(shares > 0).any(axis=1)].dropna()
    order = np.argsort(-(shares["new"] - shares["earlier"]).abs().to_numpy(), kind="stable")
    return dict(shares.iloc[order].to_dict("index"))


def _unchecked(job: JobSpec, found: Comparison) -> Iterator[tuple[Hashable, str]]:
    """The columns whose distance could hardly be a breach, each with the reason."""
    earlier, new = found.earlier.inventory, found.new.inventory
    if job.weights:
        yield job.weights, "weights"
    stage, known = job.stages.drift, set(earlier.with_values)
    ignored = set(stage.ignored)
    limits = dict(zip(earlier.names, found.gate.distance_limits, strict=True))
    for name in new.with_values:
        if name in ignored:
            yield name, "ignored"
        elif name in job.keep and name != job.label:
            yield name, "keep"
        elif name not in known:
            yield name, "no earlier values"
        elif name in earlier.common and not is_comparable(earlier.common[name]):
            yield name, "no common values"
        elif stage.limits and np.isnan(limits[name]):
            yield name, "no limit yet"
        elif stage.limits and limits[name] >= 1:
            yield name, "any distance"
