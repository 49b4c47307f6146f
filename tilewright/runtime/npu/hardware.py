"""The description of an NPU. The compiler and the simulator take every size and rate from here."""

from __future__ import annotations

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilewright.errors import TargetError
from tilewright.files import PathLike, note_input

KIB = 1024
MAX_FILE_BYTES = 64 * KIB
CHIP_LIMITS = {
    "cores": (1, 16),
    "clock_mhz": (1, 100_000),
    "array_rows": (1, 1024),
    "array_columns": (1, 1024),
    "scratchpad_bytes": (1, 64 * KIB * KIB),
    "accumulator_bytes": (1, 64 * KIB * KIB),
    "vector_lanes": (1, 4096),
    "dram_bytes_per_cycle": (1, 65536),
    "dram_latency": (0, 1_000_000),
    "link_bytes_per_cycle": (1, 65536),
    "link_latency": (0, 1_000_000),
}
BOARD_LIMITS = {"chips": (1, 8), "chip_link_bytes_per_cycle": (1, 65536), "chip_link_latency": (0, 1_000_000)}
LIMITS = CHIP_LIMITS | BOARD_LIMITS
LIMITS |= {"dram_bytes": (1, KIB**4), "host_ops_per_cycle": (1, 65536), "handover_cycles": (0, 1_000_000_000)}
COSTS = ("mac_pj", "vector_pj", "sram_byte_pj", "dram_byte_pj", "link_byte_pj", "chip_link_byte_pj")
FIELDS = (*LIMITS, *COSTS, "pipeline")
MAX_PICOJOULES = 1e9
MAX_VALUE_CHARACTERS = 100
_UNITS = {"B": 1, "KiB": KIB, "MiB": KIB**2, "GiB": KIB**3}


@dataclass(frozen=True)
class Npu:
    cores: int = 1  # On each chip.
    clock_mhz: int = 1000
    array_rows: int = 32  # Steps of a sum that the array takes at once. Loading its weights takes as many cycles.
    array_columns: int = 32
    scratchpad_bytes: int = 512 * KIB  # In each core, as is the accumulator.
    accumulator_bytes: int = 128 * KIB
    vector_lanes: int = 32
    dram_bytes_per_cycle: int = 32  # For all cores of a chip together.
    dram_latency: int = 100
    link_bytes_per_cycle: int = 32  # One link joins a chip's scratchpads. A core copies within its own at this rate.
    link_latency: int = 10
    chips: int = 1
    chip_link_bytes_per_cycle: int = 16  # One link joins all chips.
    chip_link_latency: int = 200
    dram_bytes: int = 4 * KIB**3  # Of each chip.
    host_ops_per_cycle: int = 8  # Of the CPU that runs the steps which the NPU cannot, in cycles of the NPU's clock.
    handover_cycles: int = 1000  # Each time that the work passes from one of the two to the other.
    # Picojoules. The first four are for 45 nm, from Horowitz, "Computing's energy problem", ISSCC 2014, figure 1.1.9.
    mac_pj: float = 0.3  # An 8-bit multiplication, and a 32-bit addition.
    vector_pj: float = 4.6  # A float32 multiplication and addition, for each element of an instruction.
    sram_byte_pj: float = 12.5  # 100 for 64 bits of a memory of 1 MB.
    dram_byte_pj: float = 162.5  # 1,300 for 64 bits.
    link_byte_pj: float = 9.7  # 310 for 256 bits over 10 mm at 40 nm: Keckler et al., IEEE Micro 31(5), 2011, table 1.
    chip_link_byte_pj: float = 9.4  # 1.17 a bit: Poulton et al., IEEE Journal of Solid-State Circuits 54(1), 2019.
    pipeline: bool = False  # Whether groups of cores work on successive inputs.

    def __post_init__(self) -> None:
        for name, (least, most) in LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or not least <= value <= most:
                raise TargetError(f"the NPU's {name} must be a whole number from {least} to {most}, not {value!r:.40}")
        for name in COSTS:
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 <= value <= MAX_PICOJOULES:
                raise TargetError(f"the NPU's {name} must be from 0 to 1e9 picojoules, not {value!r:.40}")
        if type(self.pipeline) is not bool:
            raise TargetError(f"the NPU's pipeline must be true or false, not {self.pipeline!r:.40}")
        rows, columns = self.array_rows, self.array_columns
        for name, tile, needed in (
            ("scratchpad_bytes", "weights and inputs", rows * (columns + rows)),
            ("accumulator_bytes", "int32 sums", 4 * rows * columns),
        ):
            if getattr(self, name) < needed:
                raise TargetError(
                    f"the NPU's {name} is {getattr(self, name)}, but one tile of {tile} "
                    f"for its {rows}x{columns} array takes {needed}"
                )

    @property
    def chip(self) -> dict[str, int]:
        """The fields that a kernel on the NPU depends on."""
        return {name: getattr(self, name) for name in (*CHIP_LIMITS, *(BOARD_LIMITS if self.chips > 1 else ()))}

    @property
    def all_cores(self) -> int:
        return self.chips * self.cores

    @property
    def macs_per_cycle(self) -> int:
        return self.all_cores * self.array_rows * self.array_columns

    def part(self, cores: int) -> Npu:
        """Some cores of one chip, or some whole chips, as a machine of their own."""
        return replace(self, cores=min(cores, self.cores), chips=max(cores // self.cores, 1))


def read_hardware(path: PathLike, overrides: Mapping[str, Any] | None = None) -> Npu:
    """The NPU that a TOML file describes. Fields that it leaves out keep their defaults."""
    try:
        with open(path, "rb") as file:
            note_input(path, "the NPU's description")
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise TargetError(f"a hardware description has at most {MAX_FILE_BYTES} bytes")
        table = tomllib.loads(data.decode("utf-8-sig"))
        return Npu(**{name: _field(name, value) for name, value in table.items()} | dict(overrides or {}))
    except OSError as error:
        raise TargetError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise TargetError(f"{os.fspath(path)} is not TOML in UTF-8: {error}") from error
    except TargetError as error:
        raise TargetError(f"{os.fspath(path)}: {error}") from None


def parse_field(name: str, text: str) -> Any:
    """A value as a target has it: as in TOML, but that a size needs no quotes."""
    try:
        [value] = tomllib.loads(f"value = {text}").values() if len(text) < MAX_VALUE_CHARACTERS else [text]
    except ValueError:
        value = text
    return _field(name, value)


def _field(name: str, value: Any) -> Any:
    if name not in FIELDS:
        hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, FIELDS, 1, 0.5))
        raise TargetError(f"an NPU has no field {name!r}.{hint} Its fields are {', '.join(FIELDS)}")
    if not isinstance(value, str) or name not in LIMITS:
        return value
    size = re.fullmatch(r"\s*([0-9]{1,12})\s*(B|KiB|MiB|GiB)\s*", value)
    if "bytes" not in name:
        raise TargetError(f"the NPU's {name} must be a whole number, not the text {value!r:.40}")
    if not size:
        raise TargetError(
            f"the NPU's {name} must be a number of bytes or a size in B, KiB, MiB or GiB, not {value!r:.40}"
        )
    return int(size[1]) * _UNITS[size[2]]
