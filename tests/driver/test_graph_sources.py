"""A graph that carries ranges, guards and state compiles, also by way of its text, to what its source does."""

import copy

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.driver.test_dynamic_shapes import assert_close, floats, onnx_model, saved
from tests.driver.test_state import DECODER, PAIRS, PICK, Masked, Sliced, decode
from tilewright.driver.graphs import apply_passes, import_graph
from tilewright.relay_like import from_text, to_text
from tilewright.runtime.model import first_program
from tilewright.targets import parse_target

CPU, CUDA = parse_target("cpu"), "cuda:sm_80,emulate=true"
EVEN = onnx_model(
    "m (float[n] x) => (float[?, 2] y) { pairs = Reshape(x, shape) y = Relu(pairs) }", shape=np.int64([-1, 2])
)
SAME = onnx_model("m (float[n, 3] x, float[m, 3] z) => (float[?, 6] y) { y = Concat<axis = 1>(x, z) }")
WINDOW = """tilewright-graph 2
size start element [1, 0]
guard (start <= 6) "the window must end inside x"
input %x: float32[8]
input %at: int64[1]
%y = slice(%x, starts=[start], sizes=[2])
output "y" = %y
end"""


def through_text(graph):
    again = from_text(text := to_text(graph))
    assert to_text(again) == text and text.startswith("tilewright-graph 2\n")
    return again


def keys(model):
    return [step.kernel for step in first_program(model).steps]


@pytest.mark.parametrize(
    ("source", "options"), [(DECODER, {"state": PAIRS, "dims": {"past": (0, 20)}}), (EVEN, {}), (SAME, {})]
)
def test_the_text_compiles_to_the_tasks_and_guards_of_its_source(source, options):
    direct, by_text = tw.compile(source, **options), tw.compile(through_text(import_graph(source, **options)))
    assert keys(by_text) == keys(direct) and by_text.inputs == direct.inputs
    first, second = (first_program(model).sizing for model in (direct, by_text))
    assert (first.dimensions, first.samples) == (second.dimensions, second.samples)
    assert {each.text for each in first.guards} == {each.text for each in second.guards}


def test_a_cache_grows_in_place_after_the_pipeline_has_run_twice(tmp_path):
    graph = import_graph(DECODER, state=PAIRS, dims={"past": (0, 20)})
    for _ in range(2):
        graph = through_text(apply_passes(graph, CPU.pipeline(graph, 2), CPU))
    model = saved(tw.compile(graph), tmp_path)
    assert [slot.in_place for slot in first_program(model).state] == [True, True]
    list(decode(model, [5, 1, 12], 2))
    with pytest.raises(tw.InputError, match="is full"):
        model(floats(2, 2, 3, 8), PICK)


@pytest.mark.parametrize(("kind", "passes"), [(Masked, []), (Masked, ["trim_attention"] * 2), (Sliced, [])])
@torch.no_grad()
def test_buffers_keep_their_initial_values_and_their_sizes(kind, passes, tmp_path):
    module, pick = kind(), torch.tensor([3])
    program = torch.export.export(copy.deepcopy(module), (torch.zeros(3, 8), pick))
    graph = through_text(apply_passes(import_graph(program), passes, CPU))
    assert sum(node.op == "measure" for node in graph.nodes) == bool(passes)
    model = saved(tw.compile(graph), tmp_path)
    assert first_program(model).sizing.variables == (kind is Masked)
    for x in torch.randn(3, 3, 8):
        assert_close([model(x.numpy(), pick.numpy())], [module(x, pick).numpy()])
    assert_close([model.state["values"]], [module.values.numpy()])


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_guards_hold_for_fixed_shapes_and_on_every_target(target):
    graph, x = through_text(import_graph(EVEN)), floats(6)
    assert_close([tw.compile(graph, target)(x)], [np.maximum(x, 0).reshape(3, 2)])
    with pytest.raises(tw.InputError, match="n is a multiple of 2"):
        tw.compile(graph, target)(floats(5))
    with pytest.raises(tw.InputError, match="n is a multiple of 2"):
        tw.compile(graph, target, shapes={"x": (5,)})


def test_an_element_of_an_input_is_a_size():
    model, x = tw.compile(through_text(from_text(WINDOW))), floats(8)
    assert_close([model(x, np.int64([at])) for at in (0, 6)], [x[:2], x[6:]])
    for at, message in ((7, "must end inside x"), (-1, "at least 0")):
        with pytest.raises(tw.InputError, match=message):
            model(x, np.int64([at]))


def test_options_add_to_what_a_graph_says():
    graph = through_text(import_graph(DECODER, dims={"past": (0, 20)}))
    list(decode(tw.compile(graph, state=PAIRS, dims={"b": 1}, opt_level=0), [2, 1], 1))
    with pytest.raises(tw.OptionError, match="within 0 to 20"):
        tw.compile(graph, dims={"past": (0, 21)})


def test_a_graph_that_asks_nothing_of_its_sizes_stays_in_version_1():
    graph = import_graph(onnx_model("m (float[n, 3] x) => (float[n, 3] y) { y = Relu(x) }"))
    assert to_text(graph).startswith("tilewright-graph 1\n\nsize n\ninput")
