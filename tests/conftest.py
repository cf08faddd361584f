import shutil
from pathlib import Path

import cupy_on_cpu
import pytest
from cuda_on_cpu import Emulator
from hypothesis import HealthCheck, settings

from dask_strata.device import cuda_problem

pytest_plugins = ["gpu_runs"]

settings.register_profile(
    "strata",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("strata")

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("running the CUDA kernels on the CPU needs g++")
    if not cuda_problem():
        pytest.skip("there is a real GPU, whose arrays Dask would confuse with the stand-in's")
    return Emulator(tmp_path_factory.mktemp("cuda_on_cpu"))


@pytest.fixture
def stand_in(emulator):
    """CuPy's stand-in, which is this process's CuPy for one test."""
    cupy_on_cpu.install(emulator)
    yield cupy_on_cpu.cupy
    cupy_on_cpu.uninstall()


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED.is_dir():
        pytest.skip("the public test data is not in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def cluster():
    """Two one-thread worker processes. A test that kills a worker starts its own cluster."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as running:
        yield running


@pytest.fixture
def client(cluster):
    """The current client, for one test."""
    from distributed import Client

    with Client(cluster) as connected:
        yield connected
