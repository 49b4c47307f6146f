import random

import numpy as np
import pytest

from tilewright.targets.cpu import CpuTarget, features, rules


@pytest.fixture
def decide_at_random(monkeypatch):
    def start(seed):
        rng = random.Random(seed)

        def schedule(target, s):
            s._sampler = lambda name, options, default: rng.choice(options)
            rules.apply_rules(s, target.cpu, target.threads)
            assert np.isfinite(target.features(s)).sum() == features.COUNT

        monkeypatch.setattr(CpuTarget, "schedule", schedule)

    return start
