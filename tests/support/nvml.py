"""Builds the NVML stand-in, and sets what it answers."""

import subprocess
from pathlib import Path

from tests.support.programs import program

H100 = "NVIDIA H100 80GB HBM3"
# GPM's tensor, SM and DRAM activity in percent, and NVLink's MiB/s received and sent.
GPM = {"gpm": 1, "gpm5": 45, "gpm2": 85, "gpm10": 30, "gpm60": 2048, "gpm61": 1024}


def build_library(folder, *flags):
    source = Path(__file__).with_name("nvml_stand_in.c")
    target = folder / "libnvidia-ml.so.1"
    subprocess.run([program("cc"), "-shared", "-fPIC", *flags, "-o", target, source], check=True)
    return folder


class Nvml:
    """Give `env` to a process, and its pynvml sees these GPUs."""

    def __init__(self, library_folder, folder):
        self._folder = folder
        folder.mkdir()
        self.env = {"LD_LIBRARY_PATH": str(library_folder), "NVML_STAND_IN": str(folder)}
        self.uuids = []
        self.set("driver", init="ok", count=0, version="580.105.08")

    def add(self, count=1, name=H100, clock_mhz=1980, **fields):
        for _ in range(count):
            index = len(self.uuids)
            self.uuids.append(f"GPU-{index + 1:x}a7e51c0-0000-4000-8000-{index:012x}")
            usual = {
                "uuid": self.uuids[-1],
                "max_clock_mhz": 1980,
                "reasons": 0,
                "celsius": 60,
                "milliwatts": 650_000,
                "limit_milliwatts": 700_000,
                "default_limit_milliwatts": 700_000,
                "millijoules": 1_000_000,
            }
            self.set(index, name=name, clock_mhz=clock_mhz, **{**usual, **fields})
        self.set("driver", count=len(self.uuids))
        return self

    def set(self, gpu, **fields):
        """A value may be "hang", "error N", or None for unsupported. `lost=1` loses the GPU."""
        for field, value in fields.items():
            path = self._folder / f"{gpu}.{field}"
            if value is None:
                path.unlink(missing_ok=True)
            else:
                (self._folder / "new").write_text(str(value))
                (self._folder / "new").replace(path)
