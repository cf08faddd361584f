"""What a job file may say. Its paths are relative to the file."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from dask_strata import urls
from dask_strata.errors import InvalidTypeError, InvalidValueError, listing
from dask_strata.pipelines.plain import typed
from dask_strata.pipelines.settings import Section, Texts, checked_settings, read_settings
from dask_strata.sketches.merging import MAX_EPS, MIN_EPS
from dask_strata.sketches.transforms.bins import MOST_BINS
from dask_strata.sources.filters.conditions import Filter
from dask_strata.sources.filters.text import filters_of

Text = Annotated[str, Field(min_length=1)]
_SECONDS = {"D": 86_400, "h": 3600, "min": 60, "s": 1}
_UNITS = {"d": "D", "day": "D", "h": "h", "hour": "h", "min": "min", "minute": "min", "s": "s"}


def _duration(given: Any) -> str:
    """In the largest unit of which it is a whole number."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([a-z]+?)s?", str(given).strip().lower())
    if isinstance(given, timedelta):
        seconds = given.total_seconds()
    elif found and found[2] in _UNITS and not found[0].endswith("ms"):
        seconds = float(found[1]) * _SECONDS[_UNITS[found[2]]]
    else:
        raise ValueError(f"Write a length of time, such as 90D, 26h or 30min, not {given!r:.80}.")
    if not 1 <= seconds <= 36_500 * _SECONDS["D"]:
        raise ValueError(f"It must be from a second to 100 years, not {given!s:.80}.")
    whole = round(seconds)
    return next(f"{whole // size}{unit}" for unit, size in _SECONDS.items() if not whole % size)


#: As `pd.Timedelta` reads it.
Duration = Annotated[str, BeforeValidator(_duration)]


class Window(Section):
    """Only the `last` stretch of time is published, such as `90D` or `36h`.

    `key` is the hive key that dates the files. The stretch is counted back from its newest
    published value, which is included.
    """

    key: Text
    last: Duration

    @property
    def length(self) -> pd.Timedelta:
        return pd.Timedelta(self.last)


class SketchStage(Section):
    """Always runs, on the new files. `eps` (0.001) and `nonzero` (false) are as for `sketch`.

    With `by`, such as `[carrier, "time:1D"]`, a job also keeps a sketch by group of the features in
    `groups/`, from one more read of the new files. Bins and drift use the sketch of all rows. A key
    is any column of the files, or a time column and a pandas frequency after a colon. Rows of a
    file that lacks a key fall in the missing group.

    Buckets such as `7D` count from 1970-01-01, so that every run has the same ones. Multiples of a
    week or longer, such as `2W`, are refused. Each run rewrites `groups/`, which takes longer as
    the groups grow in number.
    """

    eps: float = Field(default=1e-3, ge=MIN_EPS, le=MAX_EPS)
    nonzero: bool = False
    by: Texts | None = Field(default=None, min_length=1)


class WrittenLimits(Section):
    max_distance: float | None = Field(default=None, ge=0, le=1)
    max_category_distance: float | None = Field(default=None, ge=0, le=1)
    max_missing_change: float | None = Field(default=None, ge=0, le=1)

    @property
    def has_distance(self) -> bool:
        return self.max_distance is not None or self.max_category_distance is not None

    @property
    def has_limit(self) -> bool:
        return self.has_distance or self.max_missing_change is not None


class ColumnLimits(WrittenLimits):
    ignore: bool = False


def _column_limits(given: Any) -> Any:
    if isinstance(given, str) and given != "ignore":
        raise ValueError(
            f"Write ignore, or limits such as {{max_distance: 0.5}}, not {given!r:.80}."
        )
    return {"ignore": True} if given == "ignore" else given


