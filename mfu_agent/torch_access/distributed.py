"""Reads torch.distributed's default group, its store, its time-out, FSDP and meshes."""

from __future__ import annotations

import sys
from typing import Any

from mfu_agent.torch_access.modules import classes, walk

_DATA_PARALLEL = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}


def process_group() -> object | None:
    """The default group, if this process has joined one or inherited one."""
    distributed = sys.modules.get("torch.distributed")
    is_initialized = distributed and getattr(distributed, "is_initialized", bool)()
    return distributed.group.WORLD if distributed and is_initialized else None


def exchanges_in_backward(chunks: list[Any]) -> bool:
    """Whether DDP or FSDP wraps these modules, or is among them."""
    return any(
        classes(module, "torch") & _DATA_PARALLEL or "_is_fsdp_managed_module" in vars(module)
        for _, (*_, module) in walk(chunks)
    )


def is_inside_ddp() -> bool:
    wrapper = sys.modules["torch"].nn.parallel.DistributedDataParallel
    return getattr(wrapper, "_active_ddp_module", None) is not None


def default_store() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def init_method() -> str | None:
    """Of the default group. It is empty if the user made the store, and None with no group."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or process_group() is None:
        return None
    return str(getattr(c10d, "_default_pg_init_method", None) or "")


def collective_timeout_seconds() -> float:
    """Of the default group, on the GPU if it has one. torchtitan shortens it after a step."""
    group: Any = process_group()
    devices = sorted(getattr(group, "_device_types", ()), key=lambda device: device.type == "cpu")
    options: Any = devices and getattr(group._get_backend(devices[0]), "options", None)
    return float(options._timeout.total_seconds()) if hasattr(options, "_timeout") else 0.0


def local_tensor(tensor: Any) -> Any:
    """A DTensor's shard, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def fsdp_weights(module: Any) -> list[tuple[Any, int]]:
    """The shards that FSDP2 manages in the module, each with its FSDP mesh's dimensions."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return [
        (managed.sharded_param, managed.mesh_info.mesh.ndim)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups)
        for managed in group.fsdp_params
    ]


def mixed_precision_policy(module: Any) -> Any:
    """That of FSDP or FSDP2, or None."""
    if hasattr(module, "_get_fsdp_state"):
        return getattr(module._get_fsdp_state(), "_mp_policy", None)
    return vars(module).get("mixed_precision")


def root_mesh(mesh: Any) -> Any:
    """The mesh that this one is a slice of. Older releases keep all slices in one table."""
    if (root := getattr(mesh, "_root_mesh", None)) is not None:
        return root
    tables = getattr(sys.modules["torch.distributed.device_mesh"], "_mesh_resources", None)
    return getattr(tables, "child_to_root_mapping", {}).get(mesh, mesh)
