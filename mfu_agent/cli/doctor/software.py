"""Checks the training libraries' versions without importing them, which could fail or be slow."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from mfu_agent.cli.doctor.check import Check, ok, warn
from mfu_agent.launch.attaching import INTEGRATIONS
from mfu_agent.safety.patches import TARGETS
from mfu_agent.torch_access import dispatch_patches  # noqa: F401  (it adds to TARGETS)
from mfu_agent.trainer.job.libraries import Library, major_minor
from mfu_agent.trainer.precision import transformer_engine
from mfu_agent.version import __version__

_LIBRARIES: list[Library] = [home.LIBRARY for home in (*INTEGRATIONS, transformer_engine)]


def check_software() -> Iterator[Check]:
    yield ok(f"mfu-agent {__version__} on Python {platform.python_version()}")
    absent = []
    for library in _LIBRARIES:
        if (version := _find_version(library)) is None:
            absent.append(library.title)
        elif line := library.explain_age(version):
            yield warn(line, "Upgrade it, or give mfu_agent.init what the job's log asks for.")
        else:
            yield ok(f"{library.title} {version}")
    if absent:
        yield ok(f"Not installed, and optional: {', '.join(absent)}")
    old_pynvml = _installed("pynvml")
    if old_pynvml and major_minor(old_pynvml) < (12, 0):
        yield warn(
            f"The deprecated package pynvml {old_pynvml} hides nvidia-ml-py's module of that name.",
            "pip uninstall pynvml && pip install --force-reinstall nvidia-ml-py",
        )


def list_wrapped() -> Iterator[Check]:
    """The functions that a job may have wrapped, of the packages that are installed."""
    for package in sorted({target.module.partition(".")[0] for target in TARGETS}):
        if package in sys.modules or importlib.util.find_spec(package):
            paths = {one.path for one in TARGETS if one.module.partition(".")[0] == package}
            yield ok(f"May wrap, in {package}: {', '.join(sorted(paths))}")


def _find_version(library: Library) -> str | None:
    on_path = _megatron_on_path() if library.module == "megatron.core" else None
    names = (re.sub("[._]", "-", library.module), library.other_distribution)
    return on_path or next(filter(None, map(_installed, filter(None, names))), None)


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _megatron_on_path() -> str | None:
    """Megatron-LM is often a checkout on PYTHONPATH, which no installer knows of."""
    spec = importlib.util.find_spec("megatron")
    for folder in (spec and spec.submodule_search_locations) or ():
        try:
            text = Path(folder, "core", "package_info.py").read_text(errors="replace")
        except OSError:
            continue
        if numbers := re.findall(r"^(?:MAJOR|MINOR|PATCH) *= *(\d+)", text, re.MULTILINE):
            return ".".join(numbers)
    return None
