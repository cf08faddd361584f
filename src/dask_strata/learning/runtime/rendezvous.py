"""How worker ranks find each other and form a process group.

Groups are built directly on a store, so they share nothing with other groups in the process, and
they listen only on the interface that they are given.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, Literal

import psutil
import torch.distributed

from dask_strata.learning.runtime.group import PeerLostError, talking_to_peers, yielding_threads
from dask_strata.learning.runtime.private_torch import distributed, gloo_group, nccl_group

logger = logging.getLogger(__name__)

_CONNECTING = timedelta(seconds=30)
#: A peer may be writing a checkpoint for this long. One that dies closes its sockets at once.
_COLLECTIVE = timedelta(minutes=30)
_ABORT_AFTER_SECONDS = 3.0


@dataclass(frozen=True)
class GroupAddress:
    """Where a group meets: the store of its first rank."""

    host: str
    port: int
    backend: Literal["gloo", "nccl"]


def open_store(host: str) -> Any:
    """A store on a free port of `host`. Left to itself, PyTorch listens on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        host, port, is_master=True, timeout=_CONNECTING, wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )  # fmt: skip


@talking_to_peers()
def join(
    address: GroupAddress, rank: int, size: int, host: str, cancelled: Callable[[], bool]
) -> Any:
    """This rank's process group, or None if it was cancelled before all had come."""
    store = distributed.TCPStore(address.host, address.port, timeout=_CONNECTING)
    # Building the group waits for the others too, but cannot be called off.
    store.add("present", 1)
    while store.add("present", 0) < size:
        if cancelled():
            return None
        time.sleep(0.002)
    if address.backend == "nccl":
        # 2 aborts the communicator on an error. The default also kills the worker's process.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        _keep_nccl_on(host)
        return nccl_group(store, rank, size, _COLLECTIVE)
    with yielding_threads():
        return gloo_group(store, rank, size, host, _CONNECTING, _COLLECTIVE)


def _keep_nccl_on(host: str) -> None:
    """NCCL takes no address, and left to itself prefers any interface to the loopback.

    It reads these variables once in a process, whose worker keeps its address for as long.
    """
    family, *_, (address, *_) = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    ours = ip_address(str(address).partition("%")[0])
    for name, entries in psutil.net_if_addrs().items():
        held = [ip_address(e.address.partition("%")[0]) for e in entries if e.family == family]
        # The loopback interface lists one of its many addresses.
        if any(each == ours or (each.is_loopback and ours.is_loopback) for each in held):
            if "NCCL_SOCKET_IFNAME" not in os.environ:
                # Without the "=", the name is a prefix.
                os.environ["NCCL_SOCKET_IFNAME"] = f"={name}"
                os.environ.setdefault("NCCL_SOCKET_FAMILY", family.name)
            return
    logger.warning("No interface has the address %s, so NCCL chooses its own.", host)


class _Abortable:
    """A group that refuses calls once its abort has begun.

    NCCL's abort holds the group's lock until the CUDA graph is destroyed, so the thread that owns
    the graph must not wait for that lock.
    """

    def __init__(self, group: Any) -> None:
        self._group, self._aborted = group, False

    def abort(self) -> None:
        self._aborted = True
        self._group.abort()

    def __getattr__(self, name: str) -> Any:
        if self._aborted:
            raise PeerLostError("The process group was aborted.")
        return getattr(self._group, name)


@contextmanager
def aborting(nccl: Any, cancelled: Callable[[], bool]) -> Iterator[Any]:
    """The group, aborted on leaving or soon after cancellation: NCCL never notices a dead peer."""
    group, left = _Abortable(nccl), threading.Event()

    def watch() -> None:
        while not (left.wait(0.2) or cancelled()):
            pass
        # Ranks that are all alive agree to stop within this time.
        left.wait(_ABORT_AFTER_SECONDS)
        group.abort()

    watcher = threading.Thread(target=watch, name="strata-nccl-watch", daemon=True)
    watcher.start()
    try:
        yield group
        # This rank's last collective may still be sending.
        with talking_to_peers():
            torch.cuda.current_stream().synchronize()
    finally:
        left.set()
        watcher.join()
