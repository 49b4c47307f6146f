import numpy as np
import pytest

import tilewright as tw
from tests.quantized_networks import random_network
from tilewright.autotune.samples import made_up_inputs
from tilewright.driver import compile as compiling
from tilewright.te.evaluate import evaluate


@pytest.mark.parametrize("seed", range(4))
def test_quantised_results_do_not_saturate_and_so_can_show_a_wrong_sum(seed, monkeypatch):
    tasks = []
    monkeypatch.setattr(compiling, "build_program", lambda graph, *_: (tasks.extend(graph.tasks.values()), None))
    tw.compile(random_network(seed)[0], log=False)
    checked = 0
    for task in tasks:
        # A pool in the same kernel shares the scale of the product, and is not held to this.
        for result in evaluate(task.outputs, dict(zip(task.inputs, made_up_inputs(task)))):
            if result.itemsize == 1 and result.size >= 100 and task.text.count("sum(") == task.text.count(") * int32("):
                checked += 1
                assert len(np.unique(result)) >= 8, task.text
    assert checked
