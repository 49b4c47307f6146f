"""A built kernel as a PyTorch operator."""

from unittest import mock

import pytest
import torch

import tilewright as tw
from tilewright import te
from tilewright.frontends.pytorch import CONVERTERS


@pytest.fixture(scope="module")
def differences():
    n = te.var("n")
    A = te.placeholder((n, 4), name="A")
    D = te.compute((n - 1, 4), lambda i, j: A[i + 1, j] - A[i, j], name="D")
    S = te.compute((n,), lambda i: A[i, 0] > 0, name="S")
    return tw.torch_operator(tw.build(tw.create_schedule([D, S]), [D, A, S]), "twtest::differences")


def sample(rows):
    return torch.randn(4, rows, generator=torch.Generator().manual_seed(rows)).T


def check(function):
    for x in map(sample, (3, 9)):
        torch.testing.assert_close(tuple(function(x)), (x.diff(dim=0), x[:, 0] > 0))


def test_eagerly(differences):
    check(differences)
    check(torch.ops.twtest.differences)
    with pytest.raises(tw.InputError, match="size 5 where 4"):
        differences(torch.ones(3, 5))
    with pytest.raises(tw.InputError, match="float64"):
        differences(sample(3).double())


def test_exported_with_a_dynamic_size(differences):
    class Net(torch.nn.Module):
        def forward(self, x):
            return differences(x)

    check(torch.export.export(Net(), (sample(5),), dynamic_shapes=[{0: torch.export.Dim("n", min=3)}]).module())


@pytest.mark.full
def test_compiled(differences):
    check(torch.compile(lambda x: differences(x), backend="aot_eager", fullgraph=True, dynamic=True))


def test_with_a_converter_it_keeps_a_models_dynamic_shapes(differences):
    class Net(torch.nn.Module):
        def forward(self, x):
            return differences(x)[0]

    def convert(b, x):
        later, earlier = (b.slice(x, starts=(start, 0), sizes=(x.shape[0] - 1, 4)) for start in (1, 0))
        return b.sub(later, earlier), None

    exported = torch.export.export(Net(), (sample(5),), dynamic_shapes=[{0: torch.export.Dim("n", min=3)}])
    with mock.patch.dict(CONVERTERS):
        tw.torch_converter("twtest::differences")(convert)
        model = tw.compile(exported)
    assert not model.specialised
    torch.testing.assert_close(model(sample(7)), sample(7).diff(dim=0))


def test_a_size_as_an_argument():
    n = te.var("n")
    R = te.compute((n,), lambda i: i * 2, name="R")
    kernel = tw.build(tw.create_schedule(R), [n, R])
    torch.testing.assert_close(tw.torch_operator(kernel, "twtest::evens")(3), torch.tensor([0, 2, 4]))
    with pytest.raises(tw.OptionError, match="does not follow"):
        tw.torch_operator(tw.build(tw.create_schedule(R), [R]), "twtest::unknown")
    with pytest.raises(tw.OptionError, match="two identifiers"):
        tw.torch_operator(kernel, "evens")
