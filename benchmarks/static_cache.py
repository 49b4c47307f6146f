"""A language model with a static cache, for `tw.compile`: the length is dynamic, and the cache is state."""

import numpy as np
import torch
from transformers import Cache, StaticLayer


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
