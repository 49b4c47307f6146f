"""Lesson 1: a first kernel. Say what to compute, say how, compile it, and look at the result."""

import numpy as np

import tilewright as tw
from tilewright import te

# What: each element of Z, as a formula. Nothing is computed yet. `n` stays unknown until the kernel is called.
n = te.var("n")
X = te.placeholder((n,), "float32", name="X")
Y = te.placeholder((n,), "float32", name="Y")
Z = te.compute((n,), lambda i: 2 * X[i] + Y[i], name="Z")

# How: a schedule. A new one has a plain loop for each axis.
s = tw.create_schedule(Z.op)
print(tw.lower(s, [X, Y, Z]))

# Primitives change the loops and leave the formula alone. These two do eight elements at a time.
outer, inner = s[Z].split(Z.op.axis[0], factor=8)
s[Z].vectorize(inner)

# A kernel shows itself at three levels. The loops have gained a tail, for sizes that 8 does not divide.
kernel = tw.build(s, [X, Y, Z], target="cpu")
print(f"\n{kernel.loops}")
for title, text in ("LLVM IR", kernel.llvm_ir), ("assembly", kernel.assembly):
    print(f"\nThe additions of floats in the {title}:")
    for line in text.splitlines():
        if any(word in line for word in ("fadd", "fmuladd", "addps", "fmadd", "fmla")):
            print("   ", line.strip())

# One kernel serves every size. It takes an array for each tensor, and writes the computed ones in place.
rng = np.random.default_rng(0)
for size in (0, 5, 1003):
    x, y = rng.random((2, size), np.float32)
    z = np.empty(size, np.float32)
    kernel(x, y, z)
    np.testing.assert_allclose(z, 2 * x + y, rtol=1e-6)

# Arguments are checked before any code runs.
try:
    kernel(x, y[:10], z)
except tw.InputError as error:
    print(f"\nInputError: {error}")
