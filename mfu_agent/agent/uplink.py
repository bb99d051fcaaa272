"""Streams reports to the aggregator, and reconnects after any error."""

from __future__ import annotations

import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

import grpc

from mfu_agent.wire import pb
from mfu_agent.wire.connection import REFUSAL_STATUS, call_metadata, open_channel, report_method
from mfu_agent.wire.credentials import ClientCredentials

log = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 15.0
_ACK_TIMEOUT_SECONDS = 30.0
_MAX_INTERVAL_SECONDS = 300.0
# Other statuses may be temporary: a connection that breaks mid-write gives INTERNAL or UNKNOWN.
_REFUSALS = {*REFUSAL_STATUS.values(), grpc.StatusCode.UNIMPLEMENTED} - {grpc.StatusCode.ABORTED}


def backoff_seconds(failures: int, interval_seconds: float) -> float:
    """The wait doubles with each failure, and starts longer in fleets that report seldom."""
    first = max(_FIRST_BACKOFF_SECONDS, interval_seconds - 1)
    return min(first * 2.0 ** min(failures, 16), _MAX_BACKOFF_SECONDS) * random.uniform(0.2, 1.0)


class StreamEnd(NamedTuple):
    """Why a stream ended."""

    problem: str
    refused: bool = False  # The aggregator was reached, and turned the agent away.


class _QueuedReport(NamedTuple):
    report: pb.ReportRequest
    queued_at: float


