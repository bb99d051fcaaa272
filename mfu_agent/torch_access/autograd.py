"""Tells what autograd and the dispatcher are doing on this thread."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

NO_BACKWARD = -1


class ThreadState:
    """torch's own functions, for code that runs at each step and can't afford to look them up."""

    def __init__(self) -> None:
        built_in = sys.modules["torch"]._C
        self.backward_task: Callable[[], int] = built_in._current_graph_task_id
        self.count_nodes: Callable[[], int] = getattr(built_in._autograd, "_get_sequence_nr", int)
        self.count_modes: Callable[[], int] = built_in._len_torch_dispatch_stack
        self.find_jit_trace: Callable[[], object] = built_in._get_tracing_state
        self.has_gradients: Callable[[], bool] = built_in.is_grad_enabled


def backward_task() -> int:
    """The number of the backward pass that is running, or NO_BACKWARD."""
    task: int = sys.modules["torch"]._C._current_graph_task_id()
    return task


def call_after_graph(roots: Any, listener: Callable[[], None]) -> Any:
    """Has the coming backward pass call `listener` before the callbacks that others will queue.

    Returns the handle of a hook, or None. Compiled autograd would trace the hook.
    """
    root = roots[0] if isinstance(roots, tuple | list) and roots else roots
    node, compiler = getattr(root, "grad_fn", None), "torch._dynamo.compiled_autograd"
    if node is None or getattr(sys.modules.get(compiler), "compiled_autograd_enabled", False):
        return None
    engine = sys.modules["torch"].autograd.Variable._execution_engine
    return node.register_prehook(lambda _: engine.queue_callback(listener))


def overflow_flags(scaler: Any) -> list[Any]:
    """Of a GradScaler that has stepped: tensors that are not zero if the update was skipped."""
    states = getattr(scaler, "_per_optimizer_states", {}).values()
    return [flag for state in states for flag in state["found_inf_per_device"].values()]


def current_node() -> Any:
    return sys.modules["torch"]._C._current_autograd_node()


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made the node. None for one of torch's own nodes."""
    return getattr(node, "_forward_cls", None)


def is_inside_function() -> bool:
    """Whether an `autograd.Function`'s forward pass is running."""
    return not sys.modules["torch"]._C._is_fwd_grad_enabled()


def count_nodes() -> int:
    """The autograd nodes that this thread has made so far."""
    return ThreadState().count_nodes()


def count_writes(tensor: Any) -> int:
    """Those in place, except through `.data`."""
    return int(tensor._version)


def is_profiling() -> bool:
    return bool(sys.modules["torch"]._C._autograd._profiler_enabled())


def has_modes() -> bool:
    return bool(sys.modules["torch"]._C._len_torch_dispatch_stack())


def without_modes() -> Any:
    """A `with` block whose operators no dispatch mode sees."""
    return sys.modules["torch"]._C._DisableTorchDispatch()


def is_operator(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"]._ops.OpOverload)


@cache
def argument_names(operator: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in operator._schema.arguments)
