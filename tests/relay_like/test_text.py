"""The text form: exact round trips, files as people edit them, and refusals."""

import random
import re
from pathlib import Path

import numpy as np
import pytest

from tests.graphs import run_graph
from tilewright import dtypes, te
from tilewright.errors import FileError, ModelError, TilewrightError, UnsupportedError
from tilewright.relay_like import GraphBuilder, from_text, load_text, save_text, to_text
from tilewright.relay_like.registry import OPERATORS, operator
from tilewright.relay_like.text import is_text_ir
from tilewright.relay_like.types import Blocked
from tilewright.te.index import OPERATIONS, Var, as_index

# Written by version 1. Every later release must read it: add files beside it, and never change this one.
VERSION_1 = Path(__file__).with_name("version_1.twir")
TEXT = VERSION_1.read_text(encoding="utf-8")


def round_trip(graph):
    text = to_text(graph)
    parsed = from_text(text)
    assert to_text(parsed) == text
    return parsed


def parse(*lines):
    return from_text("\n".join(["tilewright-graph 1", "size n", "input %x: float32[2, 4]", *lines, "end"]), origin="m")


def test_version_1_still_opens():
    graph = load_text(VERSION_1)
    assert to_text(graph) == TEXT
    assert [value.name for value in graph.inputs] == ["image", "a:b"]
    fused = graph.nodes[0]
    assert (fused.sources, fused.outputs[0].type.layout) == (("stem/conv", "stem/relu"), Blocked(1, 2))
    np.testing.assert_array_equal(fused.body.constants[0].data, np.arange(36, dtype=np.float32).reshape(4, 1, 3, 3))
    assert graph.nodes[1].attrs == {"pads": ((0, 0), (0, 0), (1, 1), (1, 1)), "mode": "constant", "value": -np.inf}


@pytest.mark.parametrize("dtype", dtypes.BITS)
@pytest.mark.parametrize("count", [0, 1, 32, 33, 1000])
def test_constants_keep_their_bits(dtype, count):
    rng = np.random.default_rng(count)
    b = GraphBuilder()
    raws = [rng.integers(2 if dtype == "bool" else 256, size=count * dtypes.itemsize(dtype)) for _ in range(8)]
    arrays = [raw.astype(np.uint8).view(dtypes.to_numpy(dtype))[::-1] for raw in raws]
    for value, array in zip(round_trip(b.finish([b.constant(array) for array in arrays])).outputs, arrays):
        assert (value.data.dtype, value.data.shape, value.data.tobytes()) == (array.dtype, array.shape, array.tobytes())
        assert not value.data.flags.writeable


@pytest.mark.parametrize(
    ("array", "spelling"),
    [
        (np.float32([1.23456789, 0.1, -0.0, 1e-45, 3.4028235e38]), "[1.2345679, 0.1, -0.0, 1e-45, 3.4028235e+38]"),
        (np.float16([np.inf, -np.inf, 65504]), "[inf, -inf, 65500.0]"),
        (np.uint32([0x7FC00000, 0xFFC00000, 0x7F800001]).view(np.float32), "[nan, nan(0xffc00000), nan(0x7f800001)]"),
        (np.uint32([0x15AE43FD]).view(np.float32), "[7.0385307e-26]"),  # Its shortest decimal rounds twice, wrongly.
        (np.int64([9007199254740993, -(2**63)]), "[9007199254740993, -9223372036854775808]"),
        (np.array(True), "true"),
    ],
)
def test_awkward_numbers(array, spelling):
    b = GraphBuilder()
    graph = b.finish(b.constant(array))
    assert f"= {spelling}\n" in to_text(graph)
    assert round_trip(graph).outputs[0].data.tobytes() == array.tobytes()


def test_any_name_is_kept():
    names = ["a.b", "a:b", "", "0", "end", "x~1", 'say "hi"', "two\nlines\r", "\\u{41}", "# no", "入力", "e\u0301", "é"]
    names += ["\u2028\x00\ufeff", "\ud83d\ude00", "😀", "%x", "$x", " ", "min", "nan"]
    b = GraphBuilder()
    b.sources = tuple(names)
    graph = round_trip(b.finish({name: b.relu(b.input(name, (name,))) for name in names}))
    assert [value.name for value in graph.inputs] == [str(value.shape[0]) for value in graph.inputs] == names
    assert graph.output_names == graph.nodes[0].sources == tuple(names)
    assert to_text(graph).encode()


