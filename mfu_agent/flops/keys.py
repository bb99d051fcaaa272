"""Reads and checks the values in a config, which may be a mapping or an object."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

MAX_LAYERS = 10_000
_MAX_SIZE = 2**40
_ABSENT: Any = object()
_NULL_WORDS = ("", "none", "null")
_FLAG_WORDS = {"true": True, "1": True, "false": False, "0": False}


class Keys:
    """Reads a mapping's items or an object's attributes, and never changes them.

    A key that is left out takes its default, unless it is in `required`. `aliases` gives each key's
    spellings in order of priority.
    """

    def __init__(
        self,
        source: object,
        defaults: Mapping[str, Any] | None = None,
        aliases: Mapping[str, Sequence[str]] | None = None,
        required: Sequence[str] = (),
    ) -> None:
        self._source = source
        self._defaults = defaults or {}
        self._aliases = aliases or {}
        self._required = required
        self.defaulted: dict[str, Any] = {}

    def spelling(self, key: str) -> str:
        """The name that this config uses for a key, or the usual name if the key is absent."""
        names = self._aliases.get(key, (key,))
        stated = [name for name in names if self._stated(name) is not _ABSENT]
        filled = [name for name in stated if self._stated(name) is not None]
        return (filled or stated or names[-1:])[0]

    def get(self, key: str) -> Any:
        """The unchecked value. An explicit null stays None, as it often turns a feature off."""
        value = self._stated(self.spelling(key))
        return self._default(key) if value is _ABSENT else value

    def value(self, key: str) -> Any:
        """Like `get`, but an explicit null also takes the default."""
        value = self.get(key)
        return self._default(key) if value is None else value

    def size(self, key: str, minimum: int = 1) -> int:
        return whole_number(self.spelling(key), self._needed(key), minimum)

    def size_or(self, key: str, fallback: int) -> int:
        return fallback if self.value(key) is None else self.size(key)

    def layer_count(self, key: str) -> int:
        count = self.size(key)
        if count > MAX_LAYERS:
            raise ValueError(f"{self.spelling(key)} is {count}: the limit is {MAX_LAYERS}.")
        return count

    def optional(self, key: str, minimum: int = 1) -> int | None:
        value = self.get(key)
        return None if value is None else whole_number(self.spelling(key), value, minimum)

    def factor(self, key: str) -> float:
        return positive_number(self.spelling(key), self._needed(key), limit=_MAX_SIZE)

    def flag(self, key: str) -> bool:
        value = self.value(key)
        if value is None:
            return False
        flag = _FLAG_WORDS.get(str(value).strip().lower())
        if flag is None:
            raise ValueError(f"{self.spelling(key)} must be true or false, not {shown(value)}.")
        return flag

    def text(self, key: str) -> str | None:
        value = self.value(key)
        if value is not None and not isinstance(value, str):
            raise ValueError(f"{self.spelling(key)} must be text, not {shown(value)}.")
        return None if value is None else value.strip()

    def items(self, key: str, length: int | None = None) -> list[Any] | None:
        """A list, cut to `length`: users often lower the layer count and leave lists longer."""
        value = self.get(key)
        if value is None:
            return None
        if isinstance(value, str) or not isinstance(value, Sequence):
            raise ValueError(f"{self.spelling(key)} must be a list, not {shown(value)}.")
        if length is not None and len(value) < length:
            raise ValueError(f"{self.spelling(key)} has {len(value)} entries, not {length}.")
        return list(value)[:length]

    def numbers(self, key: str, length: int | None = None, minimum: int = 0) -> list[int] | None:
        values = self.items(key, length)
        if values is None:
            return None
        name = f"Each entry of {self.spelling(key)}"
        return [whole_number(name, int(v) if isinstance(v, bool) else v, minimum) for v in values]

    def is_list(self, key: str) -> bool:
        value = self.get(key)
        return isinstance(value, Sequence) and not isinstance(value, str)

    def is_set(self, key: str) -> bool:
        """Whether a feature is on. Its key may hold a flag, a size, a list or an object."""
        value = self.get(key)
        if isinstance(value, str):
            return _FLAG_WORDS.get(value.strip().lower(), _number(value) != 0)
        return bool(value)

    def _needed(self, key: str) -> Any:
        if (value := self.value(key)) is None:
            raise self._missing(key)
        return value

    def _stated(self, name: str) -> Any:
        if isinstance(self._source, Mapping):
            value = self._source.get(name, _ABSENT)
        else:
            value = getattr(self._source, name, _ABSENT)
        return None if isinstance(value, str) and value.strip().lower() in _NULL_WORDS else value

    def _default(self, key: str) -> Any:
        value = self._defaults.get(key)
        if value is not None and key in self._required:
            raise self._missing(key)
        if value:
            self.defaulted[self.spelling(key)] = value
        return value

    def _missing(self, key: str) -> ValueError:
        return ValueError(f"The config has no {self.spelling(key)}, and the FLOPs depend on it.")


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """An integer from 4096, 4096.0 or "4096"."""
    number = _number(value)
    if number is None or not number.is_integer():
        raise ValueError(f"{name} must be a whole number, not {shown(value)}.")
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {shown(value)}.")
    if number > _MAX_SIZE:
        raise ValueError(f"{name} is too large: {shown(value)}.")
    return int(number)


def positive_number(name: str, value: object, limit: float = math.inf) -> float:
    number = _number(value)
    if number is None or not 0 < number < limit:
        raise ValueError(f"{name} must be a positive number, not {shown(value)}.")
    return number


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def shown(value: object) -> str:
    """Shortens a user's value for a message, and escapes its control characters."""
    shortener = reprlib.Repr()
    shortener.maxstring = 80
    return shortener.repr(value)


def _number(value: Any) -> float | None:
    if isinstance(value, bool):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
