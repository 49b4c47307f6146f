"""What a server needs of a loaded model. test_threads.py has the simpler cases."""

import ctypes
import gc
import mmap
import os
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.small_models import run_python
from tilewright.relay_like import GraphBuilder
from tilewright.runtime import linking
from tilewright.runtime.vm.bytecode import base

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Whole numbers make every sum exact, in any order.
FIRST, SECOND, X = np.random.default_rng(0).integers(-3, 4, (3, 128, 128)).astype("float32")


def expected(x):
    return np.maximum(x @ FIRST, 0) @ SECOND


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two kernels with parallel loops, and a value between them in the arena."""
    folder, b = tmp_path_factory.mktemp("served"), GraphBuilder()
    graph = b.finish({"y": b.matmul(b.relu(b.matmul(b.input("x", X.shape), FIRST)), SECOND)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_HOME", str(folder))
        tw.compile(graph, threads=2).save(folder / "m.twm")
    np.save(folder / "m.twm.npy", [X, expected(X)])
    return folder / "m.twm"


def threads():
    return set(os.listdir("/proc/self/task"))


def mappings():
    return [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]


def code_bytes():
    """Executable memory that belongs to no file."""
    ranges = [fields[0].split("-") for fields in mappings() if "x" in fields[1] and len(fields) == 5]
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


def eventually(condition):
    return any(condition() or time.sleep(0.01) for _ in range(3000))


def test_loading_and_running_import_only_numpy_llvmlite_and_the_runtime(saved):
    code = """
        import sys
        before = set(sys.modules)
        import numpy, tilewright
        x, y = numpy.load(sys.argv[1] + ".npy")
        assert (tilewright.load(sys.argv[1])(x) == y).all()
        print(*(name for name, module in sys.modules.items() if name not in before and hasattr(module, "__file__")))
    """
    modules = [name.split(".") for name in run_python(code, saved).split()]
    packages = {name for name, *_ in modules if not name.startswith("_")} - sys.stdlib_module_names
    assert packages == {"llvmlite", "numpy", "tilewright"}
    own = {parts[1] for parts in modules if parts[0] == "tilewright" and parts[1:]}
    assert own == {"dtypes", "errors", "files", "runtime", "version"}


def is_mapped(address):
    return ctypes.CDLL(None).msync(ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(1), 0) == 0


def test_kernels_read_the_weights_from_a_shared_mapping_of_the_file(saved):
    model = tw.load(saved)
    np.testing.assert_array_equal(model(X), expected(X))
    [frame] = model._whole._idle
    [(span, permissions)] = [fields[:2] for fields in mappings() if fields[-1] == str(saved)]
    start, end = (int(each, 16) for each in span.split("-"))
    assert permissions == "r--s"
    assert start <= frame.registers[base(tw.runtime.abi.WEIGHTS)] < end


def test_eight_threads_make_a_thousand_calls_each(saved):
    model, cases = tw.load(saved, threads=2), [(X + n, expected(X + n)) for n in range(11)]

    def right_calls(thread):
        turns = (cases[(thread + call) % len(cases)] for call in range(1000))
        return sum(np.array_equal(model(x), y) for x, y in turns)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(right_calls, range(8))) == [1000] * 8


def test_threads_load_and_drop_models_at_once(saved):
    def is_right(n):
        return np.array_equal(tw.load(saved, threads=1 + n % 3)(X + n), expected(X + n))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(40)))


def test_workers_are_not_pinned_and_take_no_cpu_while_idle(saved):
    model, before = tw.load(saved, threads=7), threads()
    model(X)
    workers = threads() - before
    assert [os.sched_getaffinity(int(worker)) for worker in workers] == [os.sched_getaffinity(0)] * 6

    def states():
        lines = [line for each in workers for line in Path(f"/proc/self/task/{each}/status").read_text().splitlines()]
        return [line for line in lines if line.startswith("State:") or "ctxt_switches" in line]

    def stay_asleep():
        # A worker that woke now and then to look for work would count switches of context.
        first = states()
        time.sleep(0.2)
        return first == states() and sum("(sleeping)" in line for line in first) == 6

    assert any(stay_asleep() for _ in range(20))
    np.testing.assert_array_equal(model(X), expected(X))


def test_dropping_a_model_frees_all_that_it_held_without_the_garbage_collector(saved):
    def held():
        return code_bytes(), len(os.listdir("/proc/self/fd")), [each for each in mappings() if str(saved) in each]

    tw.load(saved, threads=1)(X)  # The runtime's own code stays.
    gc.collect()
    gc.disable()
    try:
        before, others = held(), threads()
        model = tw.load(saved, threads=6)
        output, arena = model(X), model._whole._idle[0].registers[base(tw.runtime.abi.ARENA)]
        assert all(now != then for now, then in zip(held(), before))
        assert len(workers := threads() - others) == 5
        assert is_mapped(arena)
        del model
        assert not is_mapped(arena) and held() == before
    finally:
        gc.enable()
    assert eventually(lambda: not threads() & workers)
    np.testing.assert_array_equal(output, expected(X))


def test_a_linker_goes_with_its_last_library(saved):
    kept = tw.load(saved)
    kept(X)
    linkers = weakref.WeakValueDictionary()
    for _ in range(4 * linking.LIBRARIES_PER_LINKER):
        (model := tw.load(saved, threads=1))(X)
        model.cycle = model
        linkers[id(model._whole._code.kernels.library._tracker.linker)] = (
            model._whole._code.kernels.library._tracker.linker
        )
    del model
    gc.collect()
    assert len(linkers) <= 3  # The newest, and those of `kept` and of the runtime's own code.
    np.testing.assert_array_equal(kept(X), expected(X))


FORKING = """
        import os, signal, sys, threading, time, numpy, tilewright
        from tilewright.runtime import forks
        path = sys.argv[1]
        x, y = numpy.load(path + ".npy")

        def in_a_child(check):
            if (child := os.fork()) == 0:
                signal.alarm(20)
                os._exit(0 if check() else 1)
            assert os.waitpid(child, 0)[1] == 0

        def works(model):
            return (model(x) == y).all() and (tilewright.load(path, threads=2)(x) == y).all()
