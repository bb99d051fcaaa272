"""Starts processes, waits for conditions, and leaves nothing behind."""

import contextlib
import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import time

import psutil

_LAUNCHER_PREFIXES = ("MFU_AGENT_", "SLURM_", "OMPI_", "TORCHELASTIC_", "KUBERNETES_", "MASTER_")
_LAUNCHER_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_NAME")
_LAUNCHER_NAMES += ("SLURMD_NODENAME", "GRPC_DNS_RESOLVER", "PYTHONDONTWRITEBYTECODE")
MFU_AGENT = (sys.executable, "-m", "mfu_agent")
# Each test worker has its own ports, below the range that outgoing connections take theirs from.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8
_OWN_PORTS = range(20_000 + _WORKER, 32_000, 8)
_ports = itertools.cycle(random.SystemRandom().sample(_OWN_PORTS, len(_OWN_PORTS)))


def wait_for(condition, seconds=60, what=None):
    """Returns the condition's first true value. `what` describes a failure, and may be callable."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            detail = what() if callable(what) else what or condition
            raise AssertionError(f"not within {seconds} s: {detail}")
        time.sleep(0.05)
    return value


def free_port():
    """Ports come in turn, since one that was handed out may not have been bound yet."""
    for port in itertools.islice(_ports, 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no free port")


def clean_environment(**extra):
    """The environment without any launcher's or user's settings. Internal errors are raised."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_LAUNCHER_PREFIXES) and name not in _LAUNCHER_NAMES
    }
    env.update(MFU_AGENT_DEBUG="1", MFU_AGENT_HTTP="127.0.0.1:0", PYTHONUNBUFFERED="1")
    env.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    env.update(extra)
    return {name: str(value) for name, value in env.items() if value is not None}


def is_running(process):
    """Whether a psutil.Process is alive. A zombie is not."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def default_signals():
    """Processes started inside this block get each signal's default action.

    A script's `command &` ignores SIGINT and SIGQUIT, and nohup ignores SIGHUP. Children inherit an
    ignored signal, but not a handler, so a handler that does nothing stands in for the time being.
    """
    usual = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)
    ignored = [number for number in usual if signal.getsignal(number) == signal.SIG_IGN]
    for number in ignored:
        signal.signal(number, lambda *_: None)
    try:
        yield
    finally:
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)


class Process(subprocess.Popen):
    """A child in a process group of its own, with its output in a file."""

    def __init__(self, command, log, env, cwd=None):
        self._log = log
        with log.open("wb") as file, default_signals():
            super().__init__(
                [str(word) for word in command],
                # Records of runs stay with the test or benchmark, and out of the home folder.
                env=clean_environment(**{"XDG_STATE_HOME": log.parent / "state", **env}),
                cwd=cwd or log.parent,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for_output(self, text, seconds=60):
        wait_for(lambda: text in self.output, seconds, lambda: f"{text!r} in:\n{self.output}")

    def finish(self, status=0, seconds=180):
        """Closes its input, waits for it to end with `status`, and returns its output."""
        self.stdin.close()
        assert self.wait(seconds) == status, self.output
        return self.output

    def signal_group(self, number):
        os.killpg(self.pid, number)

    def end(self):
        family = []
        with contextlib.suppress(psutil.Error):
            if self.poll() is None:
                family = psutil.Process(self.pid).children(recursive=True)
        with contextlib.suppress(OSError):
            self.signal_group(signal.SIGKILL)
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        with contextlib.suppress(OSError):
            self.stdin.close()
        self.wait()


class Processes:
    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def start(self, *command, env=None, cwd=None):
        log = self.folder / f"process-{len(self._started)}.log"
        self._started.append(Process(command, log, env or {}, cwd))
        return self._started[-1]

    def python(self, code, env=None):
        return self.start(sys.executable, "-c", code, env=env)

    def torchrun(self, ranks, *script, env=None, options=()):
        return self.start(
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks),
            *("--master-addr", "127.0.0.1", "--master-port", free_port(), *options, *script),
            env=env,
        )

    def end_all(self):
        for process in reversed(self._started):
            process.end()
