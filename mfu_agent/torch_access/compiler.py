"""Keeps our code out of torch.compile's graphs, and tells what it has compiled."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

from mfu_agent.safety.guard import swallow
from mfu_agent.safety.patches import Wrapper
from mfu_agent.torch_access.modules import classes

Function = TypeVar("Function", bound=Callable[..., Any])

_untraced: dict[Any, Any] = {}


def untraced(function: Function) -> Function:
    """Hides `function` from torch.compile, which would otherwise compile a hundred frames."""
    if function not in _untraced and "torch._dynamo" in sys.modules:
        disable = getattr(getattr(sys.modules.get("torch"), "compiler", None), "disable", None)
        # The marking is hidden too, since torch.compile may be tracing this very call.
        if disable and not disable(_mark_as_disabled)(function):
            _untraced[function] = disable(function)
        _untraced.setdefault(function, function)
    hidden: Function = _untraced.get(function, function)
    return hidden


def _mark_as_disabled(function: Any) -> bool:
    """Marks a plain function as torch's own `skip` does, which spares each call a wrapper."""
    if can_mark := isinstance(function, FunctionType) and run_uncompiled(function.__code__):
        vars(function)["_torchdynamo_disable"] = True
    return can_mark


def run_uncompiled(code: CodeType) -> bool:
    """Keeps torch.compile from `code` and all that it calls. False before torch 2.7."""
    frames: Any = sys.modules.get("torch._C._dynamo.eval_frame")
    if can_skip := hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return can_skip


def skip_frame(function: Function) -> Function:
    """For a wrapper: torch.compile leaves its own frame alone, and compiles what it calls."""
    frames: Any = sys.modules.get("torch._C._dynamo.eval_frame")
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    return function


def find_is_compiling() -> Callable[[], bool]:
    """torch's own function, which a trace replaces with True."""
    torch = sys.modules.get("torch")
    if torch is not None and not hasattr(torch, "compiler"):  # torch is still being imported.
        return skip_frame(lambda: hasattr(torch, "compiler") and find_is_compiling()())
    older = getattr(getattr(torch, "_utils", None), "is_compiling", bool)
    return getattr(getattr(torch, "compiler", None), "is_compiling", older)


def find_is_traced() -> Callable[[], bool]:
    """A quicker function, for loaders and optimizers, which no compiler runs on fake tensors."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return getattr(compiler, "is_dynamo_compiling", None) or find_is_compiling()


def _hidden(listener: Callable[..., Any]) -> Callable[..., Any]:
    """For a listener that no traced code calls. It costs nothing from torch 2.7 on."""
    if run_uncompiled(listener.__code__):
        return listener
    skip_frame(untraced)
    return skip_frame(lambda *args, **kwargs: untraced(listener)(*args, **kwargs))


def listening(listener: Callable[..., None], *, after: bool = False) -> Wrapper:
    """Hands each call's arguments to `listener`, unless torch.compile is tracing the call."""

    def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
        is_compiling, listen = find_is_compiling(), _hidden(listener)

        @skip_frame
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return function(*args, **kwargs)
            if not after:
                listen(*args, **kwargs)
            result = function(*args, **kwargs)
            if after:
                listen(*args, **kwargs)
            return result

        return call

    return wrapper


def surrounding(begin: Callable[..., object], end: Callable[..., None]) -> Wrapper:
    """Gives `begin` each call's positional arguments, and `end` its result, if `begin` was true.

    The result is None if the call raised. The faults of both are contained.
    """

    def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
        is_compiling, before, after = find_is_compiling(), _hidden(begin), _hidden(end)

        @skip_frame
        def call(*args: Any, **kwargs: Any) -> Any:
            has_begun = result = None
            if not is_compiling():
                try:
                    has_begun = before(*args)
                except Exception as error:
                    swallow(error, "following the training loop")
            if not has_begun:
                return function(*args, **kwargs)
            try:
                result = function(*args, **kwargs)
                return result
            finally:
                try:
                    after(result)
                except Exception as error:
                    swallow(error, "following the training loop")

        return call

    return wrapper


def as_hook(
    listener: Callable[..., object], *, needs_kwargs: bool = False, on_optimizer: bool = False
) -> Callable[..., None]:
    """For one of torch's hooks. `listener` is given its owner, and a call's `args` and `kwargs`."""
    is_compiling = find_is_traced() if on_optimizer else find_is_compiling()
    listen = _hidden(listener)

    def hook(owner: Any, args: Any, kwargs: Any = None, _result: Any = None) -> None:
        if is_compiling():  # First, so that a model compiled just now gets no graph break.
            return
        try:
            if kwargs is not None or not needs_kwargs:
                listen(owner, args, kwargs)
        except Exception as error:
            swallow(error, "running a hook")

    # torch.compile calls a model's hooks outside its graph, but would compile each on its own.
    return hook if run_uncompiled(hook.__code__) else skip_frame(hook)


def is_compiled(lineage: tuple[Any, ...]) -> bool:
    """Whether the last module runs as part of a compiled graph, where a hook does not belong."""
    for module in lineage:
        if vars(module).get("_compiled_call_impl") is not None:
            return True
        if classes(module, "torch") & {"OptimizedModule", "ScriptModule"}:
            return True
    # The user may have kept the wrapper to themselves, but Dynamo marks the weights it traces.
    weights = (p for module in lineage[:-3:-1] for p in module.parameters() if p.ndim > 1)
    return hasattr(next(weights, None), "_dynamo_static_input_type")


def is_compiled_in_place(module: Any) -> bool:
    """By `Module.compile`, or by `module.forward = torch.compile(module.forward)`."""
    own = (vars(module).get(name) for name in ("_compiled_call_impl", "forward"))
    return any(hasattr(function, "_torchdynamo_orig_callable") for function in own)


def has_compiled_frames() -> bool:
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    return compiler is not None and getattr(compiler, "FRAME_COUNTER", 1) > 0


def is_in_use() -> bool:
    """Whether anything has been given to torch.compile, even if it has not run yet."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return any(backends.values())


def failed_guards() -> dict[Any, list[Any]]:
    """By each function's code, the guards whose failure had it compiled again."""
    return dict(getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {}))


def inductors_templates() -> list[str]:
    """Inductor's own kernels for products and attention, which no operator announces."""
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    names = (name for module in getattr(cache, "modules", ()) for name in vars(module))
    return [name for name in names if re.match(r"triton_tem_|\w+_fused_.*flex_attention", name)]


class CompileCallbacks:
    def __init__(self, on_start: Callable[..., None], on_end: Callable[..., None] | None = None):
        self._own = {"start_callbacks": on_start, "end_callbacks": on_end}
        self._lists: list[tuple[list[Any], Any]] = []  # Dynamo's, each with our callback.

    def attach(self) -> None:
        """Is called again and again, because `torch.compiler.reset` empties the lists."""
        if not self._lists and (module := sys.modules.get("torch._dynamo.callback")):
            handler = getattr(module, "callback_handler", None)
            pairs = self._own.items() if handler else ()
            self._lists = [(getattr(handler, name), own) for name, own in pairs if own]
        for callbacks, own in self._lists:
            if own not in callbacks:
                run_uncompiled(own.__code__)  # Compiled autograd calls it from compiled code.
                callbacks.append(own)

    def close(self) -> None:
        for callbacks, own in self._lists:
            if own in callbacks:
                callbacks.remove(own)
