"""Quantiles along time, beside xarray, flox and Dask.

    python benchmarks/arrays.py [--data DIR] [--small] [--peers NAME ...] [--limit S] [WORKLOAD ...]

The data is float32 in Zarr, cut along time, with 30% of the cells missing. Each contender has a
process of its own, on Dask's threads. It first runs on a corner of the data, to import and compile.
A peer is stopped once it has taken a fifth longer than the fastest before it. Our answers must
equal those of every peer that finishes. Peers get tiles that are made by hand. Memory is the
process's peak, and how much of that the job added.

The workload `memory` is the day of the year on 1.2 GiB. Its one peer is `untiled`: xarray's usual
recipe, on one chunk of time. That takes many minutes. If it is stopped at `--limit`, its peak is
a lower bound. So we are checked against the recipe on a few cells.

The workload `large` runs only if it is named. It has four times the memory of its two workers, and
is checked against NumPy.
"""

import argparse
import os
import resource
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from limited import measured

import dask_strata as ds

Q = [0.1, 0.5, 0.9]
#: The size of the peers' tiles, which are made by hand.
TILE_VALUES = 2**23
PATIENCE = 1.2
WORKERS, WORKER_BYTES = 2, 2**29


class Grid(NamedTuple):
    shape: tuple
    steps_a_chunk: int
    kind: str = "temperature"


GRIDS = {
    "decade": Grid((3650, 180, 360), 73),
    "rain": Grid((3650, 180, 360), 73, "rain"),
    "short": Grid((30, 1800, 3600), 1),
    "thirty_years": Grid((10950, 24, 120), 365),
    "wide": Grid((10950, 240, 120), 365),
}


def chunk(grid, number, shape):
    """Seasons, a gradient and noise. Rain falls on three days in ten."""
    rng, size = np.random.default_rng(number), (grid.steps_a_chunk, *shape[1:])
    if grid.kind == "noise":
        values = rng.random(size, "f4")
    elif grid.kind == "rain":
        values = 5 * rng.standard_exponential(size, "f4") * (rng.random(size, "f4") < 0.3)
    else:
        days = number * size[0] + np.arange(size[0], dtype="f4")[:, None, None]
        values = 4 * rng.standard_normal(size, "f4") + 10 * np.sin(days * (2 * np.pi / 365))
        values += np.linspace(260, 300, size[1], dtype="f4")[:, None]
    values[:, np.random.default_rng(0).random(size[1:]) < 0.3] = np.nan
    return values


def generated(grid):
    chunks = da.core.normalize_chunks((grid.steps_a_chunk, -1, -1), grid.shape)
    return da.map_blocks(
        lambda block_id: chunk(grid, block_id[0], grid.shape),
        chunks=chunks,
        meta=np.empty((0, 0, 0), "f4"),
    )


