"""Building graphs in Python. Importers and passes use the same builder as users."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import ModelError
from tilewright.relay_like.graph import Graph, Node, Value
from tilewright.relay_like.registry import OPERATORS, find_operator
from tilewright.relay_like.types import TensorType
from tilewright.te.expr import Size
from tilewright.te.index import Var, as_index


class GraphBuilder:
    """Adds nodes one at a time, and checks each as it is added. Every operator is also a method:

    b = GraphBuilder()
    x = b.input("x", ("batch", 64))
    graph = b.finish({"y": b.relu(b.matmul(x, b.constant(weights)))})
    """

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}
        self.sources: tuple[str, ...] = ()  # Recorded in the nodes that are added from now on.
        self._symbols: dict[str, Var] = {}

    def input(self, name: str, shape: Iterable[Size | str], dtype: Any = "float32") -> Value:
        """Add an input. A dimension that is a string is a symbolic integer; equal strings are the same size."""
        if any(value.name == name for value in self.inputs):
            raise ModelError(f"two inputs are called {name!r}")
        dims = [as_index(self._symbols.setdefault(d, Var(d))) if isinstance(d, str) else d for d in shape]
        self.inputs.append(Value(name, TensorType(tuple(dims), dtype)))  # type: ignore[arg-type]
        return self.inputs[-1]

    def constant(self, data: Any, dtype: Any = None, name: str = "") -> Value:
        """A constant. A writable array is copied, so changing it later does not change the graph."""
        array = np.asarray(data, None if dtype is None else dtypes.to_numpy(dtypes.dtype_name(dtype)))
        array = array.astype(array.dtype.newbyteorder("="), copy=array.flags.writeable)
        array.flags.writeable = False
        return Value(name, TensorType(array.shape, dtypes.dtype_name(array.dtype)), array)

    def call(self, op: str, /, *inputs: Any, **attrs: Any) -> Any:
        """Add a node, and return its result, or a tuple if it has several.

        An input may also be an array, or a Python number, which takes the dtype of the last input that has one.
        """
        operator = find_operator(op)
        dtype = next((x.dtype for x in reversed(inputs) if isinstance(x, Value)), None)
        values = tuple(self._value(x, dtype) for x in inputs)
        complete = operator.complete(len(values), attrs)
        results = tuple(Value("", each) for each in operator.infer([value.type for value in values], complete))
        self.append(Node(op, values, complete, results, self.sources))
        return results[0] if len(results) == 1 else results

    def append(self, node: Node) -> None:
        """Add a node whose results are typed already."""
        for value in node.inputs:
            self._check_known(value, f"an input of {node.op}")
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))

    def finish(self, outputs: Mapping[str, Value] | Sequence[Value] | Value) -> Graph:
        """The graph that returns `outputs`. Unnamed ones are called `output0`, `output1` and so on."""
        if not isinstance(outputs, Mapping):
            outputs = {f"output{n}": x for n, x in enumerate(outputs if isinstance(outputs, Sequence) else [outputs])}
        if not outputs:
            raise ModelError("a graph needs at least one output")
        for name, value in outputs.items():
            self._check_known(value, f"the output {name!r}")
        return Graph(tuple(self.inputs), tuple(self.nodes), tuple(outputs.values()), tuple(outputs))

    def owns(self, value: Value) -> bool:
        return value.data is not None or value in self.producers or value in self.inputs

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op not in OPERATORS:
            raise AttributeError(f"there is no operator {op!r}; there are {', '.join(sorted(OPERATORS))}")
        return partial(self.call, op)

    def _value(self, x: Any, dtype: str | None) -> Value:
        if isinstance(x, Value):
            return x
        if type(x) is float and dtype is not None and not dtypes.is_float(dtype):
            raise ModelError(f"{x} cannot be combined with a tensor of {dtype}; cast that first")
        return self.constant(x, dtype if type(x) in (int, float) else None)

    def _check_known(self, value: Value, what: str) -> None:
        if not isinstance(value, Value) or not self.owns(value):
            raise ModelError(f"{what} is not a value of this graph")
