"""Lesson 11: what to build next. One small quantised CNN on three descriptions of an NPU.

The compiler takes every size and rate from the description, so each chip gets tiles of its own. The results stay the
same, bit for bit, and the profile says what the arrays are waiting for.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
from onnx.numpy_helper import from_array

import tilewright as tw

LARGE_ARRAY = {"array_rows": 64, "array_columns": 64}
CHIPS = {
    "the default": {},
    "a 64x64 array": LARGE_ARRAY,
    "and wider paths to it": LARGE_ARRAY | {"dram_bytes_per_cycle": 128, "link_bytes_per_cycle": 128},
}

rng = np.random.default_rng(0)
network = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    cnn (float[1, 3, 32, 32] x) => (float[1, 128, 16, 16] y) {
        [first] a = Conv <pads = [1, 1, 1, 1]> (x, w1)
        b = Relu (a)
        [second] c = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (b, w2)
        y = Relu (c)
    }
""")
for name, shape in {"w1": (64, 3, 3, 3), "w2": (128, 64, 3, 3)}.items():
    network.graph.initializer.append(from_array(rng.standard_normal(shape, np.float32) / (3 * shape[1] ** 0.5), name))
samples = rng.standard_normal((8, 3, 32, 32), np.float32)
quantized = tw.quantize(network, samples, progress=False).model
expected = tw.compile(quantized, log=False)(samples[:1])

with tempfile.TemporaryDirectory() as folder:
    description, saved = Path(folder, "chip.toml"), Path(folder, "cnn.twm")
    for name, fields in CHIPS.items():
        description.write_text("".join(f"{field} = {value}\n" for field, value in fields.items()))
        model = tw.compile(quantized, f"npu:config={description}", log=False)
        np.testing.assert_array_equal(model(samples[:1]), expected)

        # The saved model holds its description. Without --json, the command prints a table of the layers.
        model.save(saved)
        profile = json.loads(subprocess.check_output([sys.executable, "-m", "tilewright", "profile", saved, "--json"]))
        cycles, stalls = profile["cycles"], profile["stalls"]
        waits = ", ".join(f"{cause} {stalls[cause] / cycles:.0%}" for cause in ("load", "weights", "idle"))
        print(f"{name:<22}{cycles:>8,} simulated cycles, utilisation {profile['mac_utilization']:.0%}; stalls: {waits}")

for node, reason in model.report.on_cpu:
    print(f"{node} stays on the CPU, because {reason}")
