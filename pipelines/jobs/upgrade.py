"""Bringing an output folder of an earlier release to today's formats, once, under the job's lock.

Each step may be repeated, and the state is written last. So a run that is killed here leaves a
folder that the next one upgrades.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from dask_strata import storage, urls
from dask_strata.drift.measures import Measures
from dask_strata.drift.profile import Inventory
from dask_strata.index.row_features import RowFeatureIndex, relabelled
from dask_strata.pipelines.jobs.state import KIND, VERSION, FileBatch, JobState, batches_in
from dask_strata.pipelines.sketching import Sketch


def is_older(published: Path) -> bool:
    return storage.load(published / "state", KIND, VERSION, later=("files",)).version < VERSION


def upgrade(published: Path, holding_counts: Callable[[], Iterable[Path]]) -> None:
    """`holding_counts` gives the folders of all versions and batches."""
    stored = storage.load(published / "state", KIND, VERSION)
    salt, meta = published.name, stored.meta
    if stored.version == 1:
        batches = [FileBatch(**batch) for batch in meta["batches"]]
        _inventory_of_sketch(published).save(published / "inventory")
        Measures.empty().save(published / "history")
    else:
        batches = batches_in(stored["files"])
    files = {urls.public(name): own for batch in batches for name, own in batch.files.items()}
    for folder in holding_counts():
        if any("://" in name for name in files) and (path := folder / "index").exists():
            _drop_credentials(path)
        if (path := folder / "inventory").exists():
            replace(Inventory.load(path), salt=salt).save(path)
    # Those releases chose and typed some rows wrongly. No batch 0 is stored, so all is read again.
    JobState(salt, [FileBatch(0, files)], meta["reading_digest"]).save(published / "state")


def _drop_credentials(path: Path) -> None:
    index = RowFeatureIndex.load(path)
    labels = index.runs["label"].tolist()
    if (public := list(map(urls.public, labels))) != labels:
        relabelled(index, public).save(path)


def _inventory_of_sketch(folder: Path) -> Inventory:
    sketch, index = Sketch.load(folder / "sketch"), RowFeatureIndex.load(folder / "index")
    held = index.value_counts().reindex(sketch.columns, fill_value=0).to_numpy(np.int64)
    filled = index.n_rows - sketch.missing.to_numpy(np.int64)
    return Inventory(sketch.columns, held, filled, {}, index.n_rows, salt="")
