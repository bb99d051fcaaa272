"""The aggregator's thresholds and limits. Each is a flag and an environment variable."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mfu_agent.settings.parsers import within
from mfu_agent.settings.variable import Variable, read_variables


def _setting(default: float, text: str, *, most: float = math.inf, least: float = 1e-3) -> Any:
    return dataclasses.field(default=default, metadata={"help": text, "range": (least, most)})


@dataclass(frozen=True)
class Settings:
    window_seconds: float = _setting(60.0, "The time that gauges cover.")
    retention_seconds: float = _setting(900.0, "How long an ended run stays.")
    per_gpu_ranks: int = _setting(
        1024, "Larger runs get quantiles and their worst GPUs, not every per-GPU series.", least=0
    )
    reports_per_second: int = _setting(
        1700, "The load that agents are told to keep to, all together.", least=1
    )
    max_runs: int = _setting(4096, "Runs held at once. More are refused.", least=1)
    max_ranks: int = _setting(65536, "Ranks held at once. More are refused.", least=1)
    record_days: float = _setting(
        0.0, "Your records that have not changed for this long are deleted. 0 keeps all.", least=0
    )
    record_megabytes: float = _setting(
        0.0, "Your oldest records beyond this size are deleted. 0 keeps all.", least=0
    )

    throttle_peer_gap: float = _setting(
        0.10, "A GPU this far below like GPUs of its stage is throttled.", most=1
    )
    throttle_floor: float = _setting(0.65, "A GPU under this share of boost is throttled.", most=1)
    throttle_seconds: float = _setting(3.0, "How long a GPU must stay slow.", least=0)
    critical_cost: float = _setting(
        0.05, "A slow rank that costs this share of throughput is critical.", most=1
    )
    straggler_gap: float = _setting(
        0.20, "A rank whose timed module takes this much longer than its peers' is a straggler."
    )
    stall_steps: float = _setting(5.0, "A stall lasts at least this many usual steps.")
    # Healthy runs in the recordings pause for up to a minute.
    stall_seconds: float = _setting(75.0, "The shortest stall.")
    stall_unnamed_seconds: float = _setting(
        600.0,
        "The shortest stall while a rank uses the CPU, or can't be watched and names no phases.",
    )
    stall_phase_seconds: float = _setting(
        1800.0,
        "The shortest stall in a named phase, at start-up, or during I/O, GPU work or a compile.",
    )
    drop_sudden: float = _setting(0.10, "A fall of MFU or goodput that is a drop.", most=1)
    drop_slow: float = _setting(0.045, "A decay of MFU from its best level that is a drop.", most=1)
    drop_seconds: float = _setting(
        60.0, "How long a drop must last. A slow one must last 30 times as long."
    )
    drop_accept_seconds: float = _setting(21600.0, "A drop this old becomes the new baseline.")
    clear_seconds: float = _setting(30.0, "How long a finding's cause must be gone.", least=0)
    unreachable_seconds: float = _setting(
        600.0, "A run whose agents are all unreachable for this long has ended."
    )

    @property
    def drop_slow_seconds(self) -> float:
        """How long a slow drop must last: half an hour by default."""
        return 30 * self.drop_seconds

    def __post_init__(self) -> None:
        for threshold in THRESHOLDS:
            try:
                threshold.parse(value := getattr(self, threshold.setting))
            except ValueError as error:
                raise ValueError(f"{threshold.setting} {error}, not {value}") from None

    @classmethod
    def from_environment(cls, environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
        """With a sentence for each wrong variable. That setting alone keeps its default."""
        given, problems = read_variables(THRESHOLDS, environ)
        return cls(**given), list(problems.values())


THRESHOLDS = [
    Variable(field.name, within(type(field.default), *field.metadata["range"]), field.default)
    for field in dataclasses.fields(Settings)
]
