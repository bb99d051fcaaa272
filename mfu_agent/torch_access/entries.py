"""Finds the modules through which a loop enters its models."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from mfu_agent.torch_access.compiler import is_compiled
from mfu_agent.torch_access.modules import children, classes, forward_package, has_forward, peel

_MAX_ENTRIES = 32
# TorchScript takes no hooks, and one on an encoder layer turns off its fast path.
_UNFIT = {"ScriptModule", "TransformerEncoderLayer"}


def find_entries(model: Any, with_parts: bool) -> list[tuple[str, Any]]:
    """The model and what its wrappers hold. `with_parts` adds the modules directly inside it."""
    entries = []
    for layer in peel(model):
        entries.append(("", layer))
        if "OptimizedModule" in classes(layer, "torch"):
            break
        if not _is_known_wrapper(layer):
            if with_parts or not has_forward(layer) or hasattr(type(layer), "training_step"):
                entries += _parts(layer, "")
            break
    return [entry for entry in entries if not classes(entry[1], "torch") & _UNFIT][:_MAX_ENTRIES]


def would_be_traced(model: Any) -> bool:
    """Whether `torch.compile(model)` would trace the model's hooks, as it does a Sequential's."""
    is_torchs = forward_package(model) == "torch"
    return is_torchs and not _is_known_wrapper(model) and not is_compiled((model,))


def argument_names(module: Any) -> tuple[str, ...]:
    module = next(layer for layer in peel(module) if not _is_known_wrapper(layer))
    try:
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    except (AttributeError, TypeError, ValueError):
        return ()
    return tuple(one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD)


def _is_known_wrapper(module: Any) -> bool:
    """A wrapper of the user's own may do work itself, or be compiled with what it holds."""
    packages = ("torch", "deepspeed", "peft")
    is_known = any(classes(module, package) - {"Module"} for package in packages)
    return is_known and len(peel(module)) > 1


def _parts(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, child in children(module).items():
        if child is not None and next(child.parameters(), None) is not None:
            if has_forward(child):
                yield prefix + name, child
            else:
                yield from _parts(child, f"{prefix}{name}.")
