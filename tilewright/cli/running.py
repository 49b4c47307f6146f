"""`tilewright run`, and the opening of a model that may be compiled already."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tilewright as tw
from tilewright.cli import options
from tilewright.cli.compile_flags import compile_flags, given_flags
from tilewright.cli.printing import show, show_json, tell, warn_of_no_effect
from tilewright.driver.compile_options import CompileOptions
from tilewright.files import claim_output

if TYPE_CHECKING:
    from tilewright.dtypes import Array

PREVIEW_ELEMENTS = 8


@compile_flags()
def run_model(
    model: options.AnyModelFile,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None, options.output("The .npz file to write, or .npy for a single output. By default, none.")
    ] = None,
    *,
    flags: CompileOptions,
    as_json: options.Json = False,
) -> None:
    """Run a model once, and print or save its outputs."""
    from tilewright.cli.inputs import note_input_files, parse_inputs
    from tilewright.files.arrays import check_format, write_arrays
    from tilewright.runtime.model import in_numbers

    if output:
        claim_output(output)
    note_input_files(inputs or [])
    ready = open_model(model, flags)
    names = [port.name for port in ready.outputs]
    if output:
        check_format(output, len(set(names)))
    arrays = parse_inputs(inputs or [], ready.inputs)
    results = list(zip(names, in_numbers(ready).run(arrays)))
    specialised = tell_if_specialised(ready, arrays)
    if output:
        write_arrays(output, dict(results))
    if as_json:
        described = [
            {"name": name, "dtype": x.dtype.name, "shape": x.shape, "preview": x.flat[:PREVIEW_ELEMENTS].tolist()}
            for name, x in results
        ]
        show_json({"outputs": described, "output": output, "specialised": specialised})
        return
    for name, array in results:
        elements = [str(element) for element in array.flat[:PREVIEW_ELEMENTS]]
        more = ["..."] * (array.size > PREVIEW_ELEMENTS)
        show(f"{name}: {array.dtype.name}{list(array.shape)} = [{', '.join(elements + more)}]")
    if output:
        show(f"wrote {output}")


def open_model(path: Path, flags: CompileOptions) -> tw.Model:
    """Load a compiled model, or compile any other."""
    if not is_compiled(path):
        return tw.compile(path, **flags.keywords)
    model = tw.load(path, flags.threads)
    warn_of_no_effect([flag for flag in given_flags(flags) if flag != "--threads"], f"{path} is compiled already")
    return model


def is_compiled(path: Path) -> bool:
    """Where there is no content to go by the suffix counts, so that a damaged .twm file is reported as one."""
    from tilewright.runtime.format import twm

    with suppress(OSError):
        if path.is_file():
            with open(path, "rb") as file:
                if file.read(len(twm.MAGIC)) == twm.MAGIC:
                    return True
    from tilewright.frontends.formats import Format, recognize  # Running a compiled model imports no importer.

    with suppress(tw.ModelError):
        return recognize(path)[0] is Format.COMPILED
    return path.suffix.lower() == ".twm"


def tell_if_specialised(model: tw.Model, inputs: Mapping[str, Array]) -> str | None:
    """Returns the reason."""
    from tilewright.tools.profile.bench import why_specialised

    if reason := why_specialised(model, inputs):
        tell(f"note: the model was specialised to these shapes, because {reason}")
    return reason or None
