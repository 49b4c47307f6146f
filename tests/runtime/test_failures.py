"""What an error says when a model stops: the value, the limit, the node and the input."""

import json
import re

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import floats, make_model, node, parse, run_reference
from tilewright import te
from tilewright.relay_like import GraphBuilder
from tilewright.runtime.format import manifest, twm
from tilewright.runtime.model import first_program

GPU = "cuda:sm_80,emulate=true"
BUILDS = [("cpu", 0), ("cpu", 1), ("cpu", 2), (GPU, 0), (GPU, 2)]


def message(call, *arguments):
    with pytest.raises(tw.ExecutionError) as caught:
        call(*arguments)
    return str(caught.value)


def embeddings(length=3):
    """Three tables, of which two have one size. Above level 0 they are one kernel."""
    nodes = [
        node("Gather", "words input_ids", "w", name="embeddings/Gather"),
        node("Gather", "kinds kind_ids", "k", name="kinds/Gather"),
        node("Sub", "places one", "earlier"),
        node("Gather", "columns earlier", "c", name="columns/Gather", axis=1),
        node("Transpose", "c", "p"),
        node("Sum", "w k p"),
    ]
    feeds = {name: np.ones(3, np.int64) for name in ("input_ids", "kind_ids", "places")}
    weights = {"words": floats(50, 8), "kinds": -floats(50, 8), "columns": floats(8, 7), "one": np.int64(1)}
    model = make_model(nodes, feeds, weights)
    for port in model.graph.input if isinstance(length, str) else ():
        port.type.tensor_type.shape.dim[0].dim_param = length
    return model, feeds


STRAYS = [
    ("input_ids", 50, "index 50 is out of range for axis 0 of size 50", "embeddings/Gather"),
    ("input_ids", -51, "index -51 is out of range for axis 0 of size 50", "embeddings/Gather"),
    ("kind_ids", 2**40, f"index {2**40} is out of range for axis 0 of size 50", "kinds/Gather"),
    ("places", 9, "index 8 is out of range for axis 1 of size 7", "columns/Gather"),
]


def assert_explains(model, source, feeds):
    for name, value, text, place in STRAYS:
        found = message(model.run, feeds | {name: np.int64([1, value, 2])})
        assert found == f"{text} in node \"{place}\"; it comes from input '{name}'"
    np.testing.assert_allclose(model.run(feeds)[0], run_reference(source, feeds)[0], 1e-6, 1e-6)


@pytest.mark.parametrize(("target", "opt_level"), BUILDS)
def test_an_index_error_names_the_value_the_limit_and_the_input(target, opt_level, tmp_path):
    source, feeds = embeddings()
    tw.compile(source, target, opt_level=opt_level, log=False).save(tmp_path / "m.twm")
    assert_explains(tw.load(tmp_path / "m.twm"), source, feeds)


def test_with_open_dimensions(tmp_path):
    source, feeds = embeddings("length")
    tw.compile(source, log=False).save(tmp_path / "m.twm")
    assert_explains(tw.load(tmp_path / "m.twm"), source, feeds)


def test_a_limit_that_is_dynamic():
    model = tw.compile(parse("f (float[n] x, int32[2] at) => (y) { [pick] y = Gather(x, at) }"), log=False)
    for size in (3, 5):
        wanted = f"index -6 is out of range for axis 0 of size {size} in node \"pick\"; it comes from input 'at'"
        assert message(model, floats(size), np.int32([0, -6])) == wanted


def test_a_file_that_notes_no_checks_still_names_the_step(tmp_path, monkeypatch):
    def without_checks(*arguments):
        written = manifest.to_manifest(*arguments)
        return json.loads(json.dumps(written).replace('"checks"', '"unknown"'))

    source, feeds = embeddings()
    monkeypatch.setattr(twm, "to_manifest", without_checks)
    tw.compile(source, log=False).save(tmp_path / "m.twm")
    found = message(tw.load(tmp_path / "m.twm").run, feeds | {"places": np.int64([0, 0, 99])})
    assert re.fullmatch(r"an index is out of range in \w+ \(nodes .*'columns/Gather'.*\)", found)


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_a_scatter(target):
    source = parse("f (float[4, 6] x, int64[1, 2] at, float[1] new) => (y) { [put] y = ScatterND(x, at, new) }")
    model = tw.compile(source, target, log=False)
    for at, text in [
        ([4, 0], "4 is out of range for axis 0 of size 4"),
        ([0, -7], "-7 is out of range for axis 1 of size 6"),
    ]:
        found = message(model, floats(4, 6), np.int64([at]), floats(1))
        assert found == f"index {text} in node \"put\"; it comes from input 'at'"


