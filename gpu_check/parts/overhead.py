"""Times the same training loop with and without mfu-agent, in turns."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from statistics import fmean

from gpu_check.aggregator import running_aggregator
from gpu_check.figure import Figure, check
from gpu_check.models import GptTrainer
from gpu_check.rig import Rig

_ROUNDS = 2
_SETTLING_SECONDS, _SECONDS = 1.0, 3.5  # Each turn is long enough to hold an inspection.
_MOST_PERCENT = 1.0


def run(rig: Rig) -> Iterator[Figure]:
    trainer = GptTrainer(rig)
    trainer.step()
    without, with_us, are_counted = [], [], True
    with running_aggregator() as aggregator:
        without.append(_mean_step_seconds(rig, trainer.step))
        for number in range(_ROUNDS):
            aggregator.start_run(f"overhead-{number}", trainer.model)
            with_us.append(_mean_step_seconds(rig, trainer.reported_step))
            are_counted &= bool(aggregator.finish_run(f"overhead-{number}")["model_flops"])
            without.append(_mean_step_seconds(rig, trainer.step))
    yield check("each turn with mfu-agent had its FLOPs counted", are_counted)
    yield from compare(without, with_us)


def compare(without: list[float], with_us: list[float]) -> Iterator[Figure]:
    base = fmean(without)
    yield Figure("a step without mfu-agent", base * 1000, "ms")
    yield Figure("a step with mfu-agent", fmean(with_us) * 1000, "ms")
    noise = 100 * (max(without) - min(without)) / base
    yield Figure("noise: the range of the turns without", noise, "%")
    added = 100 * (fmean(with_us) / base - 1)
    name, expected = "time added to a step", f"under {_MOST_PERCENT:g}"
    if added < _MOST_PERCENT or added > noise:
        yield Figure(name, added, "%", expected, added < _MOST_PERCENT)
    else:
        yield Figure(name, added, "%", "no verdict: it is within the noise")


def _mean_step_seconds(rig: Rig, step: Callable[[], object]) -> float:
    """It is a mean, since a median would leave out the steps that inspect the model."""
    for _ in rig.lasting(_SETTLING_SECONDS, GptTrainer.LEARNING_STEPS):
        step()
    began = time.perf_counter()
    steps = len([step() for _ in rig.lasting(_SECONDS)])
    return (time.perf_counter() - began) / steps
