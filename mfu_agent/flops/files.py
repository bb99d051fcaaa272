"""Loads a config.json as people save it."""

from __future__ import annotations

import json
import os
from typing import Any

MAX_CONFIG_BYTES = 16 * 1024 * 1024


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON object in a file, or in a folder's config.json."""
    name = os.path.expanduser(os.fspath(path))
    if os.path.isdir(name):
        name = os.path.join(name, "config.json")
    too_large = ValueError(f"{name!r} is over 16 MB, so it is no config: give config.json.")
    try:
        if os.path.getsize(name) > MAX_CONFIG_BYTES:
            raise too_large
        with open(name, "rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Can't read {name!r}: {error.strerror}.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise too_large
    try:
        text = content.decode(json.detect_encoding(content), errors="replace")
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name!r} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ValueError(f"{name!r} holds no JSON object, so it is no config.")
    return config