def test_values_and_symbols_of_one_name_stay_distinct():
    b = GraphBuilder()
    x = b.input("x", (te.var("n"), te.var("n")))
    graph = round_trip(b.finish(b.add(b.add(x, b.constant(1, "float32", "x")), b.constant(2, "float32", "x"))))
    assert len(set(graph.inputs[0].shape)) == 2
    assert [(value.name, value.data) for value in graph.constants] == [("x", 1), ("x", 2)]


def test_random_sizes_print_and_parse_back():
    rng = random.Random(0)
    symbols = [as_index(Var(name)) for name in "abc"]

    def size(depth):
        if depth == 0:
            return rng.choice([*symbols, as_index(rng.randint(1, 9))])
        op, left, right = rng.choice(["+", "-", "*", *OPERATIONS]), size(depth - 1), size(rng.randrange(depth))
        if op in ("//", "%") and (right.lo < 0 or right.hi <= 0):
            right = as_index(rng.randint(2, 6))
        return (
            OPERATIONS[op](left, right)
            if op in OPERATIONS
            else {"+": left + right, "-": left - right}.get(op, left * right)
        )

    for dim in (size(rng.randint(1, 3)) for _ in range(400)):
        if dim.hi >= 0:
            b = GraphBuilder()
            round_trip(b.finish(b.input("x", (dim,))))


def test_a_declared_size_may_be_spelled_differently():
    lines = ["input %z: int8[n]", "%y: int8[n // 2 + (n + 1) // 2] = relu(%z)", 'output "y" = %y']
    assert str(parse(*lines).outputs[0].type) == "int8[n]"
    with pytest.raises(ModelError, match="is declared as"):
        parse(*[line.replace("n + 1", "n + 2") for line in lines])


def test_several_results(monkeypatch):
    monkeypatch.setitem(OPERATORS, "halves", None)  # So that the entry is removed afterwards.

    @operator
    def halves(x):
        return te.compute((1, 4), lambda i, j: (x[i, j], x[i + 1, j]))

    graph = round_trip(parse("%a, %b: float32[1, 4] = halves(%x)", 'output "b" = %b', 'output "x" = %x'))
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    np.testing.assert_array_equal(run_graph(graph, {"x": x})[0], x[1:])


def test_types_and_default_attributes_may_be_left_out():
    graph = parse("%y=softmax( %x, )", "input %z: int8[n%2, -n//2+n]", 'output "y" = %y')
    assert "%y: float32[2, 4] = softmax(%x, axis=-1)" in str(graph)
    assert str(graph.inputs[1].shape[0]) == "n % 2"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace(" ", "\t").encode(),
        TEXT.rstrip().encode(),
        ("# A note.\n\n" + TEXT.replace("\n", '  # "}\n\n  # end\n')).encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "tabs", "no last newline", "comments"],
)
def test_files_as_editors_save_them(saved, tmp_path):
    (tmp_path / "m.twir").write_bytes(saved)
    assert is_text_ir(saved[:101])
    assert to_text(load_text(tmp_path / "m.twir")) == TEXT


