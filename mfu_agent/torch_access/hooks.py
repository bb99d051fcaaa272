"""Forward hooks that copies, pickles and compilers of the model never see."""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from traceback import walk_stack
from typing import Any, ClassVar, Protocol

from mfu_agent.safety.guard import contained
from mfu_agent.safety.patches import Patches, Target
from mfu_agent.torch_access.compiler import as_hook, is_compiled

Listener = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]

_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
)
_OURS = "_mfu_agent_hooks"
_COMPILED_CALL = Target("torch", "nn.Module._compiled_call_impl")  # On one module.
_taps: weakref.WeakKeyDictionary[Any, Tap] = weakref.WeakKeyDictionary()  # By module.


class HiddenHooks:
    """Calls `before` and `after` with (module, args, kwargs) around training forward passes.

    The hooks run inside the module's other hooks, and so leave out FSDP's and Megatron's gathers.
    """

    def __init__(
        self, module: Any, before: Listener, after: Listener | None = None, is_first: bool = False
    ) -> None:
        """With `is_first`, `before` runs ahead of the other hooks instead."""
        # torch leaves out `kwargs` while another thread adds or removes the hook.
        hook = as_hook(before, needs_kwargs=True)
        self._handles = [module.register_forward_pre_hook(hook, prepend=is_first, with_kwargs=True)]
        if after is not None:
            hook = as_hook(after)
            self._handles.append(module.register_forward_hook(hook, prepend=True, with_kwargs=True))
        self._tables = [weakref.ref(getattr(module, name)) for name in _TABLES]
        for name in _TABLES:
            _hide(getattr(module, name), {handle.id for handle in self._handles})

    def remove(self) -> None:
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.remove()
        for reference in self._tables if handles else ():
            table = reference()
            if table is not None:
                vars(table)[_OURS] -= {handle.id for handle in handles}
                if not vars(table)[_OURS]:
                    for name in (_OURS, "__reduce_ex__", "values"):
                        del vars(table)[name]


class CallTimer(Protocol):
    def begin_call(self) -> None: ...

    def end_call(self) -> None: ...

    def begin_update(self) -> bool: ...

    def end_update(self) -> None: ...


class Tap:
    """The one pair of hooks that a module ever gets from us. Listeners come and go.

    A graph that was compiled around a hook is compiled again if the hook is removed or another
    is added, so the hooks stay on a compiled module.
    """

    timer: ClassVar[CallTimer | None] = None  # It is told of the calls of every tapped module.

    def __init__(self, module: Any) -> None:
        self._holders = 0  # They keep the hooks on for the timer's sake.
        self._module = weakref.ref(module)
        self._listeners: tuple[Listener, Callable[[Any], None]] | None = None
        self._hooks = HiddenHooks(module, self._before, self._after)
        self._is_suspended = False
        self._may_be_wrapped = type(module).__module__.startswith("torch.nn.")  # See `_around`.

    @classmethod
    def listen(cls, module: Any, before: Listener, after: Callable[[Any], None]) -> Tap:
        tap = cls.hold(module)
        tap._holders -= tap._listeners is not None
        tap._listeners = before, after
        return tap

    @classmethod
    def hold(cls, module: Any) -> Tap:
        tap = _taps.get(module) or _taps.setdefault(module, cls(module))
        tap._holders += 1
        return tap

    def release(self) -> None:
        self._holders -= 1
        module = self._module()
        if not self._holders and module is not None and not is_compiled((module,)):
            self._hooks.remove()
            del _taps[module]

    def can_suspend(self) -> bool:
        module = self._module()
        return module is not None and not is_compiled((module,))

    def suspend(self) -> None:
        """Takes the hooks off, while their listener learns of the calls and tells `timer`."""
        self._hooks.remove()
        self._is_suspended = True

    def resume(self) -> None:
        if self._is_suspended and (module := self._module()) is not None:
            self._hooks, self._is_suspended = HiddenHooks(module, self._before, self._after), False

    @staticmethod
    def is_on(module: Any) -> bool:
        return module in _taps

    @staticmethod
    def catch_up(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a hook that has just tapped its own module: torch would leave out this call."""
        if tap := _taps.get(module):
            tap._before(module, args, kwargs)

    def close(self, before: Listener) -> None:
        if self._listeners is not None and self._listeners[0] == before:
            self._listeners = None
            self.release()

    def _before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._listeners is not None:
            self._listeners[0](module, args, kwargs)
        if Tap.timer is not None:
            Tap.timer.begin_call()
        if self._may_be_wrapped and vars(module).get("_compiled_call_impl") is not None:
            self._may_be_wrapped = False
            self._hooks.remove()
            Patches().wrap({_COMPILED_CALL: self._around}, on=module)

    def _around(self, compiled_call: Callable[..., Any]) -> Callable[..., Any]:
        """`Module.compile` compiles more of torch's own modules if they have hooks."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with contained("running a module hook"):
                self._before(self._module(), args, kwargs)
            result = compiled_call(*args, **kwargs)
            with contained("running a module hook"):
                self._after(self._module())
            return result

        return call

    def _after(self, module: Any, _args: Any = (), _kwargs: Any = None) -> None:
        if Tap.timer is not None:
            Tap.timer.end_call()
        if self._listeners is not None:
            self._listeners[1](module)


def has_hooks(module: Any) -> bool:
    """Whether it has forward hooks that are not ours."""
    return bool([*module._forward_pre_hooks.values(), *module._forward_hooks.values()])


def has_pre_hooks(module: Any) -> bool:
    """Such a hook may change the module's inputs."""
    return module is not None and bool(module._forward_pre_hooks)


def is_inside_own_call(module: Any) -> bool:
    """For a hook: whether an earlier call of the module is still running."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    calls = (frame for frame in frames if frame.f_code.co_name == "_call_impl")
    return sum(frame.f_locals.get("self") is module for frame in calls) > 1


def _hide(table: Any, keys: set[int]) -> None:
    """A checkpoint taken while our hooks are on must load where mfu_agent is not installed.

    pickle and deepcopy ask the instance for `__reduce_ex__`, and TorchScript for `values`, while
    a forward pass goes through `items`.
    """
    ours = vars(table).setdefault(_OURS, set())
    ours |= keys
    reference = weakref.ref(table)

    def theirs() -> dict[int, Any]:
        return {key: hook for key, hook in list((reference() or {}).items()) if key not in ours}

    table.__reduce_ex__ = lambda protocol: (OrderedDict, (), None, None, iter(theirs().items()))
    table.values = lambda: theirs().values()
