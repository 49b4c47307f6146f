"""Opening a checkpoint, or a folder of compiled parts."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from tilewright.dtypes import HALVES
from tilewright.errors import FileError, OptionError, UnsupportedError
from tilewright.frontends.pytorch.exporting import torch_failures
from tilewright.integrations.pretrained.network import with_compiled_forward
from tilewright.integrations.pretrained.parts import INDEX, Parts


def open_network(name: str, model_class: Any, options: Mapping[str, Any], others: Mapping[str, Any]) -> Any:
    if name.startswith((".", "/")) and not Path(name).is_dir():  # No name on the hub starts so.
        raise FileError(f"there is no folder {name}")
    others = dict(others)
    is_for_gpu = str(others.get("device_map")) in ("cuda", "cuda:0", "0") and others.pop("device_map") is not None
    given = others.pop("dtype", others.pop("torch_dtype", None))
    dtype = str("float32" if given in (None, "auto") else given).removeprefix("torch.")
    if dtype != "float32" and not (dtype in HALVES and (is_for_gpu or str(options.get("target")).startswith("cuda"))):
        raise OptionError(
            f"a model is computed in float32, or for a GPU in {' or '.join(HALVES)}, not {given}; "
            "see the options target, weights and precision"
        )
    network = _open(name, model_class, options, others, getattr(torch, dtype))
    return network.cuda() if is_for_gpu else network


def _open(name: str, model_class: Any, options: Mapping[str, Any], others: Mapping[str, Any], dtype: Any) -> Any:
    is_compiled = Path(name, INDEX).is_file()
    with torch_failures(f"transformers cannot load {name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **others)
        model_class = model_class or _class_of(config)
        if not is_compiled:
            network = model_class.from_pretrained(name, dtype=dtype, trust_remote_code=False, **others)
            return with_compiled_forward(network.eval(), Parts(options))
        with torch.device("meta"):  # The weights are in the compiled files.
            network = _class_of(config)(config).eval().to(config.dtype or dtype)
        if network.can_generate():
            network.generation_config = transformers.GenerationConfig.from_pretrained(name)
    if options.keys() - {"threads"}:
        raise OptionError(f"{name} is compiled already, so of the options only threads applies")
    try:
        return with_compiled_forward(network, Parts.load(Path(name), options.get("threads")))
    except (OSError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise FileError(f"{Path(name, INDEX)} cannot be read, or is damaged: {error}") from None


def _class_of(config: Any) -> Any:
    [name, *_] = config.architectures or ["AutoModel"]
    if not hasattr(transformers, name):
        raise UnsupportedError(f"transformers has no {name}, and code that comes with a model is never run")
    return getattr(transformers, name)
