"""What this installation has found and can do. A part that is broken is reported, and hides none of the others."""

from __future__ import annotations

import os
import platform
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata

import llvmlite.binding as llvm

from tilewright import children
from tilewright.errors import TilewrightError
from tilewright.extras import install_command
from tilewright.files import cache_folder, default_log
from tilewright.runtime.cgroups import cpu_quota
from tilewright.runtime.host import allowed_cores, resolve_threads
from tilewright.targets import KINDS, parse_target
from tilewright.targets.cpu.hardware import host
from tilewright.targets.programs.code_cache import kernel_store
from tilewright.tuning_logs import TuningLog
from tilewright.version import VERSION

SELF_TEST_SECONDS = 120

# By the name that pip takes in brackets: the package that it brings, and what that is for.
EXTRAS = {
    "torch": ("torch", "PyTorch models and torch.compile"),
    "transformers": ("transformers", "tw.from_pretrained and tilewright generate"),
    "tflite": ("tflite", "TFLite models"),
    "jax": ("jax", "StableHLO and JAX models"),
    "tensorflow": ("tf2onnx", "TensorFlow SavedModels"),
    "cuda": ("cuda-bindings", "running on a GPU"),
    "blas": ("scipy-openblas32", "cpu:libs=blas"),
    "cluster": ("distributed", "tuning on several machines"),
}


@dataclass(frozen=True)
class Hardware:
    cpu: str
    triple: str
    features: list[str]
    vector_bits: int
    cache_bytes: dict[str, int]  # By level, as the schedule rules take them.
    cores: int | None
    allowed_cores: int
    cpu_quota: float | None
    threads: int


@dataclass(frozen=True)
class TargetState:
    name: str
    usable: bool
    simulated: bool
    detail: str  # Its key in tuning logs, or why it cannot be used.


@dataclass(frozen=True)
class Extra:
    name: str
    package: str
    purpose: str
    version: str | None
    install: str


@dataclass(frozen=True)
class LogState:
    path: str
    exists: bool
    tasks: int = 0
    trials: int = 0
    problem: str | None = None


@dataclass(frozen=True)
class CacheState:
    path: str
    entries: int = 0
    bytes: int = 0
    limit_bytes: int | None = None
    problem: str | None = None


@dataclass(frozen=True)
class SelfTest:
    passed: bool
    seconds: float
    failed_step: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str | None]
    hardware: Hardware
    targets: list[TargetState]
    extras: list[Extra]
    log: LogState
    cache: CacheState
    self_test: SelfTest


def diagnose() -> Diagnosis:
    versions = {"tilewright": VERSION, "python": platform.python_version()}
    libraries = {name: _version(name) for name in ("numpy", "llvmlite", "onnx", "xgboost")}
    extras = [
        Extra(name, package, purpose, _version(package), install_command(name))
        for name, (package, purpose) in EXTRAS.items()
    ]
    return Diagnosis(
        {**versions, "llvm": ".".join(map(str, llvm.llvm_version_info)), **libraries},
        _hardware(),
        [_target(kind) for kind in list(KINDS)],
        extras,
        _log(),
        _cache(),
        _self_test(),
    )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _hardware() -> Hardware:
    cpu = host()
    caches = {"L1": cpu.l1, "L2": cpu.l2, "L3": cpu.l3}
    cores = os.cpu_count(), allowed_cores(), cpu_quota(), resolve_threads(None)
    return Hardware(cpu.name, cpu.triple, sorted(cpu.features), 8 * cpu.vector_bytes, caches, *cores)


def _target(kind: str) -> TargetState:
    try:
        target = parse_target(kind)
    except TilewrightError as error:
        return TargetState(kind, usable=False, simulated=False, detail=str(error))
    return TargetState(kind, usable=True, simulated=target.simulation is not None, detail=target.key)


def _log() -> LogState:
    if not os.path.lexists(path := default_log()):
        return LogState(str(path), exists=False)
    try:
        with TuningLog.open(path, write=False) as log:
            return LogState(str(path), exists=True, tasks=len(log.tasks()), trials=log.count())
    except TilewrightError as error:
        return LogState(str(path), exists=True, problem=str(error))


def _cache() -> CacheState:
    try:
        store = kernel_store()
    except TilewrightError as error:
        return CacheState(str(cache_folder()), problem=str(error))
    nearest = next(each for each in (store.folder, *store.folder.parents) if os.path.lexists(each))
    is_writable = os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)
    problem = None if is_writable else f"{nearest} is no folder that can be written to, so nothing new is cached"
    sizes = [entry.nbytes for entry in store.entries()]
    return CacheState(str(cache_folder()), len(sizes), sum(sizes), store.limit, problem)


def _self_test() -> SelfTest:
    """A process of its own can crash or hang, and a home of its own has no cached code to skip the compiler with."""
    start, steps = time.monotonic(), b""
    try:
        with tempfile.TemporaryDirectory(prefix="tilewright-doctor-") as folder:
            done = subprocess.run(
                children.command("tilewright.tools.doctor.self_test", folder),
                env=children.environment(TILEWRIGHT_HOME=folder),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=SELF_TEST_SECONDS,
            )
        if done.returncode == 0:
            return SelfTest(passed=True, seconds=time.monotonic() - start)
        steps, problem = done.stdout, _cause(done)
    except subprocess.TimeoutExpired as error:
        steps, problem = error.stdout or b"", f"it did not finish in {SELF_TEST_SECONDS} s"
    except OSError as error:
        problem = str(error)
    *_, step = "start", *steps.decode(errors="replace").split()
    return SelfTest(False, time.monotonic() - start, step, problem)


def _cause(done: subprocess.CompletedProcess[bytes]) -> str:
    if done.returncode < 0:
        return f"the process was killed: {signal.strsignal(-done.returncode)}"
    printed = done.stderr.decode(errors="replace").strip()
    return printed.splitlines()[-1] if "Traceback" in printed else printed or f"exit status {done.returncode}"
