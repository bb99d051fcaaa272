"""Times a plain loop's evaluations as the phase `eval`: of the model, of its core, or of a copy."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from mfu_agent.torch_access.hooks import HiddenHooks
from mfu_agent.torch_access.modules import WeakModules, classes, walk
from mfu_agent.trainer.steps.api import phase

if TYPE_CHECKING:
    from mfu_agent.trainer.work.watching.watcher import ModelWatcher

_CORE_RATIO = 0.9  # A part with this much of the trained weights is the network in a wrapper.
_MAX_COPIES = 8
# TorchScript takes no hooks, and one on the others turns off their fast path.
_UNFIT = {"ScriptModule", "TransformerEncoder", "TransformerEncoderLayer"}


class _Copy:
    """A copy that runs in two steps in a row is a teacher, and its work is the step's."""

    def __init__(self, step: int) -> None:
        self.called_in_step = step  # A copy that runs as soon as it is found is a teacher too.
        self.is_teacher = False
        self.hooks: HiddenHooks | None = None


class Evaluations:
    def __init__(self, find_watcher: Callable[[], ModelWatcher | None]) -> None:
        self.steps = 0
        self._find_watcher = find_watcher
        self._phase: phase | None = None
        self._cores = WeakModules()
        self._copies: WeakKeyDictionary[Any, _Copy] = WeakKeyDictionary()

    def follow(self, chunks: list[Any]) -> None:
        self._cores = WeakModules([core for chunk in chunks for core in _find_cores(chunk)])

    def find_copies(self, modules: Iterable[Any]) -> None:
        """As an EMA of the weights. It stays in eval mode, so only its calls show an evaluation."""
        cores = self._cores.get()
        own = {id(lineage[-1]) for _, lineage in walk(cores)}
        kinds = {type(core) for core in cores if not classes(core, "torch") & _UNFIT}
        for _, (*outer, module) in walk(one for one in modules if id(one) not in own):
            is_new = type(module) in kinds and id(module) not in own and module not in self._copies
            is_outermost = not any(type(one) in kinds for one in outer)
            if is_new and is_outermost and len(self._copies) < _MAX_COPIES:
                copy = self._copies[module] = _Copy(self.steps - 1)
                copy.hooks = HiddenHooks(module, self._see_copy)

    def see_mode(self, module: Any, is_training: object) -> None:
        """An evaluation lasts from `eval()` until `train()`, or until the model trains again."""
        if any(module is core for core in self._cores.get()):
            if is_training:
                self.end()
            elif module.training:
                self._begin()

    def end(self) -> None:
        evaluation, self._phase = self._phase, None
        if evaluation is not None:
            evaluation.__exit__()

    def close(self) -> None:
        self.end()
        for copy in self._copies.values():
            if copy.hooks is not None:
                copy.hooks.remove()
        self._copies.clear()

    def _see_copy(self, module: Any, *_: Any) -> None:
        if (copy := self._copies.get(module)) is None:  # A replica of DataParallel shares hooks.
            return
        if copy.called_in_step != self.steps:
            copy.is_teacher, copy.called_in_step = copy.called_in_step == self.steps - 1, self.steps
        has_gradients = sys.modules["torch"].is_grad_enabled()
        if not (copy.is_teacher or has_gradients) and self._is_between_steps():
            self._begin()

    def _is_between_steps(self) -> bool:
        """It is False once the trained model has run in the current step."""
        watcher = self._find_watcher()
        return watcher is not None and watcher.first_call_at is None

    def _begin(self) -> None:
        if watcher := self._find_watcher():
            watcher.on_training = self.end
        if self._phase is None:
            self._phase = phase("eval")
            self._phase.__enter__()


def _find_cores(module: Any) -> list[Any]:
    """The module, and each part inside it that has nearly all its trained weights."""

    def size(one: Any) -> int:
        return sum(weight.numel() for weight in one.parameters() if weight.requires_grad)

    cores, least = [module], _CORE_RATIO * size(module)
    while least and (inner := [one for one in cores[-1].children() if size(one) >= least]):
        cores.append(inner[0])
    return cores
