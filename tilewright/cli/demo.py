"""`tilewright demo`."""

from typing import Annotated

from tilewright.cli import options
from tilewright.cli.printing import latency_change, show, show_json, tell
from tilewright.reports.units import counted


def demo(
    seconds: Annotated[float, options.seconds("How long to tune for. By default, 30.")] = 30.0,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Build a ResNet-18, tune it, check it, save it and load it again. Nothing is downloaded."""
    from tilewright.tools.doctor.demo import run_demo

    result = run_demo(seconds, threads, announce=tell)
    if as_json:
        show_json(result)
        return
    show(f"ResNet-18, batch 1, threads: {result.threads}; {counted(result.trials, 'trial')} in {result.seconds:.1f} s")
    show(f"matches NumPy: largest relative error {result.error:.1e} tuned, {result.reloaded_error:.1e} reloaded")
    show(latency_change(result.before, result.after))
