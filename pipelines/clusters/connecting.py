"""`connect`: from a profile to a client. A cluster started here listens on 127.0.0.1 only."""

import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, cast

from distributed import Client, LocalCluster, Security
from distributed.comm import get_address_host_port

from dask_strata.device import cuda_problem
from dask_strata.errors import (
    DeviceError,
    InvalidValueError,
    MissingExtraError,
    MissingFileError,
    StrataError,
    listing,
)
from dask_strata.extras import install_command, require
from dask_strata.graphs.private_distributed import client_status, make_default, run_within
from dask_strata.graphs.training.executors import Call
from dask_strata.graphs.watching import watching_cluster
from dask_strata.pipelines.clusters import DEFAULT_FILE
from dask_strata.pipelines.clusters.profiles import (
    Auto,
    ClusterFile,
    Cpu,
    Cuda,
    Profile,
    Scheduler,
    Tls,
)
from dask_strata.pipelines.settings import read_settings

logger = logging.getLogger(__name__)
HOST = "127.0.0.1"
#: How long a scheduler that has been reached may take to answer.
ANSWER_SECONDS = 30.0
#: A pool that grows as needed, and hands back all but a quarter of the GPU for PyTorch to use.
_DEFAULT_POOL = {"rmm_async": True, "rmm_release_threshold": "0.25"}


class ClusterError(StrataError, ConnectionError):
    """The scheduler or its workers cannot be reached."""


class ProfileClient(Client):  # type: ignore[misc]
    """The client of a profile. It closes a cluster that was started for it."""

    #: Whether each graph that is waited for publishes its progress.
    watched = False

    def get(self, dsk: Any, keys: Any, *args: Any, **options: Any) -> Any:
        watched = self.watched and options.get("sync", True)
        with watching_cluster(self, dsk) if watched else nullcontext():
            return super().get(dsk, keys, *args, **options)

    def close(self, *args: Any, **kwargs: Any) -> Any:
        cluster = self.cluster
        try:
            if cluster is not None and client_status(self) == "running" and not self.asynchronous:
                # A worker whose heartbeat meets the closing scheduler would log a traceback.
                try:
                    run_within(self, 2, logging.disable)
                except Exception as error:
                    logger.info("The workers were not silenced before closing: %r", error)
            return super().close(*args, **kwargs)
        finally:
            if cluster is not None:
                cluster.close()


def connect(
    cluster: str | os.PathLike[str] = DEFAULT_FILE, *, profile: str | None = None
) -> Client:
    """Start a local cluster or join a running one, and make its client the current one.

    Parameters
    ----------
    cluster
        A file of profiles, or a scheduler's address such as ``tcp://host:8786``. If the default
        file, ``cluster.yaml``, is not there, the built-in profiles ``auto``, ``cpu`` and ``cuda``
        serve.
    profile
        A profile's name. None takes the file's ``default``.

    Returns
    -------
    distributed.Client
        Closing it also closes the cluster, if that was started here.

    See Also
    --------
    distributed.Client : Any other client serves as well.

    Examples
    --------
    >>> import dask_strata as ds
    >>> import pandas as pd
    >>> with ds.connect(profile="cpu"):
    ...     print(ds.exact_quantile(pd.DataFrame({"x": [1, 2, 3]})).tolist())
    [2]
    """
    return open_profile(*find_profile(cluster, profile))


def find_profile(cluster: str | os.PathLike[str], name: str | None) -> tuple[Profile, Path]:
    """The profile, checked but not started, and the folder that its paths are relative to."""
    where = os.fspath(cluster)
    if "://" in where:
        if name is not None:
            raise InvalidValueError(f"{where} is a scheduler's address, which takes no profile.")
        return Scheduler(address=where), Path.cwd()
    path = Path(os.path.expanduser(where))
    built_in = where == DEFAULT_FILE and not path.exists()
    file = ClusterFile() if built_in else read_settings(path, ClusterFile)
    name = name or file.default
    if name not in file.named:
        origin = f"There is no {DEFAULT_FILE} here, so there is" if built_in else f"{where} has"
        raise InvalidValueError(
            f"{origin} no profile {name!r}. The profiles are {listing(file.named, 30)}."
        )
    profile = file.named[name]
    if isinstance(profile, Auto):
        profile = file.named["cuda" if find_spec("dask_cuda") and not cuda_problem() else "cpu"]
    return profile, path.absolute().parent


def open_profile(profile: Profile, home: Path) -> ProfileClient:
    if isinstance(profile, Scheduler):
        return _join(profile, home)
    if isinstance(profile, Auto):
        raise InvalidValueError("The profiles cpu and cuda cannot be of kind auto.")
    if isinstance(profile, Cuda):
        _check_cuda(profile)
    make = require("dask_cuda").LocalCUDACluster if isinstance(profile, Cuda) else LocalCluster
    cluster = _started(make, local_arguments(profile, home))
    try:
        client = ProfileClient(cluster)
    except BaseException:
        cluster.close()
        raise
    needs = "" if find_spec("bokeh") else f" (needs: {install_command('notebook')})"
    notices = sys.stdout if "ipykernel" in sys.modules else sys.stderr  # Jupyter paints stderr red.
    print(f"Dask dashboard: {client.dashboard_link}{needs}", file=notices)
    return client


