"""What ships must be of today's rules. If this fails, run `python -m benchmarks.train_starting_model`."""

from benchmarks.train_starting_model import workloads
from tilewright.autotune.cost_model import starting_model
from tilewright.schedule.sampling import following
from tilewright.schedule.trace import decisions
from tilewright.targets.cpu import CpuTarget, features, rules
from tilewright.targets.cpu.hardware import Cpu
from tilewright.targets.lowered import sample_schedule
from tilewright.tuning_logs import shipped


def test_the_starting_model_reads_todays_features():
    assert starting_model().num_features() == features.COUNT


def test_the_rules_still_make_the_shipped_records():
    tasks = {key: task for graph in workloads() for key, task in graph.tasks.items()}
    assert {entry["rule"] for entry in shipped.entries()} == {rules.VERSION}
    fitting = []
    for entry in (each for each in shipped.entries() if each["task"] in tasks):
        cpu = Cpu(**entry["cpu"] | {name: frozenset(entry["cpu"][name]) for name in ("features", "missing")})
        rule, recorded = CpuTarget(cpu, entry["threads"]).schedule, following(decisions(entry["trace"]))
        fitting.append(sample_schedule(tasks[entry["task"]], rule, recorded).trace == entry["trace"])
    assert len(fitting) >= len(tasks) / 3, "the kernels are no longer those that were tuned"
    assert sum(fitting) >= 0.9 * len(fitting)
