"""Random ONNX models with nested branches and loops, and with sizes that values decide.

Every tensor is a table of three columns and any number of rows, none included. Its elements are small whole numbers,
so that each decision is exact. Beside each node goes what it does in NumPy, which is the reference.
"""

import itertools
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

MAX_DEPTH, MAX_ROWS = 3, 12
FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


class Block:
    """A graph under construction. `tables` are the names that it can read."""

    def __init__(self, rng, names, tables, kinds, depth=0):
        self.rng, self.names, self.tables, self.depth = rng, names, list(tables), depth
        self.nodes, self.steps, self.kinds = [], [], kinds

    def add(self, op, meaning, *inputs, count=1, **attributes):
        """`meaning` takes the operands' arrays, or for a node with graphs all that are known."""
        inputs, outputs = list(map(self.name, inputs)), [next(self.names) for _ in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, name=outputs[0], **attributes))
        self.steps.append((op in ("If", "Loop"), meaning, inputs, outputs))
        return outputs[0] if count == 1 else outputs

    def name(self, x):
        if isinstance(x, str):
            return x
        array = np.asarray(x, np.float32 if np.asarray(x).dtype.kind == "f" else None)
        return self.add("Constant", lambda: array, value=numpy_helper.from_array(array))

    def run(self, known, outputs):
        known = dict(known)
        for has_graphs, meaning, inputs, names in self.steps:
            results = meaning(known) if has_graphs else meaning(*[known[name] for name in inputs])
            known |= zip(names, results if has_graphs or names[1:] else [results], strict=True)
        return [known[name] for name in outputs]

    def graph(self, inputs, outputs):
        infos = [[helper.make_tensor_value_info(*each) for each in side] for side in (inputs, outputs)]
        return helper.make_graph(self.nodes, next(self.names), *infos)

    def fill(self, count):
        for _ in range(count):
            kinds = self.kinds + NESTED * (4 if self.depth < MAX_DEPTH else 0)
            self.tables.append(self.rng.choice(kinds)(self, self.table()))
        return self

    def inner(self, *tables):
        return Block(self.rng, self.names, [*self.tables, *tables], self.kinds, self.depth + 1).fill(
            self.rng.randint(0, 2)
        )

    def table(self):
        return self.tables[-1 - min(int(self.rng.expovariate(0.7)), len(self.tables) - 1)]

    def result(self):
        return self.add("Identity", np.copy, self.table())

    # Parts.

    def rows(self, x):
        return self.add("Shape", lambda x: np.int64(x.shape[:1]), x, end=1)

    def total(self, x):
        return self.add("ReduceSum", lambda x, _: x.sum(0, keepdims=True), x, [0])

    def small(self, x):
        return self.add("Mod", np.fmod, x, 5.0, fmod=1)

    def column(self, x):
        return self.add("Gather", lambda x, at: x[:, at], x, self.rng.randrange(3), axis=1)

    def mask(self, x):
        return self.add("Greater", np.greater, self.column(x), float(self.rng.randint(-3, 3)))

    def number(self, low, high):
        """In a vector of one. It comes from a size or from values."""
        x = self.table()
        if self.rng.random() < 0.3:
            whole = self.rows(x)
        else:
            whole = self.add("Cast", np.int64, self.column(self.total(x)), to=INT)
        return self.add("Add", np.add, self.add("Mod", np.mod, whole, high - low + 1), low)

    def scalar(self, vector):
        return self.add("Squeeze", lambda x, _: x[0], vector, [0])

    def condition(self):
        return self.scalar(self.add("Greater", np.greater, self.number(0, 2), self.rng.randint(0, 1)))

    def short(self, x):
        return self.add("Slice", lambda x, *_: x[:MAX_ROWS], x, [0], [MAX_ROWS], [0])

    # Statements.

    def product(self, x):
        weights = np.float32([self.rng.choices(range(-2, 3), k=3) for _ in range(3)])
        return self.small(self.add("MatMul", np.matmul, x, weights))

    def shifted(self, x):
        return self.small(self.add("Add", np.add, x, self.total(self.table())))

    def joined(self, x):
        return self.short(self.add("Concat", lambda *xs: np.concatenate(xs), x, self.table(), axis=0))

    def compressed(self, x):
        mask, negated = self.mask(x), self.add("Neg", np.negative, x)
        parts = [self.add("Compress", lambda x, mask: x[mask], each, mask, axis=0) for each in (x, negated)]
        return self.small(self.add("Mul", np.multiply, *parts))

    def found(self, x):
        at = self.add("NonZero", lambda mask: np.int64(np.nonzero(mask)), self.mask(x))
        return self.add("Gather", lambda x, at: x[at], x, self.scalar(at))

    def widened(self, vector):
        column = self.add("Unsqueeze", lambda x, _: x[:, None], vector, [1])
        return self.small(self.add("Mul", np.multiply, column, [1.0, -1.0, 2.0]))

    def distinct(self, x):
        return self.widened(self.add("Unique", lambda x: np.unique(x) + 0, self.add("Abs", np.abs, self.column(x))))

    def largest(self, x):
        k = self.add("Min", np.minimum, self.number(0, 4), self.rows(x))
        return self.add("TopK", lambda x, k: (-np.sort(-x, 0)[: k[0]], None), x, k, count=2, axis=0)[0]

    def sliced(self, x):
        step, start, end = self.rng.choice([1, 1, 2]), self.number(-3, 3), self.number(-2, 8)
        return self.add("Slice", lambda x, start, end, *_: x[start[0] : end[0] : step], x, start, end, [0], [step])

    def padded(self, x):
        pads = self.add(
            "Concat", lambda *xs: np.concatenate(xs), self.number(0, 2), [0], self.number(0, 1), [0], axis=0
        )
        return self.add("Pad", lambda x, pads, fill: np.pad(x, [pads[::2], (0, 0)], constant_values=fill), x, pads, 1.0)

    def counted(self, _):
        numbers = self.add("Range", np.arange, self.scalar(self.number(-2, 2)), self.scalar(self.number(0, 4)), 1)
        return self.widened(self.add("Cast", np.float32, numbers, to=FLOAT))

    def tiled(self, x):
        counts = self.add("Concat", lambda *xs: np.concatenate(xs), [1], self.number(0, 2), axis=0)
        return self.short(self.add("Reshape", np.reshape, self.add("Tile", np.tile, x, counts), [-1, 3]))

    def resized(self, x):
        halves = self.add("Cast", np.float32, self.number(1, 4), to=FLOAT)
        scales = self.add(
            "Concat", lambda *xs: np.concatenate(xs), self.add("Div", np.divide, halves, 2.0), [1.0], axis=0
        )

        def meaning(x, _, scales):
            return x[np.int64(np.arange(int(len(x) * scales[0])) // scales[0])]

        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.short(self.add("Resize", meaning, x, np.float32([]), scales, **options))

    def branch(self, _):
        holds, blocks = self.condition(), [self.inner(), self.inner()]
        results = [[block.result(), block.result()] for block in blocks]
        then, otherwise = (block.graph([], [(x, FLOAT, None) for x in own]) for block, own in zip(blocks, results))

        def meaning(known):
            return blocks[int(not known[holds])].run(known, results[int(not known[holds])])

        *others, last = self.add("If", meaning, holds, count=2, then_branch=then, else_branch=otherwise)
        self.tables += others
        return last

    def loop(self, x):
        count = self.scalar(self.number(-1, 3)) if self.rng.random() < 0.8 else self.name(self.rng.randint(0, 2))
        start, other = self.condition() if self.rng.random() < 0.3 else self.name(True), self.table()
        number, going, *carried = itertools.islice(self.names, 4)
        body = self.inner(*carried)
        more = body.condition() if self.rng.random() < 0.4 else body.add("Identity", np.copy, going)
        row = body.add(
            "Add", np.add, body.scalar(body.total(body.table())), body.add("Cast", np.float32, number, to=FLOAT)
        )
        results = [more, body.result(), body.result(), body.small(row)]

        def meaning(known):
            values, rows, is_going = [known[x], known[other]], [], known[start]
            while is_going and len(rows) < known[count]:
                given = {number: np.int64(len(rows)), going: np.True_, **dict(zip(carried, values))}
                is_going, *values, row = body.run(known | given, results)
                rows.append(row)
            return [*values, np.float32(rows).reshape(-1, 3)]

        inputs = [(number, INT, []), (going, BOOL, []), *[(name, FLOAT, None) for name in carried]]
        graph = body.graph(inputs, list(zip(results, [BOOL, FLOAT, FLOAT, FLOAT], [[], None, None, [3]])))
        outputs = self.add("Loop", meaning, count, start, x, other, count=3, body=graph)
        outputs = self.rng.sample(outputs, 3)
        self.tables += outputs[:2]
        return outputs[2]


NESTED = [Block.branch, Block.loop]
PLAIN = [
    *(Block.product, Block.shifted, Block.joined, Block.joined, Block.compressed, Block.found, Block.distinct),
    *(Block.largest, Block.sliced, Block.padded, Block.counted, Block.tiled, Block.resized),
]


def random_control(seed, without=()):
    """The model, and some calls: each the inputs and the outputs that they must give."""
    rng = random.Random(seed)
    block = Block(rng, (f"v{n}" for n in itertools.count()), ["x", "z"], [x for x in PLAIN if x not in without]).fill(
        rng.randint(1, 4)
    )
    outputs = [block.add("Identity", np.copy, name) for name in block.tables[-2:]]
    rows = [rng.choice([name, name, 1, 4]) for name in ("n", "m")]
    inputs = [(name, FLOAT, [size, 3]) for name, size in zip("xz", rows)]
    graph = block.graph(inputs, [(name, FLOAT, None) for name in outputs])
    calls, numbers = [], np.random.default_rng(seed)
    for _ in range(8):
        sizes = [size if isinstance(size, int) else rng.choice([0, 1, 2, 5, 9]) for size in rows]
        feeds = {name: numbers.integers(-4, 5, (size, 3)).astype(np.float32) for name, size in zip("xz", sizes)}
        calls.append((feeds, block.run(feeds, outputs)))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9), calls
