"""Lesson 7: your own graph operator. Its tensor expression is all that the compiler needs."""

import numpy as np

import tilewright as tw
from tilewright import te
from tilewright.relay_like import GraphBuilder, operator


# Positional parameters are inputs, and keyword-only ones are attributes. The result's type, what it fuses with and
# its schedule are all worked out from the expression.
@operator
def soft_cap(x: te.Tensor, *, limit: float = 1.0) -> te.Tensor:
    if limit <= 0:
        raise tw.ModelError("the limit must be positive")
    return te.compute(x.shape, lambda *at: limit * te.tanh(x[at] / limit))


rng = np.random.default_rng(0)
data, weights, bias = (rng.standard_normal(shape, np.float32) for shape in [(16, 64), (64, 48), (48,)])

# It is now a method of the builder, like the operators that come with Tilewright.
b = GraphBuilder()
x = b.input("x", data.shape)
scores = b.add(b.matmul(x, b.constant(weights)), b.constant(bias))
graph = b.finish({"y": b.soft_cap(scores, limit=5.0)})
print(graph)

# Level 0 makes a kernel of each operator. From level 1, soft_cap joins the matmul's kernel.
for level in (0, 2):
    model = tw.compile(graph, opt_level=level, log=False)
    np.testing.assert_allclose(model(data), 5 * np.tanh((data @ weights + bias) / 5), atol=1e-4)
    print(f"opt_level={level}, kernels: {model.report.kernels}")

# A refusal reaches the user with the operator's name and arguments in front.
try:
    b.soft_cap(scores, limit=-1.0)
except tw.ModelError as error:
    print(f"\nModelError: {error}")
