"""Lesson 5: your own intrinsic. Declare what a piece of code computes, and tensorize puts it in place of loops."""

import numpy as np

import tilewright as tw
from tilewright import te

M, K, N = 30, 20, 44
A = te.placeholder((M, K), name="A")
B = te.placeholder((K, N), name="B")
k = te.reduce_axis((0, K), name="k")
C = te.compute((M, N), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")

rng = np.random.default_rng(0)
a, b = rng.random(A.shape, np.float32), rng.random(B.shape, np.float32)


def checked(s):
    # Tilewright checks the loops against the declared meaning. That the code has that meaning is yours to test.
    kernel, c = tw.build(s, [A, B, C]), np.zeros(C.shape, np.float32)
    kernel(a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)
    return kernel


# The meaning is a small tensor expression: 4 numbers times a 4x8 matrix.
x = te.placeholder((4,), name="x")
w = te.placeholder((4, 8), name="w")
r = te.reduce_axis((0, 4), name="r")
y = te.compute((8,), lambda j: te.sum(x[r] * w[r, j], axis=r), name="y")


def schedule_with(intrinsic, columns=8):
    """Shape the innermost loops like the meaning, and replace them. Tiles cut short at the edge stay loops."""
    s = tw.create_schedule(C.op)
    jo, ko, ji, ki = s[C].tile(C.op.axis[1], k, columns, 4)
    s[C].reorder(jo, ko, ki, ji)
    s[C].tensorize(ki, intrinsic)
    return s


# 1. Code from the loop builder. A sum takes many calls: `reset` starts it, and each `update` adds to it.
def reset(builder, ins, outs):
    with builder.for_range(0, 8, name="lane", kind="vectorize") as lane:
        outs[0][lane] = 0


def update(builder, ins, outs):
    (numbers, matrix), (sums,) = ins, outs
    with builder.for_range(0, 4, name="row", kind="unroll") as row:  # noqa: SIM117
        with builder.for_range(0, 8, name="lane", kind="vectorize") as lane:
            sums[lane] += numbers[row] * matrix[row, lane]


in_loops = te.decl_tensor_intrin(y, reset=reset, update=update, name="gemv_loops", inputs=[x, w])
print(checked(schedule_with(in_loops)).loops)

# 2. Code in LLVM IR, which reaches any instruction. This function adds one number times one row.
AXPY = """
define void @axpy(ptr %y, ptr %x, ptr %w, i64 %row, i64 %stride) {
  %x.at = getelementptr float, ptr %x, i64 %row
  %offset = mul i64 %row, %stride
  %w.at = getelementptr float, ptr %w, i64 %offset
  %number = load <1 x float>, ptr %x.at, align 4
  %copies = shufflevector <1 x float> %number, <1 x float> poison, <8 x i32> zeroinitializer
  %weights = load <8 x float>, ptr %w.at, align 4
  %old = load <8 x float>, ptr %y, align 4
  %new = call <8 x float> @llvm.fmuladd.v8f32(<8 x float> %copies, <8 x float> %weights, <8 x float> %old)
  store <8 x float> %new, ptr %y, align 4
  ret void
}
declare <8 x float> @llvm.fmuladd.v8f32(<8 x float>, <8 x float>, <8 x float>)
"""


def update_in_llvm(builder, ins, outs):
    # A view arrives as a pointer into the real tensor, so the distance between rows is B's, and is passed too.
    for row in range(4):
        builder.call_llvm(AXPY, "axpy", outs[0], *ins, row, ins[1].strides[0])


# `reset` is optional: without it, ordinary loops start the sum.
in_llvm = te.decl_tensor_intrin(y, update=update_in_llvm, name="gemv_llvm", inputs=[x, w])
print(f"\n{checked(schedule_with(in_llvm)).loops}")

# 3. Loops that do not match the meaning are refused, with the difference.
try:
    schedule_with(in_llvm, columns=16)
except tw.ScheduleError as error:
    print(f"\nScheduleError: {error}")

# 4. tw.intrinsics has ready-made ones. The outer product does one step of k for a whole tile.
s = tw.create_schedule(C.op)
io, jo, ii, ji = s[C].tile(*C.op.axis, 6, 16)
s[C].reorder(io, jo, k, ii, ji)
s[C].tensorize(ii, tw.intrinsics.outer_product(6, 16))
print(f"\n{checked(s).loops}")
