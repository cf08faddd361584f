"""Errors that the user can mend.

Each derives from `StrataError` and from the built-in type that a caller would expect, takes one
message, and so survives the trip from a worker. No message keeps the credentials of a URL.
"""

import errno
from collections.abc import Iterable
from itertools import islice

from dask_strata.urls import redacted

#: Faults of the machine, such as a full disk, which say nothing of the input or the settings.
MACHINE_ERRNOS = (
    errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM,
    errno.ESTALE,
)  # fmt: skip


class StrataError(Exception):
    """A problem with the input or the settings. The message names the file, column or setting.

    See Also
    --------
    ValueError, OSError : Each error is also of the built-in type that suits it.

    Examples
    --------
    >>> import dask_strata as ds
    >>> try:
    ...     ds.exact_quantile("absent.parquet")
    ... except ds.StrataError as error:
    ...     print(isinstance(error, FileNotFoundError))
    True
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(arg) if isinstance(arg, str) else arg for arg in args))


class InvalidValueError(StrataError, ValueError):
    """A setting, a value in the data, or a file's content is not usable."""


class RowError(InvalidValueError):
    """A message without its end, and a row of a partition. Whoever read it says where that lies."""


class ReplacedError(InvalidValueError):
    """Something else was saved in the place of a stored thing that was being read."""


class InvalidTypeError(StrataError, TypeError, ValueError):
    """An argument or a column is of a type that cannot serve."""


class UnknownColumnError(StrataError, KeyError, ValueError):
    """A column was asked for that the data does not have."""

    # KeyError would show the message in quotes, with escapes.
    __str__ = Exception.__str__


class OutOfRangeError(StrataError, IndexError, ValueError):
    """A row or a label lies outside the range that exists."""


class MissingFileError(StrataError, FileNotFoundError):
    """A path matches nothing, or a file has vanished."""


class FileAccessError(StrataError, OSError):
    """A file cannot be read or written."""


class OccupiedPathError(StrataError, FileExistsError):
    """Writing would destroy something that is not ours."""


class MissingExtraError(StrataError, ImportError):
    """An optional dependency is not installed."""


class DeviceError(StrataError, RuntimeError):
    """The device that was asked for is not there."""


class AsynchronousClientError(StrataError, RuntimeError):
    """A call that waits for its result was made under an asynchronous Dask client."""


class TooLargeError(StrataError, MemoryError, ValueError):
    """The work or its result would not fit in memory."""


class TimeLimitError(StrataError, TimeoutError, ValueError):
    """The time limit is too short for any result."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, quoted, for a message."""
    shown = [repr(item) for item in islice(items, most + 1)]
    return ", ".join(shown if len(shown) <= most else [*shown[:most], "..."])
