"""Runs whose reports follow a script, in ticks of 30 s, and the faults that befall them."""

import math
import queue

from mfu_agent.simulation.workload import ACTIVITY
from mfu_agent.wire import pb
from mfu_agent.wire.connection import call_metadata, open_channel, report_method
from mfu_agent.wire.credentials import ClientCredentials

TICK_SECONDS = 30
ONSET = 30  # The tick at which each fault begins. By then the run has a baseline.
CULPRIT = 2
_STEPS, _PEAK, _BOOST_HZ = 3, 1e15, 1830e6


class ScriptedRun:
    """Four GPUs on two hosts. A script is called before each tick, and changes its fields."""

    def __init__(self, name, script, ranks=4, mfu=0.4):
        self.name, self.script, self.ticks = name, script, 0
        self.mfu, self.goodput, self.precision, self.phase = mfu, 0.95, "bf16", ""
        self.simulated, self.silent, self.quiet_seconds = False, False, 0.0
        self.reports = [self._first_report(rank) for rank in range(ranks)]

    @staticmethod
    def _first_report(rank):
        profile = pb.Profile(
            model="llama",
            owner="speech",
            labels={"team": "audio"},
            precision_source="observed",
            gpu_uuid=f"GPU-{rank}",
            gpu_name="NVIDIA H100 80GB HBM3",
            boost_hertz=_BOOST_HZ,
            capture=pb.Capture(first_step=9, account={"memory_bound": 0.3, "useful": 0.7}),
        )
        gpu = pb.GpuReading(
            sm_clock_hertz=_BOOST_HZ,
            step_clock_hertz=_BOOST_HZ,
            power_watts=690,
            temperature_celsius=60,
            signals=ACTIVITY,
        )
        activity = pb.Activity(names_phases=True, timer_seconds_per_work=1)
        return pb.ReportRequest(profile=profile, gpu=gpu, activity=activity)

    def introduce(self, rank, acknowledged):
        """The rank's newest report, as a stream's first."""
        first = pb.ReportRequest()
        first.CopyFrom(self.reports[rank])
        identity = pb.Identity(
            run=self.name,
            attempt="first",
            incarnation=f"process-{rank}",
            rank=rank,
            world_size=len(self.reports),
            hostname=f"node{rank // 2}",
            simulated=self.simulated,
        )
        first.MergeFrom(pb.ReportRequest(identity=identity, acknowledged=acknowledged))
        return first

    def end(self, kind, detail=""):
        for report in self.reports:
            report.ending.kind, report.ending.detail = kind, detail

    def tick(self):
        """False once it has nothing more to report."""
        if self.reports[0].HasField("ending"):
            self.silent = True
        else:
            self.script(self, self.ticks - ONSET)
        if self.silent:
            return False
        self.ticks += 1
        self.quiet_seconds = 0.0 if self.goodput else self.quiet_seconds + TICK_SECONDS
        for report in self.reports:
            report.sequence += 1
            activity = report.activity
            activity.quiet_seconds = activity.step_age_seconds = self.quiet_seconds
            activity.phase = self.phase
            if self.phase:
                report.totals.phase_seconds[self.phase] += TICK_SECONDS
            if self.goodput or self.phase:
                report.totals.wall_seconds += TICK_SECONDS
            if self.goodput:
                self._step(report)
        return True

    def _step(self, report):
        totals, seconds = report.totals, TICK_SECONDS * self.goodput
        available = _PEAK * seconds
        flops = available * self.mfu
        used = flops / (2 if self.precision == "fp8" else 1)
        clock = report.gpu.step_clock_hertz / _BOOST_HZ
        added = {
            "steps": _STEPS,
            "step_seconds": seconds,
            "tokens": flops / 1e10,
            "timed_tokens": flops / 1e10,
            "activity_seconds": seconds,
            "activity_peak_flops": available * clock,
            "tensor_active_flops": used * 1.1,
            "sm_idle_flops": available * clock * 0.1,
            "model_flops": flops * len(self.reports),
            f"{self.precision}_flops": flops,
            "used_bf16_flops": flops,
            "used_clock_flops": used,
            "used_datasheet_flops": used,
            "available_bf16_flops": available,
            "available_clock_flops": available * clock,
            "available_datasheet_flops": available,
            "ceiling_flops": available,
            "slow_clock_flops": available * (1 - clock),
        }
        if report.profile.uncounted:
            added = {name: value for name, value in added.items() if "flops" not in name}
            added.update(used_at_least_flops=flops, available_at_least_flops=available)
        for field, amount in added.items():
            setattr(totals, field, getattr(totals, field) + amount)
        totals.step_counts[:] = [0] * 10 + [totals.steps]
        before, reasons = totals.throttle_seconds[:] or [0.0] * 10, report.gpu.step_reasons
        totals.throttle_seconds[:] = [
            s + seconds * (reasons >> b & 1) for b, s in enumerate(before)
        ]
        totals.phase_seconds["data"] += 0.5
        if not report.recent_steps.wall_seconds or report.recent_steps.parts.steps:
            parts = pb.StepParts(steps=_STEPS, seconds=seconds, forward_seconds=seconds / 3)
            phases = [{"name": n, "total_seconds": s} for n, s in totals.phase_seconds.items()]
            report.recent_steps.CopyFrom(
                pb.RecentSteps(wall_seconds=totals.wall_seconds, parts=parts, phases=phases)
            )
        report.activity.timer_samples += _STEPS


