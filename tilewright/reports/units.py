"""Times, rates and counts as people read them."""

_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns"))


def duration(seconds: float | None) -> str:
    """A time to three significant digits, such as `1.25 ms`."""
    if seconds is None:
        return "-"
    rounded = float(f"{seconds:.3g}")
    scale, unit = next((pair for pair in _UNITS if rounded >= pair[0]), _UNITS[-1])
    return f"{rounded / scale:g} {unit}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds >= 1e-3 else 4}f} ms"


def rate(gflops: float | None) -> str:
    return "-" if gflops is None else f"{gflops:.1f}" if 1 <= gflops < 1e6 else f"{gflops:.2g}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def energy(joules: float) -> str:
    return duration(joules).removesuffix("s") + "J"
