"""Starts and stops this process's reporting."""

from __future__ import annotations

import atexit
import os
import sys
from _thread import RLock
from collections.abc import Iterable
from time import monotonic
from typing import Any

from mfu_agent.channel.messages import Ending, Trial
from mfu_agent.channel.process import EXIT_WAIT_SECONDS
from mfu_agent.safety.guard import contained, warn_once
from mfu_agent.safety.interruptions import pass_on_interruption
from mfu_agent.settings.table import JOB_OPTIONS
from mfu_agent.settings.variable import read_variables
from mfu_agent.torch_access.distributed import process_group
from mfu_agent.torch_access.live_modules import LIVE_MODULES
from mfu_agent.torch_access.modules import WeakModules, weights_in, weights_of
from mfu_agent.trainer.job import options, placement
from mfu_agent.trainer.job.framework import surroundings
from mfu_agent.trainer.job.placement import warn_on_rank_zero
from mfu_agent.trainer.link import endings
from mfu_agent.trainer.link.agent_link import AgentLink, departing_links, reap_departed_agents
from mfu_agent.trainer.steps.experiments import NewOptimizers, TrainedModels
from mfu_agent.trainer.steps.inspector import JobInspector
from mfu_agent.trainer.steps.own_calls import callers_name_report_step
from mfu_agent.trainer.steps.sources import OWN_CALLS, Source
from mfu_agent.trainer.steps.step_queue import StepQueue

_MAX_DEPARTING_AGENTS = 8
_TOO_FAST = "New models come faster than agents can start, so some of them share a run."


