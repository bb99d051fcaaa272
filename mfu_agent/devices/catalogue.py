"""Reads the packaged device rows and the user's own, and finds a device by its whole name."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mfu_agent.devices.device import PRECISIONS, Device, Rate

DEVICES_VARIABLE = "MFU_AGENT_DEVICES"
_ROW_KEYS = ("id", "names", "aliases", "sm_count", "boost_mhz", "tensor_cap_mhz", "rates", "note")
_RATE_KEYS = ("flops_per_clock_per_sm", "boost_mhz", "datasheet_tflops", "source")
_BRANDS = ("nvidia", "geforce", "tesla")


class Catalogue:
    """Devices by name. Where two rows claim a name, the later one has it."""

    def __init__(self, devices: Iterable[Device]) -> None:
        self.devices = tuple(devices)
        self._by_driver_name = {_key(n): d for d in self.devices for n in d.names}
        self._by_any_name = {_key(n): d for d in self.devices for n in (*d.names, d.id, *d.aliases)}

    def find(self, driver_name: str) -> Device | None:
        """The device that NVML or CUDA calls so. Never a near match: an A1000 is no A100."""
        return self._by_driver_name.get(_key(driver_name))

    def resolve(self, text: str) -> Device | None:
        """The device that a person means: a driver name, an id, or a short name like "h100"."""
        return self._by_any_name.get(_key(text))


def load_catalogue(user_file: str | os.PathLike[str] | None = None) -> Catalogue:
    """The packaged devices, with those of `user_file` or MFU_AGENT_DEVICES laid over them.

    Raises ValueError, naming the file and the field, if the user's file is wrong.
    """
    packaged = json.loads(Path(__file__).with_name("catalogue.json").read_bytes())
    rows = {_key(row["id"]): row for row in packaged["devices"]}
    path = user_file or os.environ.get(DEVICES_VARIABLE, "").strip()
    try:
        for row in _read_user_rows(path) if path else ():
            key = _key(row["id"])
            rows[key] = _overlay(rows.pop(key, {"names": [row["id"]]}), row)
        return Catalogue(_device(row) for row in rows.values())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"The device file {os.fspath(path)!r} can't be used: {cause}") from None


def _key(name: str) -> str:
    words = re.findall(r"[^\W_]+", name.lower())
    return "".join(word for word in words if word not in _BRANDS)


def _read_user_rows(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    # Given bytes, json detects UTF-8 with a BOM, UTF-16 and UTF-32 by itself.
    document = json.loads(Path(path).expanduser().read_bytes())
    rows = document.get("devices") if isinstance(document, dict) else document
    if not isinstance(rows, list):
        raise ValueError('it must hold {"devices": [...]}')
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict) or not isinstance(row.get("id"), str):
            raise ValueError(f'device {number} needs an "id", as text')
        _check_keys(row, _ROW_KEYS, row["id"])
        _check_keys(row.get("rates") or {}, PRECISIONS, f"{row['id']}: rates")
    return rows


def _overlay(base: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    return {**base, **row, "rates": {**base.get("rates", {}), **(row.get("rates") or {})}}


def _check_keys(value: object, known: tuple[str, ...], where: str) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be an object with keys from {', '.join(known)}")
    for key in value:
        if key not in known:
            raise ValueError(f"{where} has the unknown key {key!r}: use {', '.join(known)}")


def _number(row: Mapping[str, Any], key: str, where: str) -> float | None:
    value = row.get(key)
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{where}: {key} must be a positive number, not {value!r}")
    if key.endswith("_mhz") and not 100 <= number <= 10_000:
        raise ValueError(f"{where}: {key} must be in MHz, from 100 to 10000, not {value!r}")
    return number


def _names(row: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = row.get(key) or []
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{row['id']}: {key} must be a list of names")
    return tuple(names)


def _device(row: Mapping[str, Any]) -> Device:
    name = row["id"]
    sm_count, boost_mhz = _number(row, "sm_count", name), _number(row, "boost_mhz", name)
    if sm_count is None or boost_mhz is None or sm_count % 1:
        raise ValueError(f"{name} needs a whole sm_count and a boost_mhz")
    cap_mhz = _number(row, "tensor_cap_mhz", name)
    rates = {}
    for precision, entry in row["rates"].items():
        where = f"{name}: {precision}"
        _check_keys(entry, _RATE_KEYS, where)
        boost_hz = (_number(entry, "boost_mhz", where) or boost_mhz) * 1e6
        tflops = _number(entry, "datasheet_tflops", where)
        per_clock = _number(entry, "flops_per_clock_per_sm", where)
        if per_clock is None:
            if tflops is None:
                raise ValueError(f"{where} needs flops_per_clock_per_sm or datasheet_tflops")
            per_clock = tflops * 1e12 / (sm_count * boost_hz)
        cap_hz = cap_mhz * 1e6 if cap_mhz and precision != "fp32" else None
        source = str(entry.get("source") or "user")
        rates[precision] = Rate(per_clock, boost_hz, cap_hz, tflops, source)
    if not rates.keys() & {"bf16", "fp16"}:
        raise ValueError(f"{name} needs a bf16 or fp16 rate")
    note = str(row.get("note") or "")
    return Device(name, _names(row, "names"), _names(row, "aliases"), int(sm_count), rates, note)
