import random

import numpy as np
import pytest

from tilewright.targets.npu import NpuTarget, features, rules


@pytest.fixture
def decide_at_random(monkeypatch):
    def start(seed):
        rng = random.Random(seed)

        def schedule(target, s):
            s._sampler = lambda name, options, default: rng.choice(options)
            rules.apply_rules(s, target.npu)
            assert np.isfinite(target.features(s)).sum() == features.COUNT

        monkeypatch.setattr(NpuTarget, "schedule", schedule)

    return start
