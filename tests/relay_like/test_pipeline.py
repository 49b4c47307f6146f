"""Any pass that compiling runs can be run by its name, also on a graph that has been through its text."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.driver.graphs import apply_passes
from tilewright.relay_like import GraphBuilder, from_text, to_text
from tilewright.targets import parse_target

WEIGHTS = np.random.default_rng(0).integers(-100, 100, (64, 32))


def layer(quantized):
    b = GraphBuilder()
    x = b.input("x", (1, 4, 64), "int8" if quantized else "float32")
    if not quantized:
        return b.finish(b.relu(b.matmul(x, np.float32(WEIGHTS))))
    x, weights = (b.dequantize(each, np.float32(0.1), np.int8(0)) for each in (x, np.int8(WEIGHTS)))
    return b.finish(b.quantize(b.relu(b.matmul(x, weights)), np.float32(8), np.int8(0)))


@pytest.mark.parametrize(("name", "weights"), [("cpu", None), ("cpu", "int4:32"), ("npu", None)])
def test_one_pass_at_a_time_gives_what_compiling_does(name, weights):
    target, graph, seen = parse_target(name), layer(name == "npu"), []
    first = [f"quantize_weights={weights}"] if weights else []
    target.plan(graph, 1, lambda _, after: seen.append(to_text(after)), first)
    for each, expected in zip([*first, *target.pipeline(graph, 1)], seen, strict=True):
        graph = from_text(to_text(apply_passes(graph, [each], target)))
        assert to_text(graph) == expected


def test_only_the_npu_has_the_npus_passes():
    with pytest.raises(tw.OptionError, match=r"no pass 'fit_to_array'.*quantize_weights=KIND"):
        apply_passes(layer(True), ["fit_to_array"], parse_target("cpu"))
    with pytest.raises(tw.OptionError, match=r"no pass 'fit'.*fit_to_array"):
        apply_passes(layer(True), ["fit"], parse_target("npu"))


def test_a_wrong_argument_is_refused():
    with pytest.raises(tw.OptionError, match="int8"):
        apply_passes(layer(False), ["quantize_weights=int3"], parse_target("cpu"))
