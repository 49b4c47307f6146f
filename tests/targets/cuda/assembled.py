"""Checking the PTX of whatever a test runs on the emulator."""

import re
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest

import tilewright as tw
from tilewright.targets.cuda import CudaTarget, ptx
from tilewright.targets.cuda.resources import has_ptxas, run_ptxas

EMULATOR = "cuda:sm_80,emulate=true"
HAS_PTXAS = has_ptxas()
needs_ptxas = pytest.mark.skipif(not HAS_PTXAS, reason="needs ptxas, from the CUDA toolkit")

# Approximations, flushed denormals, and arithmetic with no rounding mode, which the driver may contract. A function
# that is only declared would have to come from the toolkit.
# The exception is the exponential of attention's weights, which are then rounded to 16 bits.
_FORBIDDEN = re.compile(r"(?<!ex2)\.approx|\.full|(?<!ex2\.approx)\.ftz|\b(?:add|sub|mul|mad)\.b?f\d+|\.extern \.func")


class Usage(NamedTuple):
    """The most that any function of a module needs."""

    registers: int
    stack_bytes: int
    spilled_bytes: int


def checked_ptx(module, architecture):
    text = ptx.to_ptx(module, architecture)
    assert not _FORBIDDEN.findall(text)
    return text


def assemble(text, architecture):
    report = run_ptxas(text.replace(re.findall(r"\.target sm_\d+", text)[0], f".target sm_{architecture}"))
    assert "Performance Loss" not in report, report
    patterns = r"Used (\d+) registers", r"(\d+) bytes stack frame", r"(\d+) bytes spill stores"
    return Usage(*[max(map(int, re.findall(pattern, report)), default=0) for pattern in patterns])


@contextmanager
def also_as_ptx(*architectures, ptxas_every=1):
    """Each module that is compiled meanwhile also becomes PTX, and some go through ptxas, if it is installed."""
    modules, compile_module = [], CudaTarget.compile

    def compile_both(target, source):
        if source.launches:
            for architecture in architectures or [target.gpu.architecture]:
                text = checked_ptx(source.text, architecture)
                if HAS_PTXAS and len(modules) % ptxas_every == 0:
                    assemble(text, architecture)
            modules.append(source.text)
        return compile_module(target, source)

    with mock.patch.object(CudaTarget, "compile", compile_both):
        yield modules


@contextmanager
def compiling_for_the_emulator(*architectures, ptxas_every=10):
    """Makes it the default of `tw.compile`, so that tests and references that were written for the CPU serve here."""
    with also_as_ptx(*architectures, ptxas_every=ptxas_every) as modules:
        with mock.patch.object(tw, "compile", partial(tw.compile, target=EMULATOR)):
            yield
        assert modules, "nothing was compiled for the GPU"
