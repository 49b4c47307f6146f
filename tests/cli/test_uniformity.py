"""What holds for every command, and so must for a new one."""

import inspect
import json
import re
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import pytest
import typer.main

import tilewright as tw
from tests.integrations.test_pretrained import save_small_language_model
from tilewright.cli import app
from tilewright.driver.compile_options import CompileOptions
from tilewright.tuning_logs import TuningLog


def commands_of(group, prefix=""):
    for name, each in group.commands.items():
        yield from commands_of(each, f"{name} ") if hasattr(each, "commands") else [(prefix + name, each)]


def flags_of(command):
    return {each.opts[0]: each for each in command.params if each.param_type_name == "option"}


COMMANDS = dict(commands_of(typer.main.get_command(app)))
COMPILING = set(flags_of(COMMANDS["compile"])) - {"--output", "--json"}
QUICK = "--runs 1 --seconds 0"
# For each command, arguments that work, and the same with a file that is not there.
LINES = {
    "compile": "{m}.onnx",
    "run": "{m}.twm -i x.npy",
    "generate": "./{m} a --tokens 2",
    "bench": f"{{m}}.twm {QUICK}",
    "profile": f"{{m}}.twm {QUICK} --trace t.json",
    "sweep": "{m}_q.onnx --vary cores=1",
    "kernel": "{m}.onnx matmul_relu_2x4",
    "verify": "{m}.onnx",
    "export": "{m}.twm -o library",
    "import": "{m}.onnx",
    "opt": "{m}.onnx -o out.twir",
    "logs list": "{m}.db",
    "logs show": "{m}.db",
    "logs merge": "{m}.db -o out.db",
    "logs export": "{m}.db",
    "logs import": "{m}.jsonl -o out.db",
    "logs prune": "{m}.db --keep 1",
    "logs report": "{m}.db",
    "quantize": "{m}.onnx --calibration x.npy",
    "tune": "{m}.onnx --trials 1 --log out.db",
    "demo": "--seconds 1",
    "doctor": "",
}
SLOW = ("generate", "sweep", "quantize", "tune", "demo", "doctor")
MEANINGS = {
    "output": str | None,
    "log": str | dict | None,
    "seconds": float,
    "latency": float,
    "threads": int,
    "runs": int,
    "trials": int,
    "simulated": bool,
    "specialised": str | None,
    "device": str | None,
    "text": str | None,
}


def test_a_flag_is_the_same_wherever_it_is():
    forms = defaultdict(set)
    for name, command in COMMANDS.items():
        assert command.help and "--json" in flags_of(command), name
        for flag, each in flags_of(command).items():
            assert each.help and each.help.endswith("."), (name, flag)
            # What is written, and for how long by default, is each command's own.
            if flag in ("--output", "--seconds"):
                assert each.required or "By default" in each.help, (name, flag)
                forms[flag].add((each.is_flag, tuple(each.opts[:2])))
            elif (name, flag) == ("compile", "--target"):
                assert each.help.startswith(flags_of(COMMANDS["run"])[flag].help)
            else:
                forms[flag].add((each.is_flag, tuple(each.opts), each.multiple, each.default, each.metavar, each.help))
    assert {flag: found for flag, found in forms.items() if len(found) > 1} == {}


def test_every_option_of_compile_is_a_flag_of_every_command_that_compiles():
    taken = {name: each.default for name, each in inspect.signature(tw.compile).parameters.items()}
    for name in ("source", "example_inputs", "example_kwargs", "schedule"):
        del taken[name]
    assert {each.name: each.default for each in fields(CompileOptions)} == taken
    lacking = {
        name: COMPILING - set(flags_of(COMMANDS[name]))
        for name in ("tune", "run", "bench", "profile", "sweep", "kernel", "verify")
    }
    assert {name: flags for name, flags in lacking.items() if flags} == {"tune": {"--require-tuned"}}


@pytest.fixture
def files(command):
    command("compile m.onnx")
    TuningLog.open("m.db", write=True).close()
    Path("m.jsonl").touch()


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.full] * (x in SLOW)) for x in COMMANDS])
def test_json_is_one_object_whose_keys_mean_the_same(command, files, name):
    if name == "generate":
        save_small_language_model("m")
    if name == "sweep":
        command("quantize m.onnx --calibration x.npy -o m_q.onnx")
    result = json.loads(command(f"{name} {LINES[name].format(m='m')} --json").out, parse_constant=pytest.fail)
    assert ("output" in result) == ("--output" in flags_of(COMMANDS[name]))
    assert all(isinstance(result[key], kind) for key, kind in MEANINGS.items() if key in result)
    assert all(
        each.keys() >= {"name", "dtype", "shape"} for key in ("inputs", "outputs") for each in result.get(key, ())
    )


@pytest.mark.parametrize("name", [name for name in COMMANDS if "{m}" in LINES[name]])
def test_a_missing_file_is_one_message(command, name):
    done = command(f"{name} {LINES[name].format(m='absent')} --json", 1)
    assert not done.out and done.err.startswith("error: ") and done.err.count("\n") == 1 and "absent" in done.err


@pytest.mark.parametrize("name", ["run", "bench", "profile"])
def test_flags_without_effect_are_named(command, files, name):
    flags = "--target npu --state a=b --weights int8 --signature s --entry e -O1 --no-log --require-tuned --dump-ir d"
    flags += " --schedules k.py --plugin p.py --precision int16 --error-budget 0.1 --random-seed 1"
    flags += " --shape x=2x3 --dim n=1" * (name == "run")
    warning = command(f"{name} {LINES[name].format(m='m')} {flags} --threads 1").err.splitlines()[0]
    assert warning.startswith("warning: m.twm is compiled already") and warning.endswith("have no effect")
    idle = COMPILING - {"--threads", "--log"} - (set() if name == "run" else {"--shape", "--dim"})
    assert set(re.findall(r"--[\w-]+", warning)) == idle


@pytest.mark.parametrize("line", ["import m.onnx", "opt m.onnx", "logs export m.db"])
def test_a_dash_is_stdout(command, files, line):
    assert command(f"{line} -o -").out == command(line).out == json.loads(command(f"{line} --json").out)["text"]
    assert not Path("-").exists()
