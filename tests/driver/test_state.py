"""State that stays inside a model, against the same PyTorch module or ONNX graph run step by step."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from tests.driver.test_dynamic_shapes import assert_close, floats, onnx_model, reference, saved
from tilewright.runtime.model import first_program
from tilewright.runtime.vm.frames import Frame

DECODER = onnx_model(
    """
    decoder (float[b, 2, n, 8] x, int64[1] pick, float[b, 2, past, 8] past_k, float[b, 2, past, 8] past_v)
        => (float[b, 2, all, 8] present_k, float[b, 2, n, 1] y, float[b, 2, all, 8] present_v) {
        v = Relu(x)
        present_k = Concat<axis = 2>(past_k, x)
        present_v = Concat<axis = -2>(past_v, v)
        keys = Transpose<perm = [0, 1, 3, 2]>(present_k)
        scores = MatMul(x, keys)
        shares = Softmax(scores)
        mixed = MatMul(shares, present_v)
        y = Gather<axis = 3>(mixed, pick)
    }"""
)
PAIRS = {"past_*": "present_*"}
PICK = np.array([3])


def addresses(model):
    executable, frame = model._state._home
    return [frame.registers[slot.block.address] for slot in executable._slots.all]


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], strict=True)


@pytest.fixture(scope="module")
def bounded():
    return tw.compile(DECODER, state=PAIRS, dims={"past": (0, 20)})


def decode(model, lengths, batch):
    past = dict.fromkeys(["past_k", "past_v"], floats(batch, 2, 0, 8))
    for length in lengths:
        feeds = {"x": floats(batch, 2, length, 8), "pick": PICK}
        past["past_k"], y, past["past_v"] = reference(DECODER, feeds | past)
        assert_close(model.run(feeds), [y])
        assert_same(model.state, past)
        yield


def test_a_concatenated_cache_grows_where_it_lies(bounded, tmp_path):
    model = saved(bounded, tmp_path)
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["x", "pick", "y"]
    for batch in (2, 1):
        assert len({tuple(addresses(model)) for _ in decode(model, [5, 1, 1, 9, 1, 3], batch)}) == 1
        model.reset()


def test_a_cache_without_a_range_moves_only_when_it_has_doubled():
    model = tw.compile(DECODER, state=PAIRS, dims={"b": 1, "n": 1}, opt_level=0)
    places = [addresses(model)[0] for _ in decode(model, [1] * 100, 1)]
    assert 0 < np.count_nonzero(np.diff(places)) <= 6


@pytest.mark.parametrize(
    ("x", "pick", "message"),
    [
        (floats(1, 2, 3, 8), 3, "'past_k' is full: .* dimension past, which holds 20, but n is 3 and past is 18"),
        (floats(2, 2, 1, 8), 3, "the dimension b is 2 in input 'x', but 1 in 'past_k'"),
        (floats(1, 2, 1, 8), 8, "index 8 is out of range for axis 3 of size 8"),
    ],
)
def test_a_call_that_fails_leaves_a_growing_cache_as_it_was(bounded, x, pick, message):
    bounded.reset()
    steps = decode(bounded, [18, 2], 1)
    next(steps)
    before = bounded.state
    with pytest.raises(tw.TilewrightError, match=message):
        bounded(x, np.array([pick]))
    assert_same(bounded.state, before)
    next(steps)


def test_a_growing_cache_is_cleared_in_place_unless_the_call_fails():
    source = onnx_model(
        """m (float[2, 1] x, bool[2, 1] keep, int64[1] pick, float[2, past] old) => (float[2, 1] y, float[2, all] new) {
            zero = Constant<value = float {0}>()
            both = Concat<axis = 1>(old, x)
            new = Where(keep, both, zero)
            y = Gather<axis = 1>(new, pick)
        }"""
    )
    model, x = tw.compile(source, state={"old": "new"}), np.float32([[1], [2]])
    assert first_program(model).state[0].in_place
    model(x, np.bool_([[1], [1]]), np.array([0]))
    with pytest.raises(tw.ExecutionError):
        model(x, np.bool_([[0], [0]]), np.array([2]))
    assert model(x + 2, np.bool_([[1], [0]]), np.array([0])).tolist() == [[1], [0]]
    assert model.state["old"].tolist() == [[1, 3], [0, 0]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_goes_on_by_itself(bounded, duplicate):
    bounded.reset()
    steps = decode(bounded, [3, 1], 1)
    next(steps)
    twin = duplicate(bounded)
    assert_same(twin.state, before := bounded.state)
    twin(x := -floats(1, 2, 2, 8), PICK)
    assert_same(bounded.state, before)
    next(steps)
    np.testing.assert_array_equal(twin.state["past_k"], np.concatenate([before["past_k"], x], 2))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"past": "present_k"}, "no input 'past' to keep as state; the model takes 'x', 'pick'"),
        ({"past_*": "next_*"}, "no output 'next_k' for the state 'past_k'"),
        ({"past_*": "present_k"}, "'present_k' is paired twice"),
        ({"pick": "y"}, r"the state pick: int64\[1\] cannot take its next value"),
        (["past_k"], "state maps inputs to outputs"),
    ],
)
def test_bad_pairs_are_refused(state, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile(DECODER, state=state)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80,emulate=true"])
def test_any_other_state_is_replaced(target):
    source = onnx_model(
        "m (float[?, 3] x, float[?, 3] h) => (float[?, 3] y, float[?, 3] g) { g = Add(h, x) y = Neg(h) }"
    )
    shapes = {} if target == "cpu" else {"h": (2, 3)}
    model, x = tw.compile(source, target, state={"h": "g"}, shapes=shapes), floats(2, 3)
    assert_close([model(x) for _ in range(3)], [0 * x, -x, -2 * x])
    model.reset()
    assert not model(x).any()


class Attending(nn.Module):
    """Four heads share two caches of 24 positions. Subclasses differ in how they write and read those."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 64)
        self.register_buffer("keys", torch.zeros(1, 2, 24, 8))
        self.register_buffer("values", torch.ones(1, 2, 24, 8))
        self.register_buffer("filled", torch.tensor(0))

    def forward(self, x, pick):
        n = x.shape[0]
        q, k, v = self.project(x).view(1, n, 8, 8).transpose(1, 2).split([4, 2, 2], 1)
        y = self.attend(q, k, v, self.filled + torch.arange(n))
        self.filled += n
        return y[..., pick]


