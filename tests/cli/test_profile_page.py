"""`tilewright profile --html`, and `--trace` for the GPU."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cli.test_dynamic_shapes import CACHE, decoder
from tests.cli.test_npu_commands import FLOATS, MARKUP, mixed_model, tracks_of
from tests.frontends.onnx_models import make_model, node
from tests.pages import Page
from tests.runtime.cuda.conftest import fresh_driver, stand_in  # noqa: F401
from tests.small_models import WEIGHTS, X, compiler_modules, run_python
from tilewright.relay_like import GraphBuilder, save_text
from tilewright.reports import charts
from tilewright.reports.profile import sections
from tilewright.reports.profile.timeline import busy_shares

QUICK = "--runs 2 --seconds 0 --threads 1 --no-log --sort step --json"
EVIL = "<x-evil onload='a'>\"></title></svg></pre><!-- */ ]]> &lt;\x1b"


@pytest.fixture
def profiled(command):
    """The JSON and the page, which must need nothing else and link only to its own parts."""

    def run(line):
        result = json.loads(command(f"profile {line} {QUICK} --html page.html --trace trace.json").out)
        page = Page(Path("page.html").read_text(encoding="utf-8"))
        assert not re.search(r"<script|<link|src=|url\([^#]|@import|https?:|\bnan\b", page.source)
        ids = {f"#{each['id']}" for _, each in page.elements if "id" in each}
        assert {each["href"] for _, each in page.elements if "href" in each} <= ids
        return result, page

    return run


@pytest.fixture
def residual(folder):
    """At O0 the vertices are x, the five nodes, and y."""
    nodes = [
        node("MatMul", "x w", "a", name="product"),
        node("Relu", "a", "b", name="relu"),
        node("Neg", "b", "c", name="negative"),
        node("Relu", "c", "d", name="again"),
        node("Add", "a d", name="sum"),
    ]
    onnx.save(make_model(nodes, {"x": X}, {"w": WEIGHTS}), "residual.onnx")


def edges(page):
    return {(int(edge["data-from"]), int(edge["data-to"])) for edge in page.having("edge")}


def test_the_page_of_a_source_has_every_part(profiled, residual):
    result, page = profiled("residual.onnx -O0")
    assert edges(page) == {*itertools.pairwise(range(7)), (1, 5)}
    assert all(f"{kernel['seconds'] * 1e3:.4f}" in page.text for kernel in result["kernels"])
    assert page.tags.count("circle") == sum(bool(kernel["gflops"]) for kernel in result["kernels"]) > 0
    for expected in ("100 GFLOP/s", "memory 10 GB/s", "steps 1, 3", "the log is switched off", "def relu_2x4("):
        assert expected in page.text
    assert page.tags.count("h3") == 4
    assert not re.search("source model|simulated|emulated", page.text)


def test_the_memory_plan_draws_each_life_and_no_two_overlap(profiled, residual):
    _, page = profiled("residual.onnx -O0")
    boxes = [[float(each[key]) for key in ("x", "width", "y", "height")] for each in page.having("tenant")]
    step = (charts.RIGHT - charts.LEFT) / 5
    assert [(round((x - charts.LEFT) / step), round(w / step)) for x, w, *_ in boxes] == [
        (0, 5),
        (1, 2),
        (2, 2),
        (3, 2),
    ]
    for (x, w, y, h), (x2, w2, y2, h2) in itertools.combinations(boxes, 2):
        assert min(x + w, x2 + w2) - max(x, x2) < 0.5 or min(y + h, y2 + h2) - max(y, y2) < 0.5


def test_edges_pass_through_a_concatenation_that_needs_no_kernel(profiled):
    b = GraphBuilder()
    x = b.input("x", (1, 16))
    parts = [b.softmax(x), b.matmul(b.input("z", (1, 16)), np.ones((16, 16), np.float32))]
    save_text(b.finish(b.matmul(b.concat(*parts, axis=1), np.ones((32, 4), np.float32))), "joined.twir")
    result, page = profiled("joined.twir")
    assert len(result["kernels"]) == 3
    assert edges(page) == {(0, 2), (1, 3), (2, 4), (3, 4), (4, 5)}


def test_a_compiled_model_says_what_needs_the_source(command, profiled, residual):
    command("compile residual.onnx -O0")
    _, page = profiled("residual.twm")
    assert len(page.having("notice")) == page.text.count("need the source model") == 3
    assert len(page.having("box")) == 5 and "negative" in page.text and "circle" in page.tags
    assert not edges(page) and not page.having("tenant") and "pre" not in page.tags
    [offsets] = page.having("record")
    assert offsets["d"].count("M") == 1 + 2 + 2 + 2 + 2


def test_open_dimensions_and_no_kernels(profiled):
    assert "matmul_relu_5x4" in profiled("open.onnx --input x=5x3xf32=1")[1].text
    b = GraphBuilder()
    save_text(b.finish(b.relu(b.input("x", (0,)))), "empty.twir")
    assert "the arena is empty" in profiled("empty.twir")[1].text


def test_a_program_for_many_sizes_shows_the_steps_that_ran(command, profiled):
    onnx.save(decoder(), "decoder.onnx")
    result, page = profiled(f"decoder.onnx {CACHE} --dim n=1:64 -i 40x4xf32")
    steps = len(result["kernels"])
    assert len(page.having("box")) == steps and page.tags.count("h3") == steps
    assert {reader for _, reader in edges(page)} == set(range(2, steps + 4))
    assert page.having("tenant") and "for typical sizes" in page.text
    command(f"compile decoder.onnx {CACHE}")
    _, page = profiled("decoder.twm --dim n=40")
    assert len(page.having("box")) == steps and not page.having("record") and "Arena, at typical sizes" in page.text


@pytest.mark.parametrize("target", ["cpu", "npu", "cuda:emulate=true"])
def test_names_stay_text(command, profiled, target):
    product = onnx.helper.make_node("MatMulInteger", [EVIL, "w"], ["y"], name=EVIL)
    onnx.save(make_model([product], {EVIL: np.zeros((2, 3), np.int8)}, {"w": WEIGHTS.astype(np.int8)}), "<i>.onnx")
    command(f"compile <i>.onnx --target {target}")
    for line in (f"<i>.onnx --target {target}", "<i>.twm"):
        _, page = profiled(line)
        assert not {"x-evil", "i"} & set(page.tags) and "onload" not in page.attributes and not page.comments
        assert EVIL.replace("\x1b", r"\x1b") + ": int8[2, 3]" in page.text and "\x1b" not in page.source
        assert [EVIL] in [args.get("nodes") for track in tracks_of("trace.json").values() for *_, args in track]


def test_the_npus_page_is_labelled_simulated_and_has_a_timeline(command, profiled):
    onnx.save(mixed_model(), "mixed.onnx")
    result, page = profiled("mixed.onnx --target npu:cores=2")
    for expected in ("Timeline (simulated)", "Roofline (simulated)", "Latency, simulated", "2,048 GMAC/s"):
        assert expected in page.text
    assert MARKUP in page.text and FLOATS in page.text and len(page.having("mark")) == result["cpu_steps"]
    assert edges(page) == set(itertools.pairwise(range(len(result["layers"]) + 2)))
    traced = tracks_of("trace.json")  # In nanoseconds, which are cycles.
    for queue in result["busy"]:
        cycles = sum(end - start for (_, name), spans in traced.items() if name == queue for start, end, _ in spans)
        tracks = [re.findall(r"V([\d.]+)h(\d+)", each["d"]) for each in page.having(queue)]
        drawn = sum((1 - float(top) / 17) * int(width) / 960 for track in tracks for top, width in track)
        assert len(tracks) == 2 and drawn == pytest.approx(cycles / result["cycles"], abs=0.005)

    command("compile mixed.onnx --target npu")
    code = "import atexit, sys, tilewright.cli as c; atexit.register(lambda: print(*sys.modules)); c.main()"
    assert not compiler_modules(run_python(code, "profile", "mixed.twm", "--html", "saved.html"))
    assert "Timeline (simulated)" in Path("saved.html").read_text(encoding="utf-8")


def test_a_column_of_the_timeline_is_the_share_of_its_cycles_that_are_busy():
    np.testing.assert_allclose(busy_shares([(0, 5), (5, 6), (12, 12), (18, 35)], 50, 5), [0.6, 0.2, 1, 0.5, 0])
    assert not busy_shares([], 50, 5).any()


def test_the_emulators_times_never_pass_as_a_gpus(command, profiled, residual):
    command("compile residual.onnx -O0 --target cuda:emulate=true")
    for line in ("residual.onnx -O0 --target cuda:emulate=true", "residual.twm"):
        _, page = profiled(line)
        assert "say nothing of a GPU's speed" in page.text and "Time per kernel (emulated)" in page.text
        assert "circle" not in page.tags and "measured" not in page.text
        [((process, _), kernels)] = tracks_of("trace.json").items()
        assert "emulator" in process and len(kernels) == 5
        assert {x.get("cat") for x in json.loads(Path("trace.json").read_text())["traceEvents"]} == {None, "emulated"}


def test_a_gpu_is_named_in_the_page_and_the_trace(profiled, residual, stand_in):  # noqa: F811
    result, page = profiled("residual.onnx -O0 --target cuda")
    kernels = tracks_of("trace.json")[result["device"], "kernels"]
    assert [args["nodes"] for *_, args in kernels] == [kernel["nodes"] for kernel in result["kernels"]]
    assert kernels[-1][1] == pytest.approx(result["kernel_seconds"] * 1e9, abs=len(kernels))
    assert "on the Stand-in A100" in page.text and "circle" in page.tags and "emulat" not in page.text


def test_the_page_stops_growing(profiled, residual, monkeypatch):
    monkeypatch.setattr(sections, "MAX_STEPS", 3)
    monkeypatch.setattr(sections, "MAX_KERNELS", 2)
    _, page = profiled("residual.onnx -O0")
    assert edges(page) == {(0, 1), (1, 2)} and page.tags.count("h3") == 2
    assert all(
        f"Only the {part} are shown" in page.text for part in ("first 3 of 7", "slowest 3 of 5", "slowest 2 of 4")
    )


@pytest.mark.parametrize(
    ("flags", "text"), [("m.onnx", "it is the model"), ("no/p.html", "No such"), ("p --trace p", "it is the trace")]
)
def test_a_page_that_cannot_be_written_is_refused_first(command, flags, text):
    done = command(f"profile m.onnx --html {flags}", 1)
    assert text in done.err and not done.out
