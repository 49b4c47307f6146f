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


def check_saved(function, folder, *inputs, layers=()):
    """Also after saving and loading. The function may write to its inputs, which no step of ours may do."""
    module, before = Function(function, *layers), [x.clone() for x in inputs]
    model = tw.compile(module, example_inputs=inputs, log=False)
    model.save(folder / "model.twm")
    expected = module(*[x.clone() for x in inputs])
    assert_same(model(*inputs), expected)
    assert_same(pytree.tree_leaves(tw.load(folder / "model.twm")(*inputs)), pytree.tree_leaves(expected))
    torch.testing.assert_close(list(inputs), before, rtol=0, atol=0, equal_nan=True)
    return model


def mixture(family, **options):
    """A small language model of transformers with experts, and random weights."""
    import transformers  # Importing it takes seconds, and few tests need it.

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{family}Config")(**sizes | options, use_cache=False, initializer_range=0.1)
    torch.manual_seed(0)
    return getattr(transformers, f"{family}ForCausalLM")(config).eval()


def imported_operators(module, *inputs):
    source = open_source(module, inputs)
    return [node.op for node in source.for_values(static_shapes(source.inputs)).whole_graph().nodes]
