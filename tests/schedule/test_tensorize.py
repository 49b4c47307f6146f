"""Tensor intrinsics: declaring them, running them, and explaining why one does not fit."""

import numpy as np
import pytest

import tilewright as tw
from tests.kernels import assert_equal, run, whole_numbers
from tests.schedule.examples import matmul, outer_product_intrinsic
from tilewright import te

AXPY = """
define void @axpy(ptr %c, ptr %b, float %a) {
  %old = load <8 x float>, ptr %c, align 4
  %row = load <8 x float>, ptr %b, align 4
  %one = insertelement <8 x float> poison, float %a, i32 0
  %all = shufflevector <8 x float> %one, <8 x float> poison, <8 x i32> zeroinitializer
  %term = fmul <8 x float> %row, %all
  %new = fadd <8 x float> %old, %term
  store <8 x float> %new, ptr %c, align 4
  ret void
}
"""


def tiled(C, rows, columns, tail="peel"):
    s = tw.create_schedule(C)
    (i, j), [k] = C.op.axis, C.op.reduce_axis
    (io, ii), (jo, ji) = s[C].split(i, rows, tail=tail), s[C].split(j, columns, tail=tail)
    s[C].reorder(io, jo, k, ii, ji)
    return s, ii


def check_matmul(s, A, B, C):
    a, b = whole_numbers(*A.shape), whole_numbers(*B.shape)
    assert_equal(run({A: a, B: b}, [C], s)[0], a @ b)


def llvm_intrinsic(source, function="axpy"):
    def update(builder, ins, outs):
        builder.call_llvm(source, function, outs[0], ins[1], ins[0][0, 0])

    return te.decl_tensor_intrin(matmul(1, 8, 1)[2], update=update, name="axpy")


@pytest.mark.parametrize("tail", ["peel", "mask", "pad"])
@pytest.mark.parametrize("shape", [(8, 16, 5), (7, 19, 11), (4, 8, 1)])
def test_tiles_that_are_cut_short_are_right_too(shape, tail):
    A, B, C = matmul(*shape)
    s, inner = tiled(C, 4, 8, tail)
    s[C].tensorize(inner, outer_product_intrinsic(4, 8))
    check_matmul(s, A, B, C)


def test_padded_tiles_of_packed_operands_all_use_the_intrinsic():
    A, B, C = matmul(7, 19, 11)
    s, inner = tiled(C, 1, 8, "pad")
    s.pack(B, C)
    s[C].tensorize(inner, llvm_intrinsic(AXPY))
    check_matmul(s, A, B, C)
    loops = str(tw.lower(s, [A, B, C]))
    assert "axpy(" in loops and "* B.packed[" not in loops


def test_llvm_code_is_inlined():
    A, B, C = matmul(3, 16, 5)
    s, inner = tiled(C, 1, 8)
    s[C].tensorize(inner, llvm_intrinsic(AXPY))
    check_matmul(s, A, B, C)
    kernel = tw.build(s, [A, B, C])
    assert AXPY in kernel.llvm_ir and "axpy" not in kernel.assembly


def test_two_functions_of_one_llvm_source_and_two_sources_in_one_kernel():
    def source(*names):
        return "\n".join(
            f"define void @{name}(ptr %p) {{\n store i32 {len(name)}, ptr %p\n ret void\n}}" for name in names
        )

    def fill(builder, ins, outs):
        for out, text, name in zip(outs, [source("a", "bb")] * 2 + [source("ccc")], ["a", "bb", "ccc"]):
            builder.call_llvm(text, name, out)

    assert run({}, te.extern([(), (), ()], [], fill, dtype="int32")) == [1, 2, 3]


