"""Comparing compiled modules with eager PyTorch. Exporting is slow, so one module holds many cases."""

import torch
from torch.utils import _pytree as pytree

import tilewright as tw
from tilewright.driver.opening import open_source
from tilewright.driver.sources import static_shapes

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class Function(torch.nn.Module):
    """A function of the inputs as a module, which holds the layers that it uses."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_same(actual, expected):
    """In structure, types, dtypes, shapes and values. Every leaf that differs is named."""
    (found, found_tree), (wanted, wanted_tree) = pytree.tree_flatten(actual), pytree.tree_flatten_with_path(expected)
    assert found_tree == wanted_tree
    failures = []
    for ours, (path, theirs) in zip(found, wanted):
        try:
            if isinstance(theirs, torch.Tensor):
                limit = TOLERANCES.get(theirs.dtype, 0)
                torch.testing.assert_close(ours, theirs.detach(), rtol=limit, atol=limit, equal_nan=True)
            else:
                assert (type(ours), ours) == (type(theirs), theirs)
        except (AssertionError, TypeError) as error:
            failures.append(f"{pytree.keystr(path)}: {error}")
    assert not failures, "\n".join(failures)


def check(function, *inputs, layers=(), core=False):
    """With `core`, the program is first decomposed to the core ATen operators."""
    module = Function(function, *layers)
    if core:
        model = tw.compile(torch.export.export(module, inputs).run_decompositions(), log=False)
    else:
        model = tw.compile(module, example_inputs=inputs, log=False)
    assert_same(model(*inputs), module(*inputs))
    return model


def imported_operators(module, *inputs):
    source = open_source(module, inputs)
    return [node.op for node in source.for_values(static_shapes(source.inputs)).whole_graph().nodes]
