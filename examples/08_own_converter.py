"""Lesson 8: importing a model that has an operator of your own. A converter says what it means."""

import importlib.util

import numpy as np
import onnx.parser

import tilewright as tw

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20, "com.acme": 1]>
    capped (float[2, 3] x) => (float[2, 3] y) {
        y = com.acme.SoftCap <limit = 5.0> (x)
    }
""")
data = np.float32([[-20, -1, 0], [1, 4, 20]])
expected = 5 * np.tanh(data / 5)

try:
    tw.compile(model, log=False)
except tw.UnsupportedError as error:
    print(f"UnsupportedError: {error}\n")


# It takes a graph builder and the node's inputs. Its keyword-only parameters are the attributes.
# Where the builder's operators do not suffice, define another as in lesson 7, and call that.
@tw.onnx_converter("SoftCap", domain="com.acme")
def soft_cap(b, x, *, limit=1.0):
    return b.mul(b.tanh(b.div(x, limit)), limit)


result = tw.compile(model, log=False)(data)
np.testing.assert_allclose(result, expected, rtol=1e-5)
print("From ONNX:", result.ravel())

if importlib.util.find_spec("torch"):
    import torch

    @torch.library.custom_op("acme::soft_cap", mutates_args=())
    def eager_soft_cap(x: torch.Tensor, limit: float) -> torch.Tensor:
        return limit * torch.tanh(x / limit)

    eager_soft_cap.register_fake(lambda x, limit: torch.empty_like(x))

    class Capped(torch.nn.Module):
        def forward(self, x):
            return eager_soft_cap(x, 5.0)

    # The same function serves: a keyword-only parameter takes the operator's argument of its name.
    tw.torch_converter("acme::soft_cap")(soft_cap)

    tensor = torch.from_numpy(data)
    result = np.asarray(tw.compile(Capped().eval(), example_inputs=(tensor,), log=False)(tensor))
    np.testing.assert_allclose(result, expected, rtol=1e-5)
    print("From PyTorch:", result.ravel())
