"""The one-line changes to programs of `transformers` and `diffusers`, beside PyTorch eager, in float32 and end to end.

Each model generates a fixed number of greedy tokens at batch 1. Engines take turns as in `latency`.
"""

import argparse
import copy
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, pairwise
from unittest import mock

import torch
import transformers

import tilewright as tw
from benchmarks.latency import median_ratio, take_turns
from benchmarks.models import positive

MODELS = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "flan-t5": "google/flan-t5-small",
    "whisper": "openai/whisper-tiny",
}
PROMPT, TOKENS = "Explain how a compiler works, step by step.", 48
FIRST_TOKEN = """
import sys, time, torch, transformers, tilewright as tw, tilewright.integrations.pretrained.loading
transformers.LlamaForCausalLM
start = time.perf_counter()
tw.from_pretrained(sys.argv[1]).generate(torch.ones(1, 12, dtype=torch.int64), max_new_tokens=1)
print(time.perf_counter() - start)
"""


def seconds_of(call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(label: str, ours, theirs, rounds: int) -> None:
    first, _ = seconds_of(ours), theirs()
    difference = (ours() - theirs()).abs().max().item()
    times = take_turns({"ours": partial(seconds_of, ours), "theirs": partial(seconds_of, theirs)}, 0, rounds)
    ratio = median_ratio(times["theirs"], times["ours"])
    print(
        f"{label}: {statistics.median(times['ours']):.2f} s, {ratio:.2f}x eager; "
        f"first call {first:.0f} s, largest difference {difference:.1g}",
        flush=True,
    )


class Endless:
    """Far cheaper than `min_new_tokens`."""

    def __init__(self, end):
        self.end = end

    def __call__(self, _, scores):
        return scores.index_fill(1, self.end, -torch.inf)


def generator(name: str, model):
    """Two inputs take turns, since an encoder keeps its latest result."""
    if "whisper" in name:
        prepare = partial(transformers.AutoFeatureExtractor.from_pretrained(name), sampling_rate=16_000)
        sources = [torch.sin(torch.arange(48_000) / period).numpy() for period in (8, 9)]
    else:
        prepare, sources = transformers.AutoTokenizer.from_pretrained(name), [PROMPT, PROMPT.replace("a ", "the ")]
    inputs = cycle([prepare(each, return_tensors="pt") for each in sources])
    end = torch.tensor(model.generation_config.eos_token_id)
    endless = [Endless(end)]
    return lambda: model.generate(**next(inputs), logits_processor=endless, max_new_tokens=TOKENS, do_sample=False)


def added_to_a_step(generate) -> float:
    """The median time between two calls of the compiled model, over that of a call."""
    times, call = [], tw.Model.__call__

    def timed(*arguments):
        times.append(time.perf_counter())
        result = call(*arguments)
        times.append(time.perf_counter())
        return result

    with mock.patch.object(tw.Model, "__call__", timed):
        generate()
    spans = [end - start for start, end in pairwise(times)]
    return statistics.median(spans[1::2]) / statistics.median(spans[::2])


def pretrained(name: str, threads: int, rounds: int) -> None:
    ours = tw.from_pretrained(name, threads=threads, log=False)
    theirs = type(ours).__base__.from_pretrained(name, dtype=torch.float32)
    compare(f"from_pretrained, {name}", generator(name, ours), generator(name, theirs), rounds)
    print(f"  generate adds {added_to_a_step(generator(name, ours)):.0%} to a step of the compiled model")
    if name == MODELS["smollm"]:
        with tempfile.TemporaryDirectory() as folder:
            ours.save_pretrained(folder)
            seconds = float(subprocess.check_output([sys.executable, "-c", FIRST_TOKEN, folder]))
        print(f"  from a saved folder to the first token: {seconds:.2f} s")


def compiled_gpt2(threads: int, rounds: int) -> None:
    name = MODELS["gpt2"]
    ours, theirs = (transformers.AutoModelForCausalLM.from_pretrained(name) for _ in range(2))
    ours.forward = torch.compile(ours.forward, backend="tilewright", options={"threads": threads, "log": False})
    compare(f"torch.compile, {name}", generator(name, ours), generator(name, theirs), rounds)


def compiled_diffusion(threads: int, rounds: int) -> None:
    """Latent diffusion of a 64 by 64 image in 10 steps, with random weights."""
    import diffusers

    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        32, 4, 4, block_out_channels=(64, 128), down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip
    vae = diffusers.VQModel(
        latent_channels=4, block_out_channels=(32, 64), down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )  # fmt: skip
    theirs = diffusers.LDMPipeline(vae.eval(), unet.eval(), diffusers.DDIMScheduler())
    theirs.set_progress_bar_config(disable=True)
    ours, options = copy.deepcopy(theirs), {"threads": threads, "log": False}
    ours.unet.forward = torch.compile(ours.unet.forward, backend="tilewright", options=options)
    ours.vqvae.decode = torch.compile(ours.vqvae.decode, backend="tilewright", options=options)

    def image(pipeline):
        seed = torch.Generator().manual_seed(0)
        return torch.from_numpy(pipeline(generator=seed, num_inference_steps=10, output_type="np").images)

    compare("torch.compile, latent diffusion", partial(image, ours), partial(image, theirs), rounds)


def main() -> None:
    cases = {label: partial(pretrained, name) for label, name in MODELS.items()}
    cases |= {"compiled-gpt2": compiled_gpt2, "compiled-diffusion": compiled_diffusion}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    for name in options.cases:
        cases[name](options.threads, options.rounds)


if __name__ == "__main__":
    main()
