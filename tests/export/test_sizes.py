"""Exports of models with dynamic dimensions or state, against NumPy and the Python runtime."""

import ctypes
import platform
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests import emulated
from tests.export.programs import (
    AWKWARD,
    LIBRARIES,
    STRICT,
    WEIGHTS,
    call,
    compiled_and_exported,
    dense,
    history,
    needs,
    onnx_model,
)
from tilewright.export import export
from tilewright.export.interface import STATUSES
from tilewright.relay_like import GraphBuilder
from tilewright.runtime.format import twm
from tilewright.runtime.sizing import MAX_SIZE, MAX_VALUE, OPERATIONS, Formula

pytestmark = needs("gcc")
CLIENT = Path(__file__).with_name("sized_client.c")
CLIENT_SAYS = f"the dimension {AWKWARD} is 5, outside its range of 1 to 4\n"


class Port(ctypes.Structure):
    _fields_ = (
        *((field, ctypes.c_char_p) for field in ("name", "dtype")),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("bytes", ctypes.c_int64),
    )


class Refused(Exception):
    pass


class Client:
    """A context of the shared library `m`, called as a model is."""

    def __init__(self):
        self._library, self._context = ctypes.CDLL(Path("m/libtw_m.so").absolute()), ctypes.c_void_p()
        self._is_sized, self._library.tw_m_output.restype = hasattr(self._library, "tw_m_prepare"), ctypes.POINTER(Port)
        if self._is_sized:
            self._library.tw_m_error.restype = ctypes.c_char_p
            self._library.tw_m_current_output.restype = ctypes.POINTER(Port)
            self._library.tw_m_result.restype = ctypes.c_void_p
        assert self._library.tw_m_create(b"m/tw_m.weights", 2, ctypes.byref(self._context)) == 0

    def __del__(self):
        self._library.tw_m_destroy(self._context)

    def do(self, function, *arguments):
        if status := getattr(self._library, f"tw_m_{function}")(self._context, *arguments):
            raise Refused(f"{list(STATUSES)[status]}: {self._library.tw_m_error(self._context).decode()}")

    def prepare(self, *sizes):
        self.do("set_sizes", (ctypes.c_int64 * len(sizes))(*sizes))
        self.do("prepare", None)

    def __call__(self, *inputs):
        shapes, outputs = [np.array(x.shape, np.int64) for x in inputs], []
        port = self._library.tw_m_output
        if self._is_sized:
            self.do("set_shapes", pointers(shapes))
            self.do("prepare", pointers(inputs))
            port = partial(self._library.tw_m_current_output, self._context)
        while found := port(len(outputs)):
            outputs.append(None if found[0].bytes < 0 else room_for(found[0]))
        self.do("run", pointers(inputs), pointers(outputs))
        for n in [n for n, output in enumerate(outputs) if output is None]:  # The run has decided their shapes.
            outputs[n] = room_for(port(n)[0])
            ctypes.memmove(outputs[n].ctypes.data, self._library.tw_m_result(self._context, n), outputs[n].nbytes)
        return outputs


def room_for(port):
    array = np.empty(port.shape[: port.rank], port.dtype.decode())
    assert array.nbytes == port.bytes
    return array


def pointers(arrays):
    return (ctypes.c_void_p * len(arrays))(*(None if array is None else array.ctypes.data for array in arrays))


def both(source, options=None, target="cpu"):
    """The model in C and in Python."""
    path = compiled_and_exported(source, "m", target, "shared", **options or {})
    return Client(), tw.load(path, threads=2)


