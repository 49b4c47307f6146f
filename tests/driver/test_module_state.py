"""The ways in which a PyTorch module can change itself, each against the module run step by step."""

import array
import functools
import itertools
import random
import threading
from collections import deque
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from tests.driver.test_dynamic_shapes import assert_close, saved
from tilewright.runtime.model import first_program

SIDE = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}


def module_of(forward, **buffers):
    module = type("Changing", (nn.Module,), {"forward": forward})()
    for name, value in buffers.items():
        module.register_buffer(name, value)
    return module


@torch.no_grad()
def follow(module, calls, **options):
    """The module is run only once it has been compiled, so whatever that did to it would show."""
    model = tw.compile(module, example_inputs=calls[0], **options)
    for inputs in calls:
        assert_close([model(*inputs).numpy()], [module(*inputs).numpy()])
    for name, buffer in module.named_buffers():
        assert_close([model.state.get(name, buffer.numpy())], [buffer.numpy()])
    return model


def holding(forward, **attributes):
    module = module_of(forward)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def rows(count=3):
    torch.manual_seed(0)
    return [(torch.randn(3),) for _ in range(count)]


def remember(self, x):
    old, self.total = self.total, self.total + x
    return old


def test_an_assigned_buffer_is_state_and_its_old_value_stays():
    follow(module_of(remember, total=torch.ones(3)), rows())


def test_a_submodule_may_assign_to_its_buffer():
    follow(nn.Sequential(nn.Tanh(), module_of(remember, total=torch.ones(3))), rows())


def test_two_buffers_may_be_swapped():
    def forward(self, x):
        self.a, self.b = self.b + x, self.a
        return self.a * self.b

    follow(module_of(forward, a=torch.ones(3), b=torch.arange(3.0)), rows())


def test_a_buffer_with_two_names_is_one_state():
    def forward(self, x):
        self.a += x
        return self.b * 2

    shared = torch.ones(3)
    assert len(follow(module_of(forward, a=shared, b=shared), rows()).state) == 1


def test_a_write_keeps_the_dtype_of_the_buffer():
    def forward(self, x):
        self.count += (x > -9).long() * 100
        return x + self.count

    follow(module_of(forward, count=torch.zeros(3, dtype=torch.int8)), rows())


@pytest.mark.parametrize(
    ("target", "opt_level"), [("cpu", 0), ("cpu", 1), ("cpu", 2), ("cuda:sm_80,emulate=true", 2), ("npu", 2)]
)
def test_plain_tensors_start_from_what_they_held_and_stay_so(target, opt_level):
    def forward(self, x):
        y = x * self.n
        self.n.add_(1)
        self.h = self.h + x
        return y, self.h

    n, h, x = torch.zeros(1), torch.zeros(1), torch.ones(1)
    module = holding(forward, n=n, h=h)
    model = tw.compile(module, target, example_inputs=x, opt_level=opt_level)
    assert [[y.item() for y in model(x)] for _ in range(3)] == [[0, 1], [1, 2], [2, 3]]
    assert module.n is n and module.h is h and not n.any() and not h.any()


class Slotted:
    __slots__ = ("total",)


def test_tensors_are_state_wherever_they_are_held():
    outer, slotted = torch.ones(3), Slotted()
    slotted.total = torch.ones(3)

    def forward(self, x):
        with torch.no_grad():
            self.weight.mul_(2)
        outer.mul_(3)
        self.pair = self.pair[1] + x, self.pair[0] * int(self.constant)
        self.helper.counts["a"].add_(1)
        self.helper.slotted.total = self.helper.slotted.total - x
        self.window.append(x * 2)
        return sum([self.weight, outer, *self.pair, self.helper.counts["a"], self.helper.slotted.total, self.window[0]])

    zeros = torch.zeros(3)
    helper = SimpleNamespace(counts={"a": torch.tensor(5)}, slotted=slotted)
    held = {"pair": (zeros, zeros), "helper": helper, "window": deque([zeros] * 2, 2), "constant": torch.tensor(3)}
    model = follow(holding(forward, weight=nn.Parameter(torch.ones(3)), **held), rows(4))
    names = "weight outer pair.0 pair.1 helper.counts.a helper.slotted.total window.1"
    assert model.state.keys() == set(names.split())


def python_module(source):
    module = ModuleType("settings")
    exec(f"import torch\n{source}", vars(module))
    return module


def test_tensors_are_state_behind_functions_classes_and_python_modules():
    settings = python_module("a, b = torch.ones(3), torch.ones(3)\ndef step(x):\n global b\n b = b + x\n return b")
    local, bound = threading.local(), torch.ones(3)
    local.total = torch.ones(3)

    class Counter:
        total = torch.ones(3)

    def by_default(x, total=torch.ones(3)):  # noqa: B008
        return total.add_(x)

    def forward(self, x):
        settings.a, Counter.total, local.total = settings.a + x, Counter.total * x, local.total - x
        return settings.a + settings.step(x) + Counter.total + local.total + by_default(x) + self.add(x)

    module = holding(forward, add=functools.partial(lambda total, x: total.add_(x), bound))
    assert len(follow(module, rows()).state) == 6


