"""The `onnx.backend` interface. The module itself is a backend, as in `onnx.backend.test.BackendTest(onnx_backend)`.

Further keyword arguments are the options of `tw.compile`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tilewright.driver.compile import compile
from tilewright.driver.opening import open_source
from tilewright.driver.options import with_options
from tilewright.driver.sources import static_shapes
from tilewright.errors import InputError, ModelError, TargetError, UnsupportedError
from tilewright.runtime import Model

_TOLERANCES = ("rtol", "atol")  # `BackendTest` hands its own to the backend too.


class BackendRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [port.name for port in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays by name or in order, or a single one. The result can be indexed by position or by name."""
        return self._outputs(*self.model.run(_by_name([port.name for port in self.model.inputs], inputs)))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device in ("CPU", "CPU:0")

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Imports the model as far as its shapes are known, and compiles nothing."""
        try:
            source = with_options(open_source(model))
            if (shapes := static_shapes(source.with_shapes(kwargs.get("shapes")))) is not None:
                source.for_values(shapes)
        except (UnsupportedError, ModelError):
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise TargetError(f'the device is "CPU", not {device!r}')
        return BackendRep(compile(model, **{name: x for name, x in kwargs.items() if name not in _TOLERANCES}))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version` is that of the node's domain; by default the newest of ONNX's own, and 1 of another."""
        newest = onnx.defs.onnx_opset_version() if node.domain in ("", "ai.onnx") else 1
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        names = [name for name in node.input if name]
        if not isinstance(inputs, Sequence) or len(inputs) != len(names):
            names = list(dict.fromkeys(names))  # A value that the node reads twice may be given once.
        feeds = {name: np.asarray(x) for name, x in _by_name(names, inputs).items()}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for k, x in feeds.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(arrays) != len(names):
        raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), but got {len(arrays)}")
    return dict(zip(names, arrays))


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
is_compatible = Backend.is_compatible
