"""One file for several CPUs."""

import platform
import re
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.small_models import unranked
from tilewright.cli import main
from tilewright.relay_like import GraphBuilder
from tilewright.runtime import host, instruction_sets, program
from tilewright.runtime.format import twm
from tilewright.runtime.host import host_cpu
from tilewright.runtime.instruction_sets import needed_words
from tilewright.runtime.model import first_program
from tilewright.targets.cpu import hardware, llvm

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the variants are levels of x86-64")

X, W = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
TARGETS = ["cpu:x86-64-v2", "cpu:neoverse-n1", "cpu:x86-64-v4", "cpu:x86-64-v3"]


def graph(operator="matmul", shape=(64, 64)):
    b = GraphBuilder()
    return b.finish(getattr(b, operator)(b.input("x", shape), W))


def pretend(monkeypatch, missing):
    monkeypatch.setattr(program, "host_cpu", lambda: replace(host_cpu(), missing=frozenset(missing)))


def test_a_machine_loads_the_best_variant_that_it_can_run(tmp_path, monkeypatch):
    tw.compile(graph(), TARGETS).save(path := tmp_path / "m.twm")
    np.testing.assert_allclose(tw.load(path)(X), X @ W, atol=1e-4)
    for missing, name in ((), "x86-64-v4"), (["avx512vl"], "x86-64-v3"), (["fma"], "x86-64-v2"):
        pretend(monkeypatch, missing)
        model = tw.load(path)
        assert first_program(model).machine.name == name
    np.testing.assert_allclose(model(X), X @ W, atol=1e-4)
    model.save(tmp_path / "again.twm")
    assert (tmp_path / "again.twm").read_bytes() == path.read_bytes()
    pretend(monkeypatch, ["sse4.2", "avx"])
    with pytest.raises(tw.TargetError, match=r"for x86-64-v2, .* lacks sse4.2$"):
        tw.load(path)


def test_variants_share_weights_that_they_pack_alike():
    variants = first_program(tw.compile(graph("add"), TARGETS)).variants
    assert len(variants) == 4 and twm.lay_out_weights(variants).nbytes == W.nbytes


@pytest.mark.parametrize("targets", [[], ["cpu", "npu"]])
def test_only_cpus_are_variants(targets):
    with pytest.raises(tw.TargetError, match="one or more CPUs"):
        tw.compile(graph(), targets)


def test_the_report_names_the_untuned_kernels_of_every_variant():
    misses = tw.compile(graph(), TARGETS[:2], log=False).report.misses
    assert [why.partition(",")[0] for _, why in misses] == ["for x86-64-v2", "for neoverse-n1"]


def test_variants_may_have_open_dimensions(tmp_path):
    tw.compile(graph("add", ("rows", 1, 64)), TARGETS).save(path := tmp_path / "m.twm")
    np.testing.assert_array_equal(tw.load(path)(X[:5, None]), X[:5, None] + W)
    with pytest.raises(tw.OptionError, match="fixed shapes"):
        tw.compile(unranked(), TARGETS)


def test_a_feature_that_cannot_be_tested_for_is_refused():
    with pytest.raises(tw.TargetError, match="avx2048"):
        needed_words("x86_64", {"avx", "avx2048"})


def test_the_command_takes_several_targets(tmp_path):
    b = GraphBuilder()
    (source := tmp_path / "m.tw").write_text(str(b.finish(b.exp(b.input("x", (4,))))))
    with pytest.raises(SystemExit) as ended:
        main(["compile", str(source), *(f"--target={name}" for name in TARGETS[:2]), "-o", str(tmp_path / "m.twm")])
    assert not ended.value.code
    assert [f"cpu:{each.machine.name}" for each in twm.read(tmp_path / "m.twm").variants] in (
        TARGETS[:2],
        TARGETS[1::-1],
    )


@pytest.mark.parametrize("cpu", hardware.KNOWN_CPUS.values(), ids=hardware.KNOWN_CPUS)
def test_a_named_cpu_lists_the_features_that_llvm_takes_from_its_name(cpu):
    text = """
    define i64 @acquire(ptr %p) {
      %x = load atomic i64, ptr %p acquire, align 8
      ret i64 %x
    }
    define <16 x i8> @shift(<16 x i8> %x) {
      %y = ashr <16 x i8> %x, splat (i8 3)
      ret <16 x i8> %y
    }
    define half @twice(half %x) {
      %y = fadd half %x, %x
      ret half %y
    }"""
    assembly = llvm.to_assembly(text, (), cpu)
    for feature, instruction in {"rcpc": "ldapr", "gfni": "gf2p8affine", "fullfp16": r"fadd\s+h"}.items():
        assert bool(re.search(instruction, assembly)) == (feature in cpu.features)


def test_an_arm_host_has_the_features_that_linux_reports_and_llvm_does_not(monkeypatch):
    monkeypatch.setattr(host.llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(host.llvm, "get_host_cpu_features", lambda: {"neon": True, "lse": True})
    monkeypatch.setattr(instruction_sets, "_getauxval", {16: 0x10119FFF, 26: 0}.get)  # A Neoverse N1's.
    found = host_cpu.__wrapped__()
    assert found.features == hardware.KNOWN_CPUS["neoverse-n1"].features and "sve" in found.missing


def test_a_named_chip_takes_the_log_that_was_tuned_on_one(tmp_path, monkeypatch):
    tw.tune(graph(), trials=4, threads=1, log=(log := tmp_path / "t.db"))
    here = hardware.host()
    monkeypatch.setitem(hardware.KNOWN_CPUS, here.name, replace(here, features=here.features - {"popcnt"}))
    assert tw.compile(graph(), f"cpu:{here.name}", threads=1, log=log).report.tuned == 1
    assert tw.compile(graph(), f"cpu:{here.name}", threads=2, log=log).report.tuned == 0