def test_numbers_behind_functions_classes_and_python_modules_are_refused_and_undone():
    settings, counts = python_module("step = 0"), array.array("i", [0])

    def in_a_module(self, x):
        settings.step += 1
        return x * settings.step

    def in_an_array(self, x):
        counts[0] += 1
        return x * counts[0]

    def in_a_default(self, x, seen=[]):  # noqa: B006
        seen.append(1)
        return x * len(seen)

    for forward in (in_a_module, in_an_array, in_a_default):
        with pytest.raises(tw.UnsupportedError, match="which is no tensor"):
            tw.compile(module_of(forward), example_inputs=torch.ones(1))
    assert (settings.step, counts[0], in_a_default.__defaults__) == (0, 0, ([],))


def test_a_write_to_a_tensor_that_cannot_be_found_is_refused():
    with pytest.raises(tw.UnsupportedError, match="a tensor that it does not hold"):
        tw.compile(holding(lambda self, x: x * self.add(1), add=torch.zeros(1).add_), example_inputs=torch.ones(1))


def test_a_parameter_is_state_with_gradients_enabled():
    def forward(self, x):
        with torch.no_grad():
            self.weight += x
        return self.weight * 2

    module, x = holding(forward, weight=nn.Parameter(torch.ones(1))), torch.ones(1)
    model = tw.compile(module, example_inputs=x)
    assert [model(x).item() for _ in range(2)] == [4, 6] and module.weight.item() == 1


def test_an_assignment_leaves_the_other_names_of_a_tensor_alone():
    def forward(self, x):
        self.h = self.h + x
        with torch.no_grad():
            return self.total.add_(self.h - self.start) * 2

    shared, x = torch.ones(1), torch.ones(1)
    model = tw.compile(module_of(forward, h=shared, start=shared, total=torch.zeros(1)), example_inputs=x)
    assert [model(x).item() for _ in range(3)] == [2, 6, 12]


def test_a_lazy_module_is_refused():
    with pytest.raises(tw.ModelError, match='"weight" has no values yet'):
        tw.compile(nn.LazyLinear(2), example_inputs=rows()[0])


def test_what_a_call_only_prepares_or_notes_is_no_state():
    def forward(self, x):
        if self.table is None:
            self.table, self.size = torch.arange(3.0).cos(), 3
        self.last, self.shape = self.layer(x), x.shape
        return self.last * self.table

    with pytest.warns(FutureWarning):
        module = holding(forward, table=None, size=0, layer=nn.utils.weight_norm(nn.Linear(3, 3)))
    model = tw.compile(module, example_inputs=rows()[0])
    assert module.table is None and module.size == 0 and not hasattr(module, "last") and not model.state
    for [x] in rows():
        torch.testing.assert_close(model(x), module(x))


def test_what_the_first_call_keeps_of_its_inputs_stays_until_a_reset(tmp_path):
    def forward(self, x):
        if not self.kept:
            self.kept.append(x * 2)
        return x + self.kept[0]

    model = follow(holding(forward, kept=[]), rows())
    model.reset()
    for each in (model, saved(model, tmp_path)):
        assert [each(torch.full((3,), x))[0].item() for x in (1.0, 5.0)] == [3, 7]


CALLS = 0


def count(self, x):
    self.calls += 1
    return x * self.calls


def count_in_a_global(self, x):
    global CALLS
    CALLS += 1
    return x * CALLS


def count_in_an_array(self, x):
    self.helper.array += 1
    return x * self.helper.array[0]


def draw(self, x):
    return x * self.rng.random()


def draw_from_python(self, x):
    return x * random.random()


def advance(self, x):
    return x * next(self.helper.counter)


def begin_differently(self, x):
    started, self.started = self.started, True
    return x if started else -x


def collect(self, x):
    self.seen.append(x)
    return sum(self.seen)


def start_lazily(self, x):
    self.late = x if self.late is None else self.late + x
    return self.late


def write_through_another_name(self, x):
    self.h = self.n
    self.n += x
    return self.h


def replace_the_data(self, x):
    self.buffer.data = self.buffer + x
    return self.buffer * 2


