"""Finds the steps of a loop that has no torch optimizer, by the changes of a few weights."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any
from weakref import ref

from mfu_agent.torch_access.autograd import NO_BACKWARD, backward_task, count_writes, has_modes
from mfu_agent.torch_access.compiler import is_compiled
from mfu_agent.torch_access.cuda import is_capturing
from mfu_agent.torch_access.distributed import local_tensor
from mfu_agent.torch_access.entries import find_entries
from mfu_agent.torch_access.hooks import HiddenHooks, Tap
from mfu_agent.torch_access.modules import WeakModules, classes, own_weights, walk
from mfu_agent.trainer.steps import values

_PROBES, _SAMPLED_VALUES = 4, 64
_SAMPLED_UPDATES = 8  # The first may change nothing, as at a learning rate of 0.
_MAX_PASSES = 1024  # In one step. More are no training, as in a server that computes gradients.


class HandUpdates:
    """A pass is a call of the model that a backward pass follows. An update shows at the next call.

    torch counts the writes to a weight, except those through `.data`. For those, a few values are
    copied after each of the first passes, with no wait, to learn how many passes make a step.
    """

    def __init__(self, modules: list[Any], on_update: Callable[[list[Any], Any], None]) -> None:
        """Is made after the first backward pass. `on_update` takes the models, and `dt` or None."""
        self._on_update = on_update
        found = [(one, _trained(one)) for one in modules]
        with_gradients = [(one, [w for w in own if _get(w).grad is not None]) for one, own in found]
        found = [pair for pair in with_gradients if pair[1]] or [pair for pair in found if pair[1]]
        found.sort(key=lambda pair: -len(pair[1]))
        self.models = WeakModules([one for one, _ in found])
        places = [place for _, own in found for place in own]
        self._places = places[:: -max(len(places) // _PROBES, 1)]
        self._hooks = [
            HiddenHooks(entry, self._see_call, is_first=True)
            for model in self.models.get()
            for _, entry in find_entries(model, with_parts=not is_compiled((model,)))
            if not is_compiled((entry,)) or "OptimizedModule" in classes(entry, "torch")
        ]
        self.has_updated = self._counts_writes = False
        self._has_backward = True
        self._passes = self._updated_pass = 0
        self._began_at, self._step_seconds = monotonic(), 0.0
        self._writes = self._count_writes()
        self._samples: deque[tuple[int, Any]] = deque()  # Each with the passes before it.
        self._values: list[Any] | None = None
        self._changes = self._changed_pass = self._period = 0  # The period is in passes.
        self._sample()

    @property
    def is_over(self) -> bool:
        return not self.models.get() or self._passes - self._updated_pass > _MAX_PASSES

    def see_backward(self) -> None:
        self._has_backward = True

    def look(self, is_last: bool = False) -> bool:
        """Whether a step has ended. After the last one, the model may have been freed."""
        if not self._has_backward or (not is_last and backward_task() != NO_BACKWARD):
            return False
        self._has_backward, self._passes = False, self._passes + 1
        if not (self._is_updated() if self.models.get() else self.has_updated):
            return False
        now = monotonic()
        seconds, self._began_at = now - self._began_at, now
        dt = None if self.has_updated else seconds
        if is_last and self.has_updated and seconds > 2 * self._step_seconds:
            dt = self._step_seconds  # It ended some time ago, and nothing tells when.
        self.has_updated, self._updated_pass, self._step_seconds = True, self._passes, seconds
        self._on_update(self.models.get(), dt)
        return True

    def close(self) -> None:
        for hooks in self._hooks:
            hooks.remove()
        self._has_backward = False

    def _see_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        was_tapped = Tap.is_on(module)
        if self.look() and not was_tapped:
            Tap.catch_up(module, args, kwargs)

    def _is_updated(self) -> bool:
        writes, self._writes = self._writes, self._count_writes()
        if writes != self._writes:
            self._counts_writes = True
            self._period, self._changed_pass = self._passes - self._changed_pass, self._passes
            return True
        # While a step is observed, torch does not count the writes of `foreach` operators.
        if self._counts_writes and not has_modes():
            return False
        if not self._counts_writes and self._changes < _SAMPLED_UPDATES:
            self._sample()
        is_due = self._period > 0 and (self._passes - self._changed_pass) % self._period == 0
        if is_due and self._counts_writes:
            self._changed_pass = self._passes
        return is_due

    def _weights(self) -> list[Any]:
        return [weight for weight in map(_get, self._places) if weight is not None]

    def _count_writes(self) -> list[int]:
        return list(map(count_writes, self._weights()))

    def _sample(self) -> None:
        tensors = [local_tensor(weight).detach() for weight in self._weights()]
        if any(tensor.is_cuda for tensor in tensors) and is_capturing():
            return
        rows = [one[(-1,) * (one.ndim - 1)][:_SAMPLED_VALUES] for one in tensors]
        self._samples.append((self._passes, values.capture("weights", rows)))
        while self._samples and values.has_arrived(self._samples[0][1]):
            passes, sample = self._samples.popleft()
            earlier, self._values = self._values, values.flatten(sample)
            if earlier is not None and repr(earlier) != repr(self._values):  # NaN equals nothing.
                gap, self._changed_pass = passes - self._changed_pass, passes
                self._period, self._changes = min(self._period or gap, gap), self._changes + 1


def _trained(model: Any) -> list[tuple[ref[Any], str]]:
    """The places of its plain weights. torch can't swap a tensor that has a weak reference."""
    torch = sys.modules["torch"]
    return [
        (ref(lineage[-1]), name)
        for _, lineage in walk([model])
        for name, weight in own_weights(lineage[-1]).items()
        if type(tensor := local_tensor(weight)) in (torch.nn.Parameter, torch.Tensor)
        and (weight.requires_grad and weight.is_leaf and tensor.ndim and tensor.numel())
        and (tensor.layout == torch.strided and tensor.device.type in ("cpu", "cuda"))
    ]


def _get(place: tuple[ref[Any], str]) -> Any:
    module = place[0]()
    return None if module is None else own_weights(module).get(place[1])
