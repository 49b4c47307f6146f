"""Putting compiled parts in the place of a network's `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from tilewright.errors import InputError, UnsupportedError
from tilewright.files import PathLike
from tilewright.integrations.pretrained.caches import Conversation
from tilewright.integrations.pretrained.parts import Parts, is_tracing
from tilewright.integrations.pretrained.suppression import with_quick_suppression
from tilewright.integrations.pretrained.tracing import dynamic_axes, nested, trace_call, trace_cross, trace_step

_IDLE = ("return_dict", "use_cache", "cache_position")  # A cache knows its own length.
_OF_A_STEP = {"input_ids", "attention_mask", "position_ids", "cache", "logits_to_keep"}


def with_compiled_forward(network: Any, parts: Parts) -> Any:
    """It stays an instance of its class, so that `generate` and `pipeline` work as they do."""
    generates, kind = network.can_generate(), type(network)
    members = {
        "__module__": kind.__module__,
        "device": torch.device("cpu"),
        "to": _stays,
        "save_pretrained": lambda self, folder, **_: _save(self, parts, folder),
        "__tilewright_tune__": lambda self, **options: _tune(self, parts, options),
        "_get_logits_processor": lambda *given, **named: with_quick_suppression(
            kind._get_logits_processor(*given, **named)
        ),
    }
    network.__class__ = type(kind.__name__, (kind,), members)
    _replace_forward(network, partial(_decode if generates else _call, parts, "model", network))
    if generates and network.config.is_encoder_decoder:
        _replace_forward(encoder := network.get_encoder(), partial(_call, parts, "encoder", encoder))
    return network


def _replace_forward(module: Any, run: Callable[[dict[str, Any]], Any]) -> None:
    original = module.forward
    names = list(inspect.signature(original).parameters)

    @wraps(original)
    def forward(*positional: Any, **keywords: Any) -> Any:
        if is_tracing.get():
            return original(*positional, **keywords)
        given = dict(zip(names, positional)) | keywords
        given.setdefault("cache", given.pop("past_key_values", None))  # The original takes either name.
        result = run(
            {name: x for name, x in given.items() if x is not None and (x is not False or name == "use_cache")}
        )
        return result.to_tuple() if given.get("return_dict") is False else result

    module.forward = forward


def _call(parts: Parts, label: str, module: Any, given: Mapping[str, Any]) -> Any:
    """Each set of keywords is compiled when it is first given."""
    tensors = {name: x for name, x in sorted(given.items()) if torch.is_tensor(x) and name not in _IDLE}
    settings = {name: x for name, x in sorted(given.items()) if name not in (*tensors, *_IDLE)}
    if others := [name for name, x in settings.items() if not isinstance(x, bool | int | float | str)]:
        raise UnsupportedError(
            f"{others[0]} cannot be given together with {', '.join(sorted(given.keys() - {others[0]}))}"
        )
    shapes = [
        f"{name}={str(x.dtype)[6:]}{['?'] * (n := dynamic_axes(name, x)) + [*x.shape[n:]]}"
        for name, x in tensors.items()
    ]
    key = f"{label}({', '.join([*shapes, *(f'{name}={x!r}' for name, x in settings.items())])})".replace("'?'", "?")
    if "use_cache" in inspect.signature(module.forward).parameters:
        settings["use_cache"] = False
    part = parts.get(key, partial(trace_call, module, tensors, settings))
    return nested(part.form, iter((part.run_or_recall if label == "encoder" else part.run)([*tensors.values()])))


def _decode(parts: Parts, label: str, network: Any, given: Mapping[str, Any]) -> Any:
    """A call with more than tokens, such as one with labels, has no cache and is compiled as an encoder's is."""
    has_encoder, cache = network.config.is_encoder_decoder, given.get("cache")
    prefix = "decoder_" * has_encoder
    own = {name.removeprefix(prefix): x for name, x in given.items() if name.startswith(prefix) and name not in _IDLE}
    source = {name: x for name, x in given.items() if not name.startswith(prefix) and name not in (*_IDLE, "cache")}
    known = {network.main_input_name, "attention_mask", "encoder_outputs"}
    if "input_ids" not in own or own.keys() - _OF_A_STEP or source.keys() - known:
        return _call(parts, label, network, given)

    crossed, beyond, encoded = [], [], None
    if has_encoder:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if cache is None else cache
        encoded = (source.get("encoder_outputs") or network.get_encoder()(**source))[0]
        crossed = _crossed(parts, network, cache.cross_attention_cache, encoded)
        # The mask of a spectrum has another length than the encoder's result, and the decoder does not read it.
        mask = source.get("attention_mask")
        beyond = [
            mask.long()
            if mask is not None and mask.shape == encoded.shape[:2]
            else torch.ones(encoded.shape[:2], dtype=torch.int64),
            *crossed,
        ]
    cache = DynamicCache() if cache is None else cache
    step = parts.get("step", partial(trace_step, network, crossed, 0 if encoded is None else encoded.shape[2]))
    conversation = Conversation.behind(cache.self_attention_cache if has_encoder else cache, step.model)

    tokens = own["input_ids"].long().numpy()
    mask, positions = (own[name].long().numpy() if name in own else None for name in ("attention_mask", "position_ids"))
    if tokens.ndim != 2:
        raise InputError(f"the tokens must be [batch, length], not {list(tokens.shape)}")
    new, wanted = np.arange(tokens.shape[1]), own.get("logits_to_keep", 0)
    positions = np.broadcast_to(new + conversation.mask.shape[1] if positions is None else positions, tokens.shape)
    kept = new[-wanted:] if isinstance(wanted, int) else wanted.numpy()
    logits = torch.from_numpy(conversation.extend(tokens, mask, positions, kept, *[x.numpy() for x in beyond]))
    cache = None if given.get("use_cache") is False else cache
    if has_encoder:
        return Seq2SeqLMOutput(logits=logits, cache=cache, encoder_last_hidden_state=encoded)
    return CausalLMOutputWithPast(logits=logits, cache=cache)


