"""How a command ends: its exit code, and one message for whatever is not a bug."""

import faulthandler
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

import click

from dask_strata import urls
from dask_strata.errors import MACHINE_ERRNOS, StrataError
from dask_strata.pipelines.jobs.errors import JobRunningError
from dask_strata.pipelines.views.text import printable

FAILED, MISTAKE, DRIFTED, RUNNING, QUARANTINED = 1, 2, 3, 4, 5
SIGNALS = (signal.SIGINT, signal.SIGTERM)
CLEAN_UP_SECONDS = 60.0


class Signalled(KeyboardInterrupt):
    """SIGTERM unwinds just as Ctrl-C does, so that every clean-up serves both."""


@contextmanager
def exit_codes(*, own_process: bool = False) -> Iterator[None]:
    """A command in its `own_process` ends that, if the clean-up after a signal takes too long."""
    with _signals(own_process) as received:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            # A library may have turned the interrupt into an error of its own.
            if received:
                leave(128 + received[0], f"Stopped by {signal.Signals(received[0]).name}.")
            code = _code(error)
            if code is None:
                raise
            origin = "The cluster failed: " if _from_cluster(error) else ""
            leave(code, f"Error: {origin}{urls.redacted(str(error)) or type(error).__name__}")


def leave(code: int, message: str) -> NoReturn:
    click.echo("\n".join(map(printable, message.split("\n"))), err=True)
    raise SystemExit(code)


def _code(error: BaseException) -> int | None:
    """None for a bug, whose traceback is worth showing."""
    if isinstance(error, JobRunningError):
        return RUNNING
    if isinstance(error, BrokenPipeError):
        return None  # As after `| head`, which click ends quietly.
    if getattr(error, "errno", None) in MACHINE_ERRNOS:
        return FAILED
    if isinstance(error, ConnectionError | FloatingPointError):
        return FAILED
    if isinstance(error, StrataError):
        return MISTAKE
    return FAILED if _from_cluster(error) or isinstance(error, OSError | MemoryError) else None


def _from_cluster(error: BaseException) -> bool:
    return type(error).__module__.startswith("distributed.")


@contextmanager
def _signals(own_process: bool) -> Iterator[list[int]]:
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if own_process and len(received) == 1:
            # Its timer needs no interpreter lock, and is left on: a thread can hold up the exit.
            faulthandler.dump_traceback_later(CLEAN_UP_SECONDS, exit=True, file=2)
        # A second signal lets the clean-up finish. A third ends it.
        if len(received) != 2:
            raise Signalled

    def unraisable(lost: "sys.UnraisableHookArgs") -> None:
        if isinstance(lost.exc_value, Signalled):
            # It fell in a __del__, where Python drops any exception, so it has to come again.
            threading.Timer(0.05, os.kill, (os.getpid(), received.pop())).start()
        else:
            report(lost)

    def unsignalled(_: logging.LogRecord) -> bool:
        # Dask's event loop logs a traceback if it is to cancel a request that has not yet begun.
        return not received

    loop_log = logging.getLogger("tornado.application")
    loop_log.addFilter(unsignalled)
    report, sys.unraisablehook = sys.unraisablehook, unraisable
    ours = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, interrupt) for number in ours}
    try:
        yield received
    finally:
        sys.unraisablehook = report
        loop_log.removeFilter(unsignalled)
        for number, handler in before.items():
            signal.signal(number, handler)
