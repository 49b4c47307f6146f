"""Dropout, and the test for whatever else behaves differently in training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.frontends.folding import FoldingBuilder
from tilewright.frontends.pytorch.converters.operands import aten
from tilewright.frontends.pytorch.table import converter
from tilewright.relay_like import Value

TRAINING = "it is in training mode, and only inference is supported; call .eval() on the module first"


def drops_out(given: Mapping[str, Any]) -> str | None:
    rate = next(given[name] for name in ("p", "dropout_p", "dropout") if name in given)
    return TRAINING if rate != 0 and given.get("train") is not False else None


def updates_statistics(given: Mapping[str, Any]) -> str | None:
    measures = given.get("training") or given.get("use_input_stats")
    return TRAINING if measures and given.get("running_mean") is not None else None


@converter(*aten("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"), unless=drops_out)
def dropout(b: FoldingBuilder, x: Value, p: float, train: bool) -> Any:
    return x


converter(*aten("native_dropout"), unless=drops_out)(lambda b, x, p, train: (x, b.broadcast_to(True, shape=x.shape)))
