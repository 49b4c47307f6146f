"""Irregular kernels, written as tensor expressions and given their default schedules, beside PyTorch in eager mode.

python -m benchmarks.irregular [--threads 1] [--tune SECONDS] [NAME ...]

Speed is PyTorch's time over ours. Where PyTorch has two usual ways to write a kernel, both are timed.
"""

import argparse
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import tilewright as tw
from benchmarks.latency import median_ratio, take_turns, time_block
from benchmarks.reference import relative_error
from tilewright import te

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def placeholders(*arrays):
    return [te.placeholder(x.shape, x.dtype.name, f"x{n}") for n, x in enumerate(arrays)]


def selective_scan(steps=512, channels=1536, states=16):
    """One layer of Mamba-130M."""
    arrays = [floats(steps, channels), abs(floats(steps, channels)) / 8, -abs(floats(channels, states))]
    arrays += [floats(steps, states), floats(steps, states)]
    x, delta, A, B, C = inputs = placeholders(*arrays)
    state, k = te.placeholder((steps, channels, states)), te.reduce_axis((0, states))
    first = te.compute((1, channels, states), lambda _, c, n: delta[0, c] * x[0, c] * B[0, n])
    update = te.compute(
        state.shape,
        lambda t, c, n: te.exp(delta[t, c] * A[c, n]) * state[t - 1, c, n] + delta[t, c] * x[t, c] * B[t, n],
    )
    h = te.scan(first, update, state)

    def stepwise(x, delta, A, B, C):
        h, ys = torch.zeros_like(A), []
        for t in range(steps):
            h = torch.exp(delta[t, :, None] * A) * h + (delta[t] * x[t])[:, None] * B[t]
            ys.append(h @ C[t])
        return torch.stack(ys)

    def precomputed(x, delta, A, B, C):
        decays, taken = torch.exp(delta[..., None] * A), (delta * x)[..., None] * B[:, None]
        h, ys = torch.zeros_like(A), []
        for t in range(steps):
            h = decays[t] * h + taken[t]
            ys.append(h @ C[t])
        return torch.stack(ys)

    y = te.compute(x.shape, lambda t, c: te.sum(h[t, c, k] * C[t, k], axis=k))
    return [*inputs, y], arrays, {"step by step": stepwise, "decays first": precomputed}


def sparse_product(*columns, rows=8192):
    """The rows have from 1 to about 1,000 entries."""
    counts = np.minimum(RNG.pareto(1.5, rows) * 16 + 1, 1000).astype(np.int32)
    where = np.concatenate([np.sort(RNG.choice(rows, n, replace=False)) for n in counts]).astype(np.int32)
    arrays = [np.int32([0, *counts.cumsum()]), where, floats(len(where)), floats(rows, *columns)]
    starts, picks, values, X = inputs = placeholders(*arrays)

    def element(i, *j):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(values[k] * X[picks[k], *j], axis=k)

    with warnings.catch_warnings(action="ignore"):
        matrix = torch.sparse_csr_tensor(*map(torch.from_numpy, arrays[:3]), (rows, rows))
    return [*inputs, te.compute(X.shape, element)], arrays, {"CSR tensor": lambda *given: matrix @ given[-1]}


def experts(tokens=256, count=8, depth=512, width=1024):
    arrays = [floats(tokens, depth), floats(count, depth, width), RNG.integers(0, count, tokens)]
    (X, W, picks), k = (inputs := placeholders(*arrays)), te.reduce_axis((0, depth))

    def by_expert(x, w, picks):
        y = x.new_empty(tokens, width)
        for expert in range(count):
            [own] = torch.where(picks == expert)
            y[own] = x[own] @ w[expert]
        return y

    peers = {"by token": lambda x, w, picks: (x[:, None] @ w[picks])[:, 0], "by expert": by_expert}
    return (
        [*inputs, te.compute((tokens, width), lambda t, n: te.sum(X[t, k] * W[picks[t], k, n], axis=k))],
        arrays,
        peers,
    )


def causal_attention(heads=8, length=1024, depth=64):
    arrays = [floats(heads, length, depth) for _ in range(3)]
    (Q, K, V), d = (inputs := placeholders(*arrays)), te.reduce_axis((0, depth))

    def over_keys(reducer, i, term):
        j = te.reduce_axis((0, i + 1))
        return reducer(term(j), axis=j)

    scores = te.compute((heads, length, length), lambda h, i, j: te.sum(Q[h, i, d] * K[h, j, d], axis=d) / depth**0.5)
    peak = te.compute((heads, length), lambda h, i: over_keys(te.max, i, lambda j: scores[h, i, j]))
    weights = te.compute(scores.shape, lambda h, i, j: te.exp(scores[h, i, j] - peak[h, i]))
    total = te.compute(peak.shape, lambda h, i: over_keys(te.sum, i, lambda j: weights[h, i, j]))
    out = te.compute(
        Q.shape, lambda h, i, x: over_keys(te.sum, i, lambda j: weights[h, i, j] * V[h, j, x]) / total[h, i]
    )
    later = torch.ones(length, length, dtype=torch.bool).triu(1)
    peers = {
        "matmul and softmax": lambda q, k, v: (q @ k.mT / depth**0.5).masked_fill(later, -torch.inf).softmax(-1) @ v,
        "fused": lambda *qkv: F.scaled_dot_product_attention(*(x[None] for x in qkv), is_causal=True)[0],
    }
    return [*inputs, out], arrays, peers


def blur(height=2000, width=3000, taps=5):
    image = floats(height + taps - 1, width + taps - 1)
    [X], span = placeholders(image), range(taps)
    across = te.compute((X.shape[0], width), lambda y, x: sum(X[y, x + n] for n in span) * (1 / taps))
    out = te.compute((height, width), lambda y, x: sum(across[y + n, x] for n in span) * (1 / taps))

    def slices(x):
        x = sum(x[:, n : n + width] for n in span) / taps
        return sum(x[n : n + height] for n in span) / taps

    return [X, out], [image], {"slices": slices}


KERNELS = {
    "scan": selective_scan,
    "csr-256": partial(sparse_product, 256),
    "csr-64": partial(sparse_product, 64),
    "csr-16": partial(sparse_product, 16),
    "csr-vector": sparse_product,
    "experts": experts,
    "attention": causal_attention,
    "blur": blur,
}


@torch.inference_mode()
def measure(name, threads, tune):
    tensors, arrays, peers = KERNELS[name]()
    models = {"default": tw.compile(tensors, threads=threads, log=False)}
    if tune:
        with tempfile.TemporaryDirectory() as folder:
            models["tuned"] = tw.tune(tensors, seconds=tune, threads=threads, log=Path(folder, "tuning.db")).model
    runs = {way: partial(peer, *map(torch.from_numpy, arrays)) for way, peer in peers.items()}
    runs |= {kind: partial(model, *arrays) for kind, model in models.items()}
    times = take_turns({way: partial(time_block, run) for way, run in runs.items()}, 1, 7)
    for kind in models:
        error = max(relative_error([runs[kind]()], [runs[way]().numpy()]) for way in peers)
        speeds = ", ".join(f"{median_ratio(times[way], times[kind]):.2f}x {way}" for way in peers)
        print(
            f"{name:<11}{kind:<8}{statistics.median(times[kind]) * 1e3:7.2f} ms, error {error:.0e}: {speeds}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(KERNELS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tune", type=float, metavar="SECONDS")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for name in arguments.names or KERNELS:
        measure(name, arguments.threads, arguments.tune)


if __name__ == "__main__":
    main()
