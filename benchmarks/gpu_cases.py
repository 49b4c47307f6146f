"""What the GPU benchmark runs: operators and models in PyTorch, all seeded, so that nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Shape = tuple[int, ...]
Example = tuple[nn.Module, tuple[torch.Tensor, ...]]


@dataclass(frozen=True)
class GpuCase:
    make: Callable[[], Example]  # In float32.
    dtype: torch.dtype = torch.float16
    is_model: bool = False  # Its peer is then torch.compile. That of an operator is the library that PyTorch calls.
    dynamic: tuple[int, ...] = ()  # The axes of its inputs that we compile for all sizes.

    def source(self) -> dict[str, Any]:
        """For `tw.compile` and `tw.tune`."""
        module, inputs = self.example()
        if not self.dynamic:
            return {"source": module, "example_inputs": inputs}
        shapes = tuple(dict.fromkeys(self.dynamic, torch.export.Dim.AUTO) for _ in inputs)
        return {"source": torch.export.export(FirstOutput(module), inputs, dynamic_shapes=(shapes,))}

    def example(self) -> Example:
        torch.manual_seed(0)
        module, inputs = self.make()
        return module.eval().to(self.dtype), tuple(x.to(self.dtype) if x.is_floating_point() else x for x in inputs)


class Applied(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs)


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        result = self.model(*inputs)
        return result if torch.is_tensor(result) else result[0]


def function(apply: Callable[..., torch.Tensor], *shapes: Shape) -> Callable[[], Example]:
    return lambda: (Applied(apply), tuple(map(torch.randn, shapes)))


def layer(make: Callable[[], nn.Module], shape: Shape) -> Callable[[], Example]:
    return lambda: (make(), (torch.randn(shape),))


def attention(queries: Shape, keys: Shape, **options: bool) -> Callable[[], Example]:
    return function(partial(functional.scaled_dot_product_attention, **options), queries, keys, keys)


def resnet50() -> Example:
    from benchmarks import networks

    return FirstOutput(networks.seeded_resnet50()), (torch.randn(1, 3, 224, 224),)


def minilm() -> Example:
    from benchmarks import networks

    tokens = torch.randint(1000, 30000, (1, 128))
    return FirstOutput(networks.seeded_minilm()), (tokens, (torch.arange(128) < 109).long()[None])


OPERATORS = {
    "matmul": GpuCase(function(torch.matmul, (4096, 4096), (4096, 4096))),
    "matmul-float32": GpuCase(function(torch.matmul, (4096, 4096), (4096, 4096)), torch.float32),
    "matmul-odd": GpuCase(function(torch.matmul, (1000, 3000), (3000, 2008))),
    "linear": GpuCase(layer(lambda: nn.Sequential(nn.Linear(1024, 4096), nn.ReLU()), (8, 1024, 1024)), torch.bfloat16),
    "linear-thin": GpuCase(layer(lambda: nn.Linear(8192, 8192), (16, 8192))),
    "matvec": GpuCase(layer(lambda: nn.Linear(8192, 8192), (1, 8192))),
    "conv": GpuCase(layer(lambda: nn.Conv2d(256, 256, 3, padding=1), (32, 256, 28, 28))),
    "attention": GpuCase(attention((2, 16, 4096, 128), (2, 16, 4096, 128), is_causal=True)),
    "attention-short": GpuCase(attention((8, 12, 512, 64), (8, 12, 512, 64))),
    "attention-decoding": GpuCase(attention((4, 32, 1, 128), (4, 8, 8192, 128), enable_gqa=True)),
    "layer-norm": GpuCase(layer(lambda: nn.LayerNorm(4096), (16384, 4096))),
    "softmax": GpuCase(layer(lambda: nn.Softmax(-1), (65536, 1024))),
    "add": GpuCase(function(torch.add, (8192, 8192), (8192, 8192))),
}
MODELS = {
    "resnet50": GpuCase(resnet50, is_model=True),
    "resnet50-float32": GpuCase(resnet50, torch.float32, is_model=True),
    "minilm": GpuCase(minilm, is_model=True),
    "minilm-float32": GpuCase(minilm, torch.float32, is_model=True),
}
OPERATORS |= {
    f"{name}-dynamic": replace(OPERATORS[name], dynamic=(axis,))
    for name, axis in (("linear", 1), ("attention", 2), ("layer-norm", 0))
}
MODELS["minilm-dynamic"] = replace(MODELS["minilm"], dynamic=(1,))
CASES = OPERATORS | MODELS