def stored(folder, name, small):
    grid = GRIDS[name]
    grid = grid._replace(
        shape=(grid.shape[0], grid.shape[1] // (10 if small else 1), grid.shape[2])
    )
    path = folder / f"arrays-{name}-{grid.shape[1]}.zarr"
    if not path.exists():
        days = xr.date_range("1991", periods=grid.shape[0])
        data = xr.Dataset({"x": (("time", "lat", "lon"), generated(grid))}, {"time": days})
        draft = Path(tempfile.mkdtemp(dir=folder))
        data.to_zarr(draft, mode="w", consolidated=False)
        draft.rename(path)
    return path


def along_time(x):
    return x.quantile(Q, "time")


def by_month(x):
    return x.groupby("time.month").quantile(Q, "time")


def by_day(x):
    lent = x.rolling(time=5, center=True).construct("window")
    # `construct` cuts time into chunks again, which flox refuses.
    lent = lent.chunk(time=-1) if lent.chunks and xr.get_options()["use_flox"] else lent
    return lent.groupby("time.dayofyear").quantile(0.9, ["time", "window"])


#: The grid, xarray's recipe, and our arguments.
WORKLOADS = {
    "time": ("decade", along_time, {"q": Q}),
    "month": ("decade", by_month, {"q": Q, "by": "time.month"}),
    "rain": ("rain", along_time, {"q": Q}),
    "short": ("short", along_time, {"q": Q}),
    "dayofyear": ("thirty_years", by_day, {"q": 0.9, "by": "time.dayofyear", "window": 5}),
}
WORKLOADS["memory"] = ("wide", *WORKLOADS["dayofyear"][1:])
PEERS = ["numbagg", "xarray", "flox", "dask"]
ONLY_FOR = {"dask": along_time}


def result(name, workload, x):
    """Lazy. On a Dask array xarray calls Dask, so for `numbagg` its recipe is run on each tile."""
    _, recipe, options = WORKLOADS[workload]
    if name == "reading":
        return xr.DataArray(x.data.map_blocks(lambda own: own[:1, :1, :1].copy(), chunks=(1, 1, 1)))
    if name == "ours":
        return ds.quantile_along(x, dim="time", **options)
    if name == "dask":
        return xr.DataArray(da.nanquantile(x.data, Q, axis=0), dims=("quantile", "lat", "lon"))
    xr.set_options(use_flox=name == "flox")
    if name == "untiled":
        return recipe(x.chunk(time=-1))
    rows = TILE_VALUES // (options.get("window", 1) * x.sizes["time"] * x.sizes["lon"])
    tiles = x.chunk(time=-1, lat=max(1, rows))
    if name == "flox" and recipe is along_time:
        return tiles.groupby(0 * x.time.dt.year).quantile(Q).squeeze(drop=True)
    if name != "numbagg":
        return recipe(tiles)
    corner = recipe(x[:, :1, :1].copy(data=np.zeros((len(x), 1, 1))))
    found = tiles.data.map_blocks(
        lambda own: (
            recipe(xr.DataArray(own, {"time": x.time}, x.dims))
            .transpose(..., "lat", "lon")
            .data.reshape(-1, *own.shape[1:])
        ),
        chunks=(corner.size, *tiles.chunks[1:]),
        meta=np.empty((0, 0, 0)),
    )
    corner = corner.squeeze(["lat", "lon"])
    return xr.DataArray(
        found.reshape(*corner.shape, *x.shape[1:]), dims=(*corner.dims, "lat", "lon")
    )


def prepared(path, workload, name):
    warnings.simplefilter("ignore")
    x = xr.open_zarr(path, consolidated=False).x
    result(name, workload, x[:8, :2, :2]).compute()
    return lambda: result(name, workload, x).compute()


def compare(folder, workload, small, chosen, untiled_limit):
    grid, recipe, _ = WORKLOADS[workload]
    path, best = stored(folder, grid, small), None
    print(f"{workload}\n  reading  {measured(prepared, path, workload, 'reading').seconds:6.2f} s")
    ours = measured(prepared, path, workload, "ours")
    assert not ours.trouble, ours.trouble
    print(f"  ours     {ours.seconds:6.2f} s, {ours.peak:6,.0f} MiB, {ours.added:,.0f} added")
    if workload == "memory":
        chosen, few = ["untiled"], {"lat": slice(None, None, 47), "lon": slice(None, None, 23)}
        wanted = recipe(xr.open_zarr(path, consolidated=False).x[few].compute())
        xr.testing.assert_allclose(ours.answers[few], wanted)
    for name in (own for own in chosen if ONLY_FOR.get(own, recipe) is recipe):
        limit = untiled_limit if name == "untiled" else best and PATIENCE * best
        seconds, peak, added, found, trouble = measured(prepared, path, workload, name, limit=limit)
        if not trouble:
            found = found.transpose(*ours.answers.dims)
            np.testing.assert_allclose(ours.answers.values, found.values, rtol=1e-5, atol=1e-6)
            best = min(best or seconds, seconds)
        print(
            f"  {name:<8} {seconds:6.2f} s, {peak:6,.0f} MiB, {added:,.0f} added: "
            f"{seconds / ours.seconds:.1f}x our time, {peak / ours.peak:.1f}x our memory and "
            f"{added / ours.added:.1f}x what we add{f' ({trouble})' * bool(trouble)}",
            flush=True,
        )


def large(small):
    from distributed import Client

    cells, steps = (180, 360), 73
    n_chunks = -(-4 * WORKERS * WORKER_BYTES // (4 * steps * np.prod(cells) * (10 if small else 1)))
    grid = Grid((int(n_chunks) * steps, *cells), steps, "noise")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with Client(n_workers=WORKERS, memory_limit=WORKER_BYTES, **options) as client:
        before, started, data = client.run(os.getpid), time.perf_counter(), generated(grid)
        found = ds.quantile_along(data, Q, 0).compute()
        seconds = time.perf_counter() - started
        assert client.run(os.getpid) == before, "A worker was restarted."
        peak = max(client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss).values())
        sample = data[:, ::7, ::31].map_blocks(np.copy).compute()
    print(
        f"large\n  {data.nbytes / 2**30:.1f} GiB on {WORKERS} workers of {WORKER_BYTES >> 20} MiB"
    )
    print(f"  {seconds:.1f} s, and a worker's peak was {peak / 1024:.0f} MiB")
    np.testing.assert_array_equal(found[:, ::7, ::31], np.quantile(sample.astype(float), Q, 0))
    print(f"  No worker was killed, and {sample[0].size} cells from all over equal NumPy's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS])
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--small", action="store_true", help="a tenth of the data")
    parser.add_argument("--peers", nargs="*", default=PEERS)
    parser.add_argument("--limit", type=float, default=60, help="the seconds of `untiled`")
    args = parser.parse_args()
    args.data.mkdir(parents=True, exist_ok=True)
    for each in args.workloads:
        if each == "large":
            large(args.small)
        else:
            compare(args.data, each, args.small, args.peers, args.limit)
