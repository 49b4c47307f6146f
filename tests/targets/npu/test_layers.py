"""Each kind of layer lands on the NPU and is right there. What stays on the CPU says why."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends import test_tflite_integers as tflite
from tests.graphs import run_graph
from tests.targets.npu.chips import CHIPS, checked, chip, cycles, offloaded, on_cpu, reasons, simulators
from tilewright.relay_like import GraphBuilder
from tilewright.runtime.model import first_program
from tilewright.targets.npu import streams


class Maker(GraphBuilder):
    def __init__(self):
        super().__init__()
        self.rng, self.feeds = np.random.default_rng(0), {}

    def random(self, shape, dtype="int8"):
        values = self.rng.standard_normal(shape) if "float" in dtype else self.rng.integers(0, 256, shape)
        return np.asarray(values).astype(dtype)

    def fed(self, shape, dtype="int8", array=None):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.random(shape, dtype) if array is None else array
        return self.input(name, shape, dtype)

    def check(self, *outputs, target="npu:cores=2", tolerance=0, **options):
        graph = self.finish(outputs)
        return checked(graph, self.feeds, run_graph(graph, self.feeds), target, tolerance, **options)


def devices(model):
    return [step.device for step in first_program(model).steps]


@pytest.mark.parametrize(
    ("left", "right", "constant"),
    [
        ((37, 70), (70, 45), True),
        ((2, 3, 5, 33), (3, 33, 34), False),
        ((5, 33), (2, 33, 7), True),
        ((40,), (40, 50), True),
        ((3, 9, 40), (40,), False),
        ((1, 1), (1, 1), False),
        ((9, 1), (1, 9), True),
    ],
)
def test_matrix_products(left, right, constant):
    b = Maker()
    weights = b.random(right) if constant else b.fed(right)
    model = b.check(b.integer_matmul(b.fed(left, "uint8"), weights, np.uint8(131), np.int8(-3)))
    assert offloaded(model) == 1


@pytest.mark.parametrize(("groups", "zeros"), [(1, ()), (1, (12, 1, 1, 1)), (6, ()), (2, (12, 1, 1, 1))])
def test_weights_with_zero_points_count_their_multiply_adds_once(groups, zeros):
    b = Maker()
    x, weights = b.fed((1, 6, 5, 4), "uint8"), b.random((12, 6 // groups, 3, 3), "uint8")
    y = b.integer_conv(x, weights, np.uint8(7), b.random(zeros, "uint8"), groups=groups, pads=((1, 1), (0, 2)))
    [step] = first_program(b.check(y)).steps
    assert (step.device, step.macs) == ("npu", 5 * 4 * weights.size)


def test_a_residual_that_is_the_operand_of_its_product():
    b = Maker()
    x = b.fed((50, 64))
    assert devices(b.check(b.add(b.byte_matmul(x, b.random((64, 64))), b.cast(x, dtype="int32")))) == ["npu"]


@pytest.mark.parametrize("hardware", ["default", "odd"])
def test_float_layers_run_on_the_vector_unit(hardware, tmp_path):
    b = Maker()
    x, scale, bias = b.fed((3, 7, 50), "float32"), b.random(50, "float32"), b.random(50, "float32")
    outputs = b.softmax(x), b.softmax(x, axis=1), b.layer_norm(x, scale, bias), b.gelu(x), b.sigmoid(x), b.tanh(x)
    assert devices(b.check(*outputs, target=chip(tmp_path, 4, **CHIPS[hardware]), tolerance=2e-6)) == ["npu"]


@pytest.mark.parametrize("level", [0, 2])
def test_outputs_that_are_inputs_constants_repeats_or_read_again(level):
    b = Maker()
    x = b.fed((1, 3, 4, 5))
    y = b.max_pool(x, kernel=(2, 2))
    model = b.check(x, y, y, b.constant(b.random((2, 3))), b.max_pool(y, kernel=(2, 2)), opt_level=level)
    assert not np.shares_memory(model.run(b.feeds)[0], b.feeds["x0"])


def test_tensors_of_one_element_are_loaded_like_any_other():
    b = Maker()
    x, one, scalar = b.fed((5, 6), "int32"), b.fed((1, 1), "int32"), b.fed((), "int32")
    b.check(b.mul(x, one), b.add(one, scalar), b.neg(scalar), b.concat(b.neg(one), one, axis=1), b.reduce_sum(x))


def test_empty_tensors():
    b = Maker()
    x, nothing = b.fed((4, 8)), b.fed((0, 8))
    no_rows, no_steps = b.byte_matmul(nothing, b.random((8, 3))), b.byte_matmul(b.fed((4, 0)), b.fed((0, 3)))
    b.check(no_rows, no_steps, b.byte_matmul(b.concat(x, nothing, axis=0), b.random((8, 3))))


def test_a_model_goes_back_and_forth_and_says_why():
    b = Maker()
    rows = b.fed((6,), "int64", np.array([3, 0, 9, 9, 1, 4]))
    x = b.cast(b.byte_matmul(b.fed((10, 16)), b.random((16, 16))), dtype="int8")
    x = b.cast(b.byte_matmul(b.gather(x, rows, axis=0), b.random((16, 8))), dtype="float32")
    x = b.cast(b.mul(b.matmul(x, np.eye(8, dtype=np.float32)[::-1]), 2**-12), dtype="int8")
    model = b.check(b.byte_matmul(x, b.random((8, 5))))
    assert devices(model) == ["npu", "cpu", "npu", "cpu", "npu"]
    assert reasons(model) == {"an index depends on data", "it multiplies floats, and the array takes bytes"}
    with pytest.raises(tw.ExecutionError, match="out of range"):
        model.run(b.feeds | {"x0": np.full(6, 10)})


def test_a_row_that_is_too_long_for_the_scratchpad_stays_on_the_cpu(tmp_path):
    b = Maker()
    model = b.check(b.softmax(b.fed((2, 3000), "float32")), target=chip(tmp_path, **CHIPS["tiny"]), tolerance=1e-7)
    assert reasons(model) == {"even its smallest tile does not fit the scratchpad"}


def test_a_kernel_that_only_code_generation_refuses_stays_on_the_cpu(monkeypatch):
    monkeypatch.setattr(streams, "MAX_KERNEL_INSTRUCTIONS", 12)
    b = Maker()
    x = b.neg(b.byte_matmul(b.neg(b.fed((4, 300))), b.random((300, 640))))
    model = b.check(x, target="npu")
    assert devices(model) == ["npu", "cpu"]
    assert reasons(model) == {"it takes over 12 instructions; its tiles are too small"}


def test_types_that_the_npu_lacks_stay_on_the_cpu():
    b = Maker()
    x = b.fed((4, 6), "float16")
    model = b.check(b.transpose(x, perm=(1, 0)), b.cast(x, dtype="float32"), b.neg(b.fed((4,))))
    assert reasons(model) == {"the NPU has no float16"}


@pytest.mark.full
def test_a_window_with_more_elements_than_an_instruction_has():
    b = Maker()
    graph = b.finish(b.max_pool(b.fed((1, 32, 100, 100)), kernel=(50, 50)))
    assert devices(checked(graph, b.feeds, on_cpu(graph, b.feeds))) == ["npu"]


def test_the_smallest_npu(tmp_path):
    b, hardware = Maker(), {"array_rows": 1, "array_columns": 1, "scratchpad_bytes": 2, "accumulator_bytes": 4}
    model = b.check(b.byte_matmul(b.neg(b.fed((3, 4))), b.random((4, 5))), target=chip(tmp_path, **hardware))
    assert all("does not fit" in reason or "do not fit" in reason for reason in reasons(model)) and reasons(model)


def test_each_level_gains_and_strips_keep_large_images_on_chip(tmp_path):
    b = Maker()
    x = b.fed((1, 4, 96, 32))
    for channels in ((32, 4), (32, 32), (4, 32)):
        x = b.cast(b.byte_conv(x, b.random((*channels, 3, 3)), np.int8(3), pads=((1, 1), (1, 1))), dtype="int8")
    graph, target = b.finish(x), chip(tmp_path, scratchpad_bytes=98304, dram_bytes_per_cycle=4)
    expected = on_cpu(graph, b.feeds)
    levels = [checked(graph, b.feeds, expected, target, opt_level=level) for level in range(3)]
    moved = [sum(each.timing.dram_activation_bytes for each in simulators(level)) for level in levels]
    assert cycles(levels[0]) > cycles(levels[1]) > cycles(levels[2]) and moved[2] < 0.6 * moved[1]
    assert levels[2].report.kernels > levels[1].report.kernels


WHOLLY = ["convolutions", "matrix_products", "softmax", "pools_and_reductions"]
PARTLY = ["activations_on_every_byte", "arithmetic_on_every_pair", "changes_of_storage"]
PARTLY += ["movement_pads_with_the_zero_point", "transposed_convolution", "bilinear_resizing"]


@pytest.mark.parametrize("dtype", ["int8", pytest.param("uint8", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", [*WHOLLY[:2], *(pytest.param(n, marks=pytest.mark.full) for n in WHOLLY[2:] + PARTLY)])
def test_tflite_operators(name, dtype, tmp_path, monkeypatch):
    """The models with which the importer is checked against LiteRT."""
    models = []

    def check(net, folder, **tolerances):
        path = net.save(folder)
        models.append(checked(path, net.feeds, on_cpu(path, net.feeds), "npu:cores=2"))

    monkeypatch.setattr(tflite, "check", check)
    getattr(tflite, f"test_{name}")(tflite.QuantizedNet(dtype, False, 0), tmp_path)
    [model] = models
    assert "npu" in devices(model) and (name in PARTLY or not reasons(model))
