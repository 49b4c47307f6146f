"""The cost features of GPU schedules, against counts worked out on paper."""

import pytest

import tilewright as tw
from tilewright import te
from tilewright.targets.cuda import features
from tilewright.targets.cuda.hardware import KNOWN_GPUS


def described(s):
    values = features.describe(s, KNOWN_GPUS["sm_80"])
    assert len(values) == features.COUNT
    return features.Launch(*[2**x - 1 for x in values[: len(features.Launch._fields)]])


def bind(stage, **axes):
    for name, axis in axes.items():
        stage.bind(axis, te.thread_axis(name.replace("_", "Idx.")))


@pytest.mark.parametrize(("by_rows", "share"), [(False, 1), (True, 1 / 8)])
def test_a_warp_that_strides_uses_an_eighth_of_each_sector(by_rows, share):
    x = te.placeholder((64, 64))
    y = te.compute(x.shape, lambda i, j: x[i, j] + 1)
    s, (i, j) = tw.create_schedule(y), y.op.axis
    bind(s[y], block_x=j if by_rows else i, thread_x=i if by_rows else j)
    assert described(s).coalescing == pytest.approx(share)


@pytest.mark.parametrize(("padding", "conflicts"), [(0, (32 + 1) / 2), (1, 1)])
def test_a_transposing_tile_conflicts_unless_it_is_padded(padding, conflicts):
    x = te.placeholder((64, 64))
    y = te.compute(x.shape, lambda i, j: x[j, i])
    s = tw.create_schedule(y)
    tile = s[s.cache_read(x, "shared", [y])]
    io, jo, ii, ji = s[y].tile(*y.op.axis, 32, 32)
    bind(s[y], block_y=io, block_x=jo, thread_y=ii, thread_x=ji)
    tile.compute_at(s[y], jo)
    bind(tile, thread_y=tile.op.axis[0], thread_x=tile.op.axis[1])
    tile.storage_align(tile.op.axis[0], 32, padding)
    found = described(s)
    assert found.conflicts == pytest.approx(conflicts)
    assert (found.threads, found.blocks) == pytest.approx((1024, 4))
    assert found.occupancy == pytest.approx(0.5)  # 34 registers for each of 1024 threads leave room for one block.
