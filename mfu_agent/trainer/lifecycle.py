"""Starts and stops this process's reporting."""

from __future__ import annotations

import atexit
import os
import sys
from _thread import RLock
from typing import Any

from mfu_agent.trainer import options
from mfu_agent.trainer.frameworks.framework import Framework
from mfu_agent.trainer.guard import contained, warn_on_rank_zero, warn_once
from mfu_agent.trainer.inspection.inspector import JobInspector
from mfu_agent.trainer.inspection.modules import Chunks
from mfu_agent.trainer.inspection.placement import awaits_rank, find_placement, placement_problem
from mfu_agent.trainer.recording.recorder import StepRecorder


class Lifecycle:
    def __init__(self) -> None:
        self.recorder: StepRecorder | None = None
        self.source: Framework | None = None  # The integration that reports in the user's place.
        self._arguments: dict[str, Any] = {}  # From earlier calls of `init`.
        self._is_off = False  # Disabled, failed, shut down or forked: a step starts no recorder.
        self._is_forked = self._has_exit_hook = self._had_steps = False
        self._last_figures: dict[str, float] = {}
        self._lock = RLock()  # A signal handler may call in while its own thread holds the lock.

    def configure(self, given: dict[str, Any]) -> None:
        """Takes the arguments of `init`. Raises ValueError for a wrong one, and nothing else."""
        if self._is_forked or options.disabled():
            return
        arguments = {**self._earlier_arguments(), **options.check_arguments(given)}
        size, world_size = arguments.get("model_parallel_size", 1), find_placement().world_size
        if world_size > 1 and world_size % size:
            raise ValueError(f"model_parallel_size={size} must divide the world size, {world_size}")
        inspector = _make_inspector(arguments)
        with contained("starting"), self._lock:
            if self.recorder and self.recorder.destination != inspector.options.destination:
                self.stop(at_exit=False, wait=False)
            if self.recorder is not None:
                self.recorder.replace_inspector(inspector)
            elif awaits_rank():
                self._is_off = False  # The first step starts the agent.
            else:
                self._start(inspector)
            self._arguments = arguments
            if (chunks := Chunks(arguments.get("model"))).get():
                self._arguments["model"] = chunks  # The user must be able to free the model.

    def ensure_started(self) -> StepRecorder | None:
        """The recorder, or None while reporting is off."""
        if self.recorder is None and not self._is_off:
            with self._lock:
                if self.recorder is None and not self._is_off:
                    try:
                        if not options.disabled():
                            self._start(_make_inspector(self._earlier_arguments()))
                    finally:
                        self._is_off = self.recorder is None
        return self.recorder

    def set_source(self, source: Framework | None) -> None:
        self.source = source
        if self.recorder is not None:
            self.recorder.set_source(source)

    def has_reported(self) -> bool:
        return self._had_steps or (self.recorder is not None and self.recorder.has_steps())

    def latest_figures(self) -> dict[str, float]:
        return self.recorder.link.read_figures() if self.recorder else dict(self._last_figures)

    def stop(self, at_exit: bool, wait: bool = True) -> None:
        self._had_steps = self.has_reported()
        recorder, self.recorder = self.recorder, None
        if recorder is not None:
            self._is_off, self._arguments = True, {}
            with contained("shutting down"):
                recorder.close(at_exit, wait)
                self._last_figures = recorder.link.read_figures()
                recorder.link.channel.close()

    def _earlier_arguments(self) -> dict[str, Any]:
        arguments = dict(self._arguments)
        if isinstance(arguments.get("model"), Chunks) and (chunks := arguments.pop("model").get()):
            arguments["model"] = chunks if len(chunks) > 1 else chunks[0]
        return arguments

    def _start(self, inspector: JobInspector) -> None:
        try:
            self.recorder = StepRecorder(inspector, self.source)
        except OSError as error:
            message = f"The agent could not be started ({error}). Training is not affected."
            return warn_once("agent", message)
        self._last_figures = {}
        if not self._has_exit_hook:
            self._has_exit_hook = True
            atexit.register(self.stop, at_exit=True)
            os.register_at_fork(after_in_child=self._forget_parent)
            workers = sys.modules.get("multiprocessing.util")
            if workers and sys.modules["multiprocessing"].parent_process():
                # A forked multiprocessing worker leaves through os._exit, past atexit.
                workers.Finalize(None, self.stop, kwargs={"at_exit": True}, exitpriority=0)

    def _forget_parent(self) -> None:
        self.recorder, self._is_off, self._is_forked = None, True, True


def _make_inspector(arguments: dict[str, Any]) -> JobInspector:
    """Adds the variables to the arguments. Raises ValueError if the model argument is wrong."""
    given, problems = options.read_environment()
    given.update(arguments)
    problems = {name: text for name, text in problems.items() if name not in arguments}
    try:
        inspector = JobInspector(options.Options(**given), problems)
    except ValueError as error:
        if "model" in arguments:
            raise
        problems["model"] = f"{options.variable('model')} can't be used: {error}"
        del given["model"]
        inspector = JobInspector(options.Options(**given), problems)
    for name, problem in problems.items():
        warn_on_rank_zero(f"variable {name}", problem)
    if problem := placement_problem():
        warn_on_rank_zero("placement", problem)
    return inspector


LIFECYCLE = Lifecycle()
