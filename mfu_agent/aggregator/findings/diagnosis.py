"""Runs the detectors on one attempt, and logs each finding as it opens and closes."""

from __future__ import annotations

import dataclasses
import logging
from collections import deque

from mfu_agent.aggregator.findings.detectors import absences, measurement
from mfu_agent.aggregator.findings.detectors.drops import DropDetector
from mfu_agent.aggregator.findings.detectors.precision import find_fallback
from mfu_agent.aggregator.findings.detectors.stall import StallDetector
from mfu_agent.aggregator.findings.detectors.straggler import StragglerDetector
from mfu_agent.aggregator.findings.detectors.throttle import Slow, ThrottleDetector
from mfu_agent.aggregator.findings.finding import Finding, Latch, Scene, duration
from mfu_agent.aggregator.findings.slow_hosts import SlowHosts
from mfu_agent.aggregator.findings.step_speed import Pace
from mfu_agent.aggregator.settings import Settings

log = logging.getLogger(__name__)

_JOIN_SECONDS = 20.0
_FALLBACK_SECONDS = 5.0


class Examiner:
    def __init__(self, settings: Settings) -> None:
        self.open: dict[tuple[str, str], Finding] = {}
        self.closed: deque[tuple[Finding, float]] = deque(maxlen=20)
        self.stalled = False
        self.throttled: dict[int, Slow] = {}
        self.waiting = 0.0  # The estimated share of step time spent waiting for the slowest GPU.
        self.drops = DropDetector(settings)
        self._pace = Pace()
        self._throttle, self._straggler = ThrottleDetector(settings), StragglerDetector(settings)
        self._hot_hosts = SlowHosts("throttled", settings)
        self._slow_hosts = SlowHosts("straggler", settings)
        self._stall = StallDetector(settings)
        self._doubts: Latch[str, Finding] = Latch(0.0, settings.clear_seconds)
        self._fallback: Latch[str, Finding] = Latch(_FALLBACK_SECONDS, settings.clear_seconds)
        self._first_step_at: float | None = None

    def examine(self, scene: Scene) -> None:
        now = scene.now
        if self._first_step_at is None and scene.census.stepped:
            self._first_step_at = now
        waited = now - (now if self._first_step_at is None else self._first_step_at)
        settled = bool(scene.verdict) or waited > _JOIN_SECONDS + 2 * scene.interval_seconds
        found = absences.find_lost(scene) + measurement.find_unavailable(scene, settled)
        doubts = (measurement.find_implausible(scene), measurement.find_token_mismatch(scene))
        found += self._doubts.update({f.kind: f for f in doubts if f}, now).values()

        self.drops.follow(self._pace.follow(scene), now)
        stall = [] if scene.verdict else self._stall.find(scene, self._pace.usual_step_seconds())
        self.stalled, self.throttled = bool(stall), {}
        found += stall
        if not stall and not (scene.verdict and scene.verdict.first):
            found += absences.find_unheard(scene, settled)
        if not stall and not scene.verdict:
            found += self._find_slowness(scene)
            found += self.drops.find(found) if scene.census.running else []
        self._record(found, scene)

    def _find_slowness(self, scene: Scene) -> list[Finding]:
        self.throttled = self._throttle.find(scene)
        self._straggler.find(scene, self._throttle.latch.first_seen)
        found = self._hot_hosts.describe(self._throttle.latch, self._pace, scene.now)
        found += self._slow_hosts.describe(self._straggler.latch, self._pace, scene.now)
        measured = [c for c in (self._hot_hosts.cost, self._slow_hosts.cost) if c is not None]
        # Where all GPUs slow down together, none waits, whatever it costs.
        if self._slow_hosts.cost is None:
            measured = [min(cost, 1.5 * self._throttle.clock_wait) for cost in measured]
        self.waiting = max(measured, default=self._throttle.clock_wait)
        fallback = find_fallback(scene)
        return [
            *found,
            *self._fallback.update({"": fallback} if fallback else {}, scene.now).values(),
        ]

    def _record(self, found: list[Finding], scene: Scene) -> None:
        before, self.open = self.open, {}
        for finding in found:
            by_host = finding.kind in ("throttled", "straggler")
            key = (finding.kind, finding.hostname if by_host else "")
            old = before.pop(key, None)
            if old and by_host:
                finding = finding.continuing(old)
            opened_at = old.opened_at if old else scene.now
            self.open[key] = finding = dataclasses.replace(finding, opened_at=opened_at)
            renamed = old and finding.kind == "rank_lost" and old.ranks != finding.ranks
            if old is None or renamed or finding.order() < old.order()[:1]:
                log.log(
                    logging.INFO if finding.severity == "info" else logging.WARNING,
                    "run %s: %s (%s): %s",
                    *(scene.run, finding.kind, finding.severity, finding.message),
                    extra={"finding": finding},
                )
        for finding in before.values():
            self.closed.append((finding, scene.now))
            where = f" on {finding.hostname}" if finding.hostname else ""
            log.info(
                "run %s: %s%s closed after %s",
                *(scene.run, finding.kind, where, duration(scene.now - finding.opened_at)),
                extra={"finding": finding},
            )
