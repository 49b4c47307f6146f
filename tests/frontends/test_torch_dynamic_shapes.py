"""Programs with dynamic shapes: compiled once, saved, and held to eager PyTorch at other sizes."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import tilewright as tw
from tests.frontends.dynamic_models import one_build
from tests.frontends.torch_models import Function, assert_same, normal

IMAGES = [(2, 4, 12, 10), (1, 4, 1, 1), (3, 4, 7, 2), (1, 4, 2, 19)]
HALVED = [(2, 4, 12, 10), (1, 4, 3, 3), (3, 4, 7, 20)]  # An export assumes that no half of a size is 1.
ROWS = [(2, 6, 8), (1, 1, 8), (3, 2, 8), (1, 37, 8)]
torch.manual_seed(0)
CONV, SPREAD = nn.Conv2d(4, 8, 3, 2, 1), nn.ConvTranspose2d(4, 4, 4, 2, 1)
NORM, LSTM = nn.GroupNorm(2, 4), nn.LSTM(8, 5, batch_first=True)


def exported(function, shape, axes, layers=()):
    module = Function(function, *layers)
    dims = ((dict.fromkeys(axes, Dim.DYNAMIC),),)
    return module, torch.export.export(module, (normal(*shape),), dynamic_shapes=dims)


def windows(x):
    return CONV(x), F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), SPREAD(x)


def whole_images(x):
    pools = F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_max_pool2d(x, 1)
    return *pools, NORM(x), F.pixel_shuffle(x, 2), F.pad(x, (1, 2, 0, 1), "replicate"), x.flatten(2).flip(2)


def scaled(x):
    options = [{"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}]
    return [F.interpolate(x, scale_factor=factor, **each) for each in options for factor in (2, 3)]


def sized(x):
    small = F.avg_pool2d(x, 3, 2, 1)
    modes = ("nearest", "nearest-exact", "bilinear", "bicubic")
    return [F.interpolate(y, size, mode=mode) for mode in modes for y, size in ((small, x.shape[2:]), (x, (5, 4)))]


def masks(x):
    length = x.shape[1]
    scores = (x @ x.mT).masked_fill(torch.ones(length, length, dtype=torch.bool).triu(1), -math.inf)
    heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
    return scores.softmax(-1), F.scaled_dot_product_attention(heads, heads, heads, is_causal=True), torch.eye(length)


def pieces(x):
    padded = F.pad(x, (0, 0, 0, -x.shape[1] % 4))
    parts = x[:, -1], x[:, :1].repeat(1, x.shape[1], 2), torch.cat([x, x], 1)[:, 1:], x.cumsum(1), x.argmax(1)
    return *parts, padded, torch.einsum("bnc,bmc->bm", x, x), x.sort(1).values, x.roll(1, 1)


def floats_of_sizes(x):
    length = x.shape[1]
    return x / length, x * length**-0.5, x * (1 / (length + 1)), x.var(1, correction=0), torch.arange(length) / length


def sizes_as_arguments(x):
    length = x.shape[1]
    ranges = torch.arange(length, -length, -1.0), torch.arange(0.25, length / 2, 0.5), torch.arange(length, 0, -0.75)
    return *ranges, x.abs() ** (1 / length), x.add(x, alpha=length)


def diagonals(x):
    wide = F.pad(x, (0, 0, 1, 1, 1, 1))  # An export assumes that no diagonal has one element.
    below = wide.diagonal(-1, 0, 1)
    return x.diagonal(0, 0, 1), below, wide.diagonal_scatter(below * 2, -1, 0, 1)


@pytest.mark.parametrize(
    ("function", "shapes", "axes"),
    [
        (scaled, IMAGES, (0, 2, 3)),
        (floats_of_sizes, ROWS, (0, 1)),
        (sizes_as_arguments, ROWS, (0, 1)),
        (diagonals, ROWS, (0, 1)),
        pytest.param(windows, HALVED, (0, 2, 3), marks=pytest.mark.full),
        pytest.param(whole_images, IMAGES, (0, 2, 3), marks=pytest.mark.full),
        pytest.param(sized, HALVED, (0, 2, 3), marks=pytest.mark.full),
        pytest.param(masks, ROWS, (0, 1), marks=pytest.mark.full),
        pytest.param(pieces, ROWS, (0, 1), marks=pytest.mark.full),
        pytest.param(lambda x: LSTM(x)[0], [(2, 3, 8), (1, 3, 8), (7, 3, 8)], (0,), marks=pytest.mark.full),
    ],
)
def test_one_build_serves_all_sizes(function, shapes, axes, tmp_path):
    module, program = exported(function, shapes[0], axes, (CONV, SPREAD, NORM, LSTM))
    model = one_build(program, tmp_path)
    assert model is not None
    for shape in shapes:
        x = normal(*shape)
        assert_same([torch.from_numpy(y) for y in model.run({model.inputs[0].name: x.numpy()})], _listed(module(x)))


def _listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


@pytest.mark.full
def test_guards_may_compare_floats_and_many_sizes():
    def halves(x):
        return F.interpolate(x, scale_factor=0.5, mode="bilinear"), F.pixel_unshuffle(x, 2)

    module, program = exported(halves, (2, 4, 12, 20), (0, 2, 3))
    x = normal(3, 4, 8, 10)
    for options in ({}, {"shapes": {"inputs_0": x.shape}}):
        model = tw.compile(program, log=False, **options)
        assert not model.specialised
        assert_same(model(x), module(x))


def test_a_mask_that_broadcasts_selects_by_the_real_sizes():
    module, program = exported(lambda x: x.masked_select(x[..., :1] > 0), ROWS[0], (0, 1))
    model = tw.compile(program, log=False)
    assert not model.specialised
    assert_same(model(normal(3, 2, 8)), module(normal(3, 2, 8)))