def test_files(tmp_path):
    save_text(from_text(TEXT), tmp_path / "m.twir")
    assert (tmp_path / "m.twir").read_bytes() == TEXT.encode()
    assert not any(map(is_text_ir, [b"", b"\x08\x07\x12\xff", b"# tilewright-graph 1"]))
    with pytest.raises(FileError, match=r"cannot read .*absent"):
        load_text(tmp_path / "absent.twir")
    (tmp_path / "m.twir").write_bytes(TEXT.replace("a:b", "é").encode("latin-1"))
    with pytest.raises(FileError, match=r"m\.twir:6: this is not UTF-8"):
        load_text(tmp_path / "m.twir")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y: float32[4, 2] = relu(%x)", "%y is declared as float32[4, 2], but relu gives float32[2, 4]"),
        ("%y = relu(%z)", "%z is not defined above"),
        ("%x = relu(%x)", "%x is defined twice"),
        ("%y, %z = relu(%x)", "relu has 1 result, not 2"),
        ("%y = relu(%x, axis=1)", "unexpected keyword argument 'axis'"),
        ("%y = softmax(%x, axis=1, axis=0)", "the attribute axis is given twice"),
        ("%y = softmax(%x, axis=2)", "there is no axis 2"),
        ("%y = cast(%x, dtype=int8)", "put a string in quotes"),
        ("%y = transpose(%x, perm=(1, 0))", "a list is in []"),
        ("%y = relu(%x) relu(%x)", "expected the end of the line, found `relu`"),
        ('%y = relu(%x) from "a', "a string that is not closed"),
        ('%y = relu(%x) from "\\q"', "\\q is not an escape"),
        ("%y: float32[2, 4]{1:3} = relu(%x)", "blocks of 3 do not divide"),
        ("input %y: float32[4]{0:2}", "cannot have a layout"),
        ("input %x~1: float32[4]", 'two inputs are called "x"'),
        ("input %0: float32[4]", "an input needs a name"),
        ("input %y: float32[m]", "there is no size m"),
        ("input %y: float32[-1]", "is not between 0 and"),
        ("input %y: float32[n // 0]", "not known to be positive"),
        ("const %c: float32[3] = [1, 2]", "has 3 elements, but 2 are given"),
        ("const %c: float32[n] = [1]", "cannot have a symbolic size"),
        ("const %c: int8[] = 128", "128 is not a value of int8"),
        ("const %c: int8[] = 1.5", "expected an element of int8"),
        ("const %c: float16[] = 1e5", "too large for float16"),
        ("const %c: float32[] = nan(0x1)", "not the bits of a NaN"),
        ("const %c: float32[64] = data 0", "there is no block called data 0"),
        ("}", "closes nothing"),
        ("%y = reshape(%x, shape=" + "[" * 100_000, "nest deeper than 32"),
        ("input %y: float32[" + "(" * 100_000, "nest deeper than 32"),
        ("input %y: float32[n" + "".join(f" % {1000 - k}" for k in range(99)) + "]", "nest deeper than 32"),
        ("input %y: float32[" + " * ".join(["(n + n // 2 + n // 3)"] * 50) + "]", "more than 256 factors"),
        ("input %y: float32[" + ", ".join(["n + n // 2 + n // 3"] * 16) + "]", "more than 256 factors"),
        ("input %y: float32[" + "9" * 100_000 + "]", "more digits"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_line_is_refused_with_its_place(line, message):
    with pytest.raises(ModelError, match=f"^m:4: .*{re.escape(message)}"):
        parse(line, 'output "y" = %x')


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("graph 1", "graph 3 with more", FileError, ":1: .*version 3.*newer release"),
        ("tilewright-", "", ModelError, ":1: this is not a graph"),
        ("relu(", "rleu(", UnsupportedError, "did you mean relu"),
        ("AAAAAAAAgD8", "AAAAAAAAgD9", ModelError, "data 0 is damaged"),
        ("relu(%0)", "relu(%image)", ModelError, "sees only its own values"),
        (
            "input %x: float32[batch",
            "input %more: int8[]\ninput %x: float32[batch",
            ModelError,
            "but the node passes float32",
        ),
        ("fused(%image)", "fused(%image, %image)", ModelError, "its body takes 1 of its 2 inputs"),
        ("2, 2] = relu", "2, 2]{1:2} = relu", ModelError, "inside a fused node"),
        ('"y" = %3', '"y" = %features', ModelError, "cannot be an output"),
        ('"rest"', '"y"', ModelError, "two outputs"),
        ("end\n", "end\nend\n", ModelError, "only comments may follow"),
    ],
)
def test_a_bad_file_is_refused(old, new, error, message):
    assert old in TEXT
    with pytest.raises(error, match=message):
        from_text(TEXT.replace(old, new))


def test_bodies_nest_only_so_deep():
    with pytest.raises(ModelError, match="fused nodes and regions nest deeper than 32"):
        parse(*["%y = fused() {"] * 5000)
    with pytest.raises(ModelError, match="the body that opens in line 4 has no closing"):
        parse("%y = fused() {")


def test_elided_constants_are_refused():
    with pytest.raises(ModelError, match="elements of %w were left out"):
        from_text(str(from_text(TEXT)))


def test_every_truncation_is_detected():
    for length in range(len(TEXT.rstrip())):
        with pytest.raises(ModelError, match=r"^<text>:\d+: "):
            from_text(TEXT[:length])


def test_random_damage_gives_a_graph_or_a_message():
    rng = random.Random(0)
    words = re.findall(r"\w+|\s+|.", TEXT)
    strays = [*words, "0", "-1", "1e999", "9" * 19, "none", "true", "nan", "[]", '""', "\\", "\0", "٣", "²", "~", "$"]
    for _ in range(600):
        damaged = list(words)
        for _ in range(rng.choice((1, 1, 2, 5))):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.choice((0, 1, 1, 1, 4))] = rng.choices(strays, k=rng.choice((0, 1, 1, 2)))
        try:
            graph = from_text("".join(damaged))
        except TilewrightError as error:
            assert re.match(r"<text>:\d+: ", str(error))
        else:
            round_trip(graph)
