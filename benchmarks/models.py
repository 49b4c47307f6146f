"""The benchmark's ONNX models, fetched or exported on first use. `python -m benchmarks.models` gets them all.

They are kept in the folder that TILEWRIGHT_MODELS names, or else in the user's cache. PyTorch and transformers are
imported only to make a model that is missing, or to run one in PyTorch.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import platformdirs

from tilewright.dtypes import Array
from tilewright.files import write_atomically

if TYPE_CHECKING:
    import torch

# These libraries read the variables when they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

PADDING_SHARE = 0.15


@dataclass(frozen=True)
class Case:
    """One model, and inputs for it."""

    name: str
    make_inputs: Callable[[np.random.Generator, int], dict[str, Array]]
    output_names: tuple[str, ...] | None = None  # None leaves them to the exporter.
    shares: str | None = None  # The case whose model this one runs on other inputs.
    published: tuple[str, str] | None = None  # The repository and name of an ONNX file that takes any batch size.
    module: str = "networks"  # Where in this package the function is that builds it.

    def path(self, batch: int = 1) -> Path:
        """The model's ONNX file, which is made now if it is not in the cache."""
        if self.shares:
            return CASES[self.shares].path(batch)
        path = models_folder() / f"{self.name}{'' if batch == 1 or self.published else f'-batch{batch}'}.onnx"
        if not path.exists():
            model = download(*self.published) if self.published else self.export(batch)
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as file:
                file.write(model)
        return path

    def inputs(self, seed: int = 0, batch: int = 1) -> dict[str, Array]:
        return self.make_inputs(np.random.default_rng(seed), batch)

    def shapes(self, batch: int = 1) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.inputs(batch=batch).items()}

    def network(self) -> torch.nn.Module:
        """The same model in PyTorch, from the function of its name. It takes the inputs by keyword."""
        return getattr(import_module(f"benchmarks.{self.module}"), self.shares or self.name)()

    def tensors(self, batch: int = 1) -> tuple[torch.Tensor, ...]:
        """The inputs, as the network's positional arguments."""
        import torch

        return tuple(map(torch.from_numpy, self.inputs(batch=batch).values()))

    def export(self, batch: int) -> bytes:
        """The network as one ONNX file, weights included."""
        import torch

        # PyTorch's exporter fails on attention whose mask needs a gradient, as T5's position bias would.
        with torch.no_grad():
            program: Any = torch.onnx.export(
                self.network(),
                self.tensors(batch),
                input_names=list(self.shapes(batch)),
                output_names=self.output_names,
                verbose=False,
            )
        return bytes(program.model_proto.SerializeToString())


def models_folder() -> Path:
    return Path(os.environ.get("TILEWRIGHT_MODELS") or platformdirs.user_cache_path("tilewright-models"))


def download(repository: str, filename: str) -> bytes:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, filename)).read_bytes()


def images(rng: np.random.Generator, batch: int, size: int = 224) -> dict[str, Array]:
    return {"pixel_values": rng.standard_normal((batch, 3, size, size), dtype=np.float32)}


def mosaics(rng: np.random.Generator, batch: int) -> dict[str, Array]:
    """Squares of colour, 320 by 320. On white noise, a last bit of the input can move a detector's box by 1e-4."""
    return {"pixel_values": images(rng, batch, size=8)["pixel_values"].repeat(40, axis=2).repeat(40, axis=3)}


def spectrograms(rng: np.random.Generator, batch: int) -> dict[str, Array]:
    return {"input_features": rng.standard_normal((batch, 80, 3000), dtype=np.float32)}


def sentences(
    rng: np.random.Generator, batch: int, tokens: int = 128, typed: bool = True, vocabulary: int = 30522
) -> dict[str, Array]:
    """Random words as BERT's tokeniser would frame them: [CLS], the words, [SEP], then padding."""
    cls, sep, first_word = 101, 102, 1000
    padding = int(tokens * PADDING_SHARE)
    rows = rng.integers(first_word, vocabulary, (batch, tokens - padding - 2))
    ids = np.array([[cls, *words, sep, *[0] * padding] for words in rows], dtype=np.int64)
    types = {"token_type_ids": np.zeros_like(ids)} if typed else {}
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), **types}


