"""Models whose course values decide, each compiled once and untuned, beside ONNX Runtime. Speed is its time over ours.

python -m benchmarks.control_flow [--threads 2] [NAME ...]
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

import tilewright as tw
from benchmarks.latency import median_ratio, take_turns, time_block
from benchmarks.models import download
from benchmarks.reference import onnxruntime_session

FIELD = Path(__file__).parents[2] / "shared" / "models" / "field"


def noise(rng, *shape, scale=1.0):
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def parsed(text, **constants):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> model {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def silero(rng):
    """Voice activity. It branches on the sample rate."""
    calls = [
        {
            "input": noise(rng, batch, length, scale=0.3),
            "state": noise(rng, 2, batch, 128, scale=0.1),
            "sr": np.array(rate),
        }
        for batch, length, rate in ((1, 576, 16000), (1, 288, 8000), (16, 576, 16000))
    ]
    return onnx.load(FIELD / "silero-vad" / "silero_vad.onnx"), calls


def two_way_lstm(rng):
    calls = [{"input": rng.integers(0, 256, shape, np.uint8)} for shape in ((1, 50), (3, 7), (1, 1), (8, 300))]
    return onnx.load(FIELD / "tract" / "byte_sb_bidi_lstm.onnx"), calls


def piper(rng):
    """Speech, whose length the model decides. The scales switch its noise off."""
    file = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    calls = [
        {"input": rng.integers(1, 100, (1, n)), "input_lengths": np.array([n]), "scales": np.float32([0, 1, 0])}
        for n in (30, 7, 200)
    ]
    return onnx.load_from_string(file), calls


def kokoro(rng):
    calls = [
        {
            "input_ids": rng.integers(1, 100, (1, n)),
            "style": noise(rng, 1, 256, scale=0.1),
            "speed": np.float32([speed]),
        }
        for n, speed in ((12, 1), (40, 1.3))
    ]
    return onnx.load_from_string(download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")), calls


def detector(rng, width=32, classes=5):
    """A small one with random weights, that ends as YOLO's exports do: a threshold, suppression, and a gather."""
    text = """(float[1, 3, h, w] image, float threshold) => (float[k, 4] boxes, float[k] scores, int64[k] labels) {
        a = Conv<strides = [4, 4], pads = [2, 2, 2, 2]>(image, w1)
        b = Relu(a)
        c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(b, w2)
        d = Relu(c)
        e = Conv(d, w3)
        f = Transpose<perm = [0, 2, 3, 1]>(e)
        rows = Reshape(f, table)
        g = Sigmoid(rows)
        all_boxes, by_class = Split<axis = 1>(g, parts)
        best = ReduceMax<keepdims = 0>(by_class, second)
        label = ArgMax<axis = 1, keepdims = 0>(by_class)
        likely = Greater(best, threshold)
        some_boxes = Compress<axis = 0>(all_boxes, likely)
        some_scores = Compress<axis = 0>(best, likely)
        some_labels = Compress<axis = 0>(label, likely)
        batch_boxes = Unsqueeze(some_boxes, first)
        batch_scores = Unsqueeze(some_scores, both)
        chosen = NonMaxSuppression<center_point_box = 1>(batch_boxes, batch_scores, most, overlap)
        kept = Gather<axis = 1>(chosen, two)
        boxes = Gather(some_boxes, kept)
        scores = Gather(some_scores, kept)
        labels = Gather(some_labels, kept)
    }"""
    weights = {
        "w1": noise(rng, width, 3, 5, 5, scale=0.2),
        "w2": noise(rng, width, width, 3, 3, scale=0.07),
        "w3": noise(rng, 4 + classes, width, 1, 1, scale=0.2),
    }
    numbers = {"table": [-1, 4 + classes], "parts": [4, classes], "first": [0], "second": [1], "both": [0, 1], "two": 2}
    calls = [
        {"image": noise(rng, 1, 3, *size), "threshold": np.array(threshold, np.float32)}
        for size, threshold in (((320, 320), 0.9), ((64, 100), 0.5), ((33, 17), 1))
    ]
    return parsed(text, **weights, **numbers, most=[100], overlap=np.float32([0.45])), calls


def decoding_loop(rng, width=128, words=40):
    """One layer of attention with random weights, whose cache grows until it writes the stop token."""
    text = """(int64[n] prompt, int64 stop, int64 limit) => (int64[made, 1] tokens) {
        embedded = Gather(table, prompt)
        first_keys = MatMul(embedded, wk)
        first_values = MatMul(embedded, wv)
        last = Gather(prompt, end)
        token, keys, values, tokens = Loop(limit, true, last, first_keys, first_values) <body = step (
            int64 i, bool going, int64[1] old, float[?, ?] k, float[?, ?] v
        ) => (bool more, int64[1] new, float[?, ?] all_k, float[?, ?] all_v, int64[1] row) {
            word = Gather(table, old)
            place = Gather(places, i)
            x = Add(word, place)
            q = MatMul(x, wq)
            new_k = MatMul(x, wk)
            new_v = MatMul(x, wv)
            all_k = Concat<axis = 0>(k, new_k)
            all_v = Concat<axis = 0>(v, new_v)
            scores = Gemm<transB = 1, alpha = 0.1>(q, all_k)
            shares = Softmax(scores)
            mixed = MatMul(shares, all_v)
            y = Add(x, mixed)
            logits = MatMul(y, wo)
            new = ArgMax<axis = 1, keepdims = 0>(logits)
            row = Identity(new)
            scalar = Squeeze(new)
            ends = Equal(scalar, stop)
            more = Not(ends)
        }>
    }"""
    weights = {name: noise(rng, width, width, scale=width**-0.5) for name in ("wq", "wk", "wv")}
    weights |= {"table": noise(rng, words, width), "places": noise(rng, 500, width), "wo": noise(rng, width, words)}
    calls = [
        {"prompt": rng.integers(0, words, n), "stop": np.array(stop), "limit": np.array(limit)}
        for n, stop, limit in ((5, 3, 500), (1, 7, 500), (60, -1, 400), (4, 3, 1))
    ]
    return parsed(text, **weights, end=[-1], true=True), calls


CASES = {make.__name__: make for make in (silero, two_way_lstm, piper, kokoro, detector, decoding_loop)}


def measure(name, threads):
    source, calls = CASES[name](np.random.default_rng(0))
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_HOME"]:
        start = time.perf_counter()
        model = tw.compile(source, threads=threads, log=False)
        print(f"{name}: compiled in {time.perf_counter() - start:.1f} s")
    session = onnxruntime_session(source.SerializeToString(), threads)
    for feeds in calls:
        runs = {"ours": partial(model.run, feeds), "peer": partial(session.run, None, feeds)}
        times = take_turns({way: partial(time_block, run) for way, run in runs.items()}, 1, 3)
        shapes = " -> ".join(str(x.shape) for x in (next(iter(feeds.values())), model.run(feeds)[0]))
        speed = median_ratio(times["peer"], times["ours"])
        print(f"  {shapes:<36}{statistics.median(times['ours']) * 1e3:9.3f} ms {speed:6.2f}x", flush=True)


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("names", nargs="*", default=CASES, metavar="NAME")
    options.add_argument("--threads", type=int, default=2)
    given = options.parse_args()
    for name in given.names:
        measure(name, given.threads)


if __name__ == "__main__":
    main()
