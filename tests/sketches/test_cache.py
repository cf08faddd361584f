"""The disk cache of kernels, as separate processes see it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dask_strata.sketches.cpu import cache, jit

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")
KERNEL = "from dask_strata.sketches.cpu.jit import kernel\n{}\n@kernel\ndef {}(x): return {}\n"


@pytest.fixture
def package(tmp_path):
    """The cache's own modules, beside two small kernels of which one calls the other."""
    folder = tmp_path / "site/dask_strata/sketches/cpu"
    folder.mkdir(parents=True)
    (tmp_path / "site/dask_strata/__init__.py").touch()
    for module in (cache, jit):
        shutil.copy(module.__file__, folder)
    (folder / "inner.py").write_text(KERNEL.format("", "inner", "x + 1"))
    (folder / "outer.py").write_text(KERNEL.format("from .inner import inner", "outer", "inner(x)"))
    (tmp_path / "tmp").mkdir()
    return folder


def call(tmp_path):
    """The kernel's answer, and whether it had to be compiled."""
    code = "from dask_strata.sketches.cpu.outer import outer; print(outer(1))"
    environment = {"HOME": os.devnull, "TMPDIR": str(tmp_path / "tmp")}
    done = subprocess.run(
        [sys.executable, "-B", "-c", code],
        cwd=tmp_path / "site",
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return int(done.stdout), done.stderr.count("Compiling")


def test_a_kernel_is_kept_until_it_is_damaged_or_its_callee_changes(package, tmp_path):
    assert [call(tmp_path), call(tmp_path)] == [(2, 1), (2, 0)]
    (stored,) = package.glob("__pycache__/outer-*")
    stored.write_bytes(stored.read_bytes()[:100])
    assert call(tmp_path) == (2, 1)
    (package / "inner.py").write_text(KERNEL.format("", "inner", "x + 2"))
    assert call(tmp_path) == (3, 1)


def test_the_last_resort_is_a_temporary_folder_that_is_used_only_while_private(package, tmp_path):
    (package / "__pycache__").touch()  # Not even root can write in a file.
    assert [call(tmp_path), call(tmp_path)] == [(2, 1), (2, 0)]
    (private,) = (tmp_path / "tmp").iterdir()
    assert private.stat().st_mode & 0o777 == 0o700
    private.chmod(0o777)
    assert call(tmp_path) == (2, 1)


def test_a_chosen_folder_that_all_users_share_gets_a_private_one_inside(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert next(cache.cache_folders()) == cache.CacheFolder(tmp_path / "dask-strata")
    tmp_path.chmod(0o1777)
    private = Path(tmp_path, f"dask-strata-{os.getuid()}")
    assert next(cache.cache_folders()) == cache.CacheFolder(private, temporary=True)
