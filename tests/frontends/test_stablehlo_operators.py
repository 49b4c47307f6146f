"""StableHLO's operators, many to a model, against XLA and against the specification's interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.frontends.stablehlo_models import (
    assert_same,
    check,
    check_by_hand,
    compiled,
    export,
    imported,
    integers,
    module,
    normal,
)

EDGES = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, -0.5, 1.5, 2.5, -1, 1, 0.49999997, 1e-4, 27, -3e9], "f")
FULL = pytest.mark.full


def float_functions(x, y):
    unary = "abs neg ceil floor sign sqrt rsqrt cbrt exp expm1 log log1p logistic tanh erf asin acos atan asinh acosh"
    results = [getattr(lax, name)(x) for name in f"{unary} atanh sinh cosh square round".split()]
    results += [function(jnp.clip(x, -30, 30)) for function in (lax.sin, lax.cos, lax.tan)]
    results += [function(x, y) for function in (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min)]
    results += [lax.atan2(x, y), lax.pow(x, y), lax.clamp(y, x, 2 + y), jnp.round(x), jnp.maximum(x, -jnp.inf)]
    tests = [function(x, y) for function in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)]
    return jnp.stack(results), jnp.stack([*tests, lax.is_finite(x), x.astype(bool)]), x.astype("int32")


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        ("float32", 1e-5),
        *[pytest.param(*each, marks=FULL) for each in (("float64", 1e-12), ("float16", 2e-3), ("bfloat16", 2e-2))],
    ],
)
def test_float_functions_at_their_edges(dtype, tolerance):
    with jax.enable_x64(dtype == "float64"), np.errstate(over="ignore"):
        x, y = (each.ravel().astype(dtype) for each in np.meshgrid(EDGES, EDGES))
        check(float_functions, x, y, tolerance=tolerance)


@pytest.mark.parametrize(
    "dtype", ["int32", *[pytest.param(x, marks=FULL) for x in ("int8", "uint16", "uint64", "int64")]]
)
def test_integers_and_bools(dtype):
    def function(x, y):
        binary = "add sub mul div rem max min bitwise_and bitwise_or bitwise_xor shift_left"
        results = [getattr(lax, name)(x, y) for name in f"{binary} shift_right_logical shift_right_arithmetic".split()]
        results += [~x, -x, lax.sign(x), lax.population_count(x), lax.clz(x), x // y, x % 5]
        p, q = x > 1, y < 3
        return jnp.stack(results), jnp.stack([p & q, p | q, p ^ q, ~p, p < q, lax.max(p, q), lax.min(p, q)])

    limits = np.iinfo(dtype)
    values = np.array([0, 1, -1, 7, -7, 2, limits.bits - 1, limits.bits]).astype(dtype)
    values = np.append(values, np.array([limits.min, limits.max], dtype))
    with jax.enable_x64(limits.bits == 64):
        check(function, *(each.ravel() for each in np.meshgrid(values, values)))


def test_bits_of_floats():
    def function(x):
        as_bytes = lax.bitcast_convert_type(x, "uint8")
        rounded = [lax.reduce_precision(x, *bits) for bits in ((5, 10), (8, 7), (4, 3), (8, 23))]
        pairs = lax.bitcast_convert_type(as_bytes.reshape(-1, 2)[::-1], "int16")
        return as_bytes, pairs, lax.bitcast_convert_type(jnp.stack(rounded), "int32")

    check(function, np.append(EDGES, np.array([65519, 65520, 6e-5, 1.00390625, 1.01171875], "f")))


def test_chlo_without_a_converter_is_decomposed(tmp_path):
    def function(x):
        return lax.erf_inv(x), lax.erf(x), lax.top_k(x, 2), lax.square(x)

    x = np.linspace(-0.9, 0.9, 7, dtype="f")
    (path := tmp_path / "m.mlir").write_text(text := jax.jit(function).lower(x).as_text())
    assert "chlo.erf_inv" in text
    assert_same(list(compiled(path)(x)), jax.tree.leaves(function(x)))


@FULL
def test_special_functions_and_random_numbers():
    def function(x, key):
        special = [each(x) for each in (lax.lgamma, lax.digamma, lax.erfc, lax.bessel_i1e, lax.bessel_i0e)]
        return special, lax.nextafter(x, 0 * x), jax.random.bits(key, (5,)), jax.random.normal(key, (3, 2))

    check(function, np.linspace(0.1, 5, 9, dtype="f"), jax.random.key(3), tolerance=1e-4)


def test_moving_elements():
    def function(x, fill):
        return (
            jnp.broadcast_to(x[:, :1], (2, 2, 3, 4)),
            jnp.concatenate([x[:, ::-1, 1::2], x[..., :0], jnp.ones((2, 3, 1))], 2).T,
            lax.pad(x, 7.0, [(1, -1, 0), (-1, 2, 2), (-5, -1, 1)]),
            lax.pad(x, fill, [(0, 0, 1), (2, -4, 0), (1, 1, 0)]),
            lax.broadcasted_iota("int8", (2, 3), 0),
            x[:0] + 1,
            lax.optimization_barrier(x.reshape(6, 4)),
        )

    check(function, normal(2, 3, 4), np.float32(-2))


def test_products():
    weights = normal(5, 4)

    def function(x, y, small):
        return (
            lax.dot_general(x, y, (((3, 0), (1, 2)), ((1,), (3,)))),
            weights @ x[0, 0],
            jnp.einsum("ab,c->cab", x[0, 0], y[0, :, 0, 0]),
            x[0, 0, 0] @ y[0, :, 0, 0],
            lax.dot(small, small.T, preferred_element_type="int32"),
            (small > 0) @ (small.T > 100),
            lax.dot(*[small[:, :3].astype("bfloat16")] * 2, preferred_element_type="float32"),
        )

    check(function, normal(2, 3, 4, 5), normal(6, 5, 2, 3), integers(-128, 128, 3, 9, dtype="int8"))


def test_convolutions():
    def function(x, w):
        def conv(x, w, strides=(1, 1), padding="SAME", layouts=("NHWC", "HWIO", "NHWC"), **options):
            return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layouts, **options)

        return (
            conv(x, w[:, :, :2], (2, 1), [(-1, 2), (0, 1)], rhs_dilation=(1, 2), feature_group_count=2),
            conv(x, w[:, :, :2], padding=[(2, 1), (-1, 3)], lhs_dilation=(2, 3), feature_group_count=2),
            conv(x, w, (2, 2), [(1, 1), (0, 0)], ("NWHC", "HWIO", "CHNW"), lhs_dilation=(2, 1)),
            conv(x, w, batch_group_count=2),
        )

    check(function, normal(2, 5, 6, 4), normal(3, 2, 4, 6))


def test_reductions():
    def function(x, n):
        return (
            [x.sum((0, 2)), x.max(1), x.prod(), n.min(0), (n > 0).all(1), n[:, :0].sum(1), n.mean(1)],
            [x.argmax(1), x.argmin(2), n.argmax(0)],
            lax.reduce(n, 5, lax.add, (1,)),
            lax.reduce(n, 0, lax.bitwise_xor, (0, 1)),
        )

    x = normal(2, 5, 3).round()
    x[0, 1:3, 0], x[1, :, 1] = np.nan, -np.inf
    check(function, x, integers(-3, 4, 3, 5))


def test_any_associative_body_reduces_in_order():
    def function(scales, shifts):
        def composed(first, second):
            return first[0] * second[0], first[1] * second[0] + second[1]

        starts = np.int32(1), np.int32(0)
        return lax.reduce((scales, shifts), starts, composed, (0,))

    scales, shifts = integers(1, 4, 5, 2), integers(-9, 9, 5, 2)
    expected = np.zeros(2, "int32")
    for scale, shift in zip(scales, shifts):
        expected = expected * scale + shift
    assert_same(compiled(export(function, scales, shifts))(scales, shifts)[1], expected)


def test_windows():
    def function(x):
        return (
            lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 1, 1), "SAME"),
            lax.reduce_window(x[0, 0], 0.0, lax.add, (2, 2), (1, 1), [(-1, 2), (1, 0)], (2, 1), (1, 2)),
            lax.reduce_window(x[0, :, 0], jnp.inf, lax.min, (3, 1), (2, 1), "SAME", None, (2, 1)),
            [jnp.cumsum(x, 1), lax.cumprod(x, 2, reverse=True), lax.cummax(x, 1)],
        )

    check(function, x := normal(2, 5, 6, 3))
    assert [node.op for node in imported(export(lambda x: jnp.cumsum(x, 1), x)).nodes] == ["cumulative"]


def test_sorting():
    def function(x, n):
        return jnp.argsort(x), jnp.sort(x, 0, descending=True), lax.sort((n, x, -n), num_keys=2), lax.top_k(x, 4)

    x = np.stack([EDGES, -EDGES[::-1]])
    check(function, x, integers(0, 3, *x.shape))


def test_reads_are_clamped_and_stray_writes_are_dropped():
    def function(x, i):
        patches = lax.GatherDimensionNumbers((0, 2), (1,), (2, 0))
        return (
            [x[i], jnp.take(x, i, 2), jnp.take_along_axis(x[:, :, 0], i[:4, None], 1, mode="clip")],
            lax.gather(x, i.reshape(3, 2), patches, (2, 1, 3), mode="promise_in_bounds"),
            [lax.dynamic_slice(x, (i[1], 1, i[2]), (2, 2, 3)), lax.dynamic_update_slice(x, -x[:2, :, :3], i[:3])],
            [x.at[i].add(1), x.at[:, i[:3], i[3:]].set(x[:, :, 0]), x.at[..., i].max(0.5), x.at[1, 1:].subtract(2)],
            x.at[i[:3]].apply(jnp.exp, unique_indices=True),
        )

    check(function, normal(4, 3, 5), np.array([2, -9, 1 << 30, -1, 2, 4], "int32"))


def test_a_window_that_is_partly_outside_is_dropped_whole():
    def function(x, i, updates):
        return lax.scatter_add(x, i, updates, lax.ScatterDimensionNumbers((1, 2), (), (1, 0)))

    check(function, normal(4, 5), np.array([[-1, 3], [4, 0], [3, 2]], "int32"), normal(3, 2, 2))


def test_what_jax_never_writes(tmp_path):
    body = """
    %turned = stablehlo.broadcast_in_dim %x, dims = [2, 0] : ($x) -> tensor<3x2x2xf32>
    %w = stablehlo.constant dense<[[[1.0, 2.0]], [[3.0, 5.0]]]> : tensor<2x1x2xf32>
    %image = stablehlo.reshape %x : ($x) -> tensor<1x2x3xf32>
    %flipped = stablehlo.convolution(%image, %w) dim_numbers = [b, f, 0]x[i, o, 0]->[b, f, 0],
        window = {reverse = [true]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
        : (tensor<1x2x3xf32>, tensor<2x1x2xf32>) -> tensor<1x1x2xf32>
    %mapped = "stablehlo.map"(%x, %x) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %c = stablehlo.multiply %a, %b : tensor<f32>
        stablehlo.return %c : tensor<f32> }) {dimensions = array<i64: 0, 1>} : ($x, $x) -> $x
    %rows = "stablehlo.gather"(%x, %far) {slice_sizes = array<i64: 1, 3>, dimension_numbers = #stablehlo.gather<
        offset_dims = [0], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}
        : ($x, $far) -> tensor<3x2xf32>
    %chosen = "stablehlo.if"(%p) ({ stablehlo.return %x : $x }, { stablehlo.return %mapped : $x }) : ($p) -> $x
    """
    types = {"turned": "3x2x2xf32", "flipped": "1x1x2xf32", "rows": "3x2xf32", "chosen": "2x3xf32"}
    results = {name: f"tensor<{each}>" for name, each in types.items()}
    check_by_hand(tmp_path, body, results, x=normal(2, 3), far=np.array([1 << 62, 0], "uint64"), p=np.array(False))


def test_the_total_order_of_floats(tmp_path):
    ascending = np.array([-np.nan, -np.inf, -2, -1, -0.0, 0.0, 1, np.inf, np.nan], "f")
    x, y = np.meshgrid(ascending, ascending, indexing="ij")
    body = "%r = stablehlo.compare LT, %x, %y, TOTALORDER : ($x, $y) -> tensor<9x9xi1>"
    (path := tmp_path / "m.mlir").write_text(module(body, {"r": "tensor<9x9xi1>"}, x=x, y=y))
    assert_same(compiled(path)(x, y), np.triu(np.ones((9, 9), bool), 1))


def test_a_scan_and_cheap_branches_are_one_graph():
    weights = normal(4, 4)

    def function(rows, n):
        def step(state, row):
            state = jnp.tanh(state @ weights + row)
            return state, lax.cond(row[0] > 0, jnp.negative, jnp.square, state)

        return lax.scan(step, jnp.zeros(4), rows, reverse=True), lax.switch(n, [jnp.sin, jnp.cos, jnp.exp], rows)

    model = check(function, rows := normal(3, 4), np.int32(1))
    for n in map(np.int32, (-4, 0, 9)):
        assert_same(model(rows, n), jax.jit(function)(rows, n))
    assert "scatter_nd" not in {node.op for node in imported(export(function, rows, n)).nodes}


def test_loops_and_costly_branches_that_depend_on_values():
    weights = normal(4, 4)

    def function(x, n):
        count, y = lax.while_loop(lambda s: jnp.abs(s[1]).max() < 50, lambda s: (s[0] + 1, s[1] * 2), (0, x))
        z = lax.fori_loop(1, n, lambda i, z: z + i, y)
        return count, lax.cond(n > 2, lambda z: z @ weights, lambda z: z, z)

    model = check(function, x := normal(4), np.int32(4))
    assert_same(model(x * 99, np.int32(-1)), jax.jit(function)(x * 99, np.int32(-1)))


@FULL
def test_a_long_scan_and_nested_loops():
    weights = normal(8, 8) / 3

    def function(rows):
        def step(state, row):
            state = lax.fori_loop(0, 2, lambda _, s: jnp.tanh(s @ weights + row), state)
            return state, state

        return lax.scan(step, jnp.zeros(8), rows), lax.scan(step, jnp.ones(8), rows[:0])

    check(function, normal(2000, 8), tolerance=1e-4)
