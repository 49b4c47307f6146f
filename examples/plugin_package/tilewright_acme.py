"""A plugin with a converter and a target. Install this folder with pip, or name this file with --plugin."""

from dataclasses import replace

import tilewright as tw

LANES = 8


@tw.onnx_converter("SoftCap", domain="com.acme")
@tw.torch_converter("acme::soft_cap")
def soft_cap(b, x, *, limit=1.0):
    return b.mul(b.tanh(b.div(x, limit)), limit)


def approximate_gelu(graph):
    """A pass, from a graph to a graph."""
    nodes = [replace(node, attrs={"approximate": "tanh"}) if node.op == "gelu" else node for node in graph.nodes]
    return replace(graph, nodes=tuple(nodes))


@tw.register_target("acme")
class AcmeTarget(tw.CpuTarget):
    """A CPU with a pass and a schedule rule of its own. `acme` is this machine, and `acme:x86-64-v3` that level."""

    rule = "acme@1"  # Tuning records carry it.

    @property
    def passes(self):
        return {"approximate_gelu": approximate_gelu}

    def pipeline(self, graph, opt_level):
        names = list(super().pipeline(graph, opt_level))
        names.insert(names.index("fuse_operators") if "fuse_operators" in names else len(names), "approximate_gelu")
        return tuple(names)

    def schedule(self, s):
        """A kernel that is one elementwise stage runs on one thread. The CPU's rules take the others."""
        *inputs, last = s.stages
        loops = last.leaf_iter_vars
        if not loops or any(stage.leaf_iter_vars for stage in inputs) or last.op.reduce_axis:
            super().schedule(s)
            return
        # The first option is the default, and the tuner tries the others.
        _, lanes = last.split(loops[-1], LANES * s.sample_choice([1, 2, 4], name="vectors"))
        last.vectorize(lanes)
