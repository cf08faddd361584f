"""What `doctor` runs in each process: it lists packages and GPUs, and compiles the kernels."""

from collections.abc import Callable, Coroutine
from typing import Any


def make_probe(names: list[str]) -> Callable[..., Coroutine[Any, Any, dict[str, Any]]]:
    # A nested function travels by value, so it also runs where dask-strata is not installed.
    async def probe(compiling: bool) -> dict[str, Any]:
        import asyncio
        import logging
        import platform
        from contextlib import suppress
        from importlib import metadata

        packages: dict[str, str | None] = dict.fromkeys(names)
        for name in names:
            with suppress(metadata.PackageNotFoundError):
                packages[name] = metadata.version(name)
        gpus = []
        try:
            from distributed.diagnostics import nvml

            gpus = [nvml.one_time()["name"]] * nvml.device_get_count()
        except Exception as error:
            logging.getLogger("dask_strata").info("NVML names no GPU: %r", error)
        try:
            from dask_strata.device import cuda_problem

            problem = cuda_problem()
        except ImportError as error:
            problem = f"{error}."
        kernels = None
        if compiling:
            try:
                from dask_strata.sketches.cpu.cache import describe_cache
                from dask_strata.sketches.precompile import compile_everything

                # In a thread, so that a worker goes on answering its scheduler.
                await asyncio.to_thread(compile_everything)
                kernels = describe_cache()
            except Exception as error:
                kernels = {"error": repr(error)}
        facts = {"python": platform.python_version(), "packages": packages, "gpus": gpus}
        return {**facts, "cuda_problem": problem, "kernels": kernels}

    return probe
