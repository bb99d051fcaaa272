"""Recognises a framework or a launcher under a user's own `init` or `report_step`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from mfu_agent.integrations import ray
from mfu_agent.trainer.job.framework import Framework, Surroundings


class LoadedLibraries(Surroundings):
    run_name = staticmethod(ray.run_name)
    program_name = staticmethod(ray.actor_class)
    call_when_training_returns = staticmethod(ray.call_when_training_returns)
    _stop: Callable[[], None] | None = None

    def recognise(self, chunks: list[Any]) -> type[Framework]:
        """A framework's module is imported only by a job that has loaded that framework."""
        if "megatron" in sys.modules:
            from mfu_agent.integrations.megatron.state import Megatron

            if Megatron.is_training(chunks):
                return Megatron
        if chunks and "torch.distributed.tensor" in sys.modules:
            from mfu_agent.integrations.pytorch.dtensor import DTensorJob

            return DTensorJob
        return Framework

    def wraps_updates(self) -> bool:
        """`follow_loops` comes too late for optimizers that have been made already."""
        attaching = sys.modules.get("mfu_agent.launch.attaching")
        return attaching is not None and attaching.is_attached() and self._stop is None

    def follow_loops(self, models: list[Any]) -> None:
        from mfu_agent.integrations.idle import IDLE_WATCH
        from mfu_agent.integrations.pytorch import hooks
        from mfu_agent.integrations.pytorch.optimizer_steps import OPTIMIZER_STEPS
        from mfu_agent.launch import attaching

        IDLE_WATCH.watch_exit(expects_steps=True)
        if attaching.attach_on_import():
            hook = hooks.follow_earlier_optimizers()

            def stop() -> None:
                hook.remove()
                attaching.detach()
                OPTIMIZER_STEPS.forget()

            self._stop = stop
        OPTIMIZER_STEPS.follow_models(models)

    def stop_following(self) -> None:
        stop, self._stop = self._stop, None
        if stop is not None:
            stop()