def test_an_index_that_an_earlier_stage_computed_blames_no_input():
    text = """f (float[4] x, int64[1] at, int64[1] shape) => (y) {
        doubled = Add(at, at)
        same = Reshape(x, shape)
        [late] first = Gather(same, at)
        [later] second = Gather(same, doubled)
        y = Concat<axis=0>(first, second)
    }"""
    model = tw.compile(parse(text), log=False, opt_level=0)
    assert message(model, floats(4), np.int64([4]), np.int64([4])).endswith("\"late\"; it comes from input 'at'")
    found = message(model, floats(4), np.int64([3]), np.int64([4]))
    assert found.startswith('index 6 is out of range for axis 0 of size 4 in node "later"')
    assert "slot" not in found


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_threads_that_fail_at_once_report_one_index_with_its_own_limit(target):
    small, large = te.placeholder((5,), name="small"), te.placeholder((2, 900), name="large")
    first, second = (te.placeholder((4096,), "int32", name=name) for name in ("first", "second"))
    y = te.compute((4096,), lambda i: small[first[i]] + large[1, second[i] + 1], name="y")
    s = tw.create_schedule(y.op)
    outer, inner = s[y].split(y.op.axis[0], 64)
    if target == "cpu":
        s[y].parallel(outer)
        s[y].vectorize(inner)
    else:
        s[y].bind(outer, te.thread_axis("blockIdx.x"))
        s[y].bind(inner, te.thread_axis("threadIdx.x"))
    kernel = tw.build(s, [small, large, first, second, y], target, "both", threads=2)
    a, b = np.zeros((2, 4096), np.int32)
    a[3:2048:7], b[2049::7] = -1, 899
    found = {message(kernel, floats(5), floats(2, 900), a, b, floats(4096)) for _ in range(20)}
    found.add(message(kernel, floats(5), floats(2, 900), 0 * a, b, floats(4096)))
    end = ". The outputs are incomplete"
    assert found | {f"both: index -1 is out of range for axis 0 of size 5 in y; it comes from input 'first'{end}"} == {
        f"both: index -1 is out of range for axis 0 of size 5 in y; it comes from input 'first'{end}",
        f"both: index 900 is out of range for axis 1 of size 900 in y; it comes from input 'second'{end}",
    }


@pytest.mark.parametrize(("target", "opt_level"), [*BUILDS, ("npu", 2)])
def test_a_check_that_nothing_reads_stops_the_model(target, opt_level, tmp_path):
    b = GraphBuilder()
    x = b.input("x", (3, 5), "int8")
    b.sources = ("guard",)
    b.check(b.reduce_min(b.less(x, 100)), message='x is "too" large')
    (tmp_path / "m.twir").write_text(tw.relay_like.to_text(b.finish(b.neg(x))))
    model = tw.compile(tmp_path / "m.twir", target, opt_level=opt_level, log=False)
    data = np.arange(15, dtype=np.int8).reshape(3, 5)
    assert message(model, data * 9) == 'x is "too" large in node "guard"; that depends on input \'x\''
    np.testing.assert_array_equal(model(data), -data)


@pytest.mark.parametrize(("target", "opt_level"), BUILDS)
@pytest.mark.parametrize("op", ["Div", "Mod", "Mod<fmod=1>"])
def test_integer_division_by_zero_stops_as_in_onnx_runtime(op, target, opt_level):
    source = parse(f"f (int32[2, 3] a, int32[3] b) => (y) {{ [ratio] y = {op}(a, b) }}")
    model, a = tw.compile(source, target, opt_level=opt_level, log=False), np.int32([[7, -8, 9]] * 2)
    bad, good = ({"a": a, "b": np.int32([2, last, -4])} for last in (0, 3))
    with pytest.raises(Exception, match="by zero"):
        run_reference(source, bad)
    assert message(model.run, bad) == "integer division by zero in node \"ratio\"; that depends on input 'b'"
    np.testing.assert_array_equal(model.run(good), run_reference(source, good))


def test_a_divisor_that_cannot_be_zero_is_not_checked():
    text = """f (int32[n] a, int32[n] b) => (y) <int32 one = {1}, int32 three = {-3}> {
        positive = Max(b, one)
        shape = Shape(a)
        count = Cast<to=6>(shape)
        first = Div(a, positive)
        second = Mod(first, count)
        y = Div(second, three)
    }"""
    assert not any(step.checks for step in first_program(tw.compile(parse(text), log=False)).steps)


def test_a_constant_divisor_of_zero_stops_each_call():
    model = tw.compile(parse("f (int32[2] a) => (y) <int32[2] b = {1, 0}> { [ratio] y = Div(a, b) }"), log=False)
    assert message(model, np.int32([1, 2])) == 'integer division by zero in node "ratio"'


@pytest.mark.parametrize("use", ["Where(mask, picked, zero)", "Slice(picked, first, second)"])
def test_an_index_is_checked_though_its_element_is_left_out(use):
    source = parse(f"""f (float[5] x, int64[3] at, bool[3] mask) => (y)
        <float zero = {{0}}, int64[1] first = {{0}}, int64[1] second = {{1}}> {{
        moved = Add(at, second)
        picked = Gather(x, moved)
        y = {use}
    }}""")
    feeds = {"x": floats(5), "at": np.int64([0, 1, 8]), "mask": np.array([True, True, False])}
    with pytest.raises(Exception, match="out of data bounds"):
        run_reference(source, feeds)
    assert message(tw.compile(source, log=False).run, feeds).startswith("index 9 is out of range")


def test_a_model_is_tuned_though_made_up_inputs_fail_its_checks(tmp_path):
    source = parse("f (int32[64] a, int32[64] b) => (y) { y = Div(a, b) }")
    result = tw.tune(source, trials=4, threads=1, strategy="random", log=tmp_path / "log.db", progress=False)
    assert result.before and not result.failures
    model = tw.compile(source, threads=1, log=tmp_path / "log.db", require_tuned=True)
    assert "division by zero" in message(model, *np.zeros((2, 64), np.int32))
