"""What weight-only quantisation costs a language model, in perplexity on the start of a text file.

PyTorch runs the model with the real numbers that our rounded weights stand for, so this measures the rounding alone.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import positive
from tilewright.relay_like.packed_matrix import pack_matrix
from tilewright.relay_like.weight_rounding import check_kind, round_matrix


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--start", default="", help="the words at which to begin")
    parser.add_argument("--tokens", type=positive, default=1024)
    parser.add_argument("--weights", nargs="+", default=["int8", "int8:32", "int4", "int4:64"])
    options = parser.parse_args()

    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", " ".join(options.text.read_text(encoding="utf-8").split())
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    ids = AutoTokenizer.from_pretrained(name)(
        text[text.index(options.start) :], return_tensors="pt", truncation=True, max_length=options.tokens
    ).input_ids
    matrices = [(each, each.numpy().T.copy()) for each in model.parameters() if each.ndim == 2]
    exact = model(ids, labels=ids).loss.exp().item()
    print(f"float32: {exact:.2f} on {ids.numel()} tokens, {sum(x.nbytes for _, x in matrices) / 1e6:.0f} MB")
    for kind in options.weights:
        scheme, seconds, size = check_kind(kind), 0.0, 0
        for parameter, matrix in matrices:
            start = time.perf_counter()
            rounded = round_matrix(matrix, scheme)
            packed = pack_matrix(rounded.steps, rounded.scales, np.int8(0), scheme.group)
            seconds += time.perf_counter() - start
            size += sum(x.data.nbytes for x in packed.operands)
            scales = rounded.scales[np.arange(len(matrix)) // (scheme.group or len(matrix))]
            parameter.copy_(torch.from_numpy((rounded.steps * scales).T))
        found = model(ids, labels=ids).loss.exp().item()
        print(f"{kind}: {found:.2f} ({found / exact - 1:+.1%}), {size / 1e6:.0f} MB, rounded in {seconds:.1f} s")


if __name__ == "__main__":
    main()