@pytest.mark.parametrize(
    ("source", "function", "message"),
    [
        ("define void @axpy(", "axpy", "cannot be used"),
        (AXPY, "other", "it defines axpy, but .*other.* is called"),
        ("define void @axpy(ptr %c) {\n ret void\n}", "axpy", r"axpy is defined as void \(ptr\), but called as"),
        (AXPY, "a b", "not an identifier"),
        ("declare void @axpy(ptr, ptr, float)", "axpy", "it defines nothing"),
    ],
)
def test_llvm_code_that_does_not_fit(source, function, message):
    A, B, C = matmul(3, 16, 5)
    s, inner = tiled(C, 1, 8)
    s[C].tensorize(inner, llvm_intrinsic(source, function))
    with pytest.raises(tw.ExpressionError, match=message):
        tw.build(s, [A, B, C])


def test_an_operand_whose_only_dimension_is_padded():
    def double(builder, ins, outs):
        with builder.for_range(0, 4) as i:
            outs[0][i] = ins[0][i] * 2

    X, A = te.placeholder((4,), name="X"), te.placeholder((8,), name="A")
    intrinsic = te.decl_tensor_intrin(te.compute((4,), lambda i: X[i] * 2), double, name="double", strides={X: [None]})
    B = te.compute((8,), lambda i: A[i] * 2, "B")
    s = tw.create_schedule(B)
    copy = s.cache_read(A, "local", [B])
    s[copy].storage_align(copy.op.axis[0], 4, 3)
    s[B].tensorize(s[B].split(B.op.axis[0], 4)[1], intrinsic)
    assert_equal(run({A: whole_numbers(8)}, [B], s)[0], whole_numbers(8) * 2)


def test_operands_match_in_either_order():
    A, B, _ = matmul(4, 8, 3)
    k = te.reduce_axis((0, 3), "k")
    C = te.compute((4, 8), lambda i, j: te.sum(B[k, j] * A[i, k], axis=k), "C")
    s, inner = tiled(C, 4, 8)
    s[C].tensorize(inner, outer_product_intrinsic(4, 8))
    check_matmul(s, A, B, C)


@pytest.mark.parametrize(
    ("dtype", "tile", "element", "message"),
    [
        (
            "float32",
            (2, 8),
            lambda A, B, i, j, k: te.sum(A[i, k] * B[k, j], k),
            r"\(i: 4, j: 8\), but C has \(i.inner: 2",
        ),
        (
            "float32",
            (4, 8),
            lambda A, B, i, j, k: te.max(A[i, k] * B[k, j], k),
            "is a sum of float32, but C is a max of",
        ),
        ("float32", (4, 8), lambda A, B, i, j, k: te.sum(A[i, k] + B[k, j], k), r"it has `.*\*.*` where C has `.*\+"),
        (
            "float64",
            (4, 8),
            lambda A, B, i, j, k: te.sum(A[i, k] * B[k, j], k),
            "is a sum of float32, but C is a sum of float64",
        ),
        ("float32", (4, 8), lambda A, B, i, j, k: te.sum(A[i, j] * B[k, j], k), "do not move alike"),
        (
            "float32",
            (4, 8),
            lambda A, B, i, j, k: te.sum(A[i, k] * B[j, k], k),
            "stride 1, but in B it has stride 16.\n.*s.pack",
        ),
    ],
)
def test_a_mismatch_is_explained(dtype, tile, element, message):
    A, B, _ = matmul(16, 16, 16, dtype)
    k = te.reduce_axis((0, 16), "k")
    C = te.compute((16, 16), lambda i, j: element(A, B, i, j, k), "C")
    s, inner = tiled(C, *tile)
    with pytest.raises(tw.ScheduleError, match=rf"(?s)^C.tensorize\(i.inner.*{message}"):
        s[C].tensorize(inner, outer_product_intrinsic(4, 8))
        tw.lower(s, [A, B, C])


