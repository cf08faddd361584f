"""The CUDA kernels compile for real cards, have no races, and are held to NumPy before any use."""

import os
import re
import subprocess
import sys
from pathlib import Path

import cupy_on_cpu
import dask
import numpy as np
import pytest

import dask_strata as ds
from dask_strata.sketches import backends, self_check
from dask_strata.sketches.cuda import columns, runtime

PROGRAMS = {"entries": runtime.ENTRIES}
PROGRAMS |= {f"values-{size}-{weighted}": own for (size, weighted), own in runtime.VALUES.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "architecture"), [*((name, 90) for name in PROGRAMS), ("values-8-1", 75)]
)
def test_the_kernels_compile_and_spill_no_registers(name, architecture):
    nvrtc, program = pytest.importorskip("cuda.bindings.nvrtc"), PROGRAMS[name]
    _, built = nvrtc.nvrtcCreateProgram(program.source.encode(), b"kernels.cu", 0, [], [])
    # CuPy adds the first two. A cached result would come without the report of ptxas.
    options = "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v", "--no-cache"
    given = [each.encode() for each in (*program.options, *options)]
    (status,) = nvrtc.nvrtcCompileProgram(built, len(given), given)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(built)[1])
    nvrtc.nvrtcGetProgramLog(built, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert "warning" not in log.decode()
    spills = re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", log.decode())
    assert {kernel for kernel, _ in spills} >= set(re.findall(r"\nKERNEL (\w+)", program.source))
    assert [kernel for kernel, size in spills if size != "0"] == []


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in")
def test_the_self_check_runs_every_kernel_and_passes_in_blocks_of_full_size(emulator, monkeypatch):
    monkeypatch.setattr(emulator, "most_threads", 1024)
    launched, launch = set(), emulator.launch
    monkeypatch.setattr(emulator, "launch", lambda *args: (launched.add(args[2]), launch(*args)))
    backends._check_once.cache_clear()
    kernels = backends.kernels_for("cuda")
    sources = "".join(program.source for program in PROGRAMS.values())
    assert launched == set(re.findall(r"\nKERNEL (\w+)", sources))
    monkeypatch.setattr(columns, "CHUNK", 9000)
    self_check.check_kernels(kernels, (self_check.SHORT, 20_000))


@pytest.mark.gpu
def test_a_gpu_passes_the_whole_self_check():
    self_check.check_kernels(backends.kernels_for("cuda"))
    assert runtime.current().xp is not cupy_on_cpu.cupy


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("kernel", "output", "what"),
    [
        ("rank_items", -1, "a leaf's ranks"),
        ("measure", -1, "moments"),
        ("merge", -1, "merged ranks"),
        ("query", -2, "quantiles"),
        ("slide", -3, "windows' quantiles"),
        ("search", -1, "bins"),
        ("levels", -1, "levels"),
        ("widen_ends", -1, "slots' highest values"),
        ("deal", -2, "exact quantiles"),
    ],
)
def test_a_wrong_kernel_is_an_error_and_not_an_answer(emulator, monkeypatch, kernel, output, what):
    def wrong(source, options, name, blocks, threads, shared, args):
        launch(source, options, name, blocks, threads, shared, args)
        if name == kernel:
            args[output][:] = np.roll(args[output], 1)

    launch = emulator.launch
    monkeypatch.setattr(emulator, "launch", wrong)
    backends._check_once.cache_clear()
    with dask.config.set({"strata.device": "cuda"}):
        for _ in range(2):
            with pytest.raises(ds.StrataError, match=f"self-check.*: {what} differ"):
                ds.sketch(np.arange(9.0)).compute()


UNDER_THE_SANITIZER = """
import sys
import cuda_on_cpu, cupy_on_cpu, numpy as np
from dask_strata.sketches import self_check
from dask_strata.sketches.cuda import backend, columns

emulator = cuda_on_cpu.Emulator(sys.argv[1], most_threads=3)
cupy_on_cpu.install(emulator)
columns.CHUNK = 1500
self_check.check_kernels(backend.CudaKernels(), (self_check.COUNTED,))
print("checked", file=sys.stderr, flush=True)
race = '#define KERNEL extern "C" void\\nKERNEL race(int* at) { *at += 1; }\\n'
emulator.launch(race, ("-std=c++17",), "race", 2, 1, 0, [np.zeros(1, np.int32)])
"""


@pytest.mark.slow
def test_threadsanitizer_finds_no_race_but_the_one_that_is_planted(emulator):
    asked = subprocess.run(["g++", "-print-file-name=libtsan.so"], capture_output=True, text=True)
    if sys.platform != "linux" or not os.path.isabs(library := asked.stdout.strip()):
        pytest.skip("needs GCC's ThreadSanitizer")
    settings = [f"LD_PRELOAD={library}", "CXXFLAGS=-fsanitize=thread -O0", "OPENBLAS_NUM_THREADS=1"]
    # The libraries that Python loads were not built for it, so only the kernels are watched.
    settings.append("TSAN_OPTIONS=ignore_noninstrumented_modules=1:die_after_fork=0")
    # It cannot map its shadow memory where addresses are very random.
    command = ["setarch", "-R", "env", *settings, sys.executable, "-c", UNDER_THE_SANITIZER]
    ran = subprocess.run(
        [*command, emulator.folder], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    if "failed to set personality" in ran.stderr:
        pytest.skip("this container does not let a process fix its addresses")
    ours, checked, planted = ran.stderr.partition("checked\n")
    assert checked, ours[-5000:]
    assert "ThreadSanitizer" not in ours, ours[:5000]
    assert "data race" in planted
