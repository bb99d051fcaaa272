"""Attaches to each library as the script imports it."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from mfu_agent.integrations import lightning, megatron, olmo_core, torchtitan, transformers
from mfu_agent.integrations.idle import IDLE_WATCH
from mfu_agent.integrations.pytorch import hooks as pytorch
from mfu_agent.launch.early_start import EARLY_START
from mfu_agent.launch.startup._mfu_agent_hook import ImportWatch
from mfu_agent.safety.guard import guarded
from mfu_agent.settings.table import DISABLE
from mfu_agent.trainer.job.options import is_under_run

# A new framework is one more name here, and its package one more in the hook's `PACKAGES`.
INTEGRATIONS: tuple[Any, ...] = (pytorch, megatron, transformers, lightning, torchtitan, olmo_core)
_attached: list[Any] = []
_modules: set[str] = set()


@guarded
def start(loading: ModuleType | None) -> None:
    """For the hook. It calls `attach` itself for the module that is `loading`."""
    if not DISABLE.read():
        IDLE_WATCH.watch_exit(expects_steps=False)
        if is_under_run():
            EARLY_START.watch_exit()
        attach_on_import(*([EARLY_START] if is_under_run() else []), loading=loading)


def attach_on_import(*others: Any, loading: ModuleType | None = None) -> bool:
    """Importing a library ourselves would come before the script's own set-up, so this waits.

    False if that has been done before.
    """
    if _attached:
        return False
    _attached.extend((*INTEGRATIONS, *others))
    _modules.update(target.module for one in _attached for target in one.ON_IMPORT)
    sys.meta_path.insert(0, _watch)
    for name in _modules & sys.modules.keys():
        if sys.modules[name] not in (loading, None):
            attach(sys.modules[name])
    return True


def is_attached() -> bool:
    return bool(_attached)


def detach() -> None:
    for integration in _attached:
        integration.PATCHES.undo()
    _attached.clear()
    _modules.clear()
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _watch]


@guarded
def attach(module: ModuleType) -> None:
    for integration in _attached:
        integration.PATCHES.wrap_loaded(integration.ON_IMPORT, module.__name__)


_watch = ImportWatch(_modules.__contains__, before=lambda _: None, after=attach)