class DriftStage(WrittenLimits):
    """Always measures, in the sketch's read. It enforces only what the job file asks for.

    Attributes
    ----------
    limits
        `auto` learns a limit for every check.
    max_distance
        For numbers and times, from 0 to 1. `max_category_distance` is for text, categoricals and
        the label, and `max_missing_change` for the share of missing values. A written limit wins
        over a learnt one. A written distance stands in for the checks `constant`, `unfamiliar`,
        `lost_values` and `surge`.
    columns
        By column, `ignore` or limits of its own, which win over the stage's. A limit on a column
        that no file has is an error, unless `require_columns` is false.
    require_columns
        Whether `vanished` is a breach. By default it is for a column with any limit. `lost_rows` is
        a breach with this or with any limit.
    action
        On a breach, `refuse` (the default) publishes nothing, `quarantine` all but the offending
        files, and `warn` everything.
    per
        A hive key, such as `day`. The files of one partition are judged as one, and what is said of
        a file below then holds for a partition. A date names a partition alone, so `region=eu` and
        `region=us` of one day go together. Any other value goes with the keys above it, as in
        `year=2026/month=3/day=1`. Setting or changing it reads every file again.
    max_age
        Such as `26h` or `3D`. A run with no new file is a breach if none has come for so long. A
        file comes at its modification time or, if that is older than the last file's, with the run
        that finds it. A file that is held back has come too.

    What is compared
    ----------------
    - Each new or changed file is compared with the earlier files, or with the last published ones
      if all were replaced.
    - A column under `keep` gets only the `vanished` and `missing` checks, as lists and structs do.
      The weights are not watched, and a new column is never a breach.
    - **Small files get room for chance.** No limit is lower than what a random sample of the file's
      size reaches in any column, about once in 1,000 files. For 1,000 rows and 20 columns that is a
      distance of 0.07, and for 20 rows 0.51. Written limits also hold for a run's new files
      together.
    - **A first run** has no earlier files. If limits are written, it reads its files twice, and
      compares each with them all.
    - Of a Delta table's compacted file, the rows that were appended are judged.

    Late files
    ----------
    With `per`, a late file is judged together with the published files of its partition. A breach
    that those were published with counts only if it grows. Part of a day may have any distribution,
    so the late file on its own must have every column, and pass `unfamiliar`. Another check that it
    fails on its own counts if it brings its partition far more missing values, or far more of one
    value, than partitions vary by. So a few rows in other units pass if they stay within the
    column's usual range.

    Quarantine
    ----------
    - A held file is not read again until it changes, its partition gains or loses an unpublished
      file, or the drift stage's settings change. One that could not be opened, as for want of
      permission, is tried in every run.
    - A file is `unreadable` if reading it alone fails, or if it is of another format than the rest
      of its source. So are a broken link and a folder that may not be read. Where formats or
      `types` clash, the published files win, or in a first run the most files. Text in a hive key
      that is published as numbers clashes too. The command gives the reader's message, and
      `run_job` logs it at the level INFO. With a window, a new file outside the dated folders is
      `undated`. None of these three kinds can be accepted.
    - New files named `.jsonl`, `.json` or `.txt` beside Parquet or CSV files are not held, but left
      out with a warning, as by `open_dataset`. To read those instead, set `format` under `reader`.
    - A bad rewrite of a published file is held, as is a link that breaks, and the old rows leave.
    - A written limit that only several files together exceed holds them all.
    - The run is refused, as with `refuse`, if no file would be left, for `lost_rows`, and if a
      Delta table has compacted the bad rows with published ones. So it is for `max_age` while
      nothing is held.
    - A source that is missing fails the run. So does a folder of published files that may not be
      read, since those are not deleted, and an unchanged published file that is needed again and
      cannot be read.

    Learnt limits
    -------------
    A limit lies well past what 97% of the last 120 published files stayed within, a first run's
    files too. Very wide data remembers fewer, down to 20. Until 10 are measured, limits are
    cautious, and the values of dates and timestamps have none. `vanished` and `constant` are
    breaches unless over 3% of the files were so too, or chance explains it. `drift/limits.py` has
    the margins.

    After about three weeks, the rows are compared with those of the nearest seven like days of the
    week, if that would have guessed the recent files better. Hourly partitions are compared with
    those of the same hour. A file's date is that of a hive key, of `year`, `month` and `day`, or
    in its name, as `2026-03-01` or `20260301`. `drift/rows.py` has the margins.

    Common values
    -------------
    For text, categoricals and the label, a job counts up to 10,000 values a column, by their first
    128 bytes and without weights. Beyond that, each count is too low by less than 0.01% of the
    rows. `category_distance` leaves out values seen fewer than five times, so ids and free text do
    not seem to drift. Only a placeholder shows among them, and the report lists such columns as not
    checked.

    A value from fewer than five rows is counted under a salted hash of 16 bits, which one in 65,536
    of all possible values shares. Text in an ignored column is not counted at all.
    """

    limits: Literal["auto"] | None = None
    require_columns: bool | None = None
    columns: dict[str, Annotated[ColumnLimits, BeforeValidator(_column_limits)]] = Field(
        default_factory=dict
    )
    per: Text | None = None
    max_age: Duration | None = None
    action: Literal["refuse", "quarantine", "warn"] = "refuse"

    @property
    def is_written(self) -> bool:
        """Whether anything is enforced that needs no learning."""
        has_limit = any(own.has_limit for own in (self, *self.columns.values()))
        return has_limit or bool(self.require_columns)

    @property
    def ignored(self) -> list[str]:
        return sorted(name for name, own in self.columns.items() if own.ignore)


