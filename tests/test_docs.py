"""The manual's code runs, and prints what the manual shows.

A page's Python blocks run in order, in one namespace. A text block directly after one holds its output, and the error
that ends it, if any. To accept a change, run these tests with REFRESH_GOLDEN=1 and review the diff.
"""

import contextlib
import io
import os
import re
from pathlib import Path

import pytest

import tilewright as tw
from tilewright import te

DOCS = Path(__file__).parents[1] / "docs"
EXAMPLE = re.compile(r"(?P<source>```python\n(?P<code>.*?)^```\n)(?P<shown>\n```text\n.*?^```\n)?", re.S | re.M)


def with_real_output(page: str) -> str:
    namespace = {}

    def run(example: re.Match) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                exec(example["code"], namespace)
            except tw.TilewrightError as error:
                # Refreshing must not turn an example that has broken into the documented behaviour.
                if "# Refused" not in example["code"]:
                    raise
                print(f"{type(error).__name__}: {error}")
        return example["source"] + (f"\n```text\n{output.getvalue()}```\n" if output.getvalue() else "")

    return EXAMPLE.sub(run, page)


@pytest.mark.parametrize(
    "name", ["schedules.md", "tensor-expressions.md", "from-tvm.md", "npu.md", "npu-machine.md", "cuda.md", "open-sizes.md"]
)
def test_a_page_shows_what_its_code_prints(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = DOCS / name
    real = with_real_output(path.read_text(encoding="utf-8"))
    if os.environ.get("REFRESH_GOLDEN"):
        path.write_text(real, encoding="utf-8")
    assert path.read_text(encoding="utf-8") == real


def test_every_primitive_is_documented():
    X = te.placeholder((1,))
    Y = te.compute((1,), lambda i: X[i])
    s = tw.create_schedule(Y)
    methods = {**vars(type(s)), **vars(type(s[Y]))}
    primitives = {name for name, method in methods.items() if getattr(method, "is_primitive", False)}
    page = (DOCS / "schedules.md").read_text(encoding="utf-8")
    # `decided` is a step of traces, which the sampling primitives record and nobody calls.
    assert primitives - set(re.findall(r"^### (\w+)$", page, re.M)) == {"decided"}
