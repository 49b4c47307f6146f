"""JAX's exports, which know more than their module: the names of dynamic sizes, and how arguments and results nest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tilewright import dtypes
from tilewright.errors import InputError, ModelError


def deserialized(content: bytes) -> Any:
    try:
        return jax.export.deserialize(bytearray(content))
    except Exception as error:  # Damaged offsets fail in every possible way.
        raise ModelError(f"JAX cannot read it as a serialised export: {type(error).__name__}: {error}") from None


@dataclass(frozen=True, eq=False)
class ExportedCall:
    """Calls a model as the function that was exported: with pytrees and keywords, for a pytree."""

    exported_tree: Any
    result_tree: Any
    kept: Mapping[int, Any]  # By position, the type of each leaf that is an input. JAX drops those that are unused.
    platform: int | None  # What the module takes before those, if it was exported for several platforms.

    @classmethod
    def of(cls, exported: Any) -> ExportedCall:
        platforms, kept = exported.platforms, {n: exported.in_avals[n] for n in exported.module_kept_var_idx}
        platform = platforms.index("cpu") if "cpu" in platforms else 0
        return cls(exported.in_tree, exported.out_tree, kept, platform if len(platforms) > 1 else None)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        try:
            leaves = self.exported_tree.flatten_up_to((tuple(args), dict(kwargs)))
        except (TypeError, ValueError):
            raise InputError(
                f"the function was exported for the arguments and keywords {self.exported_tree}, "
                f"and cannot take {jax.tree.structure((tuple(args), dict(kwargs)))}"
            ) from None
        return [_as_array(leaves[n], aval.dtype) for n, aval in self.kept.items()]

    def nest(self, outputs: Sequence[Any]) -> Any:
        return self.result_tree.unflatten(outputs)


def _as_array(leaf: Any, dtype: Any) -> Any:
    """As in JAX, a Python number takes the dtype that is wanted, unless that is of a lower kind."""
    if isinstance(leaf, jax.Array):
        return np.asarray(jax.random.key_data(leaf) if jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf)
    name = str(dtype)
    if type(leaf) in (bool, int, float) and name in dtypes.BITS:
        if dtypes.is_float(name):
            return dtypes.convert(float(leaf), name)
        low, high = dtypes.integer_range(name)
        if type(leaf) is not float and low <= leaf <= high:
            return np.asarray(leaf, dtype)
    return leaf
