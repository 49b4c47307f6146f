"""Steps that work element by element. Whatever jumps is applied only to values that are exact or clear of the jump."""

import math

import numpy as np
from onnx import helper

from tests.random_onnx.maker import require

DTYPES = ("float32", "float32", "float32", "float64", "float16", "bool")
DTYPES += ("int8", "int16", "int32", "int32", "int64", "int64", "uint8", "uint16", "uint32", "uint64")
SMOOTH = ("Sigmoid", "Tanh", "Abs", "Neg", "Erf", "Softplus", "Softsign", "HardSwish", "Mish", "Sin", "Cos", "Atan")
SMOOTH += ("Asinh", "Selu", "Exp", "Sinh", "Cosh", "Identity", "Dropout")


def convert(m, x, dtype):
    return m.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def commuted(m, op, x, y):
    """`x` is a tensor, and `y` may be a number or an array."""
    y = np.asarray(y, x.dtype) if isinstance(y, float) else y
    return m.op(op, *m.pick([(x, y), (y, x)]))


def activation(m, x):
    require(x.is_real)
    choices = [lambda: m.op("Relu", x)] * 4 + [lambda: m.op(m.pick(SMOOTH), x)] * 6
    choices += [
        lambda: m.op("Clip", x, min=m.maybe(m.pick((0.0, -0.5)), 0.8), max=m.maybe(m.pick((6.0, 0.75)), 0.8)),
        lambda: m.op(m.pick(("LeakyRelu", "Elu", "Celu", "HardSigmoid")), x, alpha=m.maybe(0.3)),
        lambda: m.op("Gelu", x, approximate=m.maybe("tanh")),
        lambda: m.op("PRelu", x, m.operand(m.random(m.stretchable(x.shape), x.dtype, 0.3))),
        lambda: commuted(m, "Mul", x, m.op("Sigmoid", x)),
        lambda: m.op("Where", m.op("Less", x, 0.0), m.op("Mul", x, 0.1), x),
        lambda: m.op("Pow", x, m.pick((2.0, 3.0, 1.0, np.int64(2)))),
    ]
    return m.pick(choices)()


def restricted(m, x):
    """A function that is smooth only on a part of the line, after what takes `x` there."""
    require(x.is_real)
    if m.chance(0.4):
        return m.op(m.pick(("Asin", "Acos", "Atanh", "Tan")), m.op("Mul", m.op("Tanh", x), 0.8))
    above_one = m.op("Add", m.op("Abs", x), 1.5)
    if m.chance(0.3):
        return m.op("Pow", above_one, m.pick((0.5, -0.5, -1.0, m.random(m.stretchable(x.shape), x.dtype, 0.5))))
    return m.op(m.pick(("Log", "Sqrt", "Reciprocal", "Acosh")), above_one)


def spelled_gelu(m, x):
    """Sometimes with a wrong constant, and then it must not be taken for a GELU."""
    require(x.is_real)
    half = m.pick((0.5, 0.5, 0.5, 0.6))
    if m.chance(0.6):
        curve = m.op("Erf", m.op("Div", x, m.pick((math.sqrt(2), math.sqrt(2), 1.3))))
    else:
        cubic = commuted(m, "Add", x, commuted(m, "Mul", m.op("Pow", x, 3.0), 0.044715))
        curve = m.op("Tanh", commuted(m, "Mul", cubic, math.sqrt(2 / math.pi)))
    first, second = m.pick([(x, half), (half, x)])
    return commuted(m, "Mul", commuted(m, "Mul", commuted(m, "Add", curve, 1.0), first), second)


def partner(m, x):
    """A second operand: a value that exists already, one that broadcasts to `x`, or one that stretches `x`."""
    if m.chance(0.45):
        return m.peer(x)
    shape = m.stretchable(x.shape)
    if m.chance(0.2):
        shape = (*[2] * m.chance(0.3), *(m.pick((1, 3)) if size == 1 else size for size in x.shape))
    return m.operand(m.random(shape, x.dtype))


def binary(m, x):
    if x.dtype == bool:
        return m.op("Not", x) if m.chance(0.3) else commuted(m, m.pick(("And", "Or", "Xor")), x, partner(m, x))
    if x.dtype == "float16":  # Its sums would be rounded far more coarsely than the tolerance.
        return commuted(m, m.pick(("Max", "Min")), x, partner(m, x))
    if x.is_real and m.chance(0.15):
        return m.op("Div", x, m.pick((2.0, 3.0, m.operand(m.positive(m.stretchable(x.shape), x.dtype)))))
    if m.chance(0.1):
        return m.op(m.pick(("Sum", "Mean", "Max", "Min")), x, m.peer(x), partner(m, x) if m.opset > 7 else x)
    return commuted(m, m.pick(("Add", "Add", "Add", "Sub", "Mul", "Mul", "Max", "Min")), x, partner(m, x))


