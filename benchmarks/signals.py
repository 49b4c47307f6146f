"""Fourier transforms and random numbers, untuned, beside ONNX Runtime and PyTorch. Speed is their time over ours."""

import argparse
import statistics
from functools import partial

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from benchmarks.latency import median_ratio, take_turns, time_block

rng = np.random.default_rng(0)


def stft(samples, length, step):
    window = rng.random(length, np.float32)
    options = {"window": torch.from_numpy(window), "center": False, "return_complex": True}
    return "STFT", (1, samples, 1), [np.array(step), window], lambda x: torch.stft(x[..., 0], length, step, **options)


def dft(rows, length):
    return "DFT", (rows, length, 2), [], lambda x: torch.fft.fft(torch.view_as_complex(x))


CASES = {
    "STFT, 400 every 160": partial(stft, 480_000, 400, 160),
    "STFT, 1024 every 256": partial(stft, 200_000, 1024, 256),
    "STFT, 20 every 5": partial(stft, 100_000, 20, 5),
    "DFT, 64 of 4096": partial(dft, 64, 4096),
    "DFT, 100 of 1009": partial(dft, 100, 1009),
    "DFT, 1 of 262144": partial(dft, 1, 262_144),
    "normal": lambda: ("RandomNormalLike", (192, 2000), [], torch.randn_like),
    "uniform": lambda: ("RandomUniformLike", (192, 2000), [], torch.rand_like),
}


def measure(name, threads):
    op, shape, constants, eager = CASES[name]()
    weights = [numpy_helper.from_array(x, f"c{n}") for n, x in enumerate(constants)]
    ports = [
        [helper.make_tensor_value_info(port, TensorProto.FLOAT, dims)] for port, dims in (("x", shape), ("y", None))
    ]
    graph = helper.make_graph([helper.make_node(op, ["x", *(x.name for x in weights)], ["y"])], op, *ports, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    options, x = onnxruntime.SessionOptions(), rng.random(shape, np.float32)
    options.intra_op_num_threads = threads
    runs = {
        "ONNX Runtime": partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, {"x": x}),
        "PyTorch": partial(eager, torch.from_numpy(x)),
        "ours": partial(tw.compile(model, threads=threads, log=False), x),
    }
    times = take_turns({way: partial(time_block, run) for way, run in runs.items()}, 1, 3)
    ours = times.pop("ours")
    speeds = ", ".join(f"{median_ratio(theirs, ours):.2f}x {way}" for way, theirs in times.items())
    print(f"{name:<22}{statistics.median(ours) * 1e3:6.2f} ms: {speeds}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    for name in CASES:
        measure(name, threads)


if __name__ == "__main__":
    main()
