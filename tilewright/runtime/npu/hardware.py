"""The description of an NPU. The compiler and the simulator take every size and rate from here."""

from __future__ import annotations

import difflib
import os
import re
import tomllib
from dataclasses import dataclass

from tilewright.errors import TargetError
from tilewright.files import PathLike, note_input

KIB = 1024
MAX_FILE_BYTES = 64 * KIB
CORE_COUNTS = (1, 2, 4)
CHIP_LIMITS = {
    "cores": (1, 4),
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
LIMITS = CHIP_LIMITS | {"host_ops_per_cycle": (1, 65536), "handover_cycles": (0, 1_000_000_000)}
_UNITS = {"B": 1, "KiB": KIB, "MiB": KIB * KIB}


@dataclass(frozen=True)
class Npu:
    cores: int = 1
    clock_mhz: int = 1000
    array_rows: int = 32  # Steps of a sum that the array takes at once. Loading its weights takes as many cycles.
    array_columns: int = 32
    scratchpad_bytes: int = 512 * KIB  # In each core, as is the accumulator.
    accumulator_bytes: int = 128 * KIB
    vector_lanes: int = 32
    dram_bytes_per_cycle: int = 32  # For all cores together.
    dram_latency: int = 100
    link_bytes_per_cycle: int = 32  # One link joins all scratchpads. A core copies within its own at this rate too.
    link_latency: int = 10
    host_ops_per_cycle: int = 8  # Of the CPU that runs the steps which the NPU cannot, in cycles of the NPU's clock.
    handover_cycles: int = 1000  # Each time that the work passes from one of the two to the other.

    def __post_init__(self) -> None:
        if self.cores not in CORE_COUNTS:
            raise TargetError(f"the NPU's cores must be 1, 2 or 4, not {self.cores!r}")
        for name, (least, most) in LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or not least <= value <= most:
                raise TargetError(f"the NPU's {name} must be a whole number from {least} to {most}, not {value!r}")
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
        """The fields that a kernel on the NPU depends on: all but the host's."""
        return {name: getattr(self, name) for name in CHIP_LIMITS}

    @property
    def macs_per_cycle(self) -> int:
        return self.cores * self.array_rows * self.array_columns


def read_hardware(path: PathLike) -> Npu:
    """The NPU that a TOML file describes. Fields that it leaves out keep their defaults."""
    try:
        with open(path, "rb") as file:
            note_input(path, "the NPU's description")
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise TargetError(f"a hardware description has at most {MAX_FILE_BYTES} bytes")
        table = tomllib.loads(data.decode("utf-8-sig"))
        return Npu(**{name: _field(name, value) for name, value in table.items()})
    except OSError as error:
        raise TargetError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise TargetError(f"{os.fspath(path)} is not TOML in UTF-8: {error}") from error
    except TargetError as error:
        raise TargetError(f"{os.fspath(path)}: {error}") from None


def _field(name: str, value: int | str) -> int:
    if name not in LIMITS:
        hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, LIMITS, 1, 0.5))
        raise TargetError(f"an NPU has no field {name!r}.{hint} Its fields are {', '.join(LIMITS)}")
    if not isinstance(value, str):
        return value
    size = re.fullmatch(r"\s*([0-9]{1,12})\s*(B|KiB|MiB)\s*", value)
    if "bytes" not in name:
        raise TargetError(f"the NPU's {name} must be a whole number, not the text {value!r}")
    if not size:
        raise TargetError(f"the NPU's {name} must be a number of bytes or a size in B, KiB or MiB, not {value!r}")
    return int(size[1]) * _UNITS[size[2]]
