"""The emulator's counts against patterns worked out on paper, and the default kernels by those counts."""

import pytest

import tilewright as tw
from benchmarks.gpu_cases import OPERATORS
from tests.targets.cuda.assembled import EMULATOR, needs_ptxas
from tilewright import te
from tilewright.runtime.model import first_program
from tilewright.tools.profile.gpu import examine


def counted(s, tensors):
    [code] = first_program(tw.compile(tensors, EMULATOR, schedule=s, log=False)).kernels.values()
    return examine(code)


def bind(stage, blocks, threads):
    stage.bind(blocks, te.thread_axis("blockIdx.x"))
    stage.bind(threads, te.thread_axis("threadIdx.x"))


@pytest.mark.parametrize(("stride", "sectors"), [(1, 4), (2, 8), (16, 32)])
def test_a_warp_takes_the_sectors_that_its_lanes_touch(stride, sectors):
    a = te.placeholder((320 * stride,), name="a")
    b = te.compute((320,), lambda i: a[i * stride] + 1, name="b")
    s = tw.create_schedule(b.op)
    bind(s[b], *s[b].split(b.op.axis[0], 32))
    found = counted(s, [a, b])
    assert (found.transactions, found.useful_share) == (10 * (sectors + 4), 8 / (sectors + 4))


@pytest.mark.parametrize(("padded", "conflicts"), [(False, 31 * 32 * 3), (True, 0)])
def test_a_column_of_a_tile_lies_in_one_bank_unless_it_is_padded(padded, conflicts):
    a = te.placeholder((3, 32, 32), name="a")
    b = te.compute(a.shape, lambda n, i, j: a[n, j, i], name="b")
    s = tw.create_schedule(b.op)
    tile = s[s.cache_read(a, "shared", [b])]
    bind(s[b], b.op.axis[0], b.op.axis[2])
    tile.compute_at(s[b], b.op.axis[0])
    tile.bind(tile.op.axis[2], te.thread_axis("threadIdx.x"))
    if padded:
        tile.storage_align(tile.op.axis[1], 32, 1)
    found = counted(s, [a, b])
    assert (found.bank_conflicts, found.useful_share, found.moved_bytes) == (conflicts, 1, 2 * a.nbytes)


@needs_ptxas
@pytest.mark.full
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", ["matmul", "attention", "matvec", "layer-norm"])
def test_a_default_kernel_wastes_little(name, architecture):
    model = tw.compile(**OPERATORS[name].source(), target=f"cuda:{architecture},emulate=true", log=False)
    [found] = map(examine, first_program(model).kernels.values())
    print(found)
    assert (found.spilled_bytes, found.bank_conflicts) == (0, 0) and found.useful_share >= 0.9
