"""What the trainer and its agent agree on about the agent's process."""

import sys

CHANNEL_FD = 3
CANNOT_RUN = 78  # The agent's exit status when starting it again would not help.
# SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2: what launchers send to a process group.
GROUP_SIGNALS = (1, 2, 3, 15, *((10, 12) if sys.platform == "linux" else (30, 31)))
WAKE_SIGNAL = 23 if sys.platform == "linux" else 16  # SIGURG, which is ignored by default.
