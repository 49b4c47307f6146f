"""Random hand schedules for a GPU: loops bound as people bind them, and then some moves that are made blindly."""

from contextlib import suppress

from tests.schedule.random_schedules import NoChoice, Scheduler, is_loose
from tilewright import ScheduleError, te
from tilewright.schedule.scan_stage import ScanStage
from tilewright.te.loops import GPU_THREADS, THREADS

COUNTS = [1, 2, 2, 3, 4, 4, 5, 8, 16, 32]


class GpuScheduler(Scheduler):
    def run(self):
        rng = self.rng
        self.attempt(*rng.choices([self.cache_write, self.cache_read, self.cache_read, self.compute_inline], k=3))
        self.threads = {}  # For each launch, how many it has along each axis.
        for stage in reversed(self.stages()):
            if isinstance(stage, ScanStage):
                self.attempt(lambda stage=stage: self.launch_lanes(stage))
            elif not (stage.inlined or stage.scan) and not (
                self.movable(stage) and rng.random() < 0.8 and self.attach(stage)
            ):
                self.attempt(lambda stage=stage: self.launch(stage))
        blind = [self.bind_any, self.split, self.reorder, self.set_any_scope, self.compute_at, self.rfactor]
        marks = [self.vectorize, self.vectorize, self.unroll, self.storage_align, self.double_buffer]
        self.attempt(*rng.choices(blind, k=rng.choice([0, 0, 1, 3])), *rng.choices(marks, k=rng.randint(0, 6)))

    def attempt(self, *moves):
        for move in moves:
            with suppress(NoChoice, ScheduleError):
                move()

    def bind_inner(self, stage, axis, count, tag):
        outer, inner = stage.split(axis, count, tail=self.rng.choice(["pad", "pad", "peel", "mask"]))
        stage.bind(inner, te.thread_axis(tag))
        return outer, inner

    def launch(self, stage):
        rng, tags = self.rng, self.rng.sample(THREADS, 3)
        counts = self.threads[stage] = dict(zip(tags, [rng.choice(COUNTS), rng.choice(COUNTS[:8]), rng.randint(1, 3)]))
        spatial = [axis for axis in stage.leaves if not axis.is_reduction]
        if len(spatial) > 2 or (len(spatial) == 2 and rng.random() < 0.3):
            spatial[:-1] = [stage.fuse(*spatial[:-1])]
        blocks, virtual, threads, own = [], [], [], []
        for axis, block in zip(spatial, rng.sample(["blockIdx.x", "blockIdx.y", "blockIdx.z"], 2)):
            axis, inner = stage.split(axis, rng.choice([1, 1, 2, 4]))
            own.append(inner)
            axis, inner = self.bind_inner(stage, axis, counts[tags[-1]], tags.pop())
            threads.append(inner)
            if rng.random() < 0.4:
                axis, inner = self.bind_inner(stage, axis, rng.randint(2, 3), "vthread")
                virtual.append(inner)
            stage.bind(axis, te.thread_axis(block))
            blocks.append(axis)
        self.share_sum(stage, counts, tags)
        steps = [axis for axis in stage.leaves if axis.is_reduction]
        inside = steps + own if rng.random() < 0.6 else own + steps
        stage.reorder(*blocks, *virtual, *(threads + inside if rng.random() < 0.9 else inside + threads))

    def launch_lanes(self, scan):
        time, *lanes = scan.leaves
        scan.reorder(*lanes, time)
        for axis, tag in zip(lanes, self.rng.sample(["blockIdx.x", "blockIdx.y", "threadIdx.x"], 3)):
            scan.bind(axis, te.thread_axis(tag))

    def share_sum(self, stage, counts, free):
        for axis in [axis for axis in stage.leaves if axis.is_reduction]:
            if free and self.rng.random() < 0.4:
                self.bind_inner(stage, axis, counts[free[-1]], free.pop())
            elif self.rng.random() < 0.6:
                stage.split(axis, self.rng.choice(COUNTS))

    def attach(self, stage):
        try:
            self.compute_at(stage)
        except (NoChoice, ScheduleError):
            return False
        host = stage.attachment[0]
        counts = self.threads[stage] = self.threads.get(host, dict.fromkeys(THREADS, 1))
        if self.rng.random() < 0.4:
            stage.set_scope("local")
            self.share_sum(stage, counts, [tag for tag in counts if tag not in host.kinds.values()])
            return True
        stage.set_scope("shared")
        free = self.rng.sample(THREADS, 3)
        if stage.op.axis:
            axis = stage.split(stage.fuse(*stage.op.axis), self.rng.choice([1, 1, 2, 4]))[0]
            for _ in range(self.rng.randint(0, 3)):
                axis, _ = self.bind_inner(stage, axis, counts[free[-1]], free.pop())
        self.share_sum(stage, counts, free)
        if self.rng.random() < 0.4:
            stage.double_buffer(self.rng.choice([2, 2, 3, 5]))
        if self.rng.random() < 0.1:
            stage.swizzle()
        return True

    def bind_any(self):
        stage, axis = self.loop(is_loose)
        stage.bind(axis, te.thread_axis(self.rng.choice(GPU_THREADS)))

    def set_any_scope(self):
        self.pick(self.stages(), self.movable).set_scope(self.rng.choice(["shared", "local", "global"]))
