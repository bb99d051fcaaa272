"""The base of every integration: a framework that reports its own steps."""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

from mfu_agent.torch_access.modules import weights_of
from mfu_agent.trainer.steps.lifecycle import LIFECYCLE
from mfu_agent.trainer.steps.own_calls import callers_name_report_step
from mfu_agent.trainer.steps.sources import OWN_CALLS, Source

if TYPE_CHECKING:
    from mfu_agent.trainer.work.call_counter import WatchedCounter


class StepSource(Source):
    """Of all the sources that attach, the one with the highest `precedence` reports.

    A subclass sets `reported_scope`, overrides what its framework can tell, and names pauses
    with `mfu_agent.phase`. Its callbacks must be `guarded`, since these methods may raise.

    The least that a source needs is `reported_scope = "replica"`, `find_model`, and a call of
    `report(None, dt)` after each optimizer step. `find_model` gives any torch modules, the
    trained one first, and `find_other_models` those that only help, such as a teacher. `attach`
    hooks them, so it should come before the first forward pass, as should `job_changed` if they
    are found later. A step's tokens or samples are then those that went into the first model,
    and its FLOPs are counted by formula or observed. Calls inside a phase are not a step's.
    """

    shows_training = True  # Its first `attach` does, so the agent starts then.
    _was_attached = False

    def attach(self) -> bool:
        """Is called as each step begins. False if reporting is off, or another source reports.

        A first step that comes without a `dt` is timed from the first call.
        """
        if LIFECYCLE.source is not self and LIFECYCLE.admits(self):
            self._take_over()
        if LIFECYCLE.source is self and LIFECYCLE.queue:
            LIFECYCLE.queue.confirm_first_step()
            return True
        return False

    def detach(self) -> None:
        """Says that training has finished, though the process may live on."""
        self.give_way()
        if LIFECYCLE.source is self:
            LIFECYCLE.set_source(None)
            LIFECYCLE.finish_loop()

    def is_reporting(self, *_: Any, **__: Any) -> bool:
        return LIFECYCLE.source is self

    def job_changed(self) -> None:
        """Has the models hooked now, and the job inspected before the next step is counted."""
        if LIFECYCLE.source is self and LIFECYCLE.queue:
            LIFECYCLE.queue.follow_job()

    def restart_clock(self) -> None:
        """A step that comes without a `dt` is timed from now."""
        if LIFECYCLE.source is self and LIFECYCLE.queue:
            LIFECYCLE.queue.set_source(self)

    def see_batch(self, inputs: Mapping[str, Any], sequence_shards: int = 1) -> None:
        """Optional: a microbatch begins, with these keyword arguments for the model.

        They stand in for the model's own inputs where those can't be seen, or where ranks split
        the rows among them. `sequence_shards` is for rows that have been split already.
        """
        if counter := self._counter():
            counter.see_batch(inputs, sequence_shards)

    def report(
        self, tokens: Any, dt: Any, seq_lens: Any = None, squared_lengths: float | None = None
    ) -> None:
        """As `report_step`. The sum of the documents' squared lengths can replace `seq_lens`.

        `tokens` may be None, for the tokens or samples that were seen at the model's input.
        """
        if LIFECYCLE.source is self and LIFECYCLE.queue:
            LIFECYCLE.queue.add(tokens, dt, seq_lens, None, squared_lengths, monotonic())

    def _take_over(self) -> None:
        if not self._was_attached:  # A new source reports again after `shutdown`.
            if self.precedence < OWN_CALLS and callers_name_report_step():
                LIFECYCLE.expect_own_calls()
                if not LIFECYCLE.admits(self):
                    return
            self._was_attached = True
            LIFECYCLE.start(with_agent=self.shows_training)
            self._begin_training()
        if LIFECYCLE.queue is not None:
            LIFECYCLE.set_source(self)

    def _begin_training(self) -> None:
        """A new model begins a new run."""
        models = self.find_model()
        if LIFECYCLE.is_new_model(weights_of(models)):
            LIFECYCLE.begin_experiment(monotonic())
        LIFECYCLE.trained.add(models)

    def _counter(self) -> WatchedCounter | None:
        queue = LIFECYCLE.queue
        return queue.work.counter if queue and LIFECYCLE.source is self else None
