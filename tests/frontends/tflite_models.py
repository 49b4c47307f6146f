"""Small TFLite models, written with LiteRT's own classes, and their results on its reference kernels."""

from dataclasses import dataclass
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import tilewright as tw

MLPERF = Path(__file__).parents[3] / "shared" / "models" / "mlperf-tiny"
needs_mlperf = pytest.mark.skipif(not MLPERF.is_dir(), reason="the MLPerf Tiny models are not in ../shared")

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


@dataclass(frozen=True)
class Ref:
    index: int


def options(kind, **fields):
    made = getattr(schema, f"{kind}OptionsT")()
    for name, value in fields.items():
        assert hasattr(made, name), name
        setattr(made, name, value)
    return made


class Net:
    """A model of one subgraph. A quantisation `q` is (scale, zero), or (scales, zero, axis)."""

    def __init__(self, seed=0):
        self.rng, self.feeds = np.random.default_rng(seed), {}
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []

    def random(self, shape, dtype="float32"):
        if dtype in ("int8", "uint8", "int16"):
            return np.asarray(self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)).astype(dtype)
        if dtype == "bool":
            return np.asarray(self.rng.random(shape) < 0.5)
        return np.asarray(self.rng.standard_normal(shape) * (1 if "float" in dtype else 300)).astype(dtype)

    def tensor(self, shape, dtype, q=None, name=None):
        tensor = schema.TensorT()
        tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, dtype.upper())
        tensor.name = name or f"t{len(self.graph.tensors)}"
        if q is not None:
            tensor.quantization = found = schema.QuantizationParametersT()
            found.scale, found.quantizedDimension = np.float32(q[0]).reshape(-1), q[2] if q[2:] else 0
            found.zeroPoint = np.full(found.scale.size, q[1], np.int64)
        self.graph.tensors.append(tensor)
        return Ref(len(self.graph.tensors) - 1)

    def __getitem__(self, ref):
        return self.graph.tensors[ref.index]

    def input(self, shape, dtype="float32", q=None, name=None):
        """`shape` may also be the array to feed."""
        array = shape if isinstance(shape, np.ndarray) else self.random(shape, dtype)
        ref = self.tensor(array.shape, array.dtype.name, q, name)
        self.graph.inputs.append(ref.index)
        self.feeds[self[ref].name] = array
        return ref

    def constant(self, array, q=None, name=None):
        array = array if isinstance(array, np.ndarray | np.generic) else np.int32(array)
        ref, buffer = self.tensor(array.shape, array.dtype.name, q, name), schema.BufferT()
        buffer.data, self[ref].buffer = np.frombuffer(array.tobytes(), np.uint8), len(self.model.buffers)
        self.model.buffers.append(buffer)
        return ref

    def variable(self, *arguments, **keywords):
        self[ref := self.tensor(*arguments, **keywords)].isVariable = True
        return ref

    def inner(self):
        """Another subgraph of the same model, and its number."""
        other = Net(len(self.model.subgraphs))
        other.model = self.model
        self.model.subgraphs.append(other.graph)
        return other, len(self.model.subgraphs) - 1

    def weights(self, shape, dtype="float32", q=None, name=None):
        return self.constant(self.random(shape, dtype), q, name)

    def op(self, operator, inputs, settings=None, *, dtype=None, q=None, count=1, inner=False, name=None, shape=()):
        """Add an operator, whose results are outputs unless `inner`. They are typed as its first input by default."""
        refs = [x if isinstance(x, Ref) else Ref(-1) if x is None else self.constant(x) for x in inputs]
        node, code = schema.OperatorT(), schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, operator, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), 1 + (operator == "BROADCAST_TO")
        code.customCode = operator if code.builtinCode == schema.BuiltinOperator.CUSTOM else None
        name = name or (count == 1 and f"{operator}{len(self.graph.operators)}")
        results = [self.tensor(shape, each, q, name) for each in np.broadcast_to(dtype or "float32", count).tolist()]
        for result in results if dtype is None else ():
            self[result].type = self[refs[0]].type
            self[result].quantization = self[result].quantization or self[refs[0]].quantization
        node.opcodeIndex, node.builtinOptions = len(self.model.operatorCodes), settings
        node.builtinOptionsType = getattr(schema.BuiltinOptions, type(settings).__name__[:-1]) if settings else 0
        node.inputs, node.outputs = [x.index for x in refs], [x.index for x in results]
        self.model.operatorCodes.append(code)
        self.graph.operators.append(node)
        self.graph.outputs += [] if inner else node.outputs
        return results[0] if count == 1 else results

    def sign(self, key, inputs, outputs, subgraph=0):
        def entries(refs):
            return [schema.TensorMapT(name, ref.index) for name, ref in refs.items()]

        found = schema.SignatureDefT(entries(inputs), entries(outputs), key, subgraph)
        self.model.signatureDefs = [*(self.model.signatureDefs or []), found]

    def bytes(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, folder, name="m.tflite"):
        (folder / name).write_bytes(self.bytes())
        return folder / name


def interpreter(path, kernels="BUILTIN_REF", **more):
    return Interpreter(str(path), experimental_op_resolver_type=OpResolverType[kernels], **more)


def invoke(runner, arrays, indices=None):
    for detail, array in zip(runner.get_input_details(), arrays, strict=True):
        runner.resize_tensor_input(detail["index"], array.shape)
    runner.allocate_tensors()
    for detail, array in zip(runner.get_input_details(), arrays):
        runner.set_tensor(detail["index"], array)
    runner.invoke()
    return [runner.get_tensor(index) for index in indices or [x["index"] for x in runner.get_output_details()]]


def check(net, folder, steps=0, tolerance=2e-5, kernels="BUILTIN_REF"):
    """Integers may be `steps` off, and floats `tolerance` of the largest."""
    path = net.save(folder)
    expected = invoke(interpreter(path, kernels), list(net.feeds.values()))
    model = tw.compile(path, log=False, threads=1)
    assert_same(model, model.run(net.feeds), expected, steps, tolerance)


def follow(path, folder, draw, calls=5, **settings):
    """Save and load the model, and call it and one interpreter on inputs from `draw(shape, dtype)`."""
    tw.compile(path, log=False, threads=1, **settings).save(folder / "m.twm")
    model, runner = tw.load(folder / "m.twm"), interpreter(path)
    runner.allocate_tensors()
    for _ in range(calls):
        arrays = [draw(tuple(port["shape"]), port["dtype"].__name__) for port in runner.get_input_details()]
        for port, array in zip(runner.get_input_details(), arrays):
            runner.set_tensor(port["index"], array)
        runner.invoke()
        expected = [runner.get_tensor(port["index"]) for port in runner.get_output_details()]
        assert_same(model, model.run({port.name: x for port, x in zip(model.inputs, arrays, strict=True)}), expected)
    return model


def assert_same(model, results, expected, steps=0, tolerance=2e-5):
    problems = []
    for port, ours, theirs in zip(model.outputs, results, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), port.name
        errors = np.abs(ours.astype(np.float64) - theirs)
        limit = tolerance * np.abs(theirs).max(initial=1) if theirs.dtype.kind == "f" else steps
        if not (errors <= limit).all():
            problems.append(f"{port.name}: {(~(errors <= limit)).sum()} of {errors.size} differ, by {errors.max()}")
    assert not problems, "; ".join(problems)
