"""Notes the model's calls and the optimizers' steps in a CUDA graph, which run at each replay."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from mfu_agent.safety.guard import guarded

if TYPE_CHECKING:
    from mfu_agent.trainer.work.inputs.calls import Call
    from mfu_agent.trainer.work.watching.watcher import ModelWatcher


class _Captured(NamedTuple):
    calls: list[Call]
    optimizers: list[ref[Any]]


class Graphs:
    def __init__(
        self, find_watcher: Callable[[], ModelWatcher | None], see_step: Callable[[Any], None]
    ) -> None:
        self.is_capturing = False
        self._find_watcher, self._see_step = find_watcher, see_step
        self._graphs: WeakKeyDictionary[Any, _Captured] = WeakKeyDictionary()
        self._earlier_calls = 0  # Those of this step that came before the capture.
        self._optimizers: list[ref[Any]] = []

    @guarded
    def begin_capture(self, *_: Any, **__: Any) -> None:
        watcher = self._find_watcher()
        self._earlier_calls = watcher.count_calls() if watcher else 0
        self.is_capturing, self._optimizers = True, []

    def capture_step(self, optimizer: Any) -> None:
        self._optimizers.append(ref(optimizer))

    @guarded
    def end_capture(self, graph: Any, *_: Any, **__: Any) -> None:
        was_capturing, self.is_capturing = self.is_capturing, False
        if was_capturing and (watcher := self._find_watcher()):
            calls = watcher.take_calls(self._earlier_calls)
            self._graphs[graph] = _Captured(calls, self._optimizers)

    @guarded
    def see_replay(self, graph: Any, *_: Any, **__: Any) -> None:
        if (captured := self._graphs.get(graph)) and (watcher := self._find_watcher()):
            watcher.replay(captured.calls)
            for optimizer in filter(None, (reference() for reference in captured.optimizers)):
                self._see_step(optimizer)
