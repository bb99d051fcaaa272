"""A record's JSON: the API's description of a run, with its times and all its attempts.

The fields that a list of runs needs stand on the first line, which can be read without the rest.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from mfu_agent.records.schema import FIGURES, Head, Whole

Record = dict[str, Any]

VERSION = 2  # In version 1 a run has one file, with an entry for every attempt.
UNKNOWN_STATE = "unknown"  # The aggregator stopped before the run did.
# A job's own aggregator writes each minute for as long as it lives, and a busy shared one less.
SILENT_SECONDS, _SHARED_SILENT_SECONDS = 90.0, 600.0
_CUT_OFF = {
    "kind": "ending_unknown",
    "severity": "warning",
    "title": "The ending is not known",
    "message": "The record stops with no ending: the job was killed together with its aggregator, "
    "or the aggregator stopped first.",
    "advice": "Read the launcher's log.",
    "hostname": "",
}
_HEAD = Head.__struct_fields__


class RecordError(ValueError):
    """The message says what is wrong with a record, and follows the name of its file."""


def encode(record: Record) -> bytes:
    head = {name: record[name] for name in _HEAD if name in record}
    rest = _dump({name: value for name, value in record.items() if name not in _HEAD})
    rest = rest.removeprefix("{") + "\n"
    return (_dump({**head, "rest_bytes": len(rest)}).removesuffix("}") + ",\n" + rest).encode()


def decode(data: bytes) -> Record:
    """Raises RecordError."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise RecordError("is damaged: it is not whole JSON") from None
    return check(document)


def check(document: Any) -> Record:
    """Raises RecordError."""
    record = _check(document, Whole)
    history = record["history"]
    times = history.get("time", [None])
    if None in times or any(len(values) != len(times) for values in history.values()):
        raise RecordError("is damaged: its history does not match its times")
    if not record["attempt_log"]:
        raise RecordError("is damaged: it has no attempt")
    if record.get("standing") is None:  # Older releases left it out.
        found = record["attempt_log"][-1]["findings"]
        record["standing"] = sorted(
            (one for one in found if one.get("open_at_end") or not one.get("closed_at")),
            key=lambda one: (one["severity"] != "critical", one["severity"] != "warning"),
        )
    return record


def decode_head(first_line: bytes, file_bytes: int) -> Record | None:
    """None if the file is not as it was written, so that all of it must be read."""
    try:
        head = json.loads(first_line.decode().removesuffix(",\n") + "}")
        is_whole = head["rest_bytes"] == file_bytes - len(first_line)
        return _check(head, Head) if is_whole else None
    except (ValueError, KeyError, RecursionError):
        return None


def head_of(record: Record) -> Record:
    return {name: record[name] for name in _HEAD if name in record}


def as_of(record: Record, now: float) -> Record:
    """A run whose record has stopped growing can't be said to be running."""
    is_own = not (record.get("written_from") or {}).get("shared", True)
    patience = SILENT_SECONDS if is_own else _SHARED_SILENT_SECONDS
    if record["ended_at"] is not None or now - record["updated_at"] <= patience:
        return record
    lists = {
        name: [_CUT_OFF, *(record[name] or ())] for name in {"standing", "findings"} & {*record}
    }
    return {**record, **lists, "state": UNKNOWN_STATE}


def _dump(document: Mapping[str, Any]) -> str:
    return json.dumps(document, allow_nan=False, separators=(",", ":"))


def _check(document: Any, schema: type[Head]) -> Record:
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int:
        raise RecordError("is not a record: it has no format_version")
    if version > VERSION:
        raise RecordError(f"has format version {version}, which needs a newer mfu-agent")
    record: Record = document
    record.pop("rest_bytes", None)
    try:
        msgspec.convert(record, schema)
    except msgspec.ValidationError as error:
        raise RecordError(f"is damaged: a field is missing or wrong ({error})") from None
    for name in (*FIGURES, "ended_at", "tokens", "goodput", "steady", "gpu_seconds", "command"):
        record.setdefault(name, None)
    return record
