"""Generating text, on a tiny Llama with seeded weights."""

from itertools import islice

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, MistralConfig, MistralForCausalLM, PreTrainedTokenizerFast

import tilewright as tw
from benchmarks import static_cache
from examples import generate_text
from tilewright.runtime.model import first_program

WORDS = [f"w{n}" for n in range(100)]
LAYERS, CAPACITY = 2, 24


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=100, num_hidden_layers=LAYERS, initializer_range=0.3, eos_token_id=None, **sizes)
    return LlamaForCausalLM(config).eval()


def greedy(network, count):
    tokens = network.generate(torch.tensor([[5, 17, 3]]), max_new_tokens=count, do_sample=False)[0, 3:].tolist()
    assert len(set(tokens)) > 5
    return tokens


@pytest.mark.full
def test_the_example_prints_the_greedy_text_of_transformers(tmp_path, capsys):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages[0].content }}")
    for part in (network := llama(), tokenizer):
        part.save_pretrained(tmp_path)
    generate_text.main("w5 w17 w3", tmp_path)
    assert capsys.readouterr().out.split() == [WORDS[token] for token in greedy(network, 128)]


def test_a_static_cache_is_state(tmp_path):
    network, saved = llama(), tmp_path / "llama.twm"
    tw.compile(static_cache.export(network, CAPACITY)).save(saved)
    tokens = static_cache.generate(tw.load(saved), [5, 17, 3])
    assert list(islice(tokens, 20)) == greedy(network, 20)
    with pytest.raises(tw.InputError, match=f"is full.* holds {CAPACITY}"):
        list(tokens)

    program = first_program(tw.load(saved))
    assert sum(slot.in_place for slot in program.state) == 2 * LAYERS
    kernels = {(step.name.partition("@")[0], step.sources) for step in program.steps if step.undoes is None}
    # A layer has 7 products, 2 norms, 2 rotations, 2 writes with their indices, and attention as one kernel.
    # The mask is measured once for all.
    assert len(kernels) <= 15 + 16 * LAYERS


@pytest.mark.parametrize("window", [3, pytest.param(2 * CAPACITY, marks=pytest.mark.full)])
def test_the_exported_cache_keeps_count_under_a_sliding_window(window):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = MistralConfig(vocab_size=20, num_hidden_layers=1, initializer_range=0.3, sliding_window=window, **sizes)
    network, tokens = MistralForCausalLM(config).eval(), torch.randint(20, (1, 9))
    decoder = static_cache.export(network, CAPACITY, keep=0).module()
    logits = torch.cat([decoder(part) for part in tokens.split([4, 1, 1, 3], dim=1)], dim=1)
    torch.testing.assert_close(logits, network(tokens).logits)
