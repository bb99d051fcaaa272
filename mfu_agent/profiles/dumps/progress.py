"""Cuts one rank's dump down to what it has finished in each process group, and what it has not."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

UNKNOWN = -1
# These move data one way, so that one rank can finish them before another has begun.
_ONE_WAY = re.compile(r"broadcast|^_?(reduce|gather|scatter)(_oop)?$|^send|^recv|^coalesced")
_EQUALLY_SIZED = ("all_reduce", "broadcast", "_all_gather_base", "_reduce_scatter_base")
_TRANSFER = re.compile(r"send \d+->(\d+)|recv \d+<-(\d+)")
_UNTITLED = ("", "undefined", "default_pg")

Entry = Mapping[str, Any]


class Operation(NamedTuple):
    """A collective, a send or a receive that a rank has queued and not finished."""

    group: str  # A key of `Progress.groups`.
    name: str
    number: int  # Among the group's collectives, or among this rank's sends and receives.
    elements: int = 0  # Where every rank must give the same number.
    peer: int = UNKNOWN  # The other rank of a send or a receive.
    has_started: bool = False  # Only TORCH_NCCL_ENABLE_TIMING shows that.

    @property
    def is_transfer(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def needs_everyone(self) -> bool:
        """Whether no rank can finish it before every rank of its group has begun it."""
        return not _ONE_WAY.search(self.name)


class Group(NamedTuple):
    key: str
    title: str
    size: int
    members: Sequence[int]  # A report leaves out those of a large group.
    finished: int = UNKNOWN  # The number of its last finished collective, by the entries.
    counted: int = UNKNOWN  # By the group's one counter, which sends and receives set too.
    has_transfers: bool = False


class Progress(NamedTuple):
    groups: Mapping[str, Group]
    pending: Sequence[Operation]  # The oldest first, and only the first of each sort in a group.
    queued_at: float = 0.0  # The Unix time of its newest entry.


def summarise(dump: Mapping[str, Any]) -> Progress:
    """Raises LookupError, TypeError or ValueError for a dump that is damaged."""
    entries = defaultdict[str, list[Entry]](list)
    for entry in dump.get("entries", ()):
        entries[str(entry["process_group"][0])].append(entry)
    configs, counters = dump["pg_config"], _find_counters(dump, entries)
    has_finished_entries = any(map(_is_finished, dump.get("entries", ())))
    groups, pending = {}, []
    for name in {*configs, *entries} - {""}:
        config, own = configs.get(name, {}), entries[name]
        members = [int(rank) for rank in json.loads(str(config.get("ranks") or []))]
        key = f"{name}@{members[0] if members else 0}"  # The parts of a split share a name.
        unfinished = _find_unfinished(own, {} if has_finished_entries else counters.get(name, {}))
        numbers = [entry["collective_seq_id"] for entry in unfinished if not entry["is_p2p"]]
        queued = max((entry["collective_seq_id"] for entry in own), default=UNKNOWN)
        groups[key] = Group(
            key,
            _make_title(name, str(config.get("desc", ""))),
            len(members),
            members,
            int(min(numbers) - 1 if numbers else queued),
            int(counters.get(name, {}).get("last_completed_collective", UNKNOWN)),
            any(entry["p2p_seq_id"] for entry in own),
        )
        pending += [(e["record_id"], _read_operation(e, groups[key])) for e in unfinished]
    first: dict[object, Operation] = {}
    for _, one in sorted(pending):
        first.setdefault(
            (one.group, one.is_transfer and one.name, one.peer, one.needs_everyone), one
        )
    newest = max((entry.get("time_created_ns", 0) for entry in dump.get("entries", ())), default=0)
    return Progress(groups, list(first.values()), newest / 1e9)


def _find_counters(dump: Mapping[str, Any], entries: Mapping[str, list[Entry]]) -> dict[str, Entry]:
    """By the groups' names. The dump has them by a number that only entries tie to a name."""
    status, names = dump.get("pg_status", {}), list(dump["pg_config"])
    ids = {name: str(own[0]["pg_id"]) for name, own in entries.items()}
    if len(names) == len(status) and all(name.isdigit() for name in names):
        # Both count the groups in the order in which they were made.
        in_order = dict(zip(sorted(names, key=int), sorted(status, key=int), strict=True))
        ids = in_order if ids.items() <= in_order.items() else ids
    return {name: status[number] for name, number in ids.items() if number in status}


def _is_finished(entry: Entry) -> bool:
    """NCCL retires an operation that has timed out too. Gloo records nothing but that."""
    is_gloo = entry["profiling_name"].startswith("gloo:")
    return bool(entry["state"] == "completed" or (is_gloo and entry["retired"]))


def _find_unfinished(entries: list[Entry], counter: Entry) -> list[Entry]:
    """The members of a batch are never marked: the entry that closes it, with their number, is.

    A dump of active entries alone lacks that entry, so there the group's `counter` must tell.
    """
    done = {(entry["is_p2p"], _number(entry)) for entry in entries if _is_finished(entry)}
    newest = max((entry["p2p_seq_id"] for entry in entries), default=0)
    queued = int(counter.get("last_enqueued_collective", UNKNOWN))
    completed = int(counter.get("last_completed_collective", UNKNOWN))
    if queued == completed != UNKNOWN:
        return []
    passed = completed if completed < queued == newest else 0
    return [
        entry
        for entry in entries
        if (entry["is_p2p"], _number(entry)) not in done
        and not (entry["is_p2p"] and _number(entry) <= passed)
        and not (entry["is_p2p"] and entry["profiling_name"].endswith("coalesced"))
    ]


def _number(entry: Entry) -> int:
    return int(entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"])


def _read_operation(entry: Entry, group: Group) -> Operation:
    text = entry["profiling_name"].partition(":")[2]
    name, peer = text.partition(" ")[0], UNKNOWN
    if transfer := _TRANSFER.match(text):
        peer = int(transfer[1] or transfer[2])  # Its place in the group.
        peer = group.members[peer] if group.members else peer
    elements = sum(map(math.prod, entry["input_sizes"])) if name in _EQUALLY_SIZED else 0
    has_started = entry["state"] == "started"
    return Operation(group.key, name, _number(entry), int(elements), peer, has_started)


def _make_title(name: str, description: str) -> str:
    if name == "0":
        return "the default process group"
    return f"process group {name}" if description in _UNTITLED else f"{description} (group {name})"
