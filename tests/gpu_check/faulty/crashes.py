import os
import signal

from gpu_check.figure import Figure


def run(rig):
    yield Figure("before", 1.5)
    os.kill(os.getpid(), signal.SIGKILL)
