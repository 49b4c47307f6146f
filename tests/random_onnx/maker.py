"""Building a model node by node. ONNX Runtime runs each node at once, so every shape and every value is known."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.frontends.onnx_models import run_reference

MAX_ELEMENTS = 16_000
MAX_FLOAT, MAX_INTEGER = 40, 10_000  # A larger float would hide the errors of small ones, and an integer overflow.
MARGIN = 1e-3  # How far a rounded value must be from a jump, which is ten times the tolerance.
CHANNELS = (1, 3, 5, 9, 12, 8, 8, 16, 16, 24, 32)

# These only move or choose their operands' elements.
EXACT = {
    *("Abs", "Cast", "Ceil", "Clip", "Compress", "Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Floor"),
    *("Gather", "GatherElements", "GatherND", "Identity", "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax"),
    *("ReduceMin", "Relu", "Reshape", "Round", "Sign", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK"),
    *("Transpose", "Trilu", "Unsqueeze", "Where"),
}


class Unsuitable(Exception):
    """The step does not fit its operand or the opset, or ONNX Runtime cannot run it."""


def require(condition):
    if not condition:
        raise Unsuitable


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    array: np.ndarray
    exact: bool = True  # Whether every correct implementation computes the same bits.

    shape = property(lambda self: self.array.shape)
    rank = property(lambda self: self.array.ndim)
    dtype = property(lambda self: self.array.dtype)
    is_real = property(lambda self: self.array.dtype in ("float32", "float64"))

    def is_clear(self, distances):
        """Whether rounding cannot take an element over a jump, from which the elements have these distances."""
        return self.exact or np.abs(distances).min(initial=np.inf) > MARGIN * np.abs(self.array).max(initial=1)

    def info(self):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), self.shape)


def assemble(opset, nodes, inputs, constants, outputs):
    weights = [numpy_helper.from_array(x.array, x.name) for x in constants]
    graph = helper.make_graph(nodes, "random", [x.info() for x in inputs], outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


class Maker:
    def __init__(self, rng, opset):
        self.rng, self.opset = rng, opset
        self.nodes, self.inputs, self.constants, self.computed = [], [], [], []

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def maybe(self, value, probability=0.5):
        """None leaves an argument to its default."""
        return value if self.chance(probability) else None

    def axis(self, x, first=0):
        """An axis of `x`, which may be counted from the end where the opset allows that."""
        require(x.rank > first)
        return self.pick(range(first, x.rank)) - x.rank * (self.opset >= 11 and self.chance(0.4))

    def random(self, shape, dtype, deviation=1.0):
        match np.dtype(dtype).kind:
            case "f":
                return np.asarray(self.rng.standard_normal(shape) * deviation, dtype)
            case "i":
                return np.asarray(self.rng.integers(-9, 10, shape), dtype)
            case kind:
                return np.asarray(self.rng.integers(2 if kind == "b" else 20, size=shape), dtype)

    def positive(self, shape, dtype):
        return np.asarray(self.rng.uniform(0.5, 1.5, shape), dtype)

    def stretchable(self, shape):
        """A shape that broadcasts to `shape`."""
        rank = len(shape)
        kept = self.pick([(), (1,), (rank - 1,), range(rank), self.rng.integers(rank + 1, size=2)])
        dims = [size if axis in kept else 1 for axis, size in enumerate(shape)]
        while dims and dims[0] == 1 and self.chance(0.7):
            dims.pop(0)
        return tuple(dims)

    def input(self, array):
        self.inputs.append(Tensor(f"x{len(self.inputs)}", np.asarray(array)))
        return self.inputs[-1]

    def constant(self, array):
        self.constants.append(Tensor(f"c{len(self.constants)}", np.asarray(array)))
        return self.constants[-1]

    def operand(self, array, probability=0.3):
        """An input, or else a constant."""
        return self.input(array) if self.chance(probability) else self.constant(array)

    def peer(self, x):
        """An earlier value of the type of `x`, which is `x` itself only if there is no other."""
        values = (*self.inputs, *self.computed)
        return self.pick([y for y in values if (y.shape, y.dtype) == (x.shape, x.dtype) and y is not x] or [x])

    def op(self, op, *operands, results=1, captured=(), **arguments):
        """Add a node. An argument is an attribute or a constant input, as the opset has it.

        A Python float takes the dtype of the first operand.
        """
        require(onnx.defs.has(op, self.opset, ""))
        schema = onnx.defs.get_schema(op, self.opset)
        places = {each.name.lower(): place for place, each in enumerate(schema.inputs)}
        given, attributes = dict(enumerate(operands)), {}
        for name, value in arguments.items():
            if value is not None and name in schema.attributes:
                attributes[name] = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            elif value is not None:
                require(name in places)
                given[places[name]] = value
        last = max(place for place, value in given.items() if value is not None)
        inputs = [self._tensor(given.get(place), operands[0]) for place in range(last + 1)]
        names = [f"v{len(self.computed) + n}" for n in range(results)]
        node = helper.make_node(op, [x.name if x else "" for x in inputs], names, **attributes)
        read = list(dict.fromkeys(filter(None, [*inputs, *captured])))
        exact = op in EXACT and all(x.exact for x in read)
        outputs = [Tensor(name, y, exact or y.dtype.kind != "f") for name, y in zip(names, self._run(node, read))]
        for y in outputs:
            largest = MAX_FLOAT if y.dtype.kind == "f" else MAX_INTEGER
            require(y.array.size <= MAX_ELEMENTS and y.rank <= 6 and (np.abs(y.array.astype(float)) <= largest).all())
        self.nodes.append(node)
        self.computed += outputs
        return outputs[0] if results == 1 else outputs

    def attempt(self, step, x, max_nodes):
        """The result of `step`, or None, and then nothing has been added."""
        lists = (self.nodes, self.inputs, self.constants, self.computed)
        lengths = [len(each) for each in lists]
        try:
            y = step(self, x)
            require(len(self.nodes) <= max_nodes)
        except Unsuitable:
            for each, length in zip(lists, lengths):
                del each[length:]
            return None
        return y

    def _tensor(self, value, first):
        if value is None or isinstance(value, Tensor):
            return value
        return self.constant(np.asarray(value, first.dtype if type(value) is float else None))

    def _run(self, node, read):
        from onnxruntime.capi import onnxruntime_pybind11_state as errors

        model = assemble(self.opset, [node], read, [], [onnx.ValueInfoProto(name=name) for name in node.output])
        refusals = errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented
        try:
            return run_reference(model, {x.name: x.array for x in read})
        except (*refusals, errors.RuntimeException) as error:
            raise Unsuitable from error
