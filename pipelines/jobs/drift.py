"""A job's drift stage: its rules, the judging of new files, and what the record says of them."""

import math
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Floats
from dask_strata.drift.gate import MOST_FINDINGS, Finding, Gate, Judgement, Rules
from dask_strata.drift.measures import Measures, category_distance, is_comparable, shared_common
from dask_strata.drift.profile import Inventory
from dask_strata.errors import InvalidValueError, listing
from dask_strata.pipelines.jobs.counts import Counts
from dask_strata.pipelines.jobs.spec import DriftStage, JobSpec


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


def gate_for(stage: DriftStage, earlier: Counts, history: Measures, dating: list[str]) -> Gate:
    """The `dating` columns say which partition a row is in, and so move by design."""
    inventory = earlier.inventory
    names, is_text = inventory.names, inventory.names.isin(list(inventory.common))

    def written(*keys: str) -> Floats:
        """The stage's limit is the first key. A column's own may be written as any of them."""
        limits = np.full(len(names), getattr(stage, keys[0]), float)
        for name, own in stage.columns.items():
            given = [limit for key in keys if (limit := getattr(own, key)) is not None]
            if name in names and given:
                limits[names.get_loc(name)] = given[0]
        return limits

    keys = "max_distance", "max_category_distance"
    distance = np.select(
        [is_text, names.isin(earlier.profile.summary.names)],
        [written(*keys[::-1]), written(*keys)],
        np.nan,
    )
    missing, require = written("max_missing_change"), stage.require_columns
    has_limit, auto = ~(np.isnan(distance) & np.isnan(missing)), stage.limits == "auto"
    rules = Rules(
        distance=distance,
        missing=missing,
        ignored=names.isin([*stage.ignored, *dating]),
        required=has_limit if require is None else np.full(len(names), require),
        auto=auto,
        auto_blank=auto and require is None,
    )
    return Gate(earlier.profile, history, rules)


def check_names(stage: DriftStage, *watched: Inventory) -> None:
    """Refuse a limit on a column that no file has, since a misspelt one would guard nothing."""
    unknown = [name for name in stage.columns if all(name not in own.names for own in watched)]
    message = f"The drift stage names {listing(unknown)}, but watches no such column."
    if stage.require_columns is not False and any(stage.columns[n].has_limit for n in unknown):
        raise InvalidValueError(f"{message} If it may be absent, set require_columns: false.")
    if unknown:
        warnings.warn(message, stacklevel=1)


def lost_rows(stage: DriftStage, published: int, left: int) -> list[Finding]:
    """The finding, if over half of the published rows are gone."""
    fewest, enforced = math.ceil(published / 2), bool(stage.limits) or stage.is_written
    return [Finding(None, None, "lost_rows", left, fewest, True, enforced)] * (left < fewest)


def drift_record(job: JobSpec, found: Comparison | None, overall: list[Finding]) -> dict[str, Any]:
    """`overall` is what was found apart from the comparison."""
    each = found.judgement if found else Judgement(Measures.empty())
    columns = [own.column for own in overall if own.column is not None]
    findings = sorted([*overall, *each.findings], key=lambda own: own.order)[:MOST_FINDINGS]
    n_breaches = each.n_breaches + sum(own.enforced for own in overall)
    return {
        "max_distance": job.stages.drift.max_distance,
        "exceeded": list(dict.fromkeys([*each.breached, *columns])),
        "breaches": [plain(own) for own in findings if own.enforced],
        "n_breaches": n_breaches,
        "notices": [plain(own) for own in findings if not own.enforced],
        "n_notices": each.n_findings + len(overall) - n_breaches,
        **{key: {} for key in ("columns", "categories", "missing", "unchecked")},
        **{key: [] for key in ("new_columns", "vanished_columns")},
        **(_differences(job, found) if found else {}),
    }


def _differences(job: JobSpec, found: Comparison) -> dict[str, Any]:
    """Between the earlier files and all the new ones together."""
    earlier, new = found.earlier, found.new
    ordered = (earlier.with_target or earlier.sketch).distance(new.with_target or new.sketch)
    dating = found.gate.names[found.gate.rules.ignored].difference(job.stages.drift.ignored)
    ordered = ordered.drop(dating, errors="ignore").dropna()
    ordered = ordered.sort_values("distance", ascending=False, kind="stable")
    shared = shared_common(new.profile, earlier.profile)
    pairs = [(name, pair) for name, pair in shared.items() if name not in dating]
    categories = sorted(
        ((n, category_distance(*pair)) for n, pair in pairs), key=lambda c: -c[1][0]
    )
    before, now = earlier.index.features, new.index.features
    blank = earlier.inventory.with_values.intersection(new.inventory.names)
    blank = blank.difference(new.inventory.with_values)
    vanished = before[~before.isin(now) | before.isin(blank)] if new.index.n_rows else []
    return {
        "columns": ordered.to_dict("index"),
        "categories": {name: {"distance": d, "error": error} for name, (d, error, _) in categories},
        "missing": _missing(earlier.inventory, new.inventory, new.index.n_rows),
        "new_columns": list(now[~now.isin(before)]),
        "vanished_columns": list(vanished),
        "unchecked": dict(_unchecked(job, found)),
    }


def plain(finding: Finding) -> dict[str, Any]:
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
    ignored, dating = set(stage.ignored), set(earlier.names[found.gate.rules.ignored])
    limits = dict(zip(earlier.names, found.gate.distance_limits, strict=True))
    for name in new.with_values:
        if name in ignored:
            yield name, "ignored"
        elif name in dating:
            yield name, "partition key"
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
