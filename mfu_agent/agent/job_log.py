"""The few lines that an agent writes to the job's log. Each comes once, even across restarts."""

from __future__ import annotations

import logging
import threading
import time
import zlib

from mfu_agent.agent.host.job import clean
from mfu_agent.agent.saved_state import SavedState
from mfu_agent.agent.uplink import Uplink
from mfu_agent.channel.messages import RankSetup
from mfu_agent.wire.vocabulary import MAX_REASON_LENGTH

log = logging.getLogger(__name__)

_MAX_LINES = 20
_RANK_ZERO_SECONDS = 60.0  # For rank 0 to start the job's own aggregator.


class JobLog:
    def __init__(self, setup: RankSetup, state: SavedState) -> None:
        self._placement, self._has_address, self._state = (
            setup.placement,
            bool(setup.address),
            state,
        )
        self._announcing: threading.Thread | None = None

    def announce(self, run: str, address: str) -> None:
        if self._is_first_mention("address"):
            # Reports must go on if the job's stderr is a full pipe.
            line = ("run %s is reported to %s", run, address)
            self._announcing = threading.Thread(target=log.info, args=line, daemon=True)
            self._announcing.start()

    def summarise(self, summary: str) -> None:
        if self._announcing:
            self._announcing.join(0.1)
        summary = clean(summary, MAX_REASON_LENGTH)
        if summary and self._is_first_mention(f"summary {zlib.crc32(summary.encode())}"):
            log.info("%s", summary)

    def warn_once(self, key: str, message: str) -> None:
        if message and self._is_first_mention(key):
            log.warning("%s", message)

    def warn_unreachable(self, address: str, uplink: Uplink, outcome: str) -> None:
        problem, placement = uplink.problem or "it does not answer", self._placement
        if placement.rank == 0:
            self.warn_once(
                "uplink",
                f"The aggregator at {address} takes no reports ({problem}): check "
                f"MFU_AGENT_ADDRESS, or run `mfu-agent doctor`. {outcome}",
            )
        elif placement.rank == placement.world_size - 1 and not self._has_address:
            waited = time.monotonic() - (uplink.failing_since or time.monotonic())
            if waited > _RANK_ZERO_SECONDS and not self._state.value.acknowledged_totals:
                self.warn_once(
                    "uplink",
                    f"Rank 0 hosts no aggregator at {address} ({problem}): call mfu_agent.init "
                    "on rank 0 too, or set MFU_AGENT_ADDRESS.",
                )

    def _is_first_mention(self, key: str) -> bool:
        logged = self._state.value.logged_keys
        if key in logged or len(logged) >= _MAX_LINES:
            return False
        self._state.change(lambda state: state._replace(logged_keys=[*logged, key]))
        return True
