import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.damage.harms import harm_manifest
from tests.slices import seeds
from tilewright.relay_like import GraphBuilder

BATCH = 100
TARGETS = {
    "cpu": "cpu",
    "variants": ["cpu", "cpu:neoverse-n1", "cpu:x86-64-v3"],
    "npu": "npu",
    "cuda": "cuda:sm_80",
    "emulator": "cuda:emulate=true",
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, b = tmp_path_factory.mktemp("originals"), GraphBuilder()
    weights = np.random.default_rng(0).integers(-128, 128, (32, 16), np.int8)
    product = b.byte_matmul(b.input("x", (4, 32), "int8"), weights)
    graph = b.finish(b.gather(product, b.input("rows", (2,), "int64")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_HOME", str(tmp_path_factory.mktemp("home")))
        for name, target in TARGETS.items():
            tw.compile(graph, target, log=False).save(folder / f"{name}.twm")
    return folder


@pytest.mark.parametrize("batch", seeds(1, 20))
def test_a_damaged_file_is_refused_by_name_or_is_still_valid(originals, tmp_path, batch):
    command = [sys.executable, "-m", "tests.damage.trials", originals, str(batch * BATCH), str(BATCH)]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert done.returncode == 0, f"at seed {lines[-1:]}\n{done.stderr}"
    outcome = re.compile(r"\d+ \.(twm|twir) (valid|refused .damaged\.\1(:\d+:| is| has) .+)")
    assert len(lines) == BATCH and [line for line in lines if not outcome.fullmatch(line)] == []
    assert sum("refused" in line for line in lines) > BATCH // 2


@pytest.mark.parametrize("name", TARGETS)
def test_a_manifest_that_makes_no_sense_gets_a_message(originals, tmp_path, name):
    """Checksums cannot tell such a file from a sound one, so one that loads is not run."""
    original, path, refused = (originals / f"{name}.twm").read_bytes(), tmp_path / "m.twm", 0
    for seed in range(100):
        path.write_bytes(harm_manifest(original, random.Random(seed)))
        try:
            model = tw.load(path)
        except tw.TilewrightError:
            refused += 1
        else:
            assert all(type(port.name) is str and min(port.shape, default=0) >= 0 for port in model.inputs), seed
            model.save(os.devnull)
    assert refused > 50
