"""Seeded random graphs, for checking that a transformation keeps results.

Every float is float32 and of order one, and nothing jumps (no comparison of computed floats, no rounding), so two
correct ways to compute a graph agree to about 1e-5 of its largest value.
"""

import math

import numpy as np

from tests.graphs import run_graph
from tilewright.relay_like import GraphBuilder

CHANNELS = (1, 3, 5, 7, 9, 12, 8, 8, 16, 16, 24, 32)
MAX_ELEMENTS = 6000


def random_graph(seed, steps=None):
    """A graph and arrays for its inputs. Each step adds one layer or idiom, of one to a few nodes."""
    maker = _Maker(seed)
    for number in range(steps or maker.pick(range(3, 12))):
        maker.step(f"step{number}")
    return maker.finish(), maker.feeds


def assert_same_results(actual, expected, tolerance=1e-4):
    """Compare lists of outputs: shapes, dtypes, and values relative to the largest magnitude, or to 1."""
    assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
    for found, wanted in zip(actual, expected):
        found, wanted = found.astype(np.float64), wanted.astype(np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale)


def assert_equivalent(before, after, feeds=None, tolerance=1e-4):
    """The graphs have one interface, and compute the same on `feeds`, or else on random arrays."""
    assert [(x.name, x.type) for x in after.inputs] == [(x.name, x.type) for x in before.inputs]
    assert after.output_names == before.output_names
    rng = np.random.default_rng(0)
    feeds = feeds or {x.name: (rng.standard_normal(x.shape) * 2).astype(x.dtype) for x in before.inputs}
    assert_same_results(run_graph(after, feeds), run_graph(before, feeds), tolerance)


