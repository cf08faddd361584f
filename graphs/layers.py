"""Graph layers, and the one tree reduction.

A layer has one task a position, keyed `(name, position)`. The part of a name before its token is
what the dashboard shows.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.tokenize import tokenize

FAN_IN = 8


@dataclass(frozen=True, eq=False)
class Layer:
    """The last layer of a graph."""

    graph: HighLevelGraph
    name: str
    size: int

    @property
    def keys(self) -> list[tuple[str, int]]:
        return [(self.name, position) for position in range(self.size)]

    def ref(self, position: int = 0) -> TaskRef:
        return TaskRef((self.name, position))

    def delayed(self, position: int = 0) -> Delayed:
        return Delayed((self.name, position), self.graph, layer=self.name)


def stack(
    stage: str,
    token: str,
    calls: Iterable[tuple[Any, ...]],
    below: Sequence[Layer] = (),
) -> Layer:
    """A layer on top of `below`, with one task for each `(function, *arguments)` of `calls`."""
    name = f"{stage}-{token}"
    tasks = {(name, i): Task((name, i), *call) for i, call in enumerate(calls)}
    return _on_top(stage, name, tasks, below)


def constant(stage: str, token: str, value: Any) -> Layer:
    """A value that many tasks share, so that it travels to each worker once."""
    name = f"{stage}-{token}"
    return _on_top(stage, name, {(name, 0): DataNode((name, 0), value)}, ())


def _on_top(stage: str, name: str, tasks: dict[Any, Any], below: Sequence[Layer]) -> Layer:
    # Only a cluster shows spans, and importing `distributed` for none would slow every start.
    span = getattr(sys.modules.get("distributed"), "span", None)
    with span("strata", stage.partition("_")[0]) if span else nullcontext():
        layers = {name: MaterializedLayer(tasks)}
    dependencies = {name: {layer.name for layer in below}}
    for layer in below:
        layers.update(layer.graph.layers)
        dependencies.update(layer.graph.dependencies)
    return Layer(HighLevelGraph(layers, dependencies), name, len(tasks))


def then(layer: Layer, stage: str, function: Callable[..., Any], *args: Any) -> Layer:
    """Apply `function(result, *args)` to each result of `layer`."""
    calls = ((function, layer.ref(i), *map(literal, args)) for i in range(layer.size))
    return stack(stage, tokenize(layer.name, function, args), calls, [layer])


def tree(
    layer: Layer,
    stage: str,
    combine: Callable[..., Any],
    *args: Any,
    fan_in: int = FAN_IN,
    root: Callable[..., Any] | None = None,
) -> Layer:
    """Reduce `layer` to one result by `combine(neighbouring results, *args)`, a layer a level.

    The shape depends only on the number of results, and no level waits for all of the one below.
    `root` takes the place of `combine` in the last level.
    """
    number = 0
    while number == 0 or layer.size > 1:
        number += 1
        function = root if root and layer.size <= fan_in else combine
        layer = level(layer, f"{stage}_L{number}", function, *args, fan_in=fan_in)
    return layer


def level(
    layer: Layer, stage: str, combine: Callable[..., Any], *args: Any, fan_in: int = FAN_IN
) -> Layer:
    """One level of a `tree`."""
    groups = (range(i, min(i + fan_in, layer.size)) for i in range(0, layer.size, fan_in))
    calls = [(combine, List(*map(layer.ref, group)), *map(literal, args)) for group in groups]
    return stack(stage, tokenize(layer.name, combine, args, fan_in), calls, [layer])


def bundled(leaves: Layer, stage: str, combine: Callable[..., Any]) -> Layer:
    """A `level` whose tasks make their own leaves, one after another, so that there are few tasks.

    They also make each leaf's input if that needs no other task and has no annotations.
    """
    layers = leaves.graph.layers
    below = (layers[name] for name in leaves.graph.dependencies[leaves.name])
    roots = {
        key: node
        for layer in below
        if not layer.annotations
        for key, node in layer.items()
        if isinstance(node, Task) and not node.dependencies
    }

    def whole(key: tuple[str, int]) -> Task:
        leaf: Task = layers[leaves.name][key]
        return leaf.substitute({own: roots[own] for own in leaf.dependencies if own in roots})

    keys = leaves.keys
    groups = (keys[i : i + FAN_IN] for i in range(0, len(keys), FAN_IN))
    calls = ((combine, List(*map(whole, group))) for group in groups)
    return stack(stage, tokenize(leaves.name, combine), calls, [leaves])


def literal(value: Any) -> DataNode:
    """An argument that Dask must not look into."""
    return DataNode(None, value)
