"""A contender in a process of its own, with a limit on its time."""

import math
import multiprocessing
import re
import time
from pathlib import Path
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    #: The limit if it was stopped, and NaN if it failed.
    seconds: float
    #: The process's peak in MiB, and how much of that the timed call added.
    peak: float = math.nan
    added: float = math.nan
    answers: Any = None
    #: Why there are no answers.
    trouble: str = ""


def measured(prepare, *args, limit=None):
    """`prepare(*args)` imports and warms up, and returns the call that is timed."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, prepare, args))
    process.start()
    theirs.close()
    try:
        before = ours.recv()
        seconds, trouble = ours.recv() if ours.poll(limit) else (limit, "stopped")
        peak = _mebibytes(process.pid, "VmHWM")
        ours.send("Sending the answers adds nothing to that peak.")
        return Outcome(seconds, peak, peak - before, None if trouble else ours.recv(), trouble)
    except EOFError:
        return Outcome(math.nan, trouble="died")
    finally:
        process.kill()
        process.join()


def _serve(pipe, prepare, args):
    call = prepare(*args)
    pipe.send(_mebibytes("self", "VmRSS"))
    started, answers = time.perf_counter(), None
    try:
        answers = call()
        pipe.send((time.perf_counter() - started, ""))
    except Exception as error:  # Such as running out of memory
        pipe.send((math.nan, f"failed: {str(error)[:80]}"))
    pipe.recv()
    pipe.send(answers)


def _mebibytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
