"""A synchronous job on a fake clock, whose ranks wait for things and may do unequal work."""

import random
import struct
from collections import Counter
from itertools import product

from mfu_agent.limits import TIMED_PARTS_FORMAT, WAIT_CAUSES, WAIT_PLACES
from mfu_agent.wire import pb
from tests.support.schedules import FLOPS_PER_SECOND_OF_WORK, Schedule


class Job(Schedule):
    def __init__(self, world=2, seed=0, **settings):
        self.rng = random.Random(seed)
        super().__init__(world, self.rng, **settings)
        self._waited = [Counter() for _ in self.ranks]

    def describe(self, number, **fields):
        """Changes one rank's profile, before its next report."""
        rank = self.ranks[number]
        rank.agent._profile.MergeFrom(pb.Profile(**fields))
        if rank.stream:
            self.bench.cluster.disconnect(rank.stream)
            rank.stream = None

    def train(self, seconds, work=0.1, waits=None, place="step", loads=None, busy=None):
        """`waits` gives {rank: {cause: seconds}} and `loads` each rank's share of `work`.

        Either may be a function of the step's number. `busy` overrides the time that work takes.
        """
        end = self.bench.now + seconds
        while self.bench.now < end:
            number = self.ranks[0].totals.steps + 1
            own = (waits(number) if callable(waits) else waits) or {}
            shares = (loads(number) if callable(loads) else loads) or [1] * self.world
            totals = {rank: sum(causes.values()) for rank, causes in own.items()}
            before = [rank.totals for rank in self.ranks]
            length = busy or work * max(shares)
            if place == "step":
                ends = ((busy or work * share) + totals.get(n, 0) for n, share in enumerate(shares))
                self.step(max(ends))
            else:
                name = "data" if place == "phase" else ""
                self.step(length, {rank: [(name, total)] for rank, total in totals.items()})
            for index, rank in enumerate(self.ranks):
                waited = self._waited[index]
                waited.update({(cause, place): s for cause, s in own.get(index, {}).items()})
                values = [waited[key] for key in product(WAIT_CAUSES, WAIT_PLACES)]
                flops = work * shares[index] * FLOPS_PER_SECOND_OF_WORK * self.world
                rank.records[-1] = rank.totals = rank.totals._replace(
                    wait_totals=struct.pack(f"={len(values)}d", *values),
                    linear_flops=before[index].linear_flops + flops,
                )
        return self

    def train_in_parts(self, seconds, passes, exchange=0.0, is_skipped=lambda number: False):
        """`passes` gives each rank's forward and backward seconds, from the step's number."""
        end = self.bench.now + seconds
        while self.bench.now < end:
            number, skips = self.ranks[0].totals.steps + 1, self.ranks[0].totals.skipped_updates
            own = passes(number)
            dt = max(map(sum, own)) + exchange
            self.step(dt, flops_seconds=0.1)
            for rank, (forward, backward) in zip(self.ranks, own, strict=True):
                parts = number, 1, dt, forward, backward, dt - forward - backward, 0.0
                rank.records[-1] = rank.totals = rank.totals._replace(
                    timed_parts=struct.pack(TIMED_PARTS_FORMAT, *parts),
                    skipped_updates=skips + is_skipped(number),
                )
        return self

    def findings(self):
        return {finding["kind"]: finding for finding in self.bench.run()["findings"]}

    def losses(self):
        losses = self.bench.run()["losses"]
        assert abs(sum(loss["ratio"] for loss in losses) - 1) < 1e-9
        assert min(loss["ratio"] for loss in losses) >= 0
        return {loss["phase"] or loss["part"]: loss["ratio"] for loss in losses}
