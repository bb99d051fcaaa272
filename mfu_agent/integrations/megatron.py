"""A callback for Megatron-LM 0.21 and later, and for Megatron-Bridge."""

from __future__ import annotations

import sys
from typing import Any

from mfu_agent.integrations.megatron_loop import LOOP, WRAPPERS, attach
from mfu_agent.trainer import options


class MFUCallback:
    """Reports each step, and evaluation and checkpoints as phases.

        pretrain(config, ..., callbacks=[MFUCallback()])

    It extends neither library's `Callback`: both look events up by name. No event tells of packed
    lengths or of a checkpoint's start, so it also listens to the functions that do.
    """

    def __init__(self) -> None:
        LOOP.expect_steps()

    def on_train_start(self, context: Any) -> None:
        LOOP.start()
        for name in () if options.disabled() else WRAPPERS:
            if name in sys.modules:
                attach(sys.modules[name], steps=False)

    def on_train_step_start(self, context: Any) -> None:
        LOOP.begin(getattr(context, "model", None))

    def on_train_step_end(self, context: Any) -> None:
        LOOP.end()

    def on_train_end(self, context: Any) -> None:
        LOOP.finish()
