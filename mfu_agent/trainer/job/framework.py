"""The interface through which the inspection asks a training framework about the job."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mfu_agent.channel.messages import Layout
from mfu_agent.safety.patches import Target
from mfu_agent.trainer.job.libraries import TORCH

if TYPE_CHECKING:
    from mfu_agent.flops import ModelShape


class TokenScope(NamedTuple):
    name: str | None  # "replica", "global", or None if it can't be told.
    explanation: str = ""


class PackedSums(NamedTuple):
    """Sums over the documents of a packed batch. Both are zero if they can't be seen."""

    tokens: float = 0.0
    squared_lengths: float = 0.0


class StageContents(NamedTuple):
    layers: list[int]  # Numbered from 0 in the whole model.
    has_head: bool
    has_mtp_layers: bool


class TimedModule(NamedTuple):
    lineage: tuple[Any, ...]  # The modules from the root down to the one to time.
    is_attention: bool = False


class NotVisibleError(Exception):
    """Says why something can't be read from this job."""


class Framework:
    """The answers here are those of a plain PyTorch loop. `chunks` are this rank's modules."""

    name = "PyTorch"
    library = TORCH
    reported_scope: str | None = None  # The scope of its steps' tokens, if it reports steps.
    only_length_sums = False  # Its packed steps bring the sums of their lengths, not the lengths.
    problem = ""  # Why no MFU can be right for this job.
    # A step is the model's forward and backward passes alone, so a formula needs no check.
    runs_only_the_model = False
    calls_the_model = True  # False if the loop may call the model's parts, and not the model.
    # It builds the model and the loop itself, so no model is hooked and no optimizer is followed.
    is_self_contained = False
    loader_calls: Sequence[Target] = ()  # Where its loop waits for input, beside torch's loaders.
    backward_calls: Sequence[Target] = ()  # Those that go past `torch.autograd.backward`.
    closure_calls: Sequence[Target] = ()  # The user's code that it runs inside an optimizer's step.
    # The steps of optimizers that wrap torch's. One that returns `(False, ...)` has skipped.
    update_calls: Sequence[Target] = (Target("deepspeed.runtime.engine", "DeepSpeedEngine.step"),)

    def explain_absence(self, figure: str) -> str:
        """Why that figure is withheld, as `Patches` says it."""
        return ""

    def takes_megatrons_flags(self) -> bool:
        """Whether advice should name those."""
        return False

    def find_model(self) -> list[Any]:
        """The modules being trained, for when the user has not given them."""
        return []

    def find_other_models(self) -> list[Any]:
        """Models that run inside a step without being trained, such as a teacher."""
        return []

    def model_config(self) -> Any:
        """Something that FLOPs can be read from without chunks. A new object means a restart."""
        return None

    def own_shape(self) -> ModelShape | None:
        """The whole model, by the framework's own count. Its steps then bring their lengths."""
        return None

    def sequence_length(self, chunks: list[Any]) -> int | None:
        return None

    def packed_sums(self) -> PackedSums | None:
        """Of the latest batch, if the framework packs documents behind the user's back."""
        return None

    def layout(self, chunks: list[Any], world_size: int) -> Layout | None:
        """None if the model may be split in a way that can't be read."""
        return Layout()

    def stage_contents(self, chunks: list[Any]) -> StageContents:
        raise NotVisibleError("this stage's share of the FLOPs is not known")

    def microbatches(self) -> int:
        """How many a pipeline runs in the current step. 0 if that is not known."""
        return 0

    def token_scope(self, tokens: float, seq_len: int | None) -> TokenScope:
        """What the `tokens` of a user's own `report_step` cover, if the user has not said."""
        return TokenScope("replica")

    def requested_precision(self, chunks: list[Any]) -> str:
        return ""

    def may_quantize(self, chunks: list[Any]) -> bool | None:
        """Whether FP8 or FP4 is set up on any stage. None if the framework does not decide that."""
        return None

    def replays_graphs(self, chunks: list[Any]) -> bool | None:
        """Whether layers are captured in CUDA graphs. None if the framework has no say."""
        return None

    def compute_dtype(self, chunks: list[Any]) -> Any:
        """The dtype that FP32 weights are multiplied in, if the framework decides that."""
        return None

    def timed_modules(self, chunks: list[Any]) -> list[TimedModule] | None:
        """Modules with no collective, best first. None leaves the choice to the straggler timer."""
        return None


class Surroundings:
    """What the libraries in the process tell, whoever reports the steps."""

    def recognise(self, chunks: list[Any]) -> type[Framework]:
        return Framework

    def run_name(self) -> str | None:
        return None

    def program_name(self) -> str | None:
        """For a worker whose own command says nothing of the job."""
        return None

    def wraps_updates(self) -> bool:
        """Whether every optimizer's step is wrapped, and tells `Tap.timer` of itself."""
        return False

    def follow_loops(self, models: list[Any]) -> None:
        """Has the steps of these models counted as `run` would, until `stop_following`."""

    def stop_following(self) -> None:
        """Takes back what `follow_loops` has wrapped."""

    def call_when_training_returns(self, listener: Callable[[BaseException | None], None]) -> None:
        """For a launcher that runs the loop on a thread, so that no exit hook sees it end."""


def surroundings() -> Surroundings:
    return _surroundings


def set_surroundings(known: Surroundings) -> None:
    """`mfu_agent` gives those of `launch` as it is imported."""
    global _surroundings
    _surroundings = known


_surroundings = Surroundings()