def fail(self, x):
    self.n.add_(1)
    self.calls, self.h, self.extra = 7, x, x
    self.seen.append(x)
    raise ValueError("on purpose")


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (count, 'changes "calls", which is no tensor'),
        (count_in_a_global, 'changes "CALLS"'),
        (count_in_an_array, 'changes "helper.array'),
        (draw, 'changes "rng'),
        (draw_from_python, 'changes "random'),
        (advance, 'advances the iterator "helper.counter"'),
        (begin_differently, 'changes "started"'),
        (collect, 'puts a tensor in "seen.1"'),
        (start_lazily, 'puts a tensor in "late"'),
        (write_through_another_name, 'assigns to "h", which shares memory with "n"'),
        (replace_the_data, 'replaces the data or the shape of "buffer"'),
        (fail, "on purpose"),
    ],
)
def test_other_changes_are_refused_and_undone(forward, message):
    tensors = {"n": torch.zeros(3), "h": torch.zeros(3), "buffer": nn.Buffer(torch.zeros(3))}
    helper, rng = SimpleNamespace(array=np.zeros(1), counter=itertools.count()), np.random.default_rng(0)
    module = holding(forward, calls=0, started=False, seen=[], late=None, helper=helper, rng=rng, **tensors)
    before = dict(vars(module))
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile(module, example_inputs=rows()[0])
    assert vars(module).keys() == before.keys() and all(vars(module)[name] is x for name, x in before.items())
    assert not any([CALLS, module.seen, helper.array.any(), next(helper.counter), *(x.any() for x in tensors.values())])
    assert rng.random() == np.random.default_rng(0).random()


@pytest.mark.full
@pytest.mark.parametrize("cross", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["whisper", "t5"])
def test_the_static_caches_of_transformers(family, cross):
    import transformers as hf

    torch.manual_seed(0)
    if family == "t5":
        config = hf.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    else:
        sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in SIDE.items()}
        tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
        config = hf.WhisperConfig(vocab_size=20, d_model=8, init_std=0.5, **sizes, **tokens)

    def static(length):
        cache = hf.Cache(layers=[hf.StaticLayer(length)])
        cache.early_initialization(1, 2, 4, torch.float32, "cpu")
        return cache

    def forward(self, tokens, encoded):
        return self.decoder(input_ids=tokens, encoder_hidden_states=encoded, cache=self.cache, use_cache=True)[0]

    cache = hf.EncoderDecoderCache(static(6), static(5) if cross == "static" else hf.DynamicCache())
    module = holding(forward, decoder=hf.AutoModel.from_config(config).eval().get_decoder(), cache=cache)
    model = follow(module, [(torch.tensor([[n]]), torch.randn(1, 5, 8)) for n in (3, 7, 1, 9)])
    assert sum(slot.in_place for slot in first_program(model).state) == 2


def test_a_buffer_that_grows_is_refused():
    def forward(self, x):
        self.seen = torch.cat([self.seen, x])
        return self.seen.sum()

    with pytest.raises(tw.UnsupportedError, match='puts a tensor in "seen", which held none of that shape'):
        tw.compile(module_of(forward, seen=torch.ones(2)), example_inputs=rows()[0])


def test_a_changed_buffer_that_overlaps_another_is_refused():
    def forward(self, x):
        self.whole[:3] += x
        return self.part * 2

    whole = torch.ones(6)
    with pytest.raises(tw.UnsupportedError, match='changes "whole", which shares memory with "part"'):
        tw.compile(module_of(forward, whole=whole, part=whole[2:5]), example_inputs=rows()[0])


def by_layer(self, x, at):
    for layer in range(3):
        self.cache[layer, :, :, at] = x
        x = x + self.cache[layer].sum(2, keepdim=True)
    return x


def by_layer_and_kind(self, x, at):
    for layer in (2, 0):
        for kind in range(2):
            self.cache[layer][kind].index_copy_(1, at, x[kind] + layer)
            x = x * self.cache[:, 1 - kind].mean()
    return x


@pytest.mark.parametrize("forward", [by_layer, by_layer_and_kind])
def test_the_caches_of_all_layers_in_one_buffer_are_updated_in_place(forward):
    torch.manual_seed(0)
    calls = [(torch.randn(2, 2, 2, 4), torch.tensor(at)) for at in ([0, 1], [4, 2], [4, 0])]
    model = follow(module_of(forward, cache=torch.randn(3, 2, 2, 5, 4)), calls)
    assert [slot.in_place for slot in first_program(model).state] == [True]
    before = model.state["cache"]
    with pytest.raises(tw.InputError, match="is full, or is written out of range"):
        model(calls[0][0], torch.tensor([1, 5]))
    assert (model.state["cache"] == before).all()


@pytest.mark.parametrize("seed", range(6))
def test_any_writes_through_views_are_right(seed):
    torch.manual_seed(seed)
    steps = torch.randint(2, (3, 3)).tolist()

    def forward(self, x, at):
        for layer, kind, read in steps:
            self.cache[layer : layer + 2, kind][:, at] = x
            x = x / 2 + self.cache[2 * read, :, :2].sum(0)
        return x

    calls = [(torch.randn(2, 2, 4), torch.tensor(at)) for at in ([0, 1], [-1, 1])]
    follow(module_of(forward, cache=torch.randn(3, 2, 5, 4)), calls)
