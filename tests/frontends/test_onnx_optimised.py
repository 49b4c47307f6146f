"""The operators that ONNX Runtime's optimiser writes, against ONNX Runtime or, where only its GPU has one, PyTorch."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import tilewright as tw
from tests.frontends.onnx_models import assert_close, assert_matches_reference, foreign, run_model, run_reference, seeds


class Draw(random.Random):
    def floats(self, *shape):
        return np.random.default_rng(self.getrandbits(32)).standard_normal(shape, np.float32)

    def integers(self, low, high, *shape, dtype="int32"):
        return np.random.default_rng(self.getrandbits(32)).integers(low, high, shape).astype(dtype)

    def perhaps(self, x):
        return x if self.random() < 0.5 else None

    def some(self, **attributes):
        return {name: value for name, value in attributes.items() if self.random() < 0.5}

    def mask(self, batch, length, total, ranks=(1, 2, 3)):
        ends, raw = self.integers(1, total + 1, batch), self.integers(0, 2, batch, length, total)
        raw[..., 0] = 1
        return self.choice(
            [None, *[{0: np.concatenate([ends, ends // 2]), 1: ends, 2: raw[:, 0], 3: raw}[n] for n in ranks]]
        )


ACTIVATIONS = {
    "Relu": [],
    "Tanh": [],
    "Sigmoid": [],
    "LeakyRelu": [0.2],
    "Clip": [-1.0, 2.0],
    "HardSigmoid": [0.3, 0.4],
}


def fused_conv(d):
    name, groups = d.choice(list(ACTIVATIONS)), d.choice([1, 2])
    inputs = (
        d.floats(2, 4, 6, 5),
        d.floats(6, 4 // groups, 3, 3),
        d.perhaps(d.floats(6)),
        d.perhaps(d.floats(2, 6, 3, 5)),
    )
    parameters = {"activation_params": ACTIVATIONS[name]} if ACTIVATIONS[name] else {}
    return foreign(
        "FusedConv", inputs, constants=[1, 2], activation=name, group=groups, strides=[2, 1], pads=[1] * 4, **parameters
    )


def fused_gemm(d):
    name = d.choice([each for each in ACTIVATIONS if each != "Clip"])
    attributes = d.some(alpha=0.5, beta=2.0, transA=1, transB=1) | dict(
        zip(("activation_alpha", "activation_beta"), ACTIVATIONS[name])
    )
    return foreign("FusedGemm", [d.floats(5, 5), d.floats(5, 5), d.perhaps(d.floats(5))], activation=name, **attributes)


def fused_matmul(d):
    attributes = d.some(alpha=0.5, transA=1, transB=1, transBatchA=1, transBatchB=1)
    return foreign("FusedMatMul", [d.floats(3, 3, 3, 3), d.floats(3, 3, 3, 3)], **attributes)


def gelus(d):
    op = d.choice(["Gelu", "BiasGelu", "FastGelu", "QuickGelu"])
    bias = {"BiasGelu": [d.floats(7)], "FastGelu": [d.perhaps(d.floats(7))]}.get(op, [])
    return foreign(op, [d.floats(2, 3, 7), *bias], **d.some(alpha=1.2) if op == "QuickGelu" else {})


def skip_norm(d):
    skip = d.floats(*d.choice([(2, 3, 8), (1, 3, 8), (3, 8)]))
    inputs = d.floats(2, 3, 8), skip, d.floats(8), d.perhaps(d.floats(8)), d.perhaps(d.floats(8))
    model, feeds = foreign("SkipLayerNormalization", inputs, 4, **d.some(epsilon=0.1))
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    return model, feeds


def embedding_norm(d):
    segments, mask = d.perhaps(d.integers(0, 2, 2, 5)), d.perhaps(np.int32([[1] * 5, [1, 1, 0, 0, 0]]))
    tables = d.floats(9, 8), d.floats(7, 8), None if segments is None else d.floats(2, 8)
    positions = d.perhaps(d.integers(0, 7, d.choice([1, 2]), 5))
    inputs = d.integers(0, 9, 2, 5), segments, *tables, d.floats(8), d.floats(8), mask, positions
    return foreign("EmbedLayerNormalization", inputs, 3, constants=range(2, 7), **d.some(epsilon=0.1))


def attention(d):
    length, past = d.choice([1, 4]), d.perhaps(d.floats(2, 2, 2, 3, 4))
    total, widths = length + 3 * (past is not None), [8, 8, 8 if past is not None else d.choice([8, 12])]
    bias = d.perhaps(d.floats(d.choice([1, 2]), d.choice([1, 2]), length, total)) if past is None else None
    attributes = d.some(unidirectional=1, scale=0.3, mask_filter_value=-3.0) | (
        {"qkv_hidden_sizes": widths} if widths[2] > 8 else {}
    )
    inputs = (
        d.floats(2, length, 6),
        d.floats(6, sum(widths)),
        d.floats(sum(widths)),
        d.mask(2, length, total, range(4)),
        past,
        bias,
    )
    return foreign("Attention", inputs, 1 + (past is not None), constants=[1, 2], num_heads=2, **attributes)


def quantized_attention(d):
    past, columns, kind = d.perhaps(d.floats(2, 2, 2, 3, 4)), d.choice([(), (24,)]), d.choice(["int8", "uint8"])
    operands = d.integers(0, 256, 2, 4, 6, dtype="uint8"), d.integers(0, 60, 6, 24, dtype=kind), d.floats(24)
    scales = np.float32(0.01), np.abs(d.floats(*columns)) / 50
    zeros = d.perhaps(np.uint8(120)), d.perhaps(d.integers(20, 40, *columns, dtype=kind))
    inputs = *operands, *scales, d.mask(2, 4, 4 + 3 * (past is not None), (1, 2)), *zeros, past
    return foreign(
        "QAttention", inputs, 1 + (past is not None), constants=[1, 2, 4, 7], num_heads=2, **d.some(unidirectional=1)
    )


def multi_head_attention(d):
    causal, has_past = d.random() < 0.3, d.random() < 0.4
    keys, are_heads = 4 if causal else 5, not (has_past or causal) and d.random() < 0.3
    total, pasts = keys + 3 * has_past, [d.floats(2, 2, 3, 4) if has_past else None for _ in "kv"]
    operands = d.floats(2, 4, 8), *[d.floats(2, 2, keys, 4) if are_heads else d.floats(2, keys, 8) for _ in "kv"]
    inputs = *operands, d.perhaps(d.floats(24)), d.mask(2, 4, total), d.perhaps(d.floats(2, 1, 4, total)), *pasts
    return foreign(
        "MultiHeadAttention", inputs, 1 + 2 * has_past, num_heads=2, unidirectional=int(causal), **d.some(scale=0.3)
    )


def grouped_attention(d, **fixed):
    length, past = d.choice([(4, 0), (1, 5), (3, 5)])
    batch, total, room = 1 if past and length > 1 else 2, length + past, d.choice([past, 10])
    attributes = d.some(
        softcap=2.0, scale=0.4, smooth_softmax=1, do_rotary=1, rotary_interleaved=1, qk_output=d.choice([1, 2])
    )
    attributes |= d.choice([{}, {"causal": 0}, {"local_window_size": 3}]) | fixed
    caches = [d.floats(batch, 2, room, 16) * (np.arange(room) < past)[:, None] for _ in "kv"]
    angles, rotates = d.floats(20, 8), "do_rotary" in attributes
    ids = d.perhaps(d.integers(0, 9, batch, length, dtype="int64")) if rotates else None
    inputs = (
        [d.floats(batch, length, width) for width in (64, 32, 32)]
        + caches
        + [np.int32([total - 1] * batch), np.int32(total)]
    )
    inputs += [np.cos(angles), np.sin(angles)] if rotates else [None, None]
    inputs += [ids, d.perhaps(d.floats(1, d.choice([1, 4]), length, total)), d.perhaps(d.floats(4))]
    if room == 10:
        attributes.pop("qk_output", None)
    return foreign(
        "GroupQueryAttention", inputs, 3 + ("qk_output" in attributes), num_heads=4, kv_num_heads=2, **attributes
    )


def experts(d):
    kind = d.choice(["relu", "gelu", "silu", "identity", "swiglu"])
    attributes = d.some(normalize_routing_weights=1) | {"k": d.choice([1, 2]), "activation_type": kind}
    if kind == "swiglu":
        attributes |= {"swiglu_fusion": 1} | d.some(activation_alpha=1.7, activation_beta=1.0, swiglu_limit=2.0)
    wide = 12 * (1 + (kind == "swiglu"))
    layers = d.floats(4, wide, 8), d.perhaps(d.floats(4, wide)), d.floats(4, 8, 12), d.perhaps(d.floats(4, 8))
    return foreign(
        "MoE", [d.floats(*d.choice([(6, 8), (2, 3, 8)])), d.floats(6, 4), *layers], constants=range(2, 6), **attributes
    )


def quantized_experts(d):
    """ONNX Runtime's CPU always normalises the softmax's shares, and rounds the activations for blocks of bytes."""
    (bits, block), layers, zeros = d.choice([(4, 0), (4, 16), (8, 0)]), [], []
    has_zeros = d.random() < 0.5
    for rows in (64, 32):
        blocks = (2,) if block else ()
        layers += [d.integers(0, 256, 4, rows, 4 * bits, dtype="uint8"), np.abs(d.floats(4, rows, *blocks)) / 2**bits]
        layers.append(d.perhaps(d.floats(4, rows)))
        shape = (rows, bits // 4) if block else (rows * bits // 8,)
        zeros.append(d.integers(0, 256, 4, *shape, dtype="uint8") if has_zeros else None)
    attributes = d.some(activation_alpha=1.7) | ({"block_size": block} if block else {})
    inputs = d.floats(6, 32), d.floats(6, 4), *layers, None, None, None, *zeros, None, d.perhaps(np.abs(d.floats(6, 4)))
    attributes["normalize_routing_weights"] = int(inputs[-1] is None or d.random() < 0.5)
    options = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": bits}
    return foreign("QMoE", inputs, constants=range(2, 14), **options, **attributes)


def products_in_bytes(d):
    columns, weights = d.choice([(), (5,)]), d.integers(0, 256, 6, 5, dtype="uint8")
    scale, zero, bias = (
        np.abs(d.floats(*columns)) / 99,
        d.perhaps(d.integers(99, 150, *columns, dtype="uint8")),
        d.perhaps(d.floats(5)),
    )
    if d.random() < 0.5:
        return foreign("DynamicQuantizeMatMul", [d.floats(2, 3, 6), weights, scale, zero, bias], constants=range(1, 5))
    inputs = d.integers(0, 256, 3, 6, dtype="uint8"), weights, np.float32(0.02), scale, np.uint8(7), zero, bias
    return foreign("MatMulIntegerToFloat", inputs, constants=[1, 3, 5, 6])


FAMILIES = [
    *(fused_conv, fused_gemm, fused_matmul, gelus, skip_norm, embedding_norm, attention, quantized_attention),
    *(multi_head_attention, grouped_attention, experts, quantized_experts, products_in_bytes),
]


@seeds(24)
@pytest.mark.parametrize("family", FAMILIES)
def test_an_operator_matches_onnx_runtime(family, seed, tmp_path):
    source, feeds = family(Draw(seed))
    tw.compile(source, log=False).save(tmp_path / "m.twm")
    for found, wanted in zip(tw.load(tmp_path / "m.twm").run(feeds), run_reference(source, feeds), strict=True):
        assert_close(found, wanted, 1e-4, 1e-4)


def decoding(d, cache, lengths, more, **attributes):
    """Our results and ONNX Runtime's, each with its own cache, for chunks of these lengths."""
    total, caches = 0, [[cache, cache], [cache, cache]]
    for length, count in lengths:
        tokens, total = [d.floats(1, length, width) for width in (64, 32, 32)], total + count
        results = []
        for run, own in zip((run_model, run_reference), caches):
            inputs = [*tokens, *own, np.int32([total - 1]), np.int32(max(total, length)), *[None] * 5, *more(count)]
            y, *own[:] = run(*foreign("GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, **attributes))
            results.append(y[:, :count])
        yield results


@pytest.mark.parametrize(
    ("cache", "more", "attributes"),
    [
        (np.zeros((1, 2, 5, 16), "float32"), lambda _: [], {"sliding_window_cache": 1, "local_window_size": 3}),
        *[
            pytest.param(
                np.zeros((1, 2, 12, 2 * bits), "int8" if bits == 8 else "uint8"),
                lambda _, scale=scale: [scale, scale * 2],
                {"kv_cache_bit_width": bits, "k_quant_type": kind, "v_quant_type": kind},
                marks=pytest.mark.full,
            )
            for bits in (8, 4)
            for kind, scale in (
                ("PER_TENSOR", np.float32([0.2])),
                ("PER_CHANNEL", np.linspace(0.1, 0.3, 32, dtype="float32")),
            )
        ],
    ],
)
def test_caches_that_slide_or_are_quantised(cache, more, attributes):
    for ours, theirs in decoding(Draw(0), cache, [(4, 4), (1, 1), (1, 1), (3, 3)], more, **attributes):
        assert_close(ours, theirs, 1e-4, 1e-4)


@pytest.mark.full
def test_chunks_of_one_length_with_padding():
    cache, chunks = np.zeros((1, 2, 12, 16), "float32"), [(4, 4), (4, 2), (4, 3)]
    for ours, theirs in decoding(Draw(0), cache, chunks, lambda count: [*[None] * 4, np.int32([count])]):
        assert_close(ours, theirs, 1e-4, 1e-4)


def test_queries_and_keys_are_normalised_by_head():
    d, sizes = Draw(0), [np.int32([2]), np.int32(3)]
    (q, k, v), weights = (d.floats(1, 3, width) for width in (64, 32, 32)), (d.floats(16), d.floats(16))
    normed = [
        functional.rms_norm(torch.tensor(x).view(1, 3, -1, 16), [16], torch.tensor(w), 0.1).flatten(2).numpy()
        for x, w in zip((q, k), weights)
    ]
    heads = {"num_heads": 4, "kv_num_heads": 2}
    fused = foreign(
        "GroupQueryAttention", [q, k, v, None, None, *sizes, *[None] * 7, *weights], qk_norm_epsilon=0.1, **heads
    )
    plain = foreign("GroupQueryAttention", [*normed, v, None, None, *sizes], 3, **heads)
    assert_close(run_model(*fused)[0], run_reference(*plain)[0], 1e-4, 1e-5)


@seeds(4)
def test_a_quantised_lstm_is_the_lstm_of_its_weights(seed):
    """ONNX Runtime also rounds the activations, so it is near."""
    d, count = Draw(seed), 1 + seed % 2
    columns = (count, 20) if seed < 2 else (count,)
    steps = [d.integers(-60, 60, count, rows, 20, dtype="int8") for rows in (3, 5)]
    grids = [x for _ in "wr" for x in (np.abs(d.floats(*columns)) / 99, np.zeros(columns, "int8"))]
    inputs = d.floats(4, 2, 3), *steps, d.floats(count, 40), None, d.floats(count, 2, 5) / 3, None, None, *grids
    options = {"hidden_size": 5, "direction": ("forward", "bidirectional")[count - 1]}
    ours = run_model(
        *(model := foreign("DynamicQuantizeLSTM", inputs, 3, constants=[1, 2, 3, 8, 9, 10, 11], **options))
    )
    reals = [(x * scale.reshape(count, 1, -1)).transpose(0, 2, 1) for x, scale in zip(steps, grids[::2])]
    plain, feeds = foreign("LSTM", [inputs[0], *reals, *inputs[3:6]], 3, domain="", **options)
    del plain.opset_import[1]
    for found, exact, near in zip(ours, run_reference(plain, feeds), run_reference(*model), strict=True):
        assert_close(found, exact, 1e-4, 1e-5)
        assert_close(found, near, 0, 0.03)


def test_what_only_a_gpu_has_in_onnx_runtime():
    d = Draw(0)
    x, scale, shift, skip, weights = map(
        torch.tensor, (d.floats(2, 5, 4, 6), *d.floats(2, 6), d.floats(2, 6), d.floats(4, 3, 2, 6))
    )
    image, packed = x.permute(0, 3, 1, 2), torch.tensor(d.floats(2, 5, 2, 3, 4))
    norm = functional.group_norm(image + (skip + shift)[..., None, None], 3, scale, shift)
    halves = (x[0] + scale).chunk(2, -1)
    for op, inputs, attributes, expected in [
        (
            "GroupNorm",
            [image, scale, shift],
            {"groups": 2, "activation": 0, "channels_last": 0},
            functional.group_norm(image, 2, scale, shift),
        ),
        (
            "SkipGroupNorm",
            [x, scale, shift, skip, shift],
            {"groups": 3, "activation": 1},
            functional.silu(norm).permute(0, 2, 3, 1),
        ),
        (
            "NhwcConv",
            [x, weights],
            {"strides": [2, 1]},
            functional.conv2d(image, weights.permute(0, 3, 1, 2), stride=(2, 1)).permute(0, 2, 3, 1),
        ),
        ("BiasSplitGelu", [x[0], scale], {}, halves[0] * functional.gelu(halves[1])),
        ("BiasAdd", [x[0], scale, x[1]], {}, x[0] + scale + x[1]),
        ("GemmFastGelu", [x, skip.T, scale[:2]], {}, functional.gelu(x @ skip.T + scale[:2], approximate="tanh")),
        (
            "MultiHeadAttention",
            [packed],
            {"num_heads": 2},
            functional.scaled_dot_product_attention(*packed.permute(3, 0, 2, 1, 4)).transpose(1, 2).flatten(2),
        ),
    ]:
        assert_close(
            run_model(*foreign(op, [each.numpy() for each in inputs], **attributes))[0], expected.numpy(), 1e-4, 1e-5
        )


def test_a_file_need_not_declare_the_domain_or_the_opset():
    model, feeds = gelus(Draw(0))
    del model.opset_import[1]
    assert_matches_reference(model, feeds)
    model, feeds = foreign("LayerNormalization", [Draw(0).floats(3, 8), np.ones(8, "float32")], domain="", axis=-1)
    del model.opset_import[1]
    model.opset_import[0].version = 12
    assert_matches_reference(model, feeds)
