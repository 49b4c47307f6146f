"""`tilewright doctor`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.cli import options
from tilewright.cli.printing import show, show_json, table
from tilewright.errors import ExecutionError
from tilewright.reports.units import counted

if TYPE_CHECKING:
    from tilewright.tools.doctor.findings import CacheState, Diagnosis, Hardware, LogState, TargetState


def doctor(as_json: options.Json = False) -> None:
    """Print the hardware, usable targets, extras, log and cache, and test that a model compiles and runs."""
    from tilewright.tools.doctor.findings import diagnose

    found = diagnose()
    if as_json:
        show_json(found)
    else:
        for title, lines in _sections(found).items():
            show("\n  ".join([title, *lines]))
    if not found.self_test.passed:
        raise ExecutionError(
            f"the self-test failed at the step {found.self_test.failed_step}: {found.self_test.problem}"
        )


def _sections(found: Diagnosis) -> dict[str, list[str]]:
    test = found.self_test
    passed = f"passed: compiled, ran, saved and loaded a model in {test.seconds:.1f} s"
    return {
        "versions": [", ".join(f"{name} {version or 'missing'}" for name, version in found.versions.items())],
        "hardware": _hardware(found.hardware),
        "targets": table(row for target in found.targets for row in _target(target)),
        "extras": table(
            [each.name, each.purpose, f"{each.package} {each.version}" if each.version else f"missing: {each.install}"]
            for each in found.extras
        ),
        "tuning log": [_log(found.log)],
        "code cache": _cache(found.cache),
        "self-test": [passed if test.passed else f"FAILED at the step {test.failed_step}"],
    }


def _hardware(found: Hardware) -> list[str]:
    caches = ", ".join(f"{level} {size >> 10} KiB" for level, size in found.cache_bytes.items())
    quota = "none" if found.cpu_quota is None else f"{found.cpu_quota:g}"
    return [
        f"{found.cpu} ({found.triple}), {found.vector_bits}-bit vectors, {caches}",
        f"cores: {found.cores}; in the affinity mask: {found.allowed_cores}; CPU quota: {quota}; "
        f"threads by default: {found.threads}",
    ]


def _target(found: TargetState) -> list[list[str]]:
    state = "simulated" if found.simulated else "usable" if found.usable else "not usable"
    first, *rest = found.detail.splitlines()
    return [[found.name, state, first], *(["", "", line.strip()] for line in rest)]


def _log(found: LogState) -> str:
    if found.problem:
        return f"not usable: {found.problem}"
    contents = f"{counted(found.trials, 'trial')} of {counted(found.tasks, 'task')}"
    return f"{found.path}: {contents if found.exists else 'not made yet; `tilewright tune` makes it'}"


def _cache(found: CacheState) -> list[str]:
    lines = []
    if found.limit_bytes is not None:
        limit = f"of at most {found.limit_bytes // 10**6} MB" if found.limit_bytes else "and switched off"
        lines = [f"{found.path}: {counted(found.entries, 'kernel')}, {found.bytes / 1e6:.1f} MB {limit}"]
    return lines + [f"not usable: {found.problem}"] * bool(found.problem)
