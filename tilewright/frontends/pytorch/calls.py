"""Calling a compiled model as its module was called: with nested arguments and keywords, for nested results."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import _pytree as pytree

from tilewright.errors import InputError


@dataclass(frozen=True)
class Leaf:
    """One argument or result that is no container."""

    path: tuple[Any, ...]  # The names, keys and positions that lead to it.
    name: str
    number: str | None = None  # The dtype of a Python number that varies, and travels as a tensor without axes.
    is_constant: bool = False
    constant: Any = None


@dataclass(frozen=True, eq=False)
class ModuleCall:
    parameters: Mapping[str, Any]  # The tree of each argument that was exported, in the program's order.
    positions: tuple[str, ...]  # The names of those that may be given by position.
    defaults: Mapping[str, Any]
    arguments: tuple[Leaf, ...]
    result_tree: Any
    results: tuple[Leaf, ...]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given, inputs = self._by_name(args, kwargs), []
        leaves: list[Any] = []
        for name, tree in self.parameters.items():
            try:
                leaves += [given[name]] if tree.is_leaf() else tree.flatten_up_to(given[name])
            except ValueError as error:
                raise InputError(f"the argument {name!r} is not nested as it was in the export: {error}") from None
        for leaf, value in zip(self.arguments, leaves):
            if not leaf.is_constant:
                inputs.append(np.asarray(value) if leaf.number and isinstance(value, int | float) else value)
            elif not _same(value, leaf.constant):
                raise InputError(
                    f"the model was exported with {leaf.name}={leaf.constant!r}, which is compiled in, "
                    f"and cannot take {_show(value)}"
                )
        return inputs

    def nest(self, outputs: Sequence[Any]) -> Any:
        rest = iter(outputs)
        leaves = [x.constant if x.is_constant else next(rest).item() if x.number else next(rest) for x in self.results]
        return pytree.tree_unflatten(leaves, self.result_tree)

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(zip(self.positions, args))
        problems = [f"{name!r} is given twice" for name in kwargs if name in given]
        if len(args) > len(self.positions):
            problems.append(f"{len(args)} arguments are given by position, and at most {len(self.positions)} can be")
        given = {**self.defaults, **given, **kwargs}
        problems += [f"{name!r} is missing" for name in self.parameters if name not in given]
        for name, value in given.items():
            if name not in self.parameters and not (name in self.defaults and _same(value, self.defaults[name])):
                problems.append(f"{name!r} was not among the example inputs")
        if problems:
            raise InputError(f"{', and '.join(problems)}; the model takes ({', '.join(self.parameters)})")
        return given


def parameter_trees(signature: Any) -> tuple[dict[str, Any], tuple[str, ...]]:
    """From a program's call signature: each argument's tree by name, and the names of those given by position."""
    by_position, by_keyword = signature.in_spec.children()
    count = by_position.num_children
    positions = tuple((signature.forward_arg_names or [f"input{n}" for n in range(count)])[:count])
    return dict(zip([*positions, *by_keyword.context], [*by_position.children(), *by_keyword.children()])), positions


def widened_by_forward(module: Any, positions: tuple[str, ...]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Every name that `forward` takes by position, and those defaults that are plain values."""
    parameters = inspect.signature(module.forward).parameters.values()
    declared = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    defaults = {p.name: p.default for p in parameters if isinstance(p.default, int | float | str | None)}
    return declared if declared[: len(positions)] == positions else positions, defaults


def leaf_paths(tree: Any, start: tuple[Any, ...] = ()) -> list[tuple[Any, ...]]:
    if tree.is_leaf():
        return [start]
    # A named tuple's context is its class, and a dataclass's begins with the names of its fields.
    keys = getattr(tree.context, "_fields", tree.context)
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys
    if not isinstance(keys, list | tuple) or len(keys) != tree.num_children:
        keys = range(tree.num_children)
    return [path for key, child in zip(keys, tree.children()) for path in leaf_paths(child, (*start, key))]


def distinct_names(paths: Iterable[tuple[Any, ...]]) -> list[str]:
    """Such as `x`, `batch.image` and `output.0`."""
    names: dict[str, None] = {}
    for path in paths:
        name = ".".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
        while name in names:
            name += "_"
        names[name] = None
    return list(names)


def _same(value: Any, constant: Any) -> bool:
    """The type counts, because 2 and 2.0 promote differently."""
    return type(value) is type(constant) and (value == constant or repr(value) == repr(constant))


def _show(value: Any) -> str:
    return repr(value) if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
