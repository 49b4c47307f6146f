import numpy as np
import pytest

from tilewright.integrations.dynamo.checksums import PAGE, Checksums
from tilewright.runtime.memory import address
from tilewright.targets import parse_target


def watch(*arrays):
    return Checksums([(address(array), array.nbytes) for array in arrays], parse_target("cpu", 2))


def test_every_byte_of_a_run_counts_and_none_beside_it():
    block = np.zeros(4 * PAGE, np.uint8)
    spans = [(1, 3), (5, 5), (7, 2 * PAGE + 50), (3 * PAGE, 4 * PAGE)]
    sums = watch(*(block[start:end] for start, end in spans))
    for at in range(block.size):
        block[at] = 1 << at % 8
        assert sums.changed() == [n for n, (start, end) in enumerate(spans) if start <= at < end], at
        block[at] = 0
    assert sums.changed() == []


@pytest.mark.parametrize(
    "change",
    [np.negative, lambda x: x * 2, lambda x: x[::-1], lambda x: x[:, ::-1], lambda x: np.roll(x, 512, axis=1)],
    ids=["signs", "exponents", "pages swapped", "words swapped", "halves swapped"],
)
def test_changes_that_a_plain_sum_would_miss(change):
    values = np.random.default_rng(0).standard_normal((40, PAGE // 4), np.float32)
    sums = watch(values)
    values[...] = change(values).copy()
    assert sums.changed() == [0]