def integer(m, x):
    require(x.dtype.kind in "iu")
    shape = m.stretchable(x.shape)
    divisor = m.random(shape, x.dtype)
    divisor = np.where(divisor == 0, x.dtype.type(4), divisor)
    choices = [
        lambda: m.op("Div", x, m.operand(divisor)),
        lambda: m.op("Mod", x, m.operand(divisor), fmod=m.maybe(1)),
        lambda: commuted(m, m.pick(("BitwiseAnd", "BitwiseOr", "BitwiseXor")), x, partner(m, x)),
        lambda: m.op("BitShift", x, m.operand(divisor % 4), direction=m.pick(("LEFT", "RIGHT"))),
        lambda: m.op(m.pick(("Abs", "Neg", "Sign", "Relu", "BitwiseNot")), x),
        lambda: m.op("Clip", x, min=x.dtype.type(2), max=m.maybe(x.dtype.type(7))),
    ]
    return m.pick(choices)()


def compare(m, x):
    y = partner(m, x)
    distances = x.array.astype(float) - y.array.astype(float)
    require(x.is_clear(distances) and y.is_clear(distances))
    mask = m.op(m.pick(("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual")), x, y)
    return m.op("Where", mask, *m.pick([(x, partner(m, x)), (partner(m, x), y)])) if m.chance(0.6) else mask


def select(m, x):
    mask = x if x.dtype == bool else m.operand(m.random(m.stretchable(x.shape), bool))
    x = m.operand(m.random(x.shape, "float32"), 0.7) if x.dtype == bool else x
    return m.op("Where", mask, *m.pick([(x, partner(m, x)), (partner(m, x), x)]))


def rounding(m, x):
    require(x.is_real and x.is_clear(x.array - np.round(x.array * 2) / 2))
    return m.op(m.pick(("Floor", "Ceil", "Round", "Sign", "ThresholdedRelu", "Shrink")), x)


def cast(m, x):
    dtype = np.dtype(m.pick(DTYPES) if x.is_real or m.chance(0.5) else "float32")
    if x.dtype.kind == "f" and dtype.kind != "f":
        # A float that the integer cannot hold has no defined result.
        require(x.is_clear(x.array - np.round(x.array)) and (dtype.kind != "u" or (x.array >= 0).all()))
    require(dtype != "float16" or x.exact)
    return convert(m, x, dtype)


def redundancy(m, x):
    """What simplification should remove, and what looks like that but must stay."""
    require(x.is_real)
    shape = m.stretchable(x.shape) if m.chance(0.7) else (2, *x.shape)
    choices = [
        lambda: commuted(m, "Mul", x, np.ones(shape, x.dtype)),
        lambda: commuted(m, m.pick(("Add", "Sub")), x, np.zeros(shape, x.dtype)),
        lambda: m.op(op := m.pick(("Neg", "Relu", "Abs")), m.op(op, x)),
        lambda: m.op("Mul", m.op("Mul", x, 0.5), -1.5),
        lambda: convert(m, convert(m, x, "float64"), "float32"),
        lambda: m.op("Add", m.op("Tanh", x), m.op("Tanh", x)),
        lambda: m.op("Sub", m.op("LeakyRelu", x, alpha=0.1), m.op("LeakyRelu", x, alpha=0.4)),
        lambda: m.op("Where", np.full(shape, m.chance(0.5)), x, m.peer(x)),
        lambda: m.op("Add", x, m.op("Tanh", m.random(shape, x.dtype))),
    ]
    return m.pick(choices)()


def branch(m, x):
    """An If whose branches read `x` from outside. An input as its condition cuts the model into stages."""
    require(x.is_real)
    branches = {}
    for name, op in (("then_branch", "Tanh"), ("else_branch", "Neg")):
        result = x.info()
        result.name = f"{name}{len(m.nodes)}"
        branches[name] = helper.make_graph([helper.make_node(op, [x.name], [result.name])], name, [], [result])
    return m.op("If", m.operand(m.random((), bool), 0.7), captured=[x], **branches)


STEPS = [activation] * 4 + [binary] * 5 + [integer] * 4 + [cast] * 3 + [compare] * 2
STEPS += [restricted, spelled_gelu, select, rounding, redundancy, branch]
