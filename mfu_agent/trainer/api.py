"""The functions that a training loop calls, and the one Reporter behind them."""

from __future__ import annotations

import atexit
import os
import sys
from _thread import RLock
from time import monotonic

from mfu_agent.trainer import options as _options
from mfu_agent.trainer.guard import swallow, untraced, warn_job, warn_once
from mfu_agent.trainer.inspection.inspector import Survey
from mfu_agent.trainer.inspection.modules import Chunks
from mfu_agent.trainer.inspection.placement import awaits_rank, find_placement, placement_problem
from mfu_agent.trainer.recording.phases import MAX_PHASE_NAME_LENGTH
from mfu_agent.trainer.recording.recorder import Reporter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

_reporter: Reporter | None = None
_arguments: dict[str, Any] = {}  # What earlier calls of `init` gave.
_off = False  # Disabled, failed, shut down or forked: only `init` starts a reporter.
_forked = False
_hooked = False
_had_steps = False
_last_figures: dict[str, float] = {}
_starting = RLock()  # A signal handler may call in while its own thread holds it.


def report_step(tokens: Any, dt: Any = None, *, seq_lens: Any = None, flops: Any = None) -> None:
    """Reports one optimizer step. It never raises, waits, or syncs the GPU.

    Args:
        tokens: What this data-parallel replica processed over all microbatches, or the global
            batch under `token_scope="global"`. A number, or a numpy or torch scalar.
        dt: The step's length in seconds. None means the time since the last call, less phases;
            a first such call only starts the clock.
        seq_lens: The documents' lengths, if the batch is packed. Same scope as `tokens`.
        flops: The step's model FLOPs, if you count them yourself. Same scope as `tokens`.
    """
    try:
        reporter = _reporter or (None if _off else untraced(current_reporter)())
        if reporter is None:
            return
        if seq_lens is None and flops is None:
            reporter.step(tokens, dt)
        else:
            untraced(Reporter.full_step)(reporter, tokens, dt, seq_lens, flops)
    except Exception as error:
        swallow(error, "reporting a step")


