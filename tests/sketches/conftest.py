import shutil

import dask
import pytest
from cuda_on_cpu import EmulatedRuntime

from dask_strata import device
from dask_strata.sketches.cuda import columns, counting, runtime


@pytest.fixture(scope="session")
def emulated_runtime(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("running the CUDA kernels on the CPU needs g++")
    return EmulatedRuntime(tmp_path_factory.mktemp("cuda_on_cpu"))


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch):
    """Run the test with each back end."""
    if request.param == "emulated":
        emulated = request.getfixturevalue("emulated_runtime")
        monkeypatch.setattr(runtime, "current", lambda: emulated)
        monkeypatch.setattr(device, "cuda_problem", lambda: None)
        monkeypatch.setattr(device, "joined_on_gpu", emulated.xp.concatenate)
    # Small data must reach the paths that large data takes.
    monkeypatch.setattr(columns, "CHUNK", 3000)
    monkeypatch.setattr(counting, "COUNTED_FROM", 2000)
    with dask.config.set({"strata.device": "cpu" if request.param == "cpu" else "cuda"}):
        yield request.param
