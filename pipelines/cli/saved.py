"""A saved sketch in place of files, for `describe` and `quantile`.

The flags mean what they do for files. `--filter` tests the sketch's keys, and `--by` names some of
them, a time perhaps with longer buckets. Without `--by`, all rows are one group. `--rolling` comes
last, and keeps the sketch's time key if `--by` has not named it.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from dask_strata import storage
from dask_strata.errors import InvalidValueError, StrataError, listing
from dask_strata.partition import name_index
from dask_strata.pipelines.answers import Answers
from dask_strata.pipelines.cli.names import split_keys, split_names
from dask_strata.pipelines.grouping import group_keys
from dask_strata.pipelines.sketching import Sketch, narrowed, summary_of
from dask_strata.pipelines.views.text import counted
from dask_strata.sketches.groups.windows import time_key
from dask_strata.sources.filters.text import condition_of

_NOT_READ, _FIXED = "reads no data files", "keeps what it was made with"
_REASONS = {
    "--format": _NOT_READ, "--option": _NOT_READ, "--weights": _FIXED, "--eps": _FIXED,
    "--nonzero": _FIXED, "--cluster": "needs no workers", "--profile": "needs no workers",
}  # fmt: skip


@dataclass(frozen=True)
class Asked:
    """The rows and columns that were asked for, in their groups, and what answers for them."""

    sketch: Sketch
    answers: Answers
    #: A line that says what was saved.
    heading: str


@dataclass(frozen=True)
class Saved:
    sketch: Sketch
    filters: Sequence[str]

    @classmethod
    def at(
        cls, paths: Sequence[str], filters: Sequence[str], flags: Mapping[str, Any]
    ) -> Self | None:
        """The sketch that `paths` name, if any. `flags` are the values of those it cannot take."""
        if not (found := [path for path in paths if _holds_sketch(path)]):
            return None
        if len(paths) > 1:
            raise InvalidValueError(
                f"{found[0]} is a saved sketch, which must be the only input. "
                "Join sketches first, with Sketch.merge."
            )
        for flag, reason in _REASONS.items():
            if flags[flag] is not None:
                raise InvalidValueError(
                    f"{found[0]} is a saved sketch, which {reason}. Leave out {flag}."
                )
        return cls(Sketch.load(found[0]), filters)

    def asked(self, columns: Iterable[str], by: Sequence[str], rolling: str | None) -> Asked:
        sketch, summary = self.sketch, summary_of(self.sketch)
        own = name_index(key.name for key in summary.by)
        if names := split_names(sketch.columns, columns):
            sketch = narrowed(sketch, names)
        keys: list[Any] = split_keys(own, by)
        named = group_keys(keys) if keys else ()
        bucketed = [key.name for key in (*summary.by, *named) if key.period]
        if rolling is not None and not any(key.name in bucketed for key in named):
            time = own[time_key(summary)]
            keys += [time] * (time not in [key.name for key in named])
        if self.filters:
            sketch = sketch.filter([condition_of(text) for text in self.filters])
        sketch = sketch.rollup(keys)
        buckets = (
            f"{key.name}:{key.period.freq}" if key.period else key.name for key in summary.by
        )
        heading = f"From a sketch of {counted(summary.n_rows, 'row')}"
        heading += f" by {listing(buckets)}" * bool(summary.by)
        return Asked(sketch, sketch if rolling is None else sketch.rolling(rolling), heading)


def refuse_rolling(rolling: str | None) -> None:
    if rolling is not None:
        raise InvalidValueError(
            "--rolling takes a saved sketch by time, not files. Make one with "
            "sketch(files, by=pd.Grouper(key=..., freq=...)).compute().save(path), or with a job."
        )


def _holds_sketch(path: str) -> bool:
    with suppress(StrataError):
        return storage.holds(path, "sketch")
    return False