class Masked(Attending):
    def attend(self, q, k, v, places):
        self.keys.index_copy_(2, places, k)
        self.values[:, :, places] = v
        mask = torch.arange(24) <= places[:, None]
        return nn.functional.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)


class SpelledOut(Attending):
    def attend(self, q, k, v, places):
        for cache, new in ((self.keys, k), (self.values, v)):
            cache.scatter_(2, places.view(1, 1, -1, 1).expand(new.shape), new)
        keys, values = (cache.repeat_interleave(2, 1) for cache in (self.keys, self.values))
        scores = (q @ keys.mT / 3).masked_fill(torch.arange(24) > places[:, None], torch.finfo().min)
        return scores.softmax(-1) @ values


class Capped(Attending):
    """The cache is scaled, the scores are capped, and there are two masks."""

    def attend(self, q, k, v, places):
        self.keys[:, :, places], self.values[:, :, places] = k, v
        keys, values = ((cache * 0.5).repeat_interleave(2, 1) for cache in (self.keys, self.values))
        distance = places[:, None] - torch.arange(24)
        scores = torch.tanh(q @ keys.mT / 5) * 5 + torch.where(distance < 0, -1e9, 0)
        return scores.masked_fill(distance > 6, -torch.inf).softmax(-1) @ values


class Sliced(Attending):
    def attend(self, q, k, v, places):
        start = self.filled.item()
        end = start + q.shape[2]
        torch._check(start >= 0)
        torch._check(end <= 24)
        self.keys[:, :, start:end] = k
        self.values[:, :, start:end] = v
        keys, values = (cache[:, :, :end].repeat_interleave(2, 1) for cache in (self.keys, self.values))
        return (q @ keys.mT).softmax(-1) @ values


@pytest.mark.parametrize("kind", [Masked, SpelledOut, Capped, Sliced])
@torch.no_grad()
def test_a_buffer_is_updated_in_place_and_read_as_far_as_it_is_filled(kind, tmp_path):
    torch.manual_seed(0)
    module, pick = kind(), torch.tensor([3])
    shapes = ({0: torch.export.Dim("n", max=20)}, None)
    program = torch.export.export(copy.deepcopy(module), (torch.zeros(3, 8), pick), dynamic_shapes=shapes)
    model, start = saved(tw.compile(program), tmp_path), copy.deepcopy(module)
    assert sorted(slot.in_place for slot in first_program(model).state) == [False, True, True]

    def step(module, length):
        x = torch.randn(length, 8)
        assert_close([model(x, pick).numpy()], [module(x, pick).numpy()])

    step(module, 5)
    # Only attention that never reads the unfilled part is blind to this.
    for array in model._state.values():
        if array.ndim:
            array[..., 22:, :] = np.nan
    for length in (1, 1, 14):
        step(module, length)
    before = model.state
    with pytest.raises(tw.InputError, match=r"is full.*dimension 2 holds 24|filled.* is at most 24"):
        model(torch.randn(4, 8), pick)
    with pytest.raises(tw.ExecutionError, match="out of range"):
        model(torch.randn(1, 8), torch.tensor([8]))
    assert_same(model.state, before)
    step(module, 3)
    assert_close([model.state[name] for name in ("keys", "values")], [module.keys.numpy(), module.values.numpy()])
    model.reset()
    step(start, 2)


@torch.no_grad()
def test_an_interrupted_call_changes_nothing(monkeypatch):
    inputs = torch.ones(3, 8), torch.tensor([3])
    model, run = tw.compile(Masked(), example_inputs=inputs), Frame.run
    before = model.state

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        run(*arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(Frame, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model(*inputs)
    assert_same(model.state, before)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.arange(12.0).view(4, 3))
        self.register_buffer("viewed", torch.ones(2, 3))
        self.plain = torch.zeros(3)

    def forward(self, x, at):
        old, view = self.rows.clone(), self.viewed[0]
        self.rows.index_put_((at,), x, accumulate=True)
        self.viewed.mul_(2)
        self.plain += x[0]
        return old + self.rows + view + self.plain


@torch.no_grad()
def test_old_values_views_and_unregistered_tensors_behave_as_in_pytorch():
    module, x, at = Remembering(), torch.randn(2, 3), torch.tensor([1, 1])
    model = tw.compile(copy.deepcopy(module), example_inputs=(x, at))
    for _ in range(3):
        assert_close([model(x, at).numpy()], [module(x, at).numpy()])
