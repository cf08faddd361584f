import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from dask_strata.learning.runtime import rendezvous

INTERFACES = {
    "eth0": [(socket.AF_INET, "192.0.2.5"), (socket.AF_INET6, "fe80::1%eth0")],
    "ib0": [(psutil.AF_LINK, "00:11:22:33:44:55"), (socket.AF_INET, "192.0.2.9")],
    "lo": [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")],
}


@pytest.mark.parametrize(
    ("host", "preset", "wanted"),
    [
        ("127.0.0.1", {}, ("=lo", "AF_INET")),
        ("127.0.1.1", {}, ("=lo", "AF_INET")),
        ("::1", {}, ("=lo", "AF_INET6")),
        ("192.0.2.9", {}, ("=ib0", "AF_INET")),
        ("192.0.2.77", {}, (None, None)),
        ("127.0.0.1", {"NCCL_SOCKET_IFNAME": "ib"}, ("ib", None)),
    ],
)
def test_nccl_is_built_on_the_interface_of_the_workers_address(monkeypatch, host, preset, wanted):
    """`host` is only looked for among the made-up interfaces. Nothing connects to it."""
    interfaces = {
        name: [SimpleNamespace(family=family, address=address) for family, address in held]
        for name, held in INTERFACES.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(os, "environ", dict(preset))
    names = "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY"
    monkeypatch.setattr(rendezvous, "nccl_group", lambda *_: tuple(map(os.environ.get, names)))
    store = rendezvous.open_store("127.0.0.1")
    address = rendezvous.GroupAddress("127.0.0.1", store.port, "nccl")
    assert rendezvous.join(address, 0, 1, host, lambda: False) == wanted
