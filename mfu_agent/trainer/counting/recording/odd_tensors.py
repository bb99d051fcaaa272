"""Notices the tensors that torch's observer can't describe: compressed sparse and nested ones.

The observer sees every thread, and an operator on such a tensor can make it crash the process.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

_LAYOUTS = ("csr", "csc", "bsr", "bsc")


def are_held() -> bool:
    torch = sys.modules["torch"]
    types, usual = {id(torch.Tensor), id(torch.nn.Parameter)}, (torch.strided, torch.sparse_coo)
    tensors = [one for one in gc.get_objects() if id(type(one)) in types]
    return any(tensor.layout not in usual or tensor.is_nested for tensor in tensors)


def call_before_making(listener: Callable[[], None]) -> None:
    """Has `listener` called, on any thread, before torch's functions make such a tensor."""
    torch = sys.modules["torch"]
    makers = [
        *((torch, f"sparse_{layout}_tensor") for layout in (*_LAYOUTS, "compressed")),
        *((torch.Tensor, f"to_sparse_{layout}") for layout in _LAYOUTS),
        (torch, "_nested_tensor_from_tensor_list"),
        (sys.modules.get("torch._C._nested"), "nested_tensor"),
    ]
    for owner, name in makers:
        if hasattr(owner, name):
            setattr(owner, name, _announced(getattr(owner, name), listener))


def _announced(make: Callable[..., Any], listener: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(make)
    def call(*args: Any, **kwargs: Any) -> Any:
        listener()
        return make(*args, **kwargs)

    # TorchScript knows torch's functions by their identity.
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins is not None and (operator := builtins._find_builtin(make)):
        builtins._register_builtin(call, operator)
    return call
