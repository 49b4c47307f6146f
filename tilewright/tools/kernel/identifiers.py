"""Names for a program's variables. Whatever a model calls its tensors, these are plain identifiers."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Iterable

MAX_LENGTH = 40
_RESERVED = frozenset({*keyword.kwlist, "tw", "te", "s", "schedule", "trial", "float", "print", "SCHEDULES"})


class Identifiers:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*_RESERVED, *taken}

    def new(self, hint: str) -> str:
        stem = "_".join(re.findall("[A-Za-z0-9]+", hint))[:MAX_LENGTH]
        # Shared subexpressions are called t0, t1 and so on.
        stem = f"v{stem}" if re.fullmatch(r"|\d.*|t\d+", stem) else stem
        numbered = (f"{stem}_{n}" if n > 1 else stem for n in itertools.count(1))
        self.taken.add(name := next(each for each in numbered if each not in self.taken))
        return name
