"""Real processes that run a job and go wrong at a chosen step of their writing.

They are forked from one server that has done the imports, so that each costs little.
"""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import dask
from commands import strata, write_day, write_job

from dask_strata.pipelines.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
ADDITIONS = {"os.rename", "os.link", "os.symlink", "os.mkdir"}
CHANGES = {*ADDITIONS, "os.remove", "os.rmdir"}
WARM = "STRATA_TEST_WARM"


def start(job, action, *settings):
    return spawn(_run, job, action, settings)


def spawn(function, *arguments):
    CONTEXT.set_forkserver_preload([__name__])
    process = CONTEXT.Process(target=function, args=arguments)
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    with mock.patch.dict(os.environ, {"PYTHONPATH": path, WARM: "1"}):
        process.start()
    return process


def exit_code(job, action, *settings):
    process = start(job, action, *settings)
    process.join()
    return process.exitcode


def _run(job, action, settings):
    action(*settings)
    main(["run", job])


def _at(step, act, watched=CHANGES):
    """Call `act` just before the change to the disk of that number, or first to such a path."""
    changes = itertools.count()

    def hook(event, arguments):
        if event in watched and (next(changes) == step or str(step) in Path(arguments[0]).parts):
            act()

    sys.addaudithook(hook)


def killed_at(step, number=signal.SIGKILL):
    def act():
        if not sent:
            sent.append(number)
            os.kill(os.getpid(), number)

    sent = []
    _at(step, act)


def out_of_space_at(step):
    def act():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _at(step, act, ADDITIONS)


def files_limited_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def paused_at(step, arrived, resume):
    _at(step, lambda: (arrived.set(), resume.wait()))


if os.environ.pop(WARM, None):
    # The server loads the compiled kernels once. No pool of threads may be left for the forks.
    with tempfile.TemporaryDirectory() as place, chdir(place), dask.config.set(scheduler="sync"):
        for number in (1, 2):
            write_day(number)
            strata("run", write_job())
