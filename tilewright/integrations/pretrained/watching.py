"""Noticing that a network's weights are no longer those that were compiled in."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any

import torch

from tilewright.integrations.dynamo.checksums import Checksums
from tilewright.integrations.dynamo.layouts import run_of_memory
from tilewright.targets import parse_target


class Watch:
    """It sees replaced modules and parameters, and operations in place. Only a checksum shows a write to `data`."""

    def __init__(self, network: Any, options: Mapping[str, Any], identity: str | None = None) -> None:
        self.identity = identity or uuid.uuid4().hex  # Copies of a network share it until one of them changes.
        # Walking the modules at each call would take as long as a small model does.
        self._tables = [table for each in network.modules() for table in (each._modules, each._parameters) if table]
        self._members = self._present()  # They are held, so that no other object can take the id of one.
        self._tensors = [x for x in self._members if torch.is_tensor(x)]
        self._versioned = [x for x in self._tensors if not x.is_inference()]
        self._stamps, self._sums = self._stamp(), None
        if options.get("check_weights", True) and (held := [x for x in self._tensors if x.device.type == "cpu"]):
            self._sums = Checksums(
                [*dict.fromkeys(map(run_of_memory, held))], parse_target("cpu", options.get("threads"))
            )

    def has_changed(self) -> bool:
        return self._stamp() != self._stamps or bool(self._sums and self._sums.changed())

    def _present(self) -> list[Any]:
        return [x for table in self._tables for x in table.values()]

    def _stamp(self) -> list[int]:
        addresses = [x.data_ptr() for x in self._tensors]
        return [*map(id, self._present()), *addresses, *(x._version for x in self._versioned)]
