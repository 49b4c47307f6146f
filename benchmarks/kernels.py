"""Single kernels: a hand-scheduled matmul against the FMA peak, prime sizes against round ones, and compile time.

python -m benchmarks.kernels
"""

import os
import statistics
import time

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or NumPy's threads would spin while kernels are timed.

import numpy as np

import tilewright as tw
from tilewright import te
from tilewright.driver.roofline import Peak
from tilewright.targets.cpu.hardware import host

ROUNDS = 15
LANES = host().vector_bytes // 4


def matmul(m, k, n, dtype="float32"):
    A, B = te.placeholder((m, k), dtype, "A"), te.placeholder((k, n), dtype, "B")
    r, wide = te.reduce_axis((0, k)), "int32" if dtype == "int8" else dtype
    return [A, B, te.compute((m, n), lambda i, j: te.sum(A[i, r].astype(wide) * B[r, j].astype(wide), axis=r), "C")]


def arrays(tensors):
    rng = np.random.default_rng(0)
    return [(rng.standard_normal(tensor.shape) * 30).astype(tensor.dtype) for tensor in tensors]


def by_hand(A, B, C):
    s = tw.create_schedule(C.op)
    io, jo, ii, ji = s[C].tile(*C.op.axis, 6, 2 * LANES)
    ko, ki = s[C].split(C.op.reduce_axis[0], 2)
    s[C].reorder(jo, io, ko, ki, ii, ji)
    s[C].unroll(ki), s[C].unroll(ii), s[C].vectorize(ji), s[C].parallel(jo)
    panel = s.cache_read(B, "global", [C])
    s[panel].compute_at(s[C], jo)
    s[panel].vectorize(panel.op.axis[1])
    return s, [A, B, C]


def convolution(size, channels):
    X, W = te.placeholder((size, size, channels), name="X"), te.placeholder((3, 3, channels, channels), name="W")
    padded = te.compute(
        (size + 2, size + 2, channels),
        lambda y, x, c: te.if_then_else(te.all(y > 0, y <= size, x > 0, x <= size), X[y - 1, x - 1, c], 0),
    )
    dy, dx, c = (te.reduce_axis((0, extent)) for extent in (3, 3, channels))
    Y = te.compute(X.shape, lambda y, x, o: te.sum(padded[y + dy, x + dx, c] * W[dy, dx, c, o], axis=[dy, dx, c]))
    s, (y, x, o) = tw.create_schedule(Y.op), Y.op.axis
    xo, oo, xi, oi = s[Y].tile(x, o, 6, 2 * LANES)
    s[Y].reorder(y, oo, xo, dy, dx, c, xi, oi)
    s[Y].unroll(xi), s[Y].vectorize(oi), s[Y].parallel(y)
    s[padded].compute_at(s[Y], y)
    s[padded].vectorize(padded.op.axis[2])
    return s, [X, W, Y]


def in_turns(*rates):
    """The median of each rate, and of each one's ratio to the first, from alternating measurements."""
    table = np.array([[rate() for rate in rates] for _ in range(ROUNDS)])
    return np.median(table, axis=0), np.median(table / table[:, :1], axis=0)


def default_rate(m, k, n, threads, dtype="float32"):
    tensors = matmul(m, k, n, dtype)
    model, inputs = tw.compile(tensors, threads=threads, log=False), arrays(tensors[:2])

    def rate():
        times = []
        for _ in range(15):
            start = time.perf_counter()
            model(*inputs)
            times.append(time.perf_counter() - start)
        return 2e-9 * m * k * n / statistics.median(times)

    return rate


def build_milliseconds(make):
    start = time.perf_counter()
    tw.build(*make())
    return (time.perf_counter() - start) * 1e3


def main():
    tensors = matmul(768, 768, 768)
    kernel, data = tw.build(*by_hand(*tensors), threads=1), arrays(tensors)
    (peak, ours), (_, share) = in_turns(Peak(1).gflops, lambda: 2e-9 * 768**3 / kernel.time(*data, seconds=0.1))
    print(f"768x768x768 by hand, 1 thread: {ours:.1f} GFLOP/s, {share:.1%} of the FMA peak of {peak:.1f}")

    for threads in (1, 2):
        rates = [default_rate(512, 1024, 256, threads), default_rate(509, 1021, 251, threads)]
        (even, prime, exact), (_, share, _) = in_turns(*rates, default_rate(512, 1024, 256, threads, "int8"))
        print(
            f"default schedules, threads={threads}: 509x1021x251 {prime:.1f} GFLOP/s, "
            f"{share:.1%} of 512x1024x256's {even:.1f}; int8 {exact:.1f} GOP/s"
        )

    matmuls = [build_milliseconds(lambda n=n: by_hand(*matmul(n, n + 64, n + 128))) for n in range(100, 1100, 50)]
    convs = [build_milliseconds(lambda n=n: convolution(n, 32 * (1 + n % 4))) for n in range(14, 54, 2)]
    print(f"schedule, lower and compile, median: matmul {np.median(matmuls):.1f} ms, conv {np.median(convs):.1f} ms")


if __name__ == "__main__":
    main()