class Streams:
    """A run's gRPC streams to one aggregator."""

    def __init__(self, run, address, credentials=None):
        credentials = credentials or ClientCredentials()
        self._run, self._channel = run, open_channel(address, credentials)
        self._queues = [queue.SimpleQueue() for _ in run.reports]
        report, metadata = report_method(self._channel), call_metadata(credentials)
        self._calls = [report(iter(q.get, None), metadata=metadata) for q in self._queues]
        self._introduced = False

    def send(self):
        """Returns when every rank's newest report is acknowledged."""
        for rank, report in enumerate(self._run.reports):
            first = not self._introduced
            self._queues[rank].put(self._run.introduce(rank, pb.Totals()) if first else report)
        self._introduced = True
        for call in self._calls:
            next(call)

    def close(self):
        for requests in self._queues:
            requests.put(None)
        self._channel.close()


# Each script takes the run, and the ticks since ONSET, which are negative at first.


def healthy(run, since):
    pass


def low_bound(run, since):
    """It is far under the floor, which a bound never says of an MFU."""
    run.mfu = 0.05
    for report in run.reports:
        report.profile.uncounted = "FusedMlp is not counted"


def daily_swing(run, since):
    run.mfu = 0.4 * (1 + 0.02 * math.sin(since * TICK_SECONDS / 86_400 * math.tau))


def checkpoint(run, since):
    """It takes ten minutes."""
    run.goodput, run.phase = (0, "checkpoint") if 0 <= since < 20 else (0.95, "")


def finish(run, since):
    if since == 0:
        run.end(pb.ENDING_KIND_EXITED)


def cancel(run, since):
    if since == 0:
        run.end(pb.ENDING_KIND_SIGNALLED, "SIGTERM")


def killed_when_done(run, since):
    if since == 0:
        run.end(pb.ENDING_KIND_KILLED, "SIGKILL")


def sudden_drop(run, since):
    run.mfu = 0.3 if since >= 0 else 0.4


def slow_decay(run, since):
    """0.2% a minute, down to 9.5%: never enough for a sudden drop."""
    run.mfu = 0.4 * (1 - min(max(since, 0) / 1000, 0.095))


def low_mfu(run, since):
    run.mfu = 0.1


def goodput_drop(run, since):
    run.goodput = 0.6 if since >= 0 else 0.95


def throttle(run, since):
    """Its reason wavers between the two thermal ones, as a hot GPU's does."""
    if since >= 0:
        gpu = run.reports[CULPRIT].gpu
        gpu.sm_clock_hertz = gpu.step_clock_hertz = 1100e6
        gpu.step_reasons, run.mfu = (0x48, 0x20)[since % 2], 0.25


def mild_throttle(run, since):
    """It costs too little to be critical."""
    if since >= 0:
        gpu = run.reports[CULPRIT].gpu
        gpu.sm_clock_hertz = gpu.step_clock_hertz = 1700e6
        gpu.step_reasons, run.mfu = 0x2, 0.39


def mild_straggler(run, since):
    if since >= 0:
        run.reports[CULPRIT].activity.timer_seconds_per_work, run.mfu = 1.5, 0.388


def straggler(run, since):
    if since >= 0:
        run.reports[CULPRIT].activity.timer_seconds_per_work, run.mfu = 1.5, 0.28


