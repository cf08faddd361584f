"""The command line: its commands and flags. It imports only click, so that `--help` is quick.

Each command's work is the function of the same name in the module of that name.
"""

import atexit
import gc
from collections.abc import Callable
from importlib import import_module
from typing import Any

import click

from dask_strata import __version__
from dask_strata.pipelines.cli.exits import exit_codes

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


@click.group("strata", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="dask-strata")
def main() -> None:
    """Quantiles, bins and many-class models for tables too large for memory.

    FILES are paths, folders, globs or URLs of Parquet, CSV, JSON Lines, Delta, h5ad, Zarr or SCDL.
    describe and quantile also take a saved sketch.

    Exit codes: 0 done, 1 failed, 2 a mistake in the command or its input, 3 too much drift,
    4 the job is already running, 5 the job is holding files back.
    """


def _command(name: str, summary: str, *parameters: click.Parameter) -> None:
    def callback(as_json: bool, **arguments: Any) -> None:
        # Another program that calls a command may want to live on after Ctrl-C.
        program = click.get_current_context().find_root().info_name
        if own_process := program in ("dask-strata", "dask", "python -m dask"):
            _collect_less()
        with exit_codes(own_process=own_process):
            common = import_module(f"{__name__}.common")
            common.execute(getattr(import_module(f"{__name__}.{name}"), name), as_json, arguments)

    shared = [
        _option("--cluster", "FILE", "A file of profiles, or a scheduler's address."),
        _option("--profile", "NAME", "auto, cpu, cuda, or a profile of the cluster file."),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."),
    ]
    main.add_command(click.Command(name, None, callback, [*parameters, *shared], help=summary))


