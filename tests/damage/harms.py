"""What happens to files: disks, interrupted copies, careless tools and editing hands."""

import hashlib
import json
import re
import struct

HEADER = 72
WORDS = ["0", "1", "2", "7", "-1", "1e999", "9" * 19, "none", "true", "nan", "[]", '""', "\\", "\0", "٣", "~", "$"]
JSON_VALUES = [None, True, -1, 0, 1.5, float("inf"), float("nan"), 1 << 70, "", "text", [], [[]], [1, 2], {}, {"a": 1}]


def harm_bytes(data, rng, other):
    """`other` is another file of the same kind. Damage favours the places that are not padding."""
    data = bytearray(data)
    places = [0, 8, 16, 40, *(match.start() for match in re.finditer(rb"[^\0]{1,64}", data))]
    at = min(rng.choice(places) + rng.randrange(64), len(data) - 1) if rng.random() < 0.8 else rng.randrange(len(data))
    length = rng.choice([1, 2, 8, 64, 512, 4096])
    match rng.randrange(11):
        case 0 | 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2:
            del data[at:]
        case 3:
            del data[at : at + length]
        case 4:
            data[at:at] = rng.randbytes(length)
        case 5:
            data[at : at + length] = rng.randbytes(len(data[at : at + length]))
        case 6:
            data[at : at + length] = rng.choice([b"\0", b"\xff"]) * len(data[at : at + length])
        case 7:
            data[at:] = other[at:]
        case 8:
            data += rng.choice([b"\n", bytes(length), other])
        case 9:
            field = rng.choice([8, 16, 24, 32])
            data[field : field + 8] = struct.pack("<Q", rng.choice([0, 1, 1 << 31, 1 << 63, (1 << 64) - 1]))
        case 10:
            data = data.replace(b"\n", b"\r\n") if rng.random() < 0.5 else data.decode(errors="replace").encode()
    return bytes(data)


def harm_text(text, rng):
    """Changes to words and lines, which get further into the parser than those to bytes."""
    if rng.random() < 0.25:
        lines = text.splitlines(keepends=True)
        line = lines[at := rng.randrange(len(lines))]
        if rng.random() < 0.6:
            del lines[at]
        if rng.random() < 0.6:
            lines.insert(rng.randrange(len(lines)), line)
        return "".join(lines)
    graph, separator, rest = text.partition("\ndata ")
    words = re.findall(r"[-%]?\w+|\s+|.", graph)
    for _ in range(rng.choice([1, 1, 1, 3])):
        at = rng.choice([n for n, word in enumerate(words) if re.match(r"[-%]?\w", word) or rng.random() < 0.1])
        alike = [word for word in words if _kind(word) == _kind(words[at])]
        words[at] = rng.choice(rng.choice([alike, alike, alike, words, WORDS]))
    return "".join(words) + separator + rest


def _kind(word):
    return word[0] == "%", word.lstrip("-").isdigit(), word.isidentifier()


def harm_manifest(data, rng):
    """A faulty writer: one entry of a .twm file's manifest is wrong or missing, under checksums that are right."""
    node = manifest = read_manifest(data)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
            break
        node = node[key]
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(JSON_VALUES)
    return with_manifest(data, manifest)


def read_manifest(data):
    return json.loads(data[HEADER:][: struct.unpack_from("<Q", data, 16)[0]])


def with_manifest(data, manifest):
    size, code, weights = struct.unpack_from("<QQQ", data, 16)
    text = json.dumps(manifest).encode()
    header, body = data[:16] + struct.pack("<QQQ", len(text), code, weights), text + data[HEADER + size :][:code]
    body += bytes(-(HEADER + len(body)) % 65536)
    return header + hashlib.sha256(header + body).digest() + body + data[len(data) - weights :]
