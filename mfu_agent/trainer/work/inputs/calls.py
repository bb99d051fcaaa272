"""What is kept of one call of a model: its inputs' shapes, its tokens or samples, its padding."""

from __future__ import annotations

from typing import NamedTuple

from mfu_agent.flops.kernels import Shape
from mfu_agent.trainer.work.inputs.documents import Counts


class Sequences(NamedTuple):
    """Rows of tokens, each `width` long with its padding."""

    rows: int
    width: int
    documents: Counts | None = None

    @property
    def tokens(self) -> int:
        return self.rows * self.width

    def lengths(self) -> list[int]:
        return [self.width] * self.rows if self.documents is None else self.documents.positive()


class Call(NamedTuple):
    model: int  # Its place among the models.
    entry: str  # The path of the module that was called. It is empty for the model itself.
    has_gradients: bool
    shapes: tuple[tuple[str, Shape], ...]  # Of the inputs that bring work, by name.
    samples: int
    tokens: Sequences | None = None
    targets: Sequences | None = None  # What an encoder-decoder's decoder takes.
    has_other_inputs: bool = False  # Images or audio, say.
    labelled: Counts | None = None  # The tokens that have a label.
    kept_logits: int = 0  # The tokens of each row that the head is asked to run on, if not all.
    image_pairs: Counts | None = None  # Pairs of patches in the same image.

    def with_documents(self, documents: Counts | None) -> Call:
        if documents is None or self.tokens is None:
            return self
        return self._replace(tokens=Sequences(self.tokens.rows, self.tokens.width, documents))

    def has_arrived(self) -> bool:
        """Whether what was read from the inputs' values has reached the host."""
        tokens, targets = self.tokens, self.targets
        documents = tokens.documents if tokens else None, targets.documents if targets else None
        counts = filter(None, (*documents, self.labelled, self.image_pairs))
        return all(map(Counts.has_arrived, counts))

    def has_shapes_of(self, other: Call) -> bool:
        """Two such calls differ at most in their padding, their documents and their labels."""
        return self[:4] == other[:4] and self.kept_logits == other.kept_logits

    def as_padded(self) -> Call:
        """The call as the GPU ran it, with padding taken for tokens."""
        tokens, targets = (one and Sequences(*one[:2]) for one in (self.tokens, self.targets))
        return self._replace(tokens=tokens, targets=targets)

    def labelled_tokens(self) -> int | None:
        return None if self.labelled is None else sum(self.labelled.positive())


def counted_calls(calls: list[Call]) -> list[Call]:
    """The calls whose inputs are the step's tokens or samples: not a teacher's, nor a head's."""
    calls = [call for call in calls if call.samples]
    if len(calls) < 2:
        return calls
    model = min((call.model for call in calls if call.has_gradients), default=calls[0].model)
    own = [call for call in calls if call.model == model]
    own = [call for call in own if call.entry == own[0].entry]
    return [call for call in own if call.has_gradients] or own
