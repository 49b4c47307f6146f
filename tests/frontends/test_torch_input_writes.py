"""A module may write to its inputs. It reads what it wrote, and the caller's arrays stay as they were."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.frontends.dynamic_models import one_build
from tests.frontends.torch_models import Function, assert_same, check_saved, normal


def test_a_relu_in_place_as_the_first_layer(tmp_path):
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(5, 3)), normal(4, 5)
    model, array = check_saved(net, tmp_path, x, layers=[net]), x.numpy().copy()
    model(array)
    np.testing.assert_array_equal(array, x.numpy())


def test_writes_show_through_views_and_in_returned_inputs(tmp_path):
    def writes(x, y, unread):
        row, before = x[0], x * 2
        x[:, 1:] += y
        torch.mul(row[1:], 3, out=y)
        unread.zero_()
        return x, row, before, y + 1

    check_saved(writes, tmp_path, normal(2, 4), normal(3, seed=1), normal(2))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        x.relu_()
        self.total += x.sum(0)
        return x.mul_(self.total)


@pytest.mark.parametrize("is_pure", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_file_with_state_and_dynamic_shapes(is_pure, tmp_path):
    program = torch.export.export(Accumulator(), (normal(4, 3),), dynamic_shapes=({0: Dim.DYNAMIC},))
    torch.export.save(program.run_decompositions() if is_pure else program, tmp_path / "m.pt2")
    model, module = one_build(tmp_path / "m.pt2", tmp_path), Accumulator()
    for rows in (4, 2, 9):
        x = normal(rows, 3, seed=rows)
        assert_same(model(x), module(x.clone()))
        assert torch.equal(x, normal(rows, 3, seed=rows))


@pytest.mark.full
def test_a_module_with_state_and_a_write_under_no_grad():
    inner, twin = Accumulator(), Accumulator()
    model = tw.compile(Function(torch.no_grad()(inner.forward), inner), example_inputs=normal(4, 3), log=False)
    for seed in range(3):
        assert_same(model(normal(4, 3, seed=seed)), twin(normal(4, 3, seed=seed)))