class BinStage(Section):
    """Writes the codes of the new files, with up to `n_bins` (255) bins from the first run.

    Values beyond the old range go in the first or last bin. A binned column that new files lack
    gets the missing code. A new column, or one that had no values when the bins were fitted, passes
    through without bins, and the report names it. Read such codes with `open_dataset`, since pandas
    takes its columns from the first file alone.

    Without `--refit`, it is an error to change `n_bins`, or to take a binned column out of the
    features, as `keep` does.
    """

    n_bins: int = Field(default=255, ge=2, le=MOST_BINS)


class TrainStage(Section):
    """Trains on all the files, and needs `label`.

    `task` is `classification` (the default) or `regression`. `time_limit` (60), `max_epochs`,
    `random_state` (0), `text_columns`, `class_weight: balanced` and `neighbours` (false) are as for
    `ShardedClassifier`. `groups` names a column of `keep`.

    With `warm_start`, it goes on from the published model, on the new files and a seeded sample of
    twice as many old rows (2,000 at least), from files spread evenly over the old ones. It starts
    from scratch where there is no model, with `--refit`, and when this stage, the reading settings
    or the columns have changed. A run without new rows keeps the model.
    """

    time_limit: float = Field(default=60, gt=0)
    max_epochs: int | None = Field(default=None, ge=1)
    random_state: int = Field(default=0, ge=0)
    text_columns: Texts | None = None
    task: Literal["classification", "regression"] = "classification"
    groups: Text | None = None
    class_weight: Literal["balanced"] | None = None
    neighbours: bool = False
    warm_start: bool = False


class PredictStage(Section):
    """Applies the new model to all the rows, labelled or not.

    It takes `top_k` (1), or for regression `quantiles`, such as `[0.1, 0.9]`.
    """

    top_k: int = Field(default=1, ge=1)
    quantiles: list[Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=list)


class Stages(Section):
    """Every run sketches and measures drift. The other stages run if they are named."""

    sketch: SketchStage = SketchStage()
    drift: DriftStage = DriftStage()
    bin: BinStage | None = None
    train: TrainStage | None = None
    predict: PredictStage | None = None


class JobSpec(Section):
    """A job file. Paths are relative to it, and an unknown or repeated key is an error.

    Attributes
    ----------
    sources
        Required. A path, folder, glob or fsspec URL, or a list of them.
    output
        Required. A folder that every worker reaches under the same path, or the URL of one on an
        object store. It may not lie within a source, not even through a link.
    reader
        `format`, `filters` and the reader's options, as for `open_dataset`. Filters are written as
        `[[month, ">=", 7]]` or `["month >= 7"]`.
    columns
        The features: what is sketched, binned and learned from. By default, all the others.
    label
        The column to predict, which is never a feature. Drift takes its values as categories, or
        with `task: regression` as numbers.
    weights
        The column of weights, for the sketch, the bins and training.
    keep
        Key columns, copied to the codes and the predictions. They are never features.
    window
        `{key: day, last: 90D}` publishes only the newest partitions.
    stages
        A mapping of the stages below, or a list of their names.
    """

    sources: Texts = Field(min_length=1)
    output: Text
    reader: dict[str, Any] = Field(default_factory=dict)
    columns: Texts | None = Field(default=None, min_length=1)
    label: Text | None = None
    weights: Text | None = None
    keep: Texts = Field(default_factory=list)
    window: Window | None = None
    stages: Stages = Stages()

    @field_validator("stages", mode="before")
    @classmethod
    def _named_stages_run(cls, stages: Any) -> Any:
        if isinstance(stages, list) and all(isinstance(name, str) for name in stages):
            stages = dict.fromkeys(stages)
        if isinstance(stages, dict):
            return {name: {} if given is None else given for name, given in stages.items()}
        return stages

    @field_validator("reader")
    @classmethod
    def _typed_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if wrong := options.keys() & {"data", "columns"}:
            raise ValueError(f"{listing(wrong)} is not a reader's option.")
        options = _typed(options) if info.context["is_text"] else dict(options)  # type: ignore[index]
        if "filters" in options:
            options["filters"] = filters_of(options["filters"])
            Filter.of(options["filters"])
        return options

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.stages.train and self.label is None:
            raise ValueError("The train stage needs a label.")
        if self.stages.predict and not self.stages.train:
            raise ValueError("The predict stage needs the train stage.")
        if train := self.stages.train:
            predict, regression = self.stages.predict or PredictStage(), train.task == "regression"
            if regression and (train.class_weight or predict.top_k != 1):
                raise ValueError("class_weight and top_k are for classes, not task: regression.")
            if predict.quantiles and not regression:
                raise ValueError("quantiles needs task: regression in the train stage.")
            if train.groups is not None and train.groups not in self.keep:
                raise ValueError(f"groups is no feature, so name {train.groups!r} in keep too.")
        if self.label is not None and self.label == self.weights:
            raise ValueError("label and weights name the same column.")
        if both := set(self.columns or ()) & set(self.carried):
            raise ValueError(f"{listing(both)} is in columns, and is also label, weights or keep.")
        for name, own in self.stages.drift.columns.items():
            if own.has_distance and name in self.keep and name != self.label:
                raise ValueError(f"Column {name!r} is under keep, so it has no distance to limit.")
        return self

    _whole_structs: bool = False

    @property
    def whole_structs(self) -> bool:
        """Whether a struct is one column, and not its fields. The job's output decides that."""
        return self._whole_structs

    def with_whole_structs(self) -> Self:
        (job := self.model_copy())._whole_structs = True
        return job

    def training_digest(self, columns: Iterable[Any]) -> str:
        """Changes with anything that keeps a warm start from going on with the published model."""
        settings = self.stages.train and self.stages.train.model_dump(exclude={"warm_start"})
        return _digest([self.reading_digest, settings, sorted(map(repr, columns))])

    @property
    def carried(self) -> list[str]:
        """The columns that are read, but are no features."""
        return list(dict.fromkeys(filter(None, [*self.keep, self.label, self.weights])))

    @property
    def regresses(self) -> bool:
        return bool(self.stages.train and self.stages.train.task == "regression")

    def not_features(self, names: Iterable[str]) -> list[str]:
        carried, chosen = set(self.carried), set(self.columns or ())
        return [name for name in names if name in carried or (chosen and name not in chosen)]

    @property
    def reading_digest(self) -> str:
        """Changes with any setting that makes the stored sketches useless."""
        reader = {key: value for key, value in self.reader.items() if key != "storage_options"}
        sketch = self.stages.sketch.model_dump(exclude_none=True)
        sketch |= {"target": self.label} if self.regresses else {}
        # Limits that were learnt from files say nothing of partitions.
        sketch |= {"per": per} if (per := self.stages.drift.per) else {}
        return _digest([reader, self.columns, self.label, self.weights, self.keep, sketch])

    @property
    def stages_digest(self) -> str:
        return _digest(self.stages.model_dump(exclude={"drift"}))

    @property
    def gate_digest(self) -> str:
        """Changes with any setting under which a held file might pass."""
        return _digest([self.reading_digest, self.stages.drift.model_dump(exclude={"max_age"})])

    def public(self) -> dict[str, Any]:
        """The settings, less what may be a password."""
        settings = self.model_dump(exclude={"reader": {"storage_options"}})
        places = {"sources": [*map(urls.public, self.sources)], "output": urls.public(self.output)}
        return settings | places


