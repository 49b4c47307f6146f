"""`schedule=`, `schedules=` and `kernels=`, and the names of kernels."""

import numpy as np
import pytest

import tilewright as tw
from tests.autotune.jobs import matmul
from tilewright import te
from tilewright.export import export
from tilewright.relay_like import GraphBuilder
from tilewright.runtime.model import first_program
from tilewright.targets import parse_target
from tilewright.tuning_logs import TuningLog

RNG = np.random.default_rng(0)
X, W, V = (RNG.standard_normal(shape, np.float32) for shape in ((4, 16), (16, 8), (8, 8)))


def layers(rows=4):
    """Three kernels of one name, of which the last two are equal."""
    b = GraphBuilder()
    x = b.input("x", (rows, 16))
    for node, weights in (("first", W), ("second", V), ("third", -V)):
        b.sources = (node,)
        x = b.relu(b.matmul(x, weights))
    return b.finish([x])


def expected(x):
    return np.maximum(np.maximum(np.maximum(x @ W, 0) @ V, 0) @ -V, 0)


def names(model):
    return [step.name for step in first_program(model).steps]


def by_three(s):
    last = s.stages[-1]
    last.split(last.op.axis[1], 3)


def sampling(s):
    last = s.stages[-1]
    last.vectorize(last.split(last.op.axis[1], s.sample_choice([1, 4, 8], name="lanes"))[1])


def loops(folder):
    return [path.read_text() for path in sorted(folder.glob("kernels/*.loops"))]


@pytest.mark.parametrize("threads", [1, 2])
def test_only_equal_kernels_share_a_name(threads):
    assert names(tw.compile(layers(), threads=threads)) == ["matmul_relu_4x8", "matmul_relu_4x8.2", "matmul_relu_4x8.2"]


@pytest.mark.parametrize("name", ["matmul_relu_4x8.2", "third"])
def test_a_schedule_goes_to_the_kernel_that_is_named(name, tmp_path):
    model = tw.compile(layers(), schedules={name: by_three}, dump_ir=tmp_path)
    np.testing.assert_allclose(model(X), expected(X), 1e-4, 1e-5)
    assert ["range(3)" in text for text in loops(tmp_path)] == [False, True]
    assert [kernel for kernel, _ in model.report.misses] == ["matmul_relu_4x8"]


def test_a_kernels_name_stands_for_all_its_buckets():
    seen = []
    model = tw.compile(layers("n"), dims={"n": (1, 8)}, schedules={"matmul_relu_Nx8": lambda s: seen.append(s)})
    assert "matmul_relu_Nx8@one" in names(model) and "matmul_relu_Nx8.2@one" in names(model)
    assert not [kernel for kernel, _ in model.report.misses if ".2" not in kernel]
    for rows in (1, 3):
        np.testing.assert_allclose(model(X[:rows]), expected(X[:rows]), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("schedules", "error", "message"),
    [
        ({"matmul_relu_4x9": by_three}, tw.OptionError, "nearest names are 'matmul_relu_4x8'"),
        ({"second": by_three, "third": by_three}, tw.OptionError, "both the kernel"),
        ({"first": 3}, tw.OptionError, "functions of a schedule"),
        (by_three, tw.OptionError, "not the function by_three"),
        ({"first": lambda s: s.stages[9]}, tw.ScheduleError, r"matmul_relu_4x8 failed with IndexError \(.*line"),
        (["absent.py"], tw.FileError, "absent.py"),
    ],
)
def test_wrong_schedules_options(schedules, error, message):
    with pytest.raises(error, match=message):
        tw.compile(layers(), schedules=schedules)


def test_a_wrong_result_is_refused():
    A, a = te.placeholder((8,), name="A"), te.placeholder((4,))
    B = te.compute((8,), lambda i: A[i] * 2, name="B")

    def triple(builder, ins, outs):
        with builder.for_range(0, 4) as i:
            outs[0][i] = ins[0][i] * 3

    liar = te.decl_tensor_intrin(te.compute((4,), lambda i: a[i] * 2), triple, name="test.liar")
    with pytest.raises(tw.ScheduleError, match=r"for B gives a wrong result .* where the default schedule gives"):
        tw.compile([A, B], schedules={"B": lambda s: s[B].tensorize(s[B].split(B.op.axis[0], 4)[1], liar)})


