"""LiteRT cannot set or get a resource variable from outside, so a copy of the model does that with operators."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from tilewright.frontends.tflite.model import TfliteModel


def with_resources_exposed(source: TfliteModel) -> tuple[bytes, list[int], list[int]]:
    """The copy, and for the variables that are state, the tensors of their old values and those of their new ones."""
    model = schema.ModelT.InitFromPackedBuf(Path(source.name).read_bytes(), 0)
    graph, handles = model.subgraphs[source.graph.number], {}
    for node in (node for each in model.subgraphs for node in each.operators or ()):
        if isinstance(settings := node.builtinOptions, schema.VarHandleOptionsT):
            parts = filter(None, (settings.container, settings.sharedName))
            handles[b"/".join(parts).decode(errors="replace")] = settings

    def tensor(shape: tuple[int, ...], dtype: str) -> int:
        graph.tensors.append(schema.TensorT(list(shape), getattr(schema.TensorType, dtype.upper())))
        return len(graph.tensors) - 1

    def operator(name: str, inputs: list[int], outputs: list[int], settings: Any = None) -> Any:
        model.operatorCodes.append(schema.OperatorCodeT(127, builtinCode=getattr(schema.BuiltinOperator, name)))
        kind = schema.BuiltinOptions.VarHandleOptions if settings else 0
        return schema.OperatorT(len(model.operatorCodes) - 1, inputs, outputs, kind, settings)

    olds, news, first, last = [], [], [], []
    for variable in (each for each in source.resources if each.is_assigned):
        handle = tensor((), "resource")
        old, new = (tensor(variable.initial.shape, variable.initial.dtype.name) for _ in range(2))
        settings = handles.get(variable.name) or handles[""]
        first += [operator("VAR_HANDLE", [], [handle], settings), operator("ASSIGN_VARIABLE", [handle, old], [])]
        last.append(operator("READ_VARIABLE", [handle], [new]))
        olds.append(old)
        news.append(new)
    once = [node for node in graph.operators if isinstance(node.builtinOptions, schema.CallOnceOptionsT)]
    graph.operators = [*once, *first, *graph.operators, *last]  # The second time, CALL_ONCE does nothing.
    graph.inputs, graph.outputs = [*graph.inputs, *olds], [*graph.outputs, *news]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output()), olds, news
