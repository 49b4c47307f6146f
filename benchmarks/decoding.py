"""Decoding SmolLM2 with a static cache, beside PyTorch eager and the bandwidth of memory.

Each engine reads a prompt and then generates greedily; the time of a token is the median over those after the first.
A long prompt is timed by itself. A model is named by its `weights`, and after a slash its `precision`.
Engines take turns as in `latency`. The bound is the time to read the weights once, at the rate that a kernel which only
reads reaches in the same round. Memory is the peak of a new process that loads the saved model and generates, over the
model's weights and the filled part of its cache.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw
from benchmarks.latency import median_ratio, take_turns
from benchmarks.models import positive
from benchmarks.static_cache import encode, export, generate
from tilewright.driver.roofline import Bandwidth

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPACITY, TOKENS, LONG_PROMPT = 1024, 64, 512
PROMPTS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Explain how a compiler works, step by step.",
    "List ten things to pack for a long walk, with a reason for each.",
    "Write a Python function that sorts a list, and describe it.",
)
MEMORY = """
import sys, numpy, tilewright as tw
model = tw.load(sys.argv[1], int(sys.argv[2]))
for length in [40] + [1] * 64:
    model(numpy.ones((1, length), "int64"))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM:")))
"""


@torch.no_grad()
def eager(network: torch.nn.Module, prompt: list[int]) -> Iterator[int]:
    tokens, cache = torch.tensor([prompt]), None
    while True:
        result = network(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = result.logits[:, -1].argmax(-1, keepdim=True), result.past_key_values
        yield int(tokens)


def seconds_a_token(engine, prompt: list[int]) -> float:
    return float(np.median(np.diff([time.perf_counter() for _ in itertools.islice(engine(prompt), TOKENS)])))


def seconds_to_read(model: tw.Model) -> float:
    start = time.perf_counter()
    next(generate(model, list(range(100, 100 + LONG_PROMPT))))
    return time.perf_counter() - start


def perplexity(model: tw.Model, tokens: list[int]) -> float:
    """The model returns the logits of its last token, so the text goes in as it would be generated."""
    model.reset()
    logits = torch.cat([model(torch.tensor([[token]]))[0] for token in tokens[:-1]])
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:])).exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--weights", nargs="+", default=["int8", "int8/int8", "int4", "int4/int8"])
    parser.add_argument("--text", type=Path, help="also measure perplexity, on the first 1,024 tokens of this file")
    parser.add_argument("--start", default="", help="the words of that file at which to begin")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    start = time.perf_counter()
    program = export(network, CAPACITY)
    print(f"torch.export: {time.perf_counter() - start:.0f} s")

    models = {}
    for kind in ("float32", *options.weights):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TILEWRIGHT_HOME"], path, start = folder, Path(folder, "model.twm"), time.perf_counter()
            weights, _, precision = kind.removeprefix("float32").partition("/")
            narrowing = {"weights": weights or None, "precision": precision or "float32"}
            model = tw.compile(program, threads=options.threads, log=False, **narrowing)
            seconds, models[kind] = time.perf_counter() - start, model
            model.save(path)
            peak = int(subprocess.check_output([sys.executable, "-c", MEMORY, path, str(options.threads)])) * 1024
        weights, cache = model.report.weight_bytes, sum(x.nbytes for x in model.state.values()) * 104 / CAPACITY
        print(
            f"{kind}: compiled cold in {seconds:.0f} s, weights {weights / 1e6:.0f} MB, "
            f"peak {peak / 1e6:.0f} MB, which less the cache is {(peak - cache) / weights:.2f}x"
        )

    engines = {"PyTorch": partial(eager, network)} | {kind: partial(generate, model) for kind, model in models.items()}
    prompts = [encode(tokenizer, text) for text in PROMPTS]
    texts = [[list(itertools.islice(engines[name](x), TOKENS)) for name in ("PyTorch", "float32")] for x in prompts]
    print(f"float32 gives PyTorch's {TOKENS} tokens on {sum(a == b for a, b in texts)} of {len(texts)} prompts")

    memory = Bandwidth(options.threads, models["float32"].report.weight_bytes)
    timers = {name: partial(seconds_a_token, engine, prompts[0]) for name, engine in engines.items()}
    timers |= {f"{kind} prompt": partial(seconds_to_read, model) for kind, model in models.items()}
    times = take_turns(timers | {"byte": lambda: 1e-9 / memory.gbps(0.5)}, 0, options.rounds)
    print(f"memory: {1e-9 / statistics.median(times['byte']):.1f} GB/s")
    for name in engines:
        line = f"{name}: {1 / statistics.median(times[name]):.1f} tokens a second"
        if name in models:
            share = models[name].report.weight_bytes * median_ratio(times["byte"], times[name])
            ratios = [f"{median_ratio(times[other], times[name]):.2f}x {other}" for other in ("PyTorch", "float32")]
            line += f", {', '.join(ratios)}, {share:.0%} of the bound"
            line += f"; a prompt at {LONG_PROMPT / statistics.median(times[f'{name} prompt']):.0f} tokens a second"
        print(line)
    if options.text:
        text = " ".join(options.text.read_text(encoding="utf-8").split())
        tokens = tokenizer(text[text.index(options.start) :], truncation=True, max_length=CAPACITY)["input_ids"]
        print("perplexity: " + ", ".join(f"{kind} {perplexity(model, tokens):.2f}" for kind, model in models.items()))


if __name__ == "__main__":
    main()
