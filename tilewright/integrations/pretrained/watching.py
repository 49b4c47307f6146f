"""Noticing that a network's weights are no longer those that were compiled in."""

from __future__ import annotations

import uuid
from typing import Any

import torch


class Watch:
    """It sees replaced modules and parameters, and operations in place, but no write through `data` or NumPy."""

    def __init__(self, network: Any, identity: str | None = None) -> None:
        self.identity = identity or uuid.uuid4().hex  # Copies of a network share it until one of them changes.
        # Walking the modules at each call would take as long as a small model does.
        self._tables = [table for each in network.modules() for table in (each._modules, each._parameters) if table]
        self._members = self._present()  # They are held, so that no other object can take the id of one.
        self._tensors = [x for x in self._members if torch.is_tensor(x)]
        self._versioned = [x for x in self._tensors if not x.is_inference()]
        self._stamps = self._stamp()

    def has_changed(self) -> bool:
        return self._stamp() != self._stamps

    def _present(self) -> list[Any]:
        return [x for table in self._tables for x in table.values()]

    def _stamp(self) -> list[int]:
        addresses = [x.data_ptr() for x in self._tensors]
        return [*map(id, self._present()), *addresses, *(x._version for x in self._versioned)]
