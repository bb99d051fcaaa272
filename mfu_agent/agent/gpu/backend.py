"""What the agent needs of a GPU, whether NVML or a simulation provides it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol


class GpuError(Exception):
    """The message says what was seen, and what to do."""


class GpuLostError(GpuError):
    """The GPU has fallen off the bus."""


@dataclass(frozen=True)
class GpuHint:
    """What the trainer knows of its GPU."""

    uuid: str = ""
    cuda_index: int | None = None
    local_rank: int | None = None


@dataclass(frozen=True)
class GpuInfo:
    uuid: str
    name: str
    provisional: bool = False
    sliced: bool = False  # A MIG slice, which has fewer SMs than the device that it is named for.


class Gpu(Protocol):
    """A GPU backend. Any call may block for ever."""

    @property
    def info(self) -> GpuInfo: ...

    def read_clock(self) -> tuple[float, int]:
        """The SM clock in Hz, and the mask of clock event reasons. Raises GpuError."""

    def read_signals(self) -> dict[str, float]:
        """The slow readings, by their names in `wire.signals`. Unsupported ones are left out."""
