"""A seeded ResNet-50, as a graph and in PyTorch. It needs no download, and no particular release of PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.relay_like import Graph, GraphBuilder
from tilewright.tools.doctor.resnet import CLASSES, EPSILON, IMAGE_SHAPE, Layer

STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # The inner width, and the number of blocks.


@dataclass(frozen=True)
class ResNet:
    stem: Layer
    blocks: list[tuple[list[Layer], Layer | None]]  # Three layers, and the one on the shortcut.
    weights: Array
    bias: Array


def seeded(rng: np.random.Generator) -> ResNet:
    def normal(*shape: int, spread: float) -> Array:
        return rng.standard_normal(shape, np.float32) * np.float32(spread)

    def layer(inputs: int, outputs: int, kernel: int, stride: int = 1) -> Layer:
        scale, bias, mean, variance = normal(4, outputs, spread=0.1)
        weights = normal(outputs, inputs, kernel, kernel, spread=(inputs * kernel**2) ** -0.5)
        return Layer(weights, stride, (1 + scale, bias, mean, 1 + variance))

    blocks, channels = [], 64
    for width, count in STAGES:
        for position in range(count):
            stride = 2 if position == 0 and width > 64 else 1
            layers = [layer(channels, width, 1), layer(width, width, 3, stride), layer(width, 4 * width, 1)]
            blocks.append((layers, None if position else layer(channels, 4 * width, 1, stride)))
            channels = 4 * width
    return ResNet(layer(3, 64, 7, 2), blocks, normal(2048, CLASSES, spread=2048**-0.5), normal(CLASSES, spread=0.1))


def to_graph(network: ResNet) -> Graph:
    b = GraphBuilder()

    def apply(layer: Layer, x: Any) -> Any:
        pad = layer.weights.shape[-1] // 2
        convolved = b.conv(x, layer.weights, strides=(layer.stride,) * 2, pads=((pad, pad),) * 2)
        return b.batch_norm(convolved, *layer.norm, epsilon=EPSILON)

    x = b.relu(apply(network.stem, b.input("image", IMAGE_SHAPE)))
    x = b.max_pool(x, kernel=(3, 3), strides=(2, 2), pads=((1, 1), (1, 1)))
    for (first, second, third), shortcut in network.blocks:
        inner = apply(third, b.relu(apply(second, b.relu(apply(first, x)))))
        x = b.relu(b.add(inner, apply(shortcut, x) if shortcut else x))
    return b.finish({"logits": b.add(b.matmul(b.reduce_mean(x, axes=(2, 3)), network.weights), network.bias)})


def to_torch(network: ResNet, device: str) -> Callable[[Any], Any]:
    import torch
    from torch import nn

    def module(layer: Layer) -> nn.Module:
        outputs, inputs, kernel, _ = layer.weights.shape
        conv = nn.Conv2d(inputs, outputs, kernel, layer.stride, kernel // 2, bias=False)
        norm = nn.BatchNorm2d(outputs, EPSILON)
        places = conv.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var
        for place, values in zip(places, (layer.weights, *layer.norm)):
            place.data = torch.from_numpy(values)
        return nn.Sequential(conv, norm)

    class Block(nn.Module):
        def __init__(self, layers: list[Layer], shortcut: Layer | None) -> None:
            super().__init__()
            first, second, third = map(module, layers)
            self.inner = nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True), third)
            self.shortcut = module(shortcut) if shortcut else nn.Identity()

        def forward(self, x: Any) -> Any:
            return self.inner(x).add_(self.shortcut(x)).relu_()

    head = nn.Linear(*network.weights.shape)
    head.weight.data, head.bias.data = torch.from_numpy(network.weights.T.copy()), torch.from_numpy(network.bias)
    stem = module(network.stem), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    blocks = (Block(*block) for block in network.blocks)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head).to(device).eval()
