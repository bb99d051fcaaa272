"""Keeps the agent's state in the channel, where a restarted agent finds it."""

from __future__ import annotations

import threading
from collections.abc import Callable

from mfu_agent.channel.memory import Mailbox
from mfu_agent.channel.messages import AgentState


class SavedState:
    def __init__(self, mailbox: Mailbox[AgentState]) -> None:
        self.value = mailbox.read()
        self._mailbox, self._lock = mailbox, threading.Lock()  # The uplink's thread saves too.

    def change(self, change: Callable[[AgentState], AgentState]) -> None:
        with self._lock:
            self.value = change(self.value)
            self._mailbox.write(self.value)