def assert_same(client, model, *inputs):
    outputs = client(*inputs)
    for found, wanted in zip(outputs, model.run({p.name: x for p, x in zip(model.inputs, inputs)}), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    return outputs


def assert_refused(client, model, *inputs, match):
    """In the same words, but that only Python's have the value of an index."""
    with pytest.raises(Refused, match=match) as in_c:
        client(*inputs)
    with pytest.raises(tw.TilewrightError) as in_python:
        model(*inputs)
    theirs = re.sub(r"^index \d+ [^;]*", "INDEX", re.sub(r" \(index \d+.*\)$", "", str(in_python.value)))
    assert re.sub(r"^an index is out of range in [^;]*", "INDEX", str(in_c.value).partition(": ")[2]) == theirs


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_failed_check_is_reported_with_its_message():
    b = GraphBuilder()
    x = b.input("x", ("n",))
    b.check(b.reduce_min(b.less(x, 5.0)), message='"x" is 100%s \\ too large')
    client, model = both(b.finish(b.neg(x)))
    assert_refused(client, model, np.float32([1, 7]), match=re.escape('"x" is 100%s \\ too large'))
    assert_same(client, model, np.float32([1, 2]))


def test_one_export_serves_every_size():
    others = ["cpu:x86-64-v2", "cpu:x86-64-v4"] * (platform.machine() == "x86_64")
    (client, model), rng = both(*dense(), ["cpu", *others]), np.random.default_rng(0)
    for batch, length in [(1, 1), (4, 300), (2, 0), *rng.integers(1, (5, 301), (20, 2)), (1, 1)]:
        x, scale = (rng.standard_normal((batch, length, width), np.float32) for width in (24, 1))
        [y] = assert_same(client, model, x, scale)
        np.testing.assert_allclose(y, x @ WEIGHTS * scale, atol=1e-4)
    x = np.zeros((1, 301, 24), np.float32)
    assert_refused(client, model, x, x[..., :1], match="TW_BAD_SIZE: the dimension length is 301, outside")
    assert_refused(client, model, x[:, :2], x[:, :3, :1], match="length is 2 in input 'x', but 3 in 'scale'")


def test_a_cache_without_a_range_keeps_its_rows_as_it_outgrows_its_memory():
    (client, model), rng = both(*history(most=None)), np.random.default_rng(0)
    for batch in 3, 1:
        rows = [rng.standard_normal((batch, length, 2), np.float32) for length in (1, 1, 700, 1, 5000, 2, 40000, 1)]
        for count, new in enumerate(rows, 1):
            assert_refused(client, model, new + 1, np.array([10]), match="TW_INDEX_OUT_OF_RANGE")
            twice, _ = assert_same(client, model, new, np.array([3]))
            np.testing.assert_array_equal(twice, 2 * np.concatenate(rows[:count], axis=1))
        client.do("reset")
        model.reset()


def test_a_failed_call_takes_back_what_it_overwrote():
    torch = pytest.importorskip("torch")

    class Tally(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.arange(8.0))
            self.register_buffer("position", torch.tensor(1))
            self.register_buffer("table", torch.arange(100.0, 110.0), persistent=False)

        def forward(self, x):
            self.cache.index_copy_(0, self.position + torch.arange(x.shape[0]), x)
            self.position.add_(x.shape[0])
            return self.table[self.cache.long()]

    shapes = ({0: torch.export.Dim("n", max=8)},)
    client, model = both(torch.export.export(Tally(), (torch.zeros(2),), dynamic_shapes=shapes))
    assert any(step.undoes is not None for step in twm.read("m.twm").steps)
    for _ in range(2):
        assert client(np.float32([9, 8]))[0].tolist() == [100, 109, 108, 103, 104, 105, 106, 107]
        model(np.float32([9, 8]))
        assert_refused(client, model, np.float32([1, 50, 1]), match="TW_INDEX_OUT_OF_RANGE")
        assert_refused(client, model, np.zeros(6, np.float32), match="'cache' is full.*holds 8")
        [found] = assert_same(client, model, np.float32([0]))
        assert found.tolist() == [100, 109, 108, 100, 104, 105, 106, 107]
        client.do("reset")
        model.reset()


@pytest.mark.parametrize("in_state", [False, True])
def test_a_size_that_is_a_number_in_an_input(in_state):
    text = """(float[length] x, int32[1] end) => (float[kept] y, int32[1] next) {
        y = Slice(x, start, end)
        next = Add(end, one)
    }"""
    source = onnx_model(text, start=np.int32([0]), one=np.int32([1]))
    (client, model), x = both(source, {"state": {"end": "next"}} if in_state else {}), np.arange(4, dtype=np.float32)
    for end in range(6):
        found = assert_same(client, model, x, *[np.int32([end])] * (not in_state))
        np.testing.assert_array_equal(found[0], x[:end])
    if not in_state:
        with pytest.raises(Refused, match=r"end\[0\] must be at least 0, but end\[0\] is -1"):
            client(x, np.int32([-1]))
        with pytest.raises(Refused, match=r"TW_BAD_ARGUMENT: the model reads end\[0\]"):
            client.prepare(4)


def test_a_number_in_an_input_is_not_confused_with_a_dimension():
    text = """(int64[n] x, int64 n, int64[rows] past) => (int64[k] y, int64[more] present) {
        count = Range(zero, n, one)
        y = Add(count, past)
        present = Concat<axis = 0>(past, x)
    }"""
    client, model = both(onnx_model(text, zero=np.int64(0), one=np.int64(1)), {"state": {"past": "present"}})
    assert_same(client, model, np.array([5, 7]), np.array(0))
    assert_refused(client, model, np.array([1]), np.array(7), match="TW_BAD_SIZE.*rows is 2")
    assert assert_same(client, model, np.array([1]), np.array(2))[0].tolist() == [5, 8]


def test_state_of_fixed_shape_needs_only_a_run():
    text = "(float[2] x, float[2] total) => (float[2] y, float[2] next) { next = Add(total, x) y = Neg(next) }"
    client, x, y = both(onnx_model(text), {"state": {"total": "next"}})[0], np.float32([1, 2]), np.empty(2, np.float32)
    for count in 1, 2, 3:
        client.do("run", pointers([x]), pointers([y]))
        np.testing.assert_array_equal(y, -count * x)


def test_sizes_past_the_memory_or_the_integers_are_errors():
    text = """(float[a, 1, 1] x, float[1, b, 1] y, float[1, 1, c] z, float[a, b, c] total)
        => (float[a, b, c] out, float[a, b, c] next) {
        plane = Add(x, y)
        out = Add(plane, z)
        next = Add(total, out)
    }"""
    client, _ = both(onnx_model(text), {"state": {"total": "next"}})
    with pytest.raises(Refused, match=f"TW_BAD_SIZE: .* too large when a is {MAX_SIZE} and b is {MAX_SIZE} and c is 4"):
        client.prepare(MAX_SIZE, MAX_SIZE, 4)
    with pytest.raises(Refused, match="TW_OUT_OF_MEMORY"):
        client.prepare(1 << 20, 1 << 20, 1 << 18)
    assert client(*[np.ones((1, 1, 1), np.float32)] * 3)[0].item() == 3


def evaluated(formulas, sizes):
    values = []
    for op, left, right in formulas:
        if op in ("number", "dimension"):
            values.append(left if op == "number" else sizes[left])
        else:
            a, b = values[left], values[right]
            quotient, remainder = divmod(a, b) if b > 0 else (0, 0)
            values.append(
                {"+": a + b, "*": a * b, "//": quotient, "%": remainder, "min": min(a, b), "max": max(a, b)}[op]
            )
    return values


def test_formulas_mean_what_they_do_in_python():
    """Random ones are added to a program, and an output's shape shows their values. That output is never written."""
    rng, count = np.random.default_rng(0), 40
    tw.compile(onnx_model("(float[a] x, float[b] y) => (float[a] z) { z = Neg(x) }"), log=False).save("m.twm")
    program = twm.read("m.twm")
    formulas = [*program.sizing.formulas, *(Formula("number", n) for n in (1 << 40, -(1 << 20), -7, -1, 3))]
    offset = len(formulas) - 5
    formulas += [Formula("dimension", 0), Formula("dimension", 1)]
    for n in range(count):
        op = list(OPERATIONS)[n % len(OPERATIONS)]
        formulas.append(Formula(op, *rng.integers(offset + 1, offset + 7 + n // 4, 2).tolist()))
    formulas += [Formula("+", offset, n) for n in range(len(formulas) - count, len(formulas))]
    formulas.append(Formula("*", offset, offset + 5))  # Too large once `a` is over 2^22.
    shown = tuple((n,) for n in range(len(formulas) - count - 1, len(formulas) - 1))
    sizing = replace(program.sizing, formulas=tuple(formulas), outputs=(*program.sizing.outputs, *shown))
    twm.write(replace(program, outputs=program.outputs * (1 + count), sizing=sizing), "m.twm")
    export(Path("m.twm"), Path("m"), "shared")
    client = Client()
    for sizes in [(1, 0), (1, 1), *rng.integers(1, 50, (30, 2)).tolist()]:
        values = evaluated(formulas, sizes)
        client.prepare(*sizes)
        found = [client._library.tw_m_current_output(client._context, 1 + n)[0].shape[0] for n in range(count)]
        assert found == [values[n] for [n] in shown]
    for size in (MAX_VALUE >> 40) + 1, 1 << 24:  # The second would wrap around to 0.
        with pytest.raises(Refused, match="too large when a is"):
            client.prepare(size, 1)


def test_a_c_program_and_every_misuse_under_the_sanitizers():
    for name, (source, options) in {"dense": dense(), "history": history()}.items():
        compiled_and_exported(source, name, **options)
    objects = "dense/tw_dense.o", "history/tw_history.o"
    call("gcc", "-std=c99", "-fsanitize=address,undefined", *STRICT, "-I.", CLIENT, *objects, *LIBRARIES)
    assert call("./a.out") == CLIENT_SAYS


@emulated.needs_emulator
@pytest.mark.full
def test_that_program_on_emulated_aarch64():
    for name, (source, options) in {"dense": dense(), "history": history()}.items():
        compiled_and_exported(source, name, emulated.TARGET, **options)
    call(emulated.COMPILER, "-static", "-I.", CLIENT, "dense/tw_dense.o", "history/tw_history.o", *LIBRARIES)
    assert call(emulated.EMULATOR, "-cpu", "neoverse-n1", "./a.out") == CLIENT_SAYS


@needs("g++")
def test_the_examples_take_sizes():
    source, options = dense()
    compiled_and_exported(source, "m", **options)
    x = np.random.default_rng(0).standard_normal((2, 7, 24), np.float32)
    x.tofile("x")
    x[..., :1].tofile("scale")
    for compiler in ["gcc", "-std=c99", "m/example.c"], ["g++", "-std=c++11", "m/example.cpp"]:
        call(*compiler, *STRICT, "m/tw_m.o", *LIBRARIES)
        call("./a.out", "m/tw_m.weights")
        call("./a.out", "m/tw_m.weights", 2, 7, "x", "scale", compiler[0])
        np.testing.assert_allclose(np.fromfile(compiler[0], "f4"), (x @ WEIGHTS * x[..., :1]).ravel(), atol=1e-4)
        assert "the dimension length is 301" in call("./a.out", "m/tw_m.weights", 1, 301, status=1)
        assert "is not a size" in call("./a.out", "m/tw_m.weights", "2x", status=1)
