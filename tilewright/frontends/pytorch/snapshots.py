"""Everything that a module holds at one moment, so that it can be compared with another moment and put back.

That is its attributes, what lies in their containers and helper objects, and the variables that its code names.
"""

from __future__ import annotations

import argparse
import array
import dis
import functools
import inspect
import io
import logging
import random
import sys
import sysconfig
import threading
import weakref
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch

from tilewright.errors import UnsupportedError

# Given a tensor and its name, the tensor to put in its place.
Substitute: TypeAlias = Callable[[str, Any], Any]
_Items: TypeAlias = list[tuple[Any, Any]]

MAX_NAMED_VALUES = 64  # A longer table of plain values, such as a vocabulary, is compared as a whole.

_VALUES = (int, float, complex, str, bytes, range, slice, frozenset, np.generic, torch.dtype, torch.device)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# The objects of these packages, such as locks, queues and files, belong to the whole process.
_FOREIGN = sys.stdlib_module_names | {"numpy", "torch", "tilewright"}
_HELPERS = (torch.nn.Module, SimpleNamespace, argparse.Namespace, UserDict, UserList, threading.local)
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
_ABSENT: Any = object()


class Snapshot:
    """Each thing is named by the shortest path to it, such as `cache.layers.0.keys`."""

    def __init__(self, root: Any) -> None:
        self.tensors: dict[str, Any] = {}
        self._others: dict[str, Any] = {}  # A container or an object stands here as its type.
        self._names: dict[tuple[Any, ...], str] = {}  # Of what is in a container, by that one's name and the key.
        self._containers: list[tuple[str, Any, _Items]] = []
        self._seen: dict[Hashable, tuple[str, Any]] = {}
        self._pending: deque[tuple[str, Any]] = deque([("", root)])
        self._variables: deque[tuple[str, _Variable]] = deque()  # Last, so that attributes give the names.
        while self._pending or self._variables:
            if self._pending:
                self._visit(*self._pending.popleft())
            elif (found := self._variables.popleft())[1].key not in self._seen:
                self._seen[found[1].key] = found
                self._add(*found)

    def differences(self, later: Snapshot) -> list[str]:
        """The names of what has come, gone or changed, but for tensors that have taken the place of tensors."""
        names = {**self._others, **later._others}
        return [x for x in names if not _same(self._others.get(x, _ABSENT), later._others.get(x, _ABSENT))] + [
            x for x in {**self.tensors, **later.tensors} if (x in self.tensors) != (x in later.tensors)
        ]

    def restore(self, substitute: Substitute = lambda name, tensor: tensor, *, guarded: bool = False) -> None:
        """If `guarded`, iterators refuse to advance, since that could be neither seen nor undone."""

        def filled(name: str, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return substitute(name, value)
            if guarded and isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not _is_helper(value):
                return _Guard(name, value)
            if not isinstance(value, tuple):
                return value
            parts = [filled(self._names[name, id(value), n], x) for n, x in enumerate(value)]
            is_same = all(x is y for x, y in zip(parts, value))
            return value if is_same else getattr(type(value), "_make", type(value))(parts)

        for name, container, old in self._containers:
            items, now = (
                [(key, filled(self._names.get((name, id(container), key), ""), x)) for key, x in old],
                _read(container),
            )
            if len(items) != len(now) or not all(_same(a, c) and _same(b, d) for (a, b), (c, d) in zip(items, now)):
                _write(container, items)

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[name] = value
        elif isinstance(value, _Guard):
            self._visit(name, value.iterator)
        elif (generator := _generator_behind(value)) is not None:
            self._visit(name, generator)
        elif isinstance(value, tuple):
            self._others[name] = type(value)
            self._enqueue(name, value, list(enumerate(value)))
        elif isinstance(value, weakref.ref):  # It only notes what is held elsewhere.
            self._others[name] = weakref.ref
        elif isinstance(value, MethodType):
            self._others[name] = type(value)
            self._enqueue(name, value, [("__self__", value.__self__), ("__func__", value.__func__)])
        elif isinstance(value, staticmethod | classmethod):
            self._visit(name, value.__func__)
        elif isinstance(value, FunctionType):
            self._others[name] = value.__code__
            self._variables += _variables_of(value)
        elif not (isinstance(value, _CONTAINERS) or _is_helper(value)):
            self._others[name] = value
        elif id(value) in self._seen:
            self._others[name] = f"the same as {self._seen[id(value)][0]}"
        else:
            self._others[name], self._seen[id(value)] = type(value), (name, value)
            if isinstance(value, _CONTAINERS):
                self._add(name, value)
            if _is_helper(value):
                self._add_attributes(name, value)

    def _add_attributes(self, name: str, helper: Any) -> None:
        attributes = getattr(helper, "__dict__", {})
        if isinstance(helper, torch.nn.Module):
            for registry in [attributes[key] for key in _REGISTRIES if isinstance(attributes.get(key), dict)]:
                self._seen[id(registry)] = name, registry
                self._add(name, registry)
        if id(type(helper)) not in self._seen:
            self._seen[id(type(helper))] = name, helper
            self._variables += _variables_of_class(type(helper))
        self._add(name, attributes)
        for owner in type(helper).__mro__:
            for key in [key for key, x in vars(owner).items() if isinstance(x, MemberDescriptorType)]:
                if "__slots__" in vars(owner):
                    self._add(f"{name}.{key}".lstrip("."), _Variable(helper, key))

    def _add(self, name: str, container: Any) -> None:
        self._containers.append((name, container, items := _read(container)))
        if len(items) > MAX_NAMED_VALUES and all(type(x) in (int, float, str, bytes) for _, x in items):
            self._others[f"{name}.contents"] = _Frozen(items)
        else:
            self._enqueue(name, container, items)

    def _enqueue(self, name: str, container: Any, items: _Items) -> None:
        for key, value in items:
            path = name if key is _ABSENT else f"{name}.{key}" if name else str(key)
            while (path,) in self._names:
                path += "_"
            self._names[name, id(container), key] = self._names[(path,)] = path
            if key is _ABSENT:
                self._pending.appendleft((path, value))
            else:
                self._pending.append((path, value))


class _Variable:
    """A global, a cell of a closure, an attribute of a class or a function, or a slot."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name, self.key = owner, name, (id(owner), name)

    def get(self) -> Any:
        if type(self._owner) is dict:
            return self._owner.get(self._name, _ABSENT)
        if isinstance(self._owner, type):
            return vars(self._owner).get(self._name, _ABSENT)
        with suppress(AttributeError, ValueError):
            return getattr(self._owner, self._name)
        return _ABSENT

    def set(self, value: Any) -> None:
        owner, name = self._owner, self._name
        if type(owner) is dict:
            owner.pop(name) if value is _ABSENT else owner.update({name: value})
        else:
            base: Any = type if isinstance(owner, type) else object
            base.__delattr__(owner, name) if value is _ABSENT else base.__setattr__(owner, name, value)


class _Guard:
    def __init__(self, name: str, iterator: Any) -> None:
        self._name, self.iterator = name, iterator

    def __iter__(self) -> _Guard:
        return self

    def __next__(self, *sent: Any) -> NoReturn:
        raise UnsupportedError(
            f'the module advances the iterator "{self._name}", which a compiled model cannot carry from call to call.\n'
            "  Pass its values as an input, or count in a tensor."
        )

    send = __next__


def _generator_behind(value: Any) -> Any:
    """The random generator that a library's functions draw from, if `value` is that library or such a function."""
    function: Any = (
        random.random if value is random else np.random.random if value is np or value is np.random else value
    )
    is_method = isinstance(function, BuiltinMethodType | MethodType)
    return function.__self__ if is_method and isinstance(function.__self__, _GENERATORS) else None


_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_CONTAINERS = (dict, list, deque, set, bytearray, array.array, np.ndarray, functools.partial, *_GENERATORS)


def _read(container: Any) -> _Items:
    match container:
        case _Variable():
            return [(_ABSENT, container.get())]
        case dict():
            return list(_dict_type(container).items(container))
        case list() | deque():
            return list(enumerate(container))
        case set():
            return [("contents", frozenset(container))]
        case bytearray() | array.array():
            return [("contents", _Frozen(container[:]))]
        case functools.partial():
            return [("func", container.func), ("args", container.args), ("keywords", container.keywords)]
        case np.ndarray() if container.flags.writeable and not container.dtype.hasobject:
            return [("contents", _Frozen(container.copy()))]
        case random.Random() if not isinstance(container, random.SystemRandom):
            return [("state", _Frozen(container.getstate()))]
        case np.random.RandomState():
            return [("state", _Frozen(container.get_state(legacy=False)))]
        case np.random.Generator():
            return [("state", _Frozen(container.bit_generator.state))]
    return []


def _write(container: Any, items: _Items) -> None:
    values = [value for _, value in items]
    match container:
        case _Variable():
            container.set(values[0])
        case dict():
            (base := _dict_type(container)).clear(container)
            for key, value in items:
                base.__setitem__(container, key, value)
        case list() | deque():
            container.clear()
            container.extend(values)
        case set():
            container.clear()
            container.update(values[0])
        case bytearray() | array.array():
            container[:] = values[0].value
        case functools.partial():
            container.__setstate__((*values, vars(container)))  # type: ignore[attr-defined]
        case np.ndarray():
            container[...] = values[0].value
        case random.Random():
            container.setstate(values[0].value)
        case np.random.RandomState():
            container.set_state(values[0].value)
        case np.random.Generator():
            container.bit_generator.state = values[0].value


def _dict_type(container: Any) -> Any:
    """A subclass may compute its items, or forbid changing them."""
    return OrderedDict if isinstance(container, OrderedDict) else dict


class _Frozen:
    """A copy of the insides of an array, a table or a random generator."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, _Frozen):
        return _comparable(old.value) == _comparable(new.value)  # type: ignore[no-any-return]
    return isinstance(old, _VALUES) and (old == new if isinstance(old, frozenset) else repr(old) == repr(new))


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(x) for key, x in value.items()}
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def _is_helper(value: Any) -> bool:
    if isinstance(value, type | ModuleType | logging.Logger):
        return False
    return isinstance(value, _HELPERS) or not _is_foreign(type(value))


def _is_foreign(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in _FOREIGN


def _variables_of_class(kind: type) -> Iterator[tuple[str, _Variable]]:
    """Those that `forward` names, itself or through other methods. Of the user's own class, all that it has."""
    names = ["forward", "__call__"] if issubclass(kind, torch.nn.Module) else []
    names += [name for owner in kind.__mro__ if _is_own(owner) for name in vars(owner) if not name.startswith("__")]
    for name in names:
        for owner in [each for each in kind.__mro__ if name in vars(each) and not _is_foreign(each)]:
            member = vars(owner)[name]
            if isinstance(function := inspect.unwrap(getattr(member, "fget", member)), FunctionType):
                names += [each for each in _names_in(function.__code__)[0] if each not in names]
                yield from _variables_of(function)
            elif not hasattr(type(member), "__get__"):
                yield f"{owner.__name__}.{name}", _Variable(owner, name)


def _variables_of(function: FunctionType) -> Iterator[tuple[str, _Variable]]:
    """Its defaults, its closure and its globals, and what it names in the user's modules and classes among those."""
    if _is_foreign(function):
        return
    code, scope = function.__code__, function.__globals__
    attributes, outer = _names_in(code)
    found = [
        (name, _Variable(cell, "cell_contents")) for name, cell in zip(code.co_freevars, function.__closure__ or ())
    ]
    found += [(name, _Variable(scope, name)) for name in outer]
    found += [(f"{code.co_name}.{name}", _Variable(function, name)) for name in ("__defaults__", "__kwdefaults__")]
    entered = set()
    for name, variable in found:
        value = variable.get()
        # A library's functions lead to all its registries, which are no state of the module.
        if not isinstance(value, FunctionType) or name not in outer or value.__globals__ is scope or _is_own(value):
            yield name, variable
        if isinstance(value, ModuleType | type) and _is_own(value) and id(value) not in entered:
            entered.add(id(value))
            owner = vars(value) if isinstance(value, ModuleType) else value
            found += [(f"{name}.{each}", _Variable(owner, each)) for each in attributes]


def _is_own(definition: Any) -> bool:
    """Whether a module, class or function is the user's, and not part of Python or of an installed package."""
    name = str(definition.__name__ if isinstance(definition, ModuleType) else definition.__module__)
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] not in _FOREIGN and not file.startswith(_INSTALLED)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[Sequence[str], Sequence[str]]:
    """All that it names, and the globals among them."""
    names = list(code.co_names)
    outer = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    for inner in [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]:
        names += inner[0]
        outer += inner[1]
    return tuple(dict.fromkeys(names)), tuple(dict.fromkeys(outer))


@contextmanager
def contents_kept(tensors: Sequence[Any]) -> Iterator[None]:
    """Tracing runs an operator for real if all its operands are real, even one that writes."""
    plain = [x for x in tensors if _is_plain(x)]
    forms = [(x, x.detach()) for x in plain]
    blocks = {x.untyped_storage()._cdata: torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for x in plain}
    copies = [(block, block.clone()) for block in blocks.values()]
    try:
        yield
    finally:
        for block, old in copies:
            if not torch.equal(block, old):
                block.copy_(old)
        for tensor, old in forms:
            if place_of(tensor) != place_of(old):
                tensor.data = old


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and not (tensor.is_nested or tensor.is_quantized)


def place_of(tensor: Any) -> tuple[Any, ...]:
    """Its block of memory, and how it lies there. A tensor that stands in for another while tracing has one too."""
    with torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided or tensor.is_nested:
            return (id(tensor),)
        return tensor.untyped_storage()._cdata, repr((tensor.shape, tensor.stride(), tensor.storage_offset()))