def init(
    model: Any = None,
    *,
    seq_len: int | None = None,
    flops_per_token: float | None = None,
    token_scope: str | None = None,
    model_parallel_size: int | None = None,
    precision: str | None = None,
    peak_tflops: float | None = None,
    run: str | None = None,
    address: str | Sequence[str] | None = None,
    attention: str | None = None,
    straggler: bool | None = None,
    owner: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> None:
    """Says what can't be found out, and starts the agent at once. Optional.

    An argument beats its MFU_AGENT_* variable, and a later call adds to an earlier one.

    Args:
        model: A module (or list of chunks), a config, a dict, or the path of a config.json.
        seq_len: Tokens in one sequence.
        flops_per_token: Forward and backward model FLOPs, in place of counting `model`.
        token_scope: What `tokens` covers: "replica" (the default) or "global".
        model_parallel_size: Ranks in one replica: TP x PP x CP.
        precision: fp32, tf32, fp16, bf16, fp8 or fp4, in place of what is observed.
        peak_tflops: One rank's peak, in place of the catalogue's.
        run: The run's name.
        address: The aggregator's HOST:PORT, or several shards'. With none, rank 0 hosts one.
        attention: Which attention scores count: "mask" (the default), "half" or "full".
        straggler: Whether to time one module of the model, to find slow ranks.
        owner: Whom alerts are routed to. The default is the user's login name.
        labels: Up to 8 labels of your own for `mfu_run_info`.

    Raises:
        ValueError: An argument is wrong. Nothing has changed.
    """
    global _off
    given = {name: value for name, value in locals().items() if name in _options.PARSERS}
    if _forked or _options.disabled():
        return
    arguments = {**_recall_arguments(), **_options.check_arguments(given)}
    size, world_size = arguments.get("model_parallel_size", 1), find_placement()[1]
    if world_size > 1 and world_size % size:
        raise ValueError(f"model_parallel_size={size} must divide the world size, {world_size}")
    try:
        options, survey = _prepare(arguments)
    except ValueError:
        raise
    except Exception as error:
        return swallow(error, "reading the model")
    try:
        with _starting:
            started_with = _reporter.session.channel.plan.read() if _reporter else {}
            if any(options.get(name) != started_with.get(name) for name in ("run", "address")):
                _stop(at_exit=False, wait=False)
            if _reporter is not None:
                _reporter.configure(options, survey)
            elif awaits_rank():
                _off = False  # Its first step starts the agent.
            else:
                _start(options, survey)
            _arguments.update(arguments)
            if Chunks(arguments.get("model")).get():
                _arguments["model"] = Chunks(
                    arguments["model"]
                )  # The user must be able to free it.
    except Exception as error:
        swallow(error, "starting")


class phase:
    """Names time spent outside steps: `with mfu_agent.phase("checkpoint"): ...`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._entered: list[Reporter | None] = []

    def __enter__(self) -> None:
        self._entered.append(None)
        try:
            name = self._name
            if not isinstance(name, str) or not name:
                warn_once("phase", "A phase's name must be text: this one is counted as 'other'.")
                name = "other"
            name = "".join(name[:MAX_PHASE_NAME_LENGTH])  # A plain str, even from an Enum.
            reporter = untraced(current_reporter)()
            if reporter and untraced(Reporter.enter_phase)(reporter, name):
                self._entered[-1] = reporter
        except Exception as error:
            swallow(error, "entering a phase")

    def __exit__(self, *exception: object) -> None:
        try:
            reporter = self._entered.pop()
            if reporter is not None and reporter is _reporter:
                untraced(Reporter.leave_phase)(reporter)
        except Exception as error:
            swallow(error, "leaving a phase")


def latest() -> dict[str, float]:
    """The run's newest figures, as a flat dict for a logger. It never waits.

    Keys are those of `mfu`, `mfu_datasheet`, `mfu_bf16`, `hfu`, `goodput`, `tokens_per_second`
    and `step_seconds` that are known. It is empty until the aggregator has answered, and while
    it can't be reached. After `shutdown` it holds the last figures.
    """
    try:
        return _read_figures(_reporter) if _reporter else dict(_last_figures)
    except Exception as error:
        swallow(error, "reading the latest figures")
        return {}


def shutdown() -> None:
    """Delivers the last steps, waiting 2 s at most, and stops the agent. It also runs at exit.

    Later steps are ignored, until `init` is called again.
    """
    _stop(at_exit=False)


def current_reporter() -> Reporter | None:
    """The reporter, started if need be, or None while reporting is off. It may raise."""
    global _off
    if _reporter is None and not _off:
        with _starting:
            if _reporter is None and not _off:
                try:
                    if not _options.disabled():
                        _start(*_prepare(_recall_arguments()))
                finally:
                    _off = _reporter is None
    return _reporter


def has_reported() -> bool:
    """Whether this process has reported a step, by any means."""
    return _had_steps or (_reporter is not None and _reporter.has_steps())


def _recall_arguments() -> dict[str, Any]:
    arguments = dict(_arguments)
    if isinstance(arguments.get("model"), Chunks):
        chunks = arguments.pop("model").get()
        if chunks:
            arguments["model"] = chunks if len(chunks) > 1 else chunks[0]
    return arguments


def _prepare(arguments: dict[str, Any]) -> tuple[dict[str, Any], Survey]:
    options, problems = _options.read_environment()
    options.update(arguments)
    problems = {name: text for name, text in problems.items() if name not in arguments}
    try:
        survey = Survey(options, problems)
    except ValueError as error:
        if "model" in arguments:
            raise
        problems["model"] = f"{_options.variable('model')} can't be used: {error}"
        del options["model"]
        survey = Survey(options, problems)
    for name, problem in problems.items():
        warn_job(f"variable {name}", problem)
    options.pop("model", None)
    options["said"] = list(problems.values())
    if placement_problem():
        warn_job("placement", placement_problem())
    return options, survey


def _start(options: dict[str, Any], survey: Survey) -> None:
    global _reporter, _hooked
    try:
        _reporter = Reporter(options, survey)
    except OSError as error:
        warn_once("agent", f"The agent could not be started ({error}). Training is not affected.")
        return
    _last_figures.clear()
    if not _hooked:
        _hooked = True
        atexit.register(_stop, at_exit=True)
        os.register_at_fork(after_in_child=_forget)
        workers = sys.modules.get("multiprocessing.util")
        if workers and sys.modules["multiprocessing"].parent_process():
            # A forked multiprocessing worker leaves through os._exit, past atexit.
            workers.Finalize(None, _stop, kwargs={"at_exit": True}, exitpriority=0)


def _stop(at_exit: bool, wait: bool = True) -> None:
    global _reporter, _off, _had_steps
    _had_steps = has_reported()
    reporter, _reporter = _reporter, None
    if reporter is None:
        return
    _off = True
    _arguments.clear()
    try:
        reporter.close(at_exit, wait)
        _last_figures.update(_read_figures(reporter))
        reporter.session.channel.close()
    except Exception as error:
        swallow(error, "shutting down")


def _forget() -> None:
    global _reporter, _off, _forked
    _reporter, _off, _forked = None, True, True


def _read_figures(reporter: Reporter) -> dict[str, float]:
    message = reporter.session.channel.figures.read()
    return dict(message["figures"]) if message and monotonic() < message["expires"] else {}
