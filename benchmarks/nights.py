"""A year of nightly runs with a window of 90 days, on a disk and on S3 (moto, in this process).

Run: python benchmarks/nights.py [disk] [s3] [--nights 365] [--window 90] [--data DIR]

Each night brings one small file. The job sketches, judges drift and writes codes. The
targets are that no file is read after its own night, and that the last night costs at most 1.2
times what the night ten after the window filled does: in time, room and S3 requests, but for
listing the sources and keeping `runs/`.

After its night, a file's bytes are overwritten with zeros under the same size and time, so a run
that read it again would fail. Time is the CPU time of the run, without moto's: both nights are
repeated in turn from copies of the output as it was before them, and the medians are compared.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pandas as pd

import dask_strata as ds
from dask_strata.pipelines.jobs import reading

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

ROWS, REPEATS, TARGET = 200, 7, 1.2
FIRST_DAY = pd.Timestamp("2024-01-01")


class Disk:
    output, requests, seconds = "out", (), 0.0

    def room(self):
        """A file that has several hard links counts once."""
        files = (path for path in Path("out").rglob("*") if path.is_file())
        own = (path.stat() for path in files if path.parts[1] not in ("runs", "current"))
        return sum({status.st_ino: status.st_size for status in own}.values())

    def saved(self):
        copy = tempfile.mkdtemp(dir=".")
        subprocess.run(["cp", "-a", "out", copy], check=True)
        shutil.rmtree(f"{copy}/out/runs")
        return copy

    def restore(self, copy):
        shutil.rmtree("out")
        subprocess.run(["cp", "-a", f"{copy}/out", "."], check=True)


class Store:
    output = "s3://lake/out"

    def __init__(self, server):
        self.fs, self.requests, self.seconds, app = server.fs, server.requests, 0.0, server._app
        self.fs.mkdir("lake")

        def timed(environ, start_response):
            started = time.thread_time()
            answer = list(app(environ, start_response))
            self.seconds += time.thread_time() - started
            return answer

        server._app = timed

    def _objects(self):
        found = self.fs.find("lake/out", detail=True).items()
        return {path: info["size"] for path, info in found if "/runs/" not in path}

    def room(self):
        return sum(self._objects().values())

    def saved(self):
        return {path: self.fs.cat_file(path) for path in self._objects()}

    def restore(self, copy):
        there = self._objects().keys() - {"lake/out/current"}
        if extra := list(there - copy.keys()):
            self.fs.rm(extra)
        self.fs.pipe({path: copy[path] for path in copy.keys() - there})


def path_of(night):
    return Path(f"events/day={FIRST_DAY + pd.Timedelta(days=night):%Y-%m-%d}/part.parquet")


def deliver(night):
    random = np.random.default_rng(night)
    columns = {"x": random.normal(size=ROWS), "n": random.poisson(9, ROWS)}
    path_of(night).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns | {"kind": random.choice(list("abc"), ROWS)}).to_parquet(path_of(night))
    os.utime(path_of(night), (written := FIRST_DAY.timestamp() + 86_400 * night, written))


def spoil(night):
    status = (path := path_of(night)).stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def run(place, window):
    """The CPU seconds, less the listing's, and the requests."""
    job = {
        "sources": "events",
        "output": place.output,
        "keep": ["day"],
        "window": {"key": "day", "last": f"{window}D"},
        "stages": {
            "drift": {"limits": "auto", "action": "warn"},
            "bin": {},
        },
    }
    job_files, listing = reading.job_files, []

    def listed(*arguments, **options):
        started = time.process_time()
        files = job_files(*arguments, **options)
        listing.append(time.process_time() - started)
        return files

    started, requests = time.process_time() - place.seconds, len(place.requests)
    with mock.patch.object(reading, "job_files", listed):
        record = ds.run_job(job)
    seconds = time.process_time() - place.seconds - started - sum(listing)
    assert (record["status"], record["inputs"]["read_again"]) == ("published", [])
    assert (len(record["inputs"]["new"]), record["new_rows"]) == (1, ROWS)
    return seconds, len(place.requests) - requests, record["rows"]


def year(place, last, window):
    early = window + 10
    copies, room, requests = {}, {}, {}
    for night in range(1, last + 1):
        if night in (early, last):
            copies[night] = place.saved()
        deliver(night)
        _, requests[night], rows = run(place, window)
        assert rows == ROWS * min(night, window)
        if night in copies:
            room[night] = place.room()
        spoil(night)
    assert ds.Sketch.load(f"{place.output}/current/sketch").count["x"] == ROWS * window
    seconds = {night: [] for night in copies}
    later = [path_of(night).parent for night in range(early + 1, last + 1)]
    for _ in range(REPEATS):
        for night, copy in copies.items():
            for folder in later if night == early else ():
                folder.rename(folder.name)
            place.restore(copy), deliver(night)
            seconds[night].append(run(place, window)[0])
            for folder in later if night == early else ():
                Path(folder.name).rename(folder)
    print(f"No file was read after its night.\n{'night':>12} {early:>10} {last:>10}  ratio")
    medians = {night: statistics.median(own) * 1000 for night, own in seconds.items()}
    for name, costs in {"CPU ms": medians, "bytes": room, "requests": requests}.items():
        if costs[early]:
            ratio = costs[last] / costs[early]
            verdict = "met" if ratio <= TARGET else "MISSED"
            print(f"{name:>12} {costs[early]:>10,.0f} {costs[last]:>10,.0f}  {ratio:.2f} {verdict}")
    if any(each := [requests[night] for night in range(early, last + 1)]):
        print(f"Each night from {early} on took {min(each)} to {max(each)} requests.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("places", nargs="*", default=["disk", "s3"])
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--window", type=int, default=90)
    parser.add_argument("--data", help="Where to make the temporary folder.")
    options = parser.parse_args()
    if options.data:
        os.makedirs(options.data, exist_ok=True)
    for name in options.places:
        with ExitStack() as stack:
            stack.enter_context(
                chdir(stack.enter_context(tempfile.TemporaryDirectory(dir=options.data)))
            )
            stack.enter_context(dask.config.set(scheduler="sync"))
            if name == "s3":
                import s3_server

                place = Store(stack.enter_context(s3_server.serving()))
            else:
                place = Disk()
            print(f"\n{name}")
            year(place, options.nights, options.window)


if __name__ == "__main__":
    main()
