"""Tells when a plain loop's step ends: once each of the optimizers that take turns has stepped."""

from __future__ import annotations

from typing import Any
from weakref import ref


class OptimizerRounds:
    """At first every optimizer that exists is waited for. The sets hold optimizers' ids.

    When one steps again before the others have, those others are taken to be idle, or to step
    less often, and are not waited for again.
    """

    def __init__(self) -> None:
        self.trial: int | None = None  # Of the run that these stepped in, once that has ended.
        self.known: dict[int, ref[Any]] = {}
        self._awaited: set[int] = set()
        self._stepped: set[int] = set()
        # By optimizer, the id of the first weight that it stepped after the last backward pass.
        self._first_weights: dict[int, int] = {}
        self.has_backward = False  # Since the last step ended.

    def add(self, optimizer: Any) -> None:
        key = id(optimizer)
        self.known[key] = ref(optimizer, lambda _: self._forget(key))
        self._awaited.add(key)

    def optimizers(self) -> list[Any]:
        return [one for reference in list(self.known.values()) if (one := reference()) is not None]

    def see_backward(self) -> None:
        self._first_weights, self.has_backward = {}, True

    def see_step(self, optimizer: Any) -> int:
        """How many steps have ended. It is two if the first was still waiting for another."""
        key, weight, ended = id(optimizer), 0, 0
        for group in getattr(optimizer, "param_groups", ()):
            if group["params"]:
                weight = id(group["params"][0])
                break
        # DeepSpeed steps one optimizer once for each group of weights. The same weights again are
        # another step, whose backward pass was replayed from a CUDA graph.
        if self._first_weights.setdefault(key, weight) != weight:
            return 0
        if len(self.known) == 1 and not self._stepped:
            return 1  # It has no other to wait for.
        if key in self._stepped:
            # This is its second turn. Only optimizers that have had a first are awaited now.
            self._awaited = (self._stepped & self._awaited) or {key}
            self._stepped, ended = set(), 1
        self._stepped.add(key)
        if self._awaited <= self._stepped:
            self._stepped, ended = set(), ended + 1
        return ended

    def _forget(self, key: int) -> None:
        self.known.pop(key, None)
        self._awaited.discard(key)
        self._stepped.discard(key)
