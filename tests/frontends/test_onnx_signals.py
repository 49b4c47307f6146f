"""Fourier transforms against NumPy; mel filters and n-grams against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx_models import floats, one_node, run_node
from tests.frontends.onnx_sweeps import applied, check


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def as_parts(x):
    return np.stack([x.real, x.imag] if np.iscomplexobj(x) else [x], -1).astype("float32")


@pytest.mark.parametrize("length", [5, *(pytest.param(length, marks=pytest.mark.full) for length in (None, 16))])
@pytest.mark.parametrize(("name", "parts"), [("fft", 1), ("fft", 2), ("ifft", 2), ("rfft", 1), ("irfft", 2)])
def test_dft(name, parts, length):
    x, options = floats(2, 7, 3, parts), {"inverse": int(name[0] == "i"), "onesided": int("r" in name)}
    expected = as_parts(getattr(np.fft, name)(as_complex(x), length, 1))
    check(*one_node("DFT", x, length and np.int64(length), np.int64(-3), **options), [expected], levels=[2])


@pytest.mark.parametrize(("opset", "axis"), [(17, 1), (20, 2)])
def test_the_default_axis(opset, axis):
    x = floats(2, 4, 3, 2)
    check(*one_node("DFT", x, opset=opset), [as_parts(np.fft.fft(as_complex(x), axis=axis))], levels=[0])


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(10, 200))])
def test_any_length(seed):
    """Powers of two, primes and products of both, from a signal that is shorter, as long or longer."""
    rng = np.random.default_rng(seed)
    name, parts = [("fft", 1), ("fft", 2), ("ifft", 2), ("rfft", 1), ("irfft", 2)][seed % 5]
    length = int(rng.choice([2 ** rng.integers(15), rng.integers(1, 400), rng.integers(400, 9000), 401, 2 * 397]))
    size = int(rng.choice([length, rng.integers(1, length + 9)]))
    x, options = (
        floats(rng.integers(1, 4), size, 2, parts),
        {"inverse": int(name[0] == "i"), "onesided": int("r" in name)},
    )
    expected = as_parts(getattr(np.fft, name)(as_complex(x.astype("float64")), length, 1))
    found = run_node("DFT", x, np.int64(length), np.int64(1), **options)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert np.linalg.norm(found - expected) <= 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize(("parts", "transform"), [((1,), np.fft.rfft), ((), np.fft.rfft), ((2,), np.fft.fft)])
def test_stft(parts, transform):
    x, window = floats(2, 50, *parts), floats(12)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x) if parts else x, 12, 1)[:, ::5]
    node = one_node("STFT", x, np.int64(5), window, onesided=int(transform is np.fft.rfft))
    check(*node, [as_parts(transform(frames * window))])


def test_a_length_beyond_the_limit():
    with pytest.raises(tw.UnsupportedError, match="the limit is"):
        run_node("DFT", floats(1, 4, 2), np.int64(2**40))


@pytest.mark.parametrize(("bands", "length", "rate", "edges"), [(8, 16, 8192, (0, 4096)), (40, 400, 16000, (20, 7600))])
def test_mel_weights(bands, length, rate, edges):
    check(
        *one_node("MelWeightMatrix", np.array(bands), np.int64(length), np.int64(rate), *np.float32(edges)), levels=[2]
    )


@pytest.mark.parametrize(("mode", "shortest", "skips"), [("TF", 1, 0), ("IDF", 2, 1), ("TFIDF", 1, 9)])
def test_ngrams(mode, shortest, skips):
    options = {"pool_int64s": [0, 2, 1, 1, 2, 0, 0, 1, 2], "ngram_counts": [0, 2, 6], "ngram_indexes": [0, 1, 2, 3, 4]}
    options |= {"min_gram_length": shortest, "max_gram_length": 3, "max_skip_count": skips}
    x = np.random.default_rng(0).integers(0, 3, (3, 8))
    check(*applied("TfIdfVectorizer", x, mode=mode, weights=[0.5, 1.0, 2.0, 3.0, 4.0], **options), levels=[2])
