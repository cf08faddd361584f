"""After any history, a job has published exactly the files that should be there."""

import signal
from contextlib import suppress
from pathlib import Path

import crashes
import numpy as np
import pandas as pd
import pytest
import yaml
from partitioned import assert_published, deliver, job, read

import dask_strata as ds

pytestmark = pytest.mark.slow

DAYS = 4


class History:
    """The source, and a model of the job that knows nothing of batches or versions."""

    def __init__(self, output, seed):
        self.output, self.random = output, np.random.default_rng(seed)
        self.job = job(output, f"{DAYS}D", drift={"max_distance": 0.8, "action": "quarantine"})
        #: By path: the file's day, and whether it is bad.
        self.files, self.writes = {}, 0
        for number in range(DAYS):
            self.write(number, "a", bad=False)
        self.published = {}
        self.run()

    def write(self, number, name, bad):
        self.writes += 1
        self.files[deliver(number, name, seed=self.writes, shift=50.0 * bad)] = number, bad

    def change(self):
        random, newest = self.random, max(number for number, _ in self.files.values())
        recent = [path for path, (n, _) in self.files.items() if n >= newest - DAYS]
        path, bad = recent[random.integers(len(recent))], random.random() < 0.3
        match random.choice(["day", "late", "rewrite", "delete"], p=[0.4, 0.2, 0.25, 0.15]):
            case "day":
                self.write(newest + 1, "a", bad)
            case "late":
                self.write(self.files[path][0], random.choice(list("bcd")), bad)
            case "rewrite":
                self.write(self.files[path][0], path.stem, bad)
            case "delete" if len(recent) > 2:
                path.unlink(), self.files.pop(path)

    def expected(self):
        """The files to publish, those to hold, and the first day of the window."""
        good = {path: number for path, (number, bad) in self.files.items() if not bad}
        first = max(good.values()) - DAYS + 1
        inside = {path for path, (number, _) in self.files.items() if number >= first}
        return read(*inside & good.keys()), inside - good.keys(), first

    def run(self):
        frames, held, first = self.expected()
        try:
            record = ds.run_job(self.job)
        except ds.DriftError as error:
            checks = {breach["check"] for breach in error.record["drift"]["breaches"]}
            stayed = [p for p in self.published if day_of(p) >= first]
            assert "lost_rows" in checks
            assert 2 * len(frames) < len(stayed)
        else:
            self.published = frames
            found = {Path(name) for own in record["held"] for name in own["files"]}
            assert found == {path.absolute() for path in held}
        assert_published(self.output, self.published)

    def interrupt(self, kill):
        """A reader finds the last version or the next, whole."""
        kill(self.job, self.random)
        try:
            assert_published(self.output, self.published)
        except AssertionError:
            self.published = self.expected()[0]
            assert_published(self.output, self.published)

    def play(self, kill, steps):
        for _ in range(steps):
            for _ in range(self.random.integers(1, 4)):
                self.change()
            self.interrupt(kill) if self.random.random() < 0.4 else self.run()
        self.run()


def day_of(path):
    return (pd.Timestamp(path.parent.name[4:]) - pd.Timestamp("2025-01-01")).days


@pytest.mark.parametrize("seed", [0])
def test_on_a_disk(seed):
    def kill(job, random):
        Path("job.yaml").write_text(yaml.safe_dump(job))
        code = crashes.exit_code("job.yaml", crashes.killed_at, int(random.integers(300)))
        assert code in (-signal.SIGKILL, 0, 3, 5)

    History("out", seed).play(kill, 16)


@pytest.mark.parametrize("seed", [1])
def test_on_a_store(server, url, seed):
    def kill(job, random):
        server.break_at(random.integers(90), random.choice(["dies", "lost", "fails"]))
        with suppress(ds.StrataError):
            ds.run_job(job)
        server.mend()

    History(url, seed).play(kill, 7)
