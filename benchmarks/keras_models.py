"""Keras models with seeded weights, compiled untuned from their SavedModels, beside TensorFlow at equal threads.

It needs TensorFlow's environment, which `make test-tensorflow` creates. The engines take turns as in `latency.py`.
TensorFlow runs the loaded signature, and the same function under XLA. Speed is the time of the faster over ours.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tilewright as tw
from benchmarks.latency import median_ratio, take_turns, time_block
from benchmarks.models import positive
from benchmarks.reference import relative_error
from tilewright.dtypes import Array
from tilewright.runtime.host import host_cpu

APPLICATIONS = ["MobileNetV2", "ResNet50", "EfficientNetB0"]


def images(count: int, size: int, seed: int) -> Array:
    """Noise over a coarse pattern. The averages of pure noise would be alike for every image."""
    rng = np.random.default_rng(seed)
    pattern = rng.standard_normal((count, 4, 4, 3)).repeat(size // 4, 1).repeat(size // 4, 2)
    return (pattern + 0.5 * rng.standard_normal(pattern.shape)).astype(np.float32)


def seeded(name: str, size: int = 224) -> keras.Model:
    """With Keras's initial statistics the signal dies out and every image gives the same logits, so we measure."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    model = getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3), classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.gamma.assign(rng.uniform(0.5, 1, layer.gamma.shape))
            layer.beta.assign(rng.normal(0.3, 0.2, layer.beta.shape))
            layer.momentum = 0.0
    model(images(4, size, seed=0), training=True)
    return model


def measure(name: str, folder: Path, batch: int, threads: int, seconds: float) -> str:
    seeded(name).export(folder, verbose=False)
    loaded, x = tf.saved_model.load(folder), images(batch, 224, seed=1)
    signature, tensor = loaded.signatures["serving_default"], tf.constant(x)
    (key,) = signature.structured_input_signature[1]
    start = time.perf_counter()
    ours = tw.compile(folder, shapes={key: x.shape}, threads=threads, log=False)
    compile_seconds = time.perf_counter() - start
    jitted = tf.function(loaded.serve, jit_compile=True)
    engines = {
        "TensorFlow": lambda: signature(tensor)["output_0"].numpy(),
        "XLA": lambda: jitted(tensor).numpy(),
        "ours": partial(ours, x),
    }
    error = relative_error([ours(x)], [engines["TensorFlow"]()])
    times = take_turns({engine: partial(time_block, run) for engine, run in engines.items()}, seconds, rounds=7)
    speed = min(median_ratio(times[rival], times["ours"]) for rival in ("TensorFlow", "XLA"))
    cells = [f"{engine} {statistics.median(each) * 1e3:.1f} ms" for engine, each in times.items()]
    return f"{name}: {', '.join(cells)}; speed {speed:.2f}x, error {error:.1e}, compiled in {compile_seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=APPLICATIONS, help="repeatable; by default, the first")
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--seconds", type=float, default=5.0, help="time each model for at least this long")
    options = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(options.threads)
    tf.config.threading.set_inter_op_parallelism_threads(options.threads)
    print(f"{host_cpu().name}, {options.threads} threads, batch {options.batch}, TensorFlow {tf.__version__}")
    for name in options.model or APPLICATIONS[:1]:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(name, Path(folder), options.batch, options.threads, options.seconds), flush=True)


if __name__ == "__main__":
    main()