def test_declarations_that_make_no_sense():
    def nothing(builder, ins, outs):
        pass

    A, B, C = matmul(4, 8, 2)
    n = te.var("n")
    for meaning, options, message in [
        (A, {"body": nothing}, "one te.compute that reads only placeholders"),
        (te.compute((4,), lambda i: C[i, 0]), {"body": nothing}, "reads only placeholders"),
        (matmul(n, 8, 2)[2], {"body": nothing}, "sizes must be integers"),
        (te.compute((4,), lambda i: A[i, 0] + A[i, 1]), {"body": nothing}, "each placeholder at one place"),
        (te.compute((4,), lambda i: A[i, 0]), {"update": nothing}, "no reduction"),
        (C, {"reset": nothing}, "needs a body or an update"),
        (C, {"body": nothing, "inputs": [A]}, "inputs= must list A, B"),
        (C, {"body": nothing, "strides": {B: [1]}}, "a stride per dimension"),
        (C, {"body": "nothing"}, r"called as emit\(builder, ins, outs\)"),
        (C, {"body": lambda ins, outs: None}, r"called as emit\(builder, ins, outs\)"),
    ]:
        with pytest.raises(tw.ExpressionError, match=message):
            te.decl_tensor_intrin(meaning, name="broken", **options)


def test_an_emitter_cannot_reach_outside_its_tile():
    def update(builder, ins, outs):
        outs[0][0, 8] = 0.0

    A, B, C = matmul(3, 16, 5)
    s, inner = tiled(C, 1, 8)
    s[C].tensorize(inner, te.decl_tensor_intrin(matmul(1, 8, 1)[2], update=update, name="stray"))
    with pytest.raises(tw.ExpressionError, match="out of bounds"):
        tw.lower(s, [A, B, C])


def overwriting(builder, ins, outs):
    with builder.for_range(0, 8) as j:
        outs[0][0, j] = ins[0][0, 0] * ins[1][0, j]


@pytest.mark.parametrize(
    ("emitters", "role"),
    [
        ({"update": overwriting}, "update"),
        ({"body": lambda builder, ins, outs: None}, "body"),
        ({"body": overwriting, "reset": lambda builder, ins, outs: None}, "reset"),
    ],
)
def test_code_that_does_not_do_what_is_declared(emitters, role):
    A, B, C = matmul(3, 16, 5)
    s, inner = tiled(C, 1, 8)
    s[C].tensorize(inner, te.decl_tensor_intrin(matmul(1, 8, 1)[2], name="mistaken", **emitters))
    with pytest.raises(tw.ScheduleError, match=rf"mistaken does not compute .* its {role} leaves .* in C\[0, \d\]"):
        tw.build(s, [A, B, C])


def test_llvm_code_that_assumes_strides_must_declare_them():
    source = "define void @copy(ptr %to, ptr %from) {\n %x = load i64, ptr %from\n store i64 %x, ptr %to\n ret void\n}"
    X = te.placeholder((2, 4), "int8")
    Y = te.compute((2, 4), lambda i, j: X[i, j])

    def build(**options):
        s = tw.create_schedule(Y)
        copy = te.decl_tensor_intrin(Y, lambda b, ins, outs: b.call_llvm(source, "copy", *outs, *ins), **options)
        s[Y].tensorize(Y.op.axis[0], copy)
        return tw.build(s, [X, Y])

    build(name="compact", strides={X: (4, 1), Y: (4, 1)})
    with pytest.raises(tw.ScheduleError, match="declare them with strides="):
        build(name="careless")


def test_symbolic_strides_reach_the_intrinsic():
    A, B, C = matmul(te.var("m"), te.var("n"), te.var("depth"))
    s, inner = tiled(C, 4, 8)
    s[C].tensorize(inner, outer_product_intrinsic(4, 8))
    kernel = tw.build(s, [A, B, C])
    for m, n, depth in [(4, 8, 3), (9, 17, 2), (1, 1, 1), (5, 9, 0)]:
        a, b, c = whole_numbers(m, depth), whole_numbers(depth, n), np.full((m, n), np.nan, "float32")
        kernel(a, b, c)
        assert_equal(c, a @ b)
