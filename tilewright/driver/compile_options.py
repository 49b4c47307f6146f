"""The options of `tw.compile` as one value, for the commands that do more than call it.

The compiler is imported only by the methods that need it, since `tilewright run` has these options for a .twm file too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from tilewright.driver.compile import Compiler
    from tilewright.driver.dump import Dump
    from tilewright.driver.sources import Source


@dataclass(frozen=True)
class CompileOptions:
    target: str = "cpu"
    shapes: Mapping[str, tuple[int, ...]] | None = None
    dims: Mapping[str, tuple[int, int]] | None = None
    state: Mapping[str, str] | None = None
    random_seed: int | None = None
    weights: str | None = None
    precision: str = "float32"
    error_budget: float | None = None
    signature: str | None = None
    entry: str | None = None
    threads: int | None = None
    opt_level: int = 2
    log: Path | Literal[False] | None = None
    require_tuned: bool = False
    dump_ir: Path | None = None
    schedules: Any = None
    plugins: Sequence[Path] | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that differ from their defaults, as `tw.compile` takes them."""
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}

    @property
    def sizes(self) -> dict[str, int]:
        """The dimensions that are given one size, and not a range."""
        return {name: least for name, (least, most) in (self.dims or {}).items() if least == most}

    @property
    def has_ranges(self) -> bool:
        return len(self.sizes) < len(self.dims or ())

    def open(self, model: Any) -> Source:
        from tilewright.driver.opening import open_source
        from tilewright.driver.options import with_options
        from tilewright.plugins import load_plugins

        load_plugins(self.plugins)
        source = open_source(model, signature=self.signature, entry=self.entry)
        return with_options(source, self.dims, self.state, self.weights, self.random_seed)

    def compiler(self, dump: Dump) -> Compiler:
        from tilewright.driver.compile import Compiler
        from tilewright.plugins import load_plugins
        from tilewright.targets import parse_target

        load_plugins(self.plugins)
        target = parse_target(self.target, self.threads)
        return Compiler(
            target,
            self.opt_level,
            self.log,
            self.require_tuned,
            dump,
            self.schedules,
            self.precision,
            self.error_budget,
        )
