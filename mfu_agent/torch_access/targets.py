"""The functions of torch that are wrapped to follow a loop. `dispatch_patches` has the others."""

from __future__ import annotations

from typing import Any

from mfu_agent.safety.patches import MFU, STEPS, TOKENS, Target

OPTIMIZER_INIT = Target("torch", "optim.Optimizer.__init__", STEPS)
OPTIMIZER_COPY = Target("torch", "optim.Optimizer.__setstate__", STEPS)
OPTIMIZER_STEP = Target("torch", "optim.Optimizer.step", STEPS)  # In each subclass that is used.
SCALER_STEP = Target("torch", "amp.GradScaler.step", STEPS)
MODULE_TRAIN = Target("torch", "nn.Module.train", MFU)
MODULE_COPY = Target("torch", "nn.Module.__setstate__")
# Both `backward` and `grad` call this. torch.compile knows those two by identity.
BACKWARD = Target("torch", "autograd._engine_run_backward", STEPS)
CAPTURE_BEGIN = Target("torch", "cuda.CUDAGraph.capture_begin")
CAPTURE_END = Target("torch", "cuda.CUDAGraph.capture_end")
REPLAY = Target("torch", "cuda.CUDAGraph.replay")
COMPILED_INIT = Target("torch._dynamo.eval_frame", "OptimizedModule.__init__", MFU)
STAGE_INIT = Target("torch.distributed.pipelining.stage", "_PipelineStageBase.__init__", TOKENS)
SCHEDULE_SET_UPS = [
    Target("torch.distributed.pipelining.schedules", path, "a pipeline's layout")
    for path in (
        "PipelineScheduleSingle._initialize_stage",
        "PipelineScheduleMulti._initialize_stages",
    )
]
SAVES = [
    Target("torch.serialization", "save"),
    Target("torch.distributed.checkpoint.state_dict_saver", "save"),
    Target("torch.distributed.checkpoint.state_dict_saver", "async_save"),
]
JOIN_GROUP = Target("torch.distributed.distributed_c10d", "init_process_group")
# DDP keeps the hook that it was given, to pickle it, and hands it on through this function.
REGISTER_COMM_HOOK = Target("torch.distributed", "_register_comm_hook")
MODULE_MOVE = Target("torch", "nn.Module._apply")  # `to` and `cuda` call it.

RANGE_ENTRY = Target("torch.autograd.profiler", "record_function.__enter__")
PROFILER_STARTS = [
    Target("torch.autograd.profiler", path)
    for path in ("profile._prepare_trace", "emit_nvtx.__enter__", "emit_itt.__enter__")
]

# transformers' Trainer, accelerate and Lightning all draw their batches through these two.
LOADER_CALLS = [
    Target("torch.utils.data.dataloader", path, "input_wait")
    for path in ("_BaseDataLoaderIter.__next__", "DataLoader.__iter__")
]
# Dynamo's callbacks leave out its search for the guard that failed, and its clean-up. The callers
# of this function look at their own callers, so they must not be wrapped.
COMPILE = Target("torch._dynamo.convert_frame", "_compile", "recompiling")


def count_workers(iterator: Any) -> int | None:
    """Of a loader's iterator. None for any other object."""
    workers = vars(iterator).get("_num_workers")
    return workers if type(workers) is int else None
