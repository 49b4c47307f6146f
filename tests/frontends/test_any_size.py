"""What a converter cannot do with a symbolic size is refused in our words. Any other error is a bug, and shows."""

import math

import numpy as np
import pytest

from tilewright.frontends.any_size import import_for_any_size
from tilewright.frontends.folding import shape_of
from tilewright.frontends.function import Function
from tilewright.frontends.symbolic.integers import NeedsFixedSizes
from tilewright.frontends.symbolic.size_facts import SizeFacts
from tilewright.runtime.ports import Port

PORTS = (Port("x", ("n",), "float32"),)
NEED_A_NUMBER = {
    "range": range,
    "bits": lambda n: n.bit_length(),
    "shift": lambda n: 1 << n,
    "mask": lambda n: n & 7,
    "round": round,
    "root": math.sqrt,
    "ufunc": np.sqrt,
    "zeros": np.zeros,
    "array": lambda n: np.array([n], np.int64),
    "compared with an array": lambda n: np.arange(3) == n,
    "times a float": lambda n: np.float32(2) * n,
    "number or list": lambda n: n if isinstance(n, int) else sum(n),
    "by zero": lambda n: n // 0,
    "counted condition": lambda n: 1 + (n > 4),
    "condition as an index": lambda n: (1, 2)[n > 4],
}


def imported(count):
    def build(b, inputs):
        return [b.arange(count=count(*shape_of(inputs[0])))]

    return import_for_any_size(Function(PORTS, build, ("y",)), SizeFacts(PORTS, {}))


@pytest.mark.parametrize("name", NEED_A_NUMBER)
def test_what_needs_a_number_asks_for_fixed_sizes(name):
    with pytest.raises(NeedsFixedSizes):
        imported(NEED_A_NUMBER[name])


def test_numpy_integers_compute_with_a_size():
    graph = imported(lambda n: np.int64(2) * n + (np.int32(3) + n) + (np.int64(0) <= n) + (np.array(-1) == n))
    assert str(graph.outputs[0].type) == "int64[n * 3 + 4]"


@pytest.mark.parametrize("error", [AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError])
def test_a_bug_is_not_taken_for_a_need_of_fixed_sizes(error):
    def fail(_):
        raise error

    with pytest.raises(error):
        imported(fail)
