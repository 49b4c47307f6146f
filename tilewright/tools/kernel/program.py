"""`tilewright kernel`: a kernel's expression, its present schedule, and a `__main__` that checks and times that."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Mapping
from typing import Any

from tilewright.driver.compile_options import CompileOptions
from tilewright.errors import ExpressionError
from tilewright.files import PathLike
from tilewright.relay_like.planning.kernels import Task
from tilewright.targets.lowered import Lowered
from tilewright.te.tensor import Tensor, operations
from tilewright.tools.kernel.expression_text import WIDTH, ExpressionText, Unspellable
from tilewright.tools.kernel.identifiers import Identifiers
from tilewright.tools.kernel.schedule_text import ScheduleText

_SHAPING_OPTIONS = (
    "shapes",
    "dims",
    "state",
    "weights",
    "precision",
    "error_budget",
    "signature",
    "entry",
    "opt_level",
)
_PROGRAM = '''\
"""One kernel of a model. Edit `schedule`, run this file to check and time it, and compile with --schedules."""

import tilewright as tw
{expression}


def schedule(s):
    """Where a number is worth tuning, take it from `s.sample_choice([...])`."""
{schedule}


SCHEDULES = {{{name}: schedule}}

if __name__ == "__main__":
    trial = tw.try_schedule({arguments})
    print(trial.loops)
    print(trial)
'''


def kernel_program(kernel: Lowered, model: PathLike, options: CompileOptions) -> str:
    """`options` are those with which the kernel came from the model."""
    task, identifiers = kernel.task, Identifiers()
    tensors = {x: identifiers.new(x.name) for op in operations(x.op for x in task.outputs) for x in op.outputs}
    keywords: dict[str, Any] = {
        "threads": kernel.target.threads,
        "plugins": [os.path.abspath(x) for x in options.plugins or ()],
    }
    try:
        expression, sizes = _expression(task, tensors)
        source = f"[{', '.join(tensors[x] for x in (*task.inputs, *task.outputs))}]"
        keywords |= {"sizes": sizes, "any_algorithm": not task.direct, "notes": dict(task.notes)}
    except (Unspellable, ExpressionError) as reason:
        head = f"The kernel is taken from the model, because {str(reason).splitlines()[0]}. It computes:"
        lines = [part for line in [head, *task.text.splitlines()] for part in textwrap.wrap(ascii(line)[1:-1], WIDTH)]
        expression, source = "\n" + "\n".join(f"# {line}" for line in lines), ascii(os.path.abspath(model))
        keywords |= {"kernel": task.name, **{k: x for k, x in options.keywords.items() if k in _SHAPING_OPTIONS}}
    given = [f"{key}={value!a}" for key, value in keywords.items() if value or key == "opt_level"]
    return _PROGRAM.format(
        expression=expression,
        schedule=textwrap.indent("\n".join(ScheduleText(task, kernel.schedule.trace, tensors).lines()), " " * 4),
        name=ascii(task.name),
        arguments=", ".join([source, "schedule", ascii(options.target), *given]),
    )


def _expression(task: Task, tensors: Mapping[Tensor, str]) -> tuple[str, dict[str, int]]:
    """The code, and the sizes that its symbols are scheduled for."""
    printer = ExpressionText(task, tensors)
    head = "from tilewright import te\n\n# Tensors are as they lie in memory. Editing them does not change the model."
    code = "\n".join([head, *printer.lines()])
    # What the compiler has derived can be more than `te.compute` accepts, such as a read that only it knows to be safe.
    exec(code, {})
    return code, {printer.name(symbol): symbol.typical for symbol in task.symbols}
