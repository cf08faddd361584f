"""What all commands share: their input, and the way that they give a result.

- `-q`, `--columns`, `--keep` and `--by` take several values, repeated or with commas. A `--by`
  column whose own name has a colon or a comma is taken whole. With groups, `describe` leaves out
  the columns that have no quantiles.
- The output of `bin` and `predict` may be an empty folder or a mount point. `--overwrite` replaces
  earlier codes or predictions once the new ones are all written, and keeps notes such as a README.
  It refuses a folder of other data, the input, and the bins of `--binner`. A command stopped during
  those last moves leaves a folder that is not read as data: run it again.
- A model needs another folder than `--checkpoint-dir`.
- `bin` writes Parquet, or h5ad for sparse files. Columns without bins pass through, and those of
  `--keep` are never binned.
- `predict` writes the kept columns, `prediction` and `probability`, in the rows' order. `--top-k 2`
  adds `prediction_2` and `probability_2`. A regressor gives `prediction`, and `-q 0.9` adds
  `quantile_0.9`. `--embed` adds `embedding_0` and so on.
- `demo` needs the `demo` extra. `doctor` exits with 1 if it finds any problem, and with `--json`
  gives each process a `self_check`, with `device` and `passed`.

In JSON, a missing value is `null`. Infinities (`"inf"`), decimals and times (ISO 8601) are text. In
`describe` and `quantile`, each column's list of quantiles follows the list `q`. A column of
`describe` that has none gives up to 20 `common` values, each as text with a `count` that is too low
by at most `count_error`. The others have `sum`, `mean` and `std`. From a saved sketch, `quantile`
gives `rank_errors` in the shape of `quantiles`, or with `-o` their largest `rank_error`.
With `--by` there are `by` and `groups`: a list of objects, each with its `key`, and its `quantiles`
or `columns` as without groups.
"""

import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from typing import Any, Self

import click
import pandas as pd
from rich.cells import cell_len

from dask_strata import checks, urls
from dask_strata.errors import InvalidValueError, StrataError
from dask_strata.pipelines import progress
from dask_strata.pipelines.cli.exits import leave
from dask_strata.pipelines.cli.names import split_names
from dask_strata.pipelines.cli.saved import Saved
from dask_strata.pipelines.cli.tables import TableFile
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset, feed_for, open_dataset
from dask_strata.pipelines.plain import to_json, typed
from dask_strata.pipelines.views.text import counted, printable, shown
from dask_strata.sources.filters.text import condition_of

#: Where a table on the terminal stops.
MOST_ROWS = 200


@dataclass(frozen=True)
class Result:
    """What a command found, for programs and for people. A `complaint` has an exit code."""

    #: Or a function that gives them, if that is work which only JSON needs.
    facts: Any
    lines: Iterable[str]
    complaint: tuple[int, str] | None = None

    def headed(self, line: str) -> Self:
        return replace(self, lines=[line, *self.lines])


def execute(command: Callable[..., Result], as_json: bool, arguments: dict[str, Any]) -> None:
    where = {f"--{name}": arguments.pop(name) for name in ("cluster", "profile")}
    session = Session(*where.values())
    # Whatever is printed on the way is no part of the result.
    with progress.on_console(), redirect_stdout(sys.stderr), _plain_warnings(), session:
        if "files" in arguments:
            paths = arguments.pop("files")
            arguments["data"] = data = _input(paths, arguments, where)
            if "table" in arguments:
                path, overwrite = arguments["table"], arguments.pop("overwrite")
                if path is not None:
                    arguments["table"] = table = TableFile(path, overwrite)
                    table.check(paths, feed_for(data).files if isinstance(data, Dataset) else [])
            if isinstance(data, Dataset):
                session.join()
        result = command(session, **arguments)
    if as_json:
        click.echo(to_json(result.facts() if callable(result.facts) else result.facts))
    else:
        click.echo("\n".join(map(printable, result.lines)))
    if result.complaint:
        leave(*result.complaint)


def written(file: TableFile, table: pd.DataFrame) -> Result:
    file.write(table)
    facts = {"output": urls.public(file.path), "rows": len(table)}
    return Result(facts, [f"Wrote {counted(len(table), 'row')} to {facts['output']}."])


class _WarningLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        _show_warning(record.getMessage() + (f" ({error!r})" if error else ""))


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show warnings, raised or logged, as one line each and without tracebacks."""
    logger, handler = logging.getLogger("dask_strata"), _WarningLines(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        logger.removeHandler(handler)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print("Warning:", printable(urls.redacted(" ".join(str(message).split()))), file=sys.stderr)


def _input(
    paths: Sequence[str], arguments: dict[str, Any], where: dict[str, Any]
) -> Dataset | Saved:
    """Takes the flags for reading out of `arguments`. A command with `--rolling` takes a sketch."""
    format, filters, options = (arguments.pop(name) for name in ("format", "filters", "options"))
    try:
        return _open(paths, format, filters, options)
    except StrataError:
        # Only now, so that no store is asked for a manifest beside every path of data.
        if "rolling" not in arguments:
            raise
        flags = where | {"--format": format, "--option": options or None}
        flags |= {"--weights": arguments["weights"], "--eps": arguments.get("eps")}
        flags["--nonzero"] = arguments["nonzero"] or None
        if (saved := Saved.at(paths, filters, flags)) is None:
            raise
        return saved


def _open(
    files: Sequence[str], format: str | None, filters: Sequence[str], options: Sequence[str]
) -> Dataset:
    settings = {}
    for option in options:
        key, equals, value = option.partition("=")
        if not equals or key in ("data", "columns", "format"):
            raise InvalidValueError(f"--option takes a reader's KEY=VALUE, not {option!r}.")
        settings[key] = typed(key, value)
    if filters:
        if "filters" in settings:
            raise InvalidValueError("Give either --filter or --option filters=, not both.")
        settings["filters"] = [condition_of(text) for text in filters]
    return open_dataset(list(files), format=format, **settings)


def column_names(data: Dataset, given: Iterable[str | None]) -> list[str]:
    """Names that the data has."""
    names = split_names(data.columns, given)
    data._feed.schema.positions(names)
    return names


def check_columns(data: Dataset, *names: str | None) -> None:
    data._feed.schema.positions([name for name in names if name is not None])


def shares(given: Iterable[str]) -> list[float]:
    found = []
    for text in ",".join(given).split(","):
        try:
            found.append(float(text))
        except ValueError:
            raise InvalidValueError(f"-q takes numbers such as 0.5, not {text!r}.") from None
    return [checks.number("-q", share, 0, 1) for share in dict.fromkeys(found)]


def table_lines(
    header: Sequence[str], rows: Iterable[Sequence[object]], n_names: int = 1
) -> Iterator[str]:
    """Aligned columns, the first `n_names` to the left. Each row stays one line, for grep."""
    cells = [list(header), *([shown(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        yield "  ".join(
            cell + gap if i < n_names else gap + cell
            for i, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        )
