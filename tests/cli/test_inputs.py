from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.frontends.onnx_models import assert_close
from tests.small_models import X
from tilewright import TilewrightError
from tilewright.cli.inputs import parse_inputs
from tilewright.runtime import Port


def parse(flags, names=("x",), dtype="float32"):
    return parse_inputs(flags, [Port(name, None, dtype) for name in names])


@pytest.mark.parametrize("prefix", ["", "x="])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1x2x3xf32=0.5", np.full((1, 2, 3), 0.5, "float32")),
        ("2xf16", np.zeros(2, "float16")),
        ("2xbf16=-inf,1.5", np.array([-np.inf, 1.5], bfloat16)),
        ("2x2xi8=[1 -2][3 4]", np.int8([[1, -2], [3, 4]])),
        ("i64=9007199254740993", np.array(9007199254740993)),
        ("1xui64=18446744073709551615", np.uint64([2**64 - 1])),
        ("0x3xu8=1", np.ones((0, 3), "uint8")),
        ("2xi1=1,0", np.array([True, False])),
        ("bool=true", np.array(True)),
    ],
)
def test_filled_tensors(prefix, text, expected):
    assert_close(parse([prefix + text])["x"], expected)


def test_awkward_names():
    names = ("a", "a=b", "a:0", "a.b", "f32", "@")
    arrays = parse([f"{name}=i32={n}" for n, name in enumerate(names)], names)
    assert [arrays[name].item() for name in names] == list(range(len(names)))


def test_unnamed_values_go_to_the_inputs_that_are_left():
    arrays = parse(["i32=1", "a=i32=2", "i32=3"], "abc")
    assert {name: array.item() for name, array in arrays.items()} == {"a": 2, "b": 1, "c": 3}


@pytest.mark.parametrize("flag", ["@x.npy", "x=@x.npy", "x=x.npy", "n.npz", "@n.npz", "x=@n.npz", "p.npz", "@a=b.npy"])
def test_files(folder, flag):
    np.savez_compressed("n.npz", x=X)
    np.savez("p.npz", X)
    np.save("a=b.npy", X)
    assert_close(parse([flag])["x"], X)


def test_bfloat16_from_a_file(folder):
    np.save("b.npy", X.astype(bfloat16))
    assert_close(parse(["@b.npy"], dtype="bfloat16")["x"], X.astype(bfloat16))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("x", "--input takes"),
        ("x=2xf8=0", "the dtype f8"),
        ("x=3xf32=1,2", "1 value or all 3"),
        ("x=i8=128", "from -128 to 127"),
        ("x=i32=1.5", "not a whole number"),
        ("x=f32=one", "'one'"),
        ("x=99999999999x99999999999xf32=0", "too big"),
        ("z=f32=0", "no input 'z'"),
        ("x=f32=0 x=f32=1", "twice"),
        ("f32=0 f32=1", "2 inputs are given"),
        ("@absent.npy", "No such file"),
        ("@m.onnx", "not a .npy or .npz"),
        ("@cut.npy", "cannot read cut.npy"),
    ],
)
def test_refusals(folder, flags, cause):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-3])
    with pytest.raises(TilewrightError, match=cause):
        parse(flags.split())
