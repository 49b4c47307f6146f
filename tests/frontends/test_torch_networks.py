"""Whole layers: they match eager PyTorch, and reach the passes in the form that those expect."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tests.frontends.torch_models import Function, assert_same, check, imported_operators, normal

attention = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_attention_with_masks_scales_and_shared_heads():
    def variants(q, k, v, allowed):
        return {
            "causal": attention(q, k, v, is_causal=True, scale=0.3),
            "bool mask": attention(q, k, v, allowed),
            "float mask": attention(q, k, v, torch.where(allowed, q[0, 0, :, :1], -math.inf)),
            "grouped": attention(q, k[:, :2], v[:, :2], enable_gqa=True),
        }

    allowed = normal(3, 5) > -0.5
    allowed[1] = False
    inputs = normal(2, 4, 3, 8), normal(2, 4, 5, 8, seed=1), normal(2, 4, 5, 8, seed=2), allowed
    assert not check(variants, *inputs)(*inputs)["bool mask"][:, :, 1].any()


def test_projections_merge_and_attention_is_one_kernel():
    layers = [nn.Linear(32, 32) for _ in range(3)]

    def block(x):
        return attention(*[layer(x).unflatten(-1, (2, 16)).transpose(1, 2) for layer in layers], is_causal=True)

    assert check(block, normal(1, 16, 32), layers=layers).report.kernels == 2


def test_a_residual_block_is_not_traced_twice_and_fuses(monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    layers = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 1))
    layers[1].running_mean.normal_()

    def block(x):
        y = layers(x)
        y += x
        return y.relu_()

    assert check(block, normal(1, 8, 4, 4), layers=[layers]).report.kernels == 2


def test_fused_operators_survive_the_decomposition_of_others():
    def block(x):
        x = F.rms_norm(F.layer_norm(F.gelu(F.glu(x)), (4,)), (4,))
        return attention(x, x, x)

    operators = imported_operators(Function(block), normal(1, 2, 3, 8))
    assert operators[-8:] == ["gelu", "layer_norm", "rms_norm", "transpose", "matmul", "mul", "softmax", "matmul"]


def test_a_write_shows_through_every_view():
    def aliases(x):
        y = x + 1
        view, same = y[0], F.dropout(y, training=False)
        y *= 2
        return view + 0, same + 0

    check(aliases, normal(2, 3))


def test_recurrent_layers():
    layers = [
        nn.LSTM(3, 4, 2, batch_first=True, dropout=0.5),
        nn.GRU(3, 4, bidirectional=True),
        nn.RNN(3, 4, bias=False),
    ]
    check(
        lambda x, h: [layers[0](x), layers[1](x, h), layers[2](x[0])], normal(2, 3, 3), normal(2, 3, 4), layers=layers
    )


@pytest.mark.full
def test_an_lstm_with_projections_and_a_transformer():
    layers = [nn.LSTM(8, 6, proj_size=2), nn.Transformer(8, 2, 1, 1, 16, batch_first=True)]
    check(lambda x: [layers[0](x), layers[1](x, x[:, :2])], normal(2, 3, 8), layers=layers)


def test_values_may_decide_shapes_and_branches():
    def staged(x):
        chosen = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        return chosen[x > 0.5], x.nonzero(), x * (x > 0).sum().item(), (x < 0).sum().item()

    module, x = Function(staged), normal(2, 3).round()
    model = tw.compile(module, example_inputs=x, log=False)
    for each in (x, -x, x * 0):
        assert_same(model(each), module(each))


@pytest.mark.full
def test_loops():
    from torch._higher_order_ops import map, while_loop

    def loops(x):
        [grown] = while_loop(lambda y: y.abs().sum() < 100, lambda y: (y * 2 + x,), (x.clone(),))
        return grown, map(lambda row, other: row * other.sum(), x, grown)

    check(loops, normal(2, 3))


def test_regions_without_gradients_or_autocast():
    def regions(x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = x @ x
        return y + 1

    check(regions, normal(3, 3))


@pytest.mark.parametrize(
    "lookup", [lambda x, i: F.embedding(i, x), lambda x, i: x.gather(0, i[None]), lambda x, i: x[i * 2, i * 0]]
)
def test_an_index_out_of_range_is_an_error(lookup):
    model = check(lookup, normal(3, 2), torch.tensor([1, 0]))
    for wrong in (-2, 3):
        with pytest.raises(tw.ExecutionError, match="out of range"):
            model(normal(3, 2), torch.tensor([wrong, 0]))
