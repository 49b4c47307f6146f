"""Small computations and intrinsics that the tests of schedules share."""

from tilewright import te


def matmul(m, n, depth, dtype="float32"):
    A, B = te.placeholder((m, depth), dtype, "A"), te.placeholder((depth, n), dtype, "B")
    k = te.reduce_axis((0, depth), "k")
    return A, B, te.compute((m, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), "C")


def outer_product_intrinsic(rows, columns, *, name="outer", **options):
    """A rank-one update of a tile, written with the loop builder."""
    _, _, C = matmul(rows, columns, 1)

    def update(builder, ins, outs):
        (a, b), [c] = ins, outs
        with builder.for_range(0, rows, kind="unroll") as i, builder.for_range(0, columns, kind="vectorize") as j:
            c[i, j] = c[i, j] + a[i, 0] * b[0, j]

    return te.decl_tensor_intrin(C.op, update=update, name=name, **options)
