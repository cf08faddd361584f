"""The one command for a real GPU reports as it goes, and ends in time whatever its steps do."""

import runpy
from pathlib import Path

SCRIPT = runpy.run_path(Path(__file__).parents[1] / "benchmarks" / "gpu.py")
STUCK = """
import subprocess, sys, time
print("begun")
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
time.sleep(600)
"""


def test_a_step_that_fails_hangs_or_lacks_a_package_does_not_stop_the_next(tmp_path):
    step, report = SCRIPT["Step"], tmp_path / "report.txt"
    steps = {
        "wrong": step(60, (), ("-c", "1 / 0")),
        "stuck": step(2, (), ("-c", STUCK)),
        "absent": step(60, ("no_such_package",), ("-c", "pass")),
        "right": step(60, ("numpy",), ("-c", f"assert 'absent:' in open({str(report)!r}).read()")),
    }
    assert not SCRIPT["run"](steps, report)
    body, _, summary = report.read_text().partition("== summary\n")
    assert "ZeroDivisionError" in body
    assert "begun" in body
    assert [line.partition(" in ")[0] for line in summary.splitlines()] == [
        "wrong: failed",
        "stuck: failed to finish",
        "absent: skipped, without no_such_package",
        "right: passed",
    ]


def test_the_steps_together_have_under_eight_minutes():
    assert sum(step.seconds for step in SCRIPT["STEPS"].values()) < 480
