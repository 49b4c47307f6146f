"""What the pages point to exists, and what the package makes public is on a page."""

import re

import pytest

import tilewright as tw
from tests.docs.manual import CHECKOUT, PAGES, prose, read
from tilewright import relay_like, runtime, te


def links(page):
    return re.findall(r'(?:\]\(|src=")(?!https://)([^)"\s]+)', re.sub(r"`[^`]+`", "", prose(page)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    file, _, anchor = link.partition("#")
    path = (PAGES[page].parent / file).resolve() if file else PAGES[page]
    return path.exists() and (not anchor or anchor in anchors(path.relative_to(CHECKOUT).as_posix()))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_index_leads_to_every_page():
    assert set(PAGES) - {f"docs/{link}" for link in links("docs/README.md")} == {"README.md", "docs/README.md"}


def test_the_guide_is_short():
    assert sum(len(read(page).split()) for page in PAGES if page.startswith("docs/guide/")) < 10_000


def test_the_pages_that_the_code_names_exist():
    files = [path for folder in ("tilewright", "examples", "benchmarks") for path in CHECKOUT.glob(f"{folder}/**/*.py")]
    named = {page for path in files for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert named - set(PAGES) == set()


@pytest.mark.parametrize("page", PAGES)
def test_the_programs_and_names_on_a_page_exist(page):
    text, makefile = read(page), (CHECKOUT / "Makefile").read_text(encoding="utf-8")
    files = re.findall(r"\b(?:tilewright|tests|examples)/[\w/]+\.py\b", text)
    files += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert [file for file in files if not (CHECKOUT / file).exists()] == []
    assert [goal for goal in re.findall(r"`make ([\w-]+)", text) if f"\n{goal}:" not in makefile] == []
    assert set(re.findall(r"\btw\.(\w+)", text)) <= set(tw.__all__)


@pytest.mark.parametrize(
    ("module", "spelling"), [(tw, "tw|tilewright"), (te, "te"), (relay_like, "relay_like"), (runtime, "runtime")]
)
def test_every_public_name_is_documented(module, spelling):
    manual = "".join(map(read, PAGES))
    qualified = re.findall(rf"\b(?:{spelling})\.(\w+)", manual)
    imported = re.findall(r"\w+", " ".join(re.findall(rf"^from {module.__name__} import (.*)", manual, re.M)))
    assert set(module.__all__) - {*qualified, *imported} == set()


def test_every_primitive_is_documented():
    X = te.placeholder((1,))
    Y = te.compute((1,), lambda i: X[i])
    s = tw.create_schedule(Y)
    methods = {**vars(type(s)), **vars(type(s[Y]))}
    primitives = {name for name, method in methods.items() if getattr(method, "is_primitive", False)}
    # `decided` is a step of traces, which the sampling primitives record and nobody calls.
    assert primitives - anchors("docs/reference/schedules.md") == {"decided"}
