"""The defaults of a fit, chosen from the shape of the data and the time there is.

Pure arithmetic: the same facts give the same recipe on every worker rank. Imports no PyTorch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dask_strata.learning.data.plane import Plane
from dask_strata.learning.data.rows import FEW_COLUMNS, Shape
from dask_strata.learning.train.contracts import TrainingPlan

MIN_ROWS_TO_HOLD_OUT = 20
"""Classes with fewer rows need them all, and give none to an automatic validation set."""

_MOST_AVERAGED_WEIGHTS = 4_000_000
#: A small problem has fewer rows, and at most so many classes.
_SMALL_ROWS, _SMALL_CLASSES = 50_000, 1024
#: Fewer rows than this do not repay more layers.
_DEEP_ROWS = 5_000
#: Each member holds all the rows, and each rank the weights of all members.
_MOST_POOLED_BYTES, _MOST_ENSEMBLE_WEIGHTS = 2**25, 2**25
_MOST_MEMBERS = 8
#: A warm start sees few of the old rows, so its body moves at this share of the usual rates.
#: Distillation holds it back, and so allows a larger share.
_WARM, _WARM_TAUGHT = 0.1, 0.3


@dataclass(frozen=True)
class Architecture:
    """The sizes of a network. It is stored with the model.

    Attributes
    ----------
    bins, feature_width
        The most linear pieces of a numeric column, and the length of any column's vector.
    waves, top_cycles
        Sine and cosine pairs of each fine-grained numeric column, and their highest frequency.
    width, depth, embedding
        The hidden layers, and the vector that is scored against the classes.
    members
        How many such networks make up the model.
    roughness
        How many times larger the first steps of a curve are if its column has few values.
    sparse_scale
        What sparse entries are multiplied by, so that rows of any length are learnt at one pace.
    deep_share
        What the path of sparse entries and vectors through the layers is multiplied by, beside
        their linear path to the classes. None means that there is no linear path.
    flags
        Whether a numeric column of two values enters as a number. Many of them, each with a curve,
        would drown the other columns.
    plane
        The two columns that are a map, if any are.
    """

    bins: int
    feature_width: int
    waves: int
    top_cycles: float
    width: int
    depth: int
    embedding: int
    members: int = 1
    roughness: float = 1.0
    sparse_scale: float = 1.0
    deep_share: float | None = None
    flags: bool = False
    plane: Plane | None = None

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> Architecture:
        plane = fields["plane"] and Plane(**fields["plane"])
        return Architecture(**{**fields, "plane": plane})


@dataclass(frozen=True)
class Recipe:
    """How to train. It is stored with a checkpoint, so that a resumed fit carries on alike.

    Attributes
    ----------
    sample_rate
        The share of each shard's classes that is drawn at random for a step. 1 is exact.
    averaged
        Whether the model is a running average of the weights, which costs a dense update.
    rate, matrix_rate, class_rate
        Peak learning rates: of tables and vectors, the layers' matrices, and the class weights.
    dropout, kept_entries
        The share of the hidden units that a step drops, and of a long sparse row that it keeps.
    vector_dropout
        The share of a long vector's elements that a step drops.
    most_members
        Above 1, each worker rank trains a network of its own, and so many of those are the model.
    taught
        Whether a warm start also distils the earlier model.
    """

    architecture: Architecture
    batch_size: int
    sample_rate: float
    averaged: bool
    rate: float = 0.01
    matrix_rate: float = 0.03
    class_rate: float = 0.01
    weight_decay: float = 0.01
    dropout: float = 0.0
    kept_entries: float = 0.3
    most_members: int = 1
    vector_dropout: float = 0.0
    taught: bool = False

    @property
    def ensemble(self) -> bool:
        return self.most_members > 1

    @property
    def may_shrink(self) -> bool:
        """Weights too many to average are too many to shrink. With no decay, none may fade."""
        return self.averaged and self.weight_decay > 0

    def for_ranks(self, n_ranks: int) -> Architecture:
        """Return the architecture of the model that so many worker ranks train."""
        return replace(self.architecture, members=min(n_ranks, self.most_members))

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> Recipe:
        return Recipe(**{**fields, "architecture": Architecture.from_json(fields["architecture"])})


def validation_rate(n_rows: int) -> float:
    """Return the share of rows to hold out: enough to see overfitting, and no more."""
    if n_rows < 500:
        return 0.0
    return min(0.1, 6 / math.sqrt(n_rows), 50_000 / n_rows)


def model_bytes(shape: Shape, n_rows: int = 0, n_ranks: int = 1) -> int:
    """Return the most that a CPU recipe's weights that grow with the data may take."""
    size = _large_weights(shape, _architecture(shape, 1, 128, 64))
    return 4 * size * min(n_ranks, _most_members(shape, n_rows, size))


