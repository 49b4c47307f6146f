"""Random operators: the bits against published vectors and JAX, and the distributions against SciPy's."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats

import tilewright as tw
from tests.frontends.onnx_models import floats, make_model, node, one_node, parse
from tests.frontends.torch_models import Function
from tilewright.relay_like import GraphBuilder

COUNT = 40_000
UNLIKELY = 1e-4  # The seeds are fixed, so no test passes only sometimes.


def random_bits(key, counter, shape, target="cpu"):
    b = GraphBuilder()
    graph = b.finish([b.random_bits(b.input("generator", (2,), "int64"), shape=shape)])
    return tw.compile(graph, target, log=False)(np.array([key, counter], np.uint64).view(np.int64))


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, 0x99BA4EFE_6B200159),
        (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
    ],
)
def test_the_known_answers_of_random123(key, counter, expected):
    assert random_bits(key, counter, ()) == expected


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80,emulate=true"])
def test_a_counter_that_passes_a_word(target):
    from jax.extend.random import threefry_2x32

    counters = np.arange(3 * 37, dtype=np.uint64) + (2**32 - 50)
    words = np.asarray(threefry_2x32(np.uint32([5, 7]), counters.view(np.uint32).reshape(-1, 2).T.copy()))
    expected = words.T.copy().view(np.uint64).reshape(3, 37)
    np.testing.assert_array_equal(random_bits(7 << 32 | 5, 2**32 - 50, (3, 37), target), expected, strict=True)


def drawn(op, x, **attributes):
    model, feeds = one_node(op, x, **attributes)
    return tw.compile(model, log=False).run(feeds)[0]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_onnx_distributions(dtype):
    like = np.zeros(COUNT, dtype)
    normal, uniform = (
        drawn("RandomNormalLike", like, mean=2.0, scale=3.0),
        drawn("RandomUniformLike", like, low=7.0, high=9.0),
    )
    coins = drawn("Bernoulli", like + 0.25)
    assert normal.dtype == uniform.dtype == coins.dtype == dtype
    assert stats.kstest(normal.astype(float), stats.norm(2, 3).cdf).pvalue > UNLIKELY
    assert stats.kstest(uniform.astype(float), stats.uniform(7, 2).cdf).pvalue > UNLIKELY
    assert uniform.min() >= 7 and uniform.max() < 9
    assert stats.binomtest(int(coins.sum(dtype=float)), COUNT, 0.25).pvalue > UNLIKELY


def follows(samples, chances):
    counts, chances = np.bincount(np.asarray(samples), minlength=len(chances)), np.array(chances)
    possible = chances > 0
    return (
        not counts[~possible].any()
        and stats.chisquare(counts[possible], chances[possible] * len(samples))[1] > UNLIKELY
    )


def test_onnx_multinomial():
    logits = np.float32([[1000, -np.inf, 1000], np.log([0.1, 0.2, 0.7])])
    samples = drawn("Multinomial", logits, sample_size=COUNT)
    assert (samples.shape, samples.dtype) == ((2, COUNT), np.int32)
    assert follows(samples[0], [0.5, 0, 0.5]) and follows(samples[1], [0.1, 0.2, 0.7])


def test_pytorch_distributions():
    def draw(x, weights):
        rows = weights.expand(COUNT, 3)
        return {
            stats.uniform(): [torch.rand(COUNT), torch.rand_like(x), x.clone().uniform_(2, 4) / 2 - 1],
            stats.norm(): [
                torch.randn(COUNT),
                torch.randn_like(x),
                torch.normal(x + 1, 2.0) / 2 - 0.5,
                x.clone().normal_(),
            ],
            stats.expon(): [x.clone().exponential_(4) * 4],
            (0, 0.25, 0.25, 0.25, 0.25): [torch.randint(1, 5, (COUNT,))],
            (0.75, 0.25): [torch.bernoulli(x + 0.25).long(), x.clone().bernoulli_(0.25).long()],
            (0.5, 0.25, 0.25): [torch.multinomial(rows, 1)[:, 0], torch.multinomial(weights, COUNT, True)],
            (1 / 3, 1 / 3, 1 / 3): [torch.multinomial(rows, 2)[:, 1]],
        }

    inputs = torch.zeros(COUNT), torch.tensor([2.0, 1.0, 1.0])
    model = tw.compile(Function(lambda *x: list(draw(*x).values())), example_inputs=inputs, log=False)
    results = model(*inputs)
    for (law, theirs), ours in zip(draw(*inputs).items(), results, strict=True):
        for x, like in zip(ours, theirs, strict=True):
            assert (x.shape, x.dtype) == (like.shape, like.dtype)
            assert follows(x, law) if isinstance(law, tuple) else stats.kstest(x, law.cdf).pvalue > UNLIKELY
    correlations = np.corrcoef([x.numpy() for group in results for x in group])
    assert np.abs(np.triu(correlations, 1)).max() < 5 / COUNT**0.5
    with pytest.raises(tw.ExecutionError, match="probabilit"):
        model(inputs[0], torch.tensor([1.0, -1.0, 1.0]))


NOISE = "noise (float[n] x) => (float[n] y) { y = RandomUniformLike(x) }"


def test_the_generator_is_state(tmp_path):
    model, x = tw.compile(parse(NOISE), random_seed=2**64 - 3, log=False), np.zeros(40, np.float32)
    first, twin, second = model(x[:15]), copy.deepcopy(model), model(x[:25])
    np.testing.assert_array_equal(twin(x[:25]), second)
    model.save(tmp_path / "noise.twm")
    model.reset()
    for each in (model, tw.load(tmp_path / "noise.twm")):
        np.testing.assert_array_equal(each(x), np.concatenate([first, second]))
    assert len({*first, *second, *tw.compile(parse(NOISE), log=False)(x)}) == 80


def test_levels_and_threads_draw_alike():
    x = np.zeros(50_001, np.float32)
    first, second = (tw.compile(parse(NOISE), log=False, opt_level=n, threads=n or 1)(x) for n in (0, 2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("count", ["given", "fixed"])
def test_each_turn_of_a_loop_draws_anew(count):
    looping = f"""looping (int64 given) => (float[n, 4] y, float[4] z) <int64 fixed = {{3}}> {{
        y = Loop({count}, "") <body = body (int64 i, bool going) => (bool on, float[4] row) {{
            on = Identity(going)
            row = RandomUniform <shape = [4]> ()
        }}>
        z = RandomUniform <shape = [4]> ()
    }}"""
    model, stream = tw.compile(parse(looping), log=False), tw.compile(parse(NOISE), log=False)
    for _ in range(2):
        np.testing.assert_array_equal(np.append(*model(np.array(3))), stream(np.zeros(16, np.float32)))


def test_noise_is_no_error_of_quantising():
    nodes = [node("MatMul", "x w", "p"), node("RandomNormalLike", "p", "r"), node("Add", "p r", "y")]
    model = make_model(nodes, {"x": floats(16, 64)}, {"w": floats(64, 64) / 8})
    assert 0 < tw.quantize(model, {"x": floats(4, 16, 64)}, progress=False).error < 0.05


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5])
def test_a_bad_seed(seed):
    with pytest.raises(tw.OptionError, match="random_seed is a whole number"):
        tw.compile(parse(NOISE), random_seed=seed)