def test_tuning_searches_a_function_and_compiling_replays_it(tmp_path):
    options = {"schedules": {"first": sampling}, "log": tmp_path / "log.db", "threads": 1}
    result = tw.tune(layers(), kernels=["first"], trials=8, progress=False, dump_ir=tmp_path / "tuned", **options)
    assert (result.trials, result.failures, [name for name, _ in result.decisions]) == (3, {}, ["matmul_relu_4x8"])
    model = tw.compile(layers(), dump_ir=tmp_path / "compiled", **options)
    assert model.report.tuned == 1 and loops(tmp_path / "compiled") == loops(tmp_path / "tuned")
    np.testing.assert_allclose(model(X), expected(X), 1e-4, 1e-5)
    assert tw.compile(layers(), log=options["log"], threads=1).report.tuned == 0
    with TuningLog.open(options["log"], write=False) as log:
        assert [task.name for task in log.tasks()] == ["matmul_relu_4x8"]


def statistics(rows):
    """Two outputs that share a reduction axis."""
    A, k = te.placeholder((rows, 12), name="A"), te.reduce_axis((0, 12), name="k")
    peak = te.compute((rows,), lambda i: te.max(A[i, k], axis=k), name="peak")
    total = te.compute((rows,), lambda i: te.sum(A[i, k], axis=k), name="total")
    return A, peak, total, k


def test_a_hand_schedule_with_symbolic_sizes_saves_and_exports(tmp_path):
    A, peak, total, k = statistics(te.var("n"))
    s = tw.create_schedule([total, peak])
    s[peak].split(k, 5)
    partial = s.rfactor(total, s[total].split(k, 4)[1])
    s[partial].compute_at(s[total], total.op.axis[0])
    tw.compile([A, peak, total], schedule=s, dump_ir=tmp_path).save(tmp_path / "m.twm")
    [text] = loops(tmp_path)
    assert "total.rf" in text and "k.outer * 5" in text
    for rows in (1, 7):
        a = RNG.standard_normal((rows, 12), np.float32)
        np.testing.assert_allclose(tw.load(tmp_path / "m.twm")(a), [a.max(1), a.sum(1)], 1e-5, 1e-6)
    assert export(tmp_path / "m.twm", tmp_path / "library", "c", None, None)


def test_a_hand_schedule_on_cuda():
    A, peak, _, _ = statistics(te.var("n"))
    s = tw.create_schedule(peak)
    for axis, tag in zip(s[peak].split(peak.op.axis[0], 32), ("blockIdx.x", "threadIdx.x")):
        s[peak].bind(axis, te.thread_axis(tag))
    a = RNG.standard_normal((40, 12), np.float32)
    np.testing.assert_array_equal(tw.compile([A, peak], "cuda:emulate=true", schedule=s)(a), a.max(1))


def test_a_hand_schedule_on_the_npu():
    A, B, k = te.placeholder((8, 32), "int8"), te.placeholder((32, 16), "int8"), te.reduce_axis((0, 32))
    C = te.compute((8, 16), lambda i, j: te.sum(A[i, k].astype("int32") * B[k, j].astype("int32"), axis=k))
    parse_target("npu").schedule(s := tw.create_schedule(C))
    a, b = (RNG.integers(-99, 99, x.shape, np.int8) for x in (A, B))
    np.testing.assert_array_equal(tw.compile([A, B, C], "npu", schedule=s)(a, b), a.astype(np.int32) @ b)


def test_a_schedule_of_something_else():
    s = tw.create_schedule(matmul()[2])
    with pytest.raises(tw.ScheduleError, match="other tensors of those names"):
        tw.compile(matmul(), schedule=s)
    with pytest.raises(tw.OptionError, match="schedules="):
        tw.compile(layers(), schedule=s)


def test_a_template_with_symbolic_sizes(tmp_path):
    A, B, C = matmul(te.var("n"), 8, 16)
    D = te.compute(C.shape, lambda i, j: C[i, j] + 1, name="D")

    def template(s):
        s[C].vectorize(s[C].split(C.op.axis[1], s.sample_choice([4, 8]))[1])

    options = {"dims": {"n": (2, 3)}, "log": tmp_path / "log.db", "threads": 1}
    result = tw.tune([A, B, D], template=template, trials=3, progress=False, **options)
    assert (result.trials, result.failures) == (3, {}) and result.after <= result.before
    np.testing.assert_allclose(tw.compile([A, B, D], **options)(X[:3], W), X[:3] @ W + 1, 1e-4, 1e-5)
