"""Sequences and optionals inside a model, against ONNX Runtime and values worked out on paper."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close, assert_matches_reference, floats, parse, run_model

X = {"x": floats(5, 3)}
CONSTANTS = "<int64 zero = {0}, int64 two = {2}, int64 back = {-1}, int64 nine = {9}, int64[3] sizes = {1, 0, 4}>"


def model(body, outputs="float[?, ?] y", inputs=""):
    return parse(f"g (float[5, 3] x{inputs}) => ({outputs}) {CONSTANTS} {{ {body.replace(';', chr(10))} }}")


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence(x, two); y = SequenceAt(s, back)",
        "s = SplitToSequence(x, sizes); t = Identity(s); y = SequenceAt(t, two)",
        "s = SplitToSequence <axis = -1, keepdims = 0> (x); y = ConcatFromSequence <axis = 0, new_axis = 1> (s)",
        "s = SplitToSequence <keepdims = 0> (x); y = ConcatFromSequence <axis = -1, new_axis = 1> (s)",
        "s = SplitToSequence(x); t = SequenceErase(s); u = SequenceErase(t, zero);"
        "y = ConcatFromSequence <axis = 1> (u)",
        "e = SequenceEmpty(); n = Neg(x); s = SequenceInsert(e, x); t = SequenceInsert(s, n, back);"
        "y = ConcatFromSequence <axis = 0> (t)",
        "s = SplitToSequence(x, two); m = ReduceMax(x);"
        "t = SequenceMap <body = f (float[?, 3] a, float[1, 1] b) => (float[?, 3] c) { c = Sub(a, b) }> (s, m);"
        "y = ConcatFromSequence <axis = 0> (t)",
        "s = SequenceConstruct(x); o = Optional(s); p = Identity(o); t = OptionalGetElement(p);y = SequenceAt(t, zero)",
    ],
)
def test_a_sequence_leaves_one_program(body, tmp_path):
    assert_matches_reference(model(body), X).save(tmp_path / "m.twm")


def test_lengths_and_presence():
    body = """s = SplitToSequence(x, two); n = SequenceLength(s); full = Optional(x); a = OptionalHasElement(full);
        empty = Optional <type = float[1]> (); b = OptionalHasElement(empty); c = OptionalHasElement()"""
    results = run_model(model(body, "int64 n, bool a, bool b, bool c"), X)
    for found, wanted in zip(results, [3, True, False, False], strict=True):
        assert_close(found, np.array(wanted))


def test_a_position_among_equal_shapes_stays_a_tensor(tmp_path):
    calls = [X | {"at": np.array(at)} for at in (0, 4, -5)]
    compiled = assert_matches_reference(
        model("s = SplitToSequence(x); y = SequenceAt(s, at)", inputs=", int64 at"), *calls
    )
    compiled.save(tmp_path / "m.twm")
    with pytest.raises(tw.ExecutionError, match="out of range"):
        compiled.run(X | {"at": np.array(5)})


def test_a_position_may_decide_the_shape():
    body = "s = SplitToSequence(x, two); y = SequenceAt(s, at)"
    assert_matches_reference(model(body, inputs=", int64 at"), *[X | {"at": np.array(at)} for at in (0, -1)])


def test_a_loop_fills_a_sequence():
    body = """e = SequenceEmpty(); yes = Constant <value = bool {1}> ();
        s = Loop (n, yes, e) <body = step (int64 i, bool going, seq(float[3]) before)
            => (bool more, seq(float[3]) after) {
            more = Identity(going); row = Gather(x, i); grown = Exp(row); after = SequenceInsert(before, grown)
        }>;
        y = ConcatFromSequence <axis = 0, new_axis = 1> (s)"""
    assert_matches_reference(model(body, inputs=", int64 n"), *[X | {"n": np.array(n)} for n in (2, 4)])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("s = SequenceConstruct(x); y = Add(x, s)", "Add.*input number 2 is a sequence, and must be a tensor"),
        ("o = Optional(x); y = Relu(o)", "is an optional, and must be a tensor"),
        ("s = SequenceConstruct(x); y = CenterCropPad(s, sizes)", "is a sequence, and must be a tensor"),
        ("y = SequenceAt(x, zero)", "is a tensor, and must be a sequence"),
        ("s = SplitToSequence(x); y = SequenceAt(s, nine)", "position 9 is out of range for a sequence of 5"),
        ("s = SequenceConstruct(x, two); y = SequenceAt(s, zero)", "sequence of float32 cannot hold a tensor of int64"),
        ("s = SplitToSequence(x, zero); y = SequenceAt(s, zero)", "cannot have the size 0"),
        ("s = SplitToSequence <axis = 1> (x, sizes); y = SequenceAt(s, zero)", "3 elements cannot be split"),
        ("s = SequenceEmpty(); y = ConcatFromSequence <axis = 0> (s)", "the sequence is empty"),
        ("o = Optional <type = float[1]> (); y = OptionalGetElement(o)", "the optional is empty"),
    ],
)
def test_misuse(body, cause):
    with pytest.raises(tw.ModelError, match=cause):
        tw.compile(model(body))


@pytest.mark.parametrize("declared", ["seq(float[5, 3]) y", "float[5, 3] y", "y"])
def test_a_sequence_cannot_be_an_output(declared):
    with pytest.raises(tw.UnsupportedError, match=r'the output "y": .*sequence'):
        tw.compile(model("y = SequenceConstruct(x)", declared))
