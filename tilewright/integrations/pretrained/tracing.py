"""From a network to the graphs of its parts, with dynamic batch and length."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch.export import Dim
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils.generic import ModelOutput

from tilewright.driver.importing import first_import
from tilewright.driver.opening import open_source
from tilewright.driver.options import with_options
from tilewright.errors import UnsupportedError
from tilewright.frontends.pytorch.exporting import torch_failures
from tilewright.integrations.pretrained.parts import Traced
from tilewright.runtime.model import dynamic_shapes_error
from tilewright.targets import parse_target

# What `forward` calls its cache, and its result too. Later releases take the old name as well.
CACHE = "cache" if "cache" in inspect.signature(CausalLMOutputWithPast).parameters else "past_key_values"

# The sizes that are traced. They differ, since export takes equal ones to be related, and 1 to be fixed.
BATCH, LENGTH, PAST, KEPT, SOURCE = 2, 7, 5, 3, 11
_LEAST = {BATCH: 1, LENGTH: 1, PAST: 0, KEPT: 1, SOURCE: 1}


def dynamic_axes(name: str, x: Any) -> int:
    """How many leading axes are: the batch, and the length of tokens or of a wave. Images and spectra are fixed."""
    return min(x.ndim, 2 if x.ndim == 2 or name.endswith("embeds") else 1)


def trace_call(module: Any, tensors: Mapping[str, Any], settings: Mapping[str, Any]) -> Traced:
    """`module` as it is called with such keywords."""
    examples: list[Any] = []
    form: list[Any] = []
    for name, x in tensors.items():
        for axis in range(dynamic_axes(name, x)):
            x = torch.cat([x] * (BATCH, LENGTH)[axis], axis) if x.shape[axis] < (2, LENGTH)[axis] else x
        examples.append(x.cpu().clone())

    def call(*inputs: Any) -> list[Any]:
        leaves: list[Any] = []
        form[:] = [_form_of(module(**dict(zip(tensors, inputs)), **settings), leaves)]
        return leaves

    shapes = [dict.fromkeys(range(dynamic_axes(name, x)), Dim.AUTO) for name, x in tensors.items()]
    return Traced(_graph(module, call, examples, shapes), form[0])


def trace_cross(network: Any, encoded: Any) -> Traced:
    """The keys and values that an encoder-decoder makes of its encoder's result."""

    def call(encoded: Any) -> list[Any]:
        cache = EncoderDecoderCache(_cache(), _cache())
        tokens = encoded.new_zeros((encoded.shape[0], 1), dtype=torch.int64)
        network(decoder_input_ids=tokens, encoder_outputs=(encoded,), use_cache=True, **{CACHE: cache})
        return _contents(cache.cross_attention_cache)

    return Traced(
        _graph(
            network,
            call,
            [torch.zeros(BATCH, SOURCE, encoded.shape[2], dtype=encoded.dtype)],
            [{0: Dim.AUTO, 1: Dim.AUTO}],
        ),
        None,
    )


def trace_step(network: Any, crossed: Sequence[Any], width: int) -> Traced:
    """A decoder on the next tokens. Their mask, keys and values join its state.

    It takes the tokens, their mask and positions, and those at which logits are wanted. An encoder-decoder also takes
    the source's mask, and the keys and values that are `crossed`. `width` is that of its encoder's result.
    """
    takes = inspect.signature(network.forward).parameters

    def run(tokens: Any, mask: Any, positions: Any, kept: Any, source: Sequence[Any], cache: Cache) -> Any:
        given: dict[str, Any] = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        if source:
            given = {f"decoder_{name}": x for name, x in given.items()} | {"attention_mask": source[0]}
            given["encoder_outputs"] = (source[1].new_zeros((source[1].shape[0], source[1].shape[2], width)),)
            cache = EncoderDecoderCache(cache, _cache(source[1:]))
        given = {name: x for name, x in (given | {"logits_to_keep": kept}).items() if name in takes}
        logits = network(**given, **{CACHE: cache}, use_cache=True).logits
        return logits if "logits_to_keep" in given else logits[:, kept]

    ones, kept = torch.ones(BATCH, LENGTH, dtype=torch.int64), torch.arange(KEPT)
    source = [torch.ones(BATCH, SOURCE, dtype=torch.int64)] * bool(crossed)
    noise = torch.Generator().manual_seed(0)
    source += [torch.randn(BATCH, x.shape[1], SOURCE, x.shape[3], generator=noise, dtype=x.dtype) for x in crossed]
    with torch_failures("the model cannot decode with a cache of keys and values"), torch.no_grad():
        run(ones, ones, ones, kept, [None, *source[1:]] if source else [], first := _cache())
        if not first.get_seq_length():
            raise UnsupportedError(f"{type(network).__name__} keeps no cache of keys and values, which decoding needs")
        habits = _habits(run, source)
    past = [ones[:, :PAST], *(x[:, :, :PAST] for x in _contents(first))]
    count = 4 + len(source)

    def step(*inputs: Any) -> list[Any]:
        tokens, mask, positions, kept, *source = inputs[:count]
        if source and habits["source_mask"] != "as given":
            source[0] = None
        mask, cache = torch.cat([inputs[count], mask], 1), _cache(inputs[count + 1 :])
        return [run(tokens, mask, positions, kept, source, cache), mask, *_contents(cache)]

    dims = {size: Dim(f"size{size}", min=least) for size, least in _LEAST.items()}
    examples = [x.clone() for x in (ones, ones, ones, kept, *source, *past)]
    shapes = [{axis: dims[x.shape[axis]] for axis in {0, min(x.ndim - 1, 2)}} for x in examples]
    state = {f"inputs_{count + n}": f"output.{1 + n}" for n in range(len(past))}
    graph = _graph(network, step, examples, shapes, state)
    return Traced(graph, habits | {"buffers": len(graph.inputs) - len(examples)})


