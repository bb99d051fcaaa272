"""What was seen of one step: its calls of the models, and their tokens or samples."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mfu_agent.trainer.work.inputs.calls import Call, Sequences, counted_calls
from mfu_agent.trainer.work.inputs.documents import Counts, KnownCounts
from mfu_agent.trainer.work.observing.observer import Observation

Documents = dict[int, Counts]  # Of a step's calls, by each call's place.


@dataclass(eq=False)
class WatchedStep:
    calls: list[Call]
    trained: tuple[bytes, ...]  # Which parameters of each model were trained.
    nodes: float | None  # The autograd nodes made for each call. None if it compiled or replayed.
    observation: Observation | None
    observed_calls: list[Call]
    is_slowed: bool  # It was observed, or began while the step before it was being read.

    def __post_init__(self) -> None:
        self.samples = self.tokens = 0
        self._rows = []
        self._has_arrived = False
        for call in counted_calls(self.calls):
            self.samples += call.samples
            if call.tokens:
                self.tokens += call.tokens.tokens
                self._rows.append(call.tokens)

    def has_arrived(self, documents: Documents) -> bool:
        """Whether these, and all else that was read from the inputs, have reached the host."""
        for counts in documents.values():
            if not counts.has_arrived():
                return False
        if not self._has_arrived:
            is_observed = self.observation is None or self.observation.has_arrived()
            calls = self.calls + self.observed_calls
            self._has_arrived = is_observed and all(map(Call.has_arrived, calls))
        return self._has_arrived

    def lengths(self) -> list[int]:
        return [length for one in self._rows for length in one.lengths()]

    def count_real_tokens(self) -> int:
        """Those that are not padding."""
        return sum(map(sum, map(Sequences.lengths, self._rows)))

    def with_documents(self, documents: Documents) -> WatchedStep:
        return replace(self, calls=join_documents(self.calls, documents)) if documents else self

    def with_lengths(self, lengths: list[int]) -> WatchedStep:
        """Gives all the step's documents to the first call of each kind."""
        calls, kinds = [], set()
        for call in self.calls:
            kind = call.model, call.entry, call.has_gradients
            documents = KnownCounts([] if kind in kinds else lengths)
            tokens = call.tokens and call.tokens._replace(documents=documents)
            calls.append(call._replace(tokens=tokens))
            kinds.add(kind)
        return replace(self, calls=calls)


# A step's outline, and apart from it the documents of its calls. Steps in a row that differ only in
# their documents have the same object for an outline, so they are recognised at once.
StepReading = tuple[WatchedStep, Documents]


def join_documents(calls: list[Call], documents: Documents) -> list[Call]:
    return [call.with_documents(documents.get(place)) for place, call in enumerate(calls)]
