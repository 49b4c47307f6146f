"""Quantised networks give the same bytes with every dot product and every schedule."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tests.emulated import needs_emulator, run_emulated
from tests.kernels import assert_equal
from tests.quantized_networks import Network, random_network
from tests.relay_like.test_layouts_and_places import planned
from tests.slices import seeds
from tests.targets.byte_tiles import SIGNS, byte_operands, byte_product
from tests.targets.test_precision import ERRORS, error, layer
from tilewright import te
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.planning.kernels import extract_kernels
from tilewright.targets import parse_target
from tilewright.targets.cpu import dot_steps, hardware, intrinsics
from tilewright.targets.llvm_ir.assembler import Assembler
from tilewright.targets.lowered import default_schedule


@pytest.fixture
def emulate_vnni(monkeypatch):
    """A switch that makes the host take VNNI's path, with `vpdpbusd` written out as Intel's manual defines it."""
    lanes, call, used = hardware.host().integer_lanes, Assembler.call, []
    if lanes < 8:
        pytest.skip("needs AVX2")

    def written_out(asm, name, result, *args, **options):
        if "vpdpbusd" not in name and "vpdpwssd" not in name:
            return call(asm, name, result, *args, **options)
        used.append(name)
        (total, first, second), (widen, depth) = args, ("zext", 4) if "vpdpbusd" in name else ("sext", 2)
        products = asm.binary("mul", asm.convert(widen, first, "int32"), asm.convert("sext", second, "int32"))
        for k in range(depth):
            total = asm.binary("add", total, asm.pick(products, range(k, depth * lanes, depth)))
        return total

    def switch():
        intrinsics.int8_dot.cache_clear()
        monkeypatch.setattr(Assembler, "call", written_out)
        monkeypatch.setattr(hardware.Cpu, "dot_depth", 4)
        monkeypatch.setitem(dot_steps.BYTE_STEPS, (4, lanes), (dot_steps._add_fours_vnni, None))
        return used

    yield switch
    intrinsics.int8_dot.cache_clear()


def outputs(model, feeds):
    return tw.compile(model, log=False).run(feeds)[0]


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_emulated_vnni_is_exact(left, right, emulate_vnni):
    used, (x, y) = emulate_vnni(), byte_operands(5, 70, 19, left, right)
    assert_equal(tw.compile(byte_product(x, y), log=False)(x, y), x.astype(np.int32) @ y.astype(np.int32))
    assert used


@pytest.mark.parametrize(("precision", "instruction"), [("int16", "vpdpwssd"), ("int8", "vpdpbusd")])
def test_narrowed_floats_on_emulated_vnni(precision, instruction, emulate_vnni):
    used, (source, feeds) = emulate_vnni(), layer()
    [found] = tw.compile(source, precision=precision, log=False).run(feeds)
    assert error(found, outputs(source, feeds)) < ERRORS[precision] and instruction in used[0]


@pytest.mark.parametrize("seed", seeds(2, 40))
def test_networks_on_emulated_vnni(seed, emulate_vnni):
    model, feeds = random_network(seed)
    expected = outputs(model, feeds)
    emulate_vnni()
    assert_equal(outputs(model, feeds), expected)


@needs_emulator
@pytest.mark.parametrize("seed", seeds(2, 40))
def test_networks_on_emulated_neon(seed):
    model, feeds = random_network(100 + seed)
    assert_equal(run_emulated(model, feeds, threads=(2,))[0], outputs(model, feeds))


@pytest.mark.parametrize("seed", seeds(3, 150))
def test_networks_on_random_schedules(seed, decide_at_random):
    model, feeds = random_network(200 + seed)
    expected = outputs(model, feeds)
    decide_at_random(seed)
    assert_equal(outputs(model, feeds), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_the_largest_products_do_not_saturate(dtype):
    b, limits = GraphBuilder(), np.iinfo(dtype)
    x, weights = np.full((9, 64), limits.max, dtype), np.tile(np.int8([127, -128]), (64, 8))
    graph = b.finish(b.integer_matmul(b.input("x", x.shape, dtype), weights, np.array(limits.min, dtype)))
    assert_equal(tw.compile(graph, log=False)(x), np.tile(np.int32([2_072_640, -2_088_960]), (9, 8)))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86-64-v3", "vpmaddwd\t%ymm"),
        ("x86-64-v4", "vpmaddwd\t%zmm"),
        ("alderlake", "{vex}\tvpdpbusd\t%ymm"),
        ("cascadelake", "vpdpbusd\t%zmm"),
        ("neoverse-n1", "sdot\tv"),
    ],
)
def test_a_convolution_uses_the_dot_product_of_its_cpu(target, instruction, tmp_path):
    net = Network(0, (1, 32, 8, 8))
    weights = net.node("DequantizeLinear", np.ones((32, 32, 3, 3), np.int8), np.float32(0.01))
    model, _ = net.finish(net.quantized(net.node("Conv", net.input[0], weights, pads=[1] * 4), (1, 32, 8, 8)))
    tw.compile(model, f"cpu:{target}", log=False, dump_ir=tmp_path)
    assembly = "".join(path.read_text() for path in tmp_path.rglob("*.s"))
    assert instruction in assembly and "vpmaddubsw" not in assembly


@pytest.mark.parametrize("extreme", [False, True])
def test_winograd_is_exact_on_bytes(extreme):
    b, rng = GraphBuilder(), np.random.default_rng(0)
    x, weights = rng.integers(0, 256, (1, 64, 13, 14), np.uint8), rng.integers(-128, 128, (48, 64, 3, 3), np.int8)
    if extreme:
        x, weights = np.full_like(x, 255), np.full_like(weights, -128)
    y = b.input("x", x.shape, "uint8")
    graph = b.finish(
        b.max_pool(b.integer_conv(b.maximum(y, 1), weights, np.uint8(0), pads=[(1, 1)] * 2), kernel=(1, 1))
    )
    [task] = [t for t in extract_kernels(planned(graph), 2).tasks.values() if "conv" in t.name]
    assert "winograd" in default_schedule(task, parse_target("cpu:x86-64-v3", 2)).trace.replace(".winograd", "")
    windows = sliding_window_view(np.pad(np.maximum(x, 1), [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    expected = np.einsum("ncyxij,fcij->nfyx", windows.astype(np.int32), weights.astype(np.int32))
    assert_equal(tw.compile(graph, log=False)(x), expected)


@pytest.mark.parametrize(("channels", "dtype"), [(4000, "int8"), (4, "int16")])
def test_winograd_refuses_integers_that_could_overflow(channels, dtype):
    x, w = te.placeholder((6, 6, channels), dtype), te.placeholder((3, 3, channels), "int8")
    i, j, c = (te.reduce_axis((0, extent)) for extent in w.shape)
    y = te.compute(
        (4, 4), lambda p, q: te.sum(x[p + i, q + j, c].astype("int32") * w[i, j, c].astype("int32"), [i, j, c])
    )
    with pytest.raises(tw.ScheduleError, match="stay exact"):
        tw.create_schedule(y).winograd(y, 2)
