"""Users' text files. Windows editors add a byte order mark, and PowerShell redirects output as UTF-16."""

import io
import json


def decode_text(content: bytes, errors: str = "strict") -> str:
    return content.decode(json.detect_encoding(content), errors)


def text_stream(file: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """For a file that is too large to decode at once."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek()), errors)
