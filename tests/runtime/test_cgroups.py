"""The files here are laid out as cgroups(7) and proc(5) describe them."""

import os
import sys

import pytest

import tilewright as tw
from tests.small_models import dense
from tilewright.runtime import cgroups, host

V2 = "30 25 0:26 {top} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "37 36 0:33 {top} {folder}/cpu rw,relatime - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "39 36 0:35 / {folder}/cpuset rw,relatime - cgroup cgroup rw,cpuset"
DISK = "25 1 8:1 / / rw - ext4 /dev/sda1 rw"


@pytest.fixture
def system(tmp_path, monkeypatch):
    def write(memberships, mounts, files, top="/"):
        folder = tmp_path / "control groups"
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{text}\n")
        lines = [line.format(top=top, folder=str(folder).replace(" ", r"\040")) for line in (DISK, *mounts)]
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        (tmp_path / "cgroup").write_text(memberships + "\n")

    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    return write


def v1(group, quota, period=100_000):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": period}


@pytest.mark.parametrize(
    ("memberships", "mounts", "files", "top", "cores"),
    [
        ("0::/", [V2], {"cpu.max": "150000 100000"}, "/", 1.5),
        ("0::/", [V2], {"cpu.max": "max 100000"}, "/", None),
        ("0::/a/b:c", [V2], {"a/cpu.max": "max 100000", "a/b:c/cpu.max": "30000 10000"}, "/", 3),
        ("0::/a/b/c", [V2], {"a/cpu.max": "200000 100000", "a/b/c/cpu.max": "400000 100000"}, "/", 2),
        ("0::/a", [V2], {"b/cpu.max": "1000 100000", "a/b/cpu.max": "1000 100000"}, "/", None),
        ("0::/../b", [V2], {"cpu.max": "100000 100000"}, "/", None),
        ("4:cpu,cpuacct:/", [V1], v1("cpu", -1), "/", None),
        ("4:cpu,cpuacct:/a/b", [V1], v1("cpu/a", 25_000, 50_000) | v1("cpu/a/b", -1), "/", 0.5),
        ("4:cpu,cpuacct:/docker/1f", [V1], v1("cpu", 200_000), "/docker/1f", 2),
        ("4:cpu,cpuacct:/docker/1f/a", [V1], v1("cpu", 200_000) | v1("cpu/a", 100_000), "/docker/1f", 1),
        ("4:cpu,cpuacct:/docker/1f2", [V1], v1("cpu", 200_000), "/docker/1f", None),
        ("5:cpuset:/b\n4:cpu:/a\n0::/", [CPUSET, V1, V2], v1("cpu/a", 300_000) | v1("cpu/b", 1000), "/", 3),
        ("4:cpu:/", [CPUSET], v1("cpuset", 1000), "/", None),
        *(("0::/", [V2], {"cpu.max": text}, "/", None) for text in ("", "100000", "100000 0", "1 2 3", "x y")),
        ("nonsense", ["nonsense"], {}, "/", None),
    ],
)
def test_the_quota(system, memberships, mounts, files, top, cores):
    system(memberships, mounts, files, top)
    assert cgroups.cpu_quota() == cores


def test_a_system_without_control_groups(system):
    assert cgroups.cpu_quota() is None


@pytest.mark.parametrize(("quota", "threads"), [(1000, 1), (250_000, 3), (6_400_000, 8), ("max", 8)])
def test_a_model_takes_the_lesser_of_quota_and_mask(system, monkeypatch, tmp_path, quota, threads):
    tw.compile(dense()).save(tmp_path / "m.twm")
    system("0::/", [V2], {"cpu.max": f"{quota} 100000"})
    monkeypatch.setattr(host, "allowed_cores", lambda: 8)
    assert tw.load(tmp_path / "m.twm").threads == threads
    assert tw.load(tmp_path / "m.twm", threads=5).threads == 5


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinity masks")
def test_the_affinity_mask():
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(mask)})
    try:
        assert host.resolve_threads(None) == 1
    finally:
        os.sched_setaffinity(0, mask)
