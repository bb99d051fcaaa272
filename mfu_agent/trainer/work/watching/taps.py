"""Decides which modules of the models carry our hooks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

from mfu_agent.flops.sources import unwrap_model
from mfu_agent.safety.guard import contained
from mfu_agent.torch_access.compiler import is_compiled, is_compiled_in_place, run_uncompiled
from mfu_agent.torch_access.entries import argument_names, find_entries, would_be_traced
from mfu_agent.torch_access.hooks import Listener, Tap
from mfu_agent.torch_access.modules import COMPILED_CHILD, classes
from mfu_agent.trainer.work.inputs.call_reader import CallReader
from mfu_agent.trainer.work.inputs.calls import Call

PROBATION_STEPS = 16  # Hooks come off if so many steps in a row have not needed them.


class ModelTaps:
    """A hook makes torch call a module in a slower way, so each stays only while it is of use."""

    def __init__(
        self,
        models: list[Any],
        with_parts: bool,
        before: Callable[..., None],
        after: Callable[[Any], None],
    ) -> None:
        """`before` is given the module's `CallReader`, the module, and the call's arguments."""
        self.part_ids: set[int] = set()  # Of the tapped parts of a model, while on probation.
        self.batch_reader: CallReader | None = None  # It exists while the hooks are suspended.
        self._models, self._before, self._after = [ref(model) for model in models], before, after
        self._taps: dict[int, tuple[Tap, Listener]] = {}
        self._missed_steps = 0
        self._models_alone_steps = 0  # In a row, in which no part of a model was called directly.
        self._hook(with_parts)
        self._stop_awaiting_compile: Callable[[], object] = int
        if any(map(would_be_traced, models)):
            hooks = sys.modules["torch.nn.modules.module"]
            run_uncompiled(ModelTaps._see_child.__code__)
            handle = hooks.register_module_module_registration_hook(self._see_child)
            self._stop_awaiting_compile = handle.remove

    def see_first_call(self, module: Any) -> None:
        """A module that was compiled in place is about to have the hooks inside it traced."""
        self._stop_awaiting_compile()
        if is_compiled_in_place(module):
            self._unhook({id(one) for one in module.modules()} - {id(module)})

    def see_missed_step(self) -> None:
        """The loop calls the model's parts. Those of a compiled model are left alone."""
        self._missed_steps += 1
        if self._missed_steps == 1:
            models = [model for reference in self._models if (model := reference()) is not None]
            self._hook(with_parts=not any(is_compiled((model,)) for model in models))

    def see_new_path(self) -> None:
        """The loop does something else now, so hooks that had come off go back on, and stay."""
        self.resume()
        if self._models_alone_steps == PROBATION_STEPS:
            self._models_alone_steps += 1
            self._hook(with_parts=True)

    def unhook_unused_parts(self, calls: list[Call]) -> None:
        if any(call.entry for call in calls):
            self.part_ids = set()
        self._models_alone_steps = self._models_alone_steps + 1 if calls and self.part_ids else 0
        if self._models_alone_steps == PROBATION_STEPS:
            self._unhook(self.part_ids)
            self.part_ids = set()

    def suspend(self) -> None:
        """For a framework whose batches are the first model's calls. A compiled one keeps them."""
        model = self._models[0]()
        if model is not None and all(tap.can_suspend() for tap, _ in self._taps.values()):
            self.batch_reader = _make_reader(0, model, "", model)
            for tap, _ in self._taps.values():
                tap.suspend()

    def resume(self) -> None:
        self.batch_reader = None
        for tap, _ in self._taps.values():
            tap.resume()

    def close(self) -> None:
        self._stop_awaiting_compile()
        self.resume()
        self._unhook(set(self._taps))

    def _hook(self, with_parts: bool) -> None:
        for number, reference in enumerate(self._models):
            if (model := reference()) is None:
                continue
            for path, module in find_entries(model, with_parts):
                if id(module) not in self._taps:
                    before = partial(self._before, _make_reader(number, model, path, module))
                    self._taps[id(module)] = Tap.listen(module, before, self._after), before
                    if path and with_parts and not self._models_alone_steps:
                        self.part_ids.add(id(module))

    def _unhook(self, module_ids: set[int]) -> None:
        for key in module_ids & self._taps.keys():
            tap, listener = self._taps.pop(key)
            tap.close(listener)

    def _see_child(self, parent: Any, name: str, child: Any) -> None:
        """Moves our hooks to torch.compile's wrapper, where they leave the graph as it is."""
        if name == COMPILED_CHILD and id(child) in self._taps:
            with contained("hooking a compiled model"):
                if "OptimizedModule" in classes(parent, "torch"):
                    _, listener = self._taps[id(child)]
                    self._unhook({id(child)})
                    self._taps[id(parent)] = Tap.listen(parent, listener, self._after), listener


def _make_reader(number: int, model: Any, path: str, module: Any) -> CallReader:
    config = getattr(unwrap_model(model), "config", None)
    has_decoder = getattr(config, "is_encoder_decoder", False) is True
    return CallReader(number, path, argument_names(module), has_decoder)
