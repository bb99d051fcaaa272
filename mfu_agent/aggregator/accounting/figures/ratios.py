"""A run's ratios over some period, and the breakdown of what it loses."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from mfu_agent.aggregator.accounting.ledger.steady import SteadyPeriod
from mfu_agent.aggregator.accounting.ledger.timeline import ESTIMATED, Timeline
from mfu_agent.aggregator.model.sums import Sums, quotient
from mfu_agent.devices import PRECISIONS
from mfu_agent.wire import pb

MFUS = ("mfu", "mfu_datasheet", "mfu_bf16", "mfu_at_least")
_RATES = (*MFUS, "hfu", "goodput", "tokens_per_second")
HEADLINES = (*_RATES, "step_seconds")
_STEADY = (*MFUS, "tokens_per_second", "step_seconds")
_LOSS_LABELS = {
    "useful": "Model FLOPs",
    "recomputation": "Recomputation",
    "clocks": "Clocks under boost",
    "waiting": "Waiting for the slowest GPU",
    "input": "Waiting for input",
    "host": "Waiting for the loop's own code",
    "gradient_sync": "Exchanging gradients",
    "gc": "Garbage collection",
    "compile": "Compilation",
    "cpu": "Waiting for a CPU",
    "imbalance": "Uneven work",
    "bubble": "Pipeline bubble",
    "padding": "Padding",
    "rest": "Rest of the step",
    "gpu_idle": "GPU idle",
    "non_tensor": "Busy outside the tensor cores",
    "uncounted_tensor": "Tensor work beyond the count",
    "communication": "Other communication",
    "memory_bound": "Memory-bound kernels",
    "optimizer": "The optimizer",
    "other_kernels": "Other kernels",
    "below_peak": "Products below the peak",
    "between_steps": "Between steps",
    "overdue": "Waiting for an overdue step",
    "stalled": "Stalled",
}


@dataclass(frozen=True)
class Loss:
    part: str
    ratio: float
    phase: str = ""

    @property
    def label(self) -> str:
        return _LOSS_LABELS.get(self.part, self.phase)


@dataclass(frozen=True)
class Figures:
    """A run's ratios and rates. None means unknown."""

    mfu: float | None = None
    mfu_datasheet: float | None = None
    mfu_bf16: float | None = None
    mfu_at_least: float | None = None  # It stands in place of the others.
    hfu: float | None = None
    goodput: float | None = None
    tokens_per_second: float | None = None
    step_seconds: float | None = None
    of_peak: float | None = None  # MFU against the best peak known. It can't truly pass 1.
    precision: Mapping[str, float] = field(default_factory=dict)
    withheld: Mapping[str, float | None] = field(default_factory=dict)  # If they can't be true.

    def headlines(self) -> dict[str, float]:
        return {name: value for name in HEADLINES if (value := getattr(self, name)) is not None}

    @property
    def implausible(self) -> bool:
        return (self.of_peak or 0.0) > 1

    def without(self, names: Iterable[str]) -> Figures:
        return dataclasses.replace(self, **dict.fromkeys(names))  # type: ignore[arg-type]

    def believed(self) -> Figures:
        """An impossible MFU is withheld. Its finding says what it read."""
        withheld = {name: getattr(self, name) for name in (*MFUS, "hfu") if self.implausible}
        return dataclasses.replace(self.without(withheld), withheld=withheld) if withheld else self

    def stalled(self) -> Figures:
        zeros = {name: 0.0 for name in _RATES if getattr(self, name) is not None}
        return dataclasses.replace(self, **zeros)  # type: ignore[arg-type]


def compute_figures(
    sums: Sums, timeline: Timeline, token_share: float | None, precision_seen: bool
) -> Figures:
    """`token_share` is the part of the run whose tokens are known, or None if none are."""
    rate = quotient(sums.timed_tokens, sums.step_seconds)
    figures = Figures(
        mfu_bf16=quotient(*sums.pair("bf16")),
        goodput=timeline.goodput,
        tokens_per_second=None if rate is None or token_share is None else rate * token_share,
        step_seconds=quotient(timeline.step_seconds, timeline.steps),
    )
    flops = {name: getattr(sums, f"{name}_flops") for name in PRECISIONS}
    precision = {name: f / sum(flops.values()) for name, f in flops.items() if f > 0}
    if sums.available_at_least_flops > 0:  # One step that is a bound makes the period one.
        used = sums.used_at_least_flops + sums.used_datasheet_flops
        bound = quotient(used, sums.available_at_least_flops + sums.ceiling_flops)
        return dataclasses.replace(
            figures, mfu_bf16=None, mfu_at_least=bound, of_peak=bound, precision=precision
        )
    if not precision_seen or not sums.available_datasheet_flops:
        # No precision runs at more than 8 times the 16-bit rate.
        figures = dataclasses.replace(figures, of_peak=(figures.mfu_bf16 or 0.0) / 8)
    if not precision_seen:
        return figures
    mfu = quotient(*sums.pair("clock"))
    recomputed = quotient(sums.recomputed_flops, sums.used_datasheet_flops) or 0.0
    return dataclasses.replace(
        figures,
        mfu=mfu,
        mfu_datasheet=quotient(*sums.pair("datasheet")),
        hfu=None if mfu is None else mfu * (1 + recomputed),
        of_peak=mfu or quotient(sums.used_datasheet_flops, sums.ceiling_flops) or figures.of_peak,
        precision=precision,
    )


