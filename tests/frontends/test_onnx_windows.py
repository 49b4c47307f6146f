"""Transposed convolution, pooling and their relatives, against PyTorch and ONNX Runtime."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import tilewright as tw
from tests.frontends.onnx_models import floats, make_model, node, one_node, run_node
from tests.frontends.onnx_sweeps import check, seeds
from tilewright.frontends.onnx import OnnxModel
from tilewright.relay_like.passes.fold_batch_norm import fold_batch_norm


@pytest.mark.parametrize("seed", seeds(3, 80))
def test_random_transposed_convolutions(seed):
    pick = random.Random(seed).choice
    rank, groups = pick([1, 2, 2, 3]), pick([1, 1, 2, 3])
    sizes, kernel, strides, dilations = (
        [pick(options) for _ in range(rank)] for options in ([3, 4, 7], [1, 2, 3, 4], [1, 2, 2, 3, 4], [1, 1, 2, 3])
    )
    pads, extra = [pick([0, 1]) for _ in range(2 * rank)], [pick(range(stride)) for stride in strides]
    x = floats(pick([1, 2]), groups * pick([1, 2, 8]), *sizes)
    weights = floats(x.shape[1], pick([1, 3, 16]), *kernel) / 2
    bias = floats(weights.shape[1] * groups)
    whole = getattr(functional, f"conv_transpose{rank}d")(
        *map(torch.from_numpy, (x, weights, bias)), strides, 0, extra, groups, dilations
    )
    crop = [slice(before, size - after) for before, after, size in zip(pads, pads[rank:], whole.shape[2:])]
    nodes = [
        node(
            "ConvTranspose",
            "x w b",
            "t",
            strides=strides,
            dilations=dilations,
            pads=pads,
            group=groups,
            output_padding=extra,
        ),
        node("Relu", "t"),
    ]
    feeds, constants = {"x": x}, {"b": bias}
    pick([feeds, constants, constants])["w"] = weights
    check(make_model(nodes, feeds, constants), feeds, [whole[(..., *crop)].relu()])


@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "VALID"},
        {"output_shape": [8, 8]},
        {"output_shape": [8, 9], "auto_pad": "SAME_UPPER"},
        {"output_shape": [10, 13]},
    ],
    ids=str,
)
def test_pads_that_follow_from_the_shape(attributes):
    check(*one_node("ConvTranspose", floats(1, 2, 4, 5), floats(2, 3, 3, 4), strides=[2, 2], **attributes), levels=[2])


def test_same_padding_is_negative_if_the_stride_exceeds_the_kernel():
    result = run_node("ConvTranspose", np.float32([[[1, 2]]]), np.float32([[[3]]]), strides=[3], auto_pad="SAME_UPPER")
    assert result.tolist() == [[[3, 0, 0, 6, 0, 0]]]


def test_output_padding_is_read():
    options = {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}
    assert run_node("ConvTranspose", floats(1, 1, 28, 28), floats(1, 1, 3, 3), **options).shape == (1, 1, 56, 56)


def test_an_infinity_reaches_only_its_own_window():
    result = run_node("ConvTranspose", np.float32([[[1, np.inf, 1]]]), np.float32([[[1, 2, 3]]]), strides=[2])
    assert result.tolist() == [[[1, 2, np.inf, np.inf, np.inf, 2, 3]]]


def test_batch_norm_folds_into_a_grouped_transposed_convolution():
    nodes = [
        node("ConvTranspose", "x w b", "t", strides=[2, 2], group=2),
        node("BatchNormalization", "t scale shift mean variance"),
    ]
    statistics = dict(zip(["b", "scale", "shift", "mean", "variance"], abs(floats(5, 6)) + 0.5))
    feeds = {"x": floats(1, 4, 3, 3)}
    model = make_model(nodes, feeds, {"w": floats(4, 3, 2, 2), **statistics})
    assert [each.op for each in fold_batch_norm(OnnxModel.load(model).to_graph({})).nodes] == ["conv_transpose", "add"]
    check(model, feeds)


@pytest.mark.parametrize(
    ("kernel", "stride", "pad", "extra"), [(2, 2, 0, 0), (4, 2, 1, 0), (3, 2, 1, 1), (3, 2, 0, 0), (3, 1, 1, 0)]
)
def test_between_convolutions(kernel, stride, pad, extra):
    nodes = [
        node("Conv", "x v", "a"),
        node("ConvTranspose", "a w", "b", strides=[stride] * 2, pads=[pad] * 4, output_padding=[extra] * 2),
        node("Conv", "b v"),
    ]
    feeds = {"x": floats(1, 32, 7, 9)}
    weights = {"v": floats(32, 32, 1, 1) / 6, "w": floats(32, 32, kernel, kernel) / 12}
    check(make_model(nodes, feeds, weights), feeds, levels=[2])


@pytest.mark.parametrize(("filters", "groups"), [(1, 32), (3, 1), (2, 2)])
def test_few_filters_in_a_group(filters, groups):
    nodes = [
        node("Conv", "x v", "a"),
        node("ConvTranspose", "a w", "b", strides=[2, 2], pads=[1] * 4, group=groups),
        node("Relu", "b", "c"),
        node("GlobalMaxPool", "c"),
    ]
    feeds = {"x": floats(1, 8, 7, 9)}
    check(make_model(nodes, feeds, {"v": floats(32, 8, 1, 1), "w": floats(32, filters, 4, 4) / 12}), feeds, levels=[2])


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_col2im(seed):
    pick = random.Random(seed).choice
    sizes, kernel, dilations, pads, strides = (
        [pick(options), pick(options)] for options in ([7, 8, 11], [1, 2, 3], [1, 2], [0, 1, 2], [1, 2, 3, 4])
    )
    x = floats(*functional.unfold(torch.zeros(2, 3, *sizes), kernel, dilations, pads, strides).shape)
    expected = functional.fold(torch.from_numpy(x), sizes, kernel, dilations, pads, strides)
    options = {"dilations": dilations, "pads": pads * 2, "strides": strides}
    check(*one_node("Col2Im", x, np.int64(sizes), np.int64(kernel), **options), [expected])


def random_pool(seed):
    pick, rank = random.Random(seed).choice, seed % 3 + 1
    choices = {"kernel_shape": [2, 3], "strides": [1, 2], "dilations": [1, 2]}
    options = {name: [pick(values) for _ in range(rank)] for name, values in choices.items()}
    options |= {"pads": [pick([0, 1]) for _ in range(2 * rank)], "ceil_mode": pick([0, 1])}
    return floats(2, 3, *(8, 7, 6)[:rank]), options


@pytest.mark.parametrize("seed", seeds(5, 12))
def test_max_pool_indices_with_ties(seed):
    x, options = random_pool(seed)
    check(*one_node("MaxPool", x.round(), outputs="y indices", storage_order=seed // 3 % 2, **options))


def test_max_pool_indices_never_point_at_padding():
    x = np.float32([[[-np.inf, -np.inf, np.nan, 5]]])
    model, feeds = one_node("MaxPool", x, outputs="y indices", kernel_shape=[2], pads=[1, 1])
    check(model, feeds, [np.float32([[[-np.inf, -np.inf, np.nan, np.nan, 5]]]), np.int64([[[0, 0, 2, 2, 3]]])])


@pytest.mark.parametrize("seed", seeds(2, 9))
def test_lp_pools(seed):
    (x, options), p = random_pool(seed), (seed + seed // 3) % 3 + 1
    check(*one_node("LpPool", x, p=p, **options))
    expected = (abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)
    check(*one_node("GlobalLpPool", x, p=p), [expected], levels=[2])


def test_a_dilated_average_counts_its_overhang_as_padding():
    options = {"kernel_shape": [2], "strides": [2], "dilations": [2], "ceil_mode": 1, "count_include_pad": 1}
    assert run_node("AveragePool", np.float32([[[1, 2, 3, 4]]]), **options).tolist() == [[[2, 1.5]]]


def test_batch_norm_in_training():
    x, parameters = floats(4, 3, 5) + 10, abs(floats(4, 3))
    check(*one_node("BatchNormalization", x, *parameters, outputs="y mean variance", training_mode=1, momentum=0.7))


def test_batch_norm_for_each_feature():
    x, (scale, bias, mean, variance) = floats(2, 3, 5), abs(floats(4, 3, 5))
    expected = (x - mean) / np.sqrt(variance + 0.5) * scale + bias
    check(*one_node("BatchNormalization", x, scale, bias, mean, variance, opset=7, spatial=0, epsilon=0.5), [expected])


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "cause"),
    [
        ("ConvTranspose", [floats(3, 1, 2)], {}, "2 channels, and the weights expect 3"),
        ("ConvTranspose", [floats(2, 1, 2)], {"group": 4}, "4 groups"),
        ("ConvTranspose", [floats(2, 1, 2)], {"pads": [3, 3]}, "crop all"),
        ("ConvTranspose", [floats(2, 1, 2), floats(2)], {}, "the bias"),
        ("Col2Im", [np.int64([3, 3]), np.int64([1, 2])], {}, "6 blocks"),
        ("LpPool", [], {"kernel_shape": [2], "p": 0}, "must be positive"),
    ],
)
def test_refusals(op, operands, attributes, cause):
    with pytest.raises(tw.ModelError, match=cause):
        run_node(op, floats(1, 2, 4), *operands, **attributes)
