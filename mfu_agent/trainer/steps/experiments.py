"""Tells one experiment from the next in a process that trains several, as a sweep's does."""

from __future__ import annotations

import sys
from _weakref import ref
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from mfu_agent.safety.guard import guarded
from mfu_agent.safety.patches import Patches
from mfu_agent.torch_access.compiler import find_is_compiling, listening
from mfu_agent.torch_access.live_modules import LIVE_MODULES
from mfu_agent.torch_access.modules import own_weights, walk
from mfu_agent.torch_access.targets import OPTIMIZER_INIT


class TrainedModels:
    """What a run has trained. Wrappers come and go, and FSDP swaps weights, but modules stay."""

    def __init__(self) -> None:
        self._modules: dict[int, ref[Any]] = {}
        self._weights: dict[int, ref[Any]] = {}  # Where only their optimizer is known.
        self.is_empty = True  # It stays false after they have been freed.

    def add(self, models: Iterable[Any], weights: Iterable[Any] = ()) -> None:
        self._modules = {key: one for key, one in self._modules.items() if one() is not None} | {
            id(lineage[-1]): ref(lineage[-1]) for _, lineage in walk(models)
        }
        self._weights |= {id(weight): ref(weight) for weight in weights}
        self.is_empty = self.is_empty and not self._modules and not self._weights

    def are_strangers_to(self, weights: Iterable[Any]) -> bool:
        """Whether the run has trained a model, and that has none of those that are trained here."""
        ids = {id(weight) for weight in weights if weight.requires_grad}
        modules = (module for one in self._modules.values() if (module := one()) is not None)
        own = [weight for module in modules for weight in own_weights(module).values()]
        own += [one() for one in self._weights.values()]
        return bool(ids) and not self.is_empty and ids.isdisjoint(map(id, own))


class NewOptimizers:
    """For a loop that reports by itself: tells whether a new model has the loop to itself."""

    def __init__(self, is_for_new_model: Callable[[Any], bool]) -> None:
        self.is_following = False
        self.made_at = 0.0  # Of the first of `made`.
        self.made: list[ref[Any]] = []  # Those for a new model, until an optimizer has stepped.
        self._is_for_new_model, self._patches = is_for_new_model, Patches()
        self._stepped_ids: set[int] = set()
        self._hook: Any = None

    def follow(self) -> None:
        """Once torch.optim has been imported."""
        self.is_following = True
        LIVE_MODULES.start()
        self._patches.wrap({OPTIMIZER_INIT: listening(self._see_optimizer, after=True)})

    def settle(self) -> tuple[list[Any], bool]:
        """The new optimizers once any has stepped, and whether no older one stepped too."""
        if not self._stepped_ids:
            return [], False
        made = [one for reference in self.made if (one := reference()) is not None]
        are_alone = self._stepped_ids <= set(map(id, made))
        self._forget()
        return made, are_alone

    def close(self) -> None:
        self.is_following = False
        self._patches.undo()
        self._forget()

    @guarded
    def _see_optimizer(self, optimizer: Any, *_: Any, **__: Any) -> None:
        if not self._is_for_new_model(optimizer):
            return
        if not self.made:
            is_compiling, self.made_at = find_is_compiling(), monotonic()
            self._hook = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(
                lambda stepped, *_: None if is_compiling() else self._stepped_ids.add(id(stepped))
            )
        self.made.append(ref(optimizer))

    def _forget(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self.made, self._stepped_ids, self._hook = [], set(), None
