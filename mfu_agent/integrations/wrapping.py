"""Wrappers for a framework's functions, which go on doing exactly what they did."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mfu_agent.safety.guard import contained, swallow
from mfu_agent.safety.patches import Wrapper
from mfu_agent.trainer.steps.api import phase
from mfu_agent.trainer.steps.sources import FROM_OPTIMIZERS
from mfu_agent.trainer.steps.step_source import StepSource


def call_before(before: Callable[..., None]) -> Wrapper:
    """Hands each call's arguments to `before`, whose faults are contained."""

    def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                before(*args, **kwargs)
            except Exception as error:
                swallow(error, "following the training loop")
            return function(*args, **kwargs)

        return call

    return wrapper


def call_after(after: Callable[[Any], None]) -> Wrapper:
    """Hands each call's result to `after`, whose faults are contained."""

    def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            try:
                after(result)
            except Exception as error:
                swallow(error, "following the training loop")
            return result

        return call

    return wrapper


def as_phase(name: str, applies: Callable[..., object] = lambda *_, **__: True) -> Wrapper:
    """Makes a phase of each call for whose arguments `applies` is true."""

    def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            is_phase: object = False
            with contained("following the training loop"):
                is_phase = applies(*args, **kwargs)
            if not is_phase:
                return function(*args, **kwargs)
            with phase(name):
                return function(*args, **kwargs)

        return call

    return wrapper


class AwaitedTrainer(StepSource):
    """Stands in for a trainer that is being set up, so that its model is not hooked meanwhile."""

    precedence = FROM_OPTIMIZERS


def followed_by(make_source: Callable[..., StepSource]) -> Wrapper:
    """For a trainer's main method. Each call has a source, which is made from its arguments."""

    def wrapper(train: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            sources: list[StepSource] = [AwaitedTrainer()]
            with contained("following the training loop"):
                if sources[0].attach():
                    sources.append(make_source(*args))
            try:
                return train(*args, **kwargs)
            finally:
                with contained("following the training loop"):
                    for source in sources:
                        source.detach()

        return call

    return wrapper
