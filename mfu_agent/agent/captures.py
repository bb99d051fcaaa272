"""Follows a capture of torch.profiler: it has the traces explained, and times the steps after."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from statistics import median, quantiles

from mfu_agent.agent import traces
from mfu_agent.agent.host.job import Job, clean
from mfu_agent.channel.memory import Channel
from mfu_agent.channel.messages import CaptureResult, CaptureState, StepTotals
from mfu_agent.masking import mask_text
from mfu_agent.settings.table import PROFILE
from mfu_agent.wire import pb
from mfu_agent.wire.vocabulary import MAX_REASON_LENGTH
from mfu_agent.wording.verdict import word_aftermath, word_items

log = logging.getLogger(__name__)

_COMPARED_STEPS, _LEAST_STEPS, _LEAST_SECONDS = 50, 3, 5.0
_LEAST_SLOWDOWN = 0.05


class CaptureWatch:
    def __init__(self, channel: Channel, job: Job) -> None:
        self._channel, self._job = channel, job
        self._placement = channel.setup.read().placement
        self._state = CaptureState(channel.capture_result.read().request)
        self._summary: pb.Capture | None = None  # Only the rank that explains its node has one.
        self._thread: threading.Thread | None = None
        self._last_step = StepTotals()
        self._intervals: deque[float] = deque(maxlen=_COMPARED_STEPS)  # Of steps not slowed.
        self._before: list[float] = []
        self._timed_until = 0.0
        self._is_timing = self._is_news = False

    def follow(
        self, records: Sequence[StepTotals], state: CaptureState, is_over: bool, now: float
    ) -> bool:
        """Is called at each tick. True if there is something new to report."""
        is_new = state.request not in (0, self._state.request)
        self._time_steps([one for one in records if not is_new or one.steps < state.first_step])
        if is_new:
            self._begin(state)
            self._time_steps([one for one in records if one.steps >= state.first_step])
        is_explained = self._summary is not None and not (self._thread and self._thread.is_alive())
        has_steps = len(self._intervals) >= _LEAST_STEPS and now > self._timed_until
        if self._is_timing and is_explained and (is_over or has_steps):
            self._conclude()
        is_news, self._is_news = self._is_news, False
        return is_news

    def fill(self, profile: pb.Profile) -> None:
        if self._summary is not None:
            profile.capture.CopyFrom(self._summary)

    def finish(self, seconds: float) -> bool:
        """Waits for an explanation that the end of the job has overtaken. True if there is one."""
        if self._thread is not None:
            self._thread.join(seconds)
        return self._is_timing and self._summary is not None

    def _time_steps(self, records: Sequence[StepTotals]) -> None:
        is_explaining = self._thread is not None and self._thread.is_alive()  # That takes CPU.
        for record in records:
            before, self._last_step = self._last_step, record
            if before.steps and not (record.is_slowed or is_explaining):
                steps = record.steps - before.steps
                self._intervals.append((record.ended_at - before.ended_at) / steps)

    def _begin(self, state: CaptureState) -> None:
        self._state = state
        if state.problem:
            return self._fail(state.problem)
        self._summary, self._is_timing = None, True
        self._before = list(self._intervals)
        self._intervals.clear()
        self._thread = threading.Thread(target=self._explain, args=(state,), daemon=True)
        self._thread.start()

    def _explain(self, state: CaptureState) -> None:
        job, placement = self._job, self._placement
        try:
            folder = traces.file_away(state.path, job.run, state.request, placement.rank)
            self._channel.capture_result.write(CaptureResult(state.request, folder))
            if placement.local_rank or (placement.local_rank is None and placement.rank):
                return
            found = traces.explain(folder, job.local_ranks)
        except (OSError, ValueError) as error:
            return self._fail(f"The traces can't be explained: {error}")
        self._timed_until = time.monotonic() + _LEAST_SECONDS
        self._summary = pb.Capture(
            first_step=state.first_step,
            steps=state.steps,
            ranks=len(found["ranks"]),
            folder=clean(folder),
            cost_seconds=state.cost_seconds,
            account={part["name"]: max(part["ratio"], 0.0) for part in found["account"]},
        )
        for item in found["verdict"]:
            advice = clean(mask_text(item["advice"]), MAX_REASON_LENGTH)
            self._summary.verdict.add(
                name=item["name"], label=item["label"], cost=item["cost"], advice=advice
            )
        self._is_news = True
        self._channel.capture_result.write(CaptureResult(state.request, folder, "", True))
        self._log(f"{word_items(found['verdict'])} `mfu-agent explain {folder}` has the rest.")

    def _conclude(self) -> None:
        summary, before, after = self._summary, self._before, list(self._intervals)
        assert summary is not None
        self._is_timing, self._is_news, slowdown = False, True, None
        if min(len(before), len(after)) >= _LEAST_STEPS:
            slowdown = median(after) / median(before) - 1
            is_clear = quantiles(after)[0] > quantiles(before)[-1]
            if not is_clear or slowdown <= _LEAST_SLOWDOWN:
                slowdown = 0.0
            summary.slowdown_ratio = slowdown
        aftermath = word_aftermath(summary.cost_seconds, slowdown)
        result = self._channel.capture_result.read()
        self._channel.capture_result.write(result._replace(aftermath=aftermath))
        self._log(aftermath)

    def _fail(self, problem: str) -> None:
        self._is_timing = False
        self._channel.capture_result.write(CaptureResult(self._state.request, problem=problem))
        self._log(problem)

    def _log(self, text: str) -> None:
        """`mfu-agent profile` prints for itself, and leaves the job's log as it is."""
        if self._placement.rank == 0 and self._state.request == PROFILE.read():
            log.warning("Profile at step %d: %s", self._state.request, text.strip())