def _crossed(parts: Parts, network: Any, cache: Any, encoded: Any) -> list[Any]:
    """The source's keys and values never change, so they lie in an ordinary cache."""
    if not cache.get_seq_length():
        found = parts.get("cross", partial(trace_cross, network, encoded)).run([encoded])
        cache.layers = DynamicCache(zip(found[::2], found[1::2])).layers
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def _stays(network: Any, *places: Any, **named: Any) -> Any:
    if any(str(each) not in ("cpu", "torch.float32", "None") for each in (*places, *named.values())):
        raise UnsupportedError(
            "a compiled model takes float32 tensors on the CPU; see the options target and precision"
        )
    return network


def _warm_up(network: Any, parts: Parts) -> None:
    """If it has not been called yet, make the call that a tokenizer leads to."""
    if parts.known:
        return
    if network.main_input_name != "input_ids":
        raise UnsupportedError(
            "nothing is compiled yet, since the size of the input is not known; call the model first"
        )
    ones = torch.ones(1, 2, dtype=torch.int64)
    given = {"input_ids": ones, "attention_mask": ones}
    given |= {"token_type_ids": ones} if getattr(network.config, "type_vocab_size", 0) > 1 else {}
    network(**given, **{"decoder_input_ids": ones} if network.config.is_encoder_decoder else {})


def _save(network: Any, parts: Parts, folder: PathLike) -> None:
    """It writes no weights beside those in the compiled files."""
    if [*Path(folder).glob("*.safetensors"), *Path(folder).glob("*.bin")]:
        raise UnsupportedError(f"{folder} holds a checkpoint, whose configuration would be overwritten; choose another")
    _warm_up(network, parts)
    network.config.architectures = [type(network).__name__]
    network.config.save_pretrained(folder)
    if network.can_generate():
        network.generation_config.save_pretrained(folder)
    parts.save(Path(folder))


def _tune(network: Any, parts: Parts, options: Mapping[str, Any]) -> Any:
    _warm_up(network, parts)
    return replace(parts.tune(options), model=network)
