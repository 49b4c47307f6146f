"""`torch.cond`, `while_loop`, `.item()` and sizes that values decide, from a saved file and against eager PyTorch."""

import numpy as np
import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tests.frontends.onnx_models import assert_close


def halved_until_small(x):
    return while_loop(lambda x, n: x.abs().max() > 0.1, lambda x, n: (x / 2, n + 1), (x, torch.tensor(0)))


def first_rows(x):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= x.shape[0])
    return x[:count] * 2, torch.arange(count), x.new_ones(count + 1, 2), count


def nested(x):
    return torch.cond(x.sum() > 0, lambda x: halved_until_small(x)[0].clone(), lambda x: x.cos(), (x,))


FUNCTIONS = {
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x.exp(), lambda x: -x, (x,)),
    "cond on a size": lambda x: torch.cond(x.shape[0] > 3, lambda x: x.exp(), lambda x: -x, (x,)),
    "cond of two sizes": lambda x: torch.cond(x.sum() > 0, lambda x: x.repeat(2, 1), lambda x: x[:1].clone(), (x,)),
    "while": halved_until_small,
    "nested": nested,
    "map": lambda x: map_rows(lambda row: row.cumsum(0), x),
    "item": first_rows,
    "float item": lambda x: (x * x.max().item(), x.sum().item()),
    "bool item": lambda x: (x + 1, (x.sum() > 0).item()),
    "mask": lambda x: (x[x[:, 0] > 0] @ x.T).sum(0),
    "nonzero": lambda x: (x > 0).nonzero() + 1,
    "unique": lambda x: x.round().abs().unique(return_counts=True),
    "runs": lambda x: (x > 0).long().unique_consecutive(return_inverse=True, return_counts=True),
    "tail": lambda x: x[(x[:, 0] > 0).sum().item() - 1 :] + 1,
    "repeats": lambda x: x.repeat_interleave((x[:, 0] > 0).long() * 2, 0),
    "bincount": lambda x: x.flatten().abs().long().bincount(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_file_serves_all_sizes_and_values(name, tmp_path):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: FUNCTIONS[name](x)})()
    program = torch.export.export(module, (torch.randn(4, 3),), dynamic_shapes=[{0: Dim("n", min=2)}])
    tw.compile(program, log=False).save(tmp_path / "m.twm")
    model, generator = tw.load(tmp_path / "m.twm"), torch.Generator().manual_seed(0)
    for rows, shift in ((2, 5), (3, -5), (9, 0), (5, 1)):
        x = torch.randn(rows, 3, generator=generator) + shift
        found = model.run({model.inputs[0].name: x.numpy()})
        for ours, theirs in zip(found, tree_leaves(module(x)), strict=True):
            assert_close(ours, np.asarray(theirs), 1e-5, 1e-5)
