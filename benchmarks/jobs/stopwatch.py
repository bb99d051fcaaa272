"""Times what a tool adds to each step of a loop, apart from torch's own work.

Each call that a tool may wrap or hook is timed from outside, and again from inside by a wrapper
that was put on first. The difference is what lies between: the tool, and these timers themselves.
"""

import fcntl
import functools
import gc
import os
import time
from collections import Counter
from pathlib import Path
from time import perf_counter

WARM_UP_STEPS, STEPS = 40, 600
_STEPS_IN_TURN = 50


class Stopwatch:
    """The processes of one round take turns, so that each runs alone and all meet one machine."""

    def __init__(self, processes):
        self.steps = []  # Each one's seconds, by part.
        self._seconds, self._processes = Counter(), processes
        self._turn = os.open("turn", os.O_CREAT | os.O_RDWR)

    def timed(self, function, part, sign=1):
        @functools.wraps(function)
        def call(*args, **kwargs):
            began = perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self._seconds[part] += sign * (perf_counter() - began)

        return call

    def inside(self, owner, name, part):
        setattr(owner, name, self.timed(getattr(owner, name), part, -1))

    def outside(self, owner, name, part):
        setattr(owner, name, self.timed(getattr(owner, name), part))

    def start(self):
        def clock(sign):
            return lambda *_: self._seconds.update(collector=sign * perf_counter())

        gc.callbacks[:] = [clock(-1), *gc.callbacks, clock(1)]
        Path(f"{os.getpid()}.ready").touch()
        while len(list(Path().glob("*.ready"))) < self._processes:
            time.sleep(0.1)
        fcntl.flock(self._turn, fcntl.LOCK_EX)
        self._seconds.clear()

    def end_step(self):
        self.steps.append(dict(self._seconds))
        self._seconds.clear()
        if len(self.steps) % _STEPS_IN_TURN == 0:
            fcntl.flock(self._turn, fcntl.LOCK_UN)
            time.sleep(0.005)
            fcntl.flock(self._turn, fcntl.LOCK_EX)

    def stop(self):
        """Waits for the others, whom this process's exit would disturb."""
        fcntl.flock(self._turn, fcntl.LOCK_UN)
        Path(f"{os.getpid()}.done").touch()
        while len(list(Path().glob("*.done"))) < self._processes:
            time.sleep(0.1)
