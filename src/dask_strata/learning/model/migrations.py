"""Stored models and checkpoints of earlier versions, as the present ones. Only this knows them."""

import hashlib
import logging
from dataclasses import replace
from typing import Any

from dask_strata.learning.model.snapshot import TRAINING
from dask_strata.storage import Stored

logger = logging.getLogger(__name__)

_ARCHITECTURE = {
    "members": 1,
    "roughness": 1.0,
    "sparse_scale": 1.0,
    "deep_share": None,
    "flags": False,
    "plane": None,
}
_RECIPE = {"dropout": 0.0, "kept_entries": 0.5, "most_members": 1}
_FACTS = {
    "task": "classification",
    "groups": None,
    "class_weight": hashlib.sha256(b"None").hexdigest(),
    "holdout_rate": None,
}


def model(found: Stored) -> Stored:
    return _as_model_4(found) if found.version < 4 else found


def checkpoint(found: Stored) -> Stored:
    found = _first_checkpoint(found) if found.version == 1 else found
    if found.version >= 5:
        return found
    meta = _as_model_4(found).meta
    network, training = meta["network"], meta["network"][TRAINING]
    network[TRAINING] = {**training, "recipe": _completed(training["recipe"])}
    return replace(found, meta={**meta, "fit": {"warm_start": None, **meta["fit"]}})


def _as_model_4(found: Stored) -> Stored:
    network, features = found.meta["network"], {**found.meta["features"], "lengths": []}
    network = {**_completed(network), "shape": {**network["shape"], "vectors": []}}
    levels = {"levels": [[0, 1], [0, 1]]} if "temperature" in found.meta else {}
    return replace(found, meta={**found.meta, **levels, "network": network, "features": features})


def _first_checkpoint(found: Stored) -> Stored:
    logger.warning(
        "The checkpoint does not say which rows it held out. Unless random_state is set, and the "
        "partitions and validation are as before, some that are held out were trained on."
    )
    network = dict(found.meta["network"])
    recipe = {**_RECIPE, **network[TRAINING]["recipe"]}
    network[TRAINING] = {**network[TRAINING], "recipe": recipe}
    facts = {**_FACTS, **found.meta["fit"]}
    return replace(found, meta={**found.meta, "network": network, "fit": facts})


def _completed(owner: dict[str, Any]) -> dict[str, Any]:
    return {**owner, "architecture": {**_ARCHITECTURE, **owner["architecture"]}}