def read_job(given: str | os.PathLike[str] | Mapping[str, Any]) -> JobSpec:
    """From a file, or from a mapping, whose paths are relative to the working folder."""
    if isinstance(given, Mapping):
        where, home = "The job", Path.cwd()
        settings = {k: v if k == "reader" else _as_written(v) for k, v in given.items()}
        job = checked_settings(settings, JobSpec, where)
    elif isinstance(given, str | os.PathLike):
        where, home = str(given), Path(given).absolute().parent
        job = read_settings(Path(given), JobSpec)
    else:
        raise InvalidTypeError(f"job must be a path or a mapping, not {type(given).__name__}.")

    def placed(name: str) -> str:
        return name if "://" in name else os.path.abspath(home / os.path.expanduser(name))

    if not all(job.sources):
        raise InvalidValueError(f"{where}: sources has an empty path.")
    sources, output = [placed(source) for source in job.sources], placed(job.output)
    output = output.rstrip("/") if "://" in output else output
    for source in sources:
        if _lies_in(output, source):
            raise InvalidValueError(
                f"{where}: output lies in the source {source}, so the job would read its own "
                "results. Put it elsewhere."
            )
    return job.model_copy(update={"sources": sources, "output": output})


def _lies_in(output: str, source: str) -> bool:
    """A glob is matched part by part, against the output and the folders above it."""
    if "://" in output or "://" in source:
        inner, outer = (Path("/", urls.public(name)) for name in (output, source))
        return any(folder.match(str(outer)) for folder in (inner, *inner.parents))
    above = {Path(output), *Path(output).parents, *Path(os.path.realpath(output)).parents}
    above |= {Path(os.path.realpath(folder)) for folder in above}
    return any(folder.match(own) for folder in above for own in (source, os.path.realpath(source)))


def _as_written(value: Any) -> Any:
    """Python's paths, collections and NumPy's scalars, as a job file would give them."""
    if isinstance(value, Mapping):
        return {key: _as_written(item) for key, item in value.items()}
    if isinstance(value, list | tuple | pd.Index | np.ndarray):
        return [_as_written(item) for item in value]
    if isinstance(value, np.generic):
        return pd.Timedelta(value) if isinstance(value, np.timedelta64) else value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _typed(options: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _typed(v) if isinstance(v, dict) else typed(key, v) if isinstance(v, str) else v
        for key, v in options.items()
    }


def _digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()
