"""Random ONNX models at O0 and O2, against ONNX Runtime with its optimisations off."""

import pytest

from tests.random_onnx.models import random_sample

QUICK, WHOLE, CHUNK = 30, 2000, 50


def check(seed):
    try:
        random_sample(seed).check()
    except Exception as error:
        error.add_note(f"To minimise it: python -m tests.random_onnx {seed}")
        raise


@pytest.mark.parametrize("seed", range(QUICK))
def test_a_slice(seed):
    check(seed)


@pytest.mark.full
@pytest.mark.parametrize("first", range(0, WHOLE, CHUNK))
def test_the_sweep(first):
    errors = []
    for seed in range(first, first + CHUNK):
        try:
            check(seed)
        except Exception as error:
            errors.append(error)
    if errors:
        raise ExceptionGroup(f"{len(errors)} of {CHUNK} models fail", errors)
