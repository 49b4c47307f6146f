"""A KV cache that lies in a compiled model's state, as `transformers` sees it."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer

from tilewright.dtypes import Array
from tilewright.errors import InputError
from tilewright.integrations.pretrained.parts import Part
from tilewright.runtime.model import change_state
from tilewright.runtime.tensors import to_tensor


class Conversation:
    """The state ends with the mask, [batch, tokens], and each layer's keys and values, [batch, heads, tokens, depth].

    Before those come any buffers that the network writes to.
    """

    def __init__(self, step: Part, identity: str) -> None:
        self.model, self.mask, self._identity = copy.deepcopy(step.model), np.empty((0, 0), np.int64), identity
        self.buffers: int = step.form["buffers"]

    @classmethod
    def behind(cls, cache: Any, step: Part, identity: str) -> Conversation:
        """An empty cache of any kind is given layers that stand for a new one. `identity` is that of the weights."""
        first = cache.layers[0] if cache.layers else None
        if isinstance(first, StateLayer) and first.conversation._identity == identity:
            return first.conversation
        if cache.get_seq_length():
            raise InputError("the cache has been filled by another model; start with an empty cache")
        conversation = cls(step, identity)
        layers = (len(step.model.state) - conversation.buffers) // 2
        cache.layers = [StateLayer(conversation, number) for number in range(layers)]
        return conversation

    def extend(self, tokens: Array, mask: Array | None, *others: Any) -> Any:
        """The logits. `mask` also covers the earlier tokens."""
        past = self.mask.shape[1]
        mask = np.ones((len(tokens), past + tokens.shape[1]), np.int64) if mask is None else mask
        if mask.shape != (len(tokens), past + tokens.shape[1]) or (
            past and not np.array_equal(mask[:, :past], self.mask)
        ):
            raise InputError(
                f"the attention mask must be that of the {past} tokens in the cache, and then of the new ones, "
                f"as [batch, tokens]; it has the shape {list(mask.shape)}"
            )
        logits = self.model(tokens, mask[:, past:], *others)
        self.mask = mask.copy()
        return logits

    def change(self, function: Callable[[Array, int], Array]) -> None:
        """It takes each array of the state, and the axis of its tokens."""
        if self.mask.size:
            places = itertools.count()
            change_state(self.model, lambda x: x if next(places) < self.buffers else function(x, min(x.ndim - 1, 2)))
            self.mask = function(self.mask, 1)


class StateLayer(DynamicLayer):  # type: ignore[misc]
    """A cache calls each of its layers in turn, and the first then acts for all."""

    is_initialized = True

    def __init__(self, conversation: Conversation, number: int) -> None:
        self.conversation, self._number = conversation, number

    keys = property(lambda self: self._part(1))
    values = property(lambda self: self._part(2))

    def _part(self, offset: int) -> Any:
        arrays = [*self.conversation.model.state.values()]
        return to_tensor(arrays[self.conversation.buffers + 2 * self._number + offset])

    def _change(self, function: Callable[[Array, int], Array]) -> None:
        if self._number == 0:
            self.conversation.change(function)

    def get_seq_length(self) -> int:
        return int(self.conversation.mask.shape[1])

    def reorder_cache(self, beam_idx: Any) -> None:
        if not np.array_equal(rows := beam_idx.cpu().numpy(), np.arange(len(self.conversation.mask))):
            self._change(lambda x, _: x[rows])

    def batch_select_indices(self, indices: Any) -> None:
        self._change(lambda x, _: x[torch.as_tensor(indices).cpu().numpy()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda x, _: x.repeat(repeats, 0))

    def crop(self, tokens_to_remove: int) -> None:
        self._change(lambda x, axis: x.take(np.arange(x.shape[axis])[: int(tokens_to_remove) or None], axis))

    def reset(self) -> None:
        self.conversation.model.reset()
        self.conversation.mask = np.empty((0, 0), np.int64)
