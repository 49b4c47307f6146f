"""The page of commands and flags is what the command line declares. `make docs` rewrites it."""

import inspect
from collections import defaultdict

import tilewright as tw
from tests.cli.test_uniformity import COMMANDS
from tests.docs.manual import check_current

HEAD = """\
# Commands and flags

`make docs` generates this page from the commands' own help. [The command line](command-line.md) has the details.
Every command takes `--json`, to print its result as JSON. A name in brackets is the same option in Python.
"""
FUNCTIONS = {"compile": tw.compile, "tune": tw.tune, "quantize": tw.quantize}


def in_python(flag, command):
    keywords = inspect.signature(FUNCTIONS[command]).parameters if command in FUNCTIONS else {}
    name = flag.opts[0].removeprefix("--").replace("-", "_")
    opposite = "per_channel" if name == "per_tensor" else name.removeprefix("no_")
    spellings = {opposite: f"{opposite}=False", name: f"{name}=", f"{name}s": f"{name}s="}
    return next((f" (`{spelling}`)" for keyword, spelling in spellings.items() if keyword in keywords), "")


def item(parameter, command):
    if parameter.param_type_name == "argument":
        return f"- `{parameter.metavar}`: {parameter.help}"
    spelling = ", ".join(parameter.opts) + (f" {parameter.metavar}" if parameter.metavar else "")
    default = getattr(parameter.default, "value", parameter.default)
    text = parameter.help.replace("*", r"\*") + " Required." * parameter.required
    if isinstance(default, str) and "By default" not in text:
        text += f" By default, {default}."
    return f"- `{spelling}`{in_python(parameter, command)}: {text}"


def section(name, command, described_under):
    """A flag or an argument is described under the first command that has it."""
    usage, items, inherited = ["tilewright", name], [], defaultdict(list)
    for each in command.params:
        is_argument = each.param_type_name == "argument"
        label = each.metavar if is_argument else each.opts[0]
        if is_argument:
            usage.append(label if each.required else f"[{label}]")
        if label == "--json":
            continue
        first = described_under.setdefault((label, each.help), name)
        if first == name:
            items.append(item(each, name))
        else:
            inherited[first].append(f"`{label}`")
    if inherited:
        groups = [f"{', '.join(own)} as for [{first}](#{first.replace(' ', '-')})" for first, own in inherited.items()]
        items.append(f"- {'; '.join(groups)}.")
    return "\n\n".join(filter(None, [f"## {name}", f"`{' '.join(usage)}`: {command.help}", "\n".join(items)]))


def test_the_page_of_flags_is_current():
    described_under = {}
    names = sorted(COMMANDS, key=lambda name: name in ("demo", "doctor"))
    sections = [section(name, COMMANDS[name], described_under) for name in names]
    check_current("docs/reference/flags.md", "\n\n".join([HEAD.rstrip(), *sections]) + "\n")
