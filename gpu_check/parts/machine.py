"""Says what the other parts ran on, and whether the product recognises the GPU."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from importlib import metadata

import mfu_agent
from gpu_check.figure import Figure
from gpu_check.rig import Rig
from mfu_agent.agent.gpu.nvml import read_driver_version
from mfu_agent.agent.stacks.py_spy import find_py_spy
from mfu_agent.devices import load_catalogue


def run(rig: Rig) -> Iterator[Figure]:
    yield Figure("mfu-agent", mfu_agent.__version__, needs_gpu=False)
    yield Figure("Python", platform.python_version(), needs_gpu=False)
    yield Figure("kernel", f"{platform.release()} {platform.machine()}", needs_gpu=False)
    for package in ("torch", "triton", "nvidia-ml-py", "grpcio"):
        try:
            yield Figure(package, metadata.version(package), needs_gpu=False)
        except metadata.PackageNotFoundError:
            yield Figure(package, None, reason="it is not installed", needs_gpu=False)
    yield Figure("py-spy is installed", find_py_spy() is not None, needs_gpu=False)

    gpu = rig.gpu
    yield Figure("GPU", gpu.info.name)
    yield Figure("driver", read_driver_version() or None, reason="NVML does not say")
    is_matched = rig.hint.uuid == gpu.info.uuid
    yield Figure("CUDA's UUID is NVML's", is_matched, expected="yes", ok=is_matched)
    device = load_catalogue().resolve(gpu.info.name)
    is_known = device is not None
    yield Figure("the catalogue knows it", is_known, expected="yes", ok=is_known)
    if device is not None and not rig.is_rehearsal:
        count = rig.torch.cuda.get_device_properties(0).multi_processor_count
        yield Figure("SMs", count, expected=str(device.sm_count), ok=count == device.sm_count)
    for name, value in gpu.read_signals().items():
        yield Figure(f"{name}, before any load", value)
