"""Compares a framework's own microbatches with what the model was seen to take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mfu_agent.trainer.work.inputs.call_reader import CallReader
from mfu_agent.trainer.work.inputs.calls import Call, Sequences
from mfu_agent.trainer.work.watching.watched_step import WatchedStep

# The model's keyword arguments, and the parts that their rows have been split into. Under Ulysses a
# batch comes already split, and so do its masks.
Batch = tuple[Mapping[str, Any], int]


def with_whole_batches(step: WatchedStep, batches: list[Batch], has_decoder: bool) -> WatchedStep:
    """The step, if each of its models had run once on each whole batch."""
    reader = CallReader(0, "", (), has_decoder)
    read = [_read_batch(reader, *batch) for batch in batches]
    if not all(batch.samples for batch in read):
        return step
    kinds = {(call.model, call.has_gradients) for call in step.calls} or {(0, True)}
    calls = [
        batch._replace(model=model, has_gradients=has_gradients)
        for model, has_gradients in sorted(kinds)
        for batch in read
    ]
    return replace(step, calls=calls, observed_calls=step.observed_calls or calls)


def seems_shared(inputs: Mapping[str, Any], call: Call, world_size: int) -> bool:
    """Whether the call took just the part of each row that one of several ranks would."""
    width = getattr(inputs.get("input_ids"), "shape", (0,))[-1]
    parts = width / max(call.tokens.width, 1) if call.tokens else 1
    return parts > 1 and parts % 1 == world_size % parts == 0


def _read_batch(reader: CallReader, inputs: Mapping[str, Any], sequence_shards: int) -> Call:
    call, documents = reader.read((), inputs, True, True)
    if call.tokens is None or sequence_shards == 1:
        return call.with_documents(documents)
    return call._replace(tokens=Sequences(call.tokens.rows, call.tokens.width * sequence_shards))
