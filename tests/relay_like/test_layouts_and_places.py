"""Whole-graph planning: the layouts are the cheapest, and the copies that are saved change no result."""

import itertools
import random
import zlib

import numpy as np
import pytest

import tilewright as tw
from tests.graphs import run_graph
from tests.random_graphs import assert_same_results
from tilewright.relay_like import GraphBuilder
from tilewright.relay_like.passes.assign_layouts import assign_layouts
from tilewright.relay_like.passes.pipeline import passes_at, run_passes
from tilewright.relay_like.planning.kernels import extract_kernels
from tilewright.relay_like.types import Blocked
from tilewright.targets import parse_target


def conv(b, x, filters, window=1):
    weights = np.random.default_rng(len(b.nodes)).standard_normal((filters, x.shape[1], window, window), np.float32)
    return b.conv(x, b.constant(weights / 8), pads=((window // 2,) * 2,) * 2)


def planned(graph):
    *_, (_, graph) = run_passes(graph, passes_at(2), parse_target("cpu:x86-64-v3", 2))
    return graph


def kernel_names(graph):
    return [call.task.name for call in extract_kernels(planned(graph), 2).calls]


def check(graph):
    rng = np.random.default_rng(0)
    feeds = {value.name: rng.standard_normal(value.shape, np.float32) for value in graph.inputs}
    kept = {name: array.copy() for name, array in feeds.items()}
    assert_same_results(tw.compile(graph, threads=2, log=False).run(feeds), run_graph(graph, feeds))
    assert all(np.array_equal(feeds[name], kept[name]) for name in feeds)


class ArbitraryCosts:
    def layouts(self, image):
        return [None, Blocked(1, 2), Blocked(1, 4)]

    def layout_cost(self, kernel):
        return self.of([operand.type for operand in kernel.operands], kernel.result)

    def of(self, operands, result):
        return zlib.crc32(" ".join(map(str, (*operands, result))).encode()) % 1000


@pytest.mark.parametrize("seed", range(6))
def test_the_layouts_are_the_cheapest_of_all(seed):
    rng, b, costs = random.Random(seed), GraphBuilder(), ArbitraryCosts()
    values = [conv(b, b.input("x", (1, 4, 3, 3 + seed)), 4)]
    for _ in range(6):
        values.append(b.add(values[-1], rng.choice(values[-3:])) if rng.random() < 0.5 else conv(b, values[-1], 4, 3))
    graph = b.finish(values[-1])

    def total(nodes, type_of):
        return sum(costs.of([type_of(x) for x in n.inputs if x.data is None], type_of(n.output)) for n in nodes)

    def with_layouts(layouts):
        chosen = dict(zip(values, layouts))
        return total(graph.nodes, lambda x: type(x.type)(x.shape, x.dtype, chosen.get(x)))

    cheapest = min(map(with_layouts, itertools.product(costs.layouts(None), repeat=len(values) - 1)))
    assert total(assign_layouts(graph, costs).nodes, lambda x: x.type) == cheapest


def test_channels_go_last_between_convolutions():
    b = GraphBuilder()
    graph = planned(b.finish(conv(b, conv(b, conv(b, b.input("x", (1, 3, 28, 28)), 64, 3), 96, 3), 10)))
    assert [node.output.type.layout for node in graph.nodes] == [Blocked(1, 64), Blocked(1, 96), None]


def test_a_transposed_input_counts_as_channels_last():
    b = GraphBuilder()
    x = b.transpose(b.input("x", (1, 20, 20, 32)), perm=(0, 3, 1, 2))
    y = b.max_pool(x, kernel=(3, 3))
    graph = planned(b.finish(b.softmax(b.transpose(y, perm=(0, 2, 3, 1)))))
    assert graph.nodes[0].output.type.layout == Blocked(1, 32)


def fire(batch, widths=(64, 32)):
    b = GraphBuilder()
    x = conv(b, b.input("x", (batch, 3, 30, 30)), 16, 3)
    joined = b.concat(b.relu(conv(b, x, widths[0])), b.relu(conv(b, x, widths[1], 3)), axis=1)
    return b.finish(conv(b, joined, 8))


def test_a_block_that_suits_all_operands_saves_a_concatenation():
    assert [node.output.type.layout for node in planned(fire(1)).nodes[1:4]] == [Blocked(1, 32)] * 3
    assert not any("concat" in name for name in kernel_names(fire(1)))


@pytest.mark.parametrize(("batch", "widths"), [(1, (64, 32)), (2, (64, 32)), (1, (5, 19)), (1, (16, 48))])
def test_concatenated_channels_are_right(batch, widths):
    check(fire(batch, widths))


def product(b, x, columns=6):
    return b.matmul(
        x, b.constant(np.random.default_rng(len(b.nodes)).standard_normal((x.shape[-1], columns), np.float32))
    )


def into_the_output(b, x):
    return b.concat(product(b, x), product(b, b.relu(x)), axis=0)


def nested_and_read_again(b, x):
    first, second = product(b, x), product(b, b.relu(x))
    inner = b.concat(first, second, axis=0)
    return product(b, b.concat(inner, product(b, first), axis=0)), product(b, inner)


def repeated(b, x):
    part = product(b, x)
    return b.concat(part, part, axis=0), b.concat(part, product(b, part), axis=0)


def with_an_input_and_an_output(b, x):
    part, other = product(b, x), product(b, b.relu(x))
    return b.concat(x, other, part, product(b, part), axis=0), part


def with_a_view_of_another_part(b, x):
    part = product(b, x)
    return b.concat(part, b.slice(part, starts=(1, 0), sizes=(2, 6)), axis=0)


def views_as_outputs(b, x):
    part = product(b, x)
    return b.reshape(part, shape=(6, 4)), b.reshape(part, shape=(24,)), b.slice(x, starts=(1, 0), sizes=(2, 6))


@pytest.mark.parametrize(
    ("define", "kernels"),
    [
        (into_the_output, 3),
        (nested_and_read_again, 6),
        (repeated, 3),
        (with_an_input_and_an_output, 6),
        (with_a_view_of_another_part, 2),
        (views_as_outputs, 3),
    ],
)
def test_values_that_lie_inside_others(define, kernels):
    b = GraphBuilder()
    graph = b.finish(define(b, b.input("x", (4, 6))))
    assert len(kernel_names(graph)) == kernels
    check(graph)


def test_a_transpose_to_channels_last_costs_no_kernel():
    b = GraphBuilder()
    x = b.relu(conv(b, b.input("x", (2, 16, 9, 9)), 24, 3))
    graph = b.finish(b.reshape(b.transpose(x, perm=(0, 2, 3, 1)), shape=(2, 81, 24)))
    assert len(kernel_names(graph)) == 1
    check(graph)


def test_a_matmul_stores_its_rows_where_a_transpose_wants_them():
    b = GraphBuilder()
    mixed = b.transpose(b.matmul(b.input("x", (3, 5, 7)), b.input("y", (3, 7, 8))), perm=(1, 0, 2))
    graph = b.finish(b.relu(b.reshape(mixed, shape=(5, 24))))
    assert len(kernel_names(graph)) == 1
    check(graph)


def test_an_image_may_be_reduced_to_one_number():
    b, x = GraphBuilder(), np.arange(2 * 8 * 5 * 5, dtype=np.float32).reshape(2, 8, 5, 5)
    graph = b.finish(b.reduce_max(b.max_pool(b.input("x", x.shape), kernel=(2, 2))))
    assert tw.compile(graph, log=False)(x) == x.max()
