"""`tw.torch_operator`: a built kernel as a `torch.library` operator."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

from tilewright.driver.kernel import Kernel
from tilewright.errors import InputError, OptionError
from tilewright.extras import require_extra
from tilewright.te.expr import Expr
from tilewright.te.index import Index, Var, as_index
from tilewright.te.sizes import solve_sizes
from tilewright.te.tensor import PlaceholderOp, Tensor


def torch_operator(kernel: Kernel, name: str) -> Any:
    """Register `kernel` as the operator `name`, such as "mylib::blur", and return that.

    It takes the kernel's placeholders and sizes in their order, and returns the computed tensors, which it allocates.
    """
    if not isinstance(kernel, Kernel):
        raise OptionError(f"torch_operator takes a kernel from tw.build, not {kernel!r}")
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII)):
        raise OptionError(f'an operator is named by two identifiers, as in "mylib::blur", not {name!r}')
    require_extra("torch", f"{name} is a PyTorch operator")
    import torch

    signature = _Signature(name, kernel.args)

    def allocate(*given: Any) -> Any:
        device = next((each.device for each in given if isinstance(each, torch.Tensor)), "cpu")
        shapes = zip(signature.outputs, signature.output_shapes(given))
        results = tuple(torch.empty(shape, dtype=getattr(torch, x.dtype), device=device) for x, shape in shapes)
        return results if len(results) > 1 else results[0]

    def run(*given: Any) -> Any:
        results = allocate(*given)
        taken, written = iter(given), iter(results if isinstance(results, tuple) else [results])
        kernel(*[next(written if _is_computed(arg) else taken) for arg in kernel.args])
        return results

    registered = torch.library.custom_op(name, run, mutates_args=(), schema=signature.schema)
    registered.register_fake(allocate)
    return registered


class _Signature:
    def __init__(self, name: str, args: Sequence[Tensor | Expr]) -> None:
        self._name = name
        self._inputs = [arg for arg in args if not _is_computed(arg)]
        self.outputs = [arg for arg in args if isinstance(arg, Tensor) and _is_computed(arg)]
        self._dims = [dim for x in self._inputs for dim in (x.dims if isinstance(x, Tensor) else [x.node.as_index()])]
        # Each symbol is a formula in the inputs' sizes, which holds for PyTorch's symbols as it does for numbers.
        self._given = [Var("given") for _ in self._dims]
        self._sizes = solve_sizes(list(zip(self._dims, map(as_index, self._given))))
        if unknown := {size for x in self.outputs for dim in x.dims for size in dim.free} - self._sizes.keys():
            raise OptionError(
                f"{name}: the size {min(size.name for size in unknown)} of a result does not follow from the inputs' "
                "shapes; add it to the arguments of tw.build"
            )

    @property
    def schema(self) -> str:
        inputs = [f"{'Tensor' if isinstance(x, Tensor) else 'SymInt'} x{n}" for n, x in enumerate(self._inputs)]
        results = ", ".join(["Tensor"] * len(self.outputs))
        return f"({', '.join(inputs)}) -> {f'({results})' if len(self.outputs) > 1 else results}"

    def output_shapes(self, given: Sequence[Any]) -> list[list[Any]]:
        import torch

        sizes: list[Any] = []
        for arg, value in zip(self._inputs, given):
            if isinstance(arg, Tensor) and (value.ndim, value.dtype) != (arg.ndim, getattr(torch, arg.dtype)):
                raise InputError(f"{self._name} takes {arg!r}, not a {value.dtype} of shape {tuple(value.shape)}")
            sizes += value.shape if isinstance(arg, Tensor) else [value]
        values: dict[Any, Any] = dict(zip(self._given, sizes))
        functions: Any = {"//": operator.floordiv, "%": operator.mod, "min": torch.sym_min, "max": torch.sym_max}

        def evaluate(dim: Index) -> Any:
            return dim.substitute(self._sizes).evaluate(values.__getitem__, functions)

        for dim, size in zip(self._dims, sizes):
            if (fits := evaluate(dim) == size) is False:
                raise InputError(f"{self._name}: an input has the size {size} where {dim} = {evaluate(dim)} must be")
            torch._check(fits)  # type: ignore[no-untyped-call, unused-ignore]
        shapes = [list(map(evaluate, x.dims)) for x in self.outputs]
        if any((size < 0) is True for shape in shapes for size in shape):
            raise InputError(f"{self._name}: with these inputs a result has a negative size: {shapes}")
        return shapes


def _is_computed(arg: Tensor | Expr) -> bool:
    return isinstance(arg, Tensor) and not isinstance(arg.op, PlaceholderOp)
