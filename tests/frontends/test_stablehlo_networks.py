"""Networks as JAX writes them give its results, in the kernels that other frameworks' networks get."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.jax_models import NETWORKS, cnn, transformer_block
from benchmarks.reference import relative_error
from tests.frontends.stablehlo_models import check, compiled, export, imported, normal
from tilewright.relay_like.passes.pipeline import passes_at, run_passes
from tilewright.targets import parse_target

VIEWS = ("reshape", "slice", "transpose")


def kernels(function, x):
    """The operators in each, less the views that it has absorbed."""
    *_, (_, graph) = run_passes(imported(export(function, x)), passes_at(2), parse_target("cpu", 1))
    return [
        " ".join(each.op for each in node.body.nodes if each.op not in VIEWS) if node.body else node.op
        for node in graph.nodes
    ]


def test_a_cnn_with_channels_last():
    forward, weights, x = cnn(16, (8, 16), blocks=1)
    check(function := partial(forward, weights), x)
    residual = ["conv add relu", "conv add add relu"]
    tail = ["conv add relu", "conv add", "conv add add relu", "reduce_mean", "matmul add"]
    assert kernels(function, x) == ["conv add relu max_pool", *residual, *tail]


@pytest.mark.parametrize(
    ("library", "attention"), [(False, "matmul softmax matmul"), (True, "matmul mul where softmax matmul")]
)
def test_a_transformer_block(library, attention):
    forward, weights, x = transformer_block(6, 16, 2, library)
    check(function := partial(forward, weights), x)
    mlp = ["layer_norm", "matmul add gelu", "matmul add add"]
    assert kernels(function, x) == ["layer_norm", "matmul add", attention, "matmul add add", *mlp]


def test_no_transposes_stay_around_a_padding_or_a_concatenation():
    def function(x):
        def conv(x, seed):
            layouts = ("NHWC", "HWIO", "NHWC")
            return lax.conv_general_dilated(
                x, normal(3, 3, x.shape[3], 8, seed=seed) / 9, (1, 1), "VALID", None, None, layouts
            )

        joined = jnp.concatenate([jax.nn.relu(conv(x, 0)), conv(x, 1)], -1)
        return conv(jnp.pad(joined, [(0, 0), (1, 0), (2, 1), (0, 0)]), 2).max((1, 2))

    check(function, x := normal(2, 6, 5, 3))
    assert kernels(function, x) == ["conv relu", "conv", "concat", "conv", "reduce_max"]


def flax_layer_norm(x):
    mean, squares = x.mean(-1), lax.square(x).mean(-1)
    mean, variance = mean[..., None], jnp.maximum(0.0, squares - lax.square(mean))[..., None]
    return (x - mean) * (lax.rsqrt(variance + 1e-6) * normal(12).reshape(1, 1, 12)) + normal(1, 1, 12, seed=1)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (flax_layer_norm, "layer_norm"),
        (lambda x: x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * normal(12), "rms_norm"),
        (jax.nn.log_softmax, "log_softmax"),
        (partial(jax.nn.softmax, axis=1), "softmax"),
    ],
)
def test_formulas_become_one_operator(function, op):
    check(function, x := normal(2, 3, 12))
    assert kernels(function, x) == [op]


def test_what_only_resembles_a_mean_or_a_variance_stays_as_it_is():
    def function(x):
        mixed = (x * x).mean(0) - x.mean(1) ** 2
        return x.sum(0) / 3, mixed, jax.nn.relu((x * x.T).mean(0)), (x * x).mean(0) - x.T.mean(0) ** 2

    check(function, normal(4, 4))


@pytest.mark.full
@pytest.mark.parametrize("name", NETWORKS)
def test_the_benchmarks_networks(name):
    forward, weights, x = NETWORKS[name]()
    expected = [np.asarray(jax.jit(forward)(weights, x))]
    assert relative_error([compiled(export(partial(forward, weights), x))(x)], expected) < 1e-4
    assert relative_error([compiled(export(forward, weights, x))(weights, x)], expected) < 1e-4


@pytest.mark.full
def test_on_the_gpu_emulator():
    for forward, weights, x in (cnn(16, (8, 16), blocks=1), transformer_block(6, 16, 2, library=True)):
        check(partial(forward, weights), x, target="cuda:sm_90,emulate=true", tolerance=1e-4)
