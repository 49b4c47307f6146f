"""Tensor intrinsics: an instruction, or a piece of hand-written code, declared by what it computes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tilewright.errors import ExpressionError, TilewrightError
from tilewright.te.builder import Emitter, check_emitter
from tilewright.te.nodes import Reduce
from tilewright.te.tensor import ComputeOp, PlaceholderOp, Tensor


@dataclass(frozen=True, eq=False)
class TensorIntrin:
    name: str
    op: ComputeOp
    inputs: tuple[Tensor, ...]
    body: Emitter | None
    reset: Emitter | None
    update: Emitter | None
    strides: Mapping[Tensor, tuple[int | None, ...]]

    def __repr__(self) -> str:
        return f"the intrinsic {self.name}"

    @property
    def is_native(self) -> bool:
        """Whether it is an instruction that takes its extents as operands, and so needs no code and no whole tiles.

        Its loops stay in the loop IR, marked as tensorized, for the target to select it.
        """
        return self.body is None and self.update is None


class _Registry(dict[str, TensorIntrin]):
    """Declared intrinsics by name. One called `family/6/16` is made on demand, as `families["family"](6, 16)`."""

    def __init__(self) -> None:
        super().__init__()
        self.families: dict[str, Callable[..., TensorIntrin]] = {}

    def find(self, name: str) -> TensorIntrin | None:
        family, *arguments = name.split("/")
        if name not in self and family in self.families:
            with suppress(TypeError, ValueError, TilewrightError):
                self.families[family](*[int(word) if word.isdigit() else word for word in arguments])
        return self.get(name)

    def declared_by_users(self) -> dict[str, TensorIntrin]:
        return {name: each for name, each in self.items() if name.partition("/")[0] not in self.families}


INTRINSICS = _Registry()


def decl_tensor_intrin(
    op: ComputeOp | Tensor,
    body: Emitter | None = None,
    *,
    reset: Emitter | None = None,
    update: Emitter | None = None,
    name: str,
    inputs: Sequence[Tensor] | None = None,
    strides: Mapping[Tensor, Sequence[int | None]] | None = None,
) -> TensorIntrin:
    """Declare code that computes `op`, for use with `tensorize`. A trace refers to it by `name`.

    Each emitter is called as `emit(builder, ins, outs)`. `body` writes the result. For a reduction, `update`
    combines the result into what `outs` holds, and `reset` sets that to the identity; one of `body` and `update`
    is enough. `ins` are in the order of `inputs`, by default that in which the expression reads them.

    `strides` are the constraints: for a tensor, the stride that each dimension must have, or None for any. A
    tensor that is not listed must be contiguous along its last dimension.
    """
    meaning = op.op if isinstance(op, Tensor) else op
    if not isinstance(meaning, ComputeOp) or not all(isinstance(t.op, PlaceholderOp) for t in meaning.inputs):
        raise ExpressionError(f"intrinsic {name}: its meaning is one te.compute that reads only placeholders")
    if any(dim.value is None for tensor in (*meaning.inputs, *meaning.outputs) for dim in tensor.dims):
        raise ExpressionError(f"intrinsic {name}: its sizes must be integers")
    if len(meaning.reads) != len(meaning.inputs) or any(i.opaque for read in meaning.reads for i in read.indices):
        raise ExpressionError(f"intrinsic {name}: it must read each placeholder at one place, given by its axes")
    if meaning.reduction is None and (reset or update):
        raise ExpressionError(f"intrinsic {name} has no reduction, so it has a body but no reset or update")
    if meaning.reduction is not None and not all(isinstance(node, Reduce) for node in meaning.body):
        raise ExpressionError(f"intrinsic {name}: a reduction must be its whole meaning, with nothing around it")
    if body is None and update is None:
        raise ExpressionError(f"intrinsic {name} needs a body or an update")
    for emitter in filter(None, (body, reset, update)):
        check_emitter(emitter, f"intrinsic {name}")
    ordered = meaning.inputs if inputs is None else tuple(inputs)
    if set(ordered) != set(meaning.inputs):
        raise ExpressionError(f"intrinsic {name}: inputs= must list {', '.join(t.name for t in meaning.inputs)}")
    required = {t: (None,) * (t.ndim - 1) + (1,) * min(t.ndim, 1) for t in (*ordered, *meaning.outputs)}
    for tensor, wanted in (strides or {}).items():
        if tensor not in required or len(wanted) != tensor.ndim:
            raise ExpressionError(f"intrinsic {name}: strides= maps one of its tensors to a stride per dimension")
        required[tensor] = tuple(wanted)
    INTRINSICS[name] = TensorIntrin(name, meaning, ordered, body, reset, update, required)
    return INTRINSICS[name]
