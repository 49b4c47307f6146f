"""Operators on dynamic dimensions: one saved build, against ONNX Runtime at sizes from 1 on."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.dynamic_models import agrees, one_build
from tests.frontends.onnx_models import floats, parse
from tilewright.frontends.onnx.table import CONVERTERS

IMAGE, ROWS = "float[n, 4, h, w] x", "float[n, t, 8] x"
SHAPES = {IMAGE: [(1, 4, 1, 1), (2, 4, 7, 10), (1, 4, 18, 3)], ROWS: [(1, 1, 8), (3, 2, 8), (2, 19, 8)]}


def model_of(inputs, body, opset=23):
    """Its outputs are the values that start with y."""
    outputs = [name for line in body.splitlines() for name in line.partition("=")[0].replace(",", " ").split()]
    ports = ", ".join(f"float {name}" for name in outputs if name.startswith("y"))
    model = parse(f"test ({inputs}) => ({ports}) {{ {body} }}", f'"": {opset}, "local": 1')
    for port in model.graph.output:
        port.type.tensor_type.ClearField("shape")
    return model


def numbers(name, *values, dtype="int"):
    return f"{name} = Constant<value_{dtype}s = {list(values)}>()"


def weights(name, *shape):
    return f"{name} = Constant<value = float{list(shape)} {{{', '.join(map(str, floats(*shape).flat))}}}>()"


def resizes(*attributes):
    return "\n".join(
        [
            numbers("by", 1.0, 1.0, 2.0, 3.0, dtype="float"),
            "s = Shape(x)",
            numbers("more", 0, 0, 3, 1),
            "to = Add(s, more)",
        ]
        + [f"y{n} = Resize<{each}>(x, , by)\ny_{n} = Resize<{each}>(x, , , to)" for n, each in enumerate(attributes)]
    )


QUICK = {
    "constants that count from the back": (
        ROWS,
        "at = Constant<value = int64[2, 2] {0, -1, -1, 0}>()\ny = GatherND(x, at)",
    ),
    "the end of a table that is shorter than a typical length": (
        ROWS,
        f"""{weights("table", 20, 8)}
        {numbers("rows", 20)}
        t = Shape<start = 1, end = 2>(x)
        start = Sub(rows, t)
        last = Slice(table, start, rows)
        y = Add(x, last)""",
    ),
    "same padding": (
        IMAGE,
        f"""{weights("k3", 4, 4, 3, 3)}
        {weights("k1", 4, 4, 1, 1)}
        a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, k3)
        b = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, k1)
        y = Add(a, b)
        y2 = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [3, 2], strides = [2, 2]>(x)""",
    ),
    "sizes in floats": (
        ROWS,
        f"""s = Shape<start = 1, end = 2>(x)
        f = Cast<to = 1>(s)
        {numbers("three", 3.0, dtype="float")}
        third = Div(f, three)
        up = Ceil(third)
        end = Cast<to = 7>(up)
        {numbers("zero", 0)}
        {numbers("one", 1)}
        y = Slice(x, zero, end, one)
        root = Sqrt(f)
        y2 = Div(x, root)""",
    ),
}
OTHERS = {
    "nearest": (
        IMAGE,
        resizes('coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"', 'mode = "nearest"'),
    ),
    "linear": (
        IMAGE,
        resizes(
            *[
                f'mode = "linear", coordinate_transformation_mode = "{each}"'
                for each in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
            ]
        ),
    ),
    "cubic": (IMAGE, resizes('mode = "cubic", cubic_coeff_a = -0.5')),
    "spreading": (
        IMAGE,
        f"""{weights("k", 4, 2, 3, 3)}
        y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, k)
        y2 = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
        y3 = DepthToSpace<blocksize = 2>(x)""",
    ),
    "pads and tiles from sizes": (
        ROWS,
        f"""t = Shape<start = 1, end = 2>(x)
        {numbers("five", 5)}
        {numbers("one", 1)}
        lack = Sub(five, t)
        pads = Concat<axis = 0>(one, lack)
        y = Pad(x, pads, , one)
        repeats = Concat<axis = 0>(t, one, one)
        y2 = Tile(x, repeats)
        twice = Concat<axis = 1>(x, x)
        y3, y4 = Split<axis = 1, num_outputs = 2>(twice)
        y5 = Trilu(x)""",
    ),
    "attention": (ROWS, "y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, x, x)"),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)])
def test_one_build_serves_all_sizes(name, tmp_path):
    inputs, body = (QUICK | OTHERS)[name]
    model = model_of(inputs, body)
    compiled = one_build(model, tmp_path)
    assert compiled is not None
    for shape in SHAPES[inputs]:
        assert agrees(compiled, model, {"x": floats(*shape)}), shape


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MaxPool<kernel_shape = [4, 1]>(x)", "h is at least 4, but h is 3"),
        (f"{numbers('k', 4)}\ny, at = TopK<axis = 2>(x, k)", "h is at least 4, but h is 3"),
        ("y = SpaceToDepth<blocksize = 2>(x)", "h is a multiple of 2, but h is 3"),
        ("y, y2 = Split<axis = 2>(x)", "h is a multiple of 2, but h is 3"),
    ],
)
def test_what_an_operator_checks_of_numbers_is_required_of_dynamic_sizes(body, message, tmp_path):
    model = model_of(IMAGE, body, opset=13)
    compiled = one_build(model, tmp_path)
    assert agrees(compiled, model, {"x": floats(1, 4, 4, 2)})
    with pytest.raises(tw.InputError, match=message):
        compiled.run({"x": floats(1, 4, 3, 2)})


def test_a_past_may_be_empty(tmp_path):
    body = (
        f"all = Concat<axis = 0>(past, x)\n{numbers('last', -1)}\n{numbers('end', 1 << 40)}\ny = Slice(all, last, end)"
    )
    model = model_of("float[t, 2] x, float[p, 2] past", body)
    assert agrees(one_build(model, tmp_path), model, {"x": floats(3, 2), "past": floats(0, 2)})


def test_squeezing_all_axes_depends_on_the_sizes():
    compiled = tw.compile(model_of(ROWS, "y = Squeeze(x)"), log=False)
    assert "Squeeze" in compiled.report.requirements[0]
    assert [compiled.run({"x": floats(n, 2, 8)})[0].shape for n in (1, 3)] == [(2, 8), (3, 2, 8)]


def test_a_converter_may_declare_that_it_takes_symbols(monkeypatch):
    monkeypatch.setattr("tilewright.frontends.onnx.table.CONVERTERS", dict(CONVERTERS))
    tw.onnx_converter("Flip", domain="local", symbolic_sizes=True)(lambda b, x: b.neg(x))
    compiled = tw.compile(model_of(ROWS, "y = local.Flip(x)"), log=False)
    assert not compiled.specialised
    for batch in (1, 2):
        np.testing.assert_array_equal(compiled.run({"x": floats(batch, 2, 8)})[0], -floats(batch, 2, 8))


def test_a_users_converter_may_branch_on_a_size(monkeypatch):
    monkeypatch.setattr("tilewright.frontends.onnx.table.CONVERTERS", dict(CONVERTERS))

    @tw.onnx_converter("Odd", domain="local")
    def odd(b, x):
        return b.neg(x) if x.shape[0] == 1 else x

    compiled = tw.compile(model_of(ROWS, "y = local.Odd(x)"), log=False)
    for batch, sign in ((1, -1), (2, 1)):
        np.testing.assert_array_equal(compiled.run({"x": floats(batch, 2, 8)})[0], sign * floats(batch, 2, 8))
