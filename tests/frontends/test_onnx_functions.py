"""A model's own functions and the standard's bodies, against ONNX Runtime and values worked out on paper."""

import numpy as np
import pytest
from onnx import helper

import tilewright as tw
from tests.frontends.onnx_models import (
    assert_close,
    assert_matches_reference,
    floats,
    make_model,
    node,
    one_node,
    parse,
    run_model,
)
from tilewright.frontends.onnx import OnnxModel

X = {"x": floats(2, 3)}
LOCAL = '<domain: "local", opset_import: ["": 20, "local": 1]>'


def calling(body, *functions):
    return parse(f"g (float[2, 3] x) => (float[2, 3] y) {{ {body} }}" + "".join(f"\n{LOCAL} {f}" for f in functions))


def test_attributes_pass_through_nested_calls_and_have_defaults():
    model = calling(
        "a = local.Outer <slope = 0.5> (x) \n b = local.Outer (a) \n c = local.Bare (b) \n y = Add(b, c)",
        "Outer <slope: float = 0.25> (p) => (q) { q = local.Inner <alpha: float = @slope> (p) }",
        "Inner <alpha> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }",
        "Bare (x) => (y) { y = local.Inner (x) }",
    )
    x = X["x"]
    assert_close(run_model(model, X)[0], np.where(x < 0, x * 0.125 * 1.01, 2 * x))


def test_overloads_are_distinct_functions():
    model = calling("a = local.F (x) \n y = local.F (a)", "F (x) => (y) { y = Abs(x) }", "F (x) => (y) { y = Neg(x) }")
    model.functions[1].overload = model.graph.node[1].overload = "negating"
    assert_close(run_model(model, X)[0], -abs(X["x"]))


def test_a_function_has_its_own_opset():
    model = parse(
        """g (float[2, 3, 4] x) => (float[2, 3, 4] old, float[2, 3, 4] new) { old = local.F(x) \n new = Softmax(x) }
        <domain: "local", opset_import: ["": 11]> F (x) => (y) { y = Softmax(x) }"""
    )
    old, new = run_model(model, {"x": np.zeros((2, 3, 4), "float32")})
    assert_close(old, np.full((2, 3, 4), 1 / 12, "float32"))
    assert_close(new, np.full((2, 3, 4), 1 / 4, "float32"))


def test_inputs_and_outputs_may_be_left_out():
    model = calling(
        "top = Constant <value = float {0.5}> () \n a = local.F (x) \n n, b = local.F (x, , top) \n y = Add(a, b)",
        "F (x, low, high) => (n, y) { y = Clip(x, low, high) \n n = Neg(x) }",
    )
    model.graph.node[2].output[0] = ""
    assert_close(run_model(model, X)[0], np.minimum(X["x"], 0.5) - X["x"])


def test_graphs_inside_a_function_see_its_inputs_and_attributes():
    model = calling(
        "y = local.F <slope = 0.5> (x)",
        """F <slope> (p, low) => (q) {
            total = ReduceSum <keepdims = 0> (p)
            zero = Constant <value = float {0}> ()
            positive = Greater(total, zero)
            q = If (positive) <
                then_branch = a () => (float[2, 3] r) { r = LeakyRelu <alpha: float = @slope> (p) },
                else_branch = b () => (float[2, 3] s) { s = Clip(p, low, zero) }>
        }""",
    )
    compiled, x = tw.compile(model, log=False), np.float32([[9, -2, 1], [0, 0, 0]])
    assert compiled(x)[0].tolist() == [9, -1, 1]
    assert compiled(-x)[0].tolist() == [-9, 0, -1]


def test_a_body_goes_by_the_name_of_the_calling_node():
    model = calling("y = local.F (x)", "F (x) => (y) { a = Exp(x) \n y = local.G(a) }", "G (x) => (y) { y = Neg(x) }")
    model.graph.node[0].name = "block"
    assert [each.sources for each in OnnxModel.load(model).to_graph({}).nodes] == [("block",)] * 2
    graph = OnnxModel.load(one_node("DynamicQuantizeLinear", X["x"], outputs="y s z")[0]).to_graph({})
    assert {each.sources for each in graph.nodes} == {("the node",)}


def test_what_bodies_lack_is_listed_with_the_rest():
    model = calling(
        "a = local.F (x) \n b = local.F (a) \n y = ImageDecoder(b)",
        "F (x) => (y) { a = local.Warp(x) \n y = Relu <slope = 1> (a) }",
    )
    with pytest.raises(tw.UnsupportedError) as caught:
        tw.compile(model)
    assert [" ".join(line.split()) for line in str(caught.value).splitlines()] == [
        "the model uses 3 operators that cannot be imported:",
        'local.Warp (opset 1) 2 nodes, first "F_0": inside local.F (opset 1)',
        'Relu (opset 20) 2 nodes, first "F_0": inside local.F (opset 1): '
        'the attribute "slope" is unknown in this opset',
        'ImageDecoder (opset 20) "ImageDecoder_2"',
    ]


