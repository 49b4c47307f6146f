"""Traces are data from outside: a damaged one is refused, and never does anything but call primitives."""

import json
import random

import pytest

import tilewright as tw
from tests.schedule.examples import matmul, outer_product_intrinsic
from tilewright.schedule import trace
from tilewright.schedule.sampling import following
from tilewright.te.intrinsic import INTRINSICS


def template(s, A, B, C):
    (i, j), [k] = C.op.axis, C.op.reduce_axis
    _, columns = s.sample_tile(j, name="columns")
    _, outer, _, _ = s[C].tile(i, j, s.sample_choice([2, 4], default=4, name="rows"), columns)
    copy = s.cache_read(B, "local", [C])
    partial = s.rfactor(C, s[C].split(k, nparts=2, tail="mask")[0], factor_axis=0)
    s[partial].compute_at(s[C], outer)
    s[partial].prefetch(A, partial.op.axis[0], 1)
    s[copy].storage_align(copy.op.axis[0], 8, 1)
    s[copy].vectorize(s[copy].fuse(*copy.op.axis))
    return s


def recorded():
    A, B, C = matmul(12, 32, 7)
    return template(tw.create_schedule(C), A, B, C)


def replayed(text):
    A, B, C = matmul(12, 32, 7)
    return tw.lower(tw.create_schedule(C).replay(text), [A, B, C])


def steps(*items):
    return json.dumps({"version": 1, "steps": items})


def test_a_replayed_schedule_has_the_same_trace_and_decisions():
    text = recorded().trace
    assert tw.create_schedule(matmul(12, 32, 7)[2]).replay(text).trace == text
    assert trace.decisions(text) == {"columns": (2, 16), "rows": 4}


def test_a_sampler_follows_wishes_as_far_as_the_options_allow():
    A, B, C = matmul(12, 32, 7)
    s = template(tw.Schedule([C.op], following({"columns": (4, 8), "rows": 1})), A, B, C)
    assert trace.decisions(s.trace) == {"columns": (4, 8), "rows": 2}


def test_an_intrinsic_is_found_by_name():
    A, B, C = matmul(12, 32, 7)
    s = tw.create_schedule(C)
    s[C].reorder(*C.op.reduce_axis, *C.op.axis)
    s[C].tensorize(C.op.axis[0], outer_product_intrinsic(12, 32, name="named in a trace"))
    assert str(replayed(s.trace)) == str(tw.lower(s, [A, B, C]))
    with pytest.raises(tw.ScheduleError, match="'unknown' has not been declared"):
        replayed(s.trace.replace("named in a trace", "unknown"))


def test_a_family_declares_an_intrinsic_when_a_trace_asks_for_it(monkeypatch):
    monkeypatch.setitem(INTRINSICS.families, "tile", lambda m, n: outer_product_intrinsic(m, n, name=f"tile/{m}/{n}"))
    assert INTRINSICS.find("tile/3/5").op.outputs[0].shape == (3, 5)
    assert [INTRINSICS.find(name) for name in ("tile", "tile/3/x", "tile/1/2/3", "other/3/5")] == [None] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        (b"{}", "JSON text"),
        ("[]", '"version": 1'),
        ('{"version": 2, "steps": []}', "from a newer release"),
        (steps(["split", 2]), r"step 1 .* not \[primitive"),
        (steps(["__init__", None, [[]], {}]), "'__init__' is not a primitive"),
        (steps(["replay", None, [""], {}]), "'replay' is not a primitive"),
        (steps(["compute_root", 3, [], {}]), "no stage number 3"),
        (steps(["compute_root", -1, [], {}]), "no stage number -1"),
        (steps(["unroll", 2, [{"axis": [2, 3]}], {}]), "no axis number 3"),
        (steps(["unroll", 2, [{"axis": 0}], {}]), "malformed"),
        (steps(["unroll", 2, [], {}]), "missing 1 required"),
        (steps(["compute_root", 2, [], {}], ["parallel", 2, [{"axis": [2, 2]}], {}]), "step 2 .* reduction axis"),
    ],
    ids=range(14),
)
def test_a_damaged_trace_is_refused(text, message):
    with pytest.raises(tw.ScheduleError, match=message):
        replayed(text)


def test_any_value_anywhere_in_a_trace_is_accepted_or_refused():
    def places(value):
        keys = range(len(value)) if isinstance(value, list) else list(value) if isinstance(value, dict) else ()
        return [place for key in keys for place in [(value, key), *places(value[key])]]

    values = [
        None,
        True,
        -1,
        0,
        1,
        3,
        2**70,
        1.5,
        float("nan"),
        "",
        "local",
        "split",
        "pack",
        "cache_write",
        [],
        [[]],
        {},
    ]
    values += [{"axis": [2, 0]}, {"axis": [2, 2]}, {"stage": 0}, {"stage": 2}, {"tensor": [2, 0]}, [{"stage": 2}]]
    text, rng, accepted = recorded().trace, random.Random(0), 0
    for _ in range(1500):
        damaged = json.loads(text)
        holder, key = rng.choice(places(damaged))
        holder[key] = rng.choice(values)
        try:
            A, B, C = matmul(12, 32, 7)
            s = tw.create_schedule(C).replay(json.dumps(damaged))
            tw.lower(s, [A, B, C])
        except tw.ScheduleError:
            continue
        accepted += 1
        assert len(trace.read_steps(s.trace)) == len(damaged["steps"])
    assert 0 < accepted < 500
