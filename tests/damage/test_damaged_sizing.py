"""Manifests of format version 2 that make no sense, under checksums that are right."""

import operator
import random
from functools import reduce

import pytest

import tilewright as tw
from tests.damage.harms import harm_manifest, read_manifest, with_manifest
from tests.export.programs import history
from tilewright.export import export


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    (source, options), path = history(), tmp_path_factory.mktemp("original") / "m.twm"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_HOME", str(path.parent))
        tw.compile(source, log=False, **options).save(path)
    return path.read_bytes()


def test_the_sound_file_has_version_3_and_loads(original, tmp_path):
    (path := tmp_path / "m.twm").write_bytes(with_manifest(original, read_manifest(original)))
    assert original[8:12] == b"\3\0\0\0" and tw.load(path).dims == {"past_length": (0, 6)}


@pytest.mark.parametrize(
    ("where", "value"),
    [
        ("sizing formulas", []),
        ("sizing formulas 0", ["number", 1, 0]),
        ("sizing formulas 1", ["+", 0, 1]),
        ("sizing formulas 1", ["**", 0, 0]),
        ("sizing formulas 1", ["dimension", 3, 0]),
        ("sizing formulas 1", ["number", 1 << 70, 0]),
        ("sizing dimensions 0 name", "length"),
        ("sizing dimensions 0 most", 1 << 31),
        ("sizing dimensions 2 least", 7),
        ("sizing dimensions 0 element", [1, 0]),
        ("sizing requirements 0 0", 1000),
        ("sizing requirements 0 2", [3]),
        ("sizing outputs 0", [0]),
        ("sizing memory", [0, 0]),
        ("sizing measured", 1 << 40),
        ("inputs 0 shape 2", "unknown"),
        ("outputs 2 dtype", "int8"),
        ("steps 0 added", []),
        ("steps 0 when", -1),
        ("steps 0 undoes", 1000),
        ("steps 0 arguments 0 0", 10),
        ("state 0 initial", 0),
        ("state 0 in_place", 1),
        ("state 0 axis", 3),
        ("state", [{"initial": None, "in_place": False, "axis": 0}] * 4),
    ],
)
def test_an_entry_that_does_not_fit_the_rest_is_refused(original, tmp_path, where, value):
    manifest, (*keys, last) = read_manifest(original), (int(key) if key.isdigit() else key for key in where.split())
    reduce(operator.getitem, keys, manifest)[last] = value
    (path := tmp_path / "m.twm").write_bytes(with_manifest(original, manifest))
    with pytest.raises(tw.FileError, match="is damaged: its manifest makes no sense"):
        tw.load(path)


@pytest.mark.parametrize("count", [40, pytest.param(2000, marks=pytest.mark.full)])
def test_any_wrong_entry_gets_a_message_or_still_exports(original, tmp_path, count):
    refused = 0
    for seed in range(count):
        (path := tmp_path / "m.twm").write_bytes(harm_manifest(original, random.Random(seed)))
        try:
            export(path, tmp_path / "out")
        except tw.TilewrightError:
            refused += 1
    assert refused > count // 2