def _check_cuda(profile: Cuda) -> None:
    """dask-cuda would find some of these packages missing only in a worker that it has started."""
    if problem := cuda_problem():
        raise DeviceError(f"The cuda profile cannot start. {problem} The cpu profile needs no GPU.")
    for setting, value in profile:
        package = "rmm" if setting.startswith("rmm_") else "cudf" if "cudf" in setting else None
        if value and package and not find_spec(package):
            raise MissingExtraError(f"{setting} needs {package}. Run: {install_command('cudf')}")
    if profile.over_ucx and not find_spec("distributed_ucxx"):
        raise MissingExtraError(
            "UCX needs distributed-ucxx. Run: pip install distributed-ucxx-cu13"
        )


def local_arguments(profile: Cpu | Cuda, home: Path) -> dict[str, Any]:
    """The arguments of `LocalCluster` or `LocalCUDACluster`."""
    arguments = profile.model_dump(exclude_none=True, exclude={"kind", "dashboard_port"})
    if profile.local_directory:
        arguments["local_directory"] = str(home / os.path.expanduser(profile.local_directory))
    if devices := arguments.get("CUDA_VISIBLE_DEVICES"):
        arguments["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    chosen = any(setting.startswith("rmm_") for setting in arguments)
    # dask-cuda imports cuDF if it can, which makes CuPy ask the driver for every array.
    if isinstance(profile, Cuda) and find_spec("cudf") and not (chosen or profile.over_ucx):
        arguments |= _DEFAULT_POOL
    return {
        **arguments,
        "host": HOST,
        "dashboard_address": f"{HOST}:{profile.dashboard_port}",
    }


def _started(make: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Dask cannot close a cluster that is half started, so an interrupt waits for the start."""

    def start() -> Any:
        with _interrupts_kept_from_children():
            return make(**arguments)

    made = Call().run(start, daemon=True)
    try:
        return made.result()
    except KeyboardInterrupt:
        wait([made], ANSWER_SECONDS)
        made.add_done_callback(_close_made)
        raise


def _close_made(made: Future[Any]) -> None:
    if made.exception() is None:
        made.result().close()


@contextmanager
def _interrupts_kept_from_children() -> Iterator[None]:
    """Ctrl-C and Jupyter's stop button signal the whole process group, but workers must live on.

    Threads inherit the mask of signals, and pass it to the processes that they start.
    """
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # Started later, it would clear the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _join(profile: Scheduler, home: Path) -> ProfileClient:
    address = profile.address or _address_in(_existing(profile.scheduler_file or "", home))
    address = address if "://" in address else f"{'tls' if profile.tls else 'tcp'}://{address}"
    try:
        get_address_host_port(address, strict=True)
    except ValueError:
        raise InvalidValueError(f"{address} is no address such as tcp://host:8786.") from None
    security = _security(profile.tls, home) if profile.tls else Security()
    if address.startswith("tls://") and not security.tls_ca_file:
        raise InvalidValueError(f"{address} needs a profile with tls: ca_file, cert and key.")
    if profile.tls and not address.startswith(("tls://", "wss://")):
        raise InvalidValueError(f"The profile has tls, but {address} is not encrypted.")
    try:
        client = _connected(address, security, profile.timeout)
    except OSError as error:
        cause = error.__cause__ or error
        raise ClusterError(f"Cannot reach the scheduler at {address}: {cause}") from None
    try:
        if profile.wait_for_workers:
            client.wait_for_workers(profile.wait_for_workers, timeout=profile.timeout)
    except BaseException as error:
        client.close()
        if isinstance(error, TimeoutError):
            raise ClusterError(f"The scheduler at {address} has too few workers. {error}") from None
        raise
    make_default(client)
    return client


def _connected(address: str, security: Security, timeout: float) -> ProfileClient:
    """Dask's timeout covers reaching a port, but not the answer of a scheduler that is frozen.

    The client is not yet the default one: if we give up, it goes on trying, and must get no work.
    """
    made = Call().run(
        lambda: ProfileClient(address, security=security, timeout=timeout, set_as_default=False),
        daemon=True,
    )
    try:
        if not wait([made], timeout + ANSWER_SECONDS).done:
            raise TimeoutError(f"it did not answer within {timeout + ANSWER_SECONDS:g} s")
    except BaseException:
        made.add_done_callback(_close_made)
        raise
    return cast(ProfileClient, made.result())


def _address_in(path: Path) -> str:
    # Dask itself would wait for ever for a scheduler file that is not there.
    try:
        return str(json.loads(path.read_bytes())["address"])
    except (ValueError, KeyError, TypeError):
        raise InvalidValueError(f"{path} is not a file that a Dask scheduler wrote.") from None


def _security(tls: Tls, home: Path) -> Security:
    return Security(
        require_encryption=True,
        tls_ca_file=str(_existing(tls.ca_file, home)),
        tls_client_cert=str(_existing(tls.cert, home)),
        tls_client_key=tls.key and str(_existing(tls.key, home)),
    )


def _existing(name: str, home: Path) -> Path:
    path = home / os.path.expanduser(name)
    if not path.is_file():
        raise MissingFileError(f"The cluster profile names {path}, which is not there.")
    return path
