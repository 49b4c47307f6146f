"""The benchmark's ONNX models, fetched or exported on first use. `python -m benchmarks.models` gets them all.

They are kept in the folder that TILEWRIGHT_MODELS names, or else in the user's cache. PyTorch and transformers are
imported only to make a model that is missing.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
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

IMAGE_SHAPE = (1, 3, 224, 224)
CLASSES = 1000
TOKENS = 128
PADDING_TOKENS = 19


@dataclass(frozen=True)
class Case:
    """One model, and inputs for it at batch size 1."""

    name: str
    make_model: Callable[[], bytes]
    make_inputs: Callable[[np.random.Generator], dict[str, Array]]

    def path(self) -> Path:
        """The model's ONNX file, which is made now if it is not in the cache."""
        path = models_folder() / f"{self.name}.onnx"
        if not path.exists():
            model = self.make_model()
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as file:
                file.write(model)
        return path

    def inputs(self, seed: int = 0) -> dict[str, Array]:
        return self.make_inputs(np.random.default_rng(seed))


def models_folder() -> Path:
    return Path(os.environ.get("TILEWRIGHT_MODELS") or platformdirs.user_cache_path("tilewright-models"))


def image(rng: np.random.Generator) -> dict[str, Array]:
    return {"pixel_values": rng.standard_normal(IMAGE_SHAPE, dtype=np.float32)}


def sentence(rng: np.random.Generator) -> dict[str, Array]:
    """Random words as BERT's tokeniser would frame them: [CLS], the words, [SEP], then padding."""
    cls, sep, first_word, vocabulary = 101, 102, 1000, 30522
    words = rng.integers(first_word, vocabulary, TOKENS - PADDING_TOKENS - 2)
    ids = np.array([[cls, *words, sep, *[0] * PADDING_TOKENS]], dtype=np.int64)
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def resnet18() -> torch.nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512])
    config.num_labels = CLASSES
    return with_seeded_weights(ResNetForImageClassification(config))


def mobilenetv2() -> torch.nn.Module:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config()
    config.num_labels = CLASSES
    return with_seeded_weights(MobileNetV2ForImageClassification(config))


def resnet50() -> torch.nn.Module:
    from transformers import ResNetForImageClassification

    network: torch.nn.Module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return network.eval()


def with_seeded_weights(network: torch.nn.Module) -> torch.nn.Module:
    """Give `network` random weights under which its activations stay near 1, as a trained network's do.

    With transformers' own initial weights MobileNetV2's activations vanish, so that a wrong kernel would pass a check
    of the logits. Here each batch norm takes its statistics from real activations, which holds every layer's scale.
    """
    import torch

    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
                layer.weight.normal_(0, layer.weight[0].numel() ** -0.5, generator=generator)
                if layer.bias is not None:
                    layer.bias.normal_(0, 0.1, generator=generator)
            elif isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.uniform_(0.5, 1.0, generator=generator)
                # A random network whose ReLUs cut at the mean is chaotic: each layer magnifies rounding errors.
                layer.bias.normal_(0.5, 0.2, generator=generator)
                layer.momentum = 1.0
        network.train()(torch.randn((4, *IMAGE_SHAPE[1:]), generator=generator))
    return network.eval()


def export(network: torch.nn.Module) -> bytes:
    """An image classifier as one ONNX file, weights included."""
    import torch

    program: Any = torch.onnx.export(
        network, (torch.zeros(IMAGE_SHAPE),), input_names=["pixel_values"], output_names=["logits"], verbose=False
    )
    return bytes(program.model_proto.SerializeToString())


def download(repository: str, filename: str) -> bytes:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, filename)).read_bytes()


CASES = {
    case.name: case
    for case in (
        Case("resnet18", lambda: export(resnet18()), image),
        Case("resnet50", lambda: export(resnet50()), image),
        Case("mobilenetv2", lambda: export(mobilenetv2()), image),
        Case("minilm", lambda: download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), sentence),
    )
}


def main() -> None:
    for case in CASES.values():
        print(f"{case.name:<12} {case.path()}", flush=True)


if __name__ == "__main__":
    main()
