"""`tilewright export`: a `.twm` file as a library for C and C++."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilewright.errors import FileError, OptionError, UnsupportedError
from tilewright.export.interface import OLDEST_CPUS, object_file
from tilewright.export.shared import link_shared
from tilewright.export.sources import source_files
from tilewright.files import job, seals, write_together
from tilewright.files.destinations import check_destination
from tilewright.runtime import abi
from tilewright.runtime.format import twm
from tilewright.runtime.program import Program

FORMATS = ("c", "shared")
MAX_NAME = 100
_TAKEN = ("port", "status", "dimension")  # The header's own types.
_NOT_IN_C = r"[\x00\ud800-\udfff]"  # A NUL would end a string, and UTF-8 has no surrogates.
_Parts = Sequence[bytes | memoryview]


@job()
def export(
    model: Path, folder: Path, form: str = "c", name: str | None = None, architecture: str | None = None
) -> list[Path]:
    """Returns the files that it wrote. Their names and their functions' start with `tw_` and then `name`."""
    if form not in FORMATS:
        raise OptionError(f"the format is one of {', '.join(FORMATS)}, not {form!r}")
    prefix = "tw_" + _identifier(name, model)
    program, library = twm.read(model), f"lib{prefix}.so"
    variants = _exportable(program.variants, architecture)
    with twm.intact_weights(program):
        weights = twm.lay_out_weights(variants)
        code = object_file(prefix, variants, weights.starts, weights.nbytes + abi.ALIGNMENT)
        # The zeros let every variant map whole words.
        contents: dict[str, _Parts] = {f"{prefix}.weights": [*weights.parts, bytes(abi.ALIGNMENT)]}
        contents[f"{prefix}.o"] = [code]
        if form == "shared":
            contents[library] = [link_shared(code, library, variants[0].machine.architecture)]
        contents |= {file: [text] for file, text in source_files(prefix, variants, contents).items()}
    paths = [folder / file for file in contents]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, parts in zip(paths, contents.values()):
            _refuse_foreign(path, parts)
        # An earlier export's library would hold the old model's code, beside the new one's header and weights.
        is_stale = library not in contents and seals.condition(folder / library) is not seals.Condition.FOREIGN
    except OSError as error:
        raise FileError(f"cannot write into {folder}: {error.strerror or error}") from None
    if is_stale:
        check_destination(folder / library)
    with write_together(paths) as files:
        with twm.intact_weights(program):
            for file, parts in zip(files, contents.values()):
                file.writelines(parts)
                file.flush()
        if is_stale:
            (folder / library).unlink(missing_ok=True)
    return paths


def _refuse_foreign(path: Path, parts: _Parts) -> None:
    """The user has named only the folder, and so has not agreed to lose a file in it."""
    is_foreign = path.exists() and seals.condition(path) is seals.Condition.FOREIGN
    if is_foreign and not (path.is_file() and seals.checksum_of_file(path) == seals.checksum(parts)):
        raise FileError(
            f"will not overwrite {path}, because nothing shows that it is as an export wrote it; "
            "move it away, or choose another folder"
        )
    check_destination(path)


def _identifier(name: str | None, model: Path) -> str:
    if name is None:
        stem = re.sub("[^A-Za-z0-9]+", "_", model.stem)[:MAX_NAME].strip("_")
        return stem if stem and stem not in _TAKEN else "model"
    if not re.fullmatch(f"[A-Za-z0-9_]{{1,{MAX_NAME}}}", name) or name in _TAKEN:
        raise OptionError(
            f"a name is up to {MAX_NAME} ASCII letters, digits and underscores, other than {', '.join(_TAKEN)}; "
            f"not {name!r}"
        )
    return name


def _exportable(variants: Sequence[Program], architecture: str | None) -> list[Program]:
    if needed := [name for program in variants for name in program.libraries]:
        raise UnsupportedError(f"the model calls {needed[0]}, and an export needs no library; compile it without libs=")
    if variants[0].device == "cuda":
        variants = [_on_host(variants[0], architecture)]
    present = sorted({program.machine.architecture for program in variants})
    if architecture not in present and (architecture or len(present) > 1):
        raise OptionError(f"the model has code for {' and '.join(present)}; choose one of those with --architecture")
    chosen = [program for program in variants if architecture in (None, program.machine.architecture)]
    if others := [program.machine.triple for program in chosen if "linux" not in program.machine.triple]:
        raise UnsupportedError(f"only code for Linux can be exported, and this is for {others[0]}")
    first = chosen[0]
    if any(_interface(program) != _interface(first) for program in chosen):
        raise UnsupportedError("the model's variants differ in their inputs, outputs or state; export one at a time")
    for name in [port.name for port in (*first.inputs, *first.outputs)] + [
        each.name for each in first.split_dimensions()[0]
    ]:
        if re.search(_NOT_IN_C, name):
            raise UnsupportedError(f"a C string in UTF-8 cannot hold the name {name!r}; rename it in the model")
    return chosen


def _on_host(program: Program, architecture: str | None) -> Program:
    """Any CPU can launch a GPU's code."""
    if not program.machine.is_gpu:
        raise UnsupportedError("the model is for the GPU emulator, which only Python runs; compile it without emulate")
    if (architecture := architecture or platform.machine()) not in OLDEST_CPUS:
        raise OptionError(f"the architecture is {' or '.join(OLDEST_CPUS)}, not {architecture!r}")
    return replace(program, machine=replace(program.machine, triple=f"{architecture}-unknown-linux-gnu"))


def _interface(program: Program) -> tuple[object, ...]:
    return program.inputs, program.outputs, len(program.state), program.sizing and program.sizing.dimensions