def _collect_less() -> None:
    """Searching the imported modules for garbage, and again at exit, takes a fifth of a start."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _option(flags: str, metavar: str, text: str, **settings: Any) -> click.Option:
    return click.Option(flags.split(), metavar=metavar, help=text, show_default=True, **settings)


def _flag(flag: str, text: str) -> click.Option:
    return click.Option([flag], is_flag=True, help=text)


def _output(metavar: str, text: str, **settings: Any) -> click.Option:
    return _option("-o --output", metavar, text, **(settings or {"required": True}))


def _quantiles(**settings: Any) -> click.Option:
    return _option("-q q", "Q", "A share from 0 to 1. Repeat it, or use commas.", **settings)


def _time_limit(default: float) -> click.Option:
    seconds = click.FloatRange(0, min_open=True)
    return _option("--time-limit", "SECONDS", "For all of the fit.", type=seconds, default=default)


FILES = (
    click.Argument(["files"], nargs=-1, required=True),
    _option("--format", "NAME", "The files' format, if their names do not tell it."),
    _option("--filter filters", "TEST", "Only such rows: 'month >= 7'. Repeatable.", multiple=True),
    _option("--option options", "KEY=VALUE", "A reader's option. Repeatable.", multiple=True),
)
MODEL = click.Argument(["model"])
COLUMNS = _option("-c --columns", "NAMES", "Only these. Repeat it, or use commas.", multiple=True)
WEIGHTS = _option("--weights", "COLUMN", "The column of the rows' weights.")
LABEL = _option("--label", "COLUMN", "The column to predict.", required=True)
KEEP = _option("--keep", "NAMES", "Columns to copy to the output unchanged.", multiple=True)
BY = _option("--by", "KEY", "For each group: carrier, or time:1D. Repeatable.", multiple=True)
ROLLING = _option("--rolling", "WINDOW", "Of a saved sketch by time: windows such as 24h.")
TABLE = (
    _option("-o --output table", "FILE", "Write the results to a .csv or .parquet file."),
    _flag("--overwrite", "Replace that file if it exists."),
)
OVERWRITE = _flag("--overwrite", "Replace the earlier results in that folder.")
OVERWRITE_MODEL = click.Option(
    ["--overwrite/--no-overwrite"],
    default=True,
    show_default=True,
    help="Replace an earlier model.",
)
NONZERO = _flag("--nonzero", "Leave out zeros.")

_command(
    "describe",
    "Show each column's quantiles, their proven error, and its mean.",
    *FILES,
    _quantiles(multiple=True, default=["0,0.25,0.5,0.75,1"]),
    COLUMNS,
    BY,
    ROLLING,
    WEIGHTS,
    _option("--eps", "SHARE", "The largest rank error allowed.  [default: 0.001]", type=float),
    NONZERO,
    *TABLE,
)
_command(
    "quantile",
    "Compute exact quantiles of files, or ask a saved sketch.",
    *FILES,
    _quantiles(multiple=True, default=["0.5"]),
    COLUMNS,
    BY,
    ROLLING,
    WEIGHTS,
    _option(
        "--method",
        "NAME",
        "Any of numpy.quantile's, such as linear (as in pandas), nearest or median_unbiased.",
        default="inverted_cdf",
    ),
    NONZERO,
    *TABLE,
)
_command(
    "bin",
    "Replace values by the codes of equal-frequency bins.",
    *FILES,
    _output("DIR", "The folder for the codes. The bins go in its _binner."),
    OVERWRITE,
    _option("--bins", "N", "The most bins a column.  [default: 255]", type=int),
    _flag("--exact", "Find edges that do not depend on the partitioning."),
    _option("--binner", "DIR", "Use these stored bins, and fit none."),
    COLUMNS,
    BY,
    WEIGHTS,
    KEEP,
)
_command(
    "train",
    "Train a classifier or a regressor within a time limit.",
    *FILES,
    LABEL,
    _output("MODEL", "The folder for the model."),
    OVERWRITE_MODEL,
    _option(
        "--task",
        "NAME",
        "classification, or regression for a label that is an amount.",
        type=click.Choice(["classification", "regression"]),
        default="classification",
    ),
    _time_limit(60),
    _option("--max-epochs", "N", "The most passes over the rows.", type=int),
    _option("--checkpoint-dir", "DIR", "A shared folder, from which a killed fit resumes."),
    _flag("--neighbours/--no-neighbours", "Let the model keep training rows, for their vote."),
    _option("--seed", "N", "The random state.", type=int, default=0),
    _option("--text-columns", "NAMES", "Columns to read as words, not categories.", multiple=True),
    _option("--groups", "COLUMN", "Hold out whole groups of this column for validation."),
    _option(
        "--class-weight", "balanced", "Weigh all classes alike.", type=click.Choice(["balanced"])
    ),
    COLUMNS,
    WEIGHTS,
)
_command(
    "predict",
    "Write each row's likeliest classes, or its mean and quantiles, as Parquet.",
    MODEL,
    *FILES,
    _output("DIR", "The folder for the predictions."),
    OVERWRITE,
    KEEP,
    _option("--top-k", "K", "Classes a row.", type=click.IntRange(1), default=1),
    _quantiles(multiple=True),
    _flag("--embed", "Add each row's embedding, a column a dimension."),
)
_command(
    "evaluate",
    "Score a model on labelled rows.",
    MODEL,
    *FILES,
    LABEL,
    WEIGHTS,
    _flag("--by-class", "Give precision, recall, F1 and support for each class."),
)
_command(
    "export",
    "Write a model as an ONNX file.",
    MODEL,
    _output("FILE.onnx", "The file to write."),
    _flag("--overwrite", "Replace that file if it exists."),
    _quantiles(multiple=True),
)
_command(
    "run",
    "Run a job file on the files that are new.",
    click.Argument(["job"], metavar="JOB.yaml"),
    _flag("--refit", "Fit the bins again, which changes what their codes mean."),
    _option("--accept", "FILE", "Publish this held or new file. Repeatable.", multiple=True),
    _flag("--accept-drift", "Publish even if the drift is over the job's limit."),
    _flag("--dry-run", "Judge the new files, and write nothing."),
)
_command(
    "demo",
    "Learn the regions of 235,000 real places, on two workers.",
    _output("DIR", "The folder for the places and the model.", default="strata-demo"),
    OVERWRITE_MODEL,
    _time_limit(40),
)
_command("doctor", "Check the installation, here and on every worker.")
