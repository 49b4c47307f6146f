"""What cannot be compiled is refused with its cause, and users can add what is missing."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.frontends.torch_models import Function, check, normal
from tilewright.frontends.pytorch import CONVERTERS, is_supported


@torch.library.custom_op("tilewright_tests::shifted", mutates_args=())
def shifted(x: torch.Tensor, by: float = 1.0, twice: bool = False) -> torch.Tensor:
    return x + by * (1 + twice)


shifted.register_fake(lambda x, by=1.0, twice=False: torch.empty_like(x))


@pytest.fixture(autouse=True)
def own_table():
    before = dict(CONVERTERS)
    yield
    CONVERTERS.clear()
    CONVERTERS.update(before)


def compiled(module):
    return tw.compile(module, example_inputs=normal(2, 3), log=False)


def test_every_converter_names_an_operator_that_exists():
    for name in [name for name in CONVERTERS if name.startswith("aten.")]:
        _, op, overload = name.split(".")
        assert overload in getattr(torch.ops.aten, op).overloads(), name


def test_all_unsupported_operators_are_listed_at_once():
    with pytest.raises(tw.UnsupportedError, match="Function uses 3 operators") as caught:
        compiled(Function(lambda x: shifted(shifted(x)).lgamma() + torch.poisson(x)))
    for expected in ("aten.lgamma.default", "aten.poisson.default", '2 nodes, first "shifted"'):
        assert expected in str(caught.value)


@pytest.mark.parametrize("operator", [shifted, "tilewright_tests::shifted", torch.ops.tilewright_tests.shifted])
def test_users_convert_their_own_operators(operator):
    tw.torch_converter(operator)(lambda b, x, by: b.add(x, by))
    check(lambda x: shifted(x, 2.5), normal(2, 3))


def test_an_argument_that_is_not_read_must_have_its_default():
    tw.torch_converter(shifted)(lambda b, x, by: b.add(x, by))
    program = torch.export.export(Function(lambda x: shifted(x, twice=True).cfloat().sin().real.lgamma()), (normal(2),))
    reasons = [is_supported(node) for node in program.graph.nodes]
    assert reasons[:2] == [None, "the argument twice=True is not supported"]
    assert "complex64" in reasons[-4]
    assert reasons[-2] == "it has no converter"
    with pytest.raises(tw.UnsupportedError, match="twice=True"):
        tw.compile(program)


def test_a_converter_that_slips_is_caught():
    tw.torch_converter(shifted)(lambda b, x: b.reduce_sum(x, axes=(0,)))
    with pytest.raises(tw.ModelError, match=r"converts to float32\[3\], but the program has float32\[2, 3\]"):
        compiled(Function(shifted))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.Dropout(inplace=True), nn.BatchNorm1d(3)])
def test_training_mode_is_refused(layer):
    with pytest.raises(tw.UnsupportedError, match=r"call \.eval\(\)"):
        compiled(nn.Sequential(nn.Linear(3, 3), layer))


def test_changing_the_shape_of_an_input_is_refused():
    with pytest.raises(tw.UnsupportedError, match=r"strides of an input in place, with aten\.t_"):
        compiled(Function(lambda x: x.relu_().t_() + 1))


def test_a_failure_to_trace_keeps_its_cause():
    with pytest.raises(tw.ModelError, match=r"torch\.export cannot trace it") as caught:
        compiled(nn.Linear(4, 4))
    assert isinstance(caught.value.__cause__, RuntimeError)


def test_examples_are_for_modules_and_modules_need_them():
    with pytest.raises(tw.OptionError, match="example_inputs="):
        tw.compile(nn.ReLU())
    with pytest.raises(tw.OptionError, match="are for tracing"):
        tw.compile("model.onnx", example_inputs=(normal(1),))


def test_the_table_and_the_compiler_need_no_torch():
    code = "import sys, tilewright as tw; tw.compile, tw.torch_converter; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
