"""Fourier transforms and complex tensors, against eager PyTorch."""

import pytest
import torch
from torch import fft

import tilewright as tw
from tests.frontends.torch_models import Function, assert_same, check, normal


def on_reals(function):
    def run(*inputs):
        results = function(*inputs)
        return {name: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for name, x in results.items()}

    return run


def test_transforms():
    def cases(x, y):
        z = torch.complex(x, y)
        return {
            "fft": fft.fft(z, norm="ortho"),
            "fft of reals": fft.fft(x, dim=1),
            "ifft, padded": fft.ifft(z, 9, dim=1),
            "rfft, cut": fft.rfft(x, 67, norm="forward"),
            "irfft": fft.irfft(z, norm="ortho"),
            "irfft, odd": fft.irfft(z, 5, dim=1),
            "rfft2": fft.rfft2(x, norm="ortho"),
            "irfftn": fft.irfftn(z, dim=(2, 0)),
            "hfft": fft.hfft(z, dim=1),
            "ihfft": fft.ihfft(x),
            "shift": fft.fftshift(fft.fft2(x, norm="ortho"), dim=1),
        }

    check(on_reals(cases), normal(2, 6, 70), normal(2, 6, 70, seed=1))


def test_short_time_transforms():
    def cases(x, window):
        spectra = torch.stft(x, 80, 20, 60, window, normalized=True, return_complex=True)
        both = torch.stft(x[0], 16, window=window[:16], center=False, onesided=False, return_complex=True)
        return {
            "one side": spectra,
            "both": both,
            "of complex": torch.stft(torch.complex(x[0], x[1]), 12, 7, window=window[:12], pad_mode="constant"),
            "back": torch.istft(spectra, 80, 20, 60, window, normalized=True),
            "back, shorter": torch.istft(spectra * 1j, 80, 20, 60, window, length=150),
            "back from both": torch.istft(both.conj(), 16, window=window[:16], center=False, onesided=False),
        }

    check(on_reals(cases), normal(2, 200), torch.hamming_window(60))


def test_complex_arithmetic():
    def cases(x, y):
        z, w = torch.view_as_complex(x), torch.polar(y.abs() + 0.5, y)
        written = torch.zeros(3, 4, dtype=torch.complex64)
        written[:, 1:3] = z[:, :2]
        return {
            "sums": (z + w - y) + (2 - 1j) + torch.sub(y, z, alpha=2j),
            "products": z * w * y * 0.5j,
            "quotients": z / w + y / w + z / 3 + 2 / w,
            "parts": z.real * z.conj().imag + z.abs() + z.angle(),
            "exp": (1j * y).exp() + z.exp().mean(0),
            "matmul": z @ w.T + torch.einsum("ik,jk->ij", z, z.conj()),
            "moved": torch.cat([z[1:].flip(0), y, *w.chunk(3)]).reshape(4, -1)[torch.tensor([2, 0])],
            "from integers": y.round().int().to(torch.complex128),
            "written": written,
        }

    check(on_reals(cases), normal(3, 4, 2), normal(3, 4, seed=1))


def test_complex_weights_with_a_dynamic_length():
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", torch.polar(torch.ones(64, 4), normal(64, 4)).conj())

        def forward(self, x):
            turned = torch.view_as_complex(x.reshape(-1, 4, 2)) * self.turns[: x.shape[0]]
            return torch.view_as_real(turned).flatten(1), fft.rfft(x).abs()

    module, length = Rotary(), torch.export.Dim("length", max=60)
    model = tw.compile(torch.export.export(module, (normal(5, 8),), dynamic_shapes=[{0: length}]), log=False)
    for size in (2, 31):
        assert_same(model(normal(size, 8)), module(normal(size, 8)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (fft.fft, "complex64 is supported only inside a model"),
        (lambda x: fft.fft(x).sin().real, "aten.sin.*not supported on complex numbers"),
        (lambda x: fft.fft(x).bool(), "not supported on complex numbers"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(tw.UnsupportedError, match=message):
        tw.compile(Function(function), example_inputs=(normal(4),), log=False)