class Lifecycle:
    """A step always starts the agent. Before one, only a process that looks like a rank does."""

    def __init__(self) -> None:
        self.queue: StepQueue | None = None
        self.source: Source | None = None  # The integration that reports in the user's place.
        self._has_own_calls = False  # The user's `report_step` has reported a step.
        self.exit_watch = endings.ExitWatch()
        self.trained = TrainedModels()  # In the current run.
        self._optimizers = NewOptimizers(self._is_for_new_model)
        self._last_trial = 0
        self._arguments: dict[str, Any] = {}  # From earlier calls of `init`.
        self._is_off = False  # Disabled, failed, shut down or forked: a step starts no queue.
        self._had_steps = False
        self.has_started = False  # An agent has, and so the exit hooks are in place.
        self._is_tentative = False  # Nothing has shown yet that this process is meant to train.
        self._inherited_group_id = id(None)  # Of the process group that a fork left here.
        self._ended_link: AgentLink | None = None
        self._exception_at_shutdown = ""  # The type of one that may yet end the process.
        self._last_figures: dict[str, float] = {}
        self._lock = RLock()  # A signal handler may call in while its own thread holds the lock.
        os.register_at_fork(after_in_child=self._forget_parent)

    def configure(self, given: dict[str, Any]) -> None:
        """Takes the arguments of `init`. Raises ValueError for a wrong one, and nothing else."""
        if options.disabled():
            return
        arguments, earlier = options.check_arguments(given), self._earlier_arguments()
        # Arguments that belong to an earlier run are not carried into one with another name.
        is_in_use = "run" in earlier or (self.queue is not None and self.queue.has_steps())
        current_run = self.queue.destination[0] if self.queue else earlier.get("run")
        if not is_in_use or arguments.get("run", current_run) == current_run:
            arguments = {**earlier, **arguments}
        size = arguments.get("model_parallel_size", 1)
        world_size = placement.find_placement().world_size
        if world_size > 1 and world_size % size:
            raise ValueError(f"model_parallel_size={size} must divide the world size, {world_size}")
        inspector = _make_inspector(arguments)
        with contained("starting"), self._lock:
            inspector.found_model = (
                self.queue.inspector.found_model if self.queue else WeakModules()
            )
            if self.queue and self.queue.destination != inspector.options.destination:
                has_steps = self.queue.has_steps()
                self._stop(Ending("exited" if has_steps else "withdrawn", "", monotonic()), False)
            models = WeakModules(given.get("model")).get()
            if "run" not in arguments and self.is_new_model(weights_of(models)):
                self.begin_experiment(monotonic())
            if self.queue is None:
                self._make_queue(inspector)
            else:
                self.queue.replace_inspector(inspector)
            self.trained.add(models)
            self._arguments = arguments
            if (chunks := WeakModules(arguments.get("model"))).get():
                self._arguments["model"] = chunks  # The user must be able to free the model.
            self.start()
            if models and not (self._has_own_calls or callers_name_report_step()):
                surroundings().follow_loops(models)

    def report_step(self, tokens: Any, dt: Any, seq_lens: Any, flops: Any) -> None:
        called_at = monotonic()  # `dt` ends here, however long the following takes.
        source = self.source
        if source is not None and source.precedence > OWN_CALLS:
            return
        optimizers = self._optimizers
        if optimizers.made or (not optimizers.is_following and "torch.optim" in sys.modules):
            self._follow_optimizers()
        if (queue := self.queue or self.ensure_queue()) is None:
            return
        if not self._has_own_calls:
            self.expect_own_calls()
        if source is None:
            return queue.add(tokens, dt, seq_lens, flops, None, called_at)
        self.source = None
        source.give_way()
        queue.take_over(tokens, dt, seq_lens, flops, called_at)

    def expect_own_calls(self) -> None:
        self._has_own_calls = True
        surroundings().stop_following()

    def offer_model(self, models: list[Any]) -> None:
        """For the user's own calls, which need the model as any source does."""
        if self._has_own_calls and not self.has_reported() and (queue := self.ensure_queue()):
            queue.inspector.found_model = WeakModules(models)
            queue.follow_job()

    def start_tentatively(self) -> None:
        """If the process then ends well with no step, it leaves no run."""
        if self.queue is None and not self._is_off:
            self.start()
            self._is_tentative = True

    def start(self, with_agent: bool = True) -> None:
        """Turns reporting on, even after `shutdown`, and starts the agent of a likely rank."""
        self._is_off = self._is_tentative = False
        queue = self.ensure_queue()
        has_own_group = id(process_group()) not in (id(None), self._inherited_group_id)
        if queue and with_agent and (has_own_group or not placement.is_child_process()):
            queue.start_agent()

    def is_new_model(self, weights: Iterable[Any]) -> bool:
        """Whether the run has steps, and none of them has trained a model with these weights."""
        has_steps = self.queue is not None and self.queue.has_steps()
        return has_steps and self.trained.are_strangers_to(weights)

    def _is_for_new_model(self, optimizer: Any) -> bool:
        """In a loop that reports by itself, under a name that the user has not given."""
        if self.queue is None or self.source is not None or "run" in self._arguments:
            return False
        weights = weights_in([optimizer])
        if self.trained.is_empty and self.queue.has_steps():
            # The first model was made before anything was followed, and so is not among these.
            return bool(LIVE_MODULES.find_owners(set(map(id, weights))))
        if not (is_new := self.is_new_model(weights)):
            self.trained.add((), weights)
        return is_new

    def _follow_optimizers(self) -> None:
        with contained("looking for a new optimizer"):
            if not (self._optimizers.is_following or self._is_off or options.disabled()):
                self._optimizers.follow()
            made, are_alone = self._optimizers.settle()
            weights, queue = weights_in(made), self.queue
            if are_alone and queue and queue.has_steps():
                queue.inspector.found_model = WeakModules()
                self.begin_experiment(self._optimizers.made_at)
            if made and (are_alone or not self.trained.is_empty):
                self.trained.add((), weights)

    def begin_experiment(self, since: float, trial: int | None = None) -> bool:
        """Ends the run at `since`, and begins the next, or takes an earlier `trial` up again."""
        with self._lock:
            queue = self.queue
            reap_departed_agents()
            if queue is None or len(departing_links) >= _MAX_DEPARTING_AGENTS:
                warn_on_rank_zero("experiments", _TOO_FAST)
                return False
            self._had_steps, self.queue, self.trained = True, None, TrainedModels()
            queue.close(Ending("exited", "", since), wait=False)
            self._last_trial += trial is None
            self._make_queue(
                queue.inspector,
                Trial(self._last_trial) if trial is None else Trial(trial, is_resumed=True),
            )
            self.start()
            return True

    def prepare_for_phase(self) -> StepQueue | None:
        """A process that is alone may be about to spawn the ranks, so its phase starts no agent."""
        if not self._is_off and placement.find_placement().world_size > 1:
            self.start()
        return self.ensure_queue()

    def ensure_queue(self) -> StepQueue | None:
        """The queue, or None while reporting is off."""
        if self.queue is None and not self._is_off:
            with self._lock:
                if self.queue is None and not self._is_off:
                    try:
                        if not options.disabled():
                            self._make_queue(_make_inspector(self._earlier_arguments()))
                    finally:
                        self._is_off = self.queue is None
        return self.queue

    def admits(self, source: Source) -> bool:
        """Whether no source of a higher precedence reports."""
        if self.source is not None:
            return source.precedence >= self.source.precedence
        return source.precedence > OWN_CALLS or not self._has_own_calls

    def set_source(self, source: Source | None) -> None:
        earlier, self.source = self.source, source
        if source and earlier and earlier.precedence < source.precedence:
            earlier.give_way()
        if self.queue is not None:
            self.queue.set_source(source)

    def finish_loop(self, is_cell: bool = False) -> None:
        with contained("finishing the loop"):
            if self.source is not None:
                self.source.leave_loop()
            if self.queue is not None:
                self.queue.finish_loop(is_cell)

    def has_reported(self) -> bool:
        return self._had_steps or (self.queue is not None and self.queue.has_steps())

    def latest_figures(self) -> dict[str, float]:
        return self.queue.link.read_figures() if self.queue else dict(self._last_figures)

    def shut_down(self) -> None:
        """An exception that is on its way may yet be caught, so only the exit hook reports it."""
        error = sys.exc_info()[1]
        is_catchable = isinstance(error, Exception)
        if self.queue is not None:
            self._stop(endings.describe_ending(None if is_catchable else error), wait=True)
            self._exception_at_shutdown = type(error).__name__ if is_catchable else ""
        self.source = None

    def at_exit(self) -> None:
        with contained("shutting down"):
            error, link = self.exit_watch.fatal_error(), self._ended_link
            ending, name = endings.describe_ending(error), self._exception_at_shutdown
            deadline, self._exception_at_shutdown = monotonic() + EXIT_WAIT_SECONDS, ""
            was_fatal = name and endings.comes_from(error, name)
            if self.queue is not None:
                if ending.kind == "exited" and self._is_tentative and not self.has_reported():
                    ending = ending._replace(kind="withdrawn")
                is_unsure = error is None and not self.exit_watch.sees_all_exits
                self._stop(ending._replace(awaits_status=is_unsure), wait=True)
            elif link and link.ending and ending.kind == "exception" and was_fatal:
                link.agent.wait(deadline)  # Another agent delivers the corrected ending.
                link.end(ending._replace(detail=name[:100], time=link.ending.time))
            for link in departing_links:
                link.agent.wait(deadline)
                link.agent.kill_if_frozen()
            departing_links.clear()

    def _at_hard_exit(self, error: SystemExit) -> None:
        if self.queue is not None:  # It takes no lock: another thread may be stuck with it.
            self.queue.confirm_first_step()
            self.queue.link.ending = endings.describe_ending(error)
            self.queue.link.publish_status()

    def _at_thread_end(self, error: BaseException | None) -> None:
        if self.queue is not None:
            self._stop(endings.describe_ending(error), wait=True)
            self._is_off = False  # The worker may be given another training function.

    def _stop(self, ending: Ending, wait: bool) -> None:
        with contained("shutting down"):
            if self.source is not None:
                self.source.leave_loop()
            surroundings().stop_following()
        self._had_steps = self.has_reported()
        queue, self.queue = self.queue, None
        self._is_off, self._arguments = True, {}
        self.trained, self._last_trial = TrainedModels(), 0
        with contained("shutting down"):
            self._optimizers.close()
            if queue is not None:
                self._ended_link = queue.link
                try:
                    queue.close(ending, wait)
                finally:
                    queue.inspector.close()
                queue.link.agent.wait(ending.time + EXIT_WAIT_SECONDS * wait)
                self._last_figures = queue.link.read_figures()
                reap_departed_agents()

    def _earlier_arguments(self) -> dict[str, Any]:
        arguments = dict(self._arguments)
        if isinstance(arguments.get("model"), WeakModules) and (
            chunks := arguments.pop("model").get()
        ):
            arguments["model"] = chunks if len(chunks) > 1 else chunks[0]
        return arguments

    def _make_queue(self, inspector: JobInspector, trial: Trial | None = None) -> None:
        try:
            self.queue = StepQueue(inspector, self.source, self._add_exit_hooks, trial or Trial())
        except OSError as error:
            pass_on_interruption(error)
            message = f"The agent could not be started ({error}). Training is not affected."
            return warn_once("agent", message)
        self._last_figures, self._ended_link = {}, None

    def _add_exit_hooks(self) -> None:
        surroundings().call_when_training_returns(self._at_thread_end)
        if self.has_started:
            return
        self.has_started = True
        atexit.register(self.at_exit)
        self.exit_watch.follow_exits(self._at_hard_exit)
        endings.call_after_each_cell(lambda: self.finish_loop(is_cell=True))
        workers = sys.modules.get("multiprocessing.util")
        if workers and sys.modules["multiprocessing"].parent_process():
            # A forked multiprocessing worker leaves through os._exit, past atexit.
            workers.Finalize(None, self.at_exit, exitpriority=0)
            self.exit_watch.follow_worker()

    def _forget_parent(self) -> None:
        """A fork of a rank that steps is a helper, until it calls `init` itself."""
        self._is_off = self._is_off or self.has_reported()
        self.queue = self.source = self._ended_link = None
        self._had_steps = self.has_started = False
        self._lock, self.exit_watch = RLock(), endings.ExitWatch()
        self._inherited_group_id = id(process_group())
        departing_links.clear()


def _make_inspector(arguments: dict[str, Any]) -> JobInspector:
    """Adds the variables to the arguments. Raises ValueError if the model argument is wrong."""
    given, problems = read_variables(JOB_OPTIONS)
    given.update(arguments)
    problems = {name: text for name, text in problems.items() if name not in arguments}
    try:
        inspector = JobInspector(options.Options(**given), problems)
    except ValueError as error:
        if "model" in arguments:
            raise
        problems["model"] = f"MFU_AGENT_MODEL can't be used: {error}"
        del given["model"]
        inspector = JobInspector(options.Options(**given), problems)
    for name, problem in problems.items():
        warn_on_rank_zero(f"variable {name}", problem)
    if problem := placement.placement_problem():
        warn_on_rank_zero("placement", problem)
    return inspector


LIFECYCLE = Lifecycle()
