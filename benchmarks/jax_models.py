"""A CNN and a transformer block written in JAX: untuned Tilewright beside `jax.jit`, on all the process's cores.

JAX is timed with the weights as constants and as arguments, and speed is the faster of the two over ours. Its inputs
are already its own arrays. Errors are relative to the output's largest magnitude. XLA has no setting for its number of
threads, so use `taskset` to compare on fewer cores.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tilewright as tw
from benchmarks.latency import median_ratio, take_turns, time_block
from benchmarks.reference import relative_error

Network = tuple[Callable[[Any, Any], Any], Any, Any]  # A function of weights and an input, and those two.


def _normal(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> Any:
    return rng.standard_normal(shape, dtype=np.float32) * np.float32(scale)


def cnn(size: int = 224, widths: tuple[int, ...] = (64, 128, 256, 512), blocks: int = 2) -> Network:
    """ResNet-18, with channels last and batch norms as Flax writes them."""
    rng = np.random.default_rng(0)

    def layer(taps: int, depth: int, width: int) -> dict[str, Any]:
        kernel = _normal(rng, taps, taps, depth, width, scale=(taps * taps * depth) ** -0.5)
        mean, bias, scale, var = _normal(rng, 4, width, scale=0.1)
        return {"kernel": kernel, "mean": mean, "bias": bias, "scale": 1 + scale, "var": 1 + var}

    def block(depth: int, width: int) -> dict[str, Any]:
        shortcut = {"shortcut": layer(1, depth, width)} if depth != width else {}
        return {"first": layer(3, depth, width), "second": layer(3, width, width), **shortcut}

    def conv(p: Any, x: Any, stride: int = 1) -> Any:
        y = lax.conv_general_dilated(x, p["kernel"], (stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return (y - p["mean"]) * (lax.rsqrt(p["var"] + 1e-5) * p["scale"]) + p["bias"]

    def forward(weights: Any, x: Any) -> Any:
        x = jax.nn.relu(conv(weights["stem"], x, 2))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for p in weights["blocks"]:
            y = conv(p["second"], jax.nn.relu(conv(p["first"], x, 2 if "shortcut" in p else 1)))
            x = jax.nn.relu(y + (conv(p["shortcut"], x, 2) if "shortcut" in p else x))
        return x.mean((1, 2)) @ weights["head"] + weights["bias"]

    channels = [widths[0], *(width for width in widths for _ in range(blocks))]
    weights = {
        "stem": layer(7, 3, widths[0]),
        "blocks": list(map(block, channels, channels[1:])),
        "head": _normal(rng, widths[-1], 1000, scale=widths[-1] ** -0.5),
        "bias": _normal(rng, 1000, scale=0.1),
    }
    return forward, weights, _normal(rng, 1, size, size, 3)


def transformer_block(tokens: int = 128, width: int = 768, heads: int = 12, library: bool = False) -> Network:
    """BERT-base's sizes, with the norms first. With `library` it is causal, and uses what `jax.nn` has ready."""
    rng = np.random.default_rng(0)

    def dense(depth: int, count: int) -> dict[str, Any]:
        return {"kernel": _normal(rng, depth, count, scale=depth**-0.5), "bias": _normal(rng, count, scale=0.1)}

    def project(p: Any, x: Any) -> Any:
        return x @ p["kernel"] + p["bias"]

    def norm(p: Any, x: Any) -> Any:
        mean, var = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
        return (jax.nn.standardize(x) if library else (x - mean) * lax.rsqrt(var + 1e-5)) * p[0] + p[1]

    def attend(q: Any, k: Any, v: Any) -> Any:
        if library:
            return jax.nn.dot_product_attention(q, k, v, is_causal=True)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q / (width // heads) ** 0.5, k)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    def forward(p: Any, x: Any) -> Any:
        normed = norm(p["norms"][0], x)
        q, k, v = (project(p[name], normed).reshape(*x.shape[:2], heads, -1) for name in "qkv")
        x = x + project(p["out"], attend(q, k, v).reshape(x.shape))
        hidden = jax.nn.gelu(project(p["up"], norm(p["norms"][1], x)), approximate=not library)
        return x + project(p["down"], hidden)

    weights: dict[str, Any] = {name: dense(width, width) for name in ("q", "k", "v", "out")}
    weights |= {"up": dense(width, 4 * width), "down": dense(4 * width, width)}
    weights["norms"] = [(1 + _normal(rng, width, scale=0.1), _normal(rng, width, scale=0.1)) for _ in range(2)]
    return forward, weights, _normal(rng, 1, tokens, width)


NETWORKS = {"cnn": cnn, "transformer": transformer_block, "jax.nn": partial(transformer_block, library=True)}


def measure(name: str, seconds: float) -> str:
    forward, weights, x = NETWORKS[name]()
    closed, open_ = jax.jit(partial(forward, weights)), jax.jit(forward)
    model = tw.compile(jax.export.export(closed)(x), log=False)
    own_weights, own_x = jax.device_put((weights, x))
    engines = {
        "constants": lambda: closed(own_x).block_until_ready(),
        "ours": partial(model, x),
        "arguments": lambda: open_(own_weights, own_x).block_until_ready(),
    }
    error = relative_error([model(x)], [np.asarray(engines["arguments"]())])
    times = take_turns({key: partial(time_block, run) for key, run in engines.items()}, seconds, rounds=5)
    speed = min(median_ratio(times[key], times["ours"]) for key in ("constants", "arguments"))
    medians = "".join(f"{statistics.median(times[key]) * 1e3:12.2f}" for key in ("ours", "constants", "arguments"))
    return f"{name:12}{medians}{speed:8.2f}x{error:10.1e}{model.threads:9}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=NETWORKS)
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each network")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"{'ms':12}{'ours':>12}{'constants':>12}{'arguments':>12}{'speed':>9}{'error':>10}{'threads':>9}")
    for name in [arguments.only] if arguments.only else NETWORKS:
        print(measure(name, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
