"""`tw.from_pretrained`: a model of `transformers` whose `forward` runs compiled code. All else is the original's."""

from __future__ import annotations

import inspect
import os
from typing import Any

import tilewright
from tilewright.errors import OptionError
from tilewright.extras import require_extra

# Of `compile`. The others describe a source's inputs, which here are the model's own business.
_OPTIONS = ("target", "weights", "precision", "threads", "opt_level", "log", "require_tuned", "schedules", "plugins")


def from_pretrained(name_or_folder: str | os.PathLike[str], model_class: Any = None, **options: Any) -> Any:
    """A model on the Hugging Face hub or in a folder, or one that its `save_pretrained` has written.

    `model_class`, such as `AutoModel`, replaces the class that the checkpoint names. `options` are those of `compile`,
    and any others, such as `revision`, go to `transformers`. No code from the model's folder is run.
    """
    require_extra("transformers", "tw.from_pretrained takes a model of transformers")
    from tilewright.integrations.pretrained.loading import open_network

    ours = {name: options.pop(name) for name in (*_OPTIONS, "check_weights") if name in options}
    if unfit := sorted(options.keys() & {*inspect.signature(tilewright.compile).parameters, "trust_remote_code"}):
        raise OptionError(
            f"from_pretrained takes no {unfit[0]}; of the options of compile it takes {', '.join(_OPTIONS)}"
        )
    return open_network(os.fspath(name_or_folder), model_class, ours, options)
