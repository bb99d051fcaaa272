"""Compares the FLOPs that are observed on CUDA's operators with a count by hand."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_check.aggregator import Aggregator, running_aggregator
from gpu_check.figure import Figure, near
from gpu_check.models import GptTrainer
from gpu_check.rig import Rig

_BACKENDS = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION")


def run(rig: Rig) -> Iterator[Figure]:
    torch = rig.torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with running_aggregator() as aggregator:
        for backend in _BACKENDS:
            name, trainer = f"SDPA by {backend.lower()}", GptTrainer(rig, layers=2)
            with sdpa_kernel(getattr(SDPBackend, backend)):
                try:
                    trainer.step()
                except RuntimeError as error:
                    reason = f"torch can't run it here: {str(error).splitlines()[0]}"
                    yield Figure(f"{name}: observed over true", None, reason=reason)
                    continue
                yield _observe(aggregator, name, trainer)
        trainer = GptTrainer(rig, layers=2)
        trainer.model = torch.compile(trainer.model)
        yield _observe(aggregator, "torch.compile", trainer)


def _observe(aggregator: Aggregator, name: str, trainer: GptTrainer) -> Figure:
    run_name = name.replace(" ", "-")
    aggregator.start_run(run_name, trainer.model)
    for _ in range(trainer.LEARNING_STEPS):
        trainer.reported_step()
    result, title = aggregator.finish_run(run_name), f"{name}: observed over true"
    if result["flops_source"] != "observed" or not result["model_flops"]:
        return Figure(title, None, ok=False, reason=result["reason"] or "", needs_gpu=False)
    ratio = result["model_flops"] / (trainer.LEARNING_STEPS * trainer.step_flops)
    return near(title, ratio, 1, 0.01, needs_gpu=False)
