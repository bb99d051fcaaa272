"""Streams reports to the aggregator, and connects again whenever it must."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import grpc

from mfu_agent.wire import pb
from mfu_agent.wire.connection import REFUSAL_STATUS, call_metadata, open_channel, report_method
from mfu_agent.wire.credentials import ClientCredentials

_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 15.0
_ACK_TIMEOUT_SECONDS = 30.0
# Any other status may pass: gRPC says INTERNAL or UNKNOWN of a connection that breaks in mid-write.
_REFUSALS = {*REFUSAL_STATUS.values(), grpc.StatusCode.UNIMPLEMENTED} - {grpc.StatusCode.ABORTED}


def backoff_seconds(failures: int, interval_seconds: float) -> float:
    """Doubles with each failure. Large fleets, which report seldom, start slower."""
    first = max(_FIRST_BACKOFF_SECONDS, interval_seconds - 1)
    return min(first * 2.0 ** min(failures, 16), _MAX_BACKOFF_SECONDS) * random.uniform(0.2, 1.0)


class Uplink:
    """Holds only the newest report: it has all that the earlier ones had."""

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: ClientCredentials,
        identify: Callable[[], pb.Identity],
        acknowledged: pb.Totals,
        on_response: Callable[[pb.ReportResponse, pb.Totals], None],
    ) -> None:
        """`addresses` are tried in turn. `on_response` runs on the uplink's thread."""
        self.interval_seconds = 1.0
        self.problem = ""  # Why the last connection failed, until one works.
        self.refused = False  # That was the aggregator's own decision.
        self.failing_since: float | None = time.monotonic()
        self._addresses, self._credentials = addresses, credentials
        self._identify, self._acknowledged, self._on_response = identify, acknowledged, on_response
        self._changed = threading.Condition()
        self._newest: tuple[pb.ReportRequest, float] | None = None
        self._sent_at: float | None = None  # Of the report whose answer is awaited.
        self._acknowledged_sequence = 0
        self._call: Any = None
        self._hurry = threading.Event()
        self._closed = False
        threading.Thread(target=self._run, name="uplink", daemon=True).start()

    def send(self, report: pb.ReportRequest) -> None:
        now = time.monotonic()
        with self._changed:
            self._newest = (report, now)
            self._changed.notify_all()
        if now - (self._sent_at or now) > _ACK_TIMEOUT_SECONDS:
            self._call.cancel()

    def flush(self, seconds: float) -> bool:
        """Waits for the newest report's acknowledgement, retrying fast meanwhile."""
        self._hurry.set()
        with self._changed:
            wanted = self._newest[0].sequence if self._newest else 0
            return self._changed.wait_for(lambda: self._acknowledged_sequence >= wanted, seconds)

    def close(self) -> None:
        self._closed = True
        self._hurry.set()
        if self._call is not None:
            self._call.cancel()

    def _run(self) -> None:
        failures = 0
        while not self._closed:
            problems: list[tuple[bool, int, str]] = []
            for address in self._addresses:
                answered, problem, refused = self._converse(address)
                problems.append((not refused, len(problems), problem))
                if answered:
                    failures = 0
                    break
            unreachable, _, self.problem = min(problems)
            self.refused = not unreachable
            self.failing_since = self.failing_since or time.monotonic()
            if self._hurry.wait(backoff_seconds(failures, self.interval_seconds)):
                time.sleep(random.uniform(0.1, 0.3))
            failures += 1

    def _converse(self, address: str) -> tuple[bool, str, bool]:
        """One stream, until it ends: whether it was answered, why it ended, and if by refusal."""
        requests: SimpleQueue[pb.ReportRequest | None] = SimpleQueue()
        answered: pb.ReportRequest | None = None
        # A new channel each time, so that gRPC's own backoff doesn't add to ours.
        channel, metadata = (
            open_channel(address, self._credentials),
            call_metadata(self._credentials),
        )
        try:
            self._call = report_method(channel)(iter(requests.get, None), metadata=metadata)
            self._call.add_callback(self._wake)
            # One report, one answer. Waiting for an answer that is not due would poll at 10 Hz.
            while True:
                newest = self._wait_for_news(answered.sequence if answered else 0)
                if newest is not None:
                    requests.put(self._make_request(*newest, answered))
                self._sent_at = time.monotonic()
                response = next(self._call, None)
                self._sent_at = None
                if response is None or newest is None:
                    return answered is not None, "it closed the stream", False
                answered = newest[0]
                self._accept(response, answered)
        except grpc.RpcError as error:
            return answered is not None, *describe_error(error)
        finally:
            self._sent_at = None
            requests.put(None)
            channel.close()

    def _wait_for_news(self, sequence: int) -> tuple[pb.ReportRequest, float] | None:
        """A report after `sequence`, and when it was made. None if the stream ends first."""
        with self._changed:
            while self._call.is_active():
                if self._newest is not None and self._newest[0].sequence > sequence:
                    return self._newest
                self._changed.wait(_ACK_TIMEOUT_SECONDS)
        return None

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _make_request(
        self, report: pb.ReportRequest, made: float, before: pb.ReportRequest | None
    ) -> pb.ReportRequest:
        request = pb.ReportRequest()
        request.CopyFrom(report)
        _age(request, time.monotonic() - made)
        if before is None:
            request.identity.CopyFrom(self._identify())
            request.acknowledged.CopyFrom(self._acknowledged)
        elif report.profile == before.profile:
            request.ClearField("profile")
        return request

    def _accept(self, response: pb.ReportResponse, report: pb.ReportRequest) -> None:
        self.problem, self.refused, self.failing_since = "", False, None
        if 0 < response.interval_seconds <= 300:
            self.interval_seconds = response.interval_seconds
        self._acknowledged = report.totals
        self._on_response(response, report.totals)
        self._acknowledged_sequence = report.sequence
        self._wake()


def describe_error(error: Any) -> tuple[str, bool]:
    """A gRPC error in a few words, and whether the aggregator itself refused."""
    code, details = error.code(), error.details() or ""
    if code == grpc.StatusCode.UNAVAILABLE:
        return details.rpartition("last error: ")[2].removeprefix("UNKNOWN: "), False
    if code in (grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED):
        return "it does not answer", False
    return f"{code.name}: {details}", code in _REFUSALS


def _age(request: pb.ReportRequest, seconds: float) -> None:
    """A report may have waited for a connection, and its ages count to when it is sent."""
    request.activity.step_age_seconds += seconds
    request.activity.quiet_seconds += seconds
    if request.activity.HasField("signal_age_seconds"):
        request.activity.signal_age_seconds += seconds
    if request.HasField("ending"):
        request.ending.age_seconds += seconds
