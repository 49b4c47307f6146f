"""One build for all sizes on a GPU, against PyTorch in float64."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import tilewright as tw
from benchmarks.gpu_cases import Applied, FirstOutput
from tests.slices import seeds
from tests.targets.cuda.assembled import also_as_ptx
from tilewright import te
from tilewright.runtime.cuda.kernels import GpuKernel
from tilewright.runtime.model import first_program
from tilewright.schedule import Schedule

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TARGET = "cuda:sm_80,emulate=true"
sdpa = functional.scaled_dot_product_attention
full = partial(pytest.param, marks=pytest.mark.full)


def compiled(module, make, target, folder, example=(3, 9)):
    """`make` gives the inputs for two sizes. The model has been through a file, and so can compile nothing more."""
    first, second = make(*example), make(example[0] + 2, example[1] + 4)
    shapes = [
        {n: torch.export.Dim.DYNAMIC for n in range(x.ndim) if x.shape[n] != y.shape[n]} for x, y in zip(first, second)
    ]
    program = torch.export.export(FirstOutput(module), first, dynamic_shapes=(tuple(shapes),))
    with also_as_ptx():
        tw.compile(program, target, log=False).save(folder / "model.twm")
    return tw.load(folder / "model.twm")


@torch.no_grad()
def check(model, module, make, sizes):
    exact = FirstOutput(copy.deepcopy(module).double())
    for each in sizes:
        inputs = make(*each)
        found, expected = model(*inputs), exact(*(x.double() if x.is_floating_point() else x for x in inputs))
        scale = float(expected.abs().max()) if expected.numel() else 0
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=TOLERANCES[found.dtype] * scale)


LAYERS = {
    "linear": (lambda: nn.Sequential(nn.Linear(72, 40), nn.GELU(), nn.Linear(40, 64)), lambda b, n: [(b, n, 72)]),
    "norm": (lambda: nn.LayerNorm(96), lambda b, n: [(b, n, 96)]),
    "softmax": (lambda: nn.Softmax(-1), lambda b, n: [(b, 5, n)]),
    "sums": (
        lambda: Applied(lambda x: x.mean(1) + x.amax((1, 2))[:, None] + x.cumsum(1)[:, -1]),
        lambda b, n: [(b, n, 24)],
    ),
    "product": (lambda: Applied(torch.matmul), lambda b, n: [(b + 6, n), (n, 2 * b + n)]),
    "conv": (
        lambda: nn.Sequential(
            nn.Conv2d(8, 16, 3, padding=1), nn.MaxPool2d(3, 1, 1), nn.Conv2d(16, 16, 3, 1, 1, groups=16)
        ),
        lambda b, n: [(b, 8, n, 6)],
    ),
    "attention": (lambda: Applied(partial(sdpa, is_causal=True)), lambda b, n: [(b, 2, n, 32)] * 3),
    "grouped": (
        lambda: Applied(partial(sdpa, enable_gqa=True)),
        lambda b, n: [(1, 6, b, 64), *[(1, 2, 7 * n, 64)] * 2],
    ),
}
SIZES = (1, 1), (2, 17), (1, 130), (5, 3), (2, 17)


def layer(name, dtype):
    torch.manual_seed(0)
    make, shapes = LAYERS[name]
    return make().to(dtype).eval(), lambda *sizes: tuple(torch.randn(shape).to(dtype) for shape in shapes(*sizes))


@pytest.mark.parametrize(
    ("name", "dtype", "architecture"),
    [
        (full if (name, dtype, architecture) != ("attention", torch.float16, "sm_80") else pytest.param)(
            name, dtype, architecture
        )
        for name in LAYERS
        for dtype, architecture in [(torch.float32, "sm_80"), (torch.float16, "sm_80"), (torch.bfloat16, "sm_90a")]
    ],
)
def test_a_layer(name, dtype, architecture, tmp_path):
    module, make = layer(name, dtype)
    model = compiled(module, make, f"cuda:{architecture},emulate=true", tmp_path)
    check(model, module, make, SIZES)
    if name == "attention" and dtype != torch.float32:
        kernels = map(GpuKernel.from_bytes, first_program(model).kernels.values())
        assert any(len(kernel.launches) == 1 and kernel.launches[0].shared_bytes for kernel in kernels)


@pytest.mark.full
@pytest.mark.parametrize("seed", seeds(0, 48))
def test_random_schedules(seed, tmp_path, monkeypatch):
    chance, choose = random.Random(seed), Schedule.sample_choice
    monkeypatch.setattr(
        Schedule, "sample_choice", lambda s, options, _, name: choose(s, options, chance.choice(options), name)
    )
    module, make = layer([*LAYERS][seed % len(LAYERS)], chance.choice([torch.float32, torch.float16]))
    model = compiled(module, make, f"cuda:{chance.choice(['sm_75', 'sm_80', 'sm_90a'])},emulate=true", tmp_path)
    check(model, module, make, [(chance.randint(1, 5), chance.randint(1, 99)) for _ in range(4)])


@pytest.mark.full
def test_one_saved_minilm_serves_several_lengths(tmp_path):
    from benchmarks.networks import seeded_minilm

    def sentences(batch, length):
        return torch.randint(30000, (batch, length)), (
            torch.arange(length) <= torch.arange(batch)[:, None] + length // 2
        ).long()

    module = seeded_minilm().eval()
    model = compiled(module, sentences, TARGET, tmp_path)
    check(model, module, sentences, [(1, 1), (1, 7), (2, 19)])
    assert (tmp_path / "model.twm").stat().st_size < 1.1 * sum(x.nbytes for x in module.parameters())


@pytest.mark.full
@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_decoder_generates_with_its_cache_on_the_device(weights, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=100, num_hidden_layers=2, initializer_range=0.3, eos_token_id=None, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    ours, theirs = (tw.from_pretrained(tmp_path, target=target, weights=weights) for target in (TARGET, "cpu"))
    for prompt, beams in ((torch.randint(100, (1, 11)), 1), (torch.randint(100, (2, 3)), 2)):
        found, expected = (x.generate(prompt, max_new_tokens=9, num_beams=beams) for x in (ours, theirs))
        assert found.tolist() == expected.tolist()
    ours.save_pretrained(tmp_path / "compiled")
    program = first_program(tw.load(tmp_path / "compiled" / "part0.twm"))
    assert program.device == "cuda" and all(slot.in_place for slot in program.state)


def test_a_hand_schedule_takes_a_symbolic_size():
    a = te.placeholder((te.var("n"),), name="a")
    b = te.compute(a.shape, lambda i: 2 * a[i], name="b")
    s = tw.create_schedule(b.op)
    for axis, tag in zip(s[b].split(b.op.axis[0], 64), ("blockIdx.x", "threadIdx.x")):
        s[b].bind(axis, te.thread_axis(tag))
    kernel = tw.build(s, [a, b], TARGET)
    for count in (1, 0, 200):
        kernel(x := np.arange(count, dtype="float32"), y := np.empty_like(x))
        np.testing.assert_array_equal(y, 2 * x)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_decoder_in_16_bits(dtype, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, num_hidden_layers=1, **sizes))
    theirs.to(dtype).save_pretrained(tmp_path)
    ours, tokens, cache = (
        tw.from_pretrained(tmp_path, target=TARGET, dtype=dtype),
        torch.randint(100, (2, 21)),
        transformers.DynamicCache(),
    )
    found = torch.cat([ours(part, past_key_values=cache).logits for part in tokens.split([18, 1, 2], 1)], 1)
    expected = theirs.double()(tokens).logits.detach()
    assert found.dtype == dtype and (found - expected).norm() < TOLERANCES[dtype] * expected.norm()
