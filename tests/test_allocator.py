import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource
from dask_strata.allocator import reusing_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(50):
        bytearray(2**20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with reusing_memory():
    print(faults())
print(faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the thresholds are glibc's")
def test_freed_memory_is_reused_only_inside_the_block():
    environment = {**os.environ, "MALLOC_TRIM_THRESHOLD_": "65536"}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
    inside, after = map(int, printed.split())
    assert 10 * inside < after


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the thresholds are glibc's")
def test_a_dask_setting_turns_the_tuning_off():
    settings = {"MALLOC_TRIM_THRESHOLD_": "65536", "DASK_STRATA__TUNE_ALLOCATOR": "false"}
    command = [sys.executable, "-c", f"import dask\n{SCRIPT}"]
    inside, after = map(int, subprocess.check_output(command, env=os.environ | settings).split())
    assert 2 * inside > after
