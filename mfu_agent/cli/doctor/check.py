"""The result of one check."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    status: str  # "ok", "warn" or "fail". Only "fail" changes the exit status.
    message: str
    remedy: str = ""


def ok(message: str) -> Check:
    return Check("ok", message)


def warn(message: str, remedy: str) -> Check:
    return Check("warn", message, remedy)


def fail(message: str, remedy: str) -> Check:
    return Check("fail", message, remedy)
