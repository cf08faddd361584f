"""Everything that needs a real GPU, in under eight minutes: the self-check, tests and benchmarks.

    python benchmarks/gpu.py [--report gpu-report.txt] [STEP ...]

Each step has a process of its own, so that it has the whole card, and is stopped when its time is
up. What it prints goes to the report at once. A step whose packages are not installed is skipped.
docs/clusters.md says what to install.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SELF_CHECK = """
from dask_strata.graphs.probing import self_check
print(found := self_check("cuda", runs_tasks=True))
raise SystemExit(found["device"] != "cuda" or not found["passed"])
"""


class Step(NamedTuple):
    seconds: float
    needs: tuple[str, ...]
    arguments: tuple[str, ...]


STEPS = {
    "self-check": Step(70, ("cupy",), ("-c", SELF_CHECK)),
    "tests": Step(190, ("cupy", "pytest", "hypothesis"), ("-m", "pytest", "-m", "gpu", "-v")),
    "sketches": Step(60, ("cupy",), ("benchmarks/gpu_sketches.py", "memory")),
    "training": Step(95, ("torch",), ("benchmarks/gpu_training.py", "--seconds", "10")),
    "files": Step(55, ("dask_cuda",), ("benchmarks/gpu_sketches.py", "files")),
}


def outcome(step, say):
    if lacking := [name for name in step.needs if not find_spec(name)]:
        return f"skipped, without {', '.join(lacking)}"
    command, started = [sys.executable, "-u", *step.arguments], time.monotonic()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process:
        copying = threading.Thread(target=lambda: [say(line.rstrip()) for line in process.stdout])
        copying.start()
        try:
            verdict = "failed" if process.wait(step.seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "failed to finish"
        finally:
            # Its workers too, which would keep the card.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            copying.join()
    return f"{verdict} in {time.monotonic() - started:.0f} s"


def run(steps, path):
    """Whether no step failed."""
    with open(path, "w", buffering=1) as report:

        def say(line):
            print(line, flush=True)
            print(line, file=report)

        outcomes = {}
        for name, step in steps.items():
            say(f"\n== {name}")
            outcomes[name] = outcome(step, say)
            say(f"{name}: {outcomes[name]}")
        say("\n== summary\n" + "\n".join(f"{name}: {text}" for name, text in outcomes.items()))
    return not any(text.startswith("failed") for text in outcomes.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", default="gpu-report.txt")
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(STEPS))
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(STEPS)}")
    sys.exit(not run({name: STEPS[name] for name in options.steps or STEPS}, options.report))


if __name__ == "__main__":
    main()
