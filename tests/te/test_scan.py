"""`te.scan`, against loops in NumPy."""

import pytest

import tilewright as tw
from tests.kernels import assert_equal, run, whole_numbers
from tilewright import te

EMULATOR = "cuda:sm_80,emulate=true"


def running_sum(steps, lanes):
    X, state = (te.placeholder((steps, lanes), name=name) for name in ("X", "state"))
    first = te.compute((1, lanes), lambda _, i: X[0, i], name="first")
    update = te.compute((steps, lanes), lambda t, i: state[t - 1, i] + X[t, i], name="update")
    return X, update, te.scan(first, update, state, inputs=[X], name="sums")


def test_the_update_is_scheduled_as_in_tvm():
    X, update, sums = running_sum(9, 37)
    s = tw.create_schedule(sums.op)
    outer, inner = s[update].split(update.op.axis[1], 8)
    s[update].parallel(outer), s[update].vectorize(inner)
    x = whole_numbers(9, 37)
    assert_equal(run({X: x}, [sums], s)[0], x.cumsum(0))


def test_tiles_of_lanes_go_through_time_in_parallel():
    X, _, sums = running_sum(9, 37)
    s = tw.create_schedule(sums.op)
    time, lane = sums.op.axis
    tiles, lanes = s[sums].split(lane, 16)
    s[sums].reorder(tiles, time, lanes)
    s[sums].parallel(tiles), s[sums].vectorize(lanes)
    x = whole_numbers(9, 37)
    assert_equal(run({X: x}, [sums], s)[0], x.cumsum(0))


@pytest.mark.parametrize("target", ["cpu", EMULATOR])
def test_states_of_different_shapes_and_a_look_back_of_two(target):
    X, wide, narrow = te.placeholder((12, 5), "int32"), te.placeholder((12, 5), "int32"), te.placeholder((12,), "int32")
    k = te.reduce_axis((0, 5))
    inits = [te.compute((2, 5), lambda t, i: X[t, i]), te.compute((2,), lambda t: X[t, 0])]
    updates = [
        te.compute((12, 5), lambda t, i: (wide[t - 2, 4 - i] + narrow[t - 1] + X[t, i]) % 11),
        te.compute((12,), lambda t: te.sum(wide[t - 1, k], axis=k)),
    ]
    x = whole_numbers(12, 5, dtype="int32")
    a, b = x.copy(), x[:, 0].copy()
    for t in range(2, 12):
        a[t], b[t] = (a[t - 2, ::-1] + b[t - 1] + x[t]) % 11, a[t - 1].sum()
    found = tw.compile([X, *te.scan(inits, updates, [wide, narrow])], target, log=False)(x)
    assert_equal(found[0], a), assert_equal(found[1], b)


def test_a_state_that_is_no_output_takes_the_memory_of_a_step():
    X, _, sums = running_sum(4096, 256)
    last = te.compute((256,), lambda i: sums[4095, i])
    model, x = tw.compile([X, last], log=False, threads=2), whole_numbers(4096, 256)
    assert_equal(model(x), x.sum(0))
    assert model.report.arena_bytes <= 8 * 256 * 4


def test_one_saved_build_serves_every_number_of_steps(tmp_path):
    X, _, sums = running_sum(te.var("steps"), te.var("lanes"))
    tw.compile([X, sums], log=False).save(tmp_path / "m.twm")
    model = tw.load(tmp_path / "m.twm")
    for shape in (1, 1), (2, 70), (33, 17), (0, 4), (5, 0):
        x = whole_numbers(*shape)
        assert_equal(model(x), x.cumsum(0))


def test_a_hand_schedule_of_a_scan_becomes_a_model():
    X, update, sums = running_sum(te.var("steps"), 24)
    s = tw.create_schedule(sums.op)
    s[update].vectorize(update.op.axis[1])
    x = whole_numbers(7, 24)
    assert_equal(tw.compile([X, sums], schedule=s, log=False)(x), x.cumsum(0))


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (lambda state, t, i: state[t, i], "of a state only the step t - 1 exists"),
        (lambda state, t, i: state[t - 2, i], "of a state only the step t - 1 exists"),
        (lambda state, t, i: state[0, i], "of a state only the step t - 1 exists"),
        (lambda state, t, i: state[t - 1, i + 1], "out of bounds"),
    ],
)
def test_an_update_reads_only_steps_that_exist(element, message):
    state, first = te.placeholder((6, 4), name="state"), te.compute((1, 4), lambda *_: te.const(0, "float32"))
    with pytest.raises(tw.ExpressionError, match=message):
        te.scan(first, te.compute((6, 4), lambda t, i: element(state, t, i)), state)


def test_an_update_is_out_of_bounds_without_its_scan():
    X, update, _ = running_sum(6, 4)
    with pytest.raises(tw.ExpressionError, match="out of bounds"):
        tw.compile([X, *(x for x in update.op.inputs if x is not X), update], log=False)


@pytest.mark.parametrize("tag", ["blockIdx.x", "threadIdx.x"])
@pytest.mark.parametrize("of_scan", [False, True])
def test_a_gpu_does_not_share_one_step(tag, of_scan):
    X, update, sums = running_sum(8, 4)
    s, tensor = tw.create_schedule(sums.op), sums if of_scan else update
    s[tensor].bind(tensor.op.axis[1], te.thread_axis(tag))
    with pytest.raises(tw.ScheduleError, match="inside a step of sums"):
        tw.build(s, [X, sums], EMULATOR)


@pytest.mark.parametrize("primitive", ["parallel", "vectorize"])
def test_time_is_not_shared(primitive):
    _, _, sums = running_sum(8, 4)
    with pytest.raises(tw.ScheduleError, match="step"):
        getattr(tw.create_schedule(sums.op)[sums], primitive)(sums.op.scan_axis)
