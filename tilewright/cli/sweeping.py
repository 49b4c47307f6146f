"""`tilewright sweep`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilewright.cli import options
from tilewright.cli.compile_flags import compile_flags
from tilewright.cli.printing import show, show_json, table, tell
from tilewright.cli.running import is_compiled
from tilewright.driver.compile_options import CompileOptions
from tilewright.errors import OptionError
from tilewright.files import claim_output, write_atomically

_VARY = "A field of the NPU's description, and its values. Repeatable: every combination is compiled."


@compile_flags()
def sweep_designs(
    model: Annotated[Path, Argument(metavar="MODEL", help="A quantised model.", readable=False)],
    vary: Annotated[list[str], Option(metavar="FIELD=16,32,64", help=_VARY)],
    html: options.Html = None,
    *,
    flags: CompileOptions,
    as_json: options.Json = False,
) -> None:
    """Compile a model for each of several designs of the NPU, and compare their simulated cycles and energy."""
    from tilewright.reports import sweep
    from tilewright.tools.profile.designs import designs, with_front

    fields = {name.strip(): values.split(",") for name, _, values in (each.partition("=") for each in vary)}
    if len(fields) < len(vary) or not all(x.strip() for values in fields.values() for x in values):
        raise OptionError(f"--vary takes each field once, with its values, as in array_rows=16,32; not {vary!r}")
    if is_compiled(model):
        raise OptionError(f"{model} is compiled already, for one design; give its source")
    if html:
        claim_output(html, "the page")
    keywords, found = flags.keywords, []
    for design in designs(model, keywords.pop("target", "npu"), fields, {}, keywords):
        tell(f"{design.target}: {design.error or f'{design.cycles:,} simulated cycles'}")
        found.append(design)
    found = with_front(found)
    if as_json:
        show_json({"simulated": True, "designs": found})
    else:
        rows = sweep.rows(found)
        show("\n".join([*table(rows, range(len(rows[0]) - 2)), "", sweep.NOTICE, *sweep.failures(found)]))
    if html:
        with write_atomically(html) as file:
            file.write(sweep.page(model.name, found).encode())
        tell(f"wrote {html}")
