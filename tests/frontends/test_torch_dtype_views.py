"""`view(dtype)` keeps every bit, whatever the two widths."""

import pytest
import torch
from torch.export import Dim

import tilewright as tw
from tests.frontends.dynamic_models import one_build
from tests.frontends.torch_models import Function, assert_same, check_saved, normal

NUMBERS = [torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16]
NUMBERS += [torch.int32, torch.float32, torch.int64, torch.float64]
BYTES = torch.randint(256, (3, 2048), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
BYTES[0, :8] = 255  # A NaN in every format.


@pytest.mark.parametrize(
    "dtype",
    [x if x in (torch.int8, torch.float32) else pytest.param(x, marks=pytest.mark.full) for x in NUMBERS],
    ids=str,
)
def test_every_pair_of_dtypes(dtype):
    x = BYTES.view(dtype)
    model = tw.compile(Function(lambda x: [x.view(each) for each in NUMBERS]), example_inputs=x, log=False)
    for each, result in zip(NUMBERS, model(x), strict=True):
        assert result.dtype == each
        assert torch.equal(result.view(torch.uint8), BYTES), each


def test_views_of_results_of_bools_and_of_weights(tmp_path):
    def views(x):
        y = x + 1
        y.view(torch.int16)[:, 1::2] &= 0x7FFF
        flags = (x > 0).view(torch.int32)
        return y, flags, flags.view(torch.bool), x[0, 0].view(torch.int32), x[:, :2] + packed.view(torch.float32)

    packed = normal(2).view(torch.uint8).clone()
    check_saved(views, tmp_path, normal(3, 8))


@pytest.mark.full
def test_the_last_axis_may_be_dynamic(tmp_path):
    module = Function(lambda x: (x.view(torch.int8), x.view(torch.int64)))
    dims = (({0: Dim.DYNAMIC, 1: 2 * Dim("pairs", min=2)},),)
    model = one_build(torch.export.export(module, (normal(3, 8),), dynamic_shapes=dims), tmp_path)
    for x in normal(2, 4), normal(5, 38):
        assert_same(model(x), module(x))