def stall(run, since):
    if since >= 0:
        run.goodput, run.reports[CULPRIT].activity.stopped = 0, True


def rank_lost(run, since):
    if since == 0:
        run.end(pb.ENDING_KIND_SIGNALLED, "SIGTERM")
        ending = pb.Ending(kind=pb.ENDING_KIND_EXCEPTION, detail="MemoryError", age_seconds=1)
        run.reports[CULPRIT].ending.CopyFrom(ending)


def gpu_lost(run, since):
    run.reports[CULPRIT].gpu.lost = since >= 0
    rank_lost(run, since - 4)


def gpu_fault(run, since):
    if since == 0:
        run.reports[CULPRIT].hardware_events.add(kind="xid", value=95)


def doubtful_xid(run, since):
    if since == 0:
        run.reports[CULPRIT].hardware_events.add(kind="xid", value=145)


def link_degraded(run, since):
    if since == 0:
        run.reports[CULPRIT].hardware_events.add(kind="pcie_narrowed", value=8, subject="16")


def fp8_fallback(run, since):
    run.precision, run.mfu = ("bf16", 0.4) if since >= 0 else ("fp8", 0.55)


def implausible(run, since):
    run.mfu = 3.2


def waiting_for(cause):
    def script(run, since):
        """From the onset, one rank waits for a third of each step."""
        run.mfu = 0.4 * (2 / 3 if since >= 0 else 1)
        for number, report in enumerate(run.reports):
            recent = pb.RecentSteps(wall_seconds=report.totals.wall_seconds + TICK_SECONDS)
            if since >= 0 and number == CULPRIT and cause == "cpu":
                recent.cpu.delay_ratio, recent.cpu.running_ratio = 1 / 3, 2 / 3
            elif since >= 0 and number == CULPRIT:
                seconds = TICK_SECONDS * run.goodput / _STEPS / 3
                recent.waits.add(name=cause, place=pb.WAIT_PLACE_STEP, mean_seconds=seconds)
            report.recent_steps.CopyFrom(recent)

    script.__name__ = f"waiting_for_{cause}"
    return script


def skipped_updates(run, since):
    for report in run.reports if since >= 0 else ():
        report.totals.skipped_updates += _STEPS


def leak(run, since):
    if since >= 0:
        growth = pb.MemoryGrowth(
            pool="cgroup", used_bytes=3, limit_bytes=4, grown_bytes=1, seconds=9
        )
        del run.reports[0].memory_growth[:]
        run.reports[0].memory_growth.append(growth)


def nodes_gone(run, since):
    run.silent = since >= 0


# Each fault, the alert that must page for it, and the effects that may fire behind it.
FAULTS = {
    sudden_drop: ("MfuDropSudden",),
    slow_decay: ("MfuDropSlow",),
    low_mfu: ("MfuBelowFloor",),
    goodput_drop: ("MfuGoodputDrop",),
    throttle: ("MfuGpuThrottled", "MfuDropSudden"),
    straggler: ("MfuStraggler", "MfuDropSudden"),
    mild_throttle: ("MfuGpuThrottledWarning",),
    mild_straggler: ("MfuStragglerWarning",),
    doubtful_xid: ("MfuGpuFaultWarning",),
    stall: ("MfuRunStalled",),
    rank_lost: ("MfuRankLost",),
    gpu_lost: ("MfuGpuLost", "MfuRankLost"),
    gpu_fault: ("MfuGpuFault",),
    link_degraded: ("MfuLinkDegraded",),
    fp8_fallback: ("MfuPrecisionFallback", "MfuDropSudden"),
    waiting_for("input"): ("MfuInputWait", "MfuDropSudden"),
    waiting_for("gc"): ("MfuGcPauses", "MfuDropSudden"),
    waiting_for("compile"): ("MfuRecompiling", "MfuDropSudden"),
    waiting_for("cpu"): ("MfuCpuStarved", "MfuDropSudden"),
    skipped_updates: ("MfuUpdatesSkipped",),
    leak: ("MfuMemoryGrowth",),
    implausible: ("MfuImplausible",),
    nodes_gone: ("MfuRanksUnreachable",),
}
NAMING_A_GPU = ("MfuGpuThrottled", "MfuStraggler", "MfuRunStalled", "MfuRankLost", "MfuGpuLost")
NAMING_A_GPU += ("MfuGpuFault", "MfuLinkDegraded")
