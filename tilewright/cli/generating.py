"""`tilewright generate`."""

from __future__ import annotations

import time
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright.cli import options
from tilewright.cli.printing import show, show_json, tell


def generate_text(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="It goes into the chat template, if there is one.")],
    tokens: Annotated[int, typer.Option("--tokens", metavar="N", min=1, help="The most tokens to generate.")] = 128,
    weights: options.Weights = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Stream text from a language model, as its own settings for generation say."""
    given = {"weights": weights, "precision": precision, "threads": threads}
    network = tw.from_pretrained(model, **{name: x for name, x in given.items() if x is not None})
    if not network.can_generate() or network.main_input_name != "input_ids":
        raise tw.UnsupportedError(f"{model} is a {type(network).__name__}, which does not continue text")
    from transformers import AutoTokenizer, TextStreamer

    from tilewright.frontends.pytorch.exporting import torch_failures

    with torch_failures(f"transformers cannot load a tokenizer from {model}"):
        tokenizer: Any = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    if not inputs["input_ids"].numel():
        raise tw.InputError("the prompt is empty")
    times: list[float] = []
    pieces: list[str] = []

    def note_time(_: Any, scores: Any) -> Any:
        times.append(time.perf_counter())
        return scores

    def take(text: str, stream_end: bool = False) -> None:
        pieces.append(text)
        if not as_json:
            show(text, "\n" * stream_end)

    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    streamer.on_finalized_text = take
    network.generate(**inputs, max_new_tokens=tokens, streamer=streamer, logits_processor=[note_time])
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    if as_json:
        show_json({"text": "".join(pieces), "tokens": len(times), "tokens_per_second": rate})
    elif rate:
        tell(f"{rate:.1f} tokens a second")
