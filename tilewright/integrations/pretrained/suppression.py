"""Banning tokens quickly. The originals search the vocabulary at each step, for as long as Whisper's step takes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from transformers import LogitsProcessorList, SuppressTokensAtBeginLogitsProcessor, SuppressTokensLogitsProcessor


def with_quick_suppression(processors: Any) -> Any:
    quick = {SuppressTokensLogitsProcessor: _always, SuppressTokensAtBeginLogitsProcessor: _at_the_start}
    return LogitsProcessorList(partial(quick[type(x)], x) if type(x) in quick else x for x in processors)


def _always(original: Any, tokens: Any, scores: Any) -> Any:
    banned = original.suppress_tokens.long()
    return scores.index_fill(-1, banned[(banned >= 0) & (banned < scores.shape[-1])], -torch.inf)


def _at_the_start(original: Any, tokens: Any, scores: Any) -> Any:
    return original(tokens, scores) if tokens.shape[-1] == original.begin_index else scores