class Uplink:
    """Keeps only the newest report, whose totals include those of every earlier report."""

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: Callable[[], ClientCredentials],
        identify: Callable[[], pb.Identity],
        acknowledged: pb.Totals,
        on_response: Callable[[pb.ReportResponse, pb.Totals], None],
    ) -> None:
        """`addresses` are tried in turn. `on_response` runs on the uplink's thread."""
        self.interval_seconds = 1.0
        self.problem = ""  # Why the last connection failed, until one works.
        self.refused = False  # Whether that failure was the aggregator's refusal.
        self.failing_since: float | None = time.monotonic()
        self._addresses, self._credentials = addresses, credentials
        self._identify, self._acknowledged, self._on_response = identify, acknowledged, on_response
        self._changed = threading.Condition()
        self._newest: _QueuedReport | None = None
        self._sent_at: float | None = None  # Set while an answer is awaited.
        self._failures = 0  # Rounds of connections since the last answer.
        self._acknowledged_sequence = 0
        self._answered = False  # Whether the current stream has had an answer.
        self._call: Any = None
        self._hurry = threading.Event()
        self._closed = False
        threading.Thread(target=self._run, name="uplink", daemon=True).start()

    def send(self, report: pb.ReportRequest) -> None:
        now = time.monotonic()
        with self._changed:
            self._newest = _QueuedReport(report, now)
            self._changed.notify_all()
        if now - (self._sent_at or now) > _ACK_TIMEOUT_SECONDS:
            self._call.cancel()

    def flush(self, seconds: float) -> bool:
        """Waits for the newest report's acknowledgement, retrying fast meanwhile."""
        self._hurry.set()
        with self._changed:
            wanted = self._newest.report.sequence if self._newest else 0
            return self._changed.wait_for(lambda: self._acknowledged_sequence >= wanted, seconds)

    def close(self) -> None:
        self._closed = True
        self._hurry.set()
        if self._call is not None:
            self._call.cancel()

    def _run(self) -> None:
        while not self._closed:
            failure = self._try_addresses()
            self.problem, self.refused = failure
            self.failing_since = self.failing_since or time.monotonic()
            if self._hurry.wait(backoff_seconds(self._failures, self.interval_seconds)):
                time.sleep(random.uniform(0.1, 0.3))
            self._failures += 1

    def _try_addresses(self) -> StreamEnd:
        """Streams to the first address that answers. Returns any refusal, or the first failure."""
        failures = []
        for address in self._addresses:
            self._answered = False
            try:
                self._stream_reports(address)
                failures.append(StreamEnd("it closed the stream"))
            except grpc.RpcError as error:
                failures.append(describe_error(error))
            except Exception as error:  # If this thread ended, the rank would never report again.
                log.debug("Sending a report failed", exc_info=True)
                failures.append(StreamEnd(f"the agent had an internal error, {error!r}"))
            if self._answered:
                break
        return max(failures, key=lambda failure: failure.refused)

    def _stream_reports(self, address: str) -> None:
        """Sends reports on one stream until the stream ends."""
        requests: SimpleQueue[pb.ReportRequest | None] = SimpleQueue()
        previous: pb.ReportRequest | None = None
        # A new channel each time, so that gRPC's own backoff doesn't add to ours.
        with open_channel(address, credentials := self._credentials()) as channel:
            try:
                metadata = call_metadata(credentials)
                self._call = report_method(channel)(iter(requests.get, None), metadata=metadata)
                self._call.add_callback(self._wake)
                # An answer is read only after a report is sent: gRPC polls at 10 Hz while it waits.
                while True:
                    queued = self._wait_for_report(after=previous.sequence if previous else 0)
                    if queued is not None:
                        requests.put(self._make_request(queued, previous))
                    self._sent_at = time.monotonic()
                    response = next(self._call, None)
                    self._sent_at = None
                    if response is None or queued is None:
                        return
                    previous = queued.report
                    self._accept(response, previous)
            finally:
                self._sent_at = None
                requests.put(None)

    def _wait_for_report(self, after: int) -> _QueuedReport | None:
        """The first report with a higher sequence number, or None if the stream ends first."""
        with self._changed:
            while self._call.is_active():
                if self._newest is not None and self._newest.report.sequence > after:
                    return self._newest
                self._changed.wait(_ACK_TIMEOUT_SECONDS)
        return None

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _make_request(
        self, queued: _QueuedReport, previous: pb.ReportRequest | None
    ) -> pb.ReportRequest:
        request = pb.ReportRequest()
        request.CopyFrom(queued.report)
        _add_queueing_time(request, time.monotonic() - queued.queued_at)
        if previous is None:
            request.identity.CopyFrom(self._identify())
            request.acknowledged.CopyFrom(self._acknowledged)
        elif request.profile == previous.profile:
            request.ClearField("profile")
        if previous is not None and request.HasField("pause"):
            leave_out_sent_stacks(request.pause, previous.pause)
            if request.collectives == previous.collectives:
                request.ClearField("collectives")
        return request

    def _accept(self, response: pb.ReportResponse, report: pb.ReportRequest) -> None:
        self._answered, self._acknowledged = True, report.totals
        if 0 < response.interval_seconds <= _MAX_INTERVAL_SECONDS:
            self.interval_seconds = response.interval_seconds
        try:
            self._on_response(response, report.totals)
            self.problem, self.refused, self.failing_since, self._failures = "", False, None, 0
        finally:  # The report was delivered, even if the callback failed.
            self._acknowledged_sequence = report.sequence
            self._wake()


def describe_error(error: Any) -> StreamEnd:
    """Puts a gRPC error in a few words."""
    code, details = error.code(), error.details() or ""
    if code == grpc.StatusCode.UNAVAILABLE:
        return StreamEnd(details.rpartition("last error: ")[2].removeprefix("UNKNOWN: "))
    if code in (grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED):
        return StreamEnd("it does not answer")
    return StreamEnd(f"{code.name}: {details}", refused=code in _REFUSALS)


def leave_out_sent_stacks(pause: pb.Pause, previous: pb.Pause) -> None:
    if previous.stack == pause.stack and previous.worker_stack == pause.worker_stack:
        pause.ClearField("stack")
        pause.ClearField("worker_stack")


def _add_queueing_time(request: pb.ReportRequest, seconds: float) -> None:
    """A report may have waited for a connection, and its ages must include that wait."""
    request.activity.step_age_seconds += seconds
    request.activity.quiet_seconds += seconds
    if request.activity.HasField("signal_age_seconds"):
        request.activity.signal_age_seconds += seconds
    if request.HasField("ending"):
        request.ending.age_seconds += seconds
    for event in request.hardware_events:
        event.age_seconds += seconds
