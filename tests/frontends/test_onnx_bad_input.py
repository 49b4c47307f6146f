"""Input that could take all time or memory, or run code, is refused."""

import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx_models import parse

HUGE = 2**40
CONSTANTS = f"<int64[1] huge = {{{HUGE}}}, int64 zero = {{0}}, int64 one = {{1}}, int64 end = {{{HUGE}}}>"
# Prints each file's error, and then the peak of its own memory in KiB, which Linux counts from the start of a program.
SCRIPT = """
import json, re, sys, tilewright as tw
for path in sys.argv[1:]:
    try:
        tw.compile(path, log=False)
    except (tw.ModelError, tw.UnsupportedError) as error:
        print(json.dumps(str(error)))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def model(body, size=1):
    return parse(f"g (float[{size}] x) => (y) {CONSTANTS} {{ {body} }}").SerializeToString()


def nested(depth):
    """Protobuf's own functions refuse to copy such a message, so this writes the bytes."""

    def field(number, content):
        length, prefix = len(content), bytearray([number << 3 | 2])
        while length >= 128:
            prefix.append(length & 127 | 128)
            length >>= 7
        return bytes([*prefix, length]) + content

    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))  # A node, its attribute, and that one's graph.
    return b"\x08\x0a" + field(7, graph)


def sparse():
    proto = parse("g (float[1] x) => (float[?] y) { y = Add(x, w) }")
    values, indices = (onnx.numpy_helper.from_array(x, "w") for x in (np.float32([1]), np.int64([0])))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2**36]))
    return proto.SerializeToString()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_absurd_models_are_refused_in_little_memory(tmp_path):
    cases = [
        (model("a = Add(x, y) \n y = Neg(a)"), "has a cycle"),
        (model("y = Neg(x)", HUGE), "impossible"),
        (model("y = ConstantOfShape(huge)"), f"{HUGE} elements"),
        (model("a = ConstantOfShape(huge) \n y = ReduceSum(a)"), f"{HUGE} elements"),
        (model("y = Expand(x, huge)"), f"{HUGE} elements"),
        (model("y = Tile(x, huge)"), f"{HUGE} elements"),
        (model("y = Range(zero, end, one)"), f"{HUGE} positions"),
        (model("y = HannWindow(end)"), f"{HUGE} positions"),
        (model("s = SplitToSequence(x) \n y = SequenceAt(s, zero)", 2**30), "parts"),
        (sparse(), "would fill"),
        (nested(5000), "nested too deeply"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    ]
    paths = [tmp_path / f"{n}.onnx" for n in range(len(cases))]
    for path, (content, _) in zip(paths, cases):
        path.write_bytes(content)
    done = subprocess.run([sys.executable, "-c", SCRIPT, *paths], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    *errors, peak = map(json.loads, done.stdout.splitlines())
    for error, (_, cause) in zip(errors, cases, strict=True):
        assert cause in error
    assert peak < 1 << 20


def test_an_absurd_shape_that_is_given_later():
    with pytest.raises(tw.ModelError, match=f"the input 'x' .* {HUGE} elements"):
        tw.compile(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), shapes={"x": (HUGE,)})


def test_deep_nesting_in_memory():
    proto = parse("g (bool x) => (bool y) { y = If(x) }")
    node = proto.graph.node[0]
    for _ in range(2000):
        node = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g.node.add(op_type="If")
    with pytest.raises(tw.ModelError, match="nested more than"):
        tw.compile(proto)


class Telltale:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["model.onnx", "model.pt"])
@pytest.mark.parametrize("size", [1, 100_000])
@pytest.mark.parametrize("protocol", [*range(pickle.HIGHEST_PROTOCOL + 1), "zip"])
def test_a_pickle_is_never_loaded(tmp_path, protocol, size, name):
    checkpoint, path = {"hook": Telltale(tmp_path / "loaded"), "weight": np.ones(size)}, tmp_path / name
    if protocol == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model/data.pkl", pickle.dumps(checkpoint, 2))
    else:
        path.write_bytes(pickle.dumps(checkpoint, protocol))
    with pytest.raises(tw.ModelError, match=r"(?s)pickle.*torch\.export"):
        tw.compile(path)
    assert not (tmp_path / "loaded").exists()
