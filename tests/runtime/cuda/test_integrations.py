"""The one-line changes on a GPU, against the same programs without them."""

import numpy as np
import pytest

import tilewright as tw
from tests.export.programs import WEIGHTS, dense
from tilewright.integrations.dynamo.checksums import PAGE, Checksums
from tilewright.runtime.cuda.driver import open_gpu
from tilewright.runtime.device import Memory
from tilewright.targets import parse_target

pytestmark = pytest.mark.filterwarnings("error:tilewright")


@pytest.mark.parametrize("kind", ["stand_in", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_session_takes_the_cuda_provider(kind, request):
    request.getfixturevalue(kind)
    session = tw.InferenceSession(dense()[0].SerializeToString(), providers=["CUDAExecutionProvider"])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    for length in (3, 40):
        x = np.random.default_rng(0).standard_normal((2, length, 24), np.float32)
        [y] = session.run(None, {"x": x, "scale": x[..., :1]})
        np.testing.assert_allclose(y, x @ WEIGHTS * x[..., :1], atol=1e-4)


def test_a_checksum_sees_any_byte(stand_in, fake_torch):
    gpu, data = open_gpu(), np.random.default_rng(0).integers(256, size=4 * PAGE, dtype=np.uint8)
    gpu.upload((memory := Memory(gpu, data.nbytes)).address, data)
    sums = Checksums([(memory.address, 3), (memory.address + 3, 3 * PAGE + 99)], parse_target("cuda"))
    for at, changed in ((2, [0]), (3, [1]), (2 * PAGE, [1]), (3 * PAGE + 101, [1]), (3 * PAGE + 102, [])):
        gpu.upload(memory.address + at, ~data[at : at + 1])
        assert sums.changed() == changed
        gpu.upload(memory.address, data)


@pytest.mark.gpu
def test_torch_compile(torch):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(64, 192), torch.nn.LayerNorm(64)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            x = x + torch.arange(x.shape[1], device=x.device)[:, None].cos()
            q, k, v = self.linear(self.norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True), torch.ones(
                2, device="cuda"
            )

    module = Layer().cuda().requires_grad_(False)
    ours = torch.compile(module, backend="tilewright")
    for length in (9, 9, 20, 70):
        x = torch.randn(2, length, 64, device="cuda")
        torch.testing.assert_close(ours(x), module(x), atol=1e-4, rtol=1e-4)
    module.linear.weight.data[3] += 1
    torch.testing.assert_close(ours(x), module(x), atol=1e-4, rtol=1e-4)
    assert module.calls == 10


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Llama", "T5"])
def test_from_pretrained(torch, name, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    common = {"vocab_size": 100, "eos_token_id": None, "pad_token_id": 0, "num_hidden_layers": 1, "hidden_size": 64}
    if name == "Llama":
        kind, config = (
            transformers.LlamaForCausalLM,
            transformers.LlamaConfig(num_attention_heads=2, intermediate_size=96, initializer_range=0.3, **common),
        )
    else:
        kind, config = (
            transformers.T5ForConditionalGeneration,
            transformers.T5Config(num_decoder_layers=1, num_heads=2, d_ff=96, decoder_start_token_id=0, **common),
        )
    (theirs := kind(config).eval().cuda()).save_pretrained(tmp_path)
    ours, prompt = tw.from_pretrained(tmp_path).to("cuda"), torch.randint(1, 100, (2, 7), device="cuda")
    for beams in (1, 2):
        assert torch.equal(*(x.generate(prompt, max_new_tokens=9, num_beams=beams) for x in (ours, theirs)))
