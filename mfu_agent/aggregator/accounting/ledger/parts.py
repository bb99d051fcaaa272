"""Books the parts of an attempt's steps, and tells the exchange of gradients from a late rank.

No rank can finish an exchange before the last has joined it. So the shortest wait in a step is the
exchange itself, and the rank that waits least shows what a step's time is spent on.
"""

from __future__ import annotations

import math
from operator import add

from mfu_agent.aggregator.model.listed_steps import PartSums
from mfu_agent.aggregator.model.rank import Rank

_FADING = 0.8  # Of a rank's recent parts, at each of its reports.
_MAX_KEPT_STEPS = 4096
_NOTHING = PartSums()


class PartAccounts:
    def __init__(self) -> None:
        self.recent: dict[int, PartSums] = {}  # By rank, as are the next three.
        self.whole: dict[int, PartSums] = {}
        self._booked: dict[int, PartSums] = {}  # `whole` at the last booking.
        self._newest_steps: dict[int, int] = {}  # Of those whose wait for gradients is known.
        self._shortest: dict[int, float] = {}  # By step: the shortest wait for gradients,
        self._ranks: dict[int, int] = {}  # and how many ranks have reported theirs.

    def add(self, rank: Rank) -> None:
        """Takes one rank's report, as it arrives. It may repeat steps, which spoils no mean."""
        listed, number = rank.recent_steps, rank.number
        if listed is None or (parts := listed.parts) is None:
            return
        faded = [seconds * _FADING for seconds in self.recent.get(number, _NOTHING)]
        self.recent[number] = PartSums(*map(add, faded, parts))
        self.whole[number] = PartSums(*map(add, self.whole.get(number, _NOTHING), parts))
        shortest, ranks, newest = self._shortest, self._ranks, self._newest_steps.get(number, 0)
        new = [sync for sync in listed.gradient_syncs if sync[0] > newest]
        self._newest_steps[number] = max(new)[0] if new else newest
        for step, seconds in new if len(ranks) < _MAX_KEPT_STEPS else ():
            ranks[step] = ranks.get(step, 0) + 1
            if seconds < shortest.get(step, math.inf):
                shortest[step] = seconds

    def book(self) -> tuple[PartSums, float]:
        """The parts since the last booking, and the seconds that a step's exchange takes."""
        if not self.recent:
            return _NOTHING, 0.0
        number = min(self.recent, key=lambda rank: self.recent[rank].mean("gradient_sync"))
        parts = self.whole[number].since(self._booked.get(number, _NOTHING))
        self._booked = dict(self.whole)
        complete = [step for step, count in self._ranks.items() if count >= len(self.recent)]
        waits = [self._shortest[step] for step in complete]
        oldest = max(complete) if complete else max(self._ranks, default=0) - _MAX_KEPT_STEPS // 2
        for step in [step for step in self._ranks if step <= oldest]:
            del self._ranks[step], self._shortest[step]
        if not waits:  # Very quick steps are not all listed, so ranks may have none in common.
            return parts, self.recent[number].mean("gradient_sync")
        return parts, sum(waits) / len(waits)
