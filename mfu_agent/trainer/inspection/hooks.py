"""A forward hook that copies, pickles and compilers of the model never see."""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from mfu_agent.trainer.guard import run_uncompiled, swallow

Listener = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]

_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
)
_OURS = "_mfu_agent_hooks"


class HiddenHooks:
    """Calls `before` and `after` with (module, args, kwargs) around training forward passes.

    The hooks run inside the module's other hooks, and so leave out FSDP's and Megatron's gathers.
    """

    def __init__(self, module: Any, before: Listener, after: Listener | None = None) -> None:
        self._handles = [module.register_forward_pre_hook(_hook(before, 3), with_kwargs=True)]
        if after is not None:
            hook = _hook(after, 4)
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


def _hook(listener: Listener, argument_count: int) -> Callable[..., None]:
    torch = sys.modules["torch"]
    is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling

    def hook(*arguments: Any) -> None:
        if is_compiling():  # First, so that a model compiled just now gets no graph break.
            return
        if len(arguments) != argument_count:
            return  # torch leaves out `kwargs` while another thread adds or removes the hook.
        try:
            listener(*arguments[:3])
        except Exception as error:
            swallow(error, "running a module hook")

    # torch.compile calls a model's hooks outside its graph, but would compile each on its own.
    run_uncompiled(hook.__code__)
    return hook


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
