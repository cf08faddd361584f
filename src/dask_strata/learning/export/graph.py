"""An ONNX graph under construction: `graph.Add(a, b)` adds a node, and names its result."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from dask_strata.errors import InvalidValueError, TooLargeError
from dask_strata.extras import require

#: The name of a tensor. Wherever a node takes one, a NumPy array or number will do too.
Value = str

#: Protocol Buffers cannot hold more.
MOST_BYTES = 2**31 - 1
_OPSETS, _IR_VERSION = {"": 18, "ai.onnx.ml": 4}, 9
_ROWS = "rows"


def check_size(n_bytes: int) -> None:
    if n_bytes > MOST_BYTES:
        raise TooLargeError(
            f"The model's weights take {n_bytes / 2**30:,.1f} GiB or more, and an ONNX file holds "
            "at most 2 GiB. Serve it with predict_top_k."
        )


class Graph:
    def __init__(self, names: Iterable[str]) -> None:
        """No inner tensor is given one of the `names`."""
        self._onnx = require("onnx")
        self._helper = self._onnx.helper
        taken = set(names)
        self._fresh = (name for i in count() if (name := f"_{i}") not in taken)
        self._model = self._helper.make_model(
            self._helper.make_graph([], "model", [], []),
            producer_name="dask-strata",
            ir_version=_IR_VERSION,
            opset_imports=[self._helper.make_opsetid(*each) for each in _OPSETS.items()],
        )
        self._graph, self._ends, self._n_bytes = self._model.graph, set[str](), 0

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return partial(self._node, operator)

    def _node(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        result = next(self._fresh)
        self._graph.node.append(self._helper.make_node(operator, names, [result], **attributes))
        return result

    def constant(self, value: Any) -> Value:
        """Python's numbers and their lists become doubles and int64."""
        name = next(self._fresh)
        self._graph.initializer.append(self.tensor(value, name))
        return name

    def tensor(self, value: Any, name: str | None = None) -> Any:
        array = np.asarray(value)
        self._n_bytes += array.nbytes
        check_size(self._n_bytes)
        return self._onnx.numpy_helper.from_array(array, name)

    def cast(self, value: Value, dtype: Any) -> Value:
        return self._node("Cast", value, to=self._type(dtype))

    def columns(self, values: Iterable[Value]) -> Value:
        """Tensors of one dimension, as the columns of a matrix."""
        axis = self.constant([1])
        return self._node("Concat", *(self._node("Unsqueeze", v, axis) for v in values), axis=1)

    def input(self, name: str, dtype: Any, meaning: str, *width: int | None) -> Value:
        self._graph.input.append(self._end(name, dtype, meaning, *width))
        return name

    def output(self, name: str, value: Value, dtype: Any, meaning: str, *width: int) -> None:
        self._graph.output.append(self._end(name, dtype, meaning, *width))
        self._graph.node.append(self._helper.make_node("Identity", [value], [name]))

    def serialised(self, metadata: Mapping[str, str]) -> bytes:
        self._helper.set_model_props(self._model, dict(metadata))
        check_size(self._n_bytes + sum(node.ByteSize() for node in self._graph.node))
        return bytes(self._model.SerializeToString())

    def _end(self, name: str, dtype: Any, meaning: str, *width: int | None) -> Any:
        if not name or name in self._ends:
            raise InvalidValueError(
                f"The feature {name!r} cannot be exported, since each input and output of an ONNX "
                "graph needs a name of its own. Rename the column, and fit again."
            )
        self._ends.add(name)
        shape = [_ROWS, *width]
        return self._helper.make_tensor_value_info(name, self._type(dtype), shape, meaning)

    def _type(self, dtype: Any) -> int:
        return int(self._helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
