"""Finds the line that keeps the GPU waiting outside the model, and checks the wait from outside."""

from __future__ import annotations

import linecache
import math
import re
from array import array
from collections import Counter, deque
from collections.abc import Sequence
from statistics import fmean, stdev

from mfu_agent.agent.host.background import Background
from mfu_agent.agent.host.job import clean
from mfu_agent.agent.stacks import frames, py_spy
from mfu_agent.agent.stacks.py_spy import RawFrame, Stay
from mfu_agent.channel.messages import RankSetup, StepTotals
from mfu_agent.settings.table import STACKS
from mfu_agent.wire import pb

_LEAST_REPORTED_RATIO = 0.01  # Nearly every loop waits a little, which is not worth a list.
_LEAST_SAMPLED_RATIO = 0.03
_WATCHED_SECONDS = 2.0  # The wait must go on for this long before the stack is sampled.
_SHORTEST_SAMPLING, _LONGEST_SAMPLING = 3, 48  # Seconds. Rare waits need a longer look.
_FIRST_REST, _LONGEST_REST = 60.0, 900.0  # Seconds between two samplings.
_SAMPLES, _LEAST_SAMPLES = 300, 4
_TOO_SHORT = "each wait is too short, or too rare, to catch"
# On a GPU, these wait for work that was queued outside the model, such as an average of weights.
_SYNC_CALL = re.compile(r"\.(item|cpu|tolist|synchronize|wait)\(")
_SYNC_FUNCTIONS = ("item", "synchronize", "__format__", "__repr__")


class HostCodeWatch:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._line, self._problem = "", "" if STACKS.read() else f"{STACKS} turns stacks off"
        self._windows: deque[tuple[float, float]] = deque(maxlen=4096)
        self._busy_ratios: deque[float] = deque(maxlen=6)
        self._own_ratio = 1.0  # The share of the wait that is no collective and no sync.
        self._waiting_since: float | None = None
        self._due_at = -math.inf if STACKS.read() else math.inf
        self._seconds, self._rest_seconds = _SHORTEST_SAMPLING, _FIRST_REST
        self._background = Background("the trainer's stack")

    def see_steps(self, records: Sequence[StepTotals]) -> None:
        for record in records:
            times = array("d", record.idle_windows)
            windows = zip(times[::2], times[1::2], strict=True)
            self._windows.extend((start, end) for start, end in windows if end)

    def see_gpu(self, busy_ratio: float | None) -> None:
        if busy_ratio is not None:
            self._busy_ratios.append(busy_ratio)

    def fill(self, report: pb.ReportRequest, setup: RankSetup, now: float) -> None:
        """Corrects the report's waits for the host's code, and adds their line."""
        recent = report.recent_steps
        if recent.step_seconds:
            waits = [wait for wait in recent.waits if wait.name == "host"]
            interval = fmean(recent.step_seconds) + max(fmean(recent.gap_seconds), 0.0)
            share = sum(wait.mean_seconds for wait in waits) / interval
            self._follow(share, interval, setup, now)
            most = self._most_idle_ratio() if setup.waits.uses_gpu else 1.0
            scale = min(self._own_ratio, most / share) if share else 0.0
            for wait in waits:
                wait.mean_seconds *= scale
                wait.seconds[:] = [seconds * scale for seconds in wait.seconds]
                if share * scale < _LEAST_REPORTED_RATIO:
                    recent.waits.remove(wait)
        report.profile.waits.host_line = clean(self._line)
        report.profile.waits.host_line_problem = "" if self._line else self._problem

    def _most_idle_ratio(self) -> float:
        """CUDA's events can't tell idling from work outside the model. The driver can, roughly."""
        ratios = self._busy_ratios
        if len(ratios) < 2:
            return 1.0
        return 1 - fmean(ratios) + 2 * stdev(ratios) / math.sqrt(len(ratios))

    def _follow(self, share: float, interval: float, setup: RankSetup, now: float) -> None:
        if share < _LEAST_SAMPLED_RATIO:
            return
        self._waiting_since = self._waiting_since or now
        if now >= max(self._due_at, self._waiting_since + _WATCHED_SECONDS):
            seconds = min(max(self._seconds, math.ceil(2 * interval)), _LONGEST_SAMPLING)
            self._due_at = math.inf
            self._background.start(lambda: self._sample(seconds, setup, now))

    def _sample(self, seconds: int, setup: RankSetup, began_at: float) -> None:
        rate = max(_SAMPLES // seconds, 20)
        try:
            stays = py_spy.sample_thread(self._pid, setup.thread.ident, seconds, rate)
        except py_spy.StackError as error:
            self._problem, self._due_at = str(error), began_at + _FIRST_REST
            return
        weights = weigh_stacks(stays, list(self._windows))
        if weights.total() * rate < _LEAST_SAMPLES and seconds < _LONGEST_SAMPLING:
            self._problem, self._seconds, self._due_at = _TOO_SHORT, 2 * seconds, began_at
            return
        self._due_at = began_at + seconds + self._rest_seconds
        self._rest_seconds = min(2 * self._rest_seconds, _LONGEST_REST)
        if weights.total() * rate >= _LEAST_SAMPLES:
            uses_gpu = setup.waits.uses_gpu
            own = Counter({s: w for s, w in weights.items() if not _waits_for_others(s, uses_gpu)})
            self._own_ratio, self._line = own.total() / weights.total(), name_line(own)


Stacks = Counter[tuple[RawFrame, ...]]  # Seconds, by stack.


def weigh_stacks(stays: Sequence[Stay], windows: Sequence[tuple[float, float]]) -> Stacks:
    """Only the time inside the windows counts. A loader's has a cause of its own."""
    weights: Stacks = Counter()
    windows = [window for window in windows if stays and window[1] > stays[0].start]
    for start, end, stack in stays:
        seconds = sum(max(min(end, last) - max(start, first), 0.0) for first, last in windows)
        if seconds and stack and not frames.is_in_loader(stack):
            weights[stack] += seconds  # type: ignore[assignment]
    return weights


def _waits_for_others(stack: Sequence[RawFrame], uses_gpu: bool) -> bool:
    innermost = stack[0]
    if "torch/distributed/" in innermost.path or frames.make_stack(stack).collective:
        return True
    source = linecache.getline(innermost.path, innermost.line).partition("#")[0]
    function = innermost.function.rpartition(".")[2]
    return uses_gpu and bool(function in _SYNC_FUNCTIONS or _SYNC_CALL.search(source))


def name_line(weights: Stacks) -> str:
    """The user's line that takes the most time, with its caller and the library that it is in."""
    by_line: dict[str, Counter[str]] = {}
    for stack, seconds in weights.items():
        known = [f for f in frames.make_stack(stack).frames if f.origin != pb.FRAME_ORIGIN_RUNTIME]
        own = [frame for frame in known if frame.origin == pb.FRAME_ORIGIN_USER] or known[:1]
        if own:
            inside = f", in {_word(known[0])}" if known[0] != own[0] else ""
            caller = f", called from {own[1].file}:{own[1].line}" if own[1:] and not inside else ""
            by_line.setdefault(_word(own[0]), Counter())[inside + caller] += seconds
    if not by_line:
        return ""
    line = max(by_line, key=lambda name: by_line[name].total())
    share = by_line[line].total() / weights.total()
    part = "" if share > 0.75 else f", for {share:.0%} of that time"
    return f"{line}{by_line[line].most_common(1)[0][0]}{part}"


def _word(frame: pb.Frame) -> str:
    function = "" if frame.function == "<module>" else f" ({frame.function})"
    return f"{frame.file}:{frame.line}{function}"
