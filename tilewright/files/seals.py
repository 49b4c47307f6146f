"""Telling whether an exported file is still as it was written.

A text file's first line has the SHA-256 of the rest. The header also lists those of the binary files of its export.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from pathlib import Path

NOTICE = "Written by `tilewright export`, which replaces it only while it has this checksum: "

_SEAL = re.compile(re.escape(NOTICE.encode()) + rb"([0-9a-f]{64})")
_TEXT = re.compile(r"tw_\w+\.h|example\.c|example\.cpp|CMakeLists\.txt")
_BINARY = re.compile(r"(tw_\w+)\.(?:o|weights)|lib(tw_\w+)\.so")

# Files from release 0.1 have this notice and no checksum, but all that varies in them is the name and the model's
# summary. These are the checksums of what `_skeleton` leaves of each.
_UNSEALED_NOTICE = b"Written by `tilewright export`, which overwrites it."
_SKELETONS = frozenset(
    {
        "18fe0eea30212c93adc8072b9124be7178008e0abbe5762d2bc53fa598dbc9c4",
        "32813bb3dfab9bfe5686a062e7a87215e8e342d50b7a366a472e3ee246fbf874",
        "8c4a187da5508a110201eab766b4c35f1dbdcff0555ff72f0a9143ff9bc67b25",
        "9ba31014a79797c44cb748b399076e09704e92adcab1c9c21795d7da6507beff",
        "b08e944e9a85e2008ee02d138938855877d6a9ea75506c0f8555276cda20d175",
        "ea2ee89863c3e73ef6279b1f4acb5d08144764fe4c7731a6bd737555cb32d2df",
        "f41e671643561265d9f101fd3ab6a0d883e8d492190c65ce8087bd731704ee11",
    }
)
_NAME = re.compile(rb'project\((tw_\w+) C\)|#include "(tw_\w+)\.h"| Link (tw_\w+)\.o ')
_SUMMARY = re.compile(
    rb'^ \* (?:CPU: "[^"]*"|(?:Input|Output|State) \d+: "[^"]*", \w+\[(?:(?:\d+|"[^"]*")(?:, )?)*\]'
    rb'|(?:Dimension \d+|Read as it runs): "[^"]*", from \d+ to \d+)\n',
    re.MULTILINE,
)
# That release wrote the header last, but copying a folder gives its files new times in any order.
_COPYING_SECONDS = 10


class Condition(Enum):
    FOREIGN = auto()  # It does not exist, or nothing shows that an export wrote it.
    UNTOUCHED = auto()
    EDITED = auto()


def seal(text: str) -> bytes:
    """`text` holds the `NOTICE`."""
    data, notice = text.encode(), NOTICE.encode()
    return data.replace(notice, notice + checksum([data]).encode(), 1)


def listing(binaries: Mapping[str, Iterable[bytes | memoryview]]) -> list[str]:
    """The lines for the header, as `sha256sum` prints them."""
    return [f"{checksum(parts)}  {name}" for name, parts in binaries.items()]


def checksum(parts: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def checksum_of_file(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def condition(path: Path) -> Condition:
    if _TEXT.fullmatch(path.name) and path.is_file():
        return _of_text(path.read_bytes())
    if (named := _BINARY.fullmatch(path.name)) and path.is_file():
        header = path.with_name(f"{named[1] or named[2]}.h")
        return _of_binary(path, header) if header.is_file() else Condition.FOREIGN
    return Condition.FOREIGN


def _of_text(data: bytes) -> Condition:
    if found := _SEAL.search(data):
        return _verdict(checksum([data[: found.start(1)], data[found.end(1) :]]) == found[1].decode())
    if _UNSEALED_NOTICE in data:
        return _verdict(checksum([_skeleton(data)]) in _SKELETONS)
    return Condition.FOREIGN


def _of_binary(path: Path, header: Path) -> Condition:
    data = header.read_bytes()
    if listed := re.search(rb"([0-9a-f]{64})  " + re.escape(path.name.encode()) + rb"\s", data):
        return _verdict(checksum_of_file(path) == listed[1].decode())
    if _UNSEALED_NOTICE in data:
        return _verdict(path.stat().st_mtime <= header.stat().st_mtime + _COPYING_SECONDS)
    return Condition.FOREIGN


def _skeleton(data: bytes) -> bytes:
    if not (named := _NAME.search(data)):
        return data
    name, summary = named[1] or named[2] or named[3], b"".join(_SUMMARY.findall(data))
    macro = name.upper() if name.islower() else name
    data = _SUMMARY.sub(b"", data)
    for kind in (b"Input", b"Output", b"Dimension"):
        count = len(re.findall(rb"^ \* " + kind, summary, re.MULTILINE))
        data = data.replace(b"#define %s_%sS %d\n" % (macro, kind.upper(), count), b"")
    data = re.sub(rb"\b%s(?=_(?:H|INPUTS|OUTPUTS|DIMENSIONS)\b)" % macro, b"", data)
    return re.sub(rb"\b%s(?![A-Za-z0-9])" % name, b"", data)


def _verdict(is_untouched: bool) -> Condition:
    return Condition.UNTOUCHED if is_untouched else Condition.EDITED
