"""Parameter types that several commands share."""

from __future__ import annotations

from typing import Any

import click

from mfu_agent.address import split_address


class Address(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """Parses HOST:PORT into a host and a port."""

    name = "HOST:PORT"

    def __init__(self, default_port: int) -> None:
        self._default_port = default_port

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[str, int]:
        if isinstance(value, tuple):
            return value
        try:
            # ":9470" is the usual way to say every interface.
            everywhere = value.startswith(":") and value[1:].isdigit()
            return split_address("0.0.0.0" * everywhere + value, self._default_port)
        except ValueError as error:
            self.fail(f"{value!r} {error}", param, ctx)