def choose_recipe(
    shape: Shape,
    plan: TrainingPlan,
    *,
    n_rows: int,
    n_ranks: int,
    core_seconds: float,
    gpu: bool,
    row_bytes: float = 0.0,
    sparse_length: float = 1.0,
    plane: Plane | None = None,
    earlier: Architecture | None = None,
    can_teach: bool = False,
) -> Recipe:
    """Return the recipe for ``n_rows`` rows. ``core_seconds`` is infinite with no deadline.

    ``row_bytes`` and ``sparse_length`` are a typical row's size and its sparse entries' norm.
    ``earlier`` is the architecture of a warm start, which ``can_teach`` if each rank has it all.
    """
    width, embedding = 128, 64
    if gpu and n_rows >= 50_000:
        width, embedding = 512, 256 if shape.n_classes > 10_000 else 128
    elif n_rows >= 50_000 and 300 <= core_seconds < math.inf:
        width = 256
    architecture = _architecture(shape, n_rows, width, embedding)
    small = _is_small(shape, n_rows)
    has_columns = bool(shape.knots or shape.n_codes)
    dense = n_rows >= _DEEP_ROWS and has_columns and not shape.n_sparse
    tabular = small and dense
    deep = dense and shape.n_classes <= _SMALL_CLASSES and not (shape.bin_means or plane)
    scant = shape.n_sparse and n_rows < _DEEP_ROWS
    if plane:
        architecture = replace(architecture, plane=plane, waves=0)
    if tabular and len(shape.knots) <= 32:
        # An amount says more than a class does, so fewer rows settle each piece of a curve.
        bins = max(48, min(256, n_rows // (64 if shape.bin_means else 128)))
        architecture = replace(architecture, bins=bins)
    if deep:
        architecture = replace(architecture, depth=4, roughness=20.0)
    if shape.n_sparse or shape.vectors:
        # With so many features the layers would learn the rows by heart.
        n_features = 4 * shape.n_sparse + 64 * sum(shape.vectors)
        architecture = replace(
            architecture,
            # The linear path's rank is at most the embedding's length.
            embedding=max(embedding, 128 if 64 < shape.n_classes <= _SMALL_CLASSES else 0),
            sparse_scale=1.5 / max(sparse_length, 1.5),
            deep_share=1.0 if n_features <= n_rows else 0.001 if scant else 0.03,
        )
    architecture = earlier or architecture
    large_weights = _large_weights(shape, architecture)
    most_members = 1
    # A batch size that is given counts the rows of all ranks, so they share their steps.
    if n_ranks > 1 and not (gpu or plan.batch_size) and n_rows * row_bytes <= _MOST_POOLED_BYTES:
        most_members = _most_members(shape, n_rows, large_weights)
    if most_members > 1:
        core_seconds, n_ranks = core_seconds / n_ranks, 1
    sample_rate = _sample_rate(shape.n_classes, plan, gpu)
    largest = 4096
    if not gpu:
        # Leave time for a thousand steps. A row costs a core about 15 us, and 12 ns a class scored.
        affordable = core_seconds / 1000 / (15e-6 + 12e-9 * sample_rate * shape.n_classes)
        largest = _power_of_two(min(2048 * math.ceil(n_ranks / 8), affordable), 128)
    # Few rows of a small batch have any one sparse feature, so its steps would be mostly noise.
    # But if the epochs are given, larger batches could leave too few steps.
    least = 128 if shape.n_sparse and not plan.max_epochs else 32
    many_classes = shape.n_classes > 512
    recipe = Recipe(
        architecture,
        batch_size=plan.batch_size or _batch_size(n_rows, plan.max_epochs, least, largest),
        sample_rate=sample_rate,
        averaged=large_weights <= _MOST_AVERAGED_WEIGHTS,
        matrix_rate=0.02 if architecture.depth > 2 else 0.03,
        class_rate=0.04 if architecture.plane else 0.02 if many_classes else 0.01,
        dropout=0.04 if (tabular or architecture.plane) and not gpu else 0.0,
        kept_entries=0.5 if scant else 0.3,
        most_members=most_members,
        vector_dropout=_vector_dropout(shape, n_rows),
    )
    if earlier is None:
        return recipe
    share = _WARM
    if can_teach and not shape.bin_means and shape.n_classes <= _SMALL_CLASSES:
        # With units dropped, the network could never give its teacher's answers.
        recipe, share = replace(recipe, taught=True, dropout=0.0), _WARM_TAUGHT
    rate, matrix_rate = share * recipe.rate, share * recipe.matrix_rate
    return replace(recipe, rate=rate, matrix_rate=matrix_rate, weight_decay=0.0)


def _vector_dropout(shape: Shape, n_rows: int) -> float:
    """Like a ridge penalty, it fades as a class's rows come to outnumber the elements."""
    rows_a_class = n_rows / (1 if shape.bin_means else shape.n_classes)
    return min(0.5, sum(shape.vectors) / rows_a_class / 4)


def _is_small(shape: Shape, n_rows: int) -> bool:
    """Say whether a step of this problem is too short to share among worker ranks."""
    return n_rows < _SMALL_ROWS and shape.n_classes <= _SMALL_CLASSES


def _most_members(shape: Shape, n_rows: int, large_weights: int) -> int:
    room = max(1, _MOST_ENSEMBLE_WEIGHTS // large_weights)
    return min(_MOST_MEMBERS, room) if _is_small(shape, n_rows) else 1


def most_epochs(steps_per_epoch: int, *, validated: bool) -> int:
    """Return the epochs of a plan that names none: few, if no validation would show overfitting."""
    return max(100 if validated else 20, math.ceil(200 / steps_per_epoch))


def _architecture(shape: Shape, n_rows: int, width: int, embedding: int) -> Architecture:
    n_columns = sum(n > 2 for n in shape.knots) + len(shape.n_codes)
    # The more classes share a few columns, the finer the borders between them.
    top_cycles = min(5 * math.sqrt(shape.n_classes), math.sqrt(n_rows))
    # Waves help to learn an amount over a map, but on few rows they mostly learn its noise.
    wavy = len(shape.knots) <= FEW_COLUMNS and not (shape.bin_means and n_rows < 20_000)
    return Architecture(
        bins=48 if n_columns <= 512 else 4,
        feature_width=8 if n_columns <= 32 else 4 if n_columns <= 128 else 1,
        waves=min(24, round(3 * math.log2(top_cycles))) if wavy else 0,
        top_cycles=top_cycles,
        width=width,
        depth=2,
        embedding=embedding,
        flags=True,
    )


def _batch_size(n_rows: int, max_epochs: int | None, least: int, largest: int) -> int:
    """Return a power of two that leaves 24 steps or more an epoch, and some hundreds in all."""
    steps_per_epoch = max(24, 200 / (max_epochs or 200))
    return min(largest, _power_of_two(n_rows / steps_per_epoch, least))


def _power_of_two(most: float, least: int) -> int:
    return 1 << int(math.log2(max(most, least)))


def _sample_rate(n_classes: int, plan: TrainingPlan, gpu: bool) -> float:
    if plan.class_sample_rate != "auto":
        return float(plan.class_sample_rate)
    if n_classes <= (16_384 if gpu else 1024):
        return 1.0
    others = min(n_classes / 10, 131_072) if gpu else min(max(512, n_classes / 100), 2048)
    return others / n_classes


def _large_weights(shape: Shape, architecture: Architecture) -> int:
    return (
        shape.n_classes * architecture.embedding
        + sum(shape.n_codes) * architecture.feature_width
        + shape.n_sparse * architecture.width
    )
