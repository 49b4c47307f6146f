"""Print the smallest part of each seed's model that still fails."""

import sys
from dataclasses import replace

import onnx

from tests.random_onnx.models import random_sample


def failure(sample):
    try:
        sample.check()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _reads(node):
    inner = [name for each in node.attribute for child in each.g.node for name in child.input]
    return [*node.input, *inner]


def part(sample, nodes, outputs):
    """Those of `nodes` that the outputs need. What the other nodes computed becomes an input."""
    needed, kept = {y.name for y in outputs}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.insert(0, node)
            needed.update(_reads(node))
    needed -= {name for node in kept for name in node.output}
    inputs = [x for x in dict.fromkeys([*sample.inputs, *sample.computed]) if x.name in needed]
    constants = [x for x in sample.constants if x.name in needed]
    return replace(sample, nodes=kept, inputs=inputs, constants=constants, outputs=outputs)


def smaller(sample):
    made = {name for node in sample.nodes for name in node.output}
    for y in sample.computed:
        if y.name in made and sample.outputs != [y]:
            yield part(sample, sample.nodes, [y])
    for n in range(len(sample.outputs) * (len(sample.outputs) > 1)):
        yield part(sample, sample.nodes, sample.outputs[:n] + sample.outputs[n + 1 :])
    for n in range(len(sample.nodes)):
        yield part(sample, sample.nodes[:n] + sample.nodes[n + 1 :], sample.outputs)


def minimised(sample):
    while found := next(filter(failure, smaller(sample)), None):
        sample = found
    return sample


for seed in sys.argv[1:]:
    sample = random_sample(int(seed))
    if not failure(sample):
        print(f"seed {seed} passes")
        continue
    sample = minimised(sample)
    print(f"seed {seed}, opset {sample.opset}, {sample.threads} threads\n{onnx.printer.to_text(sample.model.graph)}")
    print(*(f"{x.name} = {x.array.tolist()}" for x in sample.inputs if x.array.size <= 16), failure(sample), sep="\n")
