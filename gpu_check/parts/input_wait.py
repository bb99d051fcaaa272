"""Makes the same loader's wait hidden, half hidden and exposed, and reads what is charged."""

from __future__ import annotations

import time
from collections.abc import Iterator

import mfu_agent
from gpu_check.aggregator import running_aggregator
from gpu_check.figure import Figure, near
from gpu_check.rig import Rig

_WAIT_SECONDS, _WORK_SECONDS = 0.1, 0.2
# How much of a step's GPU work is queued before the loop waits for its next batch.
_QUEUED_SECONDS = {"hidden": _WORK_SECONDS, "half hidden": _WAIT_SECONDS / 2, "exposed": 0.0}
_STEPS = 32  # A finding needs 5 s of steps.
_MARGIN_POINTS = 5.0


class _SlowData:
    def __len__(self) -> int:
        return _STEPS

    def __getitem__(self, index: int) -> int:
        time.sleep(_WAIT_SECONDS)
        return index


def run(rig: Rig) -> Iterator[Figure]:
    stream = rig.stream
    with running_aggregator() as aggregator:
        for case, queued_seconds in _QUEUED_SECONDS.items():
            name = case.replace(" ", "-")
            aggregator.start_run(name, None, flops_per_token=1e9)
            batches, total, idle = iter(rig.torch.utils.data.DataLoader(_SlowData())), 0.0, 0.0
            for _ in range(_STEPS):
                began = time.perf_counter()
                if queued_seconds:
                    stream.keep_busy(queued_seconds)
                next(batches)
                idle += max(time.perf_counter() - began - queued_seconds, 0.0)
                stream.keep_busy(_WORK_SECONDS - queued_seconds)
                stream.wait()
                seconds = time.perf_counter() - began
                mfu_agent.report_step(1000, seconds)
                total += seconds
            result = aggregator.finish_run(name)
            findings = [*result["findings"], *result["closed_findings"]]
            costs = [finding["cost"] for finding in findings if finding["kind"] == "input_wait"]
            idle_percent = 100 * idle / total
            yield Figure(
                f"{case}: the wait beyond the queued work", idle_percent, "%", needs_gpu=False
            )
            name, charged = f"{case}: input_wait's cost (0 with no finding)", max(costs, default=0)
            yield near(name, 100.0 * charged, idle_percent, _MARGIN_POINTS, "%", needs_gpu=False)
