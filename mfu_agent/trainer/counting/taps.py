"""Hooks the modules through which a loop enters its models, and leaves compiled code as it is."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, ref

from mfu_agent.trainer.guard import contained
from mfu_agent.trainer.inspection.hooks import HiddenHooks, Listener
from mfu_agent.trainer.inspection.modules import classes, forward_package, is_compiled

_INNER_NAMES = ("_orig_mod", "module", "_fsdp_wrapped_module")
_MAX_ENTRIES = 32
_taps: WeakKeyDictionary[Any, Tap] = WeakKeyDictionary()  # By module.


class Tap:
    """The one pair of hooks that a module ever gets from us. Listeners come and go.

    A graph that was compiled around a hook is compiled again if the hook is removed or another
    is added, so the hooks stay on a compiled module.
    """

    def __init__(self, module: Any) -> None:
        self._module = ref(module)
        self._listeners: tuple[Listener, Callable[[Any], None]] | None = None
        self._hooks, self._is_hooked = HiddenHooks(module, self._before, self._after), True

    @classmethod
    def listen(cls, module: Any, before: Listener, after: Callable[[Any], None]) -> Tap:
        tap = _taps.get(module) or _taps.setdefault(module, cls(module))
        tap._listeners = before, after
        return tap

    def close(self, before: Listener) -> None:
        module = self._module()
        if self._listeners is not None and self._listeners[0] == before:
            self._listeners = None
            if module is not None and not is_compiled((module,)):
                self._hooks.remove()
                del _taps[module]

    def _before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._listeners is not None:
            self._listeners[0](module, args, kwargs)
        compiled_call = vars(module).get("_compiled_call_impl")
        if compiled_call and self._is_hooked and type(module).__module__.startswith("torch.nn."):
            self._wrap(module, compiled_call)

    def _wrap(self, module: Any, compiled_call: Callable[..., Any]) -> None:
        """`Module.compile` compiles more of torch's own modules if they have hooks."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with contained("running a module hook"):
                self._before(self._module(), args, kwargs)
            result = compiled_call(*args, **kwargs)
            with contained("running a module hook"):
                self._after(self._module())
            return result

        self._hooks.remove()
        self._is_hooked, module._compiled_call_impl = False, call

    def _after(self, module: Any, *_: Any) -> None:
        if self._listeners is not None:
            self._listeners[1](module)


def find_entries(model: Any, with_parts: bool) -> list[tuple[str, Any]]:
    """The model and what its wrappers hold. `with_parts` adds the modules directly inside it."""
    entries = [("", model)]
    while "OptimizedModule" not in classes(model, "torch") and (inner := _inner(model)) is not None:
        entries.append(("", model := inner))
    is_holder = not _has_forward(model) or hasattr(type(model), "training_step")
    if (with_parts or is_holder) and "OptimizedModule" not in classes(model, "torch"):
        entries += _parts(model, "")
    # TorchScript takes no hooks, and one on an encoder layer turns off its fast path.
    unfit = {"ScriptModule", "TransformerEncoderLayer"}
    return [entry for entry in entries if not classes(entry[1], "torch") & unfit][:_MAX_ENTRIES]


def would_be_traced(model: Any) -> bool:
    """Whether `torch.compile(model)` would trace the model's hooks, as it does a Sequential's."""
    is_torchs = forward_package(model) == "torch"
    return is_torchs and _inner(model) is None and not is_compiled((model,))


def is_compiled_in_place(module: Any) -> bool:
    """By `Module.compile`, or by `module.forward = torch.compile(module.forward)`."""
    own = (vars(module).get(name) for name in ("_compiled_call_impl", "forward"))
    return any(hasattr(function, "_torchdynamo_orig_callable") for function in own)


def find_compiled_wrappers(model: Any) -> list[Any]:
    """What torch.compile returned for the model. This searches the heap, so it is a last resort."""
    wrapper_type = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    if not is_compiled((model,)):
        return []
    wrappers = (one for one in gc.get_objects() if issubclass(type(one), wrapper_type))
    return [one for one in wrappers if vars(one).get("_modules", {}).get("_orig_mod") is model]


def argument_names(module: Any) -> tuple[str, ...]:
    while (inner := _inner(module)) is not None:
        module = inner
    try:
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    except (AttributeError, TypeError, ValueError):
        return ()
    return tuple(one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD)


def _inner(model: Any) -> Any:
    """The module inside one of torch's or PEFT's wrappers, or None."""
    if callable(getattr(type(model), "get_base_model", None)):
        return model.get_base_model()
    if classes(model, "torch") - {"Module"} or classes(model, "deepspeed"):
        return next((model._modules[n] for n in _INNER_NAMES if n in model._modules), None)
    return None


def _has_forward(module: Any) -> bool:
    return getattr(module.forward, "__name__", "") != "_forward_unimplemented"


def _parts(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, child in module._modules.items():
        if child is not None and next(child.parameters(), None) is not None:
            if _has_forward(child):
                yield prefix + name, child
            else:
                yield from _parts(child, f"{prefix}{name}.")
