"""Schedules in the manner of TVM's classic tutorials, and those on which other compilers went wrong."""

import numpy as np
import pytest

import tilewright as tw
from tests.fences import fenced_copy
from tests.kernels import assert_equal, run, whole_numbers
from tests.schedule.examples import matmul
from tilewright import te


@pytest.mark.parametrize("steps", range(5))
def test_optimising_a_gemm(steps):
    M, N, K, bn = 64, 96, 40, 32
    k = te.reduce_axis((0, K), "k")
    A, B = te.placeholder((M, K), name="A"), te.placeholder((K, N), name="B")
    packed = te.compute((N / bn, K, bn), lambda big, k, little: B[k, big * bn + little], name="packed")
    C = te.compute((M, N), lambda m, n: te.sum(A[m, k] * packed[n // bn, k, n % bn], axis=k), name="C")
    s = tw.create_schedule(C.op)
    stage = s[s.cache_write(C, "global")] if steps >= 3 else s[C]
    mo, no, mi, ni = s[C].tile(C.op.axis[0], C.op.axis[1], bn, bn)
    if steps >= 3:
        stage.compute_at(s[C], no)
        mi, ni = stage.op.axis
    ko, ki = stage.split(stage.op.reduce_axis[0], factor=4)
    stage.reorder(*((ko, mi, ki, ni) if steps >= 2 else (ko, ki, mi, ni)))
    if steps >= 1:
        stage.vectorize(ni)
    if steps >= 4:
        stage.unroll(ki)
        s[C].parallel(mo)
        s[packed].vectorize(s[packed].op.axis[2])
        s[packed].parallel(s[packed].op.axis[0])
    assert "def main(A" in str(tw.lower(s, [A, B, C], simple_mode=True))
    a, b = whole_numbers(M, K), whole_numbers(K, N)
    assert_equal(run({A: a, B: b}, [C], s)[0], a @ b)


def tile_and_fuse(s, B, C):
    s[C].fuse(*s[C].tile(C.op.axis[0], C.op.axis[1], x_factor=10, y_factor=5)[2:])


def tile_and_reorder(s, B, C):
    xo, yo, xi, yi = s[C].tile(C.op.axis[0], C.op.axis[1], x_factor=10, y_factor=5)
    s[C].reorder(xi, yo, xo, yi)


@pytest.mark.parametrize(
    "primitives",
    [
        lambda s, B, C: s[C].split(C.op.axis[0], factor=32),
        lambda s, B, C: s[C].split(C.op.axis[0], nparts=32),
        tile_and_fuse,
        tile_and_reorder,
        lambda s, B, C: s[B].compute_at(s[C], C.op.axis[0]),
        lambda s, B, C: s[B].compute_inline(),
        lambda s, B, C: (s[B].compute_at(s[C], C.op.axis[0]), s[B].compute_root()),
    ],
)
def test_one_kernel_serves_every_size(primitives):
    A = te.placeholder((te.var("m"), te.var("n")), name="A")
    B = te.compute(A.shape, lambda *i: A(*i) + 1, name="B")
    C = te.compute(A.shape, lambda i, j: B[i, j] * 2, name="C")
    s = tw.create_schedule([C.op])
    primitives(s, B, C)
    kernel = tw.build(s, [A, C], target="cpu", name="scale")
    for shape in [(1, 1), (33, 7), (0, 4), (10, 5), (64, 0), (101, 23)]:
        a, c = whole_numbers(*shape), np.zeros(shape, "float32")
        kernel(a, c)
        assert_equal(c, (a + 1) * 2)


def test_factoring_a_reduction():
    n, m = te.var("n"), te.var("m")
    A, k = te.placeholder((n, m), name="A"), te.reduce_axis((0, m), "k")
    B = te.compute((n,), lambda i: te.sum(A[i, k], axis=k), name="B")
    s = tw.create_schedule(B.op)
    _, ki = s[B].split(B.op.reduce_axis[0], factor=16)
    partial = s.rfactor(B, ki)
    assert partial.shape[0] == 16 and len(s[B].op.body) == 1
    s[B].parallel(s[B].split(s[B].op.axis[0], factor=32)[0])
    s[partial].compute_at(s[B], s[B].op.reduce_axis[0])
    a, b = whole_numbers(70, 53), np.zeros(70, "float32")
    tw.build(s, [A, B])(a, b)
    assert_equal(b, a.sum(axis=1))


def test_a_reducer_of_the_users_own():
    product = te.comm_reducer(lambda x, y: x * y, lambda t: te.const(1, dtype=t), name="product")
    A, k = te.placeholder((3, 5), name="A"), te.reduce_axis((0, 5), name="k")
    B = te.compute((3,), lambda i: product(A[i, k], axis=k), name="B")
    assert_equal(run({A: whole_numbers(3, 5)}, [B])[0], whole_numbers(3, 5).prod(axis=1))


def test_tuple_inputs():
    def combine(x, y):
        return te.select(x[1] >= y[1], x[0], y[0]), te.select(x[1] >= y[1], x[1], y[1])

    argmax = te.comm_reducer(combine, lambda t0, t1: (te.const(-1, t0), te.min_value(t1)), name="argmax")
    index, A = te.placeholder((4, 9), name="index", dtype="int32"), te.placeholder((4, 9), name="A")
    B0, B1 = te.compute((4, 9), lambda i, j: (A[i, j] + 2, A[i, j] * 3), name="B")
    k = te.reduce_axis((0, 9), "k")
    T0, T1 = te.compute((4,), lambda i: argmax((index[i, k], B0[i, k] + B1[i, k]), axis=k), name="T")
    s = tw.create_schedule(T0.op)
    s[B0].compute_at(s[T0], T0.op.axis[0])
    a = whole_numbers(4, 9)
    where, best = run({index: np.indices((4, 9), "int32")[1], A: a}, [T0, T1], s)
    assert_equal(where, a.argmax(axis=1).astype("int32"))
    assert_equal(best, 4 * a.max(axis=1) + 2)


GEMV = """
define void @gemv_update(ptr %c, ptr %a, ptr %b, i64 %stride) {
entry:
  br label %loop
loop:
  %j = phi i64 [0, %entry], [%next, %loop]
  %start = mul i64 %j, %stride
  %row = getelementptr float, ptr %b, i64 %start
  %x = load <8 x float>, ptr %a, align 4
  %y = load <8 x float>, ptr %row, align 4
  %terms = fmul <8 x float> %x, %y
  %cell = getelementptr float, ptr %c, i64 %j
  %old = load float, ptr %cell
  %new = call float @llvm.vector.reduce.fadd.v8f32(float %old, <8 x float> %terms)
  store float %new, ptr %cell
  %next = add i64 %j, 1
  %more = icmp slt i64 %next, 16
  br i1 %more, label %loop, label %done
done:
  ret void
}
"""


def test_tensorizing_with_a_gemv():
    a, b, r = te.placeholder((8,), name="a"), te.placeholder((16, 8), name="b"), te.reduce_axis((0, 8), name="r")
    gemv = te.decl_tensor_intrin(
        te.compute((16,), lambda i: te.sum(a[r] * b[i, r], axis=r), name="c").op,
        update=lambda builder, ins, outs: builder.call_llvm(GEMV, "gemv_update", *outs, *ins, ins[1].strides[0]),
        name="gemv",
    )
    A, B, k = te.placeholder((5, 24), name="A"), te.placeholder((32, 24), name="B"), te.reduce_axis((0, 24), name="k")
    C = te.compute((5, 32), lambda i, j: te.sum(A[i, k] * B[j, k], axis=k), name="C")
    s = tw.create_schedule(C.op)
    x, y = C.op.axis
    (yo, yi), (zo, zi) = s[C].split(y, factor=16), s[C].split(k, factor=8)
    s[C].reorder(x, yo, zo, yi, zi)
    s[C].tensorize(yi, gemv)
    left, right = whole_numbers(5, 24), whole_numbers(32, 24)
    assert_equal(run({A: left, B: right}, [C], s)[0], left @ right.T)


@pytest.mark.parametrize("outer_tail", ["peel", "mask", "pad"])
@pytest.mark.parametrize("inner_tail", ["peel", "mask", "pad"])
def test_stacked_tails(outer_tail, inner_tail):
    A = te.placeholder((48,), name="A")
    B = te.compute((48,), lambda i: A[i], "B")
    C = te.compute((48,), lambda i: B[i], "C")
    s = tw.create_schedule(C)
    s[B].compute_at(s[C], s[C].split(C.op.axis[0], 32, tail=outer_tail)[0])
    s[B].vectorize(s[B].split(B.op.axis[0], 10, tail=inner_tail)[1])
    a = np.arange(48, dtype="float32")
    assert_equal(run({A: a}, [C], s)[0], a)


def test_a_cache_cannot_be_written_back_inside_the_reduction():
    A, B, C = matmul(8, 8, 16)
    s = tw.create_schedule(C)
    cache = s.cache_write(C, "local")
    outer, _ = s[cache].split(C.op.reduce_axis[0], 4)
    s[cache].reorder(outer, *cache.op.axis)
    with pytest.raises(tw.ScheduleError, match=r"k\.outer is a loop of C\.local, not of C"):
        s[cache].compute_at(s[C], outer)
    with pytest.raises(tw.ScheduleError, match="C is an output"):
        s[C].compute_at(s[cache], outer)
    a, b = whole_numbers(8, 16), whole_numbers(16, 8)
    assert_equal(run({A: a, B: b}, [C], s)[0], a @ b)


@pytest.mark.parametrize("tail", ["peel", "mask", "pad"])
@pytest.mark.parametrize("lanes", [8, 11, 16])
def test_idle_lanes_do_not_join_a_reduction(lanes, tail):
    A, k = te.placeholder((11,), name="A"), te.reduce_axis((0, 11), "k")
    B = te.compute((), lambda: te.max(A[k], axis=k), "B")
    s = tw.create_schedule(B)
    s[B].vectorize(s[B].split(k, lanes, tail=tail)[1])
    assert run({A: -np.arange(3, 14, dtype="float32")}, [B], s) == [-3]


def test_padding_does_not_open_a_read_that_a_condition_had_closed():
    A, k = te.placeholder((5,), name="A"), te.reduce_axis((0, 16), "k")
    B = te.compute((5,), lambda i: te.sum(te.if_then_else(k <= i, A[k], 0), axis=k), "B")
    s = tw.create_schedule(B)
    s[B].vectorize(s[B].split(B.op.axis[0], 16, tail="pad")[1])
    assert_equal(run({A: whole_numbers(5)}, [B], s)[0], whole_numbers(5).cumsum())


def test_the_region_that_an_empty_reduction_reads_is_empty():
    m = te.var("m")
    A, y, x = te.placeholder((3, 2 * m, 2 * m), name="A"), te.reduce_axis((0, m), "y"), te.reduce_axis((0, m), "x")
    B = te.compute(A.shape, lambda *at: A[at] + 1, "B")
    C = te.compute((3,), lambda i: te.sum(B[i, 2 * y + 1, 2 * x + 1], axis=[y, x]), "C")
    s = tw.create_schedule(C)
    s[B].fuse(*B.op.axis[1:])
    s[B].compute_at(s[C], C.op.axis[0])
    kernel, c = tw.build(s, [m, A, C]), np.ones(3, "float32")
    for size in (0, 2):
        a = fenced_copy(whole_numbers(3, 2 * size, 2 * size), at_end=True)
        kernel(size, a, c)
        assert_equal(c, (a + 1)[:, 1::2, 1::2].sum(axis=(1, 2)))


def test_nested_divisions_in_an_index():
    A = te.placeholder((4,), "int32", "A")
    B = te.compute((45,), lambda i: A[((i % 20) // 2 * 2) % 4], "B")
    assert run({A: np.arange(4, dtype="int32")}, [B])[0].tolist() == [((i % 20) // 2 * 2) % 4 for i in range(45)]


def test_names_never_reach_the_generated_code():
    A, B = te.placeholder((3,), name="a.b"), te.placeholder((3,), name='a:b" %\n')
    C = te.compute((3,), lambda i: A[i] - B[i], name="a.b")
    assert_equal(run({A: whole_numbers(3), B: np.ones(3, "float32")}, [C])[0], whole_numbers(3) - 1)


@pytest.mark.parametrize("place", ["inline", "tile"])
def test_an_argument_is_written_whole_wherever_the_schedule_puts_it(place):
    n = te.var("n")
    A = te.placeholder((n,), name="A")
    B = te.compute((n,), lambda i: A[i] + 1, name="B")
    C = te.compute((n // 2,), lambda i: B[i] * 2, name="C")
    s = tw.create_schedule(C.op)
    s[B].compute_inline() if place == "inline" else s[B].compute_at(s[C], C.op.axis[0])
    a, b, c = np.arange(9, dtype=np.float32), np.zeros(9, np.float32), np.zeros(4, np.float32)
    tw.build(s, [A, B, C])(a, b, c)
    assert b.tolist() == (a + 1).tolist() and c.tolist() == [2, 4, 6, 8]
