"""Folders as a container has them: mount points, and places that not even root can write to."""

import os
import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def mounted(path, options="rw"):
    """An empty file system of its own at `path`, where this process may mount one."""
    os.makedirs(path, exist_ok=True)
    path = os.path.abspath(path)
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", path], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this process may not mount")
    try:
        yield path
    finally:
        subprocess.run(["umount", "-l", path], check=True)


@contextmanager
def read_only(path):
    if os.geteuid() == 0:
        with mounted(path, "ro"):
            yield
    else:
        os.makedirs(path, mode=0o555)
        yield
