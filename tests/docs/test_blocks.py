"""Every block in the README and the manual runs and prints what is shown, or says why it is not run."""

import re

import pytest

from tests.docs.manual import CHECKOUT, PAGES, blocks, prose
from tests.docs.reader import LANGUAGES, follow

OWN_ENVIRONMENT = {"docs/reference/tensorflow.md"}  # Followed in tests/saved_models.
# Each starts the tuner's workers, as the README does.
SLOW = {"docs/guide/tune.md", "docs/reference/torch-compile.md", "docs/reference/tuning.md"}
RUNNABLE = [page for page in PAGES if page not in OWN_ENVIRONMENT and not all(b.is_marked for b in blocks(page))]


@pytest.mark.parametrize("page", [pytest.param(page, marks=[pytest.mark.full] * (page in SLOW)) for page in RUNNABLE])
def test_a_page_runs_and_shows_what_it_prints(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(page)


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_run_or_marked(page):
    assert [f"{page}:{b.line}" for b in blocks(page) if not b.is_marked and b.language not in LANGUAGES] == []
    # An indented fence or a misspelt marker would be passed over.
    assert re.findall(r".*(?:```|~~~|<!--).*", prose(page)) == []
    for path, name in (block.test.split("::") for block in blocks(page) if block.test):
        assert f"\ndef {name}(" in (CHECKOUT / path).read_text(encoding="utf-8")


def test_the_layout_has_every_folder():
    [layout] = [block.code for block in blocks("README.md") if block.code.startswith("tilewright/\n")]
    folders = {path.parent.name for path in CHECKOUT.glob("tilewright/*/__init__.py")}
    assert set(re.findall(r"^  (\w+)/", layout, re.M)) == folders


@pytest.mark.parametrize(
    "text",
    [
        "```python\nprint(1)\n```\n\n```text\n2\n```\n",
        "```python\npass  # Refused.\n```\n",
        "```sh\ntilewright compile model.onnx --no-such-flag\n```\n",
        "```sh\ntilewright --version\n```\n\n```text\nanother\n```\n",
        "```sh\nfalse\n```\n",
    ],
)
def test_a_wrong_page_fails(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("REFRESH_GOLDEN", raising=False)
    monkeypatch.setitem(PAGES, "wrong.md", tmp_path / "wrong.md")
    PAGES["wrong.md"].write_text(text)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        follow("wrong.md")
