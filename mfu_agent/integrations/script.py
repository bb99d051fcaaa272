"""Runs a script as `python SCRIPT` would, and attaches to Megatron when the script imports it."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from mfu_agent.integrations.megatron import LOOP, WRAPPERS, wrap_module
from mfu_agent.trainer import options
from mfu_agent.trainer.lifecycle import LIFECYCLE


class _AttachingFinder:
    """Importing Megatron ourselves would come before the script's own set-up, so this waits."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in WRAPPERS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _AttachingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _AttachingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        wrap_module(module)


def run_script(argv: Sequence[str]) -> None:
    """`argv[0]` is the script. Its exceptions and its exit status pass through."""
    path = os.path.abspath(argv[0])
    loader = SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        print(f"mfu-agent run: can't open {argv[0]!r}: {error.strerror}.", file=sys.stderr)
        raise SystemExit(2) from None
    code = loader.source_to_code(source, path)
    # It stays `__main__` to the end, for pickles, spawned workers and exit hooks.
    main = ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"], sys.argv = main, list(argv)
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    if not options.disabled():
        LOOP.expect_steps()
        sys.meta_path.insert(0, _AttachingFinder())
        for name in WRAPPERS.keys() & sys.modules.keys():
            wrap_module(sys.modules[name])
    try:
        exec(code, vars(main))
    except SystemExit as error:
        LIFECYCLE.exit_watch.script_exit = error
        raise
