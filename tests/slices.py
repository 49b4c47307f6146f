"""Sweeps of which CI runs a slice, and `make test-full` all."""

import pytest


def seeds(quick, whole):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(quick, whole))]
