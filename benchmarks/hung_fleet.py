"""What it costs the aggregator when 16,384 simulated ranks hang at once.

The clock is fake. Each report is encoded, parsed and checked as a real one is, but no gRPC runs.
"""

import gc
import time

import psutil

from mfu_agent.agent.gpu.backend import ClockSample
from mfu_agent.agent.stacks.frames import make_stack
from mfu_agent.agent.stacks.py_spy import RawFrame
from mfu_agent.agent.uplink import leave_out_sent_stacks
from mfu_agent.aggregator.runs.cluster import Cluster
from mfu_agent.devices import load_catalogue
from mfu_agent.runtime import collect_garbage_seldom
from mfu_agent.settings.thresholds import Settings
from mfu_agent.simulation import workload
from mfu_agent.simulation.rank import SimulatedRank
from mfu_agent.wire import pb

RANKS, STAGES, CULPRIT = 16_384, 8, 9_999
_C10D = RawFrame("/x/site-packages/torch/distributed/distributed_c10d.py", "all_reduce", 3252)
_FILE = "/x/site-packages/megatron/core/pipeline_parallel/schedules.py"
_CALLERS = [RawFrame(_FILE, f"forward_backward_step_{depth}", depth) for depth in range(40)]
_WAITING = [make_stack([_C10D, *_CALLERS[stage:]]) for stage in range(STAGES)]
_STUCK = make_stack([RawFrame("train.py", "next_batch", 88), *_CALLERS])


class _Fleet:
    def __init__(self):
        self.now, self._stepped_at, self._sent_stacks = 0.0, 0.0, {}
        self.cluster, catalogue = Cluster(Settings(), lambda: self.now), load_catalogue()
        setups = (workload.setup(rank, RANKS, STAGES) for rank in range(RANKS))
        self._ranks = [SimulatedRank("run", "attempt", setup, catalogue, 0.0) for setup in setups]
        gc.freeze()  # The collections that are timed must walk only the aggregator's objects.
        self._streams = [self.cluster.connect(r.report(0.0, pb.Totals())) for r in self._ranks]

    def measure(self, seconds, stack_of=None):
        """The ranks train, or with `stack_of` they hang."""
        reports = size = cpu_seconds = longest = 0
        memory = psutil.Process().memory_info().rss
        for _ in range(seconds):
            self.now += 1
            interval = round(self.cluster.runs["run"].current.interval_seconds)
            turn = range(int(self.now) % interval, RANKS, interval)
            sent = [self._report(number, stack_of).SerializeToString() for number in turn]
            began = time.thread_time()
            for number, data in zip(turn, sent, strict=True):
                self.cluster.receive(self._streams[number], pb.ReportRequest.FromString(data))
            taken_at = time.thread_time()
            list(self.cluster.review())
            longest = max(longest, time.thread_time() - taken_at)
            cpu_seconds += time.thread_time() - began
            reports, size = reports + len(sent), size + sum(map(len, sent))
        assert not self.cluster.guard.counts
        figure = (
            f"{reports / seconds:,.0f} reports a second, {size / seconds / 1e6:.2f} MB/s, "
            f"{cpu_seconds / seconds:.2f} cores, longest review {longest * 1e3:.0f} ms, "
            f"{(psutil.Process().memory_info().rss - memory) / 1e6:+.0f} MB"
        )
        return figure, cpu_seconds / seconds < 0.6

    def _report(self, number, stack_of):
        rank, now = self._ranks[number], self.now
        if stack_of is None:
            self._stepped_at = now
        if (end := self._stepped_at) > rank.ledger.last_step.ended_at:
            samples = [ClockSample(when - 0.5, 1690e6, 0) for when in (end - 8, end - 4, end)]
            rank.advance(samples, [workload.totals(int(end), end * 8192 * RANKS, end, end)], now)
        report = rank.report(now)
        if stack_of:
            stack, age = stack_of(number, now), report.activity.step_age_seconds
            report.pause.CopyFrom(pb.Pause(stack=stack, unmoved_seconds=age, idle_seconds=age))
            if stack_of is _one_is_stuck:
                leave_out_sent_stacks(report.pause, pb.Pause(stack=self._sent_stacks.get(number)))
                self._sent_stacks[number] = stack
        return report


def _one_is_stuck(number, _now):
    return _STUCK if number == CULPRIT else _WAITING[number * STAGES // RANKS]


def _all_differ(number, now):
    stack = pb.Stack(frames=_STUCK.frames)
    stack.frames[0].line, stack.frames[1].line = number, int(now)
    return stack


def run(_):
    thresholds = gc.get_threshold()
    collect_garbage_seldom()
    try:
        yield from _hang(_Fleet())
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _hang(fleet):
    fleet.measure(20)
    yield f"{RANKS:,} ranks train (under 0.6 cores)", *fleet.measure(10)
    yield "all hang: the first 10 s, in which the stacks come", *fleet.measure(10, _one_is_stuck)
    yield "the next 80 s", *fleet.measure(80, _one_is_stuck)
    record = fleet.cluster.runs["run"]
    named = [finding.ranks for finding in record.findings(fleet.now) if finding.kind == "stalled"]
    yield "`stalled` names the rank within 90 s", str(named), named == [(CULPRIT,)]
    yield "20 s in which no two reports have the same stack", *fleet.measure(20, _all_differ)
