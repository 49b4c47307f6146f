"""Each refusal names the call, the reason, and what can be done. It leaves the schedule as it was."""

from types import SimpleNamespace

import pytest

import tilewright as tw
from tests.schedule.examples import matmul, outer_product_intrinsic
from tilewright import te


@pytest.fixture
def x():
    """D = relu(C) + P, where C = P @ B and P = A + 1."""
    A, B = te.placeholder((64, 64), name="A"), te.placeholder((64, 64), name="B")
    k = te.reduce_axis((0, 64), "k")
    P = te.compute((64, 64), lambda p, q: A[p, q] + 1, "P")
    C = te.compute((64, 64), lambda i, j: te.sum(P[i, k] * B[k, j], axis=k), "C")
    D = te.compute((64, 64), lambda y, z: te.max(C[y, z], 0) + P[y, z], "D")
    s = tw.create_schedule(D)
    axes = {axis.name: axis for tensor in (P, C, D) for axis in tensor.op.axis}
    return SimpleNamespace(A=A, B=B, P=P, C=C, D=D, s=s, k=k, **axes)


# Statements that set the scene, the one that is refused, and its message.
REFUSED_AT_THE_CALL = [
    ("s[C].parallel(k)", r"^C.parallel\(k\): k is a reduction axis.*Parallel axes of C: i, j.*s.rfactor\(C, k\)"),
    ("s[C].split(i, 4); s[C].unroll(i)", "i is gone.*Loops of C: i.outer, i.inner, j, k"),
    ("s[C].split(y, 4)", "y is a loop of D, not of C.*Loops of C: i, j, k"),
    ("s[C].split(matmul(2, 2, 2)[2].op.axis[0], 4)", "this i belongs to another stage or schedule"),
    ("s[C].split(0, 4)", "0 is not an axis.*Loops of C"),
    ("s[C].split(i)", "either factor= or nparts="),
    ("s[C].split(i, factor=2, nparts=2)", "either factor= or nparts="),
    ("s[C].split(i, 0)", "the factor must be between 1 and"),
    ("s[C].split(i, 2.0)", "must be a plain integer"),
    ("s[C].split(i, te.var('n'))", "must be a plain integer"),
    ("s[C].split(i, 4, tail='drop')", "one of peel, mask, pad"),
    ("s[C].split(i, size=4)", r"C.split\(i, size=4\).*unexpected keyword"),
    ("s[C].unroll(i); s[C].split(i, 2)", "i is unrolled already.*Plain loops of C: j, k"),
    ("s[C].tile(i, i, 2, 2)", "i is named twice"),
    ("s[C].tile(i, j, 2, -1)", "the factor must be between"),
    ("s[C].vectorize(j); s[C].tile(i, j, 2, 2)", "j is vectorized already"),
    ("s[C].fuse()", "name the loops to fuse"),
    ("s[C].fuse(j, k)", r"a reduction axis \(k\) can be fused only with other reduction axes"),
    ("s[C].reorder(i, k, j); s[C].fuse(i, j)", "not adjacent; reorder them first.*Loops of C: i, k, j"),
    ("s[C].reorder(i, j, i)", "i is named twice"),
    ("s[C].vectorize(i); s[C].vectorize(j)", "i is vectorized already.*fuse the two"),
    ("s[D].unroll(y); s[D].unroll(z)", "4096 copies of D, and the limit is 1024.*Split the loop"),
    ("s[A].compute_inline()", r"A is a placeholder.*s.cache_read\(A"),
    ("s[D].compute_inline()", r"D is an output.*s.cache_write\(D"),
    ("s[C].compute_inline()", "C is a reduction.*use compute_at"),
    ("s[P].compute_inline(); s[P].split(p, 2)", "P is inlined.*compute_root"),
    ("s[s.cache_read(A, 'local', [P])].compute_at(s[P], p); s[P].compute_inline()", "A.local is computed in its loops"),
    ("s[C].compute_at(s[P], p)", "P cannot hold C.*Stages that use C and have loops: D"),
    ("s[C].compute_at(D, y)", r"pass the stage s\[D\]"),
    ("s[C].compute_at(s[D], i)", "i is a loop of C, not of D.*Loops of D: y, z"),
    ("s[D].vectorize(z); s[C].compute_at(s[D], z)", "z is vectorized.*Other loops of D: y"),
    ("s[C].compute_at(s[D], z); s[D].vectorize(z)", "C is computed at z, and a vector loop cannot hold"),
    ("s[C].compute_at(s[D], z); s[D].split(z, 2)", "call compute_at after"),
    ("s[C].set_scope('warp')", "one of global, local"),
    ("s[D].set_scope('local')", "the caller owns its memory; use s.cache_write"),
    ("s[C].storage_align(k, 8, 1)", "k is not a dimension of C.*Its dimensions: i, j"),
    ("s[C].storage_align(i, 0, 1)", "the factor must be between"),
    ("s[C].prefetch(A, i, 1)", "C does not read A; it reads P, B"),
    ("s[C].prefetch(B, k, -1)", "the offset must be between 0"),
    ("s[C].prefetch(B, k, 1); s[C].split(k, 2)", "call prefetch after"),
    ("s[C].prefetch(B, k, 1); s.cache_read(B, 'local', [C])", "make the copy first"),
    ("s.cache_read(A, 'local', [C])", "C does not read A.*Stages that read A: P"),
    ("s.cache_read(A, 'local', [])", "name at least one reader"),
    ("s.cache_read(A, 'warp', [P])", "one of global, local"),
    ("s.cache_write(A, 'local')", "A is a placeholder"),
    ("s.cache_write([P, C], 'local')", "results of one te.compute"),
    ("s[C].split(k, 4); s.cache_write(C, 'local')", "call cache_write first"),
    ("s.pack(B, D)", "D does not read B.*Stages that read B: C"),
    ("s.rfactor(C, i)", "i is not a reduction axis.*Reduction loops of C: k"),
    ("s.rfactor(C, k, 3)", "between -3 and 2"),
    ("s[C].tensorize(i, 'outer')", "from te.decl_tensor_intrin"),
    ("s[C].vectorize(j); s[C].tensorize(i, outer(64, 64))", "the intrinsic does the vector work"),
    (
        "s[C].reorder(k, i, j); s[C].tensorize(i, outer(64, 64)); s[C].split(j, 2)",
        "inside the intrinsic.*outside it: k",
    ),
    ("s[C].reorder(k, i, j); s[C].tensorize(i, outer(64, 64)); s[C].tensorize(k, outer(1, 1))", "tensorized already"),
    ("s[matmul(2, 2, 2)[2]]", "C is not in this schedule.*Its stages: A, P, B, C, D"),
    ("s.sample_choice([])", "at least one option"),
    ("s.sample_choice([1, 2], default=3)", r"not among the options \[1, 2\]"),
    ("s.sample_choice([i, j])", "sample a position"),
    ("s.sample_choice([1], name='a'); s.sample_choice([1], name='a')", "two decisions are called 'a'"),
    ("s.sample_tile(i, parts=9)", "at most 5 parts"),
    ("s.sample_tile(i, default=(1, 2, 32))", "does not have 2 parts"),
    ("tw.create_schedule(A)", "takes computed tensors"),
]