class _Maker:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.b = GraphBuilder()
        self.feeds = {}
        batch, channels = self.pick((1, 1, 2)), self.pick(CHANNELS)
        spatial = [self.pick(range(3, 10)) for _ in range(self.pick((2, 2, 2, 2, 1, 0)))]
        self.values = [self.input((batch, channels, *spatial))]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def input(self, shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.rng.standard_normal(shape).astype(np.float32)
        return self.b.input(name, shape)

    def normal(self, shape, deviation=1.0):
        return self.b.constant(self.rng.standard_normal(shape) * deviation, "float32")

    def positive(self, shape):
        return self.b.constant(self.rng.uniform(0.5, 1.5, shape), "float32")

    def step(self, name):
        layers = [self.conv] * 5 + [self.matmul, self.binary, self.activation, self.norm] * 2
        layers += [self.pool, self.diamond, self.reshape, self.transpose, self.sandwich, self.slice, self.pad]
        layers += [self.concat, self.reduce, self.gather, self.broadcast, self.redundancy, self.attention]
        self.b.sources = (name,)
        while True:
            x = self.values[-1] if self.chance(0.8) else self.pick(self.values)
            # A layer returns None if it does not suit x. What it built in vain stays as dead code.
            y = self.pick(layers)(x)
            if y is not None and y.type.size <= MAX_ELEMENTS and 1 <= y.type.rank <= 5:
                self.values.append(y)
                return

    def finish(self):
        loose = [x for x in self.values[1:-1] if not any(x in node.inputs for node in self.b.nodes)]
        extra = [x for x in loose if self.chance(0.7)] + [x for x in self.values if self.chance(0.08)]
        return self.b.finish([self.values[-1], *extra])

    def conv(self, x, filters=None):
        """With `filters`, it keeps the spatial sizes."""
        if x.type.rank not in (3, 4):
            return None
        channels, spatial = x.shape[1], x.shape[2:]
        if filters:
            kernel, groups = [self.pick((1, 3))] * len(spatial), 1
            attrs = {"pads": [(k // 2, k // 2) for k in kernel]}
        else:
            groups = self.pick([1, 1, 1, 1, channels, *[g for g in (2, 3) if channels % g == 0]])
            filters = (
                self.pick(CHANNELS) if groups == 1 else groups * self.pick((1, 1, 2, 8) if groups < 4 else (1, 1, 2))
            )
            kernel, attrs = self.window(spatial)
        shape = (filters, channels // groups, *kernel)
        y = self.b.conv(x, self.normal(shape, math.prod(shape[1:]) ** -0.5), groups=groups, **attrs)
        if self.chance(0.6):
            y = self.b.add(y, self.b.reshape(self.normal((filters,), 0.3), shape=(filters, *[1] * len(spatial))))
        if self.chance(0.4):
            y = self.batch_norm(y)
        return self.activation(y) if self.chance(0.6) else y

    def window(self, spatial, most_dilation=2):
        usual, stride = self.pick((1, 3, 3, None)), self.pick((1, 1, 2))
        kernel = [usual or self.pick((1, 2, 3, 5)) for _ in spatial]
        dilation = most_dilation if self.chance(0.15) else 1
        reaches = [(k - 1) * dilation + 1 for k in kernel]
        pads = [
            (r // 2, r // 2) if r > size or self.chance(0.7) else (self.pick(range(r)), 0)
            for r, size in zip(reaches, spatial)
        ]
        return kernel, {"strides": [stride] * len(spatial), "pads": pads, "dilations": [dilation] * len(spatial)}

    def pool(self, x):
        if x.type.rank not in (3, 4):
            return None
        if self.chance(0.2):
            return self.b.reduce_mean(x, axes=tuple(range(2, x.type.rank)), keepdims=self.chance(0.5))
        kernel, attrs = self.window(x.shape[2:], most_dilation=1)
        attrs |= {"kernel": kernel, "ceil_mode": self.chance(0.3)}
        if self.chance(0.5):
            return self.b.max_pool(x, **attrs)
        return self.b.average_pool(x, count_include_pad=self.chance(0.5), **attrs)

    def matmul(self, x):
        depth, columns, shape = x.shape[-1], self.pick(CHANNELS), x.shape
        flat = self.chance(0.4)
        if flat:
            x = self.b.reshape(x, shape=(math.prod(shape[:-1]), depth))
        if self.chance(0.3):
            weights = self.b.transpose(self.normal((columns, depth), depth**-0.5), perm=(1, 0))
        else:
            weights = self.normal((depth, columns), depth**-0.5)
        y = self.b.matmul(x, weights)
        if flat:
            y = self.b.reshape(y, shape=(*shape[:-1], columns))
        if self.chance(0.6):
            y = self.b.add(self.normal((columns,), 0.3), y)
        return self.pick((self.activation, self.binary, lambda y: y))(y)

    def attention(self, x):
        rank = x.type.rank
        if rank < 2 or x.shape[-2] > 32:
            return None
        keys = self.b.transpose(x, perm=(*range(rank - 2), rank - 1, rank - 2))
        return self.b.matmul(self.b.softmax(self.b.div(self.b.matmul(self.b.tanh(x), keys), float(x.shape[-1]))), x)

    def activation(self, x):
        b = self.b
        choices = [b.relu] * 4 + [b.sigmoid, b.tanh, b.gelu, b.abs, b.neg, b.erf]
        choices += [
            lambda x: b.minimum(b.maximum(x, 0.0), 6.0),
            lambda x: b.mul(x, b.sigmoid(x)),
            lambda x: b.mul(b.mul(x, 0.5), b.add(b.erf(b.div(x, math.sqrt(2))), 1.0)),
            lambda x: b.where(b.less(x, 0.0), b.mul(x, 0.1), x),
            lambda x: b.log(b.add(b.exp(b.neg(b.abs(x))), 1.0)),
            lambda x: b.sqrt(b.add(b.pow(x, 2.0), 1.0)),
        ]
        return self.pick(choices)(x)

    def stretchable(self, shape):
        """A shape that broadcasts to `shape`."""
        kept = self.pick([(), (1,), (len(shape) - 1,), range(len(shape)), self.rng.integers(len(shape), size=2)])
        dims = [size if axis in kept else 1 for axis, size in enumerate(shape)]
        while dims and dims[0] == 1 and self.chance(0.7):
            dims.pop(0)
        return tuple(dims)

    def binary(self, x):
        peers = [y for y in self.values if y.shape == x.shape and y is not x]
        if peers and self.chance(0.6):
            return self.b.call(self.pick(("add", "add", "sub", "maximum")), self.pick(peers), x)
        shape, op = self.stretchable(x.shape), self.pick(("add", "sub", "mul", "mul", "div", "minimum"))
        if op == "div":
            return self.b.div(x, self.positive(shape))
        other = self.input(shape) if self.chance(0.3) else self.normal(shape)
        return self.b.call(op, *self.pick([(x, other), (other, x)]))

    def diamond(self, x):
        if x.type.rank in (3, 4) and self.chance(0.7):
            return self.b.relu(self.b.add(self.conv(self.conv(x, self.pick(CHANNELS)), x.shape[1]), x))
        return self.b.add(self.activation(x), self.activation(x))

    def batch_norm(self, x):
        shape = (x.shape[1],)
        return self.b.batch_norm(x, self.positive(shape), self.normal(shape), self.normal(shape), self.positive(shape))

    def norm(self, x):
        if x.type.rank > 1 and self.chance(0.4):
            return self.batch_norm(x)
        if self.chance(0.5):
            return self.b.softmax(x, axis=self.pick(range(x.type.rank)))
        # A large epsilon keeps a row of nearly equal values from magnifying their rounding errors.
        return self.b.layer_norm(x, self.positive(x.shape[-1:]), self.normal(x.shape[-1:]), epsilon=0.1)

    def reshape(self, x):
        shape, axis = list(x.shape), self.pick(range(x.type.rank))
        if self.chance(0.5):
            shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
        else:
            factor = self.pick([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
            shape[axis : axis + 1] = [factor, shape[axis] // factor]
        return self.b.reshape(x, shape=shape)

    def transpose(self, x):
        return self.b.transpose(x, perm=self.rng.permutation(x.type.rank))

    def sandwich(self, x):
        perm = self.rng.permutation(x.type.rank)
        return self.b.transpose(self.activation(self.binary(self.b.transpose(x, perm=perm))), perm=np.argsort(perm))

    def slice(self, x):
        starts, sizes, steps = [0] * x.type.rank, list(x.shape), [1] * x.type.rank
        axis = self.pick(range(x.type.rank))
        starts[axis], steps[axis] = self.pick((0, self.pick(range(sizes[axis])))), self.pick((1, 1, 2, 3, -1))
        most = len(range(sizes[axis])[starts[axis] :: steps[axis]])
        sizes[axis] = self.pick((most, (most + 1) // 2))
        return self.b.slice(x, starts=starts, sizes=sizes, steps=steps)

    def pad(self, x):
        first = self.pick((2, 2, 2, 1)) if x.type.rank > 2 else 0
        pads = [(self.pick(range(3)), self.pick(range(2))) if axis >= first else (0, 0) for axis in range(x.type.rank)]
        mode = self.pick(("constant", "constant", "constant", "edge", "reflect"))
        y = self.b.pad(x, pads=pads, mode=mode, value=self.pick((0.0, 0.0, 0.5)))
        return self.pick((self.conv, self.pool, lambda y: y))(y)

    def concat(self, x):
        axis = min(1, x.type.rank - 1) if self.chance(0.7) else self.pick(range(x.type.rank))
        branches = [x, self.activation(x)]
        if axis == 1 and x.type.rank in (3, 4):
            branches = [self.conv(x, self.pick(CHANNELS)) for _ in range(2)] + [x] * self.pick((0, 1))
        return self.b.concat(*branches, axis=axis)

    def reduce(self, x):
        axis = self.pick(range(x.type.rank))
        op = self.pick(
            ("reduce_mean", "reduce_max", "reduce_min", "reduce_sum" if x.shape[axis] < 9 else "reduce_mean")
        )
        if self.chance(0.5):
            return self.b.mul(x, self.b.sigmoid(self.b.call(op, x, axes=(axis,), keepdims=True)))
        return self.b.call(op, x, axes=(axis,), keepdims=self.chance(0.5))

    def gather(self, x):
        axis = self.pick(range(x.type.rank))
        indices = self.rng.integers(-x.shape[axis], x.shape[axis], self.pick([(), (3,), (8,)]))
        return self.b.gather(x, self.b.constant(indices), axis=axis)

    def broadcast(self, x):
        if 1 in x.shape and self.chance(0.5):
            return self.b.broadcast_to(x, shape=[self.pick((1, 3)) if size == 1 else size for size in x.shape])
        other = self.pick((self.normal, self.input))(self.stretchable(x.shape))
        return self.b.add(x, self.b.broadcast_to(other, shape=x.shape))

    def redundancy(self, x):
        b = self.b
        choices = [
            lambda: b.sub(b.mul(1.0, x), 0.0),
            lambda: b.neg(b.neg(x)),
            lambda: b.cast(b.cast(x, dtype="float64"), dtype="float32"),
            lambda: b.add(b.tanh(x), b.tanh(x)),
            lambda: b.concat(b.reshape(x, shape=x.shape), axis=0),
            lambda: b.where(self.rng.random(self.stretchable(x.shape)) < 0.7, x, b.exp(self.normal((), 0.3))),
        ]
        return self.pick(choices)()
