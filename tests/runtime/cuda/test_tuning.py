"""The tuner's path to a GPU. On the stand-in its timings are the emulator's, in a log that is thrown away."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.cuda.programs import two_layers
from tests.runtime.cuda.stand_in import FAULT_FILE
from tilewright import te
from tilewright.autotune.bench import TOLERANCES, difference


def trials_in(log):
    with closing(sqlite3.connect(log)) as database:
        return database.execute("select status, error from trials order by rowid").fetchall()


def test_a_worker_is_replaced_after_a_fault(stand_in, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("from tests.runtime.cuda.stand_in import install\ninstall()\n")
    monkeypatch.syspath_prepend(tmp_path)  # Workers get this path, and so a stand-in of their own.
    (fault := tmp_path / "fault").touch()
    monkeypatch.setenv(FAULT_FILE, str(fault))
    graph, x, expected = two_layers()
    # At O1 the graph is not searched, so it is a trial that meets the fault.
    result = tw.tune(graph, "cuda", opt_level=1, trials=8, log=tmp_path / "log.db", progress=False, transfer=False)

    trials = trials_in(tmp_path / "log.db")
    [crash] = [position for position, (status, _) in enumerate(trials) if status == "crash"]
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in trials[crash][1]
    assert {status for status, _ in trials[crash + 1 :]} & {"ok", "cut"} and "wrong" not in result.failures
    assert result.before and result.after, "the finalists were not raced"
    assert "cuGraphLaunch" not in stand_in.calls, "the tuner's own process ran a kernel"
    np.testing.assert_array_equal(result.model(x), expected, strict=True)


def test_a_check_allows_for_the_rounding_of_tensor_cores_and_no_more():
    tensors, wanted = [te.placeholder((2,), name="y")], np.float32([1, -8])
    assert difference(tensors, [wanted * 1.001], [wanted])
    assert not difference(tensors, [wanted * 1.001], [wanted], TOLERANCES["float16"])
    assert difference(tensors, [wanted * 1.01], [wanted], TOLERANCES["float16"])


@pytest.mark.gpu
def test_tuning_on_a_gpu(gpu, tmp_path):
    graph, x, expected = two_layers()
    result = tw.tune(graph, "cuda", trials=16, seconds=30, log=tmp_path / "log.db", progress=False)
    assert result.trials and not {"wrong", "crash"} & result.failures.keys(), trials_in(tmp_path / "log.db")
    assert result.after <= result.before
    np.testing.assert_array_equal(result.model(x), expected, strict=True)