def describe_steady(
    period: SteadyPeriod, token_share: float | None, precision_seen: bool
) -> dict[str, float | None]:
    figures = compute_figures(period.sums, period.timeline, token_share, precision_seen).believed()
    described = {name: getattr(figures, name) for name in _STEADY}
    return {**described, "steps": period.timeline.steps, "spread": period.spread}


def busy_ratio(timeline: Timeline) -> float:
    """The share of step time that no measured cause has taken."""
    lost = sum(_lost_in(timeline, pb.WAIT_PLACE_STEP).values())
    return max(1 - lost / timeline.step_seconds, 0.0) if timeline.step_seconds > 0 else 1.0


def break_down(in_steps: list[Loss], timeline: Timeline, overdue_seconds: float) -> list[Loss]:
    """Splits the peak over wall time into parts that are never negative and add up to 1."""
    goodput = timeline.goodput
    if goodput is None:
        return []
    outside = _grant(_claims_outside_steps(timeline, overdue_seconds))
    ratios: defaultdict[tuple[str, str], float] = defaultdict(float)
    for losses, whole in ((in_steps, goodput), (outside, 1 - goodput)):
        for loss in losses:
            ratios[loss.part, loss.phase] += loss.ratio * whole
    return [Loss(part, ratio, phase) for (part, phase), ratio in ratios.items()]


def break_down_steps(
    sums: Sums, timeline: Timeline, waste: Mapping[str, float], has_mfu: bool
) -> list[Loss]:
    """Splits the time inside steps. Each loss is the share of it that its cause takes.

    `waste` has the estimated shares of the busy time that the set-up loses, by part. With no MFU
    the model's own work is left in `rest`, and the other parts still hold.
    """
    seconds, busy = timeline.step_seconds or 1.0, busy_ratio(timeline)
    ceiling = sums.ceiling_flops or 1.0
    slow = min(sums.slow_clock_flops / ceiling, 1.0)
    waiting = timeline.lost_to("waiting", ESTIMATED) / seconds * (1 - slow)
    phases = _lost_in(timeline, pb.WAIT_PLACE_PHASE_IN_STEP)
    working = max(busy * (1 - slow) - waiting - sum(phases.values()) / seconds, 0.0)
    # A layer that runs again takes as long as it did before, however far that is from the peak.
    recomputing = recomputed_share(sums) * working * (1 - sum(waste.values()))
    counted_again = sums.recomputed_flops / ceiling if has_mfu else 0.0
    in_steps = [  # Measured parts get their share before estimated ones.
        Loss("useful", sums.used_datasheet_flops / ceiling if has_mfu else 0.0),
        Loss("recomputation", max(recomputing, counted_again)),
        Loss("clocks", slow * busy),
        *(Loss(p, s / seconds) for p, s in _lost_in(timeline, pb.WAIT_PLACE_STEP).items()),
        Loss("waiting", waiting),
        *(Loss(part, share * busy * (1 - slow)) for part, share in waste.items() if share > 0),
        *(Loss("phase", own / seconds, name) for name, own in phases.items()),
        Loss("rest", 1.0),
    ]
    return _grant(in_steps)


def recomputed_share(sums: Sums) -> float:
    """Of all the FLOPs that ran."""
    ran = sums.used_datasheet_flops + sums.recomputed_flops
    return quotient(sums.recomputed_flops, ran) or 0.0


def _grant(claims: list[Loss]) -> list[Loss]:
    """Each claim in turn gets no more than is left of the whole."""
    granted, left = [], 1.0
    for claim in claims:
        granted.append(Loss(claim.part, max(min(claim.ratio, left), 0.0), claim.phase))
        left -= granted[-1].ratio
    return granted


def _claims_outside_steps(timeline: Timeline, overdue_seconds: float) -> list[Loss]:
    """As shares of the time outside steps."""
    phases = {name: s for name, s in sorted(timeline.phase_seconds.items()) if s > 0}
    stalled = max(timeline.stalled_seconds, 0.0)
    outside = timeline.wall_seconds - timeline.step_seconds
    seconds = max(sum(phases.values()) + stalled, outside, 1e-12)
    return [
        *(Loss("phase", own / seconds, name) for name, own in phases.items()),
        *([Loss("stalled", stalled / seconds)] if stalled else []),
        *(Loss(part, own / seconds) for part, own in _lost_in(timeline, pb.WAIT_PLACE_GAP).items()),
        *([Loss("overdue", overdue_seconds / seconds)] if overdue_seconds else []),
        Loss("between_steps", 1.0),
    ]


def _lost_in(timeline: Timeline, place: int) -> dict[str, float]:
    lost = sorted(timeline.lost_seconds.items())
    return {name: seconds for (name, where), seconds in lost if where == place and seconds > 1e-9}
