"""Plays a Megatron-like job to where it hangs, and gives each rank's dump as torch would write it.

A GPU runs its operations in order, and one ends once all its ranks have come to it. A host runs
ahead of its GPU, up to the next sync.
"""

from collections import Counter
from typing import NamedTuple

TITLES = {"tp": "TENSOR_MODEL_PARALLEL_GROUP", "ep": "EXPERT_MODEL_PARALLEL_GROUP"}
TITLES |= {"pp": "PIPELINE_MODEL_PARALLEL_GROUP", "world": "default_pg"}


class Call(NamedTuple):
    kind: str
    name: str
    peer: int | None = None
    elements: int = 8


class Job:
    """Rank = stage x (tp x dp) + replica x tp + place."""

    def __init__(self, tp=2, dp=2, pp=2, steps=3):
        self.world, width = tp * dp * pp, tp * dp
        ranks = range(self.world)
        self.groups = [
            ("world", list(ranks)),
            *(("tp", list(ranks[first : first + tp])) for first in ranks[::tp]),
            *(("pp", list(ranks[first::width])) for first in range(width)),
            *(("ep", list(ranks[first : first + width])) for first in ranks[::width]),
        ]
        self.calls = [self._step(rank, width) * steps for rank in ranks]
        self.step_length = [len(calls) // steps for calls in self.calls]

    def _step(self, rank, width):
        layer = [Call("tp", "_all_gather_base"), Call("ep", "all_to_all")]
        layer += [Call("tp", "_reduce_scatter_base")]

        def through(source, target):
            first = [Call("pp", "recv", source)] * (0 <= source < self.world)
            return [*first, *layer * 2, *[Call("pp", "send", target)] * (0 <= target < self.world)]

        forward, backward = through(rank - width, rank + width), through(rank + width, rank - width)
        return [Call("tp", "broadcast"), *forward, *backward, Call("world", "all_reduce")]

    def group(self, rank, kind):
        return next((n, own) for n, (k, own) in enumerate(self.groups) if k == kind and rank in own)

    def play(self, stops):
        """`stops` has the number of calls after which a faulty rank's GPU runs no more."""
        done = [0] * self.world

        def parties(rank):
            call = self.calls[rank][done[rank]]
            return self.group(rank, call.kind)[1] if call.peer is None else [rank, call.peer]

        def is_running(rank):
            return done[rank] < stops.get(rank, len(self.calls[rank]))

        def is_ready(rank):
            sort = self.calls[rank][done[rank]]._replace(peer=None)
            return all(
                is_running(other)
                and sorted(parties(other)) == sorted(parties(rank))
                and (sort.kind == "pp" or self.calls[other][done[other]] == sort)
                and self.calls[other][done[other]].kind == sort.kind
                for other in parties(rank)
            )

        while ready := [r for r in range(self.world) if is_running(r) and is_ready(r)]:
            for rank in ready:
                done[rank] += 1
        return done

    def dump(self, rank, done, queued=None, only_active=False, batched=False):
        """With no `queued`, the host is at the sync that ends its GPU's step."""
        length = self.step_length[rank]
        queued = (done // length + 1) * length if queued is None else queued
        numbers, entries, status, config = Counter(), [], {}, {}
        own_groups = [n for n, (_, members) in enumerate(self.groups) if rank in members]
        for index, call in enumerate(self.calls[rank][:queued]):
            name, members = self.group(rank, call.kind)
            is_p2p, text, local_id = call.peer is not None, call.name, own_groups.index(name)
            numbers[name, is_p2p] += 1
            if is_p2p:
                arrow = "->" if call.name == "send" else "<-"
                text += f" {members.index(rank)}{arrow}{members.index(call.peer)}"
            config[str(name)] = {
                "name": str(name),
                "desc": TITLES[call.kind],
                "ranks": str(members),
            }
            counter = status.setdefault(str(local_id), {"last_completed_collective": -1})
            counter["last_enqueued_collective"] = numbers[name, is_p2p]
            if index < done:
                counter["last_completed_collective"] = numbers[name, is_p2p]
            state = "completed" if index < done else "scheduled"
            parts = [(text, "scheduled"), ("coalesced", state)] if batched and is_p2p else []
            for text_, state_ in parts or [(text, state)]:
                entry = {"record_id": len(entries), "pg_id": local_id, "is_p2p": is_p2p}
                entry |= {"process_group": (str(name), TITLES[call.kind]), "state": state_}
                entry |= {"collective_seq_id": numbers[name, False], "time_created_ns": 1}
                entry |= {"p2p_seq_id": numbers[name, True], "profiling_name": f"nccl:{text_}"}
                entry |= {"input_sizes": [[call.elements]], "retired": state_ == "completed"}
                entries.append(entry)
        kept = [entry for entry in entries if not (only_active and entry["retired"])]
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": kept}

    def hang(self, hosts=(), gpus=(), **options):
        """`hosts` stop after so many calls. `gpus` fail then, and their records are `stale`."""
        hosts, gpus, stale = dict(hosts), dict(gpus), options.pop("stale", 0)
        done = self.play(hosts | gpus)
        self.struck = sorted(rank for rank, stop in (hosts | gpus).items() if done[rank] == stop)
        return {
            rank: self.dump(rank, done[rank] - stale * (rank in self.struck), queued, **options)
            for rank in range(self.world)
            for length in [self.step_length[rank]]
            for queued in [min(hosts.get(rank, 10**9), (done[rank] // length + 1) * length)]
        }
