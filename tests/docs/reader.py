"""Following a page as its reader would: block by block, in the current folder, with one Python namespace.

Two things differ, for speed. The models and arrays that a page names are stand-ins, and tuning makes only a few trials.
To accept a change in what a page prints, run `make docs` and review the diff.
"""

import contextlib
import io
import shlex
import shutil
import sqlite3
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import tilewright as tw
from tests.docs.manual import CHECKOUT, blocks, check_current, read
from tests.docs.stand_ins import C_ARRAYS, provide_files
from tilewright import cli
from tilewright.frontends.onnx.table import CONVERTERS as ONNX_CONVERTERS
from tilewright.frontends.pytorch import CONVERTERS as TORCH_CONVERTERS
from tilewright.relay_like import from_text, to_text
from tilewright.targets import KINDS

TRIALS = 4  # More than a stand-in has kernels, so that `--require-tuned` finds a record for each.


def follow(page):
    """Run the blocks that are not marked, and compare the outputs that are shown. Returns the namespace."""
    namespace, printed, tune = {}, {}, tw.tune

    def tune_briefly(*arguments, **options):
        return tune(*arguments, **options | {"seconds": None, "trials": TRIALS})

    with mock.patch.object(tw, "tune", tune_briefly), _own_converters():
        for block in blocks(page):
            if not block.is_marked:
                output = _output_of(block, page, namespace)
                printed |= {} if block.output is None else {block.output_span: output}
    text = read(page)
    for (start, end), output in reversed(printed.items()):
        text = text[:start] + output + text[end:]
    check_current(page, text)
    return namespace


@contextlib.contextmanager
def _own_converters():
    with mock.patch.dict(ONNX_CONVERTERS), mock.patch.dict(TORCH_CONVERTERS), mock.patch.dict(KINDS):
        yield


def _output_of(block, page, namespace):
    # Commands write bytes too.
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as output:
        try:
            LANGUAGES[block.language](block.code, namespace)
        except Exception as error:
            error.add_note(f"in the block at {page}:{block.line}")
            raise
    return output.buffer.getvalue().decode()


def _python(code, namespace):
    provide_files(code)
    if "# Refused" not in code:
        exec(code, namespace)
        return
    with pytest.raises(tw.TilewrightError) as refusal:
        exec(code, namespace)
    print(f"{refusal.typename}: {refusal.value}")


def _shell(code, _):
    for line in code.replace("\\\n", " ").splitlines():
        provide_files(line)
        match shlex.split(line, comments=True):
            case ["tilewright", *arguments]:
                _tilewright(*arguments)
            case [*_, _]:
                _program(line)


def _tilewright(*arguments):
    with pytest.raises(SystemExit) as ended:
        cli.main(arguments)
    assert not ended.value.code, f"tilewright {shlex.join(arguments)} ended with status {ended.value.code}"


def _program(line):
    if (tool := line.split()[0]) in ("cc", "c++", "cmake") and not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, ""), f"{line}\n{done.stderr}"
    print(done.stdout, end="")


def _c(code, _):
    """The body of a program that uses what the page has exported. It reports a failure on stderr."""
    exported = [path.with_suffix("") for path in Path().glob("*/tw_*.h") if path.stem in code]
    headers = "".join(f'#include "{path}.h"\n' for path in exported)
    Path("block.c").write_text(f"#include <stdio.h>\n{headers}{C_ARRAYS}\nint main(void) {{\n{code}}}\n")
    _program(f"cc -Wall -Werror block.c {' '.join(f'{path}.o' for path in exported)} -lm -lpthread -o block")
    _program("./block")


def _sql(code, _):
    with contextlib.closing(sqlite3.connect(":memory:")) as log:
        log.executescript((CHECKOUT / "tests/tuning_logs/version_1.sql").read_text(encoding="utf-8"))
        assert log.execute(code).fetchall()


def _json_lines(code, _):
    Path("block.jsonl").write_text(code, encoding="utf-8")
    _tilewright("logs", "import", "block.jsonl", "block.db")


def _text_ir(code, _):
    assert to_text(from_text(code)) == code


LANGUAGES = {"python": _python, "sh": _shell, "c": _c, "sql": _sql, "jsonl": _json_lines, "twir": _text_ir}
