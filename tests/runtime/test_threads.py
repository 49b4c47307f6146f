import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import assert_close
from tests.small_models import run_python, square


@pytest.fixture
def saved(tmp_path):
    tw.compile(square(256), threads=2).save(tmp_path / "m.twm")
    return tmp_path / "m.twm"


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_calls_from_several_threads(saved, threads):
    model = tw.load(saved, threads)

    def check(n):
        assert_close(model(np.full((256, 256), n, "float32")), np.full((256, 256), 256 * n * n, "float32"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(24)))


def test_threads_share_one_compilation_of_an_open_shape():
    model, x = tw.compile(square("n")), np.ones((8, 8), "float32")

    def call(_):
        model(x)
        return model.report

    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(call, range(200)))
    assert all(report is reports[0] for report in reports)


def test_the_gil_is_released(saved):
    model, x = tw.load(saved, threads=1), np.ones((256, 256), "float32")
    model(x)
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The other thread can now run only where this one lets go of the GIL.
    try:
        other.start()
        go.set()
        assert any(model(x) is not None and ran.is_set() for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_forked_child_runs_the_model_and_exits(saved):
    code = """
        import os, signal, sys, numpy, tilewright
        model, x = tilewright.load(sys.argv[1], threads=2), numpy.ones((256, 256), "float32")
        model(x)
        if (child := os.fork()) == 0:
            signal.alarm(60)
        assert (model(x) == 256).all()
        assert child == 0 or os.waitpid(child, 0)[1] == 0
    """
    run_python(code, saved)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_workers_sleep_and_end_with_their_model(saved):
    code = """
        import os, pathlib, sys, time, numpy, tilewright

        def eventually(condition):
            return any(condition() or time.sleep(0.01) for _ in range(3000))

        def threads():
            return set(os.listdir("/proc/self/task"))

        def asleep(thread):
            return "(sleeping)" in pathlib.Path(f"/proc/self/task/{thread}/status").read_text()

        model, before = tilewright.load(sys.argv[1], threads=3), threads()
        model(numpy.ones((256, 256), "float32"))
        workers = threads() - before
        assert len(workers) == 2
        assert eventually(lambda: all(map(asleep, workers)))
        del model
        assert eventually(lambda: not threads() & workers)
    """
    run_python(code, saved)
