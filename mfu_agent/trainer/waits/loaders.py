"""Times data loaders, by wrapping their classes' methods. Instances, and pickles, stay the same."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from mfu_agent.trainer.guard import swallow
from mfu_agent.trainer.waits.clock import INPUT, WaitClock

# transformers' Trainer, accelerate and Lightning all draw their batches through the first two.
_METHODS = (
    ("torch.utils.data.dataloader", "_BaseDataLoaderIter", "__next__"),
    ("torch.utils.data.dataloader", "DataLoader", "__iter__"),  # It starts each epoch's workers.
    ("megatron.core.rerun_state_machine", "RerunDataIterator", "__next__"),
)


class LoaderTimer:
    def __init__(self, clock: WaitClock) -> None:
        self._clock: WaitClock | None = clock
        self._wrapped: dict[tuple[Any, str], Any] = {}

    def attach(self) -> None:
        """Wraps the methods whose modules have been imported by now."""
        for module, class_name, name in _METHODS:
            owner = getattr(sys.modules.get(module), class_name, None)
            is_there = isinstance(owner, type) and name in vars(owner)
            if is_there and (owner, name) not in self._wrapped:
                self._wrapped[owner, name] = self._timed(vars(owner)[name])
                setattr(owner, name, self._wrapped[owner, name])

    def close(self) -> None:
        """A wrapper that somebody else has wrapped stays, and only passes calls on."""
        self._clock = None
        for (owner, name), wrapper in self._wrapped.items():
            if getattr(owner, name) is wrapper:
                setattr(owner, name, wrapper.__wrapped__)
        self._wrapped = {}

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        compiler = getattr(sys.modules.get("torch"), "compiler", None)
        is_compiling = getattr(compiler, "is_compiling", bool)

        @wraps(method)
        def timed(loader: Any, *args: Any, **kwargs: Any) -> Any:
            clock = None if is_compiling() else self._clock
            if clock is None or not _begin(clock, loader):
                return method(loader, *args, **kwargs)
            try:
                return method(loader, *args, **kwargs)
            finally:
                try:
                    clock.end()
                except Exception as error:
                    swallow(error, "timing the data loader")

        return timed


def _begin(clock: WaitClock, loader: Any) -> bool:
    try:
        workers = vars(loader).get("_num_workers")
        if type(workers) is int and clock.phases.current in ("", clock.input_phase):
            clock.loader_workers = workers
        return clock.begin(INPUT)
    except Exception as error:
        swallow(error, "timing the data loader")
        return False
