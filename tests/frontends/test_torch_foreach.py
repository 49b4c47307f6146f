"""The `_foreach_` operators, against eager PyTorch."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.frontends.dynamic_models import one_build
from tests.frontends.torch_models import Function, assert_same, check_saved, normal

NAMES = sorted(name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::_foreach_"))
NAMES = [name for name in NAMES if not re.fullmatch(r".*out|.*addc.*\.Tensor", name)]  # The latter cannot be exported.
FAMILIES = sorted({name.partition(".")[0].removesuffix("_") for name in NAMES} - {"_foreach_lgamma"})


def test_lists_numbers_and_tensors_as_operands(tmp_path):
    def lists(x, y, n):
        both = [x, y]
        return {
            "lists": torch._foreach_add(both, [y, y], alpha=2),
            "promoted": torch._foreach_mul([x, n], 0.5),
            "numbers": torch._foreach_maximum([x, n], [0.25, 1]),
            "tensor": torch._foreach_div(both, y[0]),
            "base": torch._foreach_pow(2.0, both),
            "factors": torch._foreach_addcmul(both, both, both, [2, -0.5]),
            "norms": torch._foreach_norm(both, 1, dtype=torch.float32),
            "one of them": torch._foreach_sigmoid(both)[1],
        }

    check_saved(lists, tmp_path, normal(2, 3), normal(3, seed=1), torch.arange(4))


def test_an_item_sees_what_earlier_ones_wrote(tmp_path):
    def writes(x, y):
        a = x + 1
        row = a[0]
        torch._foreach_add_([a, y, a], [y, a, y])
        torch._foreach_mul_([row, a], [2, 3])
        return a, y, row

    check_saved(writes, tmp_path, normal(2, 3), normal(2, 3, seed=1))


class Averages(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.peak = torch.zeros(3)

    @torch.no_grad()
    def forward(self, x):
        torch._foreach_lerp_([self.mean, self.peak], [x.mean(0), x.amax(0)], 0.25)
        self.mean.mul_(0.5)
        return torch._foreach_sub([x, x], [self.mean, self.peak])


def test_buffers_become_state():
    model, module = tw.compile(Averages(), example_inputs=normal(4, 3), log=False), Averages()
    for seed in range(3):
        assert_same(model(normal(4, 3, seed=seed)), module(normal(4, 3, seed=seed)))


@pytest.mark.full
def test_a_file_with_dynamic_shapes(tmp_path):
    def clipped(x):
        parts = [x * 2, x[:, 0] + 1]
        torch._foreach_div_(parts, torch.stack(torch._foreach_norm(parts)).norm())
        return tuple(torch._foreach_neg(parts))

    program = torch.export.export(Function(clipped), (normal(4, 3),), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    torch.export.save(program, tmp_path / "m.pt2")
    model = one_build(tmp_path / "m.pt2", tmp_path)
    for x in normal(2, 3), normal(19, 3):
        assert_same(model(x), clipped(x))


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_every_overload(family, tmp_path):
    names = [name for name in NAMES if name.partition(".")[0].removesuffix("_") == family]

    def results(name, x, y):
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        args = []
        for n, each in enumerate(each for each in operator._schema.arguments if not each.kwarg_only):
            kinds = {"List[Tensor]": [x + n / 8, y + n / 8], "List[number]": [0.5, 3], "number": 1.5, "Tensor": x[0, 0]}
            if (kind := str(each.type)) in kinds:
                args.append(kinds[kind])
        return operator(*args) or args[0]

    inputs = normal(3, 3).sigmoid(), normal(2, 2, seed=1).sigmoid()
    check_saved(lambda x, y: {name: results(name, x, y) for name in names}, tmp_path, *inputs)
