"""The node tests that ship with the `onnx` package, unmodified. Each passes, or is refused and listed as such.

After adding an operator, run the whole sweep with REFRESH_GOLDEN=1 to rewrite the list.
"""

import os
import random
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import tilewright as tw
from tests.frontends.onnx_models import assert_close

REFUSED_FILE = Path(__file__).with_name("onnx_refused_cases.txt")
REFUSED = set(REFUSED_FILE.read_text().split())
INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
ELEMENT_TYPES = {getattr(TensorProto, name) for name in ("BOOL", *INTEGERS, "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE")}
SAMPLED = 60
# Values decide a rank in these, or a window's size or step, or a table. All others are one program.
BY_VALUES = ("test_affine_grid", "test_col2im", "test_stft", "test_melweightmatrix")


@pytest.fixture(scope="module")
def every_case():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Those of Bernoulli store what NumPy's generator drew.
        return sorted((each for each in collect_testcases(None) if "bernoulli" not in each.name), key=lambda x: x.name)


@pytest.fixture(scope="module")
def cases(every_case):
    return list(filter(in_scope, every_case))


def in_scope(case):
    graph = case.model.graph
    return all(node.domain in ("", "ai.onnx") for node in graph.node) and all(
        port.type.tensor_type.elem_type in ELEMENT_TYPES for port in (*graph.input, *graph.output)
    )


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def inverse_transform(x, axis=1):
    spectrum = np.fft.ifft(x.astype("float64") @ [1, 1j], axis=int(axis))
    return np.stack([spectrum.real, spectrum.imag], -1).astype(x.dtype)


def causal_attention(*operands):
    q, k, v = (x.astype("float64") for x in operands)
    weights = np.tril(np.exp(q @ k.mT / np.sqrt(q.shape[-1])))
    return (weights / weights.sum(-1, keepdims=True) @ v).astype(operands[0].dtype)


# These miss their stored results, and are held, at the same tolerance, to results that are worked out in float64.
# The transforms store 1.9e-7 where the answer is 0, and allow 1e-7, so that the exact answer fails too. The expanded
# attention rounds to float16 after each node, as its types demand, and its stored result was rounded at other places:
# 2 of its 192 elements are two steps of float16 apart, where the tolerance allows one.
EXACT = {
    **dict.fromkeys(("test_dft_inverse", "test_dft_inverse_opset19"), inverse_transform),
    "test_attention_4d_causal_fp16_expanded": causal_attention,
}


def outcome(case):
    """One of "passed" and "refused", or what went wrong."""
    try:
        model = tw.compile(case.model, threads=2, log=False)
        if ((first := model._first) is None or first.question) and not case.name.startswith(BY_VALUES):
            return f"it cannot be saved: {first.question if first else model.specialised}"
        for inputs, expected in case.data_sets:
            expected = [EXACT[case.name](*inputs)] if case.name in EXACT else expected
            results = model.run({port.name: as_array(x) for port, x in zip(case.model.graph.input, inputs)})
            for result, wanted in zip(results, map(as_array, expected), strict=True):
                # These are the tolerances of onnx's own runner.
                rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
                assert_close(result, wanted, rtol, case.atol)
    except tw.UnsupportedError:
        return "refused"
    except Exception as error:
        if "training mode is not supported" in str(error):  # That is an input, so the run finds it.
            return "refused"
        return f"{type(error).__name__}: {error}"
    return "passed"


def check(outcomes, refused=REFUSED):
    wrong = [f"{name}: {found}" for name, found in outcomes.items() if found != ("passed", "refused")[name in refused]]
    assert not wrong, "\n".join(wrong)


def test_at_most_a_tenth_is_listed_as_refused(cases):
    assert sum(case.name in REFUSED for case in cases) <= len(cases) / 10


def test_a_sample(cases):
    check({case.name: outcome(case) for case in random.Random(0).sample(cases, SAMPLED)})


def test_the_standards_bodies_compute_in_float32(cases):
    check({case.name: outcome(case) for case in cases if case.name == "test_attention_4d_causal_fp16"})


def test_those_listed_are_refused(cases):
    check({case.name: outcome(case) for case in cases if case.name in REFUSED})


def test_other_types_and_domains_are_refused(every_case):
    outcomes = {case.name: outcome(case) for case in every_case if not in_scope(case)}
    check(outcomes, {name for name, found in outcomes.items() if found != "passed"})


@pytest.mark.full
def test_every_case(cases):
    outcomes = {case.name: outcome(case) for case in cases}
    if os.environ.get("REFRESH_GOLDEN"):
        REFUSED_FILE.write_text("".join(f"{name}\n" for name, found in outcomes.items() if found == "refused"))
    check(outcomes, set(REFUSED_FILE.read_text().split()))
