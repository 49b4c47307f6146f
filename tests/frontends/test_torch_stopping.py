"""What PyTorch stops on stops the compiled model too."""

import pytest
import torch
from torch.nn import functional

import tilewright as tw
from tests.frontends.torch_models import Function, assert_same, check, normal

TABLE = normal(5, 4)


def everything(floor, trunc, rest, fmod, asserted, repeats, ids, rows, columns, places, classes, shifted, *more):
    """Exporting is slow, so one module has an input for each way to fail."""
    torch._assert_async((asserted > 0).all(), "all are positive")
    added, unpooled, offsets, mask = more
    numbers = torch.tensor([7, -7])
    return (
        numbers // floor,
        torch.div(numbers, trunc, rounding_mode="trunc"),
        9 % rest,
        torch.fmod(numbers, fmod),
        torch.repeat_interleave(numbers, repeats, output_size=3),
        functional.embedding(ids, TABLE),
        TABLE.index_select(1, rows),
        TABLE.gather(1, columns[None]),
        TABLE.scatter(0, places[:, None], 1.0),
        functional.one_hot(classes, 3),
        functional.embedding(shifted - 1, TABLE),
        TABLE.index_add(1, added, TABLE[:, :2], alpha=2),
        functional.max_unpool1d(TABLE[None, :2, :2], unpooled.expand(1, 2, 2), 2),
        functional.embedding_bag(torch.tensor([1, 2, 3]), TABLE, offsets - 1),
        TABLE[0].masked_scatter(torch.arange(4) > mask[1], TABLE[1, :2]),
    )


FAILURES = [
    *[(name, 0, "integer division by zero") for name in ("floor", "trunc", "rest", "fmod")],
    ("asserted", 0, 'the assertion "all are positive" fails'),
    ("repeats", 3, "the numbers of repeats do not add up to output_size"),
    *[("ids", at, f"index {at} is out of range for axis 0 of size 5") for at in (-2, 5, 9)],
    ("rows", -1, "index -1 is out of range for axis 1 of size 4"),
    ("columns", -3, "index -3 is out of range for axis 1 of size 4"),
    ("places", -1, "index -1 is out of range for axis 0 of size 5"),
    ("classes", -1, "index -1 is out of range for an axis of size 3"),
    ("shifted", 9, "index 8 is out of range for axis 0 of size 5"),
    ("shifted", 0, "index 5, or a negative one, is out of range for axis 0 of size 5"),
    ("added", -1, "index -1 is out of range for axis 1 of size 4"),
    ("unpooled", 4, "index 4 is out of range for axis 2 of size 4"),
    ("offsets", 9, "the offsets must start at 0, and lie within the indices"),
    ("mask", 0, "the mask selects more elements than the source has"),
]
NAMES = list(dict.fromkeys(name for name, _, _ in FAILURES))


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Function(everything), tuple(torch.tensor([1, 2]) for _ in NAMES))


@pytest.mark.parametrize(("target", "opt_level"), [("cpu", 0), ("cpu", 2), ("cuda:sm_80,emulate=true", 1)])
def test_it_stops_where_pytorch_does(program, target, opt_level, tmp_path):
    tw.compile(program, target, opt_level=opt_level, log=False).save(tmp_path / "m.twm")
    model, good = tw.load(tmp_path / "m.twm"), [torch.tensor([1, 2]) for _ in NAMES]
    for name, value, text in FAILURES:
        bad = [torch.tensor([1, value]) if each == name else x for each, x in zip(NAMES, good)]
        with pytest.raises((RuntimeError, IndexError)):
            everything(*bad)
        with pytest.raises(tw.ExecutionError, match=f"^{text} in nodes? .* '{model.inputs[NAMES.index(name)].name}'$"):
            model(*bad)
    assert_same(model(*good), everything(*good))


def test_binary_cross_entropy_takes_only_probabilities():
    def losses(x, target):
        weights = {"none": None, "mean": TABLE[0].abs(), "sum": None}
        return [functional.binary_cross_entropy(x, target, weight, reduction=how) for how, weight in weights.items()]

    good = {"input": torch.tensor([0, 1e-9, 0.7, 1]), "target": torch.tensor([1, 0, 0.2, 0])}
    model = check(losses, *good.values())
    for name, value in [("input", -0.1), ("input", 1.1), ("input", torch.nan), ("target", 2.0)]:
        bad = (good | {name: torch.tensor([0.5, value, 0.5, 0.5])}).values()
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            losses(*bad)
        with pytest.raises(tw.ExecutionError, match=f"elements of the {name} must lie between 0 and 1"):
            model(*bad)
