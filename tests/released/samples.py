"""Small files of every stored format, with the answers that their release gave.

To add a release's, run this file with that release on the path, on x86-64. An archive is never made again.

    python tests/released/samples.py tests/released/VERSION.tar.xz
"""

import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import tilewright as tw
from tilewright import te
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.text import save_text

CPU, THREADS = "cpu:x86-64-v3", 2
DECODER = """
    <ir_version: 10, opset_import: ["": 20]>
    decoder (float[1, n, 8] x, int64[1] pick, float[1, past, 8] past_k)
        => (float[1, n, 1] y, float[1, all, 8] present_k) {
        present_k = Concat<axis = 1>(past_k, x)
        keys = Transpose<perm = [0, 2, 1]>(present_k)
        scores = MatMul(x, keys)
        shares = Softmax(scores)
        mixed = MatMul(shares, present_k)
        y = Gather<axis = 2>(mixed, pick)
    }"""


def numbers(*shape):
    """Unlike random ones, they are the same in every release of NumPy."""
    return np.sin(np.arange(np.prod(shape)) ** 2 % 1009, dtype="float64").reshape(shape).astype("float32")


def network(rows=3):
    b = GraphBuilder()
    words = b.gather(numbers(10, 24), b.input("ids", (rows,), "int64"), axis=0)
    return b.finish({"y": b.softmax(b.relu(b.matmul(words, numbers(24, 20))))})


def tuned_network():
    """One kernel has Winograd's method among its options, and the other a long sum."""
    b = GraphBuilder()
    image = b.conv(b.input("image", (1, 32, 24, 24)), numbers(32, 32, 3, 3), pads=((1, 1), (1, 1)))
    return b.finish({"features": image, "mean": b.reduce_mean(b.input("frame", (200_000, 3)), axes=(0,))})


def quantized_network():
    b, scale, zero = GraphBuilder(), np.float32(0.01), np.int8(0)
    x = b.dequantize(b.quantize(b.input("x", (4, 64)), scale, zero), scale, zero)
    product = b.matmul(x, b.dequantize((numbers(64, 40) * 100).astype("int8"), scale, zero))
    return b.finish({"y": b.dequantize(b.quantize(product, np.float32(0.1), zero), np.float32(0.1), zero)})


IDS = [{"ids": np.int64([1, -1, 7])}]
# The inputs of successive calls.
CALLS = {
    "fixed.twm": IDS,
    "open.twm": [*IDS, {"ids": np.arange(37) % 10}],
    "state.twm": [{"x": numbers(1, length, 8), "pick": np.int64([3])} for length in (5, 1, 2)],
    "npu.twm": [{"x": numbers(4, 64)}],
    "cuda.twm": IDS,
}


def answers(path):
    model = tw.load(path)
    return {f"{path.name} {n}": model.run(inputs)[0] for n, inputs in enumerate(CALLS[path.name])}


def write(folder):
    options, decoder = {"threads": THREADS, "log": False}, onnx.parser.parse_model(DECODER)
    tw.compile(network(), CPU, **options).save(folder / "fixed.twm")
    tw.compile(network(te.var("rows")), CPU, **options).save(folder / "open.twm")
    tw.compile(decoder, CPU, state={"past_k": "present_k"}, **options).save(folder / "state.twm")
    tw.compile(quantized_network(), "npu", **options).save(folder / "npu.twm")
    tw.compile(network(), "cuda:sm_80,emulate=true", **options).save(folder / "cuda.twm")
    np.savez(folder / "answers.npz", **{k: x for name in CALLS for k, x in answers(folder / name).items()})
    save_text(network(), folder / "network.twir")
    tw.tune(tuned_network(), CPU, threads=THREADS, trials=12, log=folder / "tuning.db", transfer=False)


def main(destination):
    from tilewright.runtime import host
    from tilewright.targets.cpu.hardware import KNOWN_CPUS

    # The emulator and the NPU's host steps compile for this machine, which must pass for any with AVX2.
    cpu = KNOWN_CPUS[CPU.removeprefix("cpu:")]
    features = dict.fromkeys(cpu.features, True)
    host.host_cpu.cache_clear()
    with (
        mock.patch.multiple(host.llvm, get_host_cpu_name=lambda: cpu.name, get_host_cpu_features=lambda: features),
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(destination, "x:xz") as archive,
    ):
        write(Path(folder))
        for path in sorted(Path(folder).iterdir()):
            archive.add(path, path.name)


if __name__ == "__main__":
    main(sys.argv[1])
