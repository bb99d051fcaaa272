"""Wraps a framework's functions, which go on doing exactly what they did."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mfu_agent.trainer.api import phase
from mfu_agent.trainer.guard import contained, swallow

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]
_MARK = "_mfu_agent_wrapper"


def guarded(listener: Callable[..., None]) -> Callable[..., None]:
    """`listener`, with its faults kept out of the training loop."""

    @functools.wraps(listener)
    def call(*args: Any, **kwargs: Any) -> None:
        try:
            listener(*args, **kwargs)
        except Exception as error:
            swallow(error, "following the training loop")

    return call


def is_wrapped(function: object) -> bool:
    return hasattr(function, _MARK)  # functools.wraps hands it on to others' wrappers.


def wrap(owner: object, name: str, wrapper: Wrapper) -> bool:
    """Replaces `owner.name`, unless that has been done. False if there is no such function."""
    function = getattr(owner, name, None)
    if not callable(function):
        return False
    if not is_wrapped(function):
        wrapped = functools.wraps(function)(wrapper(function))
        setattr(wrapped, _MARK, True)
        setattr(owner, name, wrapped)
    return True


def call_before(before: Callable[..., None]) -> Wrapper:
    """Hands each call's arguments to `before`, which must not raise."""

    def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            before(*args, **kwargs)
            return function(*args, **kwargs)

        return call

    return wrapper


def call_after(after: Callable[[Any], None]) -> Wrapper:
    """Hands each call's result to `after`, which must not raise."""

    def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            after(result)
            return result

        return call

    return wrapper


def as_phase(name: str, before: Callable[[], None] = lambda: None) -> Wrapper:
    def wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            before()
            with phase(name):
                return function(*args, **kwargs)

        return call

    return wrapper


def phase_while(name: str, applies: Callable[..., object]) -> Wrapper:
    """Makes a phase of only those calls for whose arguments `applies` is true."""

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
