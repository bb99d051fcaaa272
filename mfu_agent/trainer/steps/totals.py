"""Adds up one rank's steps, and writes the sums to the channel at each step."""

from __future__ import annotations

from typing import Any

from mfu_agent.trainer.link.agent_link import AgentLink
from mfu_agent.trainer.work.repeats import StepCount


class RunningTotals:
    """The sums that `StepTotals` describes."""

    def __init__(self) -> None:
        self.steps = 0
        self.replica_excess_flops = 0.0
        self._tokens = self._padding_tokens = self._seconds = self._counted_seconds = 0.0
        self._linear_flops = self._score_flops = 0.0
        self.is_holding = False  # The sums are kept from the channel until `release`.
        self._held: Any = None

    def release(self, link: AgentLink) -> None:
        held, self._held, self.is_holding = self._held, None, False
        if held is not None:
            link.channel.write_step(held)

    def add_step(
        self,
        link: AgentLink,
        tokens: float,
        seconds: float,
        count: StepCount,
        ended_at: float,
        is_slowed: bool,
    ) -> None:
        linear_flops, score_flops, counted_seconds, padding_tokens = count
        timers = link.timers
        # No call comes between these lines, so no signal handler's exception can either.
        self.steps += 1
        self._tokens += tokens
        self._seconds += seconds
        self._counted_seconds += counted_seconds
        self._linear_flops += linear_flops
        self._score_flops += score_flops
        self._padding_tokens += padding_tokens
        sums = (
            self.steps,
            self._tokens,
            self._seconds,
            self._counted_seconds,
            self._linear_flops,
            self._score_flops,
            ended_at,
            link.phases.packed_seconds,
            self._padding_tokens,
            timers.packed_waits,
            is_slowed,
            self.replica_excess_flops,
            timers.parts.skips.count,
            timers.packed_parts,
            timers.packed_windows,
        )
        if self.is_holding:
            self._held = sums
        else:
            link.channel.write_step(sums)
