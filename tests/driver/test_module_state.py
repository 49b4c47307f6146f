"""The ways in which a PyTorch module can change itself, each against the module run step by step."""

import copy

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.driver.test_open_sizes import assert_close
from tilewright.runtime.model import first_program


def module_of(forward, **buffers):
    module = type("Changing", (nn.Module,), {"forward": forward})()
    for name, value in buffers.items():
        module.register_buffer(name, value)
    return module


@torch.no_grad()
def follow(module, calls):
    model = tw.compile(copy.deepcopy(module), example_inputs=calls[0])
    for inputs in calls:
        assert_close([model(*inputs).numpy()], [module(*inputs).numpy()])
    buffers = dict(module.named_buffers())
    assert_close(list(model.state.values()), [buffers[name].numpy() for name in model.state])
    return model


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


def test_a_changed_number_is_warned_of():
    def forward(self, x):
        self.calls += 1
        return x * self.calls

    module = module_of(forward)
    module.calls = 0
    with pytest.warns(UserWarning, match='changes the number "calls".* make it a buffer'):
        tw.compile(module, example_inputs=rows()[0])


def test_a_buffer_that_grows_is_refused():
    def forward(self, x):
        self.seen = torch.cat([self.seen, x])
        return self.seen.sum()

    with pytest.raises(tw.UnsupportedError, match='gives its buffer "seen" another shape'):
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
