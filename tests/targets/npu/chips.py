"""Hardware descriptions, and the comparison of a model on the NPU with the same model on the CPU."""

import numpy as np

import tilewright as tw
from tilewright.runtime.model import first_program
from tilewright.runtime.npu.simulator import Simulator
from tilewright.tools.profile.npu import profile_npu

CHIPS = {
    "default": {},
    "small": {"scratchpad_bytes": 32768, "accumulator_bytes": 8192},
    "tiny": {"scratchpad_bytes": 8192, "accumulator_bytes": 2048, "array_rows": 16, "array_columns": 16},
    "tall": {"scratchpad_bytes": 65536, "array_rows": 64, "array_columns": 16, "vector_lanes": 8},
    "odd": {"scratchpad_bytes": 20001, "accumulator_bytes": 3001, "array_rows": 7, "array_columns": 12}
    | {"vector_lanes": 5, "dram_bytes_per_cycle": 3, "link_bytes_per_cycle": 100, "dram_latency": 0},
}


def chip(folder, cores=1, **fields):
    """The target for this hardware."""
    path = folder / "chip.toml"
    path.write_text("".join(f"{name} = {value}\n" for name, value in fields.items()))
    return f"npu:cores={cores},config={path}"


def chip_name(seed):
    return list(CHIPS)[seed % 5]


def setting(seed, folder):
    """Options that take each chip with each number of cores in turn, mostly at O2."""
    name, cores = chip_name(seed), (4, 1, 2)[seed % 3]
    level = 2 if seed % 2 == 0 else (seed // 3 + seed // 15) % 3
    return {"target": chip(folder, cores, **CHIPS[name]), "opt_level": level}


def simulators(model):
    program = first_program(model)
    return [Simulator(program.kernels[step.kernel]) for step in program.steps if step.device == "npu"]


def cycles(model):
    return profile_npu(model, {}).total.cycles


def offloaded(model):
    """The share of the multiply-adds that run on the NPU."""
    steps = first_program(model).steps
    return sum(step.macs for step in steps if step.device == "npu") / max(sum(step.macs for step in steps), 1)


def reasons(model):
    """Apart from the quantisation of an input, which always stays on the CPU."""
    return {reason for _, reason in model.report.on_cpu if "quantises an input" not in reason}


def assert_within_bounds(model):
    for each in simulators(model):
        npu, timing = each.program.hardware, each.timing
        assert timing.cycles * npu.macs_per_cycle >= sum(layer.macs for layer in each.program.layers)
        assert timing.cycles * npu.chips * npu.dram_bytes_per_cycle >= timing.dram_bytes


def assert_outputs(found, expected, tolerance=0):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)
        assert tolerance or ours.tobytes() == theirs.tobytes()


def on_cpu(source, feeds, **options):
    return tw.compile(source, log=False, threads=1, **options).run(feeds)


def checked(source, feeds, expected, target="npu", tolerance=0, **options):
    """The model for the NPU, once it has given the expected outputs."""
    model = tw.compile(source, target, log=False, threads=1, **options)
    assert_outputs(model.run(feeds), expected, tolerance)
    assert_within_bounds(model)
    return model
