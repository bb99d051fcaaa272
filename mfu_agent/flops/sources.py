"""Tells what a user handed over as a model, and sends it to the right reader."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from typing import Any

from .errors import UnsupportedModelError
from .files import load_config
from .huggingface import read_transformers
from .megatron import megatron_settings, read_megatron
from .recompute import Recompute, megatron_recompute
from .shape import ModelShape

_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "model")


def read_model(source: object) -> ModelShape:
    """The shape of a module, a list of Megatron chunks, a config, a dict, a path or Megatron's args.

    Raises ValueError for bad input, and UnsupportedModelError for a model that can't be counted.
    """
    if isinstance(source, ModelShape):
        return source
    try:
        held = _held(source)
        if (settings := megatron_settings(held)) is not None:
            return read_megatron(held, settings)
        return read_transformers(_as_mapping(getattr(held, "config", held)))
    except UnsupportedModelError as error:
        path = os.fspath(source) if isinstance(source, (str, os.PathLike)) else "CONFIG_JSON"
        raise UnsupportedModelError(
            error.reason,
            f"Run `mfu-agent flops {shlex.quote(path)} --seq-len N` and pass its flops_per_token "
            "to mfu_agent.init.",
        ) from None


def read_recompute(source: object) -> Recompute:
    """The recomputation that a source of `read_model` is set up for."""
    settings = megatron_settings(_held(source))
    return Recompute() if settings is None else megatron_recompute(settings)


def _held(source: object) -> object:
    if isinstance(source, (str, os.PathLike)):
        return load_config(source)
    if isinstance(source, (list, tuple)) and source:
        source = source[0]
    for _ in range(16):
        names = _WRAPPED[:3] if hasattr(source, "config") else _WRAPPED
        inner = next((x for n in names if (x := getattr(source, n, None)) is not None), None)
        if inner is None:
            break
        source = inner
    return source


def _as_mapping(config: Any) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    return dict(config.to_dict() if hasattr(config, "to_dict") else getattr(config, "__dict__", {}))
