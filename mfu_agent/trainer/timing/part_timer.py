"""Tells the `PartClock` when the loop enters the model, a backward pass and an optimizer."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable
from typing import Any

from mfu_agent.channel.messages import Layout
from mfu_agent.safety.guard import contained, guarded
from mfu_agent.safety.patches import Patches
from mfu_agent.torch_access import autograd, targets
from mfu_agent.torch_access.compiler import as_hook, is_compiled, is_in_use, listening, surrounding
from mfu_agent.torch_access.distributed import exchanges_in_backward, is_inside_ddp, process_group
from mfu_agent.torch_access.entries import find_entries
from mfu_agent.torch_access.hooks import Tap
from mfu_agent.torch_access.modules import WeakModules
from mfu_agent.trainer.job.framework import Framework, surroundings
from mfu_agent.trainer.timing.part_clock import (
    AFTER_BACKWARD,
    BACKWARD,
    FORWARD,
    GRADIENT_SYNC,
    NO_GRADIENTS,
    OPTIMIZER,
    OUTSIDE,
    PartClock,
)
from mfu_agent.trainer.timing.skipped_updates import SkippedUpdates

_NO_FORWARD = (
    "The forward pass is not seen to begin, as when the model runs inside a compiled function or "
    "a CUDA graph."
)
_NO_MODEL = "The model is not known: pass it to mfu_agent.init, or use `mfu-agent run`."


class PartTimer:
    def __init__(self) -> None:
        self.clock, self.skips = PartClock(), SkippedUpdates()
        self.is_in_anomaly_mode = False  # As of the first backward pass after an inspection.
        self._has_read_mode = False
        self._patches = Patches()
        self._handles: list[Any] = []  # Of the hooks on all optimizers.
        self._search: Any = None  # The hook on all modules, while the model is looked for.
        self._models, self._found = WeakModules(), WeakModules()
        self._taps: list[Tap] = []
        self._has_searched = self._has_tapped_parts = self._is_closed = False
        self._has_peers = self._is_called_by_optimizer = False
        self._open_passes = self._open_updates = 0
        self._root_hook: Any = None
        self._scaler: Any = None  # While it steps, until its verdict on the gradients is read.
        self._has_gradients = bool  # It becomes torch's function, once there is anything to time.

    def follow(self, models: list[Any], framework: Framework, layout: Layout) -> str:
        """Is called at each inspection. Returns why steps have no parts, if that is known."""
        self._has_gradients, self._has_read_mode = sys.modules["torch"].is_grad_enabled, False
        self._wrap(framework)
        clock, models = self.clock, models or self._found.get()
        if self._has_peers != (process_group() is not None):
            self._has_peers = not self._has_peers
            self._tap(models)
        looks_further = bool(models) and clock.misses_forward and not self._has_tapped_parts
        if not self._models.holds(models) or looks_further:
            self._has_tapped_parts = self._models.holds(models)
            self._tap(models)
        if not models and self.skips.steps:
            self._search_for_model()
        is_pipelined = max(layout.sizes.get("pp", 1), layout.own_stages) > 1
        clock.pipeline_stage = layout.stage if is_pipelined else None
        if looks_further or not clock.misses_forward:
            return ""
        return _NO_FORWARD if models else _NO_MODEL

    def close(self) -> None:
        self._is_closed = True
        if Tap.timer is self:
            Tap.timer = None
        self._patches.undo()
        self.release_models()
        while self._handles:
            self._handles.pop().remove()

    def release_models(self) -> None:
        """Takes the hooks off, until the next inspection."""
        self._tap([])
        self._end_search()

    def begin_call(self) -> None:
        """Any module that mfu-agent has tapped is called."""
        clock = self.clock
        if clock.part != FORWARD and not self._open_passes and get_ident() == clock.thread:
            if clock.part != NO_GRADIENTS:  # Otherwise another tapped module has called this one.
                self._is_called_by_optimizer = clock.part == OPTIMIZER
            clock.enter(FORWARD if self._has_gradients() else NO_GRADIENTS)
            if clock.exchanges_after_backward and is_inside_ddp():
                clock.exchanges_after_backward = False

    def end_call(self) -> None:
        """A pass with gradients lasts until the backward pass, and so includes the loss."""
        clock = self.clock
        if clock.part == NO_GRADIENTS and get_ident() == clock.thread:
            clock.enter(OPTIMIZER if self._is_called_by_optimizer else OUTSIDE)

    def end_step(self) -> None:
        self._open_updates = 0  # No hook is told of an optimizer's step that raises.
        if self._scaler is not None:
            self._read_scaler()
        if self._search is not None:
            self._end_search()
        self.skips.steps += 1

    def _wrap(self, framework: Framework) -> None:
        Tap.timer, as_backward = self, surrounding(self._begin_backward, self._end_backward)
        as_update = surrounding(self._begin_scaled_update, self._end_scaled_update)
        as_frameworks = surrounding(self.begin_update, self._end_frameworks_update)
        self._patches.wrap_loaded(
            {
                **dict.fromkeys((targets.BACKWARD, *framework.backward_calls), as_backward),
                **dict.fromkeys(framework.update_calls, as_frameworks),
                **dict.fromkeys(framework.closure_calls, listening(self._enter_closure)),
                targets.SCALER_STEP: as_update,
                targets.REGISTER_COMM_HOOK: self._timing_comm_hooks,
            }
        )
        if not (self._handles or surroundings().wraps_updates()):
            hooks = sys.modules["torch.optim.optimizer"]
            begin = as_hook(self.begin_update, on_optimizer=True)
            end = as_hook(self.end_update, on_optimizer=True)
            self._handles = [
                hooks.register_optimizer_step_pre_hook(begin),
                hooks.register_optimizer_step_post_hook(end),
            ]

    def _tap(self, models: list[Any]) -> None:
        """The parts of a model are tapped only if the loop turns out to call those directly."""
        with_parts = self._has_tapped_parts and not any(is_compiled((one,)) for one in models)
        entries = [find_entries(model, with_parts) for model in models]
        modules = [module for own in entries for _, module in (own if with_parts else own[:1])]
        earlier, self._taps = self._taps, list(map(Tap.hold, modules))
        for tap in earlier:
            tap.release()
        self._models = WeakModules(models)
        self.clock.exchanges_after_backward = self._has_peers and not exchanges_in_backward(models)

    def _search_for_model(self) -> None:
        """For one step, in a loop that has named no model. torch.compile would warn of the hook."""
        if not self._has_searched and not is_in_use():
            hooks, self._has_searched = sys.modules["torch.nn.modules.module"], True
            self._search = hooks.register_module_forward_pre_hook(as_hook(self._see_module))

    def _end_search(self) -> None:
        search, self._search = self._search, None
        if search is not None:
            search.remove()

    def _see_module(self, module: Any, *_: Any) -> None:
        is_training = get_ident() == self.clock.thread and self._has_gradients()
        if is_training and any(weight.requires_grad for weight in module.parameters()):
            self._end_search()
            self._found = WeakModules(module)
            self._tap([module])
            self.begin_call()

    def _begin_backward(self, *args: Any) -> bool:
        if self._open_passes or self._is_closed or get_ident() != self.clock.thread:
            return False
        self.clock.enter(BACKWARD)
        if not self._has_read_mode:
            self.is_in_anomaly_mode = sys.modules["torch"].is_anomaly_enabled()
            self._has_read_mode = True
        if self._has_peers and args:
            self._root_hook = autograd.call_after_graph(args[0], self._begin_exchange)
        self._open_passes = 1
        return True

    def _begin_exchange(self) -> None:
        """DDP and FSDP wait for their collectives once all gradients have been computed."""
        with contained("timing a step's parts"):
            self.clock.enter(GRADIENT_SYNC)

    def _end_backward(self, _result: Any) -> None:
        self._open_passes, hook, self._root_hook = 0, self._root_hook, None
        if hook is not None:
            hook.remove()
        # Lightning and LBFGS run both passes inside the optimizer's step.
        self.clock.enter(OPTIMIZER if self._open_updates else AFTER_BACKWARD)

    def _timing_comm_hooks(self, register: Callable[..., Any]) -> Callable[..., Any]:
        """A hook that compresses gradients, or blocks, does so inside the backward pass."""

        def begin(*_: Any) -> bool:
            is_in_pass = self.clock.part == BACKWARD and not self._is_closed
            if is_in_pass:
                self.clock.enter(GRADIENT_SYNC)
            return is_in_pass

        timed = surrounding(begin, lambda *_: self.clock.enter(BACKWARD))
        return lambda reducer, state, hook: register(reducer, state, timed(hook))

    def begin_update(self, *_: Any) -> bool:
        if self._open_passes or self._is_closed or get_ident() != self.clock.thread:
            return False  # An optimizer may step in a gradient's hook.
        self._open_updates += 1
        self.clock.enter(OPTIMIZER)
        return True

    def end_update(self, *_: Any) -> None:
        if not self._open_passes and get_ident() == self.clock.thread:
            if self._open_updates > 1:
                self._open_updates -= 1
            else:
                self._open_updates = 0
                self.clock.enter(OUTSIDE)

    @guarded
    def _enter_closure(self, *_: Any, **__: Any) -> None:
        """The user's code is no part of the update, though the optimizer calls it."""
        if self.clock.part == OPTIMIZER and get_ident() == self.clock.thread:
            self.clock.enter(OUTSIDE)

    def _begin_scaled_update(self, scaler: Any, *_: Any) -> bool:
        if has_begun := self.begin_update():
            self._scaler = scaler
        return has_begun

    def _end_scaled_update(self, *_: Any) -> None:
        self.end_update()
        self._read_scaler()

    def _read_scaler(self) -> None:
        scaler, self._scaler = self._scaler, None
        if scaler is not None:
            self.skips.see_scaler(scaler)

    def _end_frameworks_update(self, result: Any) -> None:
        if isinstance(result, tuple) and result and result[0] is False:
            self.skips.see_skip()
        self.end_update()
