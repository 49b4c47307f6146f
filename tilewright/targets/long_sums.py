"""The last rule of every target: each long sum of floats runs in blocks, whatever its loops have become."""

from __future__ import annotations

from tilewright.relay_like.patterns import reuses_elements
from tilewright.schedule import Schedule
from tilewright.schedule.constants import is_constant
from tilewright.te.index import product

# In float32 a block of n equal terms, which is the worst case, is off by up to n * 1.5e-8.
BLOCK_TERMS = 64
PRODUCT_BLOCK_TERMS = 512  # A contraction is bound by its arithmetic, so the work between blocks shows more.


def block_long_sums(schedule: Schedule) -> None:
    for stage in schedule.stages:
        if stage.sums_floats and not stage.block_terms:
            terms = PRODUCT_BLOCK_TERMS if reuses_elements(stage.op) else BLOCK_TERMS
            if product(axis.extent for axis in stage.op.reduce_axis).hi > terms and not is_constant(stage):
                stage.sum_in_blocks(terms)
