"""Counts what a GPU's sketch of 2^30 values asks of the host, on the tests' stand-in for CuPy.

    python benchmarks/gpu_sketch_trace.py [--rows 2097152] [--repeats 3]

It needs g++ and no GPU. The data is that of gpu_sketches.py, and the real kernels count it on the
CPU. The host's work is this thread's CPU time outside the stand-in, so it has Dask's scheduler and
all our Python, and neither the device's time nor what CuPy takes to launch. The least of the
repeats counts.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np

import dask_strata as ds

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import cupy_on_cpu
from cuda_on_cpu import Emulator

BLOCKS, COLUMNS = 8, 64


def on_the_stand_in(n_rows):
    rng = np.random.default_rng(0)
    parts = [rng.standard_normal((COLUMNS, n_rows), np.float32).T for _ in range(BLOCKS)]
    placed = map(cupy_on_cpu.ndarray, parts)
    lazy = [da.from_delayed(dask.delayed(own), own.shape, meta=own[:0]) for own in placed]
    return da.concatenate(lazy), np.concatenate([part[:, 0] for part in parts])


def measured(data):
    with cupy_on_cpu.counting() as used:
        started = time.thread_time()
        sketch = ds.sketch(data).compute()
        return time.thread_time() - started - used.seconds, used, sketch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2**21, help="of each block")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, dask.config.set(scheduler="synchronous"):
        cupy_on_cpu.install(Emulator(folder))
        measured(on_the_stand_in(5000)[0])  # This builds the kernels, and passes the self-check.
        data, first = on_the_stand_in(options.rows)
        host, used, sketch = min(
            (measured(data) for _ in range(options.repeats)), key=lambda m: m[0]
        )
    q = np.linspace(0.01, 0.99, 99)
    error = np.abs(np.searchsorted(np.sort(first), sketch.quantile(q)[0]) / len(first) - q).max()
    root = sum(array.nbytes for array in sketch._summary.entries.arrays)
    print(f"{data.size:,} values in {BLOCKS} blocks, with a rank error of {error:.3%} in column 0")
    print(f"waits: {used.waits} with the merge's and the root's, {used.waits / BLOCKS:.2f} a block")
    print(f"to the host: the root's {root:,} bytes, and {used.to_host - root:,} of counts")
    print(f"launches: {used.launches}, and {used.uploads} uploads of {used.to_device:,} bytes")
    print(f"the host's work: {1000 * host:.1f} ms")


if __name__ == "__main__":
    main()