REFUSED_WHEN_LOWERED = [
    ("s[P].compute_at(s[C], i)", "P is computed at i of C, but D reads it outside that loop.*Loops around both: none"),
    ("s[C].compute_at(s[D], y); s[P].compute_at(s[D], z)", "C reads it outside that loop.*Loops around both: y"),
    ("s[C].unroll(i); s[C].unroll(j)", "C: unrolling i, j makes 4096 copies"),
    ("s[C].compute_at(s[D], y); s[D].unroll(y); s[C].unroll(j)", "unrolling y, j makes 4096 copies"),
    ("s[C].compute_at(s[D], z); s[D].prefetch(C, y, 1)", "computed inside the loop"),
    ("s[C].storage_align(i, 1 << 16, 0); s[C].set_scope('local')", 'the limit is 1048576.*the scope "global"'),
    ("args.remove(B)", r"the arguments \(A, D\) lack the placeholder B"),
    ("args.remove(D)", "lack the schedule's output D"),
    ("args.append(A)", "A is listed twice"),
    ("args.append('C')", "an argument is a tensor or a te.var"),
]


def scope(x):
    return vars(x) | {"tw": tw, "te": te, "matmul": matmul, "outer": outer_product_intrinsic, "args": [x.A, x.B, x.D]}


@pytest.mark.parametrize(("statements", "message"), REFUSED_AT_THE_CALL)
def test_refused_at_the_call(x, statements, message):
    def state():
        return x.s.trace, [(stage.name, stage.op, list(stage.leaves), dict(stage.kinds)) for stage in x.s.stages]

    *preparation, refused = statements.split("; ")
    exec("; ".join(preparation), scope(x))
    before = state()
    with pytest.raises(tw.ScheduleError, match=f"(?s){message}"):
        exec(refused, scope(x))
    assert state() == before


@pytest.mark.parametrize(("statements", "message"), REFUSED_WHEN_LOWERED)
def test_refused_when_lowered(x, statements, message):
    names = scope(x)
    exec(statements, names)
    with pytest.raises(tw.ScheduleError, match=f"(?s){message}"):
        tw.lower(x.s, names["args"])


def test_a_symbolic_loop_is_not_unrolled_or_given_an_accumulator_per_lane():
    C = matmul(te.var("m"), 4, te.var("depth"))[2]
    s = tw.create_schedule(C)
    with pytest.raises(tw.ScheduleError, match="m iterations, which is no constant; split it"):
        s[C].unroll(C.op.axis[0])
    with pytest.raises(tw.ScheduleError, match="Split it by at most 256"):
        s[C].vectorize(C.op.reduce_axis[0])


def test_what_an_epilogue_reads_is_not_computed_inside_the_reduction():
    A, k = te.placeholder((8, 8), name="A"), te.reduce_axis((0, 8), "k")
    bias = te.compute((8,), lambda i: A[i, 0] * 2, "bias")
    B = te.compute((8,), lambda i: te.sum(A[i, k], k) + bias[i], "B")
    s = tw.create_schedule(B)
    s[bias].compute_at(s[B], k)
    with pytest.raises(tw.ScheduleError, match=r"after its reduction has ended.\n  Compute it at a loop outside k"):
        tw.lower(s, [A, B])


def test_a_tensor_that_is_read_at_two_places_is_not_packed():
    A = te.placeholder((9,), name="A")
    B = te.compute((8,), lambda i: A[i] + A[i + 1], "B")
    with pytest.raises(tw.ScheduleError, match=r"at 2 places, so no one order fits; use s\.cache_read"):
        tw.create_schedule(B).pack(A, B)


def test_hand_written_loops_are_left_alone(x):
    E = te.extern((1,), [x.P], lambda builder, ins, outs: None, "E")
    s = tw.create_schedule(E)
    with pytest.raises(tw.ScheduleError, match="needs all of P in memory"):
        s[x.P].compute_inline()
    with pytest.raises(tw.ScheduleError, match="a schedule leaves those as they are"):
        s.cache_read(x.P, "local", [E])
