"""The parts, in the order in which they run, with their time limits and what they need."""

from __future__ import annotations

from importlib.util import find_spec
from typing import NamedTuple

# The parts share this time, so a part that comes after several hung ones may get less than its own.
TOTAL_SECONDS = 460.0
_PRODUCT = ("aiohttp", "click", "grpc", "pynvml", "prometheus_client", "google.protobuf", "rich")
_PYTEST = ("pytest", "pytest_timeout", "xdist", "hypothesis", "psutil")
_PACKAGES = {
    "grpc": "grpcio",
    "pynvml": "nvidia-ml-py",
    "prometheus_client": "prometheus-client",
    "google.protobuf": "protobuf",
    "pytest_timeout": "pytest-timeout",
    "xdist": "pytest-xdist",
}


class Part(NamedTuple):
    name: str
    limit_seconds: float
    modules: tuple[str, ...] = ("torch",)  # What it imports, beside the product's dependencies.
    package: str = "gpu_check.parts"

    def missing_packages(self) -> list[str]:
        missing = (name for name in (*_PRODUCT, *self.modules) if not _is_installed(name))
        return [_PACKAGES.get(name, name) for name in missing]


PARTS = (
    Part("machine", 60),  # The first import of torch may come from a cold disk.
    Part("clock", 60),
    Part("activity", 45),
    Part("nvml_cost", 30),
    Part("training", 50),
    Part("no_sync", 35),
    Part("graph_capture", 35),
    Part("input_wait", 55),
    Part("step_parts", 55),
    Part("profile", 90),
    Part("stack", 30),
    Part("flight_recorder", 45),
    Part("overhead", 60),
    Part("flops", 100),
    Part("watching", 100),
    Part("example", 60),
    Part("gpu_tests", 150, ("torch", *_PYTEST)),
)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # Its parent package is missing.
        return False
