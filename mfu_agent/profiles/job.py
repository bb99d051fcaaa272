"""Adds the ranks' accounts up into the job's, from the peak down to the products' useful work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import mean

from mfu_agent.devices import Catalogue
from mfu_agent.profiles.account.kernel_names import PRODUCTS
from mfu_agent.profiles.account.parts import ACCOUNT
from mfu_agent.profiles.account.rank import Amount, RankAccount, Work
from mfu_agent.profiles.communication import compare_ranks
from mfu_agent.profiles.rates import Rates


class JobAccount:
    """Its times are in microseconds, summed over the ranks' periods."""

    def __init__(self, accounts: Sequence[RankAccount], catalogue: Catalogue) -> None:
        self.ranks, self.gpu = accounts, accounts[0].gpu
        self.device = catalogue.find(self.gpu.name)
        self.time = sum(one.period.end - one.period.start for one in accounts)
        self.frameworks = tuple(dict.fromkeys(name for one in accounts for name in one.frameworks))
        self.communication = compare_ranks(accounts)
        self.late_ranks = self.communication.late_ranks(accounts)
        self.work = defaultdict[Work, Amount](Amount)
        idle = defaultdict[tuple[str, str], float](float)
        for one in accounts:
            for place, time in one.idle.items():
                idle[place] += time
            for key, amount in one.work.items():
                self.work[key].add(amount)
        self.idle = dict(sorted(idle.items(), key=lambda pair: -pair[1]))
        self.rates = Rates(self.work, self.device)
        self.by_rank = {one.file.rank: self._split(one) for one in accounts}
        self.parts = {name: sum(own[name] for own in self.by_rank.values()) for name, *_ in ACCOUNT}

    @property
    def step_seconds(self) -> float | None:
        periods = [one.period for one in self.ranks]
        if not all(period.steps for period in periods):
            return None
        return mean((period.end - period.start) / (period.steps or 1) for period in periods) / 1e6

    def per_step(self, count: float) -> float | None:
        """Of one rank, from a count over all."""
        steps = sum(one.period.steps or 0 for one in self.ranks)
        return count / steps if self.step_seconds else None

    def _split(self, account: RankAccount) -> dict[str, float]:
        parts = {name: 0.0 for name, *_ in ACCOUNT}
        for (cause, _), time in account.idle.items():
            parts[cause] += time
        for name, time in self.communication.parts[account.file.rank].items():
            parts[name] += time
        parts["copies"] = account.parts["copies"]
        for key, amount in account.work.items():
            if key.part not in PRODUCTS:
                parts[key.part] += amount.time
            elif (useful := self.rates.time_at_peak(key, amount)) is None:
                parts["unrated"] += amount.time
            else:
                parts["useful"] += useful
                parts["below_peak"] += amount.time - useful
        return parts
