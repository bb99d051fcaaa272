"""Streams reports to the aggregator, and connects again whenever it must."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc

from mfu_agent.wire import pb
from mfu_agent.wire.connection import call_metadata, open_channel, report_method
from mfu_agent.wire.credentials import ClientCredentials

_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 15.0
_ACK_TIMEOUT_SECONDS = 30.0
_MAX_IN_FLIGHT = 4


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
        self._in_flight: dict[int, tuple[pb.Totals, float]] = {}
        self._acknowledged_sequence = 0
        self._call: Any = None
        self._stream = 0
        self._hurry = threading.Event()
        self._closed = False
        threading.Thread(target=self._run, name="uplink", daemon=True).start()

    def send(self, report: pb.ReportRequest) -> None:
        now = time.monotonic()
        with self._changed:
            self._newest = (report, now)
            self._changed.notify_all()
            overdue = any(now - sent > _ACK_TIMEOUT_SECONDS for _, sent in self._in_flight.values())
        if overdue and self._call is not None:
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
        answered = False
        # A new channel each time, so that gRPC's own backoff doesn't add to ours.
        channel = open_channel(address, self._credentials)
        try:
            requests = self._requests(self._stream)
            self._call = report_method(channel)(requests, metadata=call_metadata(self._credentials))
            for response in self._call:
                answered = True
                self._accept(response)
            return answered, "it closed the stream", False
        except grpc.RpcError as error:
            return answered, *describe_error(error)
        finally:
            with self._changed:
                self._stream += 1
                self._in_flight.clear()
                self._changed.notify_all()
            channel.close()

    def _accept(self, response: pb.ReportResponse) -> None:
        self.problem, self.refused, self.failing_since = "", False, None
        if 0 < response.interval_seconds <= 300:
            self.interval_seconds = response.interval_seconds
        with self._changed:
            held_back = len(self._in_flight) >= _MAX_IN_FLIGHT
            sent = self._in_flight.pop(response.sequence, None)
        if sent is not None:
            self._acknowledged = sent[0]
            self._on_response(response, sent[0])
            with self._changed:
                self._acknowledged_sequence = response.sequence
                if held_back or self._hurry.is_set():
                    self._changed.notify_all()

    def _requests(self, stream: int) -> Iterator[pb.ReportRequest]:
        sequence, profile = 0, None
        while True:
            with self._changed:
                while stream == self._stream and not self._has_news(sequence):
                    self._changed.wait()
                if stream != self._stream or self._newest is None:
                    return
                (report, made), now = self._newest, time.monotonic()
                self._in_flight[report.sequence] = (report.totals, now)
            request = pb.ReportRequest()
            request.CopyFrom(report)
            _age(request, now - made)
            if not sequence:
                request.identity.CopyFrom(self._identify())
                request.acknowledged.CopyFrom(self._acknowledged)
            elif report.profile == profile:
                request.ClearField("profile")
            sequence, profile = report.sequence, report.profile
            yield request

    def _has_news(self, sequence: int) -> bool:
        room = len(self._in_flight) < _MAX_IN_FLIGHT
        return room and self._newest is not None and self._newest[0].sequence > sequence


def describe_error(error: Any) -> tuple[str, bool]:
    """A gRPC error in a few words, and whether the aggregator itself refused."""
    code, details = error.code(), error.details() or ""
    if code == grpc.StatusCode.UNAVAILABLE:
        return details.rpartition("last error: ")[2].removeprefix("UNKNOWN: "), False
    if code in (grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED):
        return "it does not answer", False
    return f"{code.name}: {details}", code != grpc.StatusCode.ABORTED


def _age(request: pb.ReportRequest, seconds: float) -> None:
    """A report may have waited for a connection, and its ages count to when it is sent."""
    request.activity.step_age_seconds += seconds
    request.activity.quiet_seconds += seconds
    if request.activity.HasField("signal_age_seconds"):
        request.activity.signal_age_seconds += seconds
    if request.HasField("ending"):
        request.ending.age_seconds += seconds
