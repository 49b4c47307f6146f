"""Banning tokens quickly. The originals search the vocabulary at each step, for as long as Whisper's step takes."""

from __future__ import annotations

from typing import Any

import torch
from transformers import LogitsProcessorList, SuppressTokensAtBeginLogitsProcessor, SuppressTokensLogitsProcessor


def with_quick_suppression(processors: Any) -> Any:
    quick = {SuppressTokensLogitsProcessor: _Always, SuppressTokensAtBeginLogitsProcessor: _AtTheStart}
    return LogitsProcessorList(quick[type(x)](x) if type(x) in quick else x for x in processors)


class _Always:
    """A class, since the list reads the signature of `__call__` at each step, which is slow for a function's."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(self, tokens: Any, scores: Any) -> Any:
        banned = self._original.suppress_tokens.long()
        return scores.index_fill(-1, banned[(banned >= 0) & (banned < scores.shape[-1])], -torch.inf)


class _AtTheStart(_Always):
    def __call__(self, tokens: Any, scores: Any) -> Any:
        return self._original(tokens, scores) if tokens.shape[-1] == self._original.begin_index else scores
