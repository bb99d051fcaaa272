"""Scripted ranks, which feed a Cluster on a fake clock with hand-made totals."""

import itertools

from mfu_agent.aggregator.prometheus.exposition import render
from mfu_agent.aggregator.runs.cluster import Cluster
from mfu_agent.aggregator.views import api
from mfu_agent.settings.thresholds import Settings
from mfu_agent.wire import pb
from tests.support.servers import Metrics

PEAK = 1e15
_incarnations = itertools.count()


class Script:
    """One rank's reports. Change `identity`, `profile`, `gpu` and `activity` as a test needs."""

    def __init__(self, run="run", rank=0, world=1, attempt="attempt", **profile):
        self.identity = pb.Identity(
            run=run,
            attempt=attempt,
            incarnation=f"incarnation-{next(_incarnations)}",
            rank=rank,
            world_size=world,
            hostname=f"node{rank // 8}",
            user="trainer",
        )
        usual = {"gpu_uuid": f"GPU-{rank}", "boost_hertz": 1830e6, "tensor_cap_hertz": 1830e6}
        self.profile = pb.Profile(**{**usual, "precision_source": "observed", **profile})
        self.totals = pb.Totals(step_counts=[0] * 16, throttle_seconds=[0.0] * 10)
        self.gpu = pb.GpuReading(sm_clock_hertz=1690e6, step_clock_hertz=1690e6)
        self.activity = pb.Activity()
        self.ending = self.recent_steps = self.pause = self.collectives = None
        self.hardware_events, self.memory_growth = [], []
        self.acknowledged = pb.Totals()
        self.sequence = 0

    def step(self, tokens=1000, seconds=1.0, mfu=0.4, precision="bf16"):
        """`tokens` is the whole run's."""
        totals, used = self.totals, mfu * PEAK * seconds
        added = {"steps": 1, "tokens": tokens, "timed_tokens": tokens, f"{precision}_flops": used}
        added.update(step_seconds=seconds, wall_seconds=seconds)
        if not self.profile.uncounted:
            added.update(ceiling_flops=PEAK * seconds, model_flops=used * self.identity.world_size)
        for basis in ("at_least",) if self.profile.uncounted else ("clock", "datasheet", "bf16"):
            added[f"used_{basis}_flops"], added[f"available_{basis}_flops"] = used, PEAK * seconds
        for name, value in added.items():
            setattr(totals, name, getattr(totals, name) + value)
        totals.step_counts[6] += 1
        return self

    def measure(self, tensor, idle=0.1):
        """Adds what the GPU's activity counters saw in one second of steps."""
        self.totals.activity_seconds += 1
        self.totals.activity_peak_flops += PEAK
        self.totals.tensor_active_flops += tensor * PEAK
        self.totals.sm_idle_flops += idle * PEAK
        return self

    def end(self, kind="EXITED", detail="", age=0.0):
        self.ending = pb.Ending(kind=f"ENDING_KIND_{kind}", detail=detail, age_seconds=age)
        return self

    def report(self):
        """Whole, so that it can open a stream or go on with one."""
        self.sequence += 1
        names = ("sequence", "identity", "acknowledged", "profile", "totals", "gpu", "activity")
        names += (
            "ending",
            "recent_steps",
            "pause",
            "hardware_events",
            "collectives",
            "memory_growth",
        )
        return pb.ReportRequest(**{n: getattr(self, n) for n in names})


class Bench:
    """A real Cluster, on a clock that the test moves. An internal error fails the test."""

    def __init__(self, **settings):
        self.now = 1000.0
        self.cluster = Cluster(Settings(**settings), lambda: self.now)
        self.expects_errors = False
        self._streams = {}

    def send(self, *scripts):
        for script in scripts:
            report = script.report()
            if script in self._streams:
                self.cluster.receive(self._streams[script], report)
            else:
                self._streams[script] = self.cluster.connect(report)
            script.acknowledged = report.totals

    def cut(self, script):
        self.cluster.disconnect(self._streams.pop(script))

    def review(self):
        list(self.cluster.review())
        assert self.expects_errors or not self.cluster.guard.counts

    def wait(self, seconds=1, heartbeats=()):
        for _ in range(seconds):
            self.now += 1
            for script in heartbeats:
                script.activity.quiet_seconds += 1
                script.activity.step_age_seconds += 1
            self.send(*heartbeats)
            self.review()

    def train(self, scripts, steps=1, **step):
        """One step a second."""
        for _ in range(steps):
            self.now += 1
            for script in scripts:
                script.activity.quiet_seconds = script.activity.step_age_seconds = 0
                self.send(script.step(**step))
            self.review()

    def run(self, name="run"):
        return api.describe_run(self.cluster.runs[name], self.now)

    def text(self):
        return b"".join(render(self.cluster)).decode()

    def metrics(self):
        return Metrics(self.text())


def job(world, **keywords):
    return [Script(rank=rank, world=world, **keywords) for rank in range(world)]
