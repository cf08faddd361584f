"""Kills the command if it does not end soon after SIGTERM or Ctrl-C.

C code that holds the interpreter's lock, as h5py can on a damaged file, keeps every Python handler
and thread from running. Python still writes the signal's number to its wake-up pipe, so a small
process, which runs this file, waits at the other end.
"""

import os
import select
import signal
import subprocess
import sys
import time

#: For Python's handler to start, and then for the clean-up.
UNHEARD_SECONDS, CLEAN_UP_SECONDS = 10.0, 60.0
_HEARD = b"\0"
_watcher: "subprocess.Popen[bytes] | None" = None


def start() -> None:
    """Watch this process until it exits, since a stuck thread can also hold up its exit."""
    global _watcher
    limits = map(str, (os.getpid(), UNHEARD_SECONDS, CLEAN_UP_SECONDS))
    _watcher = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, *limits],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert _watcher.stdin
    os.set_blocking(_watcher.stdin.fileno(), False)
    signal.set_wakeup_fd(_watcher.stdin.fileno(), warn_on_full_buffer=False)


def heard() -> None:
    """Say that the clean-up has begun."""
    if _watcher and _watcher.stdin and _watcher.poll() is None:
        _watcher.stdin.write(_HEARD)


def _watch(parent: int, unheard: float, clean_up: float) -> None:
    # A service manager signals every process of the command.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signalled, limit = None, unheard
    while signalled is None or time.monotonic() < signalled + limit:
        if select.select([0], [], [], None if signalled is None else 0.1)[0]:
            if not (byte := os.read(0, 1)):
                return
            if byte == _HEARD:
                limit = clean_up
            elif byte[0] in (signal.SIGINT, signal.SIGTERM) and signalled is None:
                signalled = time.monotonic()
    if os.getppid() == parent:
        try:
            print(f"Killed: the command had not stopped after {limit:g} s.", file=sys.stderr)
        finally:
            os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), *map(float, sys.argv[2:]))
