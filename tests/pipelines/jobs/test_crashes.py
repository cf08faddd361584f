import itertools
import os
import shutil
import signal
from pathlib import Path

import crashes
import pytest
from commands import contents, day, strata, write_day, write_job

pytestmark = pytest.mark.slow


def results(output):
    """All that is published, but for the record and the report, which tell the time."""
    found = contents(f"{output}/current")
    assert found.pop("record.json").endswith(b"}")
    assert found.pop("report.html").endswith(b"</html>\n")
    return found


@pytest.fixture
def nights():
    """Yesterday's output in `old`, today's files, and what a run makes of both."""
    write_day(1), strata("run", write_job(output="old"))
    write_day(2), write_day(3), strata("run", "job.yaml")
    write_day(3, day(30)), write_day(4)
    strata("run", again())
    return results("old"), results("out")


def again(*stages):
    shutil.rmtree("out", ignore_errors=True)
    shutil.copytree("old", "out", symlinks=True)
    return write_job(*stages)


def assert_a_rerun_is_clean(clean):
    strata("run", "job.yaml")
    assert results("out") == clean


def test_after_kill_9_at_any_step_the_output_is_whole(nights):
    outcomes = []
    for step in itertools.count(0, 9):
        code = crashes.exit_code(again(), crashes.killed_at, step)
        if code == 0:
            break
        assert code == -signal.SIGKILL
        outcomes.append(nights.index(results("out")))
        assert_a_rerun_is_clean(nights[1])
    assert outcomes == sorted(outcomes)
    assert outcomes.count(0) > 5
    assert outcomes.count(1) > 0


def test_a_run_killed_after_training_leaves_no_model(nights):
    job = again("{bin: {n_bins: 8}, train: {max_epochs: 1}, predict: {}}")
    assert crashes.exit_code(job, crashes.killed_at, "predictions") == -signal.SIGKILL
    assert results("out") == nights[0]
    assert len(list(Path("out/versions").glob("*/model"))) == 1
    strata("run", job)
    assert len(list(Path("out/versions").glob("*/model"))) == 1
    assert Path("out/current/predictions").is_dir()


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ((crashes.files_limited_to, 2000), 1),
        ((crashes.out_of_space_at, "codes"), 1),
        ((crashes.out_of_space_at, ".link"), 1),
        ((crashes.killed_at, "codes", signal.SIGTERM), 143),
    ],
)
def test_a_run_that_fails_clears_up_after_itself(nights, fault, code):
    assert crashes.exit_code(again(), *fault) == code
    assert results("out") == nights[0]
    assert set(os.listdir("out/versions")) == set(os.listdir("old/versions"))
    assert_a_rerun_is_clean(nights[1])


def test_of_two_overlapping_runs_the_second_is_refused(nights):
    arrived, resume = crashes.CONTEXT.Event(), crashes.CONTEXT.Event()
    first = crashes.start(again(), crashes.paused_at, "codes", arrived, resume)
    try:
        assert arrived.wait(120)
        assert "Another run" in strata("run", "job.yaml", code=4).stderr
    finally:
        resume.set()
        first.join()
    assert first.exitcode == 0
    assert results("out") == nights[1]