"""


def test_a_fork_while_other_threads_call_and_link(saved):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        model, done = tilewright.load(path, threads=2), threading.Event()

        def repeat(get_model):
            while not done.is_set():
                assert (get_model()(x) == y).all()

        def works_here_and_in_a_grandchild():
            return works(model) and not in_a_child(lambda: works(model))

        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(repeat, each) for each in (lambda: model, lambda: tilewright.load(path, threads=3))]
            try:
                for _ in range(8):
                    in_a_child(works_here_and_in_a_grandchild)
            finally:
                done.set()
        [job.result() for job in jobs]
    """
    run_python(FORKING + code, saved)


def test_a_fork_while_another_thread_holds_a_lock(saved):
    code = """
        from llvmlite.binding import ffi

        def fork_under(lock, seconds):
            holding, forked, finished = threading.Event(), threading.Event(), []

            def hold():
                with lock:
                    holding.set()
                    finished.append(forked.wait(seconds))

            (thread := threading.Thread(target=hold)).start()
            holding.wait()
            in_a_child(lambda: bool(finished) == bool(seconds) and works(model))
            forked.set()
            thread.join()

        model = tilewright.load(path, threads=2)
        fork_under(ffi.lib._lock, 0.1)
        fork_under(model._compiling, 0.1)
        forks.PATIENCE_SECONDS = 0.05
        fork_under(model._compiling, None)  # This thread waits for the fork, so the fork must not wait for it.
        with model._compiling:
            in_a_child(lambda: works(model))
        (other := threading.Thread(target=works, args=[model], daemon=True)).start()
        other.join(20)
        assert not other.is_alive()
    """
    run_python(FORKING + code, saved)


def test_a_fork_while_another_thread_compiles_for_a_new_shape(saved):
    code = """
        from tests.small_models import X, Y, unranked
        forks.PATIENCE_SECONDS = 1000
        model, compiling = tilewright.compile(unranked(), log=False), threading.Event()
        compile_for = model._compile
        model._compile = lambda *arguments: compiling.set() or compile_for(*arguments)
        signal.alarm(20)
        (thread := threading.Thread(target=model, args=[X])).start()
        compiling.wait()
        in_a_child(lambda: (model(X) == Y).all() and (model(X[:1]) == Y[:1]).all())
        thread.join()
    """
    run_python(FORKING + code, saved)
