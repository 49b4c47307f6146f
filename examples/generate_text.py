"""Stream text from a language model. One compiled model reads the prompt and then decodes, a token at a time.

    pip install '.[torch]' transformers
    python examples/generate_text.py "Why is the sky blue?" --weights int8 --save smollm.twm
    python examples/generate_text.py "Name three rivers." --load smollm.twm

The length of the input is a dynamic dimension, and the key-value cache is state that stays inside the model.
"""

import argparse
import sys
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, StaticLayer

import tilewright as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Or distilbert/distilgpt2.


class Decoder(torch.nn.Module):
    """Takes the next tokens, adds them to its cache, and returns the logits after the last `keep` (0 is all)."""

    def __init__(self, network, capacity, keep=1):
        super().__init__()
        config, self.network, self.keep = network.config, network, keep
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        depth = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        # Layers with a sliding window keep every token too, and their masks hide the old ones. Their own kind of cache
        # counts tokens in a Python integer, which an export would freeze at zero.
        self.cache = Cache(layers=[StaticLayer(capacity) for _ in range(config.num_hidden_layers)])
        self.cache.early_initialization(1, heads, depth, torch.float32, "cpu")

    def forward(self, tokens):
        return self.network(tokens, past_key_values=self.cache, logits_to_keep=self.keep).logits


def export(network, capacity, keep=1):
    length = torch.export.Dim("length", max=capacity)
    with torch.no_grad():
        example = torch.zeros((1, 2), dtype=torch.int64)
        return torch.export.export(Decoder(network, capacity, keep), (example,), dynamic_shapes=({1: length},))


def generate(model, prompt):
    """Greedy tokens, until the cache is full."""
    model.reset()
    tokens = np.array([prompt], np.int64)
    while True:
        [logits] = model.run({"tokens": tokens})
        tokens = logits[:, -1].argmax(axis=-1, keepdims=True)
        yield tokens.item()


def encode(tokenizer, text):
    if tokenizer.chat_template:
        message = {"role": "user", "content": text}
        text = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    return tokenizer(text)["input_ids"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--tokens", type=int, default=128, help="the most tokens to generate")
    parser.add_argument("--capacity", type=int, default=1024, help="the tokens that the cache holds")
    parser.add_argument("--weights", choices=["int8", "int4"], help="quantise the weights")
    parser.add_argument("--save", metavar="FILE.twm", help="keep the compiled model")
    parser.add_argument("--load", metavar="FILE.twm", help="use a model that was kept")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if options.load:
        model = tw.load(options.load)
    else:
        network = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
        model = tw.compile(export(network, options.capacity), weights=options.weights)
        del network
    if options.save:
        model.save(options.save)

    tokens, shown, times = [], 0, []
    for _, token in zip(range(options.tokens), generate(model, encode(tokenizer, options.prompt))):
        times.append(time.perf_counter())
        if token == tokenizer.eos_token_id:
            break
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")  # A character may span tokens.
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))
    print()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except tw.TilewrightError as error:
        sys.exit(f"\n{error}")
