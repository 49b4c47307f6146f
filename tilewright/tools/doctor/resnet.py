"""The demo's ResNet-18, written twice: as a graph, and in plain NumPy to check the compiled graph against."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.dtypes import Array
from tilewright.relay_like import Graph, GraphBuilder, Value

IMAGE_SHAPE = (1, 3, 224, 224)
CLASSES = 1000
EPSILON = 1e-5


@dataclass(frozen=True)
class Layer:
    """A convolution that is padded by half its kernel, and then a batch norm."""

    weights: Array
    stride: int
    norm: tuple[Array, ...]  # Scale, bias, mean and variance.


@dataclass(frozen=True)
class Block:
    first: Layer
    second: Layer
    shortcut: Layer | None


@dataclass(frozen=True)
class ResNet:
    stem: Layer
    blocks: tuple[Block, ...]
    weights: Array
    bias: Array


def seeded_resnet18(rng: np.random.Generator) -> ResNet:
    """Weights are scaled so that activations neither vanish nor explode; either would hide a wrong kernel."""

    def normal(*shape: int, spread: float) -> Array:
        return rng.standard_normal(shape, np.float32) * np.float32(spread)

    def layer(inputs: int, outputs: int, kernel: int, stride: int) -> Layer:
        weights = normal(outputs, inputs, kernel, kernel, spread=(inputs * kernel**2) ** -0.5)
        scale, bias, mean, variance = normal(4, outputs, spread=0.1)
        return Layer(weights, stride, (1 + scale, bias, mean, 1 + variance))

    def block(inputs: int, outputs: int) -> Block:
        stride = outputs // inputs
        shortcut = layer(inputs, outputs, 1, stride) if stride > 1 else None
        return Block(layer(inputs, outputs, 3, stride), layer(outputs, outputs, 3, 1), shortcut)

    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    blocks = tuple(map(block, widths, widths[1:]))
    return ResNet(layer(3, 64, 7, 2), blocks, normal(512, CLASSES, spread=512**-0.5), normal(CLASSES, spread=0.1))


def to_graph(network: ResNet) -> Graph:
    b = GraphBuilder()

    def apply(layer: Layer, x: Value) -> Value:
        pad = layer.weights.shape[-1] // 2
        convolved = b.conv(x, layer.weights, strides=(layer.stride,) * 2, pads=((pad, pad),) * 2)
        normalised: Value = b.batch_norm(convolved, *layer.norm, epsilon=EPSILON)
        return normalised

    x = b.relu(apply(network.stem, b.input("image", IMAGE_SHAPE)))
    x = b.max_pool(x, kernel=(3, 3), strides=(2, 2), pads=((1, 1), (1, 1)))
    for block in network.blocks:
        shortcut = apply(block.shortcut, x) if block.shortcut else x
        x = b.relu(b.add(apply(block.second, b.relu(apply(block.first, x))), shortcut))
    return b.finish({"logits": b.add(b.matmul(b.reduce_mean(x, axes=(2, 3)), network.weights), network.bias)})


def forward(network: ResNet, images: Array) -> Array:
    """The logits, computed in float64 and with no code of the compiler's."""

    def windows(x: Array, kernel: int, stride: int, padding: float) -> Array:
        padded = np.pad(x, [(0, 0)] + [(kernel // 2, kernel // 2)] * 2 + [(0, 0)], constant_values=padding)
        return sliding_window_view(padded, (kernel, kernel), axis=(1, 2))[:, ::stride, ::stride]

    def apply(layer: Layer, x: Array) -> Array:
        scale, bias, mean, variance = layer.norm
        patches = windows(x, layer.weights.shape[-1], layer.stride, 0)
        convolved = np.tensordot(patches, layer.weights, axes=((3, 4, 5), (1, 2, 3)))
        return np.asarray((convolved - mean) / np.sqrt(variance + EPSILON) * scale + bias)

    x = images.astype(np.float64).transpose(0, 2, 3, 1)  # With channels last, their parameters broadcast.
    x = windows(apply(network.stem, x).clip(0), 3, 2, -np.inf).max(axis=(4, 5))
    for block in network.blocks:
        shortcut = apply(block.shortcut, x) if block.shortcut else x
        x = (apply(block.second, apply(block.first, x).clip(0)) + shortcut).clip(0)
    return np.asarray(x.mean(axis=(1, 2)) @ network.weights + network.bias)