def prompts(rng: np.random.Generator, batch: int, tokens: int = 64, vocabulary: int = 32000) -> dict[str, Array]:
    """By default, tokens that both GPT-2 and T5 have."""
    return {"input_ids": rng.integers(2, vocabulary, (batch, tokens))}


def padded_prompts(rng: np.random.Generator, batch: int) -> dict[str, Array]:
    ids = prompts(rng, batch)["input_ids"]
    ids[:, -int(ids.shape[1] * PADDING_SHARE) :] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}


def decoder_states(rng: np.random.Generator, batch: int) -> dict[str, Array]:
    """For T5-small: one new token, 64 encoded ones, and a cache of 16 for each of 6 layers and 8 heads."""
    encoded = rng.standard_normal((batch, 64, 512), dtype=np.float32) / 5  # The size of the encoder's own outputs.
    keys, values = rng.standard_normal((2, 6, batch, 8, 16, 64), dtype=np.float32)
    return {**prompts(rng, batch, tokens=1), "encoded": encoded, "past_keys": keys, "past_values": values}


def series(rng: np.random.Generator, batch: int) -> dict[str, Array]:
    return {"input": rng.standard_normal((100, batch, 128), dtype=np.float32)}


def latents(rng: np.random.Generator, batch: int, size: int = 16) -> dict[str, Array]:
    return {"latents": rng.standard_normal((batch, 4, size, size), dtype=np.float32)}


def noisy_latents(rng: np.random.Generator, batch: int, size: int = 32) -> dict[str, Array]:
    context = rng.standard_normal((batch, 77, 256), dtype=np.float32)
    return {**latents(rng, batch, size), "timestep": rng.integers(1000, size=batch), "context": context}


HEADLINE = (
    Case("resnet18", images, ("logits",)),
    Case("resnet50", images, ("logits",)),
    Case("mobilenetv2", images, ("logits",)),
    Case("minilm", sentences, published=("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
    Case("minilm16", partial(sentences, tokens=16), shares="minilm"),
    Case("dinov2", images),
    Case("whisper", spectrograms),
)
# These show whether default schedules hold on architectures that they were not made for.
FURTHER = (
    Case("convnext", images, ("logits",)),
    Case("regnet", images, ("logits",)),
    Case("distilbert", partial(sentences, typed=False), ("last_hidden_state",)),
    Case("unet", images, ("logits",)),
)
# These need much more of an importer: masks, caches, recurrences, position tables and group norms.
IMPORTS = (
    Case("distilgpt2", prompts, ("logits",)),
    Case("t5_encoder", padded_prompts, ("last_hidden_state",)),
    Case("t5_step", decoder_states, ("logits", "keys", "values")),
    Case("detr", mosaics, ("logits", "pred_boxes")),
    Case("lstm", series, ("output", "hidden", "cell")),
    Case("diffusion_unet", noisy_latents, ("noise",)),
    Case("vae_decoder", latents, ("image",)),
)
CASES = {case.name: case for case in (*HEADLINE, *FURTHER, *IMPORTS)}
SETS = {"headline": HEADLINE, "further": FURTHER, "imports": IMPORTS, "all": tuple(CASES.values())}


def add_case_arguments(
    parser: argparse.ArgumentParser, default: str = "headline", sets: Mapping[str, Sequence[Case]] = SETS
) -> None:
    """`cases` and `--batch`. Pass the former to `chosen_cases`."""
    choices = _choices(sets)
    names = ", ".join(choices)

    def known(name: str) -> str:
        if name not in choices:
            raise argparse.ArgumentTypeError(f"there is no case {name!r}; choose from {names}")
        return name

    parser.add_argument("cases", nargs="*", type=known, default=[default], help=f"of {names}; by default, {default}")
    parser.add_argument("--batch", type=positive, default=1)


def chosen_cases(names: list[str], sets: Mapping[str, Sequence[Case]] = SETS) -> list[Case]:
    return list(dict.fromkeys(case for name in names for case in _choices(sets)[name]))


def _choices(sets: Mapping[str, Sequence[Case]]) -> dict[str, Sequence[Case]]:
    return {**{case.name: [case] for case in sets["all"]}, **sets}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_arguments(parser, default="all")
    arguments = parser.parse_args()
    for case in chosen_cases(arguments.cases):
        print(f"{case.name:<16} {case.path(arguments.batch)}", flush=True)


if __name__ == "__main__":
    main()
