"""Our uses of what Dask does not promise to keep. A test names each one that an upgrade breaks."""

from collections.abc import Callable
from typing import Any, Self

from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr.io.io import FromGraph
from dask.dataframe.dask_expr.io.parquet import ReadParquet


def example_of(collection: Any) -> Any:
    """An empty frame, series or array that is like the collection's partitions."""
    return collection._meta


def untuned(frame: Any) -> Any:
    """`frame.optimize()` without the step that fuses Parquet partitions by the columns chosen.

    Dask's own switch for that step is a setting, which all the threads of a process would share.
    """
    return new_collection(frame.expr.simplify().lower_completely().simplify().fuse())


def guarded(frame: Any, reads_from: Callable[[str], bool]) -> Any:
    """A frame from `from_graph`, whose `to_parquet` never clears a folder that it `reads_from`.

    Dask looks for `ReadParquet` among a frame's expressions, and refuses to overwrite a folder if
    `(str(expression.path).rstrip("/") + "/").startswith(folder)`. The expression that is added here
    answers that question, also after `optimize`, and adds no task to the graph.
    """
    question = _PathsRead(_AnyPath(reads_from), frame.expr._name)
    return new_collection(_GuardedGraph(*frame.expr.operands, question))


class _AnyPath:
    """Stands for all of a frame's files in Dask's comparison, which knows one path and no link."""

    def __init__(self, reads_from: Callable[[str], bool]) -> None:
        self.startswith = reads_from

    def __add__(self, _: str) -> Self:
        return self

    def __str__(self) -> str:
        return type("Text", (str,), {"rstrip": lambda *_: self})("files")  # type: ignore[no-any-return]


class _PathsRead(ReadParquet):  # type: ignore[misc]
    _parameters = ["path", "frame_name"]  # noqa: RUF012
    _meta = None
    _filtered = False
    _fusion_compression_factor = 1

    def __dask_tokenize__(self) -> str:
        return str(self.operand("frame_name"))

    def _divisions(self) -> tuple[None, None]:
        return None, None

    def _layer(self) -> dict[Any, Any]:
        return {}

    def _simplify_up(self, parent: Any, dependents: Any) -> None:
        return None


class _GuardedGraph(FromGraph):  # type: ignore[misc]
    _parameters = [*FromGraph._parameters, "question"]  # noqa: RUF012

    def __dask_tokenize__(self) -> str:
        return str(self.operand("question")._name)