def _habits(run: Callable[..., Any], source: Sequence[Any]) -> dict[str, Any]:
    """How a decoder finds the positions that it is not given, and what it makes of the source's mask.

    Models differ in both and declare neither, so the original is tried on a few tokens.
    """
    counted = torch.arange(LENGTH).repeat(BATCH, 1)
    tokens = counted + 3  # Some models number only what is not the padding token, which tends to be below 3.
    mask, kept = (counted % 3 != 1).long(), torch.tensor([LENGTH - 1])

    def logits(positions: Any = None, source_mask: Any = None) -> Any:
        return run(tokens, mask, positions, kept, [source_mask, *source[1:]] if source else [], _cache())

    def changes_nothing(**given: Any) -> bool:
        try:
            return torch.allclose(logits(**given), plain, rtol=1e-6, atol=1e-6)
        except (IndexError, RuntimeError, ValueError):  # Such as a mask that is too short to be shortened.
            return False

    plain, ways = logits(), {"count": counted, "mask": positions_in(mask)}
    habits = {"positions": next((way for way, x in ways.items() if changes_nothing(positions=x)), "own")}
    if not source or changes_nothing(source_mask=source[0].tril()):
        return habits | {"source_mask": "ignored"}
    return habits | {"source_mask": "as given" if changes_nothing(source_mask=source[0]) else "resampled"}


def positions_in(mask: Any) -> Any:
    """Padding does not count."""
    return (mask.long().cumsum(1) - 1).clamp(min=0)


class _Layer(DynamicLayer):  # type: ignore[misc]
    """It keeps every token, also for a sliding window, whose mask hides the old ones."""

    def get_seq_length(self) -> Any:
        """The original asks whether it is empty, which would rule that out."""
        return self.keys.shape[-2] if self.keys is not None else 0


def _cache(contents: Sequence[Any] = ()) -> Cache:
    cache = Cache(layer_class_to_replicate=_Layer)
    for keys, values in zip(contents[::2], contents[1::2]):
        cache.layers.append(layer := _Layer())
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    return cache


def _contents(cache: Any) -> list[Any]:
    return list(chain.from_iterable((layer.keys, layer.values) for layer in cache.layers))


def _graph(
    network: Any, function: Callable[..., Any], examples: Sequence[Any], shapes: Sequence[Any], state: Any = None
) -> Any:
    class Wrapper(torch.nn.Module):
        def forward(self, *inputs: Any) -> Any:
            return function(*inputs)

    (wrapper := Wrapper()).add_module("network", network)
    with torch_failures(f"torch.export cannot trace {type(network).__name__}"), torch.no_grad():
        program = torch.export.export(
            wrapper, tuple(examples), dynamic_shapes=(tuple(shapes),), prefer_deferred_runtime_asserts_over_guards=True
        )
    # The importer must know the state, or it may take the past to be at least one token long.
    (source := open_source(program)).convention = None
    imported, cause = first_import(source := with_options(source, state=state), source.inputs, parse_target("cpu"))
    if imported is None:
        raise dynamic_shapes_error(source.inputs, "be imported", cause)
    return replace(imported.whole_graph(), state=source.state)


def _form_of(result: Any, leaves: list[Any]) -> Any:
    """Adds its tensors to the leaves. None stands for one of those."""
    if isinstance(result, ModelOutput):
        fields = {name: _form_of(x, leaves) for name, x in result.items() if not isinstance(x, Cache)}
        return {"class": [type(result).__module__, type(result).__name__], "fields": fields}
    if isinstance(result, tuple | list):
        return [_form_of(x, leaves) for x in result]
    if not torch.is_tensor(result):
        raise UnsupportedError(f"the model returns a {type(result).__name__}, and only tensors are supported")
    leaves.append(result)
    return None


def nested(form: Any, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    if isinstance(form, list):
        return tuple(nested(each, leaves) for each in form)
    kind = getattr(sys.modules.get(form["class"][0]), form["class"][1], None)
    if not (isinstance(kind, type) and issubclass(kind, ModelOutput)):
        raise UnsupportedError(f"transformers has no output called {form['class'][1]}")
    return kind(**{name: nested(each, leaves) for name, each in form["fields"].items()})
