import json

import pytest

from tilewright.reports.units import duration
from tilewright.tuning_logs.readable import ReadableTrace, printable, read_trace


def test_a_trace_reads_as_decisions_and_calls():
    steps = [
        ["decided", None, ["2.tile", [6, 16]], {}],
        ["split", 2, [{"axis": [2, 4]}, 6], {"tail": "mask"}],
        ["cache_read", None, [{"tensor": [1, 0]}, [{"stage": 2}]], {}],
        ["tensorize", 0, [{"axis": [0, 1]}, {"intrinsic": "dot4"}], {}],
    ]
    assert read_trace(json.dumps({"version": 1, "steps": steps})) == ReadableTrace(
        {"2.tile": [6, 16]},
        ["s2.split(s2.a4, 6, tail='mask')", "s.cache_read(s1.out0, [s2])", "s0.tensorize(s0.a1, dot4)"],
    )


@pytest.mark.parametrize("text", ["7", "[]", '{"version": 2, "steps": []}', '{"version": 1, "steps": [["split"]]}'])
def test_a_trace_of_another_shape_is_shown_as_it_is(text):
    assert read_trace(text) == ReadableTrace({}, [text])


def test_control_characters_become_visible():
    assert printable("é 中\x1b[2J\x9b\n\u202e") == r"é 中\x1b[2J\x9b\n\u202e"
    assert printable("start" + "-" * 100 + "finis", limit=10) == "start ... finis"


@pytest.mark.parametrize(
    ("seconds", "text"), [(None, "-"), (0, "0 ns"), (1.2345e-5, "12.3 us"), (0.0009996, "1 ms"), (1234, "1230 s")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text