def test_a_refusal_that_depends_on_values_names_the_call_too():
    model = calling(
        "y = local.F (x)",
        """F (x) => (y) {
            half = Constant <value = float {0.5}> () \n yes = Constant <value = bool {1}> ()
            y = Dropout(x, half, yes)
        }""",
    )
    with pytest.raises(
        tw.UnsupportedError, match=r'\n  Dropout \(opset 20\) +"F_0": inside local.F .*training'
    ) as caught:
        tw.compile(model)
    assert caught.type is tw.UnsupportedError


def chain(length, calls):
    """F0 calls F1 so many times, which calls F2, and so on."""
    steps = [" \n ".join(f"v{k + 1} = local.F{n + 1}(v{k})" for k in range(calls)) for n in range(length)]
    functions = [f"F{n} (v0) => (v{calls}) {{ {body} }}" for n, body in enumerate(steps)]
    return calling("y = local.F0 (x)", *functions, f"F{length} (x) => (y) {{ y = Neg(x) }}")


def test_calls_may_nest_deeply():
    assert_close(run_model(chain(60, 1), X)[0], -X["x"])


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (calling("y = local.F(x)", "F (x) => (y) { y = local.F(x) }"), 'recursive, but "F" calls "F"'),
        (
            calling("y = local.F(x)", "F (x) => (y) { y = local.G(x) }", "G (x) => (y) { y = local.F(x) }"),
            '"F" calls "G" calls "F"',
        ),
        (chain(40, 2), "expand to more than"),
        (chain(2000, 1), "nested more than 64 deep"),
        (calling("y = local.F(x, x)", "F (x) => (y) { y = Neg(x) }"), "2 inputs, and its function has 1"),
        (calling("y = local.F(x)", "F (x, z) => (y) { y = Add(x, z) }"), "input B is missing"),
        (calling("y = local.F(x)", "F (p) => (y) { y = Neg(x) }"), '"x", which nothing defines'),
        (calling("y = local.F(x)", "F (x) => (y) { y = Neg(x) }", "F (x) => (y) { y = Abs(x) }"), "defined twice"),
        (calling("y = local.F <a = 1> (x)", "F <a> (x) => (y) { y = Elu <alpha: float = @a> (x) }"), "of type INT"),
        (calling("y = Elu <alpha: float = @a> (x)"), 'refers to "a" of no function'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_function(model, cause):
    with pytest.raises(tw.ModelError, match=cause):
        tw.compile(model)


def test_an_attribute_that_the_function_lacks():
    with pytest.raises(tw.UnsupportedError, match='no attribute "slope"'):
        tw.compile(calling("y = local.F <slope = 1> (x)", "F (x) => (y) { y = Neg(x) }"))


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("SoftmaxCrossEntropyLoss", [floats(4, 5), [1, 4, 0, 2], abs(floats(5))], {"ignore_index": 4, "opset": 13}),
        ("SoftmaxCrossEntropyLoss", [floats(4, 5), [1, 4, 0, 2]], {"reduction": "none", "opset": 12}),
        ("CenterCropPad", [floats(5, 3, 2), [2, 6]], {"axes": [0, 1]}),
        ("Attention", [floats(1, 4, 3, 8), *floats(2, 1, 2, 3, 8)], {"is_causal": 1, "opset": 23}),
    ],
)
def test_the_standards_bodies(op, operands, attributes):
    assert_matches_reference(*one_node(op, *operands, **attributes))


def test_a_body_that_depends_on_types_is_written_for_each():
    feeds = {"a": floats(2, 3), "b": floats(4, 3).astype("float64")}
    nodes = [node("NegativeLogLikelihoodLoss", f"{x} {x}t", f"{x}y", ignore_index=1, reduction="sum") for x in "ab"]
    model = make_model(nodes, feeds, {"at": [2, 1], "bt": [1, 1, 1, 0]}, outputs="ay by")
    for found, wanted in zip(run_model(model, feeds), [-feeds["a"][0, 2], -feeds["b"][3, 0]], strict=True):
        assert_close(found, np.asarray(wanted))


@pytest.mark.parametrize(
    ("labels", "attributes", "cause"),
    [([0, 1], {"reduction": "median"}, 'no reduction "median"'), (floats(2), {}, "tensor.float.")],
)
def test_a_bad_call_of_a_standard_body(labels, attributes, cause):
    model, _ = one_node("NegativeLogLikelihoodLoss", X["x"], labels, **attributes)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, []))
    with pytest.raises(tw.ModelError, match=f'"the node".*{cause}'):
        tw.compile(model)
