"""Einsum against NumPy, and what it becomes in the graph."""

import random

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import floats, make_model, node, run_model
from tests.frontends.onnx_sweeps import applied, check, seeds
from tilewright.frontends.onnx import OnnxModel
from tilewright.relay_like.passes.fuse_operators import fuse_operators


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ba", [(2, 3)]),
        ("aB, Bc", [(2, 3), (3, 4)]),
        ("iji->j", [(3, 2, 3)]),
        ("iii", [(3, 3, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i...->...", [(3, 2), (1, 2)]),
        ("i,j,->ji", [(2,), (3,), ()]),
        ("bsd,dhk->bhsk", [(2, 3, 4), (4, 2, 5)]),
        ("ab,cd,bc,d->a", [(2, 3), (4, 5), (3, 4), (5,)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_equations(equation, shapes):
    operands = [floats(*shape) for shape in shapes]
    check(*applied("Einsum", *operands, equation=equation), [np.einsum(equation, *operands)], levels=[2])


@pytest.mark.parametrize("seed", seeds(3, 60))
def test_random_equations_on_integers(seed):
    rng = random.Random(seed)
    sizes = {label: rng.choice([1, 2, 3, 5]) for label in "abcde"}
    terms = ["".join(rng.choices("abcde", k=rng.randint(0, 4))) for _ in range(rng.randint(1, 4))]
    labels = sorted(set("".join(terms)))
    equation = ",".join(terms) + "->" + "".join(rng.sample(labels, rng.randint(0, len(labels))))
    operands = []
    for term in terms:
        own = {label: rng.choice([size] * 5 + [1]) for label, size in sizes.items()}
        operands.append(np.asarray(floats(*map(own.get, term)) * 3, "int64"))
    check(*applied("Einsum", *operands, equation=equation), [np.einsum(equation, *operands)])


@pytest.mark.parametrize(
    ("first", "second"), [("bhid,bhjd->bhij", "bhij,bhjd->bhid"), ("bqhd,bkhd->bhqk", "bhqk,bkhd->bhqd")]
)
def test_attention_is_one_kernel(first, second):
    nodes = [
        node("Einsum", "q k", "scores", equation=first),
        node("Softmax", "scores", "weights"),
        node("Einsum", "weights v", equation=second),
    ]
    feeds = dict(zip("qkv", floats(3, 2, 6, 10, 8)))
    model = make_model(nodes, feeds)
    assert len(fuse_operators(OnnxModel.load(model).to_graph({})).nodes) == 1
    check(model, feeds, levels=[2])


@pytest.mark.parametrize(
    ("equation", "cause"),
    [
        ("ij", "1 terms for 2"),
        ("i,jk", "does not fit"),
        ("i1,jk", "must be letters"),
        ("ij,jk->ii", "repeats i"),
        ("ij,jk->z", "no operand has it"),
        ("ij,ik", "i has size 2 in one place, and 3"),
        ("ii,jk", "i has size 2"),
    ],
)
def test_refusals(equation, cause):
    with pytest.raises(tw.ModelError, match=cause):
        run_model(*applied("Einsum", floats(2, 3), floats(3, 4), equation=equation))
