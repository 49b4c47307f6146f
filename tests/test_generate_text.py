"""The example that streams text, on a tiny Llama with seeded weights."""

import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, MistralConfig, MistralForCausalLM, PreTrainedTokenizerFast

import tilewright as tw
from examples import generate_text
from tilewright.runtime.model import first_program

WORDS = [f"w{n}" for n in range(100)]
LAYERS, CAPACITY = 2, 24


def test_it_prints_the_greedy_text_of_transformers(tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=100, num_hidden_layers=LAYERS, initializer_range=0.3, eos_token_id=None, **sizes)
    network = LlamaForCausalLM(config).eval()
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for part in (network, PreTrainedTokenizerFast(tokenizer_object=words)):
        part.save_pretrained(tmp_path)
    saved = tmp_path / "llama.twm"

    def printed(*flags):
        monkeypatch.setattr(sys, "argv", ["", "w5 w17 w3", "--model", str(tmp_path), *map(str, flags)])
        generate_text.main()
        return capsys.readouterr().out.split()

    tokens = network.generate(torch.tensor([[5, 17, 3]]), max_new_tokens=20, do_sample=False)[0, 3:]
    expected = [WORDS[token] for token in tokens]
    assert len(set(expected)) > 5
    assert printed("--tokens", 20, "--capacity", CAPACITY, "--save", saved) == expected
    assert printed("--tokens", 9, "--load", saved) == expected[:9]
    with pytest.raises(tw.InputError, match=f"is full.* holds {CAPACITY}"):
        printed("--load", saved)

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
    decoder = generate_text.export(network, CAPACITY, keep=0).module()
    logits = torch.cat([decoder(part) for part in tokens.split([4, 1, 1, 3], dim=1)], dim=1)
    torch.testing.assert_close(logits, network(tokens).logits)
