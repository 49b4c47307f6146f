import hashlib
import json
import platform
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close
from tests.small_models import X, Y, compiler_modules, dense, run_python
from tilewright.runtime import program
from tilewright.runtime.host import host_cpu


@pytest.fixture
def path(tmp_path):
    tw.compile(dense()).save(tmp_path / "m.twm")
    return tmp_path / "m.twm"


def test_a_new_process_runs_it_without_the_compiler(path):
    code = """
        import sys, numpy, tilewright
        numpy.save(sys.argv[2], tilewright.load(sys.argv[1], threads=3)(numpy.load(sys.argv[2])))
        print(*sys.modules)
    """
    np.save(array := path.with_suffix(".npy"), X)
    assert not compiler_modules(run_python(code, path, array))
    assert_close(np.load(array), Y)


def test_a_loaded_model_can_be_saved_over_its_own_file(path):
    original, model = path.read_bytes(), tw.load(path)
    model.save(path)
    assert path.read_bytes() == original
    path.unlink()
    assert_close(model(X), Y)


def test_the_layout_is_as_the_manual_says(path):
    data = path.read_bytes()
    magic, version, crc, manifest, code, weights = struct.unpack_from("<8sIIQQQ", data)
    start = len(data) - weights
    assert (magic, version, crc) == (b"\x89TWM\r\n\x1a\n", 3, zlib.crc32(data[start:]))
    assert start % 65536 == 0 and not any(data[72 + manifest + code : start])
    assert data[40:72] == hashlib.sha256(data[:40] + data[72:start]).digest()
    assert json.loads(data[72 : 72 + manifest])["inputs"] == [{"name": "x", "shape": [2, 3], "dtype": "float32"}]


def test_truncation_and_flipped_bits_are_noticed(path):
    whole = path.read_bytes()
    for position in [*range(80), *range(80, len(whole), 997), len(whole) - 1]:
        flipped = bytearray(whole)
        flipped[position] ^= 1 << position % 8
        for content in (whole[:position], flipped):
            path.write_bytes(content)
            with pytest.raises(tw.FileError, match=r"m\.twm"):
                tw.load(path)


def test_a_newer_format(path):
    whole = path.read_bytes()
    path.write_bytes(whole[:8] + struct.pack("<I", 4) + whole[12:])
    with pytest.raises(tw.FileError, match="newer release"):
        tw.load(path)


def test_paths_that_cannot_be_used(tmp_path):
    for bad in (tmp_path, tmp_path / "absent.twm", None):
        with pytest.raises(tw.FileError):
            tw.load(bad)
    with pytest.raises(tw.FileError, match="cannot write"):
        tw.compile(dense()).save(tmp_path / "absent" / "m.twm")


def test_a_model_for_another_architecture_is_saved_but_never_run(tmp_path):
    model = tw.compile(dense(), "cpu:neoverse-n1" if platform.machine() == "x86_64" else "cpu:x86-64-v3")
    model.save(tmp_path / "m.twm")
    with pytest.raises(tw.TargetError, match="this machine is"):
        model(X)
    with pytest.raises(tw.TargetError, match="this machine is"):
        tw.load(tmp_path / "m.twm")


def test_a_cpu_that_lacks_an_instruction(path, monkeypatch):
    older = replace(host_cpu(), features=frozenset(), missing=host_cpu().features)
    monkeypatch.setattr(program, "host_cpu", lambda: older)
    with pytest.raises(tw.TargetError, match=r"lacks .*(sse|neon)"):
        tw.load(path)
